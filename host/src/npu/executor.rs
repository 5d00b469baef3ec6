//! Blocks on the NPU.

use std::ops::Range;

use heterovdiff_device::npu::link::{failed, part_of};
use heterovdiff_layout::message::{BlockBuffers, Blocks, Counters, Reply, Request, Span};
use heterovdiff_layout::{Context, Expert, PassInputs};
use hexagon_ops::{Operation, block};

use super::Npu;
use crate::decoder::{self, NpuDecoder};
use crate::{Arena, Engine, Error, Executor, Monitor, Region, Result, Weights};

/// The largest buffer that phones are reported to map into both the GPU and the NPU.
const MAX_BLOCK_BYTES: usize = 511 << 20;
/// Slots of the executor's own arena, whose contents last from call to call.
const INPUTS: usize = 0;
const KEYS_VALUES: usize = 1;

/// The NPU, bound to one model's weights.
pub struct NpuExecutor {
    npu: Npu,
    weights: Weights,
    arena: Arena,
    own: Arena,
    projected: Projected,
    timings: Timings,
    decoder: NpuDecoder,
}

/// The blocks whose cross-attention keys and values are kept, and what those were made from.
#[derive(Default)]
struct Projected {
    expert: Option<Expert>,
    context: Vec<f32>,
    blocks: Vec<bool>,
}

/// What blocks took, by the DSP's own counters.
#[derive(Clone, Debug, Default)]
pub struct Timings {
    total: Counters,
    operations: [Counters; Reply::MAX_OPERATIONS],
}

impl Timings {
    /// All calls, with their cache upkeep.
    #[must_use]
    pub fn total(&self) -> Counters {
        self.total
    }

    /// One stage of the blocks.
    #[must_use]
    pub fn of(&self, operation: Operation) -> Counters {
        self.operations[operation as usize]
    }

    fn add(&mut self, reply: &Reply) {
        self.total += reply.total;
        for (sum, spent) in self.operations.iter_mut().zip(reply.operations) {
            *sum += spent;
        }
    }
}

impl NpuExecutor {
    pub(super) fn new(npu: &Npu, weights: Weights, arena: Arena) -> Result<Self> {
        let bytes = weights.layout().bytes();
        if bytes + Region::PADDING > MAX_BLOCK_BYTES {
            return Err(failed(format!(
                "a block has {} MiB, and one shared buffer at most 511",
                bytes >> 20
            )));
        }
        for region in weights.blocks() {
            npu.link().span(region)?;
        }
        Ok(Self {
            npu: npu.clone(),
            weights,
            decoder: NpuDecoder::new(npu, arena.clone()),
            arena,
            own: Arena::new(npu.allocator()),
            projected: Projected::default(),
            timings: Timings::default(),
        })
    }

    /// What the blocks took since this was last asked.
    pub fn take_timings(&mut self) -> Timings {
        std::mem::take(&mut self.timings)
    }

    /// Copies the modulation, the rotary table and the context to where the DSP sees them.
    fn share_inputs(&self, pass: &PassInputs<'_>) -> Result<[Span; 3]> {
        let parts =
            [pass.modulation, pass.rope, pass.context.rows].map(bytemuck::cast_slice::<_, u8>);
        let region = self
            .own
            .region(INPUTS, parts.iter().map(|part| part.len()).sum())?;
        let (whole, mut bytes, mut end) = (self.npu.link().span(&region)?, region.write()?, 0);
        Ok(parts.map(|part| {
            bytes[end..][..part.len()].copy_from_slice(part);
            end += part.len();
            part_of(whole, end - part.len()..end)
        }))
    }
}

impl Projected {
    fn forget_unless_for(&mut self, pass: &PassInputs<'_>, blocks: usize) {
        let bits = bytemuck::cast_slice::<f32, u32>;
        if self.expert != Some(pass.expert) || bits(&self.context) != bits(pass.context.rows) {
            *self = Self {
                expert: Some(pass.expert),
                context: pass.context.rows.to_vec(),
                blocks: vec![false; blocks],
            };
        }
    }
}

impl Executor for NpuExecutor {
    fn engine(&self) -> Engine {
        Engine::Npu
    }

    fn describe(&self) -> String {
        self.npu.describe()
    }

    fn run_blocks(
        &mut self,
        blocks: Range<usize>,
        pass: &PassInputs<'_>,
        hidden: &Region,
        monitor: &dyn Monitor,
    ) -> Result<()> {
        let hidden_bytes = self.weights.check_call(&blocks, pass, hidden)?;
        if blocks.is_empty() {
            return Ok(());
        }
        let (link, shape) = (self.npu.link(), *self.weights.layout().shape());
        let (count, context_rows) = (
            self.weights.blocks().len(),
            pass.context.rows.len() / shape.dim(),
        );
        self.projected.forget_unless_for(pass, count);
        let kept_bytes = block::context_bytes(&shape, context_rows);
        let kept = link.span(&self.own.region(KEYS_VALUES, count * kept_bytes)?)?;
        let scratch = self
            .arena
            .region(0, block::scratch_bytes(&shape, pass.tokens, context_rows))?;
        let [modulation, rope, context] = self.share_inputs(pass)?;
        let mut request = Blocks {
            shape,
            first: 0,
            expert: pass.expert as u32,
            tokens: pass.tokens as u32,
            last_row_count: pass.context.last_row_count,
            modulation,
            rope,
            context,
            hidden: part_of(link.span(hidden)?, 0..hidden_bytes),
            scratch: link.span(&scratch)?,
        };
        if request.hidden.region == request.scratch.region {
            return Err(Error::Invalid(
                "the hidden state cannot lie in the arena's slot 0".into(),
            ));
        }
        let _lent = (hidden.lend(), scratch.lend());
        // One block a call keeps each call short, for progress and cancelling.
        for index in blocks {
            monitor.check()?;
            request.first = index as u32;
            let buffers = BlockBuffers {
                weights: link.span(&self.weights.blocks()[index])?,
                keys_values: part_of(kept, index * kept_bytes..(index + 1) * kept_bytes),
                reuse_keys_values: self.projected.blocks[index].into(),
            };
            self.timings
                .add(&link.call(&Request::Blocks(request, &[buffers]))?);
            self.projected.blocks[index] = true;
            monitor.block_done(index);
        }
        Ok(())
    }

    fn reserve(&mut self, tokens: usize, hidden_states: usize) -> Result<Vec<Region>> {
        let (shape, rows) = (*self.weights.layout().shape(), Context::MAX_ROWS);
        let scratch = block::scratch_bytes(&shape, tokens, rows);
        self.npu.map(&self.arena.region(0, scratch)?)?;
        let floats = |count| count * size_of::<f32>();
        let inputs = floats((6 + rows) * shape.dim() + tokens * shape.head_dim as usize);
        let kept = self.weights.blocks().len() * block::context_bytes(&shape, rows);
        let mut sizes = vec![floats(tokens * shape.dim()); hidden_states];
        sizes.push((inputs + kept).saturating_sub(self.own.bytes()).max(1));
        let stand_in = |bytes| {
            let region = Region::new(self.own.allocator(), "reserve", bytes)?;
            self.npu.map(&region).map(|()| region)
        };
        sizes.into_iter().map(stand_in).collect()
    }

    fn decoder(&mut self) -> Option<&mut dyn decoder::Backend> {
        Some(&mut self.decoder)
    }
}
