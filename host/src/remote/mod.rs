//! The two-process form: an executor in another process, on the owner's own pages.
//!
//! The owner sends the descriptor of each region over a Unix socket, so the weights exist once.
//! The other process knows no model, and a driver that crashes takes only that process down: the
//! owner sees [`Error::Engine`](crate::Error::Engine).

mod client;
mod server;
mod socket;
mod wire;

pub use client::RemoteExecutor;
pub use server::serve;
pub use socket::{connect, listen};
