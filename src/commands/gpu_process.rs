//! `heterovdiff gpu-process`.

use std::os::{fd::AsFd, unix::net::UnixStream};
use std::{io, path::PathBuf, time::Duration};

use anyhow::Context;
use heterovdiff::host::remote;

use crate::cli::engines::GpuSettings;

/// An owner that was started at the same moment opens its model before it listens.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct Args {
    /// Where `generate --gpu-socket` listens; without it, standard input is the socket
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
    #[command(flatten)]
    gpu: GpuSettings,
}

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
