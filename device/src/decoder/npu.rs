//! The NPU's banks are regions of its arena, which the CPU reads and writes in place.

use std::ops::Deref;

use heterovdiff_layout::decoder::{self, Buffer, EngineError, Plan, Record, Step, Work};

use super::{Backend, check_plan, no_room};
use crate::memory::{Allocator, Arena, Region};
use crate::npu::Npu;
use crate::{Engine, Error, Result};

/// The decoder on the NPU. `N` is a handle to the session, such as the host's `Npu`.
pub struct NpuDecoder<N> {
    npu: N,
    arena: Arena,
}

impl<N: Deref<Target = Npu> + Clone> NpuDecoder<N> {
    /// Decodes in `arena`, which is the denoiser's if there is one.
    #[must_use]
    pub fn new(npu: &N, arena: Arena) -> Self {
        let npu = npu.clone();
        Self { npu, arena }
    }

    fn map_banks(&self, weights: &Region, plan: &Plan) -> Result<Vec<Region>> {
        self.npu.map(weights)?;
        let bank = |(slot, &bytes)| {
            let region = self.arena.region(slot, bytes)?;
            self.npu.map(&region).map(|()| region)
        };
        plan.banks().iter().enumerate().map(bank).collect()
    }
}

impl<N: Deref<Target = Npu> + Clone> Backend for NpuDecoder<N> {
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
        if plan
            .steps()
            .any(|step| matches!(step.work, Work::Attend(_)))
        {
            self.npu.check_attention()?;
        }
        let banks = self.map_banks(weights, plan).map_err(|cause| {
            // Half an arena would only take the denoiser's address space.
            self.release();
            no_room(Engine::Npu, plan, cause)
        })?;
        Ok(Box::new(Open {
            npu: &self.npu,
            weights,
            banks,
            readback: Vec::new(),
        }))
    }

    fn release(&mut self) {
        self.arena.clear();
        self.npu.prune();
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

    /// A frame uses 3 of its tiles' 32 channels, so most of a copy would be padding.
    fn show(&mut self, source: Buffer, look: &mut dyn FnMut(&[u8])) -> Result<(), EngineError> {
        look(&self.banks[source.bank].read()?[source.bytes()]);
        Ok(())
    }
}
