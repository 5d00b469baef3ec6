//! An FP16 working copy of FP32 rows, which halves the traffic of programs that update them often.

use super::Gpu;
use crate::buffer::Memory;
use crate::memory::{Access, Region};
use crate::program::{Builder, Element, Op, Shape, Tensor};
use crate::{Buffer, Device, Result};

/// What [`Gpu::narrow`] gives.
pub struct Narrowed {
    /// The FP16 rows. They are in the GPU's own memory, so no run brings them back to the CPU.
    pub buffer: Buffer,
    original: Buffer,
    shape: Shape,
    gpu: Gpu,
}

impl Gpu {
    /// Rounds the FP32 rows at the start of `region` to FP16.
    #[doc(hidden)]
    pub fn narrow(&self, region: &Region, shape: Shape) -> Result<Narrowed> {
        let bytes = Tensor::new(0, Element::F16, shape).bytes(&[]).end;
        let version = region.hold(Access::Read)?.version();
        let mut narrowed = Narrowed {
            buffer: Buffer::new(Memory::OpenCl(self.session().launcher.buffer(bytes)?))?,
            original: Buffer::of_shared(region)?,
            shape,
            gpu: self.clone(),
        };
        narrowed.copy(0, 1)?;
        // The GPU has just been shown the region, so writing back need not send it again.
        self.session().views.of(region)?.version = Some(version);
        narrowed.original = Buffer::of_guarded(region)?;
        Ok(narrowed)
    }
}

impl Narrowed {
    /// Replaces the region's rows by these.
    pub fn write_back(self) -> Result<()> {
        self.copy(1, 0)
    }

    /// Slot 0 is the region, and slot 1 the working copy.
    fn copy(&self, from: usize, to: usize) -> Result<()> {
        let rows = |slot: usize| Tensor::new(slot, [Element::F32, Element::F16][slot], self.shape);
        let mut builder = Builder::new();
        builder.write(Op::Copy(rows(from)), rows(to));
        let mut prepared = Device::from(self.gpu.clone()).prepare(builder.program()?)?;
        prepared.run(&[&self.original, &self.buffer], &[])
    }
}

impl Drop for Narrowed {
    /// The region's view can never serve again, and would hold its pages or a copy through a decode.
    fn drop(&mut self) {
        let mut session = self.gpu.lock();
        // Unless a kernel may yet run on them.
        if let Ok(region) = self.original.memory.region()
            && session.launcher.check_not_frozen().is_ok()
        {
            session.views.all.remove(region);
        }
    }
}
