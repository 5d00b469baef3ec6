//! All that a panel keeps in VTCM, and its products on HMX.

use hvx_hmx_sys::{Convert, Tile, Weights};

use super::Bits;
use super::panel::{IntegerPanel, Totals};
use super::window::{self, Window};
use crate::arena::Arena;
use crate::gemm::column::{Column, Scaling, Sources};
use crate::gemm::{Linear, Panel};
use crate::jobs::{Jobs, jobs};
use crate::lead::Lead;
use crate::npu::Threads;
use crate::row_set::Marks;
use crate::{Error, Grid, GridMut};

pub(super) struct Resident<'v> {
    bits: Bits,
    base: IntegerPanel<'v>,
    pub(super) windows: &'v [Window],
    /// The wide products whose halves have a table each.
    apart: Marks,
    /// For the epilogue.
    pub(super) columns: &'v [Column],
    /// An adapter's second factor, in FP16. Its products have the bias.
    pub(super) adapter: Option<Panel<'v>>,
}

impl<'v> Resident<'v> {
    /// The guard is to let a relative `error` pass.
    pub(super) fn load(
        threads: &Threads<'_>,
        vtcm: &mut Arena<'v>,
        bits: Bits,
        error: f32,
        linear: &Linear<'_>,
        scaling: Scaling<'_>,
    ) -> Result<Self, Error> {
        let base = IntegerPanel::load(threads, vtcm, linear)?;
        let adapter = linear
            .up()
            .map(|_| Panel::load(threads, vtcm, &linear.inputs_in(0..0), scaling))
            .transpose()?;
        let windows = vtcm.take::<Window>(base.totals.len())?;
        let columns = vtcm.take::<Column>(usize::from(adapter.is_none()) * windows.len())?;
        let (mut loan, apart) = (vtcm.lend(), Marks::default());
        let sources = Sources::fetch(threads, &mut loan, linear)?;
        let choose = |(pair, (windows, totals)): (usize, (&mut [Window], &[Totals]))| {
            let stored = |at| sources.stored(2 * pair + at, scaling);
            if window::choose(bits, error, linear.inputs(), windows, totals, &stored) {
                apart.set(pair);
            }
        };
        let pairs = windows.chunks_mut(2).zip(base.totals.chunks(2));
        let for_epilogue = sources.jobs(scaling, columns, threads.fault());
        threads.phase(for_epilogue.and(jobs(pairs.enumerate(), choose)), |_| ());
        Ok(Self {
            bits,
            base,
            windows,
            apart,
            columns: adapter.as_ref().map_or(columns, Panel::columns),
            adapter,
        })
    }

    /// `sums = rows x base`, for an even number of quantised row tiles.
    pub(super) fn multiply(
        &self,
        lead: &mut Lead<'_, '_>,
        rows: Grid<'_, Tile>,
        mut sums: GridMut<'_, Tile>,
    ) {
        if rows.rows() == 0 {
            return;
        }
        for (pair, weights) in self.base.wide.iter().enumerate() {
            self.multiply_by(lead, rows, weights, pair, sums.reborrow());
        }
        if !self.base.narrow.is_empty() {
            self.multiply_by(lead, rows, self.base.narrow, self.base.wide.rows(), sums);
        }
    }

    fn multiply_by<W: Weights>(
        &self,
        lead: &mut Lead<'_, '_>,
        rows: Grid<'_, Tile>,
        weights: &[W],
        pair: usize,
        sums: GridMut<'_, Tile>,
    ) {
        let columns = 2 * pair..2 * pair + W::ACCUMULATORS;
        let (windows, are_apart) = (&self.windows[columns.clone()], self.apart.has(pair));
        let sums = sums.column_range(columns);
        if self.bits == Bits::Sixteen {
            // This store reads only the first set.
            if !are_apart {
                lead.integer_bias(0, &windows[0].tables[0]);
            }
            for (activations, sums) in rows.iter().zip(sums.into_iter()) {
                lead.accumulate_integers(activations, weights);
                for (window, tile) in windows.iter().zip(sums) {
                    if are_apart {
                        lead.integer_bias(0, &window.tables[0]);
                    }
                    lead.store_integers(Convert::WrappedHalfwords { keep: false }, tile);
                }
            }
            return;
        }
        let tables = windows.iter().flat_map(|window| &window.tables);
        for (set, table) in (0..if are_apart { 4 } else { 2 }).zip(tables) {
            lead.integer_bias(set, table);
        }
        for (upper, planes) in sums.bands(2) {
            lead.accumulate_integers(rows.row(upper), weights);
            let ([low, high], mut set) = (planes.into_pair(), 0);
            for (low, high) in low.iter_mut().zip(high) {
                lead.store_integers(Convert::Plane { set, keep: true }, low);
                let (next, keep) = (set + 1, false);
                lead.store_integers(Convert::Plane { set: next, keep }, high);
                set += 2 * u32::from(are_apart);
            }
        }
    }
}
