//! Stored INT8 weights in VTCM, as integer HMX reads them.

use bytemuck::{Pod, Zeroable, cast_slice};
use hvx_hmx_sys::{NarrowTile, Vector, WideTile, hot, hvx};

use crate::arena::Arena;
use crate::gemm::Linear;
use crate::jobs::jobs;
use crate::npu::Threads;
use crate::{Error, Grid, GridMut};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Totals {
    pub(crate) sums: Vector,
}

pub(crate) struct IntegerPanel<'v> {
    pub(crate) wide: Grid<'v, WideTile>,
    pub(crate) narrow: &'v [NarrowTile],
    pub(crate) totals: &'v [Totals],
}

impl<'v> IntegerPanel<'v> {
    pub(crate) fn load(
        threads: &Threads<'_>,
        vtcm: &mut Arena<'v>,
        linear: &Linear<'_>,
    ) -> Result<Self, Error> {
        let (depth, tiles) = (linear.base.input_tiles(), linear.outputs() / 32);
        let wide = vtcm.take::<WideTile>(tiles / 2 * depth)?;
        let narrow = vtcm.take::<NarrowTile>(tiles % 2 * depth)?;
        let totals = vtcm.take::<Totals>(tiles)?;
        let (w, n) = (&mut *wide, &mut *narrow);
        threads.phase((), |lead| {
            let from = |tile| Grid::dense(linear.base.int8.row(tile), 1024);
            for (pair, to) in w.chunks_mut(depth).enumerate() {
                let (a, b) =
                    GridMut::<NarrowTile>::dense(bytemuck::cast_slice_mut(to), 2).split_columns(1);
                lead.copy(from(2 * pair), a);
                lead.copy(from(2 * pair + 1), b);
            }
            if !n.is_empty() {
                lead.copy(from(tiles - 1), GridMut::dense(n, 1));
            }
        });
        let work = |(tile, totals): (usize, &mut Totals)| {
            totals.sums = if tile / 2 < tiles / 2 {
                sum(
                    &cast_slice(&wide[tile / 2 * depth..][..depth])[tile % 2..],
                    2,
                )
            } else {
                sum(narrow, 1)
            };
        };
        threads.phase(jobs(totals.iter_mut().enumerate(), work), |_| ());
        Ok(Self {
            wide: Grid::dense(wide, depth),
            narrow,
            totals,
        })
    }
}

#[inline(never)]
fn sum(tiles: &[NarrowTile], step: usize) -> Vector {
    let mut sums = Vector::zero();
    for tile in hot!(1024, tiles.iter().step_by(step)) {
        for &v in &tile.0 {
            sums = hvx::vw_vadd_vwvw(sums, hvx::vw_vrmpy_vbvb(v, Vector::splat_w(0x0101_0101)));
        }
    }
    sums
}
