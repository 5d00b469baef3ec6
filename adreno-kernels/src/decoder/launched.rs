//! A decoder's plan on a launcher.

use std::{ops::DerefMut, time::Duration};

use heterovdiff_layout::decoder::{self, Engine, EngineError, Step};

use super::{BANKS, Programs, Steps, Tiling};
use crate::Kernels;
use crate::launcher::{Buffer, Error, Launcher};

/// How long a batch may grow, in seconds.
const MOMENT: f64 = 0.05;

/// The arena of one decode, and the engine that a [`decoder::Decoding`] drives. `L` is a
/// `&mut Launcher`, or a guard of one.
pub struct Launched<L> {
    banks: Vec<Buffer>,
    weights: Buffer,
    launcher: L,
    kernels: Kernels,
    tiling: Option<Tiling>,
    programs: Programs,
    /// What the batches so far have done, and their time on the device.
    work: (u64, Duration),
    readback: Vec<u8>,
}

impl<L: DerefMut<Target = Launcher>> Launched<L> {
    /// Frees the launcher's scratch and allocates the banks of `plan` in its place. `weights` holds
    /// the weight region of the plan's program.
    ///
    /// # Errors
    /// If the device refuses the memory.
    pub fn new(
        mut launcher: L,
        kernels: &Kernels,
        plan: &decoder::Plan,
        weights: Buffer,
    ) -> Result<Self, Error> {
        launcher.release_scratch();
        let banks = plan.banks().iter().map(|&bytes| launcher.buffer(bytes));
        Ok(Self {
            banks: banks.collect::<Result<_, _>>()?,
            weights,
            launcher,
            kernels: *kernels,
            tiling: None,
            programs: Programs::new(),
            work: (0, Duration::ZERO),
            readback: Vec::new(),
        })
    }

    /// Sets [`Steps::tiling`].
    #[must_use]
    pub fn with_tiling(mut self, tiling: Option<Tiling>) -> Self {
        self.tiling = tiling;
        self
    }
}

impl<L: DerefMut<Target = Launcher>> Engine for Launched<L> {
    fn write(&mut self, target: decoder::Buffer, bytes: &[u8]) -> Result<(), EngineError> {
        let bank = &self.banks[target.bank];
        Ok(self.launcher.write_at(bank, target.offset, bytes)?)
    }

    fn run(&mut self, steps: &[Step]) -> Result<(), EngineError> {
        let tiling = self.tiling;
        let plan = Steps { steps, tiling }.plan_with(&self.kernels, &mut self.programs)?;
        let banks = BANKS.iter().copied().zip(&self.banks);
        let buffers = banks.chain([("weights", &self.weights)]);
        let used = buffers.filter(|(name, _)| plan.buffer_bytes(name) > 0);
        self.work.1 += self.launcher.run(&plan, &Vec::from_iter(used))?.span;
        self.work.0 += plan.operations();
        Ok(())
    }

    fn operations_at_once(&self) -> u64 {
        let (operations, time) = self.work;
        // A queue without profiling gives no time.
        match time.is_zero() {
            true => 0,
            false => (operations as f64 * MOMENT / time.as_secs_f64()) as u64,
        }
    }

    fn read(&mut self, source: decoder::Buffer) -> Result<&[u8], EngineError> {
        self.readback.resize(source.len, 0);
        let bank = &self.banks[source.bank];
        (self.launcher).read_at(bank, source.offset, &mut self.readback)?;
        Ok(&self.readback)
    }
}
