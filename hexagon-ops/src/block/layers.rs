//! The order of a block's kernels, and the buffers that join them.

use heterovdiff_layout::program::Activation;
use heterovdiff_layout::{BlockVector, Projection};
use hvx_hmx_sys::Tile;

use super::inputs::{Block, Modulation};
use crate::gemm::{Finish, Output, Product, SLAB};
use crate::norm::LayerNorm;
use crate::parameter::Parameter;
use crate::pipeline::{grid, grid_mut, pieces, rows_of};
use crate::tiled::{SIDE, TiledMut};
use crate::{Error, Grid, GridMut, Npu, Operation, attention};

/// The three layers. Each but the first finds its input in `normalised`, left by the one before.
pub(super) struct Layers<'a> {
    pub(super) block: Block<'a>,
    pub(super) hidden: GridMut<'a, f32>,
    pub(super) normalised: TiledMut<'a>,
    pub(super) wide: &'a mut [Tile],
    pub(super) low_rank: &'a mut [Tile],
}

impl Layers<'_> {
    pub(super) fn self_attention(
        &mut self,
        npu: &mut Npu<'_>,
        modulation: Modulation<'_>,
    ) -> Result<(), Error> {
        let (block, tokens) = (self.block, self.block.pass.tokens);
        npu.scope(Operation::SelfNorm, |npu| {
            modulation.norm.run(
                npu,
                self.hidden.as_grid(),
                self.normalised.reborrow().into_plain(),
            )
        })?;
        let turns = Some(Grid::dense(block.pass.rope, block.shape.head_dim as usize));
        let queries = block.rms_norm(BlockVector::SelfQGain, turns);
        let keys = block.rms_norm(BlockVector::SelfKGain, turns);
        self.project(npu, Operation::SelfQ, Projection::SelfQ, queries, 0)?;
        self.project(npu, Operation::SelfK, Projection::SelfK, keys, 1)?;
        self.project(
            npu,
            Operation::SelfV,
            Projection::SelfV,
            Finish::Transpose,
            2,
        )?;

        let (queries, rest) = self.wide.split_at_mut(block.tiles(tokens));
        let rest = grid(rest, 2, queries.len());
        let (heads, op) = (block.heads(tokens), Operation::SelfAttention);
        npu.scope(op, |npu| {
            attention::tiled(npu, &heads, queries, rest.row(0), rest.row(1))
        })?;

        let next = LayerNorm {
            gain: block.parameter(BlockVector::CrossNormGain),
            bias: block.parameter(BlockVector::CrossNormBias),
            centred: true,
            eps: block.shape.eps,
        };
        self.add(
            npu,
            Operation::SelfOut,
            Projection::SelfOut,
            Some(modulation.gate),
            next,
        )
    }

    pub(super) fn cross_attention(
        &mut self,
        npu: &mut Npu<'_>,
        context: &[Tile],
        next: LayerNorm<'_>,
    ) -> Result<(), Error> {
        let block = self.block;
        let norm = block.rms_norm(BlockVector::CrossQGain, None);
        self.project(npu, Operation::CrossQ, Projection::CrossQ, norm, 0)?;

        let queries = &mut self.wide[..block.tiles(block.pass.tokens)];
        let (keys, values) = context.split_at(context.len() / 2);
        let heads = block.heads(block.context_rows());
        let heads = heads.with_last_key_count(block.pass.context.last_row_count);
        let op = Operation::CrossAttention;
        npu.scope(op, |npu| {
            attention::tiled(npu, &heads, queries, keys, values)
        })?;

        self.add(npu, Operation::CrossOut, Projection::CrossOut, None, next)
    }

    pub(super) fn feed_forward(
        &mut self,
        npu: &mut Npu<'_>,
        gate: Parameter<'_>,
    ) -> Result<(), Error> {
        let (block, normalised) = (self.block, self.normalised.as_tiled());
        for slab in pieces(block.shape.ffn as usize, SLAB) {
            let up = block.linear(Projection::FfnUp).outputs_in(slab.clone());
            let down = block.linear(Projection::FfnDown).inputs_in(slab.clone());
            let width = slab.len() / SIDE;
            for batch in pieces(normalised.row_tiles(), self.wide.len() / width) {
                let tokens = rows_of(&batch, block.pass.tokens);
                let rows = tokens.len();
                let mut wide = TiledMut::new(grid_mut(self.wide, batch.len(), width), 1);

                let product = Product {
                    rows,
                    input: normalised.row_range(batch),
                    linear: up,
                };
                let output = Output::tiles(wide.reborrow(), Finish::Activate(Activation::GeluTanh));
                product.run(npu, Operation::FfnUp, output, self.low_rank)?;

                let product = Product {
                    rows,
                    input: wide.as_tiled(),
                    linear: down,
                };
                let output = Output::residual(self.hidden.reborrow().row_range(tokens), Some(gate));
                product.run(npu, Operation::FfnDown, output, self.low_rank)?;
            }
        }
        Ok(())
    }

    /// Projects `normalised` into the given third of `wide`.
    fn project(
        &mut self,
        npu: &mut Npu<'_>,
        op: Operation,
        projection: Projection,
        finish: Finish<'_>,
        third: usize,
    ) -> Result<(), Error> {
        let (block, tokens) = (self.block, self.block.pass.tokens);
        let to = block.by_head(&mut self.wide[third * block.tiles(tokens)..], tokens);
        let product = block.product(projection, self.normalised.as_tiled(), tokens);
        product.run(npu, op, Output::tiles(to, finish), self.low_rank)
    }

    /// Adds the projection of an attention's output to the hidden state, and normalises the sum.
    fn add(
        &mut self,
        npu: &mut Npu<'_>,
        op: Operation,
        projection: Projection,
        gate: Option<Parameter<'_>>,
        next: LayerNorm<'_>,
    ) -> Result<(), Error> {
        let (block, tokens) = (self.block, self.block.pass.tokens);
        let attended = block.by_head(self.wide, tokens);
        let output = Output::residual(self.hidden.reborrow(), gate)
            .then_normalise(next, self.normalised.reborrow());
        let product = block.product(projection, attended.as_tiled(), tokens);
        product.run(npu, op, output, self.low_rank)
    }
}
