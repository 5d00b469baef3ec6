//! A named socket that only its user can open. A child process needs none: give it one end of
//! [`UnixStream::pair`].

use std::{
    fs, io,
    os::unix::{
        fs::FileTypeExt,
        net::{UnixDatagram, UnixListener, UnixStream},
    },
    path::Path,
    thread,
    time::{Duration, Instant},
};

use rustix::{
    fs::Mode,
    net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType},
};

use super::is_readable;
use crate::{Error, Result};

/// Waits at `path` for one process of the same user, until `check` gives an error.
pub fn listen(path: &Path, check: &dyn Fn() -> Result<()>) -> Result<UnixStream> {
    let failed = |cause| Error::system(format!("listen at {}", path.display()), cause);
    if is_abandoned(path) {
        fs::remove_file(path).map_err(failed)?;
    }
    let listener = bind_private(path).map_err(failed)?;
    let accept = || loop {
        check()?;
        if is_readable(&listener, Duration::from_millis(50)) {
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

/// Connects to an owner of the same user that listens at `path`, or starts to within
/// `patience`.
///
/// # Errors
/// If there is none.
pub fn connect(path: &Path, patience: Duration) -> Result<UnixStream> {
    use io::ErrorKind::{ConnectionRefused, NotFound};
    let started = Instant::now();
    let connected = loop {
        match UnixStream::connect(path) {
            Err(error)
                if matches!(error.kind(), NotFound | ConnectionRefused)
                    && started.elapsed() < patience =>
            {
                thread::sleep(Duration::from_millis(50));
            }
            connected => break connected,
        }
    };
    connected
        .and_then(|socket| check_same_user(&socket).map(|()| socket))
        .map_err(|cause| Error::system(format!("connect to {}", path.display()), cause))
}

/// Asks with a datagram socket, which a live listener refuses by its type and never has to accept.
fn is_abandoned(path: &Path) -> bool {
    fs::symlink_metadata(path).is_ok_and(|found| found.file_type().is_socket())
        && UnixDatagram::unbound()
            .and_then(|probe| probe.connect(path))
            .is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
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
