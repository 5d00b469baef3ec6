//! Row operations in every form: any element types, strides and sizes, plain or tiled.
//!
//! Three stages overlap, each on its own rows. DMA brings each operand into VTCM as it is stored.
//! A job then widens one pair of rows to FP32, computes, and narrows the result. DMA stores that.
//! Rows that are too wide for this are cut into pieces, each of which makes a pass of its own.
//!
//! The forms that a transformer uses most are faster inside a GEMM's epilogue, or in `norm`.

mod compute;
mod convert;
mod view;

use bytemuck::{cast_slice, cast_slice_mut};
use heterovdiff_layout::program::Element;
use hvx_hmx_sys::{Tile, Vector};

pub(crate) use self::compute::{Function, Norm};
use self::convert::Operand;
use self::view::Piece;
pub(crate) use self::view::{Order, View};
use crate::area::Area;
use crate::arena::{ALIGN, Arena};
use crate::jobs::jobs;
use crate::lanes::WORDS;
use crate::npu::Threads;
use crate::pipeline::{clear, grid_mut, pieces, stages};
use crate::tiled::{PAIRS, SIDE, transpose};
use crate::{Error, Npu};

/// Values of a row in a piece, unless a norm needs more at once.
const PIECE: usize = 4096;
/// Rows in a phase, as values: enough to hide a barrier, and few enough that the stages overlap.
const VALUES_PER_PHASE: usize = 1 << 18;
const VECTORS_PER_JOB: usize = 256;

/// One operation on tensors in ordinary memory.
pub(crate) struct Pass<'a> {
    pub(crate) function: Function,
    /// The output's batches, tokens, heads and channels.
    pub(crate) sizes: [usize; 4],
    /// As `function` lists them.
    pub(crate) inputs: [Option<View<Area<'a>>>; 3],
    /// It may be one of the inputs. If tiled, its padding is written too.
    pub(crate) output: View<Area<'a>>,
}

impl<'a> Pass<'a> {
    /// Runs inside the caller's scope.
    pub(crate) fn run(mut self, npu: &mut Npu<'_>) -> Result<(), Error> {
        let (threads, mut vtcm) = npu.parts();
        self.join_batches();
        let [batches, tokens, heads, channels] = self.sizes;
        let parts = self.function.parts(channels);
        let is_narrow =
            |view: View<Area<'_>>| view.order == Order::Plain && view.element != Element::F32;
        // A vector of 16-bit values widens to two, and a norm's loops take two a trip.
        let is_norm = matches!(self.function, Function::Norm(_));
        let grain = 1 + usize::from(is_norm || self.views().any(is_narrow));
        let vectors = |channels: usize| channels.div_ceil(WORDS).next_multiple_of(grain);

        let most_channels = if is_norm { channels } else { PIECE };
        let most_heads = match self.function {
            Function::Norm(norm) if !norm.per_head => heads,
            _ => (PIECE / WORDS / (parts * vectors(channels / parts))).max(1),
        };
        for batch in 0..batches {
            for heads in pieces(heads, most_heads) {
                for channels in pieces(channels, most_channels) {
                    let piece = Piece {
                        batch,
                        tokens,
                        heads: heads.clone(),
                        parts,
                        vectors: parts * vectors(channels.len() / parts),
                        channels,
                    };
                    self.stream(&threads, vtcm.lend(), &piece)?;
                }
            }
        }
        Ok(())
    }

    fn views(&self) -> impl Iterator<Item = View<Area<'a>>> + use<'a> {
        self.inputs.into_iter().flatten().chain([self.output])
    }

    /// Makes the batches one sequence if every tensor allows it, so that short ones fill a phase.
    fn join_batches(&mut self) {
        let [batches, tokens, heads, channels] = self.sizes;
        if self.views().all(|view| view.joined(tokens).is_some()) {
            for view in self.inputs.iter_mut().flatten().chain([&mut self.output]) {
                *view = view.joined(tokens).unwrap_or(*view);
            }
            self.sizes = [1, batches * tokens, heads, channels];
        }
    }

    /// Rows in a stage: whole tiles, or else a power of two, which divides a tile.
    fn stage_rows(&self, vtcm: &Arena<'_>, piece: &Piece, height: usize) -> Result<usize, Error> {
        let stored: usize = self.views().map(|view| view.pair_vectors(piece)).sum();
        let pair_bytes = (2 * stored + self.work_vectors(piece)) * size_of::<Vector>();
        let least = match self.output.order {
            Order::Transposed => PAIRS,
            _ => 1,
        };
        vtcm.require(least * pair_bytes + ALIGN)?;
        let fitting = 2 * ((vtcm.remaining() - ALIGN) / pair_bytes);
        let wanted = (VALUES_PER_PHASE / WORDS / piece.width()).max(SIDE);
        Ok(match fitting.min(wanted) {
            rows @ SIDE.. => rows / SIDE * SIDE,
            rows => 1 << rows.ilog2(),
        }
        .min(match self.views().all(|view| view.order == Order::Plain) {
            true => height.next_multiple_of(2),
            false => height.next_multiple_of(SIDE),
        }))
    }

    /// A job's own room: two FP32 rows for each input, and two to spare, in whole fours.
    fn work_vectors(&self, piece: &Piece) -> usize {
        (self.views().count() * 2) * piece.width().next_multiple_of(4)
    }

    fn stream(
        &self,
        threads: &Threads<'_>,
        mut vtcm: Arena<'_>,
        piece: &Piece,
    ) -> Result<(), Error> {
        let (output, fault, function) = (self.output, threads.fault(), self.function);
        let height = match output.order {
            Order::Plain => piece.tokens,
            _ => piece.tokens.next_multiple_of(SIDE),
        };
        let per_stage = self.stage_rows(&vtcm, piece, height)?;
        // The outputs may be tiles.
        vtcm.align();
        let mut outputs =
            vtcm.take_each::<Vector, 2>(per_stage / 2 * output.pair_vectors(piece))?;
        let mut inputs: [[&mut [Vector]; 2]; 3] = Default::default();
        for (buffers, view) in inputs.iter_mut().zip(&self.inputs) {
            *buffers =
                vtcm.take_each(view.map_or(0, |view| per_stage / 2 * view.pair_vectors(piece)))?;
        }
        let work = vtcm.take::<Vector>(per_stage / 2 * self.work_vectors(piece))?;
        if piece.is_padded() || self.views().any(|view| view.strides[3] == 0) {
            // DMA never writes the padding, so zeros stay there.
            for buffer in inputs.as_flattened_mut() {
                threads.phase(jobs(buffer.chunks_mut(VECTORS_PER_JOB), clear), |_| ());
            }
        }

        let forms = self
            .inputs
            .map(|view| view.map(|view| view.form(per_stage)));
        let form = output.form(per_stage);
        for [load, compute, store] in stages(height, per_stage) {
            let [fresh, finished] = &mut outputs;
            let [[a, arrived_a], [b, arrived_b], [c, arrived_c]] = &mut inputs;
            let arrived = [&**arrived_a, &**arrived_b, &**arrived_c];
            let valid = piece.tokens.saturating_sub(compute.start);
            let pairs = compute.len().div_ceil(2);
            let rooms = grid_mut(work, pairs, self.work_vectors(piece)).into_iter();
            let each = rooms.zip(form.pairs(fresh, piece)).enumerate();
            let work = jobs(each, |(pair, (room, result))| {
                if 2 * pair >= valid {
                    return convert::store_zeros(result);
                }
                // A missing second row repeats the first, so that it can raise no fault of its own.
                let rows = [2 * pair, (2 * pair + 1).min(valid - 1)];
                let mut rooms = room.chunks_mut(2 * piece.width().next_multiple_of(4));
                let spare = rooms.next().unwrap_or_default();
                let operands = [0, 1, 2].map(|at| {
                    let mut operand = Operand::new(forms[at].and_then(|_| rooms.next())?, piece);
                    operand.load(forms[at]?, arrived[at], rows, function.is_mask(), fault);
                    Some(operand)
                });
                if let [Some(mut first), second, third] = operands {
                    function.apply(&mut first, [second, third], spare, fault);
                    first.store(form, result, fault);
                }
            });
            threads.phase(work, |lead| {
                let loaded = load.start.min(piece.tokens)..load.end.min(piece.tokens);
                for (view, to) in self.inputs.iter().zip([a, b, c]) {
                    if let Some(view) = view {
                        let pattern = view.pattern(piece, &loaded, per_stage);
                        lead.gather(view.area, &pattern, cast_slice_mut(to));
                    }
                }
                let pattern = output.pattern(piece, &store, per_stage);
                lead.scatter(cast_slice(finished), &pattern, output.area);
            });
            if output.order == Order::Transposed && !compute.is_empty() {
                let tiles: &mut [Tile] = cast_slice_mut(fresh);
                let tiles = &mut tiles[..compute.len() / SIDE * piece.width()];
                threads.phase(jobs(tiles.chunks_mut(16), transpose), |_| ());
            }
            outputs.rotate_right(1);
            inputs.iter_mut().for_each(|both| both.rotate_right(1));
        }
        Ok(())
    }
}
