//! A whole transformer block: self-attention, cross-attention and a feed-forward layer.
//!
//! The hidden state is FP32, row-major, and updated in place. Everything between two updates stays
//! in FP16 tiles. No bit of the result depends on the workers, on the size of VTCM or on what the
//! scratch held.
//!
//! | | |
//! |---|---|
//! | Layout | [`BlockWeights`] and [`PassInputs`] |
//! | Alignment | That of the element types |
//! | Scratch | [`scratch_bytes`] or [`range_scratch_bytes`]. 4 MiB of VTCM is enough for any shape |
//! | Error | Relative L2 of the update against FP64: 0.3% on the same INT8 weights, and 2% on the normally distributed weights that they were made from |

mod scratch;

use heterovdiff_layout::{BlockShape, BlockVector, BlockWeights, PassInputs, Projection};
use hvx_hmx_sys::Tile;

use self::scratch::{SLAB, Scratch};
use crate::arena::{ALIGN, Arena};
use crate::attention::{self, Heads};
use crate::gemm::{Finish, Linear, Output, Product};
use crate::norm::{LayerNorm, RmsNorm};
use crate::parameter::Parameter;
use crate::pipeline::{grid, grid_mut, pieces, rows_of};
use crate::tiled::{SIDE, Tiled, TiledMut};
use crate::{Error, Grid, GridMut, Npu, Operation, convert};

/// Bytes of scratch for [`project_context`] and [`forward`]: 12.25 KiB a token for Wan2.1 1.3B.
#[must_use]
pub fn scratch_bytes(shape: &BlockShape, tokens: usize, context_rows: usize) -> usize {
    Scratch::bytes(shape, tokens.max(context_rows))
}

/// Bytes of scratch for [`run_blocks`].
#[must_use]
pub fn range_scratch_bytes(shape: &BlockShape, tokens: usize, context_rows: usize) -> usize {
    scratch_bytes(shape, tokens, context_rows).saturating_add(context_bytes(shape, context_rows))
}

/// Runs `blocks` in order on `hidden`: [`project_context`], then [`forward`], for each.
///
/// # Errors
/// As those two.
pub fn run_blocks<'w>(
    npu: &mut Npu<'_>,
    blocks: impl IntoIterator<Item = BlockWeights<'w>>,
    pass: &PassInputs<'_>,
    hidden: &mut [f32],
    scratch: &mut [u8],
) -> Result<(), Error> {
    blocks.into_iter().try_for_each(|weights| {
        let block = Block::new(&weights, pass)?;
        let (shape, rows) = (block.shape, block.context_rows());
        let (needed, found) = (range_scratch_bytes(shape, pass.tokens, rows), scratch.len());
        if found < needed {
            return Err(Error::Scratch { needed, found });
        }
        let (keys_values, scratch) = scratch.split_at_mut(context_bytes(shape, rows));
        project_context(npu, &weights, pass, keys_values, scratch)?;
        forward(npu, &weights, pass, keys_values, hidden, scratch)
    })
}

/// Bytes of one block's cross-attention keys and values.
#[must_use]
pub fn context_bytes(shape: &BlockShape, context_rows: usize) -> usize {
    let row_tiles = context_rows.div_ceil(SIDE);
    let row_bytes = (shape.dim() / SIDE).saturating_mul(2 * size_of::<Tile>());
    row_tiles.saturating_mul(row_bytes).saturating_add(ALIGN)
}

/// Makes the keys and values that [`forward`] attends to.
///
/// They depend only on the block, the expert and the context, so they can be kept from step to
/// step. `keys_values` has [`context_bytes`] bytes. It may be moved only by multiples of 2,048.
///
/// # Errors
/// If a buffer does not suit the shape, a value is not finite or a result overflows FP16.
pub fn project_context(
    npu: &mut Npu<'_>,
    weights: &BlockWeights<'_>,
    pass: &PassInputs<'_>,
    keys_values: &mut [u8],
    scratch: &mut [u8],
) -> Result<(), Error> {
    let block = Block::new(weights, pass)?;
    let context = Grid::dense(pass.context.rows, block.dim);
    let (rows, op) = (context.rows(), Operation::Context);
    let start = block.context_start(keys_values)?;
    let [keys, values] = Arena::new(&mut keys_values[start..]).take_each(block.tiles(rows))?;
    let scratch = Scratch::new(block.shape, rows, scratch)?;

    let mut tiles = block.plain(scratch.normalised, rows);
    npu.scope(op, |npu| {
        convert::tile(npu, context, tiles.reborrow().into_plain())
    })?;
    let norm = block.rms_norm(BlockVector::CrossKGain, None);
    for (projection, to, finish) in [
        (Projection::CrossK, keys, norm),
        (Projection::CrossV, values, Finish::Transpose),
    ] {
        let product = block.product(projection, tiles.as_tiled(), rows);
        let output = Output::tiles(block.by_head(to, rows), finish);
        product.run(npu, op, output, scratch.low_rank)?;
    }
    Ok(())
}

/// Runs one block on `hidden`, `[tokens][dim]`.
///
/// `keys_values` comes from [`project_context`], with the same weights, expert and context.
///
/// # Errors
/// If a buffer does not suit the shape, a value is not finite or a result overflows FP16. The last
/// two name the stage, and leave `hidden` partly updated.
pub fn forward(
    npu: &mut Npu<'_>,
    weights: &BlockWeights<'_>,
    pass: &PassInputs<'_>,
    keys_values: &[u8],
    hidden: &mut [f32],
    scratch: &mut [u8],
) -> Result<(), Error> {
    let block = Block::new(weights, pass)?;
    Error::check_len("hidden state", pass.tokens * block.dim, hidden.len())?;
    let context_bytes = 2 * block.tiles(block.context_rows()) * size_of::<Tile>();
    let start = block.context_start(keys_values)?;
    let context = bytemuck::cast_slice(&keys_values[start..][..context_bytes]);
    let scratch = Scratch::new(block.shape, pass.tokens, scratch)?;
    let (attention, feed_forward) = (block.modulation(0), block.modulation(3));

    let mut layers = Layers {
        block,
        hidden: GridMut::dense(hidden, block.dim),
        normalised: block.plain(scratch.normalised, pass.tokens),
        wide: scratch.wide,
        low_rank: scratch.low_rank,
    };
    layers.self_attention(npu, attention)?;
    layers.cross_attention(npu, context, feed_forward.norm)?;
    layers.feed_forward(npu, feed_forward.gate)
}

/// What a block reads, checked.
#[derive(Clone, Copy)]
struct Block<'a> {
    weights: &'a BlockWeights<'a>,
    pass: &'a PassInputs<'a>,
    shape: &'a BlockShape,
    dim: usize,
}

#[derive(Clone, Copy)]
struct Modulation<'a> {
    norm: LayerNorm<'a>,
    gate: Parameter<'a>,
}

impl<'a> Block<'a> {
    fn new(weights: &'a BlockWeights<'a>, pass: &'a PassInputs<'a>) -> Result<Self, Error> {
        let shape = weights.layout().shape();
        pass.validate(shape)?;
        let dim = shape.dim();
        Error::unless(
            pass.tokens.checked_mul(dim).is_some(),
            "the hidden state must fit the address space",
        )?;
        Ok(Self {
            weights,
            pass,
            shape,
            dim,
        })
    }

    fn context_rows(&self) -> usize {
        self.pass.context.rows.len() / self.dim
    }

    /// Where the tiles start in `keys_values`.
    fn context_start(&self, keys_values: &[u8]) -> Result<usize, Error> {
        let needed = context_bytes(self.shape, self.context_rows());
        Error::check_len(
            "context keys and values",
            needed,
            keys_values.len().min(needed),
        )?;
        Ok(keys_values.as_ptr().addr().wrapping_neg() % ALIGN)
    }

    /// Tiles in `rows` rows of the block's width.
    fn tiles(&self, rows: usize) -> usize {
        rows.div_ceil(SIDE) * (self.dim / SIDE)
    }

    fn plain<'t>(&self, tiles: &'t mut [Tile], rows: usize) -> TiledMut<'t> {
        TiledMut::new(grid_mut(tiles, rows.div_ceil(SIDE), self.dim / SIDE), 1)
    }

    fn by_head<'t>(&self, tiles: &'t mut [Tile], rows: usize) -> TiledMut<'t> {
        let (heads, width) = (
            self.shape.heads as usize,
            self.shape.head_dim as usize / SIDE,
        );
        TiledMut::new(grid_mut(tiles, heads * rows.div_ceil(SIDE), width), heads)
    }

    fn heads(&self, keys: usize) -> Heads {
        let BlockShape {
            heads, head_dim, ..
        } = *self.shape;
        Heads::new(heads as usize, head_dim as usize, self.pass.tokens, keys)
    }

    fn linear(&self, projection: Projection) -> Linear<'a> {
        Linear::of_block(self.weights, self.pass.expert, projection)
    }

    fn product<'t>(&self, projection: Projection, input: Tiled<'t>, rows: usize) -> Product<'t>
    where
        'a: 't,
    {
        Product {
            rows,
            input,
            linear: self.linear(projection),
        }
    }

    fn rms_norm(&self, gain: BlockVector, turns: Option<Grid<'a, f32>>) -> Finish<'a> {
        Finish::RmsNorm(RmsNorm {
            gain: self.parameter(gain),
            turns,
            eps: self.shape.eps,
        })
    }

    /// Shift, scale and gate, from row `first` of the block's modulation plus the pass's.
    fn modulation(&self, first: usize) -> Modulation<'a> {
        let tables = [
            self.weights.vector(BlockVector::Modulation),
            self.pass.modulation,
        ];
        let rows = |row: usize| tables.map(|table| Grid::dense(table, self.dim).row(first + row));
        let (bias, gain) = (Parameter::Sum(rows(0), 0.0), Parameter::Sum(rows(1), 1.0));
        Modulation {
            norm: LayerNorm {
                gain,
                bias,
                eps: self.shape.eps,
            },
            gate: Parameter::Sum(rows(2), 0.0),
        }
    }

    fn parameter(&self, vector: BlockVector) -> Parameter<'a> {
        Parameter::Plain(self.weights.vector(vector))
    }
}

/// The three layers. Each but the first finds its input in `normalised`, left by the one before.
struct Layers<'a> {
    block: Block<'a>,
    hidden: GridMut<'a, f32>,
    normalised: TiledMut<'a>,
    wide: &'a mut [Tile],
    low_rank: &'a mut [Tile],
}

impl Layers<'_> {
    fn self_attention(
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

    fn cross_attention(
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

    fn feed_forward(&mut self, npu: &mut Npu<'_>, gate: Parameter<'_>) -> Result<(), Error> {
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
                let output = Output::tiles(wide.reborrow(), Finish::Gelu);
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
