//! The NPU's banks are regions of its arena, which the CPU reads and writes in place.

use heterovdiff_layout::decoder::{self, Buffer, EngineError, Plan, Record, Step};

use super::{Backend, check_plan};
use crate::npu::Npu;
use crate::{Allocator, Arena, Engine, Error, Region, Result};

/// The decoder on the NPU.
pub struct NpuDecoder {
    npu: Npu,
    arena: Arena,
}

impl NpuDecoder {
    /// Decodes in `arena`, which is the denoiser's if there is one.
    #[must_use]
    pub fn new(npu: &Npu, arena: Arena) -> Self {
        let npu = npu.clone();
        Self { npu, arena }
    }
}

impl Backend for NpuDecoder {
    fn engine(&self) -> Engine {
        Engine::Npu
    }

    fn allocator(&self) -> &dyn Allocator {
        self.arena.allocator()
    }

    fn open<'a>(
        &'a mut self,
        weights: &'a Region,
        plan: &Plan,
    ) -> Result<Box<dyn decoder::Engine + 'a>> {
        check_plan(plan, Engine::Npu)?;
        let banks = plan.banks().iter().enumerate();
        let banks = banks.map(|(slot, &bytes)| self.arena.region(slot, bytes));
        Ok(Box::new(Open {
            npu: &self.npu,
            weights,
            banks: banks.collect::<Result<_>>()?,
            readback: Vec::new(),
        }))
    }
}

struct Open<'a> {
    npu: &'a Npu,
    weights: &'a Region,
    banks: Vec<Region>,
    readback: Vec<u8>,
}

impl decoder::Engine for Open<'_> {
    fn write(&mut self, target: Buffer, bytes: &[u8]) -> Result<(), EngineError> {
        self.banks[target.bank].write()?[target.bytes()].copy_from_slice(bytes);
        Ok(())
    }

    fn run(&mut self, steps: &[Step]) -> Result<(), EngineError> {
        let records: Vec<Record> = steps.iter().map(Step::to_record).collect();
        let records = bytemuck::cast_slice(&records);
        match self.npu.run_decoder(self.weights, &self.banks, records) {
            // Whoever reports the decode's failure names the engine.
            Err(Error::Engine { message, .. }) => Err(message.into()),
            outcome => Ok(outcome?),
        }
    }

    fn read(&mut self, source: Buffer) -> Result<&[u8], EngineError> {
        self.banks[source.bank].read()?[source.bytes()].clone_into(&mut self.readback);
        Ok(&self.readback)
    }
}
