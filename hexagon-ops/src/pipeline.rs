//! What the streaming kernels share: the schedule of a software pipeline, and jobs over rows.

use core::iter::repeat_n;
use core::ops::Range;

use hvx_hmx_sys::{Tile, Vector, hot};

use crate::fault::{Fault, Peaks};
use crate::jobs::{Jobs, jobs};
use crate::tiled::{PAIRS, SIDE};
use crate::{Grid, GridMut, lanes};

const FITS: &str = "the buffer was sized for these rows";

/// Cuts `0..len` into pieces of `size`, which pass through `N` stages, one stage a phase. Yields
/// each stage's piece for each phase: `0..0` before its first, and `len..len` after its last.
pub(crate) fn stages<const N: usize>(
    len: usize,
    size: usize,
) -> impl Iterator<Item = [Range<usize>; N]> {
    (0..len.div_ceil(size) + N - 1).map(move |phase| {
        core::array::from_fn(|stage| {
            let edge = |phase: usize| len.min(phase.saturating_sub(stage) * size);
            edge(phase)..edge(phase + 1)
        })
    })
}

/// As [`stages`], for any `items`. A stage has the default before its first, and `after` after its last.
pub(crate) fn stages_of<T: Clone + Default, const N: usize>(
    items: impl Iterator<Item = T>,
    after: T,
) -> impl Iterator<Item = [T; N]> {
    let empty: [T; N] = core::array::from_fn(|_| T::default());
    let items = items.chain(repeat_n(after, N - 1));
    items.scan(empty, |stages, item| {
        stages.rotate_right(1);
        stages[0] = item;
        Some(stages.clone())
    })
}

/// Cuts `0..len` into pieces of `size`.
pub(crate) fn pieces(len: usize, size: usize) -> impl Iterator<Item = Range<usize>> {
    stages(len, size).map(|[piece]| piece)
}

/// The rows of `row_tiles` that a matrix of `rows` rows has.
pub(crate) fn rows_of(row_tiles: &Range<usize>, rows: usize) -> Range<usize> {
    rows.min(row_tiles.start * SIDE)..rows.min(row_tiles.end * SIDE)
}

/// The first `rows` rows of a buffer.
pub(crate) fn grid<T>(buffer: &[T], rows: usize, columns: usize) -> Grid<'_, T> {
    Grid::new(buffer, rows, columns, columns).expect(FITS)
}

/// The first `rows` rows of a buffer.
pub(crate) fn grid_mut<T>(buffer: &mut [T], rows: usize, columns: usize) -> GridMut<'_, T> {
    GridMut::new(buffer, rows, columns, columns).expect(FITS)
}

/// Zeroes the rows from `first` on.
pub(crate) fn clear_rows(rows: &mut GridMut<'_, Vector>, first: usize) {
    for row in first..rows.rows() {
        clear(rows.row(row));
    }
}

#[inline(never)]
pub(crate) fn clear(vectors: &mut [Vector]) {
    let zero = lanes::opaque_zero();
    for vector in hot!(64, vectors) {
        *vector = zero;
    }
}

/// The vectors that hold one pair of rows, across a row of tiles.
pub(crate) struct PairVectors<'a>(GridMut<'a, Vector>);

impl<'a> PairVectors<'a> {
    /// Each pair of `vectors`, which is `[column tile][pair]`.
    #[inline]
    pub(crate) fn each(vectors: GridMut<'a, Vector>) -> impl Iterator<Item = Self> {
        let tiles = vectors.rows();
        vectors.blocks(tiles, 1).map(|(_, _, pair)| Self(pair))
    }

    #[inline(always)]
    pub(crate) fn reborrow(&mut self) -> PairVectors<'_> {
        PairVectors(self.0.reborrow())
    }

    #[inline(always)]
    pub(crate) fn into_iter(self) -> impl ExactSizeIterator<Item = &'a mut Vector> {
        self.0.into_column(0)
    }

    /// Two at a time, of an even number.
    #[inline(always)]
    pub(crate) fn into_twos(self) -> impl ExactSizeIterator<Item = [&'a mut Vector; 2]> {
        let [even, odd] = self.0.split_alternate_rows();
        even.into_column(0)
            .zip(odd.into_column(0))
            .map(|(even, odd)| [even, odd])
    }
}

/// The same rows in two forms, in VTCM.
pub(crate) struct StagedRows<'a> {
    /// Row-major: 32 rows for each row of `tiles`.
    pub(crate) plain: GridMut<'a, Vector>,
    /// Rows of `plain` that hold data. The others are padding.
    pub(crate) valid: usize,
    /// Whole rows of `column_tiles` tiles.
    pub(crate) tiles: &'a mut [Tile],
    pub(crate) column_tiles: usize,
}

/// Two adjacent rows of [`StagedRows`], in both forms. In a tile, they share each vector.
pub(crate) struct RowPair<'a> {
    /// Padding starts as zeros.
    pub(crate) plain: GridMut<'a, Vector>,
    pub(crate) valid: usize,
    pub(crate) vectors: PairVectors<'a>,
}

impl StagedRows<'_> {
    /// Jobs that give each pair of rows to `work`.
    pub(crate) fn jobs(
        self,
        fault: &Fault,
        work: impl Fn(RowPair<'_>, &mut Peaks) + Sync,
    ) -> impl Jobs {
        const VECTORS_PER_JOB: usize = 192;
        let pairs = VECTORS_PER_JOB
            .div_ceil(self.column_tiles)
            .next_power_of_two()
            .min(PAIRS);
        let valid = self.valid;
        let vectors = GridMut::dense(bytemuck::cast_slice_mut(self.tiles), PAIRS);
        let both = self
            .plain
            .bands(2 * pairs)
            .zip(vectors.blocks(self.column_tiles, pairs));
        jobs(both, move |((first, plain), (_, _, vectors))| {
            fault.watch(|peaks| {
                for ((row, mut plain), vectors) in plain.bands(2).zip(PairVectors::each(vectors)) {
                    let valid = valid.saturating_sub(first + row);
                    clear_rows(&mut plain, valid);
                    let pair = RowPair {
                        plain,
                        valid,
                        vectors,
                    };
                    work(pair, peaks);
                }
            });
        })
    }
}
