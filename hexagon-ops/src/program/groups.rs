//! Pool, unpool and select, a batch at a time. What is not tiled is copied to the kernel's room first.

use heterovdiff_layout::program::{Cause, Op, Operation, Pool, Select, Tensor, Unpool};

use super::Run;
use super::attention::copy_tiles;
use super::locals::Locals;
use super::scratch::Room;
use super::stored::Stored;
use crate::attention::{self, Heads};
use crate::groups::{self, Sequence};
use crate::rows::Order;
use crate::tiled::SIDE;

/// For the result, and then the operands. An unpool's input goes where its result will be.
pub(super) fn room_tiles(locals: Locals<'_>, operation: &Operation) -> [usize; 4] {
    let tiled = |tensor: &Tensor| copy_tiles(locals, tensor, Order::Tiled);
    let [first, second] = match &operation.op {
        Op::Pool(op) if locals.order(&op.input) == Order::Plain => [tiled(&op.input), 0],
        Op::Unpool(op) => [&op.gate, &op.pooled].map(tiled),
        Op::Select(op) => [&op.queries, &op.keys].map(tiled),
        _ => [0; 2],
    };
    [tiled(&operation.output), first, second, 0]
}

impl Run<'_, '_> {
    pub(super) fn on_groups(&mut self, operation: &Operation, room: Room) -> Result<(), Cause> {
        let output = self.places.of(&operation.output);
        for batch in 0..output.sizes[0] {
            let output = output.batch(batch);
            let result = output.tiled_or(room[0]);
            match &operation.op {
                Op::Pool(op) => self.pool(op, batch, room, result),
                Op::Unpool(op) => self.unpool(op, batch, room, result),
                Op::Select(op) => self.select(op, batch, room, result),
                _ => unreachable!("only these make this kernel"),
            }?;
            if output.view.order != Order::Tiled {
                self.copy(result, output)?;
            }
        }
        Ok(())
    }

    fn pool(&mut self, op: &Pool, batch: usize, room: Room, result: Stored) -> Result<(), Cause> {
        let input = self.places.of(&op.input).batch(batch);
        // Attention's values are read as they lie.
        let is_transposed = input.view.order == Order::Transposed;
        let order = if is_transposed {
            Order::Transposed
        } else {
            Order::Tiled
        };
        let tiles = self.in_order(input, order, room[1])?;
        let sequence = Sequence {
            groups: &op.groups,
            tokens: input.sizes[1],
        };
        let mut loans = self.memory.lend()?;
        let (tiles, means) = (loans.read(tiles)?, loans.write(result.view.area)?);
        let width = input.sizes[3].div_ceil(SIDE);
        Ok(self.npu.scope(self.scope, |npu| {
            groups::pool(npu, sequence, (tiles, is_transposed), width, means)
        })?)
    }

    fn unpool(
        &mut self,
        op: &Unpool,
        batch: usize,
        room: Room,
        result: Stored,
    ) -> Result<(), Cause> {
        let [input, gate, pooled] =
            [&op.input, &op.gate, &op.pooled].map(|one| self.places.of(one).batch(batch));
        if input.view.area != result.view.area {
            self.copy(input, result)?;
        }
        let gate = self.in_order(gate, Order::Tiled, room[1])?;
        let pooled = self.in_order(pooled, Order::Tiled, room[2])?;
        let sequence = Sequence {
            groups: &op.groups,
            tokens: input.sizes[1],
        };
        let mut loans = self.memory.lend()?;
        let (operands, sums) = (
            [loans.read(gate)?, loans.read(pooled)?],
            loans.write(result.view.area)?,
        );
        let width = input.sizes[3].div_ceil(SIDE);
        Ok(self.npu.scope(self.scope, |npu| {
            groups::unpool(npu, sequence, operands, width, sums)
        })?)
    }

    fn select(
        &mut self,
        op: &Select,
        batch: usize,
        room: Room,
        result: Stored,
    ) -> Result<(), Cause> {
        let [queries, keys] = [&op.queries, &op.keys].map(|one| self.places.of(one).batch(batch));
        let [_, tokens, count, channels] = queries.sizes;
        let heads = Heads::new(
            count,
            channels.next_multiple_of(SIDE),
            tokens,
            keys.sizes[1],
        );
        let heads = heads.with_kv_heads(keys.sizes[2]);
        let queries = self.in_order(queries, Order::Tiled, room[1])?;
        let keys = self.in_order(keys, Order::Tiled, room[2])?;
        let mut loans = self.memory.lend()?;
        let (operands, flags) = (
            [loans.read(queries)?, loans.read(keys)?],
            loans.write(result.view.area)?,
        );
        Ok(self.npu.scope(self.scope, |npu| {
            attention::select(npu, &heads, operands, op.count, flags)
        })?)
    }
}
