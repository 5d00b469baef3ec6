//! The owner's end.

use std::time::{Duration, Instant};
use std::{ops::Range, os::unix::net::UnixStream, sync::Arc};

use heterovdiff_device::ipc::Peer;
use heterovdiff_layout::{Expert, PassInputs, wan::Sparsity};

use super::wire::{self, Call, RegionInfo, Reply, Request};
use crate::{Arena, Arithmetic, Engine, Error, Executor, Memfd, Monitor, Region, Result, Weights};

/// How long a cancelled call waits for the other process to stop.
const GRACE: Duration = Duration::from_secs(2);

/// An executor that another process [`serve`](super::serve)s. Dropping it ends that service.
///
/// If a call ends without that process's answer, its hidden state can never be used again.
pub struct RemoteExecutor {
    peer: Peer,
    /// Whether a call has had no answer yet.
    is_busy: bool,
    engine: Engine,
    weights: Weights,
    inputs: Arena,
    description: String,
    arithmetic: Arithmetic,
}

impl RemoteExecutor {
    /// Passes `weights` to the process at the other end of `socket`, and waits until its `engine`
    /// is ready.
    ///
    /// # Errors
    /// [`Error::Unavailable`] if that process has no such engine; [`Error::Engine`] if it fails.
    pub fn new(
        socket: UnixStream,
        engine: Engine,
        weights: &Weights,
        monitor: &dyn Monitor,
    ) -> Result<Self> {
        let mut remote = Self {
            peer: Peer::new(socket, engine)?,
            is_busy: false,
            engine,
            weights: weights.clone(),
            inputs: Arena::new(Arc::new(Memfd)),
            description: String::new(),
            arithmetic: Arithmetic::default(),
        };
        let open = Request::Open {
            version: wire::VERSION,
            shape: bytemuck::bytes_of(weights.layout().shape()).to_vec(),
            is_gated: weights.layout().gate().is_some(),
            blocks: weights.blocks().len(),
        };
        remote.send(&open, &[])?;
        for block in weights.blocks() {
            remote.send(&Request::Block(RegionInfo::of(block)), &[block])?;
        }
        (remote.description, remote.arithmetic) = match remote.reply(|_| monitor.check())? {
            Reply::Ready(description, arithmetic) => (description, arithmetic),
            other => return Err(remote.error(other)),
        };
        Ok(remote)
    }

    fn send(&mut self, request: &Request, regions: &[&Region]) -> Result<()> {
        let fds: Option<Vec<_>> = regions.iter().map(|region| region.fd()).collect();
        let rule = "a region needs a descriptor to reach another process";
        let fds = fds.ok_or_else(|| Error::Invalid(rule.into()))?;
        self.peer.send(&wire::encode(request), &fds)
    }

    fn reply(&mut self, meanwhile: impl FnMut(&mut Peer) -> Result<()>) -> Result<Reply> {
        let reply = serde_json::from_slice(&self.peer.receive(meanwhile)?);
        let reply = reply.map_err(|cause| Error::engine(self.engine, cause))?;
        self.is_busy &= matches!(reply, Reply::BlockDone(_) | Reply::Abandoned);
        Ok(reply)
    }

    fn error(&self, reply: Reply) -> Error {
        let engine = self.engine;
        match reply {
            Reply::Cancelled => Error::Cancelled,
            Reply::NotFinite(block) => Error::NotFinite { engine, block },
            Reply::Unavailable(reason) => Error::unavailable(engine, reason),
            Reply::Failed(message) => Error::engine(engine, message),
            _ => Error::engine(engine, "its process answered out of turn"),
        }
    }

    fn share(&self, parts: [&[f32]; 3]) -> Result<Region> {
        let bytes = parts.iter().map(|part| size_of_val(*part)).sum();
        let region = self.inputs.region(0, bytes)?;
        let mut start = 0;
        for part in parts {
            region.write()?.floats_mut()[start..][..part.len()].copy_from_slice(part);
            start += part.len();
        }
        Ok(region)
    }
}

impl Executor for RemoteExecutor {
    fn engine(&self) -> Engine {
        self.engine
    }

    fn describe(&self) -> String {
        format!("{}, in its own process", self.description)
    }

    fn arithmetic(&self) -> Arithmetic {
        self.arithmetic.clone()
    }

    fn run_blocks(
        &mut self,
        blocks: Range<usize>,
        pass: &PassInputs<'_>,
        hidden: &Region,
        monitor: &dyn Monitor,
    ) -> Result<()> {
        self.run_sparse_blocks(blocks, pass, None, hidden, monitor)
    }

    fn run_sparse_blocks(
        &mut self,
        blocks: Range<usize>,
        pass: &PassInputs<'_>,
        sparsity: Option<Sparsity>,
        hidden: &Region,
        monitor: &dyn Monitor,
    ) -> Result<()> {
        self.weights.check_call(&blocks, pass, hidden)?;
        while self.is_busy {
            self.reply(|_| monitor.check())?;
        }
        let parts = [pass.modulation, pass.rope, pass.context.rows];
        let inputs = self.share(parts)?;
        let call = Call {
            blocks,
            tokens: pass.tokens,
            is_detail: pass.expert == Expert::Detail,
            last_row_count: pass.context.last_row_count,
            sparsity: sparsity.map(|it| (bytemuck::bytes_of(&it.groups).to_vec(), it.chosen)),
            lengths: parts.map(<[f32]>::len),
            hidden: RegionInfo::of(hidden),
            inputs: RegionInfo::of(&inputs),
        };
        let _lent = hidden.lend();
        hidden.check_not_abandoned()?;
        self.send(&Request::Run(call), &[hidden, &inputs])?;
        self.is_busy = true;
        // The other process may write `hidden` until it answers, so a cancel waits a little for that.
        let mut told: Option<Instant> = None;
        let mut pass_on_cancel = |peer: &mut Peer| match told {
            Some(told) if told.elapsed() > GRACE => Err(Error::Cancelled),
            None if monitor.is_cancelled() => {
                told = Some(Instant::now());
                peer.send(&wire::encode(&Request::Cancel), &[])
            }
            _ => Ok(()),
        };
        loop {
            let reply = self.reply(&mut pass_on_cancel);
            match reply.inspect_err(|_| hidden.abandon())? {
                Reply::BlockDone(block) => monitor.block_done(block),
                Reply::Abandoned => hidden.abandon(),
                Reply::Done => return Ok(()),
                other => return Err(self.error(other)),
            }
        }
    }
}
