//! The models, the stored expectations, and running an example.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs};

use safetensors::{Dtype, SafeTensors};
use serde_json::Value;
use tempfile::TempDir;

/// The folder of a model in the Hub's cache, downloaded if need be.
pub fn download(repository: &str) -> PathBuf {
    let mut hf = Command::new("hf");
    hf.args(["download", "--quiet", repository]);
    hf.args(["--include", "*.json", "--include", "model*.safetensors"]);
    succeeds(&mut hf).trim_end().into()
}

/// A model that links to `model`'s files, but for the JSON file `name`, which has these `changes`.
pub fn variant(model: &Path, name: &str, changes: &Value) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for entry in fs::read_dir(model).unwrap().map(Result::unwrap) {
        let path = folder.path().join(entry.file_name());
        if entry.file_name() == name {
            let mut json: Value = serde_json::from_slice(&fs::read(entry.path()).unwrap()).unwrap();
            let keys = json.as_object_mut().unwrap();
            keys.extend(changes.as_object().unwrap().clone());
            fs::write(path, json.to_string()).unwrap();
        } else {
            std::os::unix::fs::symlink(entry.path(), path).unwrap();
        }
    }
    folder
}

/// An example, which `cargo test` has built unless it was given `--test`.
pub fn example(name: &str, model: &Path, device: &str) -> Command {
    let this = env::current_exe().unwrap();
    let mut command = Command::new(this.ancestors().nth(2).unwrap().join("examples").join(name));
    command.arg(model).args(["--device", device]);
    command.env("HETEROVDIFF_CACHE", env!("CARGO_TARGET_TMPDIR"));
    if device == "qemu" {
        command.env("HETEROVDIFF_QEMU", &*EMULATOR);
    }
    command
}

/// The folder of the DSP under QEMU, brought up to date.
pub static EMULATOR: LazyLock<String> = LazyLock::new(|| {
    let mut cargo = Command::new(env!("CARGO"));
    // Build scripts watch these, so a test's own values would cause rebuilds.
    for (name, _) in env::vars() {
        if name.starts_with("CARGO_PKG") || name.starts_with("CARGO_MANIFEST") {
            cargo.env_remove(name);
        }
    }
    cargo.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/.."));
    let folder = succeeds(cargo.args(["xtask", "dsp", "--qemu"]));
    folder.trim_end().into()
});

/// Returns standard output.
#[track_caller]
pub fn succeeds(command: &mut Command) -> String {
    printed(command).0
}

/// Standard output and standard error.
#[track_caller]
fn printed(command: &mut Command) -> (String, String) {
    let output = command.output();
    let output = output.unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{command:?}: {stderr}");
    (String::from_utf8(output.stdout).unwrap(), stderr.into())
}

/// Demands an error, and no panic, that mentions `cause`.
#[track_caller]
pub fn refuses(command: &mut Command, cause: &str) {
    let output = command.output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(matches!(output.status.code(), Some(1 | 2)), "{stderr}");
    assert!(stderr.contains(cause), "no {cause:?} in: {stderr}");
    assert!(output.stdout.is_empty());
}

/// The matrix `name`, which the command saves to the file that `flag` gives it.
#[track_caller]
pub fn saved(command: &mut Command, flag: &str, name: &str) -> Vec<Vec<f32>> {
    saved_with_retries(command, flag, name).0
}

/// With the share of score blocks that an NPU retried.
#[track_caller]
pub fn saved_with_retries(
    command: &mut Command,
    flag: &str,
    name: &str,
) -> (Vec<Vec<f32>>, Option<f64>) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("saved.safetensors");
    let (_, notes) = printed(command.arg(flag).arg(&path));
    let counts = notes.split_once("score blocks retried: ");
    let counts = counts.and_then(|(_, counts)| counts.trim_end().split_once(" of "));
    let number = |text: &str| text.parse::<f64>().unwrap();
    let share = counts.map(|(retried, made)| number(retried) / number(made));
    (rows(&path, name), share)
}

pub fn expected_file(name: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "tests/expected", name]
        .iter()
        .collect()
}

pub fn expected(name: &str) -> Vec<Vec<f32>> {
    rows(&expected_file("expected.safetensors"), name)
}

fn rows(path: &Path, name: &str) -> Vec<Vec<f32>> {
    let bytes = fs::read(path).unwrap();
    let file = SafeTensors::deserialize(&bytes).unwrap();
    let matrix = file.tensor(name).unwrap();
    assert_eq!((matrix.dtype(), matrix.shape().len()), (Dtype::F32, 2));
    let rows = matrix.data().chunks(matrix.shape()[1] * size_of::<f32>());
    rows.map(bytemuck::pod_collect_to_vec).collect()
}

/// Relative L2 error of the worst row.
pub fn worst_error(found: &[Vec<f32>], expected: &[Vec<f32>]) -> f64 {
    assert_eq!(found.len(), expected.len());
    let pairs = found.iter().zip(expected);
    let errors = pairs.map(|(a, b)| heterovdiff_reference::metrics::relative_l2(a, b));
    errors.reduce(f64::max).unwrap()
}

/// Prints a figure, for `--nocapture`, and holds it to its bound.
#[track_caller]
pub fn hold(what: &str, figure: f64, bound: f64) {
    println!("{what}: {figure:.3e} (at most {bound:e})");
    assert!(figure <= bound, "{what}: {figure:e} is over {bound:e}");
}
