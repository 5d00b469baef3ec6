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
use super::memory::{Loans, Span};
use super::rows::NormParameters;
use super::scratch::Room;
use super::stored::Stored;
use crate::gemm::{Addend, Finish, Gated, Linear, Output, Product, SLAB};
use crate::norm::RmsNorm;
use crate::parameter::Parameter;
use crate::pipeline::pieces;
use crate::rows::Order;
use crate::tiled::{SIDE, Tiled, TiledMut};
use crate::{Grid, GridMut, Operation as Stage};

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
    // Each later slab reads the rows back, in whole tiles.
    is_borrowed_whole(gemm) && output.is_float_matrix() && output.width().is_multiple_of(SIDE)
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
        let (gemm, output) = (&fused.gemm, self.stored(&fused.output));
        let [joined, tiled, low_rank, sums] = room;
        let (input, batch_rows) = self.tile_input(self.stored(&gemm.input), joined, tiled)?;
        let rows = (output.sizes[0] - 1) * batch_rows + output.sizes[1];
        // Whatever the lengths, so that the room was planned for this choice.
        let direct = is_direct(gemm, &Stored::of(self.locals, &fused.output, &[]));
        let width = padded(output.width());
        let in_room = Stored::dense(sums, Element::F32, [1, rows, 1, width]);
        let operands = self.epilogue_operands(&fused.epilogue);

        let inputs = padded(gemm.weights.inputs);
        let parts = pieces(width, most_outputs(gemm))
            .flat_map(|outputs| pieces(inputs, SLAB).map(move |slab| (outputs.clone(), slab)));
        for (outputs, slab) in parts {
            let bias = gemm.bias.map(|bias| self.stored(&bias));
            let mut loans = self.memory.lend()?;
            let product = Product {
                rows,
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
            let to = loans.output(&fused.epilogue, &operands, &to, &slab, inputs)?;
            product.run(self.npu, Stage::Gemm, to, loans.write(low_rank)?)?;
        }
        if direct {
            return Ok(());
        }
        // The same rows, in the output's batches and heads.
        let mut results = in_room;
        results.sizes = output.sizes;
        results.view.strides = [batch_rows * width, width, output.sizes[3], 1];
        self.copy(Stage::Gemm, results, output)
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
                self.copy(Stage::Gemm, input, dense)?;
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
        // The same tiles, in the input's batches and heads.
        let (mut to, width) = (tiles, tiles.view.strides[1]);
        to.sizes = input.sizes;
        to.view.strides = [
            batch_rows / SIDE * width,
            width,
            input.sizes[3].div_ceil(SIDE),
            1,
        ];
        self.copy(Stage::Gemm, input, to)
            .map(|()| (tiles, batch_rows))
    }

    fn epilogue_operands(&self, epilogue: &Epilogue) -> Operands {
        let (norm, [gate, other, normalised]) = match *epilogue {
            Epilogue::None | Epilogue::Activate(_) => (None, [None; 3]),
            Epilogue::Gated { other, .. } => (None, [None, Some(other), None]),
            Epilogue::RmsNorm(norm, table) => (Some(norm), [None, table, None]),
            Epilogue::Residual { gate, addend, norm } => {
                let (norm, normalised) = norm.unzip();
                (norm, [gate, Some(addend), normalised])
            }
        };
        let [gate, other, normalised] = [gate, other, normalised].map(|x| Some(self.stored(&x?)));
        Operands {
            norm: norm.map(|norm| self.norm_parameters(&norm)),
            gate,
            other,
            normalised,
        }
    }
}

/// Where the tensors of an [`Epilogue`] lie.
struct Operands {
    norm: Option<NormParameters>,
    gate: Option<Stored>,
    /// A gated activation's other operand, RoPE's table, or what the products are added to.
    other: Option<Stored>,
    normalised: Option<Stored>,
}

impl<'m> Loans<'m, '_> {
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
        epilogue: &Epilogue,
        operands: &Operands,
        to: &Stored,
        slab: &Range<usize>,
        inputs: usize,
    ) -> Result<Output<'m>, Cause> {
        let norm = operands.norm.as_ref().filter(|_| slab.end == inputs);
        let norm = norm.map(|norm| norm.lend(self)).transpose()?;
        if to.view.order == Order::Plain {
            let addend = match operands.other {
                _ if slab.start > 0 => Addend::Output,
                Some(addend) if addend.view.area == to.view.area => Addend::Output,
                Some(addend) => Addend::Rows(self.rows(&addend)?),
                None => Addend::Zero,
            };
            let gate = operands
                .gate
                .map(|gate| self.read(gate.view.area))
                .transpose()?;
            let output = Output::residual(self.rows_mut(to)?, gate.map(Parameter::Plain));
            let output = output.added_to(addend);
            return Ok(match norm.zip(operands.normalised) {
                Some((norm, tiles)) => output.then_normalise(norm, self.tiles_mut(&tiles)?),
                None => output,
            });
        }
        let finish = match (epilogue, operands.other, norm) {
            (&Epilogue::Activate(function), ..) => Finish::Activate(function),
            (
                &Epilogue::Gated {
                    function,
                    activates_other,
                    ..
                },
                Some(other),
                _,
            ) => Finish::Gated(Gated {
                function,
                other: self.tiles(&other)?,
                activates_other,
            }),
            (_, table, Some(norm)) => Finish::RmsNorm(RmsNorm {
                gain: norm.gain,
                turns: table.map(|table| self.table(table)).transpose()?,
                eps: norm.eps,
            }),
            _ if to.view.order == Order::Transposed => Finish::Transpose,
            _ => Finish::Check,
        };
        Ok(Output::tiles(self.tiles_mut(to)?, finish))
    }

    /// One head of a table that all heads share.
    fn table(&mut self, mut table: Stored) -> Result<Grid<'m, f32>, Cause> {
        table.sizes[2] = 1;
        self.rows(&table)
    }

    fn tiles(&mut self, tiled: &Stored) -> Result<Tiled<'m>, Cause> {
        let tiles = Grid::dense(self.read::<Tile>(tiled.view.area)?, tiled.view.strides[1]);
        Ok(Tiled::new(tiles, tiled.sizes[2]))
    }

    fn tiles_mut(&mut self, tiled: &Stored) -> Result<TiledMut<'m>, Cause> {
        let tiles = GridMut::dense(self.write::<Tile>(tiled.view.area)?, tiled.view.strides[1]);
        Ok(TiledMut::new(tiles, tiled.sizes[2]))
    }
}
