//! The loop over blocks that both executors share. Each block is one run of its program.

use std::ops::Range;

use heterovdiff_device::{Buffer, Device, Input, Prepared};
use heterovdiff_layout::{Expert, PassInputs, wan::slot};

use crate::{Monitor, Result, Weights};

/// A device, and what it keeps from call to call.
pub(crate) struct Runner {
    pub(crate) device: Device,
    pub(crate) weights: Weights,
    /// The modulation, the RoPE table and the context.
    inputs: [Input; 3],
    caches: Vec<Cache>,
}

/// One block's cross-attention keys and values, if its program keeps them.
#[derive(Clone, Default)]
struct Cache {
    buffer: Option<Buffer>,
    /// The expert that made them from the present context.
    filled_by: Option<Expert>,
}

impl Runner {
    pub(crate) fn new(device: Device, weights: Weights) -> Self {
        Self {
            caches: vec![Cache::default(); weights.blocks().len()],
            inputs: Default::default(),
            device,
            weights,
        }
    }

    /// Runs `blocks` of a call that has passed [`Weights::check_call`]. One block a run keeps each
    /// run short, for progress and for other users of the device.
    ///
    /// `choose` is given a block and whether its cache is filled, and names the variant of the
    /// program that it needs. Neighbours of the same variant share what `prepare` makes of that.
    pub(crate) fn run<V: Copy + PartialEq>(
        &mut self,
        blocks: Range<usize>,
        pass: &PassInputs<'_>,
        hidden: &Buffer,
        monitor: &dyn Monitor,
        choose: impl Fn(usize, bool) -> V,
        prepare: impl Fn(V) -> Result<Prepared>,
    ) -> Result<()> {
        let (device, [modulation, rope, context]) = (&self.device, &mut self.inputs);
        // The slots of the weights and the cache are set for each block.
        let mut slots = [hidden; slot::CACHE + 1];
        slots[slot::MODULATION] = modulation.set(device, pass.modulation)?.0;
        slots[slot::ROPE] = rope.set(device, pass.rope)?.0;
        let is_new_context;
        (slots[slot::CONTEXT], is_new_context) = context.set(device, pass.context.rows)?;
        for cache in self.caches.iter_mut().filter(|_| is_new_context) {
            cache.filled_by = None;
        }

        let mut kept = None;
        for block in blocks {
            monitor.check()?;
            let in_block = |error: crate::Error| error.in_block(device.backend().engine(), block);
            let cache = &mut self.caches[block];
            let variant = choose(block, cache.filled_by.take() == Some(pass.expert));
            let mut prepared = match kept.take().filter(|(own, _)| *own == variant) {
                Some((_, prepared)) => prepared,
                None => prepare(variant).map_err(in_block)?,
            };
            let cache_bytes = prepared.program().buffer_bytes(slot::CACHE);
            if cache.buffer.as_ref().map_or(0, Buffer::bytes) < cache_bytes {
                cache.buffer = Some(device.allocate(cache_bytes)?);
            }
            let (mut slots, weights) = (slots, Buffer::of_guarded(&self.weights.blocks()[block])?);
            slots[slot::WEIGHTS] = &weights;
            slots[slot::CACHE] = cache.buffer.as_ref().unwrap_or(hidden);
            let outcome = prepared.run_until(&slots, &[], &|| monitor.is_cancelled());
            outcome.map_err(in_block)?;
            (cache.filled_by, kept) = (Some(pass.expert), Some((variant, prepared)));
            monitor.block_done(block);
        }
        Ok(())
    }
}
