//! Runs a decoder's plan on the NPU or the GPU.
//!
//! The plan comes from [`heterovdiff_layout::decoder`]. Here its banks become regions of the
//! engine's [`Arena`], and its steps go to a [`Backend`].

use heterovdiff_layout::decoder::{self, Buffer, EngineError, Format, Plan, Step};

use crate::{Arena, Engine, Error, Region, Result};

/// An engine's decoder kernels.
pub trait Backend {
    /// Which engine this is. Its rows are in [`format`] of it.
    fn engine(&self) -> Engine;

    /// The working memory that the decoder shares with the denoiser.
    fn arena(&self) -> &Arena;

    /// Runs at most [`decoder::MAX_BATCH`] steps in order.
    ///
    /// # Errors
    /// If the engine fails or a value overflows.
    fn run(&mut self, weights: &Region, banks: &[Region], steps: &[Step]) -> Result<()>;

    /// Copies `bytes` to `offset` of a bank, where later steps see them.
    ///
    /// # Errors
    /// If the engine fails.
    fn write(&mut self, bank: &Region, offset: usize, bytes: &[u8]) -> Result<()> {
        bank.write()?[offset..][..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    /// Copies what earlier steps left at `offset` of a bank to `bytes`.
    ///
    /// # Errors
    /// If the engine fails.
    fn read(&mut self, bank: &Region, offset: usize, bytes: &mut [u8]) -> Result<()> {
        bytes.copy_from_slice(&bank.read()?[offset..][..bytes.len()]);
        Ok(())
    }
}

/// How `engine` stores rows of pixels.
#[must_use]
pub const fn format(engine: Engine) -> Format {
    match engine {
        Engine::Gpu => Format::Quantised,
        Engine::Npu => Format::HalfTiles,
        Engine::Cpu => Format::Float,
    }
}

/// A backend with the weights and the banks of one decode, ready for a [`decoder::Decoding`].
pub struct Session<'a> {
    backend: &'a mut dyn Backend,
    weights: &'a Region,
    banks: Vec<Region>,
    readback: Vec<u8>,
}

impl<'a> Session<'a> {
    /// Takes the banks of `plan` from the backend's arena. `weights` is the one copy of its
    /// program's weights, which serves both engines.
    ///
    /// # Errors
    /// If the plan is for another engine, or the allocator refuses.
    pub fn new(backend: &'a mut dyn Backend, weights: &'a Region, plan: &Plan) -> Result<Self> {
        let engine = backend.engine();
        if plan.format() != format(engine) {
            return Err(Error::Invalid(format!("this plan is not for the {engine}")));
        }
        let banks = plan.banks().iter().enumerate();
        let banks = banks.map(|(slot, &bytes)| backend.arena().region(slot, bytes.max(1)));
        Ok(Self {
            banks: banks.collect::<Result<_>>()?,
            backend,
            weights,
            readback: Vec::new(),
        })
    }
}

impl decoder::Engine for Session<'_> {
    fn write(&mut self, target: Buffer, bytes: &[u8]) -> Result<(), EngineError> {
        let bank = &self.banks[target.bank];
        Ok(self.backend.write(bank, target.offset, bytes)?)
    }

    fn run(&mut self, steps: &[Step]) -> Result<(), EngineError> {
        Ok(self.backend.run(self.weights, &self.banks, steps)?)
    }

    fn read(&mut self, source: Buffer) -> Result<&[u8], EngineError> {
        self.readback.resize(source.len, 0);
        let bank = &self.banks[source.bank];
        self.backend.read(bank, source.offset, &mut self.readback)?;
        Ok(&self.readback)
    }
}
