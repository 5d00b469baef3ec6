//! Shares buffers with another process: messages over a Unix socket, with descriptors beside them.
//!
//! A message is a 32-bit length and then its bytes. The descriptors travel with the length.

mod peer;
mod socket;

use std::{
    io::{self, IoSlice, IoSliceMut, Read},
    mem::MaybeUninit,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::net::UnixStream,
    },
    time::Duration,
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::{Errno, retry_on_intr},
    net::{
        RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
        SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
    },
};

pub use self::peer::{Peer, Sender, with_pulse};
pub use self::socket::{connect, listen};

const MAX_BYTES: usize = 1 << 20;
const MAX_FDS: usize = 2;

/// Sends one message, with at most two descriptors.
pub fn send(socket: &UnixStream, body: &[u8], fds: &[BorrowedFd<'_>]) -> io::Result<()> {
    let packet = [&(body.len() as u32).to_le_bytes()[..], body].concat();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
    let mut beside = SendAncillaryBuffer::new(&mut space);
    if !fds.is_empty() {
        beside.push(SendAncillaryMessage::ScmRights(fds));
    }
    let mut rest = &packet[..];
    while !rest.is_empty() {
        // Without this flag a dead peer would kill a C host by SIGPIPE.
        let flags = SendFlags::NOSIGNAL;
        let sent = retry_on_intr(|| sendmsg(socket, &[IoSlice::new(rest)], &mut beside, flags))?;
        beside.clear();
        rest = &rest[sent..];
    }
    Ok(())
}

/// Waits for the next message.
pub fn receive(mut socket: &UnixStream) -> io::Result<(Vec<u8>, Vec<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
    let mut beside = RecvAncillaryBuffer::new(&mut space);
    let mut length = [0; 4];
    let received = retry_on_intr(|| {
        let into = &mut [IoSliceMut::new(&mut length)];
        recvmsg(socket, into, &mut beside, RecvFlags::CMSG_CLOEXEC)
    })?;
    let mut fds = Vec::new();
    for message in beside.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            fds.extend(rights);
        }
    }
    socket.read_exact(&mut length[received.bytes..])?;
    let length = u32::from_le_bytes(length) as usize;
    if length > MAX_BYTES {
        return Err(io::Error::other("a message is too long"));
    }
    let mut body = vec![0; length];
    socket.read_exact(&mut body)?;
    Ok((body, fds))
}

/// Whether a message, a connection or the end of the stream arrives within `wait`.
pub fn is_readable(socket: impl AsFd, wait: Duration) -> bool {
    let wait = Timespec::try_from(wait).unwrap_or_default();
    let ready = poll(&mut [PollFd::new(&socket, PollFlags::IN)], Some(&wait));
    !matches!(ready, Ok(0) | Err(Errno::INTR))
}

/// Whether `error` means that the other process has closed its end.
pub fn is_hangup(error: &io::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    matches!(error.kind(), BrokenPipe | ConnectionReset | UnexpectedEof)
}
