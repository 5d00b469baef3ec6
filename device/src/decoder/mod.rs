//! Runs a decoder's plan, from [`heterovdiff_layout::decoder`], on the NPU or the GPU.

#[cfg(feature = "gpu")]
mod gpu;
#[cfg(feature = "npu")]
mod npu;

use heterovdiff_layout::decoder::{self, Format, Plan, Program};
use heterovdiff_layout::message::Decode;

#[cfg(feature = "gpu")]
pub use self::gpu::GpuDecoder;
#[cfg(feature = "npu")]
pub use self::npu::NpuDecoder;
use crate::memory::{Allocator, Region};
use crate::{Engine, Error, Result};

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
    /// If the plan is for another engine, the memory cannot be had or mapped, or the kernels miss a
    /// known answer.
    fn open<'a>(
        &'a mut self,
        weights: &'a Region,
        plan: &Plan,
    ) -> Result<Box<dyn decoder::Engine + 'a>>;

    /// Frees whatever it keeps from one decode to the next.
    fn release(&mut self) {}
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

/// Plans a latent of `[frames, height, width]` for `engine`, in at most `limit` bytes if that is
/// given, and else as [`Plan::new`] does.
///
/// # Errors
/// If no tiling fits the limit or the engine; the message says how much is needed.
pub fn plan(
    program: &Program,
    latent: [usize; 3],
    engine: Engine,
    limit: Option<u64>,
) -> Result<Plan> {
    let format = format(engine);
    let usual = Plan::new(program, latent, format);
    let plan = match (limit, usual) {
        (None, usual) => usual,
        // More would not fit the DSP's address space beside a denoiser's weights.
        (Some(limit), Ok(usual)) if engine == Engine::Npu && usual.memory() <= limit => Ok(usual),
        (Some(limit), _) => Plan::within(program, latent, format, limit),
    };
    let plan = plan.map_err(|cause| Error::Invalid(format!("on the {engine}, {cause}")))?;
    check_plan(&plan, engine).map(|()| plan)
}

fn check_plan(plan: &Plan, engine: Engine) -> Result<()> {
    if plan.format() != format(engine) {
        return Err(Error::Invalid(format!("this plan is not for the {engine}")));
    }
    let most_banks = match engine {
        Engine::Npu => Decode::MAX_BANKS,
        #[cfg(feature = "gpu")]
        Engine::Gpu => adreno_kernels::decoder::BANKS.len(),
        _ => usize::MAX,
    };
    if plan.banks().len() <= most_banks {
        return Ok(());
    }
    let needed = plan.banks().iter().sum::<usize>() >> 20;
    Err(Error::Invalid(format!(
        "on the {engine}, decoding needs {needed} MiB in {} buffers, but {most_banks} can be mapped",
        plan.banks().len()
    )))
}

/// The error of an engine that could not take the banks of `plan`.
fn no_room(engine: Engine, plan: &Plan, cause: Error) -> Error {
    let cause = match cause {
        Error::Engine { message, .. } => message,
        other => other.to_string(),
    };
    let needed = plan.memory().div_ceil(1 << 20);
    let message =
        format!("the decoder's {needed} MiB do not fit ({cause}): set a lower memory limit");
    Error::engine(engine, message)
}
