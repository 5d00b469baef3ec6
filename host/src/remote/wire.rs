//! The messages: a 32-bit length, then JSON, with descriptors beside the length.

use std::{
    io::{self, IoSlice, IoSliceMut, Read},
    mem::MaybeUninit,
    ops::Range,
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
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{Region, memory::Kind};

pub(super) const VERSION: u32 = 1;
const MAX_BYTES: usize = 1 << 20;
const MAX_FDS: usize = 2;

/// How to map the descriptor that travels beside it.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct RegionInfo {
    pub(super) kind: Kind,
    pub(super) bytes: usize,
}

impl RegionInfo {
    pub(super) fn of(region: &Region) -> Self {
        let (kind, bytes) = (region.kind(), region.bytes());
        Self { kind, bytes }
    }
}

/// A call of `run_blocks`. The inputs region holds the modulation, rotary table and context.
#[derive(Serialize, Deserialize)]
pub(super) struct Call {
    pub(super) blocks: Range<usize>,
    pub(super) tokens: usize,
    pub(super) is_detail: bool,
    pub(super) last_row_count: u32,
    pub(super) lengths: [usize; 3],
    pub(super) hidden: RegionInfo,
    pub(super) inputs: RegionInfo,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    /// Followed by that many [`Request::Block`]s.
    Open {
        version: u32,
        shape: Vec<u8>,
        blocks: usize,
    },
    Block(RegionInfo),
    Run(Call),
    Cancel,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Reply {
    Ready(String),
    BlockDone(usize),
    Done,
    Cancelled,
    NotFinite(usize),
    Unavailable(String),
    Failed(String),
}

pub(super) fn send(
    socket: &UnixStream,
    message: &impl Serialize,
    fds: &[BorrowedFd<'_>],
) -> io::Result<()> {
    let body = serde_json::to_vec(message)?;
    let packet = [&(body.len() as u32).to_le_bytes()[..], &body].concat();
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

pub(super) fn receive<T: DeserializeOwned>(
    mut socket: &UnixStream,
) -> io::Result<(T, Vec<OwnedFd>)> {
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
    Ok((serde_json::from_slice(&body)?, fds))
}

/// Whether a message, a connection or the end of the stream arrives within `wait`.
pub(super) fn is_readable(socket: impl AsFd, wait: Duration) -> bool {
    let wait = Timespec::try_from(wait).unwrap_or_default();
    let ready = poll(&mut [PollFd::new(&socket, PollFlags::IN)], Some(&wait));
    !matches!(ready, Ok(0) | Err(Errno::INTR))
}

pub(super) fn is_hangup(error: &io::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    matches!(error.kind(), BrokenPipe | ConnectionReset | UnexpectedEof)
}
