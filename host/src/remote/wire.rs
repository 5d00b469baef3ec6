//! The messages, in JSON, with the descriptors of their regions beside them.

use std::{io, ops::Range, os::fd::OwnedFd, os::unix::net::UnixStream};

use heterovdiff_device::ipc;
use serde::{Deserialize, Serialize};

use crate::{Arithmetic, Region, memory::Kind};

pub(super) const VERSION: u32 = 3;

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

/// A call of `run_blocks`. The inputs region holds the modulation, RoPE table and context.
#[derive(Serialize, Deserialize)]
pub(super) struct Call {
    pub(super) blocks: Range<usize>,
    pub(super) tokens: usize,
    pub(super) is_detail: bool,
    pub(super) last_row_count: u32,
    /// The bytes of its groups, and how many are chosen.
    pub(super) sparsity: Option<(Vec<u8>, usize)>,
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
        /// An older owner sends none, and must get as far as hearing of its version.
        #[serde(default)]
        is_gated: bool,
        blocks: usize,
    },
    Block(RegionInfo),
    Run(Call),
    Cancel,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Reply {
    Ready(String, Arithmetic),
    BlockDone(usize),
    /// The engine is frozen, and may yet write the hidden state. The error follows.
    Abandoned,
    Done,
    Cancelled,
    NotFinite(usize),
    Unavailable(String),
    Failed(String),
}

pub(super) fn encode(message: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(message).expect("a message is plain data")
}

pub(super) fn receive(socket: &UnixStream) -> io::Result<(Request, Vec<OwnedFd>)> {
    let (body, fds) = ipc::receive(socket)?;
    Ok((serde_json::from_slice(&body)?, fds))
}
