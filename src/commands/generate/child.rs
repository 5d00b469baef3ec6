//! Starts `heterovdiff gpu-process`, for `--gpu-process`.

use std::os::fd::OwnedFd;
use std::os::unix::{net::UnixStream, process::CommandExt};
use std::process::{Child, Command};
use std::{env, thread, time::Duration};

use anyhow::Context;

use crate::cli::engines::GpuSettings;

/// A child that runs the GPU. It holds no file of its own, so dropping this simply ends it.
pub struct GpuProcess(Child);

impl GpuProcess {
    /// Returns the child, and the owner's end of a socket that has no name.
    pub fn start(flags: &GpuSettings) -> anyhow::Result<(Self, UnixStream)> {
        let (ours, theirs) = UnixStream::pair()?;
        let child = Command::new(env::current_exe()?)
            .arg("gpu-process")
            .args(flags.to_args())
            .stdin(OwnedFd::from(theirs))
            // Ctrl-C goes to the owner alone, or it would look like a failure of the GPU.
            .process_group(0)
            .spawn()
            .context("cannot start the GPU's process")?;
        Ok((Self(child), ours))
    }
}

impl Drop for GpuProcess {
    fn drop(&mut self) {
        let _ = self.0.kill();
        // A process that is stuck inside its driver cannot end, and must not hold up this one.
        for _ in 0..1000 {
            if !matches!(self.0.try_wait(), Ok(None)) {
                return;
            }
            thread::sleep(Duration::from_millis(2));
        }
    }
}
