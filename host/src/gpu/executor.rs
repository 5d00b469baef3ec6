//! Runs block ranges on the GPU.

use std::ops::Range;

use adreno_kernels::launcher::{self, Buffer};
use adreno_kernels::{Block, Cast, Element, Mixing, Scales};
use heterovdiff_layout::{BlockVector, BlockWeights, PassInputs};

use super::{Gpu, Session};
use crate::decoder::{Backend, GpuDecoder};
use crate::{Engine, Error, Executor, Monitor, Region, Result, Weights};

/// A [`Gpu`] bound to one model's weights. The hidden state is FP16 while it runs.
pub struct GpuExecutor {
    gpu: Gpu,
    weights: Weights,
    scales: Scales,
    mixing: Vec<Mixing>,
    decoder: GpuDecoder,
}

impl GpuExecutor {
    /// Uses per-token scales and INT8 attention. A block is shown to the device when it first runs.
    #[must_use]
    pub fn new(gpu: &Gpu, weights: Weights) -> Self {
        let mixing = vec![Mixing::Int8; weights.blocks().len()];
        Self {
            gpu: gpu.clone(),
            weights,
            scales: Scales::PerToken,
            mixing,
            decoder: GpuDecoder::new(gpu),
        }
    }

    /// Chooses where the steps of activations come from.
    ///
    /// # Errors
    /// If `scales` are static and a block has none stored.
    pub fn with_scales(mut self, scales: Scales) -> Result<Self> {
        for (block, region) in self
            .weights
            .blocks()
            .iter()
            .enumerate()
            .filter(|_| scales == Scales::Static)
        {
            let bytes = region.read()?;
            let steps =
                BlockWeights::new(self.weights.layout(), &bytes)?.vector(BlockVector::StaticScales);
            if !steps.iter().all(|step| step.is_normal() && *step > 0.0) {
                return Err(Error::Invalid(format!(
                    "block {block} has no static scales: calibrate the model first"
                )));
            }
        }
        self.scales = scales;
        Ok(self)
    }

    /// Has self-attention in `blocks` multiply probabilities by values in floating point.
    ///
    /// # Errors
    /// If one is not in the stack.
    pub fn with_float_blocks(mut self, blocks: impl IntoIterator<Item = usize>) -> Result<Self> {
        let count = self.mixing.len();
        for block in blocks {
            let missing = || Error::Invalid(format!("block {block} is not in a stack of {count}"));
            *self.mixing.get_mut(block).ok_or_else(missing)? = Mixing::Float;
        }
        Ok(self)
    }

    /// Whether the device has read everything in place so far, with no copy.
    #[must_use]
    pub fn shares_weights(&self) -> bool {
        self.gpu.copied_bytes() == 0
    }

    fn run(
        &self,
        session: &mut Session,
        blocks: Range<usize>,
        pass: &PassInputs<'_>,
        wide: &Buffer,
        monitor: &dyn Monitor,
    ) -> Result<()> {
        let (kernels, len) = (session.kernels, wide.bytes() / size_of::<f32>());
        let launcher = &mut session.launcher;
        let hidden = launcher.buffer(len * Element::F16.bytes())?;
        let narrow = Cast {
            len,
            from: Element::F32,
            to: Element::F16,
        }
        .plan(&kernels)?;
        launcher
            .run(&narrow, &[("input", wide), ("output", &hidden)])
            .map_err(in_block(blocks.start))?;

        let [modulation, rope, context] =
            [pass.modulation, pass.rope, pass.context.rows].map(|values| launcher.upload(values));
        let shared = [
            ("hidden", &hidden),
            ("modulation", &modulation?),
            ("rope", &rope?),
            ("context", &context?),
        ];
        let mut block = Block::new(self.weights.layout(), pass);
        block.scales = self.scales;
        let mut plan = block.plan(&kernels)?;
        for index in blocks {
            monitor.check()?;
            if block.mixing != self.mixing[index] {
                block.mixing = self.mixing[index];
                plan = block.plan(&kernels)?;
            }
            let weights = session.share(&self.weights.blocks()[index])?;
            let buffers = [&shared[..], &[("weights", &weights)]].concat();
            session
                .launcher
                .run_until(&plan, &buffers, &|| monitor.is_cancelled())
                .map_err(in_block(index))?;
            monitor.block_done(index);
        }

        let widen = Cast {
            len,
            from: Element::F16,
            to: Element::F32,
        }
        .plan(&kernels)?;
        session
            .launcher
            .run(&widen, &[("input", &hidden), ("output", wide)])?;
        Ok(())
    }
}

fn in_block(block: usize) -> impl Fn(launcher::Error) -> Error {
    move |error| match error {
        launcher::Error::NotFinite { .. } => Error::NotFinite {
            engine: Engine::Gpu,
            block,
        },
        error => error.into(),
    }
}

impl Executor for GpuExecutor {
    fn engine(&self) -> Engine {
        Engine::Gpu
    }

    fn describe(&self) -> String {
        let scales = if self.scales == Scales::Static {
            "static"
        } else {
            "per-token"
        };
        format!("{}, {scales} scales", self.gpu.describe())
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
        let bytes = self.weights.check_call(&blocks, pass, hidden)?;
        if blocks.is_empty() {
            return Ok(());
        }
        self.gpu.session().borrow(hidden, bytes, |session, wide| {
            self.run(session, blocks, pass, wide, monitor)
        })
    }
}
