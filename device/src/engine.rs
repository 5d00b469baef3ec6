//! What an engine implements to stand behind a [`Device`].

#![allow(
    dead_code,
    reason = "each engine uses a part, and a build may lack any"
)]

use std::sync::Arc;

use crate::buffer::Memory;
use crate::memory::{Allocator, CpuView, Hold, Memfd, Region};
use crate::program::{Element, Precision, Program, ScoreBlocks};
use crate::{Buffer, Device, Result};

/// An open engine.
pub(crate) trait Prepare: Send + Sync {
    /// The device, in one line for reports.
    fn describe(&self) -> String;

    /// Where its buffers come from.
    fn allocator(&self) -> Arc<dyn Allocator> {
        Arc::new(Memfd)
    }

    /// See [`Device::allocate`].
    fn allocate(&self, bytes: usize) -> Result<Buffer> {
        Buffer::of_guarded(&Region::new(&*self.allocator(), "buffer", bytes)?)
    }

    /// A buffer that starts with `bytes`, for programs to read. It may be the `old` one.
    fn store(&self, bytes: &[u8], old: Option<Buffer>) -> Result<Buffer> {
        let roomy = old.filter(|old| old.bytes() >= bytes.len());
        let buffer = roomy.map_or_else(|| self.allocate(bytes.len()), Ok)?;
        buffer.write()?[..bytes.len()].copy_from_slice(bytes);
        Ok(buffer)
    }

    /// See [`Device::cache_element`].
    fn cache_element(&self) -> Element {
        Element::F16
    }

    /// Fuses, plans and takes scratch. Each run is given the same program again.
    fn prepare(&self, program: Program<'_>) -> Result<Box<dyn Execute>>;

    /// See [`Device::npu_precision`].
    fn npu_precision(&self) -> Option<Precision> {
        None
    }

    /// See [`Device::npu_precision_note`].
    fn npu_precision_note(&self) -> Option<String> {
        None
    }

    /// See [`Device::with_npu_precision`]. `None` if the engine has no such choice.
    fn with_npu_precision(&self, _: Precision) -> Result<Option<Device>> {
        Ok(None)
    }

    /// See [`Device::release_hardware`].
    fn release_hardware(&self) -> Result<()> {
        Ok(())
    }

    fn counts(&self) -> Counts {
        Counts::default()
    }
}

/// What an NPU's session has done so far. Other engines count nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// Calls to the DSP or its driver, of every kind.
    pub round_trips: u64,
    /// Pieces that the window has mapped.
    pub mappings: u64,
    /// See [`Device::score_blocks`].
    pub score_blocks: ScoreBlocks,
}

/// An engine's part of a [`Prepared`](crate::Prepared).
pub(crate) trait Execute: Send {
    /// Runs the program. On return, even with an error, the engine has let go of the buffers, and
    /// the CPU sees what it wrote.
    fn run(&mut self, run: Run<'_>) -> Result<()>;

    /// See [`Prepared::scratch_bytes`](crate::Prepared::scratch_bytes).
    fn scratch_bytes(&self) -> usize {
        0
    }
}

/// One run, which has passed [`Program::check_run`].
pub(crate) struct Run<'a> {
    pub(crate) program: Program<'a>,
    /// By number. `None` is a slot that the program does not use.
    pub(crate) slots: Vec<Option<Slot<'a>>>,
    pub(crate) lengths: &'a [usize],
    /// To be asked on the calling thread. Stop with [`Cause::Cancelled`](crate::program::Cause).
    pub(crate) is_cancelled: &'a dyn Fn() -> bool,
}

/// A buffer whose guard the run holds, so an engine must not take another. A written one shares no
/// byte with any other slot.
pub(crate) struct Slot<'a> {
    pub(crate) memory: &'a Memory,
    pub(crate) is_written: bool,
    /// `None` for a `cl_mem`, which its queue keeps in order.
    pub(crate) hold: Option<Hold<'a>>,
}

impl Slot<'_> {
    /// Its bytes for the CPU, which may write them if the slot is written.
    pub(crate) fn on_cpu(&mut self) -> Result<CpuView<'_>> {
        self.hold.as_mut().ok_or_else(Memory::unmapped)?.on_cpu()
    }

    /// How often the buffer had been open to writing before this run, which adds 1 if it writes it.
    /// An engine's copy of the same version is still good. `None` if others may write it unseen.
    pub(crate) fn version(&self) -> Option<u64> {
        match self.memory {
            Memory::Allocated(_) => self.hold.as_ref().map(Hold::version),
            _ => None,
        }
    }
}
