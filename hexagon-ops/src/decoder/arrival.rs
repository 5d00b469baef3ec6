//! Brings a strip of some lines into VTCM, and makes them what HMX reads.

use core::ops::Range;

use bytemuck::cast_slice_mut;
use hvx_hmx_sys::Tile;

use super::gather::{Pairs, copy_lanes, shift_earlier, shift_later};
use super::prepare::Preparation;
use super::quantise::Quantiser;
use super::shape::Shape;
use crate::jobs::{Jobs, jobs};
use crate::lead::Lead;
use crate::pipeline::{clear, grid, grid_mut};
use crate::tiled::SIDE;
use crate::{Grid, GridMut};

/// Tiles that a job prepares or quantises at least, so that taking it costs little beside them.
const TILES_PER_JOB: usize = 3;

/// Lines are counted from the top of the zero padding here, so line 0 of the frames is line `halo`.
pub(super) struct Arrival<'a> {
    pub(super) shape: &'a Shape,
    /// Columns of a line.
    pub(super) strip: Range<usize>,
    pub(super) frames: [&'a [Tile]; 3],
    /// For the newest frame.
    pub(super) preparation: Option<&'a Preparation<'a>>,
    pub(super) quantiser: Option<Quantiser>,
}

impl<'a> Arrival<'a> {
    /// Whether `line` is on the picture.
    pub(super) fn has(&self, line: usize) -> bool {
        (self.shape.halo()..self.shape.halo() + self.shape.lines).contains(&line)
    }

    /// Those of `lines` that are on the picture: as rows of the frames, and as places in the group.
    fn present(&self, lines: &Range<usize>) -> [Range<usize>; 2] {
        let halo = self.shape.halo();
        let start = lines.start.max(halo);
        let end = lines.end.min(halo + self.shape.lines);
        match start < end {
            true => [halo, lines.start].map(|first| start - first..end - first),
            false => [0..0, 0..0],
        }
    }

    /// Columns in VTCM: the strip, and an edge on either side.
    fn width(&self) -> usize {
        self.strip.len() + self.shape.side - 1
    }

    /// The column of the picture at `place` among those.
    fn column(&self, place: usize) -> usize {
        (self.strip.start + place + self.shape.columns - self.shape.halo()) % self.shape.columns
    }

    /// Starts to copy `lines` of each frame into `group`.
    pub(super) fn fetch<'p>(
        &self,
        lead: &mut Lead<'_, 'p>,
        lines: &Range<usize>,
        group: &'p mut [Tile],
    ) where
        'a: 'p,
    {
        let Shape { columns, depth, .. } = *self.shape;
        let [rows, places] = self.present(lines);
        let mut rest =
            GridMut::dense(group, self.shape.frames * self.width() * depth).row_range(places);
        for frame in &self.frames[..self.shape.frames] {
            let frame = Grid::dense(frame, columns * depth).row_range(rows.clone());
            let mut place = 0;
            while place < self.width() {
                let first = self.column(place);
                let count = (columns - first).min(self.width() - place);
                let to;
                (to, rest) = rest.split_columns(count * depth);
                lead.copy(
                    frame.column_range(first * depth..(first + count) * depth),
                    to,
                );
                place += count;
            }
        }
    }

    /// Makes `lines` ready. The newest frame is also copied to `kept` before it becomes integers.
    pub(super) fn jobs(
        &self,
        lines: Range<usize>,
        group: &mut [Tile],
        mut kept: Option<&mut [Tile]>,
    ) -> Option<impl Jobs> {
        let Shape { frames, depth, .. } = *self.shape;
        let (halo, width) = (self.shape.halo(), self.width());
        let is_heavy = self.quantiser.is_some() || self.preparation.is_some_and(|it| it.has_norm());
        let is_ragged = self.preparation.is_some_and(|it| it.is_ragged());
        if lines.is_empty() || !(is_heavy || is_ragged || halo > 0) {
            return None;
        }
        let columns = match is_heavy {
            true => TILES_PER_JOB.div_ceil(depth),
            false => width,
        };
        let blocks = grid_mut(group, lines.len() * frames, width * depth);
        let pieces = blocks.blocks(frames, columns * depth);
        let pieces = pieces.map(move |(row, tile, block)| {
            let places = tile / depth..(tile + block.columns()) / depth;
            let inner = places
                .end
                .min(width - halo)
                .saturating_sub(places.start.max(halo));
            let kept = (kept.as_mut()).and_then(|kept| kept.split_off_mut(..inner * depth));
            (lines.start + row / frames, places.start, block, kept)
        });
        Some(jobs(pieces, move |(line, first, block, mut kept)| {
            for (frame, tiles) in block.into_iter().enumerate() {
                if self.has(line) {
                    let is_newest = frame + 1 == frames;
                    let kept = kept.take_if(|_| is_newest).unwrap_or_default();
                    let preparation = self.preparation.filter(|_| is_newest);
                    self.prepare(
                        cast_slice_mut(tiles),
                        first,
                        preparation,
                        cast_slice_mut(kept),
                    );
                } else if self.quantiser.is_some() {
                    // An integer sum cannot skip the padding, which is the zero point.
                    clear(cast_slice_mut(tiles));
                }
                if let Some(quantiser) = self.quantiser {
                    quantiser.apply(cast_slice_mut(tiles));
                }
            }
        }))
    }

    /// Turns the columns from `first` on into an operand's, and those that came from the line's
    /// other end into its neighbours.
    fn prepare(
        &self,
        tiles: &mut [Pairs],
        first: usize,
        preparation: Option<&Preparation<'_>>,
        kept: &mut [Pairs],
    ) {
        let (halo, depth) = (self.shape.halo(), self.shape.depth);
        let mut kept = kept.chunks_mut(depth);
        for (place, column) in (first..).zip(tiles.chunks_mut(depth)) {
            if let Some(preparation) = preparation {
                preparation.apply(column, self.column(place));
            }
            if place < halo {
                if self.strip.start == 0 {
                    shift_later(column);
                }
            } else if place >= self.width() - halo {
                if self.strip.end == self.shape.columns {
                    shift_earlier(column);
                }
            } else if let Some(kept) = kept.next() {
                copy_lanes(column, kept, SIDE);
            }
        }
    }

    /// Starts to copy the newest frame's `lines`, once they are ready, to `operand`.
    pub(super) fn store<'p>(
        &self,
        lead: &mut Lead<'_, 'p>,
        lines: &Range<usize>,
        [group, kept]: [&'p [Tile]; 2],
        operand: &'p mut [Tile],
    ) {
        let Shape { frames, depth, .. } = *self.shape;
        let [rows, places] = self.present(lines);
        let tiles = self.strip.len() * depth;
        let from = if self.quantiser.is_some() {
            grid(kept, lines.len(), tiles)
        } else {
            let first = ((frames - 1) * self.width() + self.shape.halo()) * depth;
            Grid::dense(group, frames * self.width() * depth).column_range(first..first + tiles)
        };
        let to = GridMut::dense(operand, self.shape.columns * depth);
        let to = to.part(rows, self.strip.start * depth..self.strip.end * depth);
        lead.copy(from.row_range(places), to);
    }
}
