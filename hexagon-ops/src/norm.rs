//! Layer norm, RMS norm and RoPE, computed in FP32 and stored as FP16 tiles.
//!
//! A vector of a tile holds 32 columns of two rows, so every function here takes a pair of rows. A
//! norm makes several passes over that pair while it is in VTCM:
//!
//! ```text
//! from FP32 rows:  the mean -> the variance about it -> (x - mean) / deviation * gain + bias
//! on FP16 tiles:   the mean square                   -> x / root * gain, then RoPE if asked
//! ```
//!
//! A GEMM's epilogue calls the same functions as a pass of its own does, so fusing changes no bit.

use hvx_hmx_sys::{Tile, Vector, hot};

use crate::arena::Arena;
use crate::fault::Peaks;
use crate::lanes::{self, WORDS, mul, mul_add, sub};
use crate::map::Map;
use crate::npu::Threads;
use crate::parameter::Parameter;
use crate::pipeline::{PairVectors, RowPair, StagedRows, grid, grid_mut, rows_of};
use crate::row_set::RowSet;
use crate::tiled::{PAIRS, SIDE, TiledMut};
use crate::{Error, Grid, GridMut, Npu};

/// An expression for each of two rows, or of two columns. A closure might not be inlined.
macro_rules! both {
    (|$row:ident| $value:expr) => {
        [
            {
                let $row = 0;
                $value
            },
            {
                let $row = 1;
                $value
            },
        ]
    };
}

/// Zero mean and unit variance, then a gain and a bias.
#[derive(Clone, Copy)]
pub(crate) struct Norm<'a> {
    pub(crate) gain: Parameter<'a>,
    /// A norm on tiles has none, and gives no values.
    pub(crate) bias: Parameter<'a>,
    /// If not, the mean stays, which makes it an RMS norm. A norm on tiles is never centred.
    pub(crate) centred: bool,
    pub(crate) eps: f32,
}

/// A norm's parameters in VTCM.
#[derive(Clone, Copy)]
pub(crate) struct Staged<'v> {
    gain: &'v [Vector],
    bias: &'v [Vector],
    moments: Moments,
}

/// How a norm finds a row's mean and deviation.
#[derive(Clone, Copy)]
pub(crate) struct Moments {
    centred: bool,
    eps: f32,
    /// One over the number of columns.
    share: f32,
}

impl Norm<'_> {
    pub(crate) fn stage<'v>(
        &self,
        threads: &Threads<'_>,
        vtcm: &mut Arena<'v>,
    ) -> Result<Staged<'v>, Error> {
        let (gain, bias) = (
            self.gain.stage(threads, vtcm)?,
            self.bias.stage(threads, vtcm)?,
        );
        let moments = Moments::new(self.centred, self.eps, gain.len() * WORDS);
        Ok(Staged {
            gain,
            bias,
            moments,
        })
    }

    /// A pass of its own, from FP32 `rows` to `tiles`.
    pub(crate) fn run_on_rows(
        &self,
        npu: &mut Npu<'_>,
        rows: Grid<'_, f32>,
        tiles: GridMut<'_, Tile>,
    ) -> Result<(), Error> {
        let (threads, mut vtcm) = npu.parts();
        let (norm, fault) = (self.stage(&threads, &mut vtcm)?, threads.fault());
        Map::new(rows, tiles, [SIDE, 1]).run(&threads, vtcm, |_, rows, tiles| {
            let vectors = GridMut::dense(tiles.into_row(0), PAIRS);
            fault.watch(|peaks| {
                for (pair, vectors) in PairVectors::each(vectors).enumerate() {
                    norm.layer([rows.row(2 * pair), rows.row(2 * pair + 1)], vectors, peaks);
                }
            });
        })
    }

    /// A pass of its own, in place on `set` of `tiles`, which hold `rows` rows. `rope` is `[rows][head_dim]`,
    /// as [`heterovdiff_layout::PassInputs::rope`].
    pub(crate) fn run_on_tiles(
        &self,
        npu: &mut Npu<'_>,
        mut tiles: TiledMut<'_>,
        rows: usize,
        set: RowSet<'_>,
        rope: Option<Grid<'_, f32>>,
    ) -> Result<(), Error> {
        let (threads, mut vtcm) = npu.parts();
        let (norm, fault) = (self.stage(&threads, &mut vtcm)?, threads.fault());
        let (height, width) = (
            tiles.as_tiled().row_tiles(),
            tiles.as_tiled().column_tiles(),
        );
        let head = rope.map_or(0, |rope| rope.columns() / WORDS);
        // The tiles are in three stages (load, work, store), and the RoPE table in the first two.
        let row_bytes = (3 * width * PAIRS + 2 * SIDE * head) * size_of::<Vector>();
        let per_stage = (vtcm.remaining() / row_bytes).clamp(1, height);
        let mut buffers = vtcm.take_each::<Tile, 3>(per_stage * width)?;
        let mut table = vtcm.take_each::<Vector, 2>(per_stage * SIDE * head)?;
        for [load, work, store] in set.stages(per_stage) {
            let ([arriving, arrived, finished], [next_table, this_table]) =
                (&mut buffers, &mut table);
            let piece = StagedRows {
                plain: grid_mut(this_table, work.len() * SIDE, head),
                valid: rows_of(&work, rows).len(),
                tiles: &mut arrived[..work.len() * width],
                column_tiles: width,
            };
            let tiles = tiles.reborrow();
            threads.phase(
                piece.jobs(fault, |pair, peaks| norm.rms(pair, peaks)),
                |lead| {
                    if let Some(rope) = rope.map(|rope| rope.row_range(rows_of(&load, rows))) {
                        lead.copy(rope, grid_mut(next_table, rope.rows(), head));
                    }
                    let arriving = (load.start, grid_mut(arriving, load.len(), width));
                    tiles.exchange(
                        lead,
                        arriving,
                        (store.start, grid(finished, store.len(), width)),
                    );
                },
            );
            buffers.rotate_right(1);
            table.rotate_right(1);
        }
        Ok(())
    }
}

impl Moments {
    pub(crate) fn new(centred: bool, eps: f32, columns: usize) -> Self {
        let share = 1.0 / columns as f32;
        Self {
            centred,
            eps,
            share,
        }
    }

    /// What the norm subtracts from each of two rows, of an even number of vectors.
    #[inline(always)]
    pub(crate) fn centres(&self, rows: [&[Vector]; 2], peaks: &mut Peaks) -> [Vector; 2] {
        // This pass also finds values that are too large to square.
        let means = self.means(rows, peaks);
        if self.centred {
            means
        } else {
            [lanes::opaque_zero(); 2]
        }
    }

    /// One over the root mean square, from partial sums of squares.
    #[inline(always)]
    fn inverse_size(&self, squares: Vector) -> Vector {
        lanes::inverse_root(mul_add(
            lanes::total(squares),
            Vector::splat_sf(self.share),
            Vector::splat_sf(self.eps),
        ))
    }

    #[inline(never)]
    fn means(&self, rows: [&[Vector]; 2], peaks: &mut Peaks) -> [Vector; 2] {
        let (mut sums, mut peak) = ([Vector::zero(); 2], peaks.floats);
        for [left, right] in hot!(128, twos(rows)) {
            sums = both!(|row| lanes::add_three(left[row], right[row], sums[row]));
            peak = lanes::peak_of(lanes::peak_of(peak, left), right);
        }
        peaks.floats = peak;
        both!(|row| mul(lanes::total(sums[row]), Vector::splat_sf(self.share)))
    }

    /// A second pass, since a mean may be much larger than the deviation.
    #[inline(never)]
    pub(crate) fn inverse_deviations(
        &self,
        rows: [&[Vector]; 2],
        &means: &[Vector; 2],
    ) -> [Vector; 2] {
        let mut squares = [Vector::zero(); 2];
        for values in hot!(128, twos(rows)) {
            squares = both!(|row| lanes::add_squares(
                both!(|at| sub(values[at][row], means[row])),
                squares[row]
            ));
        }
        both!(|row| self.inverse_size(squares[row]))
    }
}

impl Staged<'_> {
    /// The layer norm of two rows.
    pub(crate) fn layer(&self, rows: [&[Vector]; 2], to: PairVectors<'_>, peaks: &mut Peaks) {
        let means = self.moments.centres(rows, peaks);
        let scales = self.moments.inverse_deviations(rows, &means);
        self.normalise(rows, [&means, &scales], to, peaks);
    }

    /// The RMS norm of two rows. Their plain form holds one head of the RoPE table, or is empty.
    pub(crate) fn rms(&self, mut pair: RowPair<'_>, peaks: &mut Peaks) {
        let scales = self.inverse_roots(pair.vectors.reborrow(), peaks);
        let table = pair.plain.as_grid();
        if table.columns() == 0 {
            self.scale(pair.vectors, &scales, peaks);
        } else {
            self.scale_and_rotate(pair.vectors, &scales, [table.row(0), table.row(1)], peaks);
        }
    }

    // Each loop takes two column tiles a trip, which fills its packets. A head has an even number.

    #[inline(never)]
    fn normalise(
        &self,
        rows: [&[Vector]; 2],
        [&means, &scales]: [&[Vector; 2]; 2],
        to: PairVectors<'_>,
        peaks: &mut Peaks,
    ) {
        // (x - mean) * scale is one multiply-add with this offset.
        let offsets = both!(|row| mul(sub(Vector::zero(), means[row]), scales[row]));
        let mut peak = peaks.halves;
        let inputs = twos(rows).zip(twos([self.gain, self.bias]));
        for ((values, parameters), pairs) in hot!(128, inputs.zip(to.into_twos())) {
            let results = both!(|at| {
                let [gain, bias] = parameters[at];
                let unit = both!(|row| mul_add(values[at][row], scales[row], offsets[row]));
                lanes::narrow_mul_add(unit, gain, bias)
            });
            store(pairs, results, &mut peak);
        }
        peaks.halves = peak;
    }

    #[inline(never)]
    fn inverse_roots(&self, pairs: PairVectors<'_>, peaks: &mut Peaks) -> [Vector; 2] {
        let (mut squares, mut peak) = ([Vector::zero(); 2], peaks.halves);
        for [&mut left, &mut right] in hot!(128, pairs.into_twos()) {
            squares = lanes::add_half_squares([left, right], squares);
            peak = lanes::half_peak_of(lanes::half_peak_of(peak, left), right);
        }
        peaks.halves = peak;
        both!(|row| self.moments.inverse_size(squares[row]))
    }

    #[inline(never)]
    fn scale(&self, pairs: PairVectors<'_>, &scales: &[Vector; 2], peaks: &mut Peaks) {
        let mut peak = peaks.halves;
        for (pairs, gains) in hot!(128, pairs.into_twos().zip(self.gain.as_chunks::<2>().0)) {
            let results = both!(|at| lanes::narrow_mul(scaled(*pairs[at], scales), gains[at]));
            store(pairs, results, &mut peak);
        }
        peaks.halves = peak;
    }

    #[inline(never)]
    fn scale_and_rotate(
        &self,
        pairs: PairVectors<'_>,
        &scales: &[Vector; 2],
        table: [&[Vector]; 2],
        peaks: &mut Peaks,
    ) {
        // All heads share the table. A head is a power of two of vectors, so a mask finds the place.
        let table = both!(|row| table[row].as_chunks::<2>().0);
        let last = table[0].len() - 1;
        let table = both!(|row| &table[row][..=last]);
        let (mut peak, mut table_peak) = (peaks.halves, peaks.floats);
        let columns = pairs.into_twos().zip(self.gain.as_chunks::<2>().0);
        for (column, (pairs, gains)) in hot!(128, columns.enumerate()) {
            let results = both!(|at| {
                let (unit, table) = (
                    scaled(*pairs[at], scales),
                    both!(|row| table[row][column & last][at]),
                );
                table_peak = lanes::peak_of(table_peak, table);
                lanes::narrow(rotate(both!(|row| mul(unit[row], gains[at])), table))
            });
            store(pairs, results, &mut peak);
        }
        (peaks.halves, peaks.floats) = (peak, table_peak);
    }
}

/// Two columns of both rows at a time, as `[column][row]`.
#[inline(always)]
fn twos([even, odd]: [&[Vector]; 2]) -> impl ExactSizeIterator<Item = [[Vector; 2]; 2]> {
    let rows = even.as_chunks::<2>().0.iter().zip(odd.as_chunks::<2>().0);
    rows.map(|(even, odd)| both!(|at| [even[at], odd[at]]))
}

#[inline(always)]
fn store([left, right]: [&mut Vector; 2], results: [Vector; 2], peak: &mut Vector) {
    [*left, *right] = results;
    *peak = lanes::half_peak_of(lanes::half_peak_of(*peak, results[0]), results[1]);
}

#[inline(always)]
fn scaled(pair: Vector, scales: [Vector; 2]) -> [Vector; 2] {
    let rows = lanes::widen(pair);
    both!(|row| mul(rows[row], scales[row]))
}

/// Rotates each two adjacent values of two rows, by the cosine and sine in their places in `table`.
#[inline(always)]
pub(crate) fn rotate(rows: [Vector; 2], table: [Vector; 2]) -> [Vector; 2] {
    // This shuffle is its own inverse. It gathers both rows' even words, and their odd words.
    let ([a, b], [cos, sin]) = (lanes::shuffle(rows, 4), lanes::shuffle(table, 4));
    lanes::shuffle(
        [sub(mul(a, cos), mul(b, sin)), mul_add(a, sin, mul(b, cos))],
        4,
    )
}
