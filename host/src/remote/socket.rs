//! A named socket that only its user can open. A child process needs none: give it one end of
//! [`UnixStream::pair`].

use std::{
    fs, io,
    os::unix::net::{UnixListener, UnixStream},
    path::Path,
    time::Duration,
};

use rustix::{
    fs::Mode,
    net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType},
};

use super::wire;
use crate::{Error, Monitor, Result};

/// Creates a socket at `path` with mode 0600, waits for one process of the same user, and removes
/// the name again.
///
/// # Errors
/// If `path` exists or cannot be made, or `monitor` cancels.
pub fn listen(path: &Path, monitor: &dyn Monitor) -> Result<UnixStream> {
    let failed = |cause| Error::system(format!("listen at {}", path.display()), cause);
    let listener = bind_private(path).map_err(failed)?;
    let accept = || loop {
        monitor.check()?;
        if wire::is_readable(&listener, Duration::from_millis(50)) {
            let (socket, _) = listener.accept().map_err(failed)?;
            if check_same_user(&socket).is_ok() {
                return Ok(socket);
            }
        }
    };
    let socket = accept();
    let _ = fs::remove_file(path);
    socket
}

/// Connects to an owner of the same user that [`listen`]s at `path`.
///
/// # Errors
/// If there is none.
pub fn connect(path: &Path) -> Result<UnixStream> {
    UnixStream::connect(path)
        .and_then(|socket| check_same_user(&socket).map(|()| socket))
        .map_err(|cause| Error::system(format!("connect to {}", path.display()), cause))
}

fn bind_private(path: &Path) -> io::Result<UnixListener> {
    let (family, flags) = (AddressFamily::UNIX, SocketFlags::CLOEXEC);
    let socket = rustix::net::socket_with(family, SocketType::STREAM, flags, None)?;
    // Linux gives the new name the socket's own mode, so it is never open to others.
    rustix::fs::fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
    rustix::net::bind(&socket, &SocketAddrUnix::new(path)?)?;
    rustix::net::listen(&socket, 1)?;
    Ok(socket.into())
}

/// The mode does not stop root, nor prove who is listening.
fn check_same_user(socket: &UnixStream) -> io::Result<()> {
    if rustix::net::sockopt::socket_peercred(socket)?.uid == rustix::process::geteuid() {
        return Ok(());
    }
    Err(io::Error::other("the other process is another user's"))
}
