//! The GPU, through OpenCL.
//!
//! [`Gpu::open`] finds a device and picks its kernels. A [`GpuExecutor`] then runs one model's blocks on
//! it, reading the shared weight pages in place wherever the device can.

use std::ops::Range;

#[doc(inline)]
pub use heterovdiff_device::gpu::{Gpu, Options, Scales, devices};
use heterovdiff_device::gpu::{Lowered, Mixing};
#[doc(hidden)]
pub use heterovdiff_device::gpu::{Session, cancellable};
use heterovdiff_layout::wan::{BlockProgram, Part, Sparsity};
use heterovdiff_layout::{BlockVector, BlockWeights, PassInputs};

use crate::decoder::{Backend, GpuDecoder};
use crate::{Engine, Error, Executor, Monitor, Region, Result, Weights, runner::Runner};

/// A [`Gpu`] bound to one model's weights.
pub struct GpuExecutor {
    gpu: Gpu,
    runner: Runner,
    scales: Scales,
    /// Self-attention's arithmetic in each block.
    mixings: Vec<Mixing>,
    decoder: GpuDecoder,
}

impl GpuExecutor {
    /// Uses per-token scales and INT8 attention. A block is shown to the device when it first runs.
    #[must_use]
    pub fn new(gpu: &Gpu, weights: Weights) -> Self {
        Self {
            gpu: gpu.clone(),
            scales: Scales::PerToken,
            mixings: vec![Mixing::Int8; weights.blocks().len()],
            runner: Runner::new(gpu.clone().into(), weights),
            decoder: GpuDecoder::new(gpu),
        }
    }

    /// Chooses where the quantisation scales of activations come from.
    ///
    /// # Errors
    /// If `scales` are static and a block has none stored.
    pub fn with_scales(mut self, scales: Scales) -> Result<Self> {
        let weights = &self.runner.weights;
        let regions = weights.blocks().iter().filter(|_| scales == Scales::Static);
        for (block, region) in regions.enumerate() {
            let bytes = region.read()?;
            let stored = BlockWeights::new(weights.layout(), &bytes)?;
            let mut stored = stored.vector(BlockVector::StaticScales).iter();
            let rule = format!(
                "block {block} has no static scales: calibrate the model first, with its LoRAs"
            );
            Error::unless(stored.all(|scale| scale.is_normal() && *scale > 0.0), rule)?;
        }
        self.scales = scales;
        Ok(self)
    }

    /// Has self-attention in `blocks` do every query in FP32, and not only those that need it.
    ///
    /// # Errors
    /// If one is not in the stack.
    pub fn with_float_blocks(mut self, blocks: impl IntoIterator<Item = usize>) -> Result<Self> {
        let count = self.mixings.len();
        for block in blocks {
            let missing = || Error::Invalid(format!("block {block} is not in a stack of {count}"));
            *self.mixings.get_mut(block).ok_or_else(missing)? = Mixing::Float;
        }
        Ok(self)
    }

    /// Whether the device has read everything in place so far, with no copy.
    #[must_use]
    pub fn shares_weights(&self) -> bool {
        self.gpu.copied_bytes() == 0
    }
}

impl Executor for GpuExecutor {
    fn engine(&self) -> Engine {
        Engine::Gpu
    }

    fn describe(&self) -> String {
        match self.scales {
            Scales::Static => format!("{}, static scales", self.gpu.describe()),
            _ => format!("{}, per-token scales", self.gpu.describe()),
        }
    }

    fn arithmetic(&self) -> crate::Arithmetic {
        let is_float = |&block: &usize| self.mixings[block] == Mixing::Float;
        crate::Arithmetic {
            device: self.gpu.name(),
            static_scales: self.scales == Scales::Static,
            float_blocks: (0..self.mixings.len()).filter(is_float).collect(),
        }
    }

    fn decoder(&mut self) -> Option<&mut dyn Backend> {
        Some(&mut self.decoder)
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
        self.runner.weights.check_call(&blocks, pass, hidden)?;
        if blocks.is_empty() {
            return Ok(());
        }
        let (layout, gpu, scales) = (*self.runner.weights.layout(), &self.gpu, self.scales);
        let block = BlockProgram::new(&layout, pass).with_sparsity(sparsity);
        let bytes = pass.tokens * layout.shape().dim() * size_of::<f32>();
        let choose = |index, _| self.mixings[index];
        let prepare = |mixing| {
            if sparsity.is_some() {
                gpu.session().check_sparse_kernels()?;
            }
            gpu.prepare_lowered(|k| Lowered::block(&block, Part::Whole, scales, mixing, k))
        };
        let run = |hidden: &_| (self.runner).run(blocks, pass, hidden, monitor, choose, prepare);
        cancellable(&|| monitor.is_cancelled(), || gpu.lend(hidden, bytes, run))
    }
}
