//! The golden sets, and running the command.

use std::{
    env,
    ffi::OsStr,
    fs,
    io::{BufRead, BufReader, Read},
    path::{Path, PathBuf},
    process::{Child, ChildStdout, Command, Stdio},
};

use rustix::process::{Pid, Signal, kill_process};
use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use serde_json::Value;

/// A small checkpoint with upstream's outputs.
pub struct Golden {
    pub folder: PathBuf,
    /// `case.json`.
    pub case: Value,
}

impl Golden {
    /// The set in the repository.
    pub fn small() -> Self {
        Self::open(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/golden/small"))
    }

    /// [`small`](Self::small), then the set that `HETEROVDIFF_GOLDEN` names, if it is set.
    pub fn all() -> Vec<Self> {
        let named = env::var_os("HETEROVDIFF_GOLDEN").map(|folder| Self::open(folder.into()));
        [Self::small()].into_iter().chain(named).collect()
    }

    fn open(folder: PathBuf) -> Self {
        let case = json(&folder.join("case.json"));
        Self { folder, case }
    }

    pub fn checkpoint(&self) -> PathBuf {
        self.folder.join("DCM_WAN")
    }

    /// The file of expected tensors, which also serves as `--embeds` and `--noise`.
    pub fn expected_file(&self) -> PathBuf {
        self.folder.join("expected.safetensors")
    }

    pub fn expected(&self, name: &str) -> Vec<f32> {
        tensor(&self.expected_file(), name).1
    }

    pub fn prompt(&self) -> &str {
        self.case["prompt"].as_str().unwrap()
    }

    /// An integer of `case.json`, such as `frames` or `noise_seed`.
    pub fn number(&self, key: &str) -> usize {
        self.case[key].as_u64().unwrap() as usize
    }

    /// `generate` with this set's clip size and seed, but no model, prompt or output.
    pub fn generate_clip(&self) -> Command {
        let mut command = heterovdiff(["generate"]);
        for (flag, key) in [
            ("--frames", "frames"),
            ("--width", "width"),
            ("--height", "height"),
            ("--seed", "noise_seed"),
        ] {
            command.arg(flag).arg(self.number(key).to_string());
        }
        command
    }

    /// `generate` of this set's whole case; add the schedule and the output.
    pub fn generate(&self) -> Command {
        let mut command = self.generate_clip();
        command.arg("--model").arg(self.checkpoint());
        command.args(["--prompt", self.prompt()]);
        command
    }

    /// `generate` in `folder`, of the cheapest videos that use both experts. Unless `prompts` is 0
    /// it reads that many from a file; add the output.
    pub fn generate_speck(&self, folder: &Path, prompts: usize) -> Command {
        let mut command =
            heterovdiff("generate --frames 1 --width 32 --height 32 --sigmas 1,0.9".split(' '));
        command
            .arg("--model")
            .arg(self.checkpoint())
            .current_dir(folder);
        if prompts > 0 {
            let lines: Vec<_> = (0..prompts).map(speck_prompt).collect();
            fs::write(folder.join("prompts.txt"), lines.join("\n")).unwrap();
            command.args(["--prompts", "prompts.txt"]);
        }
        command
    }
}

/// Prompts of one length in tokens, so that the GPU needs one set of kernels.
pub fn speck_prompt(index: usize) -> String {
    let word = |place: usize| ["a", "the", "in", "on"][index >> (2 * place) & 3];
    [0, 1, 2, 3, 4].map(word).join(" ")
}

/// Where the tests keep the GPU's compiled kernels.
pub fn gpu_cache() -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join("gpu")
}

/// The sorted names in a folder.
pub fn names(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap();
    let mut names: Vec<_> = entries
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .collect();
    names.sort();
    names
}

/// A command under way, which dropping kills.
pub struct Running {
    child: Child,
    stdout: BufReader<ChildStdout>,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let mut child = command
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let stdout = BufReader::new(child.stdout.take().unwrap());
        Self { child, stdout }
    }

    /// Waits for a line of standard output.
    #[track_caller]
    pub fn next_line(&mut self) {
        let bytes = self.stdout.read_line(&mut String::new()).unwrap();
        assert!(bytes > 0, "it has ended: {}", self.stderr());
    }

    /// Waits for a line of standard error, and drops any that came with it.
    pub fn next_notice(&mut self) -> String {
        let stderr = BufReader::new(self.child.stderr.as_mut().unwrap());
        stderr.lines().next().unwrap().unwrap()
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// One of its entries in `/proc`.
    pub fn proc(&self, entry: &str) -> PathBuf {
        format!("/proc/{}/{entry}", self.child.id()).into()
    }

    /// Its exit code and standard error.
    pub fn wait(mut self) -> (Option<i32>, String) {
        self.stdout.read_to_end(&mut Vec::new()).unwrap();
        (self.child.wait().unwrap().code(), self.stderr())
    }

    fn stderr(&mut self) -> String {
        std::io::read_to_string(self.child.stderr.take().unwrap()).unwrap()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// The command under test.
pub fn heterovdiff(args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_heterovdiff"));
    // A mistyped path such as a/b must not be looked for on the network.
    command.args(args).env("HF_HUB_OFFLINE", "1");
    command.env("HETEROVDIFF_CACHE", env!("CARGO_TARGET_TMPDIR"));
    command
}

/// Runs a command to its end and checks how it ended.
pub trait Run {
    /// Returns standard output.
    fn succeeds(&mut self) -> String;
    /// Demands a plain refusal, neither a panic nor a signal, that mentions all of `words`.
    /// Returns standard error.
    fn refuses(&mut self, words: &[&str]) -> String;

    /// Returns standard output, parsed.
    fn prints_json(&mut self) -> Value {
        serde_json::from_str(&self.succeeds()).unwrap()
    }
}

impl Run for Command {
    #[track_caller]
    fn succeeds(&mut self) -> String {
        let output = self.output().unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        let status = output.status;
        assert!(status.success(), "{self:?}: {status}\n{stderr}");
        String::from_utf8(output.stdout).unwrap()
    }

    #[track_caller]
    fn refuses(&mut self, words: &[&str]) -> String {
        let output = self.output().unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr).into_owned();
        let status = output.status;
        assert!(
            matches!(status.code(), Some(1 | 2)),
            "{self:?}: {status}\n{stderr}"
        );
        for word in words {
            assert!(stderr.contains(word), "no {word:?} in: {stderr}");
        }
        stderr
    }
}

#[track_caller]
pub fn read(path: &Path) -> Vec<u8> {
    fs::read(path).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
}

pub fn json(path: &Path) -> Value {
    serde_json::from_slice(&read(path)).unwrap()
}

/// The shape and values of an F32 tensor.
pub fn tensor(path: &Path, name: &str) -> (Vec<usize>, Vec<f32>) {
    let bytes = read(path);
    let file = SafeTensors::deserialize(&bytes).unwrap();
    let view = file.tensor(name).unwrap();
    assert_eq!(view.dtype(), Dtype::F32);
    let values = view.data().chunks(4).map(bytemuck::pod_read_unaligned);
    (view.shape().to_vec(), values.collect::<Vec<f32>>())
}

/// Writes a file of one F32 tensor.
pub fn write_tensor(path: &Path, name: &str, shape: &[usize], values: &[f32]) {
    let view = TensorView::new(Dtype::F32, shape.to_vec(), bytemuck::cast_slice(values)).unwrap();
    fs::write(path, safetensors::serialize([(name, view)], None).unwrap()).unwrap();
}
