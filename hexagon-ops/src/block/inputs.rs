//! A block's weights and a pass's inputs, as operands of the kernels.

use heterovdiff_layout::{BlockShape, BlockVector, BlockWeights, PassInputs, Projection};
use hvx_hmx_sys::Tile;

use super::context_bytes;
use crate::arena::ALIGN;
use crate::attention::Heads;
use crate::gemm::{Finish, Linear, Product};
use crate::norm::{LayerNorm, RmsNorm};
use crate::parameter::Parameter;
use crate::pipeline::grid_mut;
use crate::tiled::{SIDE, Tiled, TiledMut};
use crate::{Error, Grid};

/// What a block reads, checked.
#[derive(Clone, Copy)]
pub(super) struct Block<'a> {
    weights: &'a BlockWeights<'a>,
    pub(super) pass: &'a PassInputs<'a>,
    pub(super) shape: &'a BlockShape,
    pub(super) dim: usize,
}

#[derive(Clone, Copy)]
pub(super) struct Modulation<'a> {
    pub(super) norm: LayerNorm<'a>,
    pub(super) gate: Parameter<'a>,
}

impl<'a> Block<'a> {
    pub(super) fn new(
        weights: &'a BlockWeights<'a>,
        pass: &'a PassInputs<'a>,
    ) -> Result<Self, Error> {
        let shape = weights.layout().shape();
        pass.validate(shape)?;
        Ok(Self {
            weights,
            pass,
            shape,
            dim: shape.dim(),
        })
    }

    pub(super) fn context_rows(&self) -> usize {
        self.pass.context.rows.len() / self.dim
    }

    /// Where the tiles start in `keys_values`.
    pub(super) fn context_start(&self, keys_values: &[u8]) -> Result<usize, Error> {
        let needed = context_bytes(self.shape, self.context_rows());
        Error::check_len(
            "context keys and values",
            needed,
            keys_values.len().min(needed),
        )?;
        Ok(keys_values.as_ptr().addr().wrapping_neg() % ALIGN)
    }

    /// Tiles in `rows` rows of the block's width.
    pub(super) fn tiles(&self, rows: usize) -> usize {
        rows.div_ceil(SIDE) * (self.dim / SIDE)
    }

    pub(super) fn plain<'t>(&self, tiles: &'t mut [Tile], rows: usize) -> TiledMut<'t> {
        TiledMut::new(grid_mut(tiles, rows.div_ceil(SIDE), self.dim / SIDE), 1)
    }

    pub(super) fn by_head<'t>(&self, tiles: &'t mut [Tile], rows: usize) -> TiledMut<'t> {
        let (heads, width) = (
            self.shape.heads as usize,
            self.shape.head_dim as usize / SIDE,
        );
        TiledMut::new(grid_mut(tiles, heads * rows.div_ceil(SIDE), width), heads)
    }

    pub(super) fn heads(&self, keys: usize) -> Heads {
        let BlockShape {
            heads, head_dim, ..
        } = *self.shape;
        Heads::new(heads as usize, head_dim as usize, self.pass.tokens, keys)
    }

    pub(super) fn linear(&self, projection: Projection) -> Linear<'a> {
        Linear::of_block(self.weights, self.pass.expert, projection)
    }

    pub(super) fn product<'t>(
        &self,
        projection: Projection,
        input: Tiled<'t>,
        rows: usize,
    ) -> Product<'t>
    where
        'a: 't,
    {
        Product {
            rows,
            input,
            linear: self.linear(projection),
        }
    }

    pub(super) fn rms_norm(&self, gain: BlockVector, turns: Option<Grid<'a, f32>>) -> Finish<'a> {
        Finish::RmsNorm(RmsNorm {
            gain: self.parameter(gain),
            turns,
            eps: self.shape.eps,
        })
    }

    /// Shift, scale and gate, from row `first` of the block's modulation plus the pass's.
    pub(super) fn modulation(&self, first: usize) -> Modulation<'a> {
        let tables = [
            self.weights.vector(BlockVector::Modulation),
            self.pass.modulation,
        ];
        let rows = |row: usize| tables.map(|table| Grid::dense(table, self.dim).row(first + row));
        let sum = |row: usize, constant: f32| Parameter::Sum(self.dim, rows(row), constant);
        Modulation {
            norm: LayerNorm {
                gain: sum(1, 1.0),
                bias: sum(0, 0.0),
                centred: true,
                eps: self.shape.eps,
            },
            gate: sum(2, 0.0),
        }
    }

    pub(super) fn parameter(&self, vector: BlockVector) -> Parameter<'a> {
        Parameter::Plain(self.weights.vector(vector))
    }
}
