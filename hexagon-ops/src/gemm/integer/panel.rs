//! Some columns of a layer's stored INT8 tiles in VTCM, as integer HMX reads them.

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};
use hvx_hmx_sys::{NarrowTile, Vector, WideTile, hot, hvx};

use crate::arena::{ALIGN, Arena};
use crate::gemm::Linear;
use crate::jobs::jobs;
use crate::npu::Threads;
use crate::pipeline::grid;
use crate::tiled::SIDE;
use crate::{Error, Grid, GridMut};

/// Of the quantised values in each column of a column tile, as `i32`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Totals {
    /// Activations are unsigned, so every product holds their zero point times this.
    pub(crate) sums: Vector,
    pub(crate) squares: Vector,
}

pub(crate) struct IntegerPanel<'v> {
    /// `[pair of column tiles][depth]`.
    pub(crate) wide: Grid<'v, WideTile>,
    /// An odd last column tile, or nothing.
    pub(crate) narrow: &'v [NarrowTile],
    pub(crate) totals: &'v [Totals],
}

impl<'v> IntegerPanel<'v> {
    /// What [`IntegerPanel::load`] takes of VTCM, for `columns` column tiles of `depth` tiles each.
    pub(crate) const fn bytes(depth: usize, columns: usize) -> usize {
        columns * (depth * size_of::<NarrowTile>() + size_of::<Totals>()) + ALIGN
    }

    /// Fetches the base matrix of `linear`.
    pub(crate) fn load(
        threads: &Threads<'_>,
        vtcm: &mut Arena<'v>,
        linear: &Linear<'_>,
    ) -> Result<Self, Error> {
        let (depth, columns) = (linear.base.input_tiles(), linear.outputs() / SIDE);
        let wide = vtcm.take::<WideTile>(columns / 2 * depth)?;
        let narrow = vtcm.take::<NarrowTile>(columns % 2 * depth)?;
        let totals = vtcm.take::<Totals>(columns)?;
        threads.phase((), |lead| {
            let stored =
                |column| Grid::dense(linear.base.int8.row(column), size_of::<NarrowTile>());
            // A strided copy of each column tile interleaves the two.
            for (pair, tiles) in wide.chunks_mut(depth).enumerate() {
                let tiles = GridMut::<NarrowTile>::dense(cast_slice_mut(tiles), 2);
                let (first, second) = tiles.split_columns(1);
                lead.copy(stored(2 * pair), first);
                lead.copy(stored(2 * pair + 1), second);
            }
            if !narrow.is_empty() {
                lead.copy(stored(columns - 1), GridMut::dense(narrow, 1));
            }
        });
        let (wide, narrow) = (grid(wide, columns / 2, depth), &*narrow);
        let add = |(column, totals): (usize, &mut Totals)| match column / 2 {
            pair if pair < wide.rows() => {
                let tiles = Grid::dense(cast_slice(wide.row(pair)), 2);
                add_up(tiles.column_range(column % 2..column % 2 + 1), totals);
            }
            _ => add_up(Grid::dense(narrow, 1), totals),
        };
        threads.phase(jobs(totals.iter_mut().enumerate(), add), |_| ());
        Ok(Self {
            wide,
            narrow,
            totals,
        })
    }
}

/// `tiles` has one tile a row. A word of a vector holds four inputs of one column.
#[inline(never)]
fn add_up(tiles: Grid<'_, NarrowTile>, totals: &mut Totals) {
    assert!(tiles.columns() == 1);
    let ([mut sums, mut squares], ones) = ([Vector::zero(); 2], Vector::splat_h(0x0101));
    for tile in hot!(1024, tiles.iter()) {
        for &four in &tile[0].0 {
            sums = hvx::vw_vadd_vwvw(sums, hvx::vw_vrmpy_vbvb(four, ones));
            squares = hvx::vw_vadd_vwvw(squares, hvx::vw_vrmpy_vbvb(four, four));
        }
    }
    *totals = Totals { sums, squares };
}
