//! Runs a decoder's plan, from [`heterovdiff_layout::decoder`], on the NPU or the GPU.

mod gpu;
mod npu;

use heterovdiff_layout::decoder::{self, Format, Plan};

pub use self::gpu::GpuDecoder;
pub use self::npu::NpuDecoder;
use crate::{Allocator, Engine, Error, Region, Result};

/// An engine's decoder kernels.
pub trait Backend {
    /// Which engine this is. Its rows are in [`format()`] of it.
    fn engine(&self) -> Engine;

    /// A source of pages that it can read.
    fn allocator(&self) -> &dyn Allocator;

    /// Takes the banks of `plan`, in the place of the denoiser's scratch, for one
    /// [`decoder::Decoding`]. `weights` is the one copy of its program's, which serves both engines.
    ///
    /// # Errors
    /// If the plan is for another engine, or memory is refused.
    fn open<'a>(
        &'a mut self,
        weights: &'a Region,
        plan: &Plan,
    ) -> Result<Box<dyn decoder::Engine + 'a>>;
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

fn check_plan(plan: &Plan, engine: Engine, most_banks: usize) -> Result<()> {
    if plan.format() != format(engine) {
        return Err(Error::Invalid(format!("this plan is not for the {engine}")));
    }
    if plan.banks().len() > most_banks {
        let (needed, most) = (
            plan.memory() >> 20,
            (most_banks * decoder::BANK_BYTES) >> 20,
        );
        return Err(Error::Invalid(format!(
            "this decode takes {needed} MiB, and the {engine} can map {most} MiB of it"
        )));
    }
    Ok(())
}
