//! A convolution's product in FP16. HMX's store applies the weights' scales and the bias.

use bytemuck::{cast_slice, cast_slice_mut};
use hvx_hmx_sys::{Qf32Pair, Tile, Vector, hot, hvx};

use super::fold;
use super::shape::{Fold, Shape};
use super::sweep::Taps;
use crate::arena::Arena;
use crate::fault::Fault;
use crate::gemm::{Column, Linear, Panel, Scaling};
use crate::lanes;
use crate::lead::Lead;
use crate::npu::Threads;
use crate::{Error, Grid};

pub(super) struct HalfWeights<'v> {
    /// A row for each of `columns`.
    pub(super) weights: Grid<'v, Tile>,
    pub(super) columns: &'v [Column],
}

impl<'v> HalfWeights<'v> {
    pub(super) fn load(
        threads: &Threads<'_>,
        vtcm: &mut Arena<'v>,
        linear: &Linear<'_>,
        shape: &Shape,
    ) -> Result<Self, Error> {
        if shape.fold != Fold::None {
            return fold::load(threads, vtcm, linear, shape);
        }
        let panel = Panel::load(threads, vtcm, linear, Scaling::Whole)?;
        Ok(Self {
            weights: panel.weights(),
            columns: panel.columns(),
        })
    }

    /// Computes `columns` columns of each of `rows`.
    #[inline(never)]
    pub(super) fn multiply<'p>(
        &self,
        lead: &mut Lead<'_, '_>,
        rows: impl Iterator<Item = Taps<'p>>,
        columns: usize,
        results: &mut [Tile],
    ) {
        let outputs = self.columns.len();
        for (taps, results) in rows.zip(results.chunks_mut(columns * outputs)) {
            for (output, (weights, constants)) in self.weights.iter().zip(self.columns).enumerate()
            {
                lead.bias(&constants.bias);
                for (column, results) in results.chunks_mut(outputs).enumerate() {
                    taps.each(column, weights, |tiles, weights| {
                        lead.accumulate(tiles, weights)
                    });
                    lead.store(&mut results[output]);
                }
            }
        }
    }
}

/// Adds the residual, and looks for an overflow.
pub(super) fn finish(results: &mut [Tile], residual: Option<&[Tile]>, fault: &Fault) {
    // Before the sum too, since a residual could hide that HMX saturated.
    fault.check_tiles(results);
    if let Some(residual) = residual {
        add_residual(cast_slice_mut(results), cast_slice(residual));
        fault.check_tiles(results);
    }
}

#[inline(never)]
fn add_residual(results: &mut [[Vector; 4]], added: &[[Vector; 4]]) {
    for (results, added) in hot!(256, results.iter_mut().zip(added)) {
        for (pair, &added) in results.iter_mut().zip(added) {
            // Through qf32, so that the sum is rounded once.
            let one = Vector::splat_h(lanes::HALF_ONE);
            let own = hvx::wqf32_vmpy_vhfvhf(*pair, one);
            let added = hvx::wqf32_vmpy_vhfvhf(added, one);
            *pair = hvx::vhf_equals_wqf32(add_pairs(own, added));
        }
    }
}

#[inline(always)]
pub(super) fn add_pairs(a: Qf32Pair, b: Qf32Pair) -> Qf32Pair {
    Qf32Pair::new(
        hvx::vqf32_vadd_vqf32vqf32(a.lo(), b.lo()),
        hvx::vqf32_vadd_vqf32vqf32(a.hi(), b.hi()),
    )
}
