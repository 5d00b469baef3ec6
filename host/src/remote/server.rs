//! The engine's end.

use std::{io, os::fd::OwnedFd, os::unix::net::UnixStream, time::Duration};

use heterovdiff_device::ipc;
use heterovdiff_layout::{BlockLayout, Context, Expert, PassInputs, wan::Sparsity};

use super::wire::{self, Call, RegionInfo, Reply, Request};
use crate::{Error, Executor, Monitor, Region, Result, Weights};

/// Maps the owner's weights, makes an executor of them with `open`, and runs its blocks until the
/// owner hangs up or dies. The executor's errors, and `open`'s, go to the owner.
///
/// # Errors
/// If the socket fails in any other way, or a thread cannot start.
pub fn serve<E: Executor>(
    socket: &UnixStream,
    open: impl FnOnce(&Weights) -> Result<E>,
) -> Result<()> {
    let session = |send: ipc::Sender<'_>| -> io::Result<()> {
        let reply = |reply: Reply| send(&wire::encode(&reply));
        let mut executor = match receive_weights(socket).and_then(|weights| open(&weights)) {
            Ok(executor) => executor,
            Err(error) => return reply(refusal(error)),
        };
        reply(Reply::Ready(executor.describe(), executor.arithmetic()))?;
        loop {
            match wire::receive(socket)? {
                (Request::Run(call), fds) => {
                    let result = run(&mut executor, call, fds, &Owner(socket, send));
                    reply(result.map_or_else(refusal, |()| Reply::Done))?;
                }
                (Request::Cancel, _) => {}
                _ => return reply(refusal(malformed())),
            }
        }
    };
    match ipc::with_pulse(socket, session)? {
        Err(error) if !ipc::is_hangup(&error) => Err(Error::system("talk to the owner", error)),
        _ => Ok(()),
    }
}

fn malformed() -> Error {
    Error::Invalid("the owner sent a malformed request".into())
}

fn refusal(error: Error) -> Reply {
    match error {
        Error::Cancelled => Reply::Cancelled,
        Error::NotFinite { block, .. } => Reply::NotFinite(block),
        Error::Unavailable { reason, .. } => Reply::Unavailable(reason),
        Error::Engine { message, .. } => Reply::Failed(message),
        other => Reply::Failed(other.to_string()),
    }
}

fn map(info: RegionInfo, fd: Option<OwnedFd>) -> Result<Region> {
    Region::from_fd(fd.ok_or_else(malformed)?, info.kind, info.bytes)
}

fn receive_weights(socket: &UnixStream) -> Result<Weights> {
    let receive = || wire::receive(socket).map_err(|e| Error::system("receive the weights", e));
    let (shape, is_gated, count) = match receive()?.0 {
        Request::Open {
            version: wire::VERSION,
            shape,
            is_gated,
            blocks,
        } => (shape, is_gated, blocks),
        Request::Open { .. } => {
            let rule = "the two processes are different releases of heterovdiff";
            return Err(Error::Invalid(rule.into()));
        }
        _ => return Err(malformed()),
    };
    let shape = bytemuck::try_pod_read_unaligned(&shape).map_err(|_| malformed())?;
    let layout = BlockLayout::with_gate(shape, is_gated)?;
    let blocks = (0..count).map(|_| match receive()? {
        (Request::Block(info), mut fds) => map(info, fds.pop()),
        _ => Err(malformed()),
    });
    Weights::from_regions(layout, blocks.collect::<Result<_>>()?)
}

fn run(
    executor: &mut impl Executor,
    call: Call,
    mut fds: Vec<OwnedFd>,
    owner: &Owner<'_>,
) -> Result<()> {
    let inputs = map(call.inputs, fds.pop())?;
    let hidden = map(call.hidden, fds.pop())?;
    let inputs = inputs.read()?;
    let mut rest = inputs.floats();
    let [Some(modulation), Some(rope), Some(rows)] = call.lengths.map(|len| rest.split_off(..len))
    else {
        return Err(malformed());
    };
    let pass = PassInputs {
        tokens: call.tokens,
        expert: Expert::ALL[usize::from(call.is_detail)],
        modulation,
        rope,
        context: Context {
            rows,
            last_row_count: call.last_row_count,
        },
    };
    let sparsity = call.sparsity.map(|(groups, chosen)| {
        bytemuck::try_pod_read_unaligned(&groups).map(|groups| Sparsity { groups, chosen })
    });
    let sparsity = sparsity.transpose().map_err(|_| malformed())?;
    let outcome = executor.run_sparse_blocks(call.blocks, &pass, sparsity, &hidden, owner);
    if outcome.is_err() && hidden.read().is_err() {
        let _ = owner.1(&wire::encode(&Reply::Abandoned));
    }
    outcome
}

struct Owner<'a>(&'a UnixStream, ipc::Sender<'a>);

impl Monitor for Owner<'_> {
    fn block_done(&self, block: usize) {
        // If the owner is gone, `is_cancelled` says so next.
        let _ = self.1(&wire::encode(&Reply::BlockDone(block)));
    }

    /// During a call the owner has only two things to say: cancel, or nothing ever again.
    fn is_cancelled(&self) -> bool {
        ipc::is_readable(self.0, Duration::ZERO)
    }
}
