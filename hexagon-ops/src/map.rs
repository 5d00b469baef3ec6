//! Streams a matrix through VTCM and HVX into another: DMA in, jobs, DMA out, all overlapped.

use core::ops::Range;

use bytemuck::Pod;
use hvx_hmx_sys::{Vector, hot, hvx};

use crate::arena::{ALIGN, Arena};
use crate::jobs::jobs;
use crate::npu::Threads;
use crate::pipeline::{clear_rows, grid, grid_mut, pieces, stages};
use crate::{Error, Grid, GridMut, Npu, Operation};

/// Bytes that a phase aims to move: 50 microseconds of DMA on a V79.
const BYTES_PER_PHASE: usize = 3 << 20;

/// Values in a job of [`elementwise`].
const VALUES_PER_JOB: usize = 8192;

/// Rows of both matrices, as bytes. A unit of one becomes a unit of the other, in one job.
pub(crate) struct Map<'a> {
    from: Grid<'a, u8>,
    to: GridMut<'a, u8>,
    /// Rows in a unit of `from`, and of `to`. The last unit of either may be short.
    heights: [usize; 2],
}

/// The least VTCM for units of `bytes`, read and written together.
pub(crate) const fn vtcm_bytes(bytes: usize) -> usize {
    2 * bytes + ALIGN
}

impl<'a> Map<'a> {
    pub(crate) fn new(
        from: Grid<'a, impl Pod>,
        to: GridMut<'a, impl Pod>,
        heights: [usize; 2],
    ) -> Self {
        let (from, to) = (from.cast(), to.cast());
        Self { from, to, heights }
    }

    /// `work` is given a unit's index and its rows, padded with zeros to whole vectors and to a
    /// whole unit. It fills the other unit's.
    pub(crate) fn run<F>(
        mut self,
        threads: &Threads<'_>,
        mut vtcm: Arena<'_>,
        work: F,
    ) -> Result<(), Error>
    where
        F: Fn(usize, Grid<'_, Vector>, GridMut<'_, Vector>) + Sync,
    {
        let (from, [tall_in, tall_out]) = (self.from, self.heights);
        let units = from.rows().div_ceil(tall_in);
        if units == 0 || from.columns() == 0 {
            return Ok(());
        }
        let [wide_in, wide_out] =
            [from.columns(), self.to.columns()].map(|bytes| bytes.div_ceil(size_of::<Vector>()));
        let unit_bytes = (tall_in * wide_in + tall_out * wide_out) * size_of::<Vector>();
        vtcm.require(2 * unit_bytes)?;
        let room = (vtcm.remaining() / 2).min(BYTES_PER_PHASE);
        let per_phase = (room / unit_bytes).clamp(1, units);
        // The outputs may be tiles.
        vtcm.align();
        let mut outputs = vtcm.take_each::<Vector, 2>(per_phase * tall_out * wide_out)?;
        let mut inputs = vtcm.take_each::<Vector, 2>(per_phase * tall_in * wide_in)?;
        let padding = Padding::new(from);

        for [load, convert, store] in stages(units, per_phase) {
            let ([arriving, arrived], [fresh, finished]) = (&mut inputs, &mut outputs);
            let read = grid_mut(arrived, convert.len() * tall_in, wide_in).bands(tall_in);
            let written = grid_mut(fresh, convert.len() * tall_out, wide_out);
            let both = convert.zip(read.zip(written.bands(tall_out)));
            let jobs = jobs(both, |(unit, ((_, mut read), (_, written)))| {
                padding.clear(unit * tall_in, read.reborrow());
                work(unit, read.into(), written);
            });
            let stored = rows_of_units(&store, tall_out, self.to.rows());
            let to = self.to.reborrow().row_range(stored);
            let from = from.row_range(rows_of_units(&load, tall_in, from.rows()));
            threads.phase(jobs, |lead| {
                let arriving = grid_mut(arriving, from.rows(), wide_in).cast::<u8>();
                lead.copy(from, arriving.column_range(0..from.columns()));
                let finished = grid(finished, to.rows(), wide_out).cast::<u8>();
                lead.copy(finished.column_range(0..to.columns()), to);
            });
            inputs.rotate_right(1);
            outputs.rotate_right(1);
        }
        Ok(())
    }
}

/// The least VTCM for [`elementwise`].
pub(crate) const fn elementwise_vtcm_bytes<A, B>() -> usize {
    vtcm_bytes(VALUES_PER_JOB * (size_of::<A>() + size_of::<B>()))
}

/// Makes each value of `output` from the same one of `input`. Values have at least two bytes.
/// `row` is given pieces of rows, padded with zeros to whole vectors.
pub(crate) fn elementwise<A: Pod, B: Pod>(
    npu: &mut Npu<'_>,
    operation: Operation,
    input: Grid<'_, A>,
    mut output: GridMut<'_, B>,
    row: fn(&[Vector], &mut [Vector]),
) -> Result<(), Error> {
    Error::check_len("output row", input.columns(), output.columns())?;
    Error::check_len("output column", input.rows(), output.rows())?;
    if input.rows() == 0 {
        return Ok(());
    }
    npu.scope(operation, |npu| {
        let (threads, mut vtcm) = npu.parts();
        let mut run = |from: Grid<'_, A>, to: GridMut<'_, B>| {
            let height = VALUES_PER_JOB / from.columns().next_multiple_of(size_of::<Vector>() / 2);
            Map::new(from, to, [height; 2]).run(&threads, vtcm.lend(), |_, from, to| {
                from.iter()
                    .zip(to.into_iter())
                    .for_each(|(from, to)| row(from, to));
            })
        };
        let mut done = 0;
        // One long row is folded, so that it gives many jobs.
        if input.rows() == 1 {
            let folded = Grid::dense(input.row(0), VALUES_PER_JOB);
            run(folded, GridMut::dense(output.row(0), VALUES_PER_JOB))?;
            done = folded.rows() * VALUES_PER_JOB;
        }
        pieces(input.columns() - done, VALUES_PER_JOB).try_for_each(|piece| {
            let columns = done + piece.start..done + piece.end;
            run(
                input.column_range(columns.clone()),
                output.reborrow().column_range(columns),
            )
        })
    })
}

fn rows_of_units(units: &Range<usize>, height: usize, rows: usize) -> Range<usize> {
    rows.min(units.start * height)..rows.min(units.end * height)
}

/// Where a matrix ends.
struct Padding {
    rows: usize,
    /// Bytes of data in a row's last vector, unless it is full.
    tail: usize,
}

impl Padding {
    fn new(matrix: Grid<'_, u8>) -> Self {
        Self {
            rows: matrix.rows(),
            tail: matrix.columns() % size_of::<Vector>(),
        }
    }

    /// Zeroes what DMA did not write of a unit that starts at row `first`.
    fn clear(&self, first: usize, mut unit: GridMut<'_, Vector>) {
        clear_rows(&mut unit, self.rows - first);
        if self.tail > 0 {
            keep_first_bytes(unit, self.tail);
        }
    }
}

/// Zeroes the rest of each row's last vector.
#[inline(never)]
fn keep_first_bytes(rows: GridMut<'_, Vector>, bytes: usize) {
    let (kept, last) = (hvx::q_vsetq_r(bytes as i32), rows.columns() - 1);
    for vector in hot!(64, rows.into_column(last)) {
        *vector = hvx::v_vand_qv(kept, *vector);
    }
}
