//! `heterovdiff gpu-process`, and starting it.

use std::{
    env, io,
    os::{
        fd::{AsFd, OwnedFd},
        unix::{net::UnixStream, process::CommandExt},
    },
    path::PathBuf,
    process::{Child, Command},
    time::Duration,
};

use anyhow::Context;
use heterovdiff::host::remote;

use super::engines::GpuFlags;

/// An owner that was started at the same moment opens its model before it listens.
const PATIENCE: Duration = Duration::from_secs(60);

/// The command's arguments.
#[derive(clap::Args)]
pub struct Args {
    /// Where `generate --gpu-socket` listens; without it, standard input is the socket
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
    #[command(flatten)]
    gpu: GpuFlags,
}

/// Runs the command.
pub fn run(args: Args) -> anyhow::Result<()> {
    let socket = match &args.socket {
        Some(path) => remote::connect(path, Duration::ZERO).or_else(|_| {
            eprintln!(
                "waiting up to {} s for: heterovdiff generate --gpu-socket {}",
                PATIENCE.as_secs(),
                path.display()
            );
            remote::connect(path, PATIENCE)
        })?,
        None => UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?),
    };
    socket
        .local_addr()
        .context("give --socket, with the path that `generate --gpu-socket` has")?;
    Ok(args.gpu.options().serve_gpu(&socket)?)
}

/// A child that runs the GPU. It holds no file of its own, so dropping this simply ends it.
pub struct GpuProcess(Child);

impl GpuProcess {
    /// Returns the child, and the owner's end of a socket that has no name.
    pub fn start(flags: &GpuFlags) -> anyhow::Result<(Self, UnixStream)> {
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
        let _ = self.0.wait();
    }
}
