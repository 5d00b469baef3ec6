//! The two-process form: an executor in another process, on the owner's own pages.
//!
//! The owner sends the descriptor of each region over a Unix socket, so the weights exist once.
//! The other process knows no model, and a driver that crashes takes only that process down. Then, or
//! if it freezes, the owner sees [`Error::Engine`](crate::Error::Engine).

mod client;
mod server;
mod wire;

use std::{os::unix::net::UnixStream, path::Path};

pub use client::RemoteExecutor;
#[doc(inline)]
pub use heterovdiff_device::ipc::connect;
pub use server::serve;

/// Creates a socket at `path` with mode 0600, waits for one process of the same user, and removes
/// the name again. It replaces a socket that a killed owner has left.
///
/// # Errors
/// If anything else is at `path`, it cannot be made, or `monitor` cancels.
pub fn listen(path: &Path, monitor: &dyn crate::Monitor) -> crate::Result<UnixStream> {
    heterovdiff_device::ipc::listen(path, &|| monitor.check())
}
