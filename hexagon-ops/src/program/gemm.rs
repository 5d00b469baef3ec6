//! A GEMM with its epilogue.
//!
//! The kernel reads tiles, and writes tiles or FP32 rows. Any other input is tiled into the kernel's
//! room first, and any other result is copied out of FP32 rows there.

use core::ops::Range;

use heterovdiff_layout::QuantMatrix;
use heterovdiff_layout::program::{Cause, Element, Gemm, Matrix};
use heterovdiff_layout::tile::padded;
use hvx_hmx_sys::Tile;

use super::Run;
use super::fuse::{Epilogue, FusedGemm};
use super::locals::Locals;
use super::memory::{KernelLoans, Span};
use super::scratch::Room;
use super::stored::{Places, Stored};
use crate::gemm::{Addend, Finish, Gated, Linear, Output, Product, SLAB, slab_inputs};
use crate::parameter::Parameter;
use crate::pipeline::pieces;
use crate::rows::Order;
use crate::tiled::{SIDE, Tiled, TiledMut};
use crate::{Grid, GridMut, convert};

/// A larger matrix is taken some outputs at a time, so that it can be mapped in pieces of 256 MiB.
const MOST_WEIGHT_BYTES: usize = 255 << 20;

/// For the input with its heads joined, the input in tiles, an adapter's product and the result.
pub(super) fn room_tiles(locals: Locals<'_>, fused: &FusedGemm) -> [usize; 4] {
    let [input, output] = [&fused.gemm.input, &fused.output].map(|x| Stored::of(locals, x, &[]));
    let row_tiles = input.sizes[0] * input.sizes[1].div_ceil(SIDE);
    let tiles = |columns: usize| row_tiles * columns.div_ceil(SIDE);
    let is_plain = input.view.order == Order::Plain;
    let needs_joining = is_plain && splits_tiles(&input) && input.as_one_head().is_none();
    [
        usize::from(needs_joining) * tiles(input.width()),
        usize::from(is_plain) * tiles(input.width()),
        fused
            .gemm
            .adapter
            .map_or(0, |[down, _]| tiles(down.outputs)),
        usize::from(!is_direct(&fused.gemm, &output)) * 2 * tiles(output.width()),
    ]
}

fn splits_tiles(tensor: &Stored) -> bool {
    tensor.sizes[2] > 1 && !tensor.sizes[3].is_multiple_of(SIDE)
}

/// Whether the kernel can write `output` itself.
fn is_direct(gemm: &Gemm, output: &Stored) -> bool {
    if is_one_product(gemm) {
        return output.is_float_matrix() || output.view.order != Order::Plain;
    }
    is_borrowed_whole(gemm) && sums_slabs(output)
}

/// Each later slab reads the rows back, in whole tiles.
fn sums_slabs(output: &Stored) -> bool {
    output.is_float_matrix() && output.width().is_multiple_of(SIDE)
}

/// Whether one kernel makes all of the result, which can then be tiles.
pub(super) fn is_one_product(gemm: &Gemm) -> bool {
    gemm.weights.inputs <= SLAB && is_borrowed_whole(gemm)
}

pub(super) fn is_borrowed_whole(gemm: &Gemm) -> bool {
    gemm.weights.outputs <= most_outputs(gemm)
}

/// The outputs whose weights one kernel borrows.
fn most_outputs(gemm: &Gemm) -> usize {
    let rank = gemm.adapter.map_or(0, |[_, up]| up.inputs);
    MOST_WEIGHT_BYTES / padded(gemm.weights.inputs.max(rank)) / SIDE * SIDE
}

impl Run<'_, '_> {
    pub(super) fn gemm(&mut self, fused: &FusedGemm, room: Room) -> Result<(), Cause> {
        let (gemm, output) = (&fused.gemm, self.places.of(&fused.output));
        let [joined, tiled, low_rank, sums] = room;
        let (input, batch_rows) = self.tile_input(self.places.of(&gemm.input), joined, tiled)?;
        let rows = (output.sizes[0] - 1) * batch_rows + output.sizes[1];
        // Whatever the lengths, so that the room was planned for this choice.
        let direct = is_direct(gemm, &Stored::of(self.places.locals, &fused.output, &[]));
        let width = padded(output.width());
        let in_room = Stored::dense(sums, Element::F32, [1, rows, 1, width]);

        let inputs = padded(gemm.weights.inputs);
        // By the whole layer's rows, so that bands change no bit.
        let [batches, tokens, ..] = fused.output.shape.at(self.places.lengths);
        let slab = match !direct || sums_slabs(&output) {
            true => slab_inputs(batches * tokens, inputs),
            false => SLAB,
        };
        let parts = pieces(width, most_outputs(gemm))
            .flat_map(|outputs| pieces(inputs, slab).map(move |slab| (outputs.clone(), slab)));
        for (outputs, slab) in parts {
            let bias = gemm.bias.map(|bias| self.places.of(&bias));
            let mut loans = self.memory.lend()?;
            let product = Product {
                rows,
                layer_rows: batches * tokens,
                input: loans
                    .tiles(&input)?
                    .column_range(slab.start / SIDE..slab.end / SIDE),
                linear: loans.linear(gemm, bias, &outputs)?.inputs_in(slab.clone()),
            };
            let to = if direct {
                output
            } else {
                in_room.channels(outputs)
            };
            let to = loans.output(&self.places, &fused.epilogue, &to, &slab, inputs)?;
            product.run(self.npu, self.scope, to, loans.write(low_rank)?)?;
        }
        if direct {
            return Ok(());
        }
        // The same rows, in the output's batches and heads.
        let mut results = in_room;
        results.sizes = output.sizes;
        results.view.strides = [batch_rows * width, width, output.sizes[3], 1];
        self.copy(results, output)
    }

    /// All batches of `input` as one tiled sequence, and the rows from one batch to the next in it.
    fn tile_input(
        &mut self,
        mut input: Stored,
        joined: Span,
        tiled: Span,
    ) -> Result<(Stored, usize), Cause> {
        let [batches, tokens, ..] = input.sizes;
        if input.view.order != Order::Plain {
            return Ok((input, tokens));
        }
        if splits_tiles(&input) {
            if input.as_one_head().is_none() {
                let dense = Stored::dense(joined, Element::F16, input.sizes);
                self.copy(input, dense)?;
                input = dense;
            }
            input = input.as_one_head().unwrap_or(input);
        }
        let batch_rows = match input.view.joined(tokens) {
            Some(view) => {
                (input.view, input.sizes[0], input.sizes[1]) = (view, 1, batches * tokens);
                tokens
            }
            None => padded(tokens),
        };
        let rows = (batches - 1) * batch_rows + tokens;
        let tiles = Stored::tiled(tiled, Order::Tiled, [1, rows, 1, input.width()]);
        if input.is_float_matrix() {
            let mut loans = self.memory.lend()?;
            let (from, to) = (loans.rows(&input)?, loans.tiles_mut(&tiles)?.into_plain());
            // After a fault, the slower copy below tells an infinity from an overflow.
            if self
                .npu
                .scope(self.scope, |npu| convert::tile(npu, from, to))
                .is_ok()
            {
                return Ok((tiles, batch_rows));
            }
        }
        // The same tiles, in the input's batches and heads.
        let (mut to, width) = (tiles, tiles.view.strides[1]);
        to.sizes = input.sizes;
        to.view.strides = [
            batch_rows / SIDE * width,
            width,
            input.sizes[3].div_ceil(SIDE),
            1,
        ];
        self.copy(input, to).map(|()| (tiles, batch_rows))
    }
}

impl<'m> KernelLoans<'m, '_> {
    /// The layer that gives `outputs`, which are whole tiles.
    fn linear(
        &mut self,
        gemm: &Gemm,
        bias: Option<Stored>,
        outputs: &Range<usize>,
    ) -> Result<Linear<'m>, Cause> {
        let mut linear = Linear::new(self.matrix(gemm.weights, outputs)?)?;
        if let Some([down, up]) = gemm.adapter {
            let down = self.matrix(down, &(0..padded(down.outputs)))?;
            linear = linear.with_adapter(down, self.matrix(up, outputs)?)?;
        }
        let bias = bias.map(|bias| bias.channels(outputs.start..outputs.end.min(bias.width())));
        linear.bias = bias.map(|bias| self.read(bias.view.area)).transpose()?;
        Ok(linear)
    }

    fn matrix(&mut self, matrix: Matrix, outputs: &Range<usize>) -> Result<QuantMatrix<'m>, Cause> {
        let layout = matrix.layout();
        let part = |start: usize, each: usize| {
            Span::buffer(
                matrix.slot,
                start + outputs.start * each..start + outputs.end * each,
            )
        };
        Ok(QuantMatrix {
            inputs: layout.inputs,
            outputs: outputs.len(),
            tiles: self.read(part(layout.offset, layout.inputs))?,
            scales: self.read(part(layout.scales().start, size_of::<f32>()))?,
        })
    }

    /// Where the products of `slab`, which is some of `inputs`, go.
    fn output(
        &mut self,
        places: &Places<'_>,
        epilogue: &Epilogue,
        to: &Stored,
        slab: &Range<usize>,
        inputs: usize,
    ) -> Result<Output<'m>, Cause> {
        // Later slabs add to what the first one wrote, and a norm waits for the last.
        let (is_first, is_last) = (slab.start == 0, slab.end == inputs);
        let finish = match *epilogue {
            Epilogue::Residual { gate, addend, norm } => {
                let addend = match places.of(&addend) {
                    rows if is_first && rows.view.area != to.view.area => {
                        Addend::Rows(self.rows(&rows)?)
                    }
                    _ => Addend::Output,
                };
                let norm = match norm.filter(|_| is_last) {
                    Some((op, tiles)) => {
                        Some((self.norm(places, &op)?, self.tiles_mut(&places.of(&tiles))?))
                    }
                    None => None,
                };
                let gate = self.vector(places, gate)?;
                return Ok(Output::residual(self.rows_mut(to)?, addend, gate, norm));
            }
            Epilogue::None if to.view.order == Order::Plain => {
                let addend = if is_first {
                    Addend::Zero
                } else {
                    Addend::Output
                };
                return Ok(Output::residual(self.rows_mut(to)?, addend, None, None));
            }
            Epilogue::None if to.view.order == Order::Transposed => Finish::Transpose,
            Epilogue::None => Finish::Check,
            Epilogue::Activate(function) => Finish::Activate(function),
            Epilogue::Gated {
                function,
                other,
                activates_other,
            } => Finish::Gated(Gated {
                function,
                other: self.tiles(&places.of(&other))?,
                activates_other,
            }),
            Epilogue::RmsNorm(op, table) => {
                let mut norm = self.norm(places, &op)?;
                norm.bias = Parameter::Plain(&[]);
                let table = table.map(|table| self.table(places.of(&table)));
                Finish::RmsNorm(norm, table.transpose()?)
            }
        };
        Ok(Output::tiles(self.tiles_mut(to)?, finish))
    }

    /// One head of a RoPE table that all heads share.
    fn table(&mut self, mut table: Stored) -> Result<Grid<'m, f32>, Cause> {
        table.sizes[2] = 1;
        self.rows(&table)
    }

    fn tiles(&mut self, tiled: &Stored) -> Result<Tiled<'m>, Cause> {
        let tiles = Grid::dense(self.read::<Tile>(tiled.view.area)?, tiled.view.strides[1]);
        Ok(Tiled::new(tiles, tiled.sizes[2]))
    }

    pub(super) fn tiles_mut(&mut self, tiled: &Stored) -> Result<TiledMut<'m>, Cause> {
        let tiles = GridMut::dense(self.write::<Tile>(tiled.view.area)?, tiled.view.strides[1]);
        Ok(TiledMut::new(tiles, tiled.sizes[2]))
    }
}
