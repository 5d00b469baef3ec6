//! How a tensor lies in ordinary memory, and how a piece of it lies in VTCM.

use core::ops::Range;

use heterovdiff_layout::program::Element;
use hvx_hmx_sys::{Tile, Vector};

use crate::GridMut;
use crate::area::{Axis, Pattern};
use crate::lanes::WORDS;
use crate::tiled::{PAIRS, SIDE};

const VECTOR: usize = size_of::<Vector>();

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Order {
    /// Value by value.
    Plain,
    /// In FP16 tiles, whose padding is finite in the rows and zero in the channels.
    Tiled,
    /// Likewise, with every tile transposed. Only attention and a pool read it.
    Transposed,
}

/// A tensor in ordinary memory. `A` is its area, or says where that is.
#[derive(Clone, Copy)]
pub(crate) struct View<A> {
    pub(crate) area: A,
    /// Bytes of the area before the first value.
    pub(crate) offset: usize,
    pub(crate) element: Element,
    pub(crate) order: Order,
    /// From one batch, token, head and channel to the next, in values. If tiled, they count tiles,
    /// and step over 32 tokens or channels at a time. Only a plain input may have a stride of 0.
    pub(crate) strides: [usize; 4],
}

/// Some heads and channels of all tokens of one batch.
pub(super) struct Piece {
    pub(super) batch: usize,
    pub(super) tokens: usize,
    pub(super) heads: Range<usize>,
    pub(super) channels: Range<usize>,
    /// The equal parts of a head that each start on a vector of their own.
    pub(super) parts: usize,
    /// FP32 vectors of a head, with its padding.
    pub(super) vectors: usize,
}

impl Piece {
    /// FP32 vectors of a row.
    pub(super) fn width(&self) -> usize {
        self.heads.len() * self.vectors
    }

    pub(super) fn is_padded(&self) -> bool {
        self.channels.len() < self.vectors * WORDS
    }
}

/// A stage of an operand in VTCM. Plain rows follow one another. Of tiles it holds `[tile][pair]`.
///
/// What broadcasts arrives once, in the place of the first token, head or channel.
#[derive(Clone, Copy)]
pub(super) struct Form {
    pub(super) element: Element,
    /// The pairs of rows that it holds of each tile, if it is tiled.
    pub(super) tile_pairs: Option<usize>,
    /// Whether tokens, heads and channels broadcast.
    pub(super) broadcasts: [bool; 3],
}

impl Form {
    /// Vectors of a plain row.
    pub(super) fn row_vectors(&self, piece: &Piece) -> usize {
        piece.width() * self.element.bytes() / size_of::<f32>()
    }

    /// Each pair of rows of a stage: two rows if plain, and a column of one vector a tile if tiled.
    pub(super) fn pairs<'b>(
        &self,
        buffer: &'b mut [Vector],
        piece: &Piece,
    ) -> impl ExactSizeIterator<Item = GridMut<'b, Vector>> + use<'b> {
        let (columns, block) = match self.tile_pairs {
            Some(pairs) => (pairs, [piece.width(), 1]),
            None => (self.row_vectors(piece), [2, self.row_vectors(piece)]),
        };
        let blocks = GridMut::dense(buffer, columns).blocks(block[0], block[1]);
        blocks.map(|(_, _, pair)| pair)
    }
}

impl<A> View<A> {
    /// The same tensor, once its area is found.
    pub(crate) fn within<B>(&self, area: B) -> View<B> {
        View {
            area,
            offset: self.offset,
            element: self.element,
            order: self.order,
            strides: self.strides,
        }
    }

    /// One batch of it.
    pub(crate) fn batch(mut self, batch: usize) -> Self {
        self.offset += batch * self.strides[0] * self.unit();
        self
    }

    /// The same values as one sequence, if its batches of `tokens` follow one another evenly.
    pub(crate) fn joined(mut self, tokens: usize) -> Option<Self> {
        let [batch, token, ..] = &mut self.strides;
        if tokens == 1 {
            *token = *batch;
        }
        let even = token.checked_mul(tokens) == Some(*batch);
        (self.order == Order::Plain && even).then_some(self)
    }

    /// Bytes of a stride of 1.
    fn unit(&self) -> usize {
        match self.order {
            Order::Plain => self.element.bytes(),
            _ => size_of::<Tile>(),
        }
    }

    /// Vectors that a pair of rows takes in VTCM.
    pub(super) fn pair_vectors(&self, piece: &Piece) -> usize {
        piece.width() * self.element.bytes() / 2
    }

    /// Its form in stages of `per_stage` rows.
    pub(super) fn form(&self, per_stage: usize) -> Form {
        let [_, tokens, heads, channels] = self.strides;
        Form {
            element: self.element,
            tile_pairs: (self.order != Order::Plain).then_some(PAIRS.min(per_stage / 2)),
            broadcasts: [tokens == 0, heads == 0, channels == 0],
        }
    }

    /// Where `rows` of `piece` lie, and their places in a stage of `per_stage` rows.
    pub(super) fn pattern(&self, piece: &Piece, rows: &Range<usize>, per_stage: usize) -> Pattern {
        let [batch, token, head, channel] = self.strides.map(|stride| stride * self.unit());
        let axis = |count: usize, memory: usize, vtcm: usize| {
            Axis::new(if memory == 0 { count.min(1) } else { count }, memory, vtcm)
        };
        let offset = self.offset + piece.batch * batch + piece.heads.start * head;
        if rows.is_empty() {
            let axes = [Axis::new(0, 0, 0); 4];
            return Pattern {
                offset,
                run: 0,
                axes,
            };
        }
        if let Some(pairs) = self.form(per_stage).tile_pairs {
            let tile = pairs * VECTOR;
            return Pattern {
                offset: offset
                    + rows.start / SIDE * token
                    + rows.start % SIDE / 2 * VECTOR
                    + piece.channels.start / SIDE * channel,
                run: tile,
                axes: [
                    axis(rows.len().div_ceil(SIDE), token, piece.width() * tile),
                    axis(piece.heads.len(), head, piece.vectors * tile),
                    axis(piece.channels.len().div_ceil(SIDE), channel, tile),
                    Axis::ONE,
                ],
            };
        }
        let (bytes, part) = (self.element.bytes(), piece.channels.len() / piece.parts);
        let head_bytes = piece.vectors * WORDS * bytes;
        Pattern {
            offset: offset + rows.start * token + piece.channels.start * channel,
            run: bytes,
            axes: [
                axis(rows.len(), token, piece.heads.len() * head_bytes),
                axis(piece.heads.len(), head, head_bytes),
                axis(piece.parts, part * channel, head_bytes / piece.parts),
                axis(part, channel, bytes),
            ],
        }
    }
}
