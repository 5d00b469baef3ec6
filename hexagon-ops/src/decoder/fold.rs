//! Folds an upsampling into the 3x3 kernel after it.
//!
//! Upsampling makes two copies of each pixel along an axis. Under the taps `a b c`, the first copy
//! has the pixel before it once and its own twice, and the second has its own twice and the next
//! once. So on the source the first copy has the taps `a, b + c`, and the second `a + b, c`. Along
//! both axes that leaves 4 products of 9, and along the rows alone 6.
//!
//! The taps are summed in FP16 once they are dequantised, so the stored weights stay as they are.

use core::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use hvx_hmx_sys::{Tile, Vector, hot, hvx};

use super::halves::{HalfWeights, add_pairs};
use super::shape::{Fold, Shape};
use crate::arena::Arena;
use crate::gemm::{Column, Linear, Panel, Scaling};
use crate::jobs::jobs;
use crate::lanes;
use crate::npu::Threads;
use crate::tiled::SIDE;
use crate::{Error, GridMut};

/// The taps that each folded tap sums: `[copy][tap]`.
const SUMMED: [[Range<usize>; 2]; 2] = [[0..1, 1..3], [0..2, 2..3]];

/// A panel whose weights are `[copy of the row][copy of the column][y][x][depth]`.
pub(super) fn load<'v>(
    threads: &Threads<'_>,
    vtcm: &mut Arena<'v>,
    linear: &Linear<'_>,
    shape: &Shape,
) -> Result<HalfWeights<'v>, Error> {
    let (outputs, depth) = (linear.outputs() / SIDE, shape.folded_depth());
    let mut weights = GridMut::dense(vtcm.take::<Tile>(outputs * depth)?, depth);
    let columns = vtcm.take::<Column>(outputs)?;
    let stored = Panel::load(threads, &mut vtcm.lend(), linear, Scaling::Whole)?;
    let fold = |(output, first, tiles): (usize, usize, GridMut<'_, Tile>)| {
        let (run, x) = (first / shape.span(), first % shape.span() / shape.depth);
        let (copy, y) = (run / 2, run % 2);
        let [ys, xs] = match shape.fold {
            Fold::RowsAndColumns => [SUMMED[copy / 2][y].clone(), SUMMED[copy % 2][x].clone()],
            _ => [SUMMED[copy][y].clone(), x..x + 1],
        };
        let taps = stored.weights().row(output);
        let tap = |y: usize, x: usize| cast_slice(&taps[(3 * y + x) * shape.depth..]);
        // Every sum has four terms. With fewer taps, each comes two or four times.
        let (top, bottom, left, right) = (ys.start, ys.end - 1, xs.start, xs.end - 1);
        let corners = [
            tap(top, left),
            tap(top, right),
            tap(bottom, left),
            tap(bottom, right),
        ];
        let share = (ys.len() * xs.len()) as f32 / 4.0;
        add_four(corners, share, cast_slice_mut(tiles.into_row(0)));
    };
    let tables = columns.iter_mut().zip(stored.columns());
    let tables = jobs(tables, |(to, from)| to.bias = from.bias);
    let sums = jobs(weights.reborrow().blocks(1, shape.depth), fold);
    threads.phase((sums, tables), |_| ());
    Ok(HalfWeights {
        weights: weights.into(),
        columns,
    })
}

/// `share` times the sum of `terms`, rounded once.
#[inline(never)]
fn add_four([a, b, c, d]: [&[[Vector; 2]]; 4], share: f32, sums: &mut [[Vector; 2]]) {
    let share = lanes::narrow_twice(Vector::splat_sf(share));
    let terms = a.iter().zip(b).zip(c.iter().zip(d));
    for (sums, ((a, b), (c, d))) in hot!(128, sums.iter_mut().zip(terms)) {
        for (at, sum) in sums.iter_mut().enumerate() {
            let term = |term: &[Vector; 2]| hvx::wqf32_vmpy_vhfvhf(term[at], share);
            let (upper, lower) = (add_pairs(term(a), term(b)), add_pairs(term(c), term(d)));
            *sum = hvx::vhf_equals_wqf32(add_pairs(upper, lower));
        }
    }
}
