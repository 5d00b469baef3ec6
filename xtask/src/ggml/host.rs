//! Runs programs that load the plug-in, and reads their figures.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::str::FromStr;

use anyhow::{Context, ensure};

use super::llama::{Llama, TESTS};
use crate::dsp::output_folder;
use crate::root;

/// ggml's own CPU, where the others are backends of the plug-in.
pub const GGML: &str = "none";

const FLUSH_LOG: &str = "flush_log";

pub struct Host {
    pub llama: Llama,
    plugin: PathBuf,
    /// Holds the models and our test programs. Programs run in it.
    pub folder: PathBuf,
}

/// What a program wrote.
pub struct Printed {
    pub output: String,
    pub log: String,
    pub has_succeeded: bool,
}

impl Host {
    pub fn new(llama: Llama, plugin: PathBuf, folder: PathBuf) -> anyhow::Result<Self> {
        let host = Self {
            llama,
            plugin,
            folder,
        };
        host.compile(FLUSH_LOG, &["-shared", "-fPIC"])?;
        Ok(host)
    }

    /// One of llama.cpp's tools, with all layers on `backend`.
    pub fn tool(&self, name: &str, backend: &str, arguments: &str) -> anyhow::Result<Command> {
        let mut command = self.command(self.llama.program(name), backend)?;
        command.args(["--verbose", "--no-warmup", "--device", &device(backend)]);
        command.args(arguments.split_whitespace());
        command.env("LD_PRELOAD", format!("./{FLUSH_LOG}"));
        Ok(command)
    }

    /// One of our C files, compiled anew.
    pub fn compile(&self, name: &str, options: &[&str]) -> anyhow::Result<PathBuf> {
        let (source, program) = (
            root().join(TESTS).join(format!("{name}.c")),
            self.folder.join(name),
        );
        let mut compiler = Command::new("cc");
        compiler
            .args(["-std=gnu11", "-O1", "-Wall", "-Wextra", "-Werror"])
            .args(options);
        self.llama
            .compile(compiler, &source, &program)
            .map(|()| program)
    }

    /// `program`, with a plug-in that offers `backend`.
    pub fn command(&self, program: impl AsRef<OsStr>, backend: &str) -> anyhow::Result<Command> {
        let mut command = Command::new(program);
        command.current_dir(&self.folder).stdin(Stdio::null());
        command.env("LD_LIBRARY_PATH", self.llama.libraries());
        // Else ggml's idle threads spin on the cores that the emulators need.
        command.env("OMP_WAIT_POLICY", "passive");
        if backend != GGML {
            command.env("GGML_BACKEND_PATH", &self.plugin);
            command.env("HETEROVDIFF_GGML_DEVICES", backend);
            command.env("HETEROVDIFF_QEMU", output_folder("qemu")?);
        }
        Ok(command)
    }

    /// Prose that is pinned with llama.cpp, and newer than the model.
    pub fn text(&self) -> PathBuf {
        self.llama.source("CONTRIBUTING.md")
    }
}

/// ggml's name for `backend`.
pub fn device(backend: &str) -> String {
    match backend {
        GGML => backend.into(),
        _ => format!("HVD-{}", backend.to_uppercase()),
    }
}

impl Printed {
    /// Runs `command` to its end, whatever that is.
    pub fn by(command: &mut Command) -> anyhow::Result<Self> {
        let program = Path::new(command.get_program()).display().to_string();
        let ended = command
            .output()
            .with_context(|| format!("cannot run {program}"))?;
        Ok(Self {
            output: String::from_utf8_lossy(&ended.stdout).into(),
            log: String::from_utf8_lossy(&ended.stderr).into(),
            has_succeeded: ended.status.success(),
        })
    }

    /// Likewise, but a failure is an error.
    pub fn by_success_of(command: &mut Command) -> anyhow::Result<Self> {
        let printed = Self::by(command)?;
        ensure!(
            printed.has_succeeded,
            "{command:?} failed:\n{}",
            printed.end_of_log()
        );
        Ok(printed)
    }

    /// The word after the last `label`.
    pub fn after<T: FromStr>(&self, label: &str) -> anyhow::Result<T> {
        let rest = [&self.output, &self.log]
            .into_iter()
            .find_map(|text| text.rsplit_once(label));
        let figure = rest.and_then(|(_, rest)| rest.split_whitespace().next()?.parse().ok());
        figure
            .with_context(|| format!("there is no figure after `{label}`:\n{}", self.end_of_log()))
    }

    /// How many runs the plug-in made, and of how many programs. llama.cpp can leave a device
    /// unused and say nothing, and then this fails.
    pub fn runs_and_programs(&self) -> anyhow::Result<[usize; 2]> {
        Ok([self.after("heterovdiff: ")?, self.after(" runs of ")?])
    }

    pub fn end_of_log(&self) -> String {
        let lines: Vec<_> = self.log.lines().collect();
        lines[lines.len().saturating_sub(20)..].join("\n")
    }
}
