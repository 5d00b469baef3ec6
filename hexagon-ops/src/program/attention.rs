//! Attention and appends, a batch at a time. What is not tiled as the kernels read it is copied to
//! the kernel's room first. A cache and a tiled local never are.

use heterovdiff_layout::program::{Attention, Cause, Tensor};

use super::Run;
use super::locals::Locals;
use super::memory::Span;
use super::scratch::Room;
use super::stored::Stored;
use crate::Grid;
use crate::attention::{self, Append, Heads, Lists, MaskTiles};
use crate::rows::{Function, Order};
use crate::tiled::{PAIRS, SIDE};

/// For the queries and then the result, the keys, the values, and the mask or the lists.
pub(super) fn room_tiles(locals: Locals<'_>, op: &Attention, output: &Tensor) -> [usize; 4] {
    let mask = mask_or_lists(op).map(|mask| Stored::of(locals, &mask, &[]));
    let mask = mask.map(|mask| Stored::tiled(mask.view.area, Order::Plain, distinct(mask).sizes));
    [
        copy_tiles(locals, output, Order::Tiled),
        copy_tiles(locals, &op.keys, Order::Tiled),
        copy_tiles(locals, &op.values, Order::Transposed),
        mask.map_or(0, |mask| {
            // Lists are followed by their table, which has a vector for each tile.
            mask.tiles() + op.lists.map_or(0, |_| mask.tiles().div_ceil(PAIRS))
        }),
    ]
}

/// Both are tiled in the same way.
fn mask_or_lists(op: &Attention) -> Option<Tensor> {
    op.mask.or(op.lists.map(|(_, lists)| lists))
}

/// For the new tokens of a cache.
pub(super) fn append_room_tiles(locals: Locals<'_>, input: &Tensor, output: &Tensor) -> [usize; 4] {
    let tiles = copy_tiles(locals, input, Order::Tiled);
    [tiles * usize::from(output.place.is_cache()), 0, 0, 0]
}

/// Tiles for one batch of `tensor`, unless it is in `order` already.
pub(super) fn copy_tiles(locals: Locals<'_>, tensor: &Tensor, order: Order) -> usize {
    let stored = Stored::of(locals, tensor, &[]).batch(0);
    let tiles = Stored::tiled(stored.view.area, order, stored.sizes).tiles();
    tiles * usize::from(stored.view.order != order)
}

/// One batch of a mask without the heads that repeat. Queries that are all alike fill one tile.
fn distinct(mut mask: Stored) -> Stored {
    let ([_, queries, heads, keys], [_, query, head, _]) = (mask.sizes, &mut mask.view.strides);
    if queries == 1 {
        *query = 0;
    }
    let queries = if *query == 0 { SIDE } else { queries };
    mask.sizes = [1, queries, if *head == 0 { 1 } else { heads }, keys];
    mask
}

impl Run<'_, '_> {
    pub(super) fn attention(
        &mut self,
        op: &Attention,
        output: &Tensor,
        room: Room,
    ) -> Result<(), Cause> {
        let [for_result, for_keys, for_values, for_mask] = room;
        let [queries, keys, values, output] =
            [&op.queries, &op.keys, &op.values, output].map(|tensor| self.places.of(tensor));
        let [batches, tokens, count, channels] = queries.sizes;
        // Padding channels do not count in the scale.
        let scale = op
            .scale
            .unwrap_or_else(|| Heads::new(1, channels, 1, 1).scale());
        let heads = Heads::new(
            count,
            channels.next_multiple_of(SIDE),
            tokens,
            keys.sizes[1],
        )
        .with_kv_heads(keys.sizes[2])
        .with_causal(op.causal)
        .with_scale(scale)
        .with_last_key_count(op.last_key_count.at(self.places.lengths) as u32);

        for batch in 0..batches {
            let (queries, output) = (queries.batch(batch), output.batch(batch));
            let result = output.tiled_or(for_result);
            if queries.view.area != result.view.area {
                self.copy(queries, result)?;
            }
            let keys = self.in_order(keys.batch(batch), Order::Tiled, for_keys)?;
            let values = self.in_order(values.batch(batch), Order::Transposed, for_values)?;
            let mask = self.tile_mask(op, batch, for_mask)?;

            let mut loans = self.memory.lend()?;
            let tiles = loans.write(result.view.area)?;
            let keys_values = [loans.read(keys)?, loans.read(values)?];
            let (mut added, mut lists) = (None, None);
            if let Some((mask, per_query)) = mask {
                let (area, columns) = (mask.view.area, mask.view.strides[1]);
                let head_step = mask.sizes[1].div_ceil(SIDE) * usize::from(mask.sizes[2] > 1);
                let flags = loans.read(area)?;
                if let Some((groups, _)) = &op.lists {
                    let table = area.skip(area.len()).with_len(area.len() / PAIRS);
                    lists = Some(Lists {
                        groups,
                        flags,
                        words: columns,
                        head_step,
                        per_group: per_query,
                        table: loans.write(table)?,
                    });
                } else {
                    added = Some(MaskTiles {
                        tiles: Grid::dense(flags, columns),
                        head_step,
                        per_query,
                    });
                }
            }
            self.npu.scope(self.scope, |npu| match lists {
                Some(lists) => attention::sparse(npu, &heads, tiles, keys_values, lists),
                None => attention::tiled(npu, &heads, tiles, keys_values, added),
            })?;
            if output.view.order != Order::Tiled {
                self.copy(result, output)?;
            }
        }
        Ok(())
    }

    pub(super) fn append(
        &mut self,
        input: &Tensor,
        output: &Tensor,
        [for_new, ..]: Room,
    ) -> Result<(), Cause> {
        if output.place.is_cache() {
            return self.append_to_cache(input, output, for_new);
        }
        let [new, all] = [input, output].map(|x| x.shape.tokens.at(self.places.lengths));
        let skipped = (all - new) * output.strides[1] * output.element.bytes();
        let mut last = output.at(output.offset + skipped);
        last.shape.tokens = input.shape.tokens;
        self.copy(self.places.of(input), self.places.of(&last))
    }

    fn append_to_cache(
        &mut self,
        input: &Tensor,
        cache: &Tensor,
        for_new: Span,
    ) -> Result<(), Cause> {
        let capacity = cache.shape.tokens.most();
        let (input, cache) = (self.places.of(input), self.places.of(cache));
        let [batches, tokens, heads, channels] = input.sizes;
        for batch in 0..batches {
            let new = self.in_order(input.batch(batch), Order::Tiled, for_new)?;
            let areas = self
                .memory
                .areas([Some(new)], cache.batch(batch).batch_span())?;
            let ([Some(new)], area) = areas else {
                unreachable!("each span gives an area");
            };
            let append = Append {
                new,
                tokens,
                cache: area,
                kept: cache.sizes[1] - tokens,
                capacity,
                heads,
                width: channels.div_ceil(SIDE),
                transposed: cache.view.order == Order::Transposed,
            };
            self.npu.scope(self.scope, |npu| append.run(npu))?;
        }
        Ok(())
    }

    /// The tiles of one batch in `order`: its own if it is so already, or else a copy in `room`.
    pub(super) fn in_order(
        &mut self,
        batch: Stored,
        order: Order,
        room: Span,
    ) -> Result<Span, Cause> {
        if batch.view.order == order {
            return Ok(batch.batch_span());
        }
        let copy = Stored::tiled(room, order, batch.sizes);
        self.copy(batch, copy).map(|()| copy.view.area)
    }

    /// One batch of the mask or the lists in `room`, and whether its queries differ.
    fn tile_mask(
        &mut self,
        op: &Attention,
        batch: usize,
        room: Span,
    ) -> Result<Option<(Stored, bool)>, Cause> {
        let Some(mask) = mask_or_lists(op) else {
            return Ok(None);
        };
        // A tiled local has one batch, but not the stride of 0 that would broadcast it.
        let batch = batch.min(mask.shape.batches - 1);
        let mask = distinct(self.places.of(&mask).batch(batch));
        let tiles = Stored::tiled(room, Order::Transposed, mask.sizes);
        let function = op.mask.map_or(Function::Copy, |_| Function::Mask);
        self.pass(function, [Some(mask), None, None], tiles)?;
        Ok(Some((tiles, mask.view.strides[1] != 0)))
    }
}
