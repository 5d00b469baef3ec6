//! Attention within a frame, by [`crate::attention`].
//!
//! Rows have padding among their pixels. As queries those do no harm, but the keys and values are
//! first packed without them.

use bytemuck::{cast_slice, cast_slice_mut};
use heterovdiff_layout::decoder::{Attend, Buffer};
use heterovdiff_layout::program::Precision;
use hvx_hmx_sys::Tile;

use super::StepInputs;
use super::gather::{Place, copy_lanes, gather};
use crate::attention::{self, Heads};
use crate::jobs::jobs;
use crate::map::Map;
use crate::pipeline::pieces;
use crate::tiled::{SIDE, transpose};
use crate::{Error, Grid, GridMut, Npu};

/// Tiles of 32 keys that are packed in one phase.
const JOBS: usize = 6;

/// `target` has room for the result, the packed keys and the packed values.
pub(super) fn run(
    npu: &mut Npu<'_>,
    call: &StepInputs<'_, '_>,
    work: &Attend,
    target: &mut [Tile],
) -> Result<(), Error> {
    let (pixels, depth) = (call.rows * call.width, work.channels.div_ceil(SIDE));
    let [query, key, value] = work.sources;
    let query = call.tiles(query)?;
    let (result, scratch) = target.split_at_mut(query.len());
    let packed = pixels.div_ceil(SIDE) * depth;
    let (keys, values) = scratch[..2 * packed].split_at_mut(packed);
    pack(npu, call, key, GridMut::dense(keys, depth), |_| ())?;
    pack(npu, call, value, GridMut::dense(values, depth), transpose)?;
    let (threads, vtcm) = npu.parts();
    let (from, to) = (Grid::dense(query, depth), GridMut::dense(result, depth));
    Map::new(from, to, [1; 2]).run(&threads, vtcm, |_, from, to| {
        let to = cast_slice_mut(to.into_row(0));
        copy_lanes(cast_slice(from.row(0)), to, SIDE);
    })?;
    let heads = Heads::new(1, depth * SIDE, call.rows * call.columns() * SIDE, pixels);
    // Padding channels do not count in the scale.
    let heads = heads.with_scale(Heads::new(1, work.channels, pixels, pixels).scale());
    // Integer scores would save next to nothing of a decode.
    attention::tiled_at(Precision::F16, npu, &heads, result, [keys, values], None)
}

/// Writes the pixels of `source` in order, 32 to a row of `packed`.
fn pack(
    npu: &mut Npu<'_>,
    call: &StepInputs<'_, '_>,
    source: Buffer,
    mut packed: GridMut<'_, Tile>,
    finish: fn(&mut [Tile]),
) -> Result<(), Error> {
    let (threads, mut vtcm) = npu.parts();
    let (width, columns, depth) = (call.width, call.columns(), packed.columns());
    let (source, row_tiles, pixels) = (call.tiles(source)?, columns * depth, call.rows * width);
    let most_rows = |jobs: usize| call.rows.min((jobs * SIDE).div_ceil(width) + 1);
    // Narrow frames have a row of tiles for every few pixels.
    let fits = most_rows(JOBS) * row_tiles <= 1024;
    let per_phase = if fits { JOBS } else { 1 };
    let rows = vtcm.take::<Tile>(most_rows(per_phase) * row_tiles)?;
    let staged = vtcm.take::<Tile>(per_phase * depth)?;
    for piece in pieces(packed.rows(), per_phase) {
        let first_row = piece.start * SIDE / width;
        let end_row = call.rows.min((piece.end * SIDE).div_ceil(width));
        let from = &source[first_row * row_tiles..end_row * row_tiles];
        let (rows, staged) = (&mut rows[..from.len()], &mut staged[..piece.len() * depth]);
        threads.phase((), |lead| {
            lead.copy(Grid::from(from), GridMut::from(&mut *rows))
        });
        let work = |(index, column): (usize, &mut [Tile])| {
            gather(cast_slice(rows), cast_slice_mut(column), |lane| {
                let pixel = Some(index * SIDE + lane).filter(|&pixel| pixel < pixels)?;
                let mut place = Place::of(pixel % width, columns, depth);
                place.tile += (pixel / width - first_row) * row_tiles;
                Some(place)
            });
            finish(column);
        };
        let columns = piece.clone().zip(staged.chunks_mut(depth));
        threads.phase(jobs(columns, work), |_| ());
        let to = packed.reborrow().row_range(piece);
        threads.phase((), |lead| lead.copy(Grid::dense(staged, depth), to));
    }
    Ok(())
}
