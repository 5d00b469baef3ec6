//! Between row-major matrices and the FP16 tiles that HMX reads and writes.
//!
//! A tiled matrix is a [`Grid`] of [`Tile`]s, `[rows / 32][columns / 32]`, both rounded up. Inside a
//! tile, value (`m`, `k`) is half number `(m / 2) * 64 + 2 * k + m % 2`.
//!
//! | | |
//! |---|---|
//! | Layout | Any size and stride. Tiles are padded with zeros |
//! | Alignment | That of the element types: 2,048 bytes for a tile |
//! | Scratch | None, and [`VTCM_BYTES`] of VTCM |
//! | Error | None from FP16 to FP16. From FP32, or to it, one unit in the last place |

use core::ops::Range;

use half::f16;
use hvx_hmx_sys::{Tile, Vector, hot};

use crate::fault::Fault;
use crate::lanes;
use crate::map::{self, Map};
use crate::pipeline::pieces;
use crate::tiled::{PAIRS, SIDE};
use crate::{Error, Grid, GridMut, Npu, Operation};

/// Tiles in a job.
const UNIT: usize = 48;
/// Pairs of FP32 rows that are narrowed together, to fill the packets.
const GROUP: usize = 8;

/// The least VTCM that either function needs.
pub const VTCM_BYTES: usize = map::vtcm_bytes(3 * UNIT * size_of::<Tile>());

/// `f32` or [`half::f16`].
pub trait Element: sealed::Sealed {}

impl Element for f32 {}
impl Element for f16 {}

mod sealed {
    pub trait Sealed: bytemuck::Pod {
        const WIDE: bool = size_of::<Self>() == size_of::<f32>();
    }

    impl Sealed for f32 {}
    impl Sealed for half::f16 {}
}

/// The tiles of a matrix.
#[must_use]
pub const fn tile_count(rows: usize, columns: usize) -> usize {
    rows.div_ceil(SIDE).saturating_mul(columns.div_ceil(SIDE))
}

/// Cuts `input` into tiles. The [module](self) gives the layout, scratch and error.
///
/// # Errors
/// If the sizes disagree, VTCM is short, or a value is not finite or reaches 65,504.
pub fn to_tiles<T: Element>(
    npu: &mut Npu<'_>,
    input: Grid<'_, T>,
    output: GridMut<'_, Tile>,
) -> Result<(), Error> {
    npu.scope(Operation::Convert, |npu| tile(npu, input, output))
}

/// Copies tiles into `output`, without their padding. The [module](self) gives the layout, scratch
/// and error.
///
/// # Errors
/// If the sizes disagree or VTCM is short.
pub fn from_tiles<T: Element>(
    npu: &mut Npu<'_>,
    input: Grid<'_, Tile>,
    output: GridMut<'_, T>,
) -> Result<(), Error> {
    npu.scope(Operation::Convert, |npu| untile(npu, input, output))
}

/// [`to_tiles`], inside the caller's scope.
pub(crate) fn tile<T: Element>(
    npu: &mut Npu<'_>,
    input: Grid<'_, T>,
    output: GridMut<'_, Tile>,
) -> Result<(), Error> {
    tile_with(npu, input, output, |_, peak, fault| fault.check_input(peak))
}

/// As [`tile`], but instead of a check, `finish` is given new tiles in VTCM, and the peak
/// magnitudes of their values.
pub(crate) fn tile_with<T: Element>(
    npu: &mut Npu<'_>,
    input: Grid<'_, T>,
    mut output: GridMut<'_, Tile>,
    finish: impl Fn(&mut [Tile], Vector, &Fault) + Sync,
) -> Result<(), Error> {
    check_sizes(input, output.as_grid())?;
    let (threads, mut vtcm) = npu.parts();
    let fault = threads.fault();
    for piece in column_pieces(output.as_grid()) {
        let from = input.column_range(piece.start * SIDE..input.columns().min(piece.end * SIDE));
        let to = output.reborrow().column_range(piece);
        Map::new(from, to, [SIDE, 1]).run(&threads, vtcm.lend(), |_, rows, tiles| {
            let tiles = tiles.into_row(0);
            let peak = tile_rows::<T>(rows, tiles);
            finish(bytemuck::cast_slice_mut(tiles), peak, fault);
        })?;
    }
    Ok(())
}

/// [`from_tiles`], inside the caller's scope.
pub(crate) fn untile<T: Element>(
    npu: &mut Npu<'_>,
    input: Grid<'_, Tile>,
    mut output: GridMut<'_, T>,
) -> Result<(), Error> {
    check_sizes(output.as_grid(), input)?;
    let (threads, mut vtcm) = npu.parts();
    let separate = |tiles: &[Vector], rows: [&mut [Vector]; 2]| match T::WIDE {
        true => widen_rows(tiles, PAIRS, rows),
        false => separate_rows(tiles, rows),
    };
    for piece in column_pieces(input) {
        let columns = piece.start * SIDE..output.columns().min(piece.end * SIDE);
        let to = output.reborrow().column_range(columns);
        let map = Map::new(input.column_range(piece), to, [1, SIDE]);
        map.run(&threads, vtcm.lend(), |_, tiles, rows| {
            for (pair, (_, rows)) in rows.bands(2).enumerate() {
                separate(&tiles.row(0)[pair..], rows.into_pair());
            }
        })?;
    }
    Ok(())
}

/// A matrix with no rows may claim any width, and has no pieces.
fn column_pieces(tiles: Grid<'_, Tile>) -> impl Iterator<Item = Range<usize>> + use<> {
    pieces(tiles.columns() * tiles.rows().min(1), UNIT)
}

/// Fills a row of tiles, and returns their peak magnitudes.
fn tile_rows<T: Element>(rows: Grid<'_, Vector>, tiles: &mut [Vector]) -> Vector {
    let mut peak = Vector::zero();
    if T::WIDE {
        for group in 0..PAIRS / GROUP {
            let rows = rows.row_range(2 * GROUP * group..2 * GROUP * (group + 1));
            peak = narrow_rows(rows, tiles.as_chunks_mut().0, group, peak);
        }
    } else {
        for pair in 0..PAIRS {
            let rows = [rows.row(2 * pair), rows.row(2 * pair + 1)];
            peak = interleave_rows(rows, &mut tiles[pair..], peak);
        }
    }
    peak
}

/// Fills one group of vectors in each tile.
#[inline(never)]
fn narrow_rows(
    rows: Grid<'_, Vector>,
    tiles: &mut [[Vector; PAIRS]],
    group: usize,
    mut peak: Vector,
) -> Vector {
    assert!(group < PAIRS / GROUP);
    let columns = rows.each_column::<{ 2 * GROUP }>();
    for (values, tile) in hot!(64 * GROUP, columns.zip(tiles)) {
        for (pair, &values) in values.as_chunks().0.iter().enumerate() {
            let halves = lanes::narrow(values);
            peak = lanes::half_peak_of(peak, halves);
            tile[group * GROUP + pair] = halves;
        }
    }
    peak
}

/// The two rows have every `stride`th vector of `tiles`.
#[inline(never)]
pub(crate) fn widen_rows(tiles: &[Vector], stride: usize, [even, odd]: [&mut [Vector]; 2]) {
    for (at, (even, odd)) in hot!(64, even.iter_mut().zip(odd).enumerate()) {
        [*even, *odd] = lanes::widen(tiles[at * stride]);
    }
}

// In these two, the two rows have every 16th vector of `tiles`.

#[inline(never)]
fn interleave_rows([even, odd]: [&[Vector]; 2], tiles: &mut [Vector], mut peak: Vector) -> Vector {
    for ((&even, &odd), two) in hot!(128, even.iter().zip(odd).zip(tiles.chunks_mut(2 * PAIRS))) {
        peak = lanes::half_peak_of(lanes::half_peak_of(peak, even), odd);
        let [left, right] = lanes::shuffle([even, odd], -2);
        two[second_tile(two)] = right;
        two[0] = left;
    }
    peak
}

#[inline(never)]
fn separate_rows(tiles: &[Vector], [even, odd]: [&mut [Vector]; 2]) {
    for ((even, odd), two) in hot!(128, even.iter_mut().zip(odd).zip(tiles.chunks(2 * PAIRS))) {
        [*even, *odd] = lanes::deal([two[0], two[second_tile(two)]], -2);
    }
}

/// A vector of an FP16 row spans two tiles. Where the second is missing, the first stands in.
#[inline(always)]
fn second_tile(two: &[Vector]) -> usize {
    if two.len() > PAIRS { PAIRS } else { 0 }
}

fn check_sizes<T>(plain: Grid<'_, T>, tiles: Grid<'_, Tile>) -> Result<(), Error> {
    let across = plain.columns().div_ceil(SIDE);
    Error::check_len("row of tiles", across, tiles.columns())?;
    Error::check_len("column of tiles", plain.rows().div_ceil(SIDE), tiles.rows())
}
