//! FP16 matrices kept as HMX tiles in ordinary memory.
//!
//! A matrix is cut into bands of equal width, stored one after another, each as row-major tiles.
//! One band is the plain form. One band a head is the form that attention streams.

use core::ops::Range;

use hvx_hmx_sys::{Tile, Vector, hot};

use crate::lead::Lead;
use crate::{Grid, GridMut, lanes};

/// Rows and columns of a tile.
pub(crate) const SIDE: usize = heterovdiff_layout::tile::SIDE;
/// Vectors of a tile: each holds a pair of rows, interleaved.
pub(crate) const PAIRS: usize = SIDE / 2;

/// A tiled matrix to read.
#[derive(Clone, Copy)]
pub(crate) struct Tiled<'a> {
    tiles: Grid<'a, Tile>,
    bands: usize,
    /// The first column of tiles that belongs to it, counted across the bands.
    first: usize,
    columns: usize,
}

impl<'a> Tiled<'a> {
    /// `tiles` is `[bands * row tiles][column tiles of a band]`.
    pub(crate) fn new(tiles: Grid<'a, Tile>, bands: usize) -> Self {
        Self {
            tiles,
            bands,
            first: 0,
            columns: tiles.columns() * bands,
        }
    }

    pub(crate) fn row_tiles(&self) -> usize {
        self.tiles.rows() / self.bands
    }

    pub(crate) fn column_tiles(&self) -> usize {
        self.columns
    }

    /// Some column tiles.
    pub(crate) fn column_range(self, columns: Range<usize>) -> Self {
        assert!(columns.end <= self.columns);
        Self {
            first: self.first + columns.start,
            columns: columns.len(),
            ..self
        }
    }

    /// Starts to copy the tiles from (`row`, `column`) on into `to`.
    pub(crate) fn load<'p>(
        self,
        lead: &mut Lead<'_, 'p>,
        row: usize,
        column: usize,
        mut to: GridMut<'p, Tile>,
    ) where
        'a: 'p,
    {
        let wanted = self.first + column..self.first + column + to.columns();
        for band in 0..self.bands {
            let columns = within_band(&wanted, band, self.tiles.columns());
            let first = band * self.row_tiles() + row;
            let (part, rest) = to.split_columns(columns.len());
            lead.copy(self.tiles.part(first..first + part.rows(), columns), part);
            to = rest;
        }
    }
}

/// A tiled matrix to write.
pub(crate) struct TiledMut<'a> {
    tiles: GridMut<'a, Tile>,
    bands: usize,
}

impl<'a> TiledMut<'a> {
    /// As [`Tiled::new`].
    pub(crate) fn new(tiles: GridMut<'a, Tile>, bands: usize) -> Self {
        Self { tiles, bands }
    }

    pub(crate) fn as_tiled(&self) -> Tiled<'_> {
        Tiled::new(self.tiles.as_grid(), self.bands)
    }

    pub(crate) fn reborrow(&mut self) -> TiledMut<'_> {
        TiledMut::new(self.tiles.reborrow(), self.bands)
    }

    /// The tiles of a matrix with one band.
    pub(crate) fn into_plain(self) -> GridMut<'a, Tile> {
        assert_eq!(self.bands, 1);
        self.tiles
    }

    /// Starts to copy whole rows of tiles both ways: from `load` on into `to`, and `from` to those
    /// from `store` on, which end before `load`.
    pub(crate) fn exchange<'p>(
        self,
        lead: &mut Lead<'_, 'p>,
        (load, to): (usize, GridMut<'p, Tile>),
        (store, from): (usize, Grid<'p, Tile>),
    ) where
        'a: 'p,
    {
        let (height, width) = (self.as_tiled().row_tiles(), self.tiles.columns());
        let mut rest = to;
        for (band, (_, tiles)) in self.tiles.bands(height).enumerate() {
            let (before, after) = tiles.split_rows(load);
            let to;
            (to, rest) = rest.split_columns(width);
            lead.copy(after.row_range(0..to.rows()).into(), to);
            let from = from.column_range(band * width..(band + 1) * width);
            lead.copy(from, before.row_range(store..store + from.rows()));
        }
    }

    /// Starts to copy `from` to the tiles from (`row`, `column`) on.
    pub(crate) fn store<'p>(
        self,
        lead: &mut Lead<'_, 'p>,
        row: usize,
        column: usize,
        from: Grid<'p, Tile>,
    ) where
        'a: 'p,
    {
        let wanted = column..column + from.columns();
        let (height, width) = (self.as_tiled().row_tiles(), self.tiles.columns());
        let mut done = 0;
        for (band, (_, tiles)) in self.tiles.bands(height).enumerate() {
            let columns = within_band(&wanted, band, width);
            let part = from.column_range(done..done + columns.len());
            done += columns.len();
            lead.copy(part, tiles.part(row..row + from.rows(), columns));
        }
    }
}

/// Exchanges each tile's rows and columns.
#[inline(never)]
pub(crate) fn transpose(tiles: &mut [Tile]) {
    // Each shuffle exchanges one bit of the vector's index with bits of the byte's. A row's last
    // bit is worth 2 bytes, and a column's bits are worth 4 to 64.
    #[inline(always)]
    fn exchange<const DISTANCE: usize>(vectors: &mut [Vector; PAIRS]) {
        for index in 0..PAIRS / 2 {
            let low = index + (index & !(DISTANCE - 1));
            let pair = [vectors[low], vectors[low + DISTANCE]];
            [vectors[low], vectors[low + DISTANCE]] = match DISTANCE {
                1 => lanes::shuffle(lanes::deal(pair, 2 | 4), 4 | 8),
                _ => lanes::shuffle(pair, 8 * DISTANCE as i32),
            };
        }
    }
    for Tile(vectors) in hot!(1024, tiles) {
        exchange::<1>(vectors);
        exchange::<2>(vectors);
        exchange::<4>(vectors);
        exchange::<8>(vectors);
    }
}

/// The part of `columns` that lies in `band`, counted from the band's start.
fn within_band(columns: &Range<usize>, band: usize, width: usize) -> Range<usize> {
    let edge = |column: usize| column.saturating_sub(band * width).min(width);
    edge(columns.start)..edge(columns.end)
}
