//! The owner's end.

use std::{io, ops::Range, os::unix::net::UnixStream, sync::Arc, time::Duration};

use heterovdiff_device::ipc;
use heterovdiff_layout::{Expert, PassInputs};

use super::wire::{self, Call, RegionInfo, Reply, Request};
use crate::{Arena, Engine, Error, Executor, Memfd, Monitor, Region, Result, Weights};

/// An executor that another process [`serve`](super::serve)s. Dropping it ends that service.
pub struct RemoteExecutor {
    socket: UnixStream,
    engine: Engine,
    weights: Weights,
    inputs: Arena,
    description: String,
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
            socket,
            engine,
            weights: weights.clone(),
            inputs: Arena::new(Arc::new(Memfd)),
            description: String::new(),
        };
        let open = Request::Open {
            version: wire::VERSION,
            shape: bytemuck::bytes_of(weights.layout().shape()).to_vec(),
            blocks: weights.blocks().len(),
        };
        remote.send(&open, &[])?;
        for block in weights.blocks() {
            remote.send(&Request::Block(RegionInfo::of(block)), &[block])?;
        }
        remote.description = match remote.reply(|| monitor.check())? {
            Reply::Ready(description) => description,
            other => return Err(remote.error(other)),
        };
        Ok(remote)
    }

    fn send(&self, request: &Request, regions: &[&Region]) -> Result<()> {
        let fds: Option<Vec<_>> = regions.iter().map(|region| region.fd()).collect();
        let rule = "a region needs a descriptor to reach another process";
        let fds = fds.ok_or_else(|| Error::Invalid(rule.into()))?;
        match wire::send(&self.socket, request, &fds) {
            // The reply that follows says why the process left.
            Err(error) if !ipc::is_hangup(&error) => Err(self.lost(&error)),
            _ => Ok(()),
        }
    }

    /// The next reply, with `meanwhile` called first and then every few milliseconds.
    fn reply(&self, mut meanwhile: impl FnMut() -> Result<()>) -> Result<Reply> {
        meanwhile()?;
        while !ipc::is_readable(&self.socket, Duration::from_millis(20)) {
            meanwhile()?;
        }
        let (reply, _) = wire::receive(&self.socket).map_err(|error| self.lost(&error))?;
        Ok(reply)
    }

    fn lost(&self, error: &io::Error) -> Error {
        match ipc::is_hangup(error) {
            true => Error::engine(self.engine, "its process has ended"),
            false => Error::engine(self.engine, format!("its process is unreachable: {error}")),
        }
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

    fn run_blocks(
        &mut self,
        blocks: Range<usize>,
        pass: &PassInputs<'_>,
        hidden: &Region,
        monitor: &dyn Monitor,
    ) -> Result<()> {
        self.weights.check_call(&blocks, pass, hidden)?;
        let parts = [pass.modulation, pass.rope, pass.context.rows];
        let inputs = self.share(parts)?;
        let call = Call {
            blocks,
            tokens: pass.tokens,
            is_detail: pass.expert == Expert::Detail,
            last_row_count: pass.context.last_row_count,
            lengths: parts.map(<[f32]>::len),
            hidden: RegionInfo::of(hidden),
            inputs: RegionInfo::of(&inputs),
        };
        let _lent = hidden.lend();
        self.send(&Request::Run(call), &[hidden, &inputs])?;
        // The other process may write `hidden` until it answers, so a cancel waits for that too.
        let mut told = false;
        let mut pass_on_cancel = || {
            if !told && monitor.is_cancelled() {
                told = true;
                self.send(&Request::Cancel, &[])?;
            }
            Ok(())
        };
        loop {
            match self.reply(&mut pass_on_cancel)? {
                Reply::BlockDone(block) => monitor.block_done(block),
                Reply::Done => return Ok(()),
                other => return Err(self.error(other)),
            }
        }
    }
}
