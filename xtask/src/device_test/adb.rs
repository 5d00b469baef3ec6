//! One phone, through `adb`.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

use anyhow::{Context, Result, ensure};

pub struct Adb {
    program: PathBuf,
    serial: Option<String>,
}

impl Adb {
    /// Fails unless the phone is attached and has allowed this computer.
    pub fn connect(program: PathBuf, serial: Option<String>) -> Result<Self> {
        let adb = Self { program, serial };
        let state = adb.run(["get-state"]).context("no phone is ready")?;
        ensure!(state == "device", "the phone is in the state `{state}`");
        Ok(adb)
    }

    pub fn output(&self, arguments: impl IntoIterator<Item: AsRef<OsStr>>) -> Result<Output> {
        let serial = self.serial.iter().flat_map(|serial| ["-s", serial]);
        let mut command = Command::new(&self.program);
        command.args(serial).args(arguments).stdin(Stdio::null());
        let missing = || {
            format!(
                "cannot run {}, which Android's platform tools have",
                self.program.display()
            )
        };
        command.output().with_context(missing)
    }

    /// Returns what it printed, or fails with its message.
    pub fn run(&self, arguments: impl IntoIterator<Item: AsRef<OsStr>>) -> Result<String> {
        let Output {
            status,
            stdout,
            stderr,
        } = self.output(arguments)?;
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim().to_owned();
        ensure!(
            status.success(),
            "adb failed: {}{}",
            text(&stderr),
            text(&stdout)
        );
        Ok(text(&stdout))
    }

    pub fn push(&self, from: &Path, to: &str) -> Result<()> {
        self.run([OsStr::new("push"), from.as_os_str(), OsStr::new(to)])
            .map(drop)
    }
}
