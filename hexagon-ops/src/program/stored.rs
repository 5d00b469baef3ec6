//! Where a tensor's values lie in one run.

use core::ops::Range;

use heterovdiff_layout::program::{Element, Place, Tensor};
use hvx_hmx_sys::Tile;

use super::bands::Bands;
use super::locals::Locals;
use super::memory::Span;
use crate::rows::{Order, View};
use crate::tiled::SIDE;

/// What decides where tensors lie.
pub(super) struct Places<'a> {
    pub(super) locals: Locals<'a>,
    pub(super) lengths: &'a [usize],
    /// The rows that kernels are limited to, inside a layer that has bands.
    pub(super) band: Option<(Bands, Range<usize>)>,
}

impl Places<'_> {
    /// The values of `tensor` that the current kernel uses.
    pub(super) fn of(&self, tensor: &Tensor) -> Stored {
        let whole = Stored::of(self.locals, tensor, self.lengths);
        match &self.band {
            Some((bands, rows)) if bands.is_inner(tensor) => whole.rows(0..rows.len()),
            Some((bands, rows)) if tensor.shape.tokens == bands.tokens => whole.rows(rows.clone()),
            _ => whole,
        }
    }
}

/// A tensor in the scratch or in a slot's buffer.
#[derive(Clone, Copy)]
pub(super) struct Stored {
    pub(super) view: View<Span>,
    /// Batches, tokens, heads and channels.
    pub(super) sizes: [usize; 4],
}

impl Stored {
    /// With no lengths, the largest are taken.
    pub(super) fn of(locals: Locals<'_>, tensor: &Tensor, lengths: &[usize]) -> Self {
        let (order, sizes) = (locals.order(tensor), tensor.shape.at(lengths));
        if let Some(note) = locals.note(tensor) {
            let start = Span::scratch(note.start as usize, 0);
            return match (order, tensor.element) {
                (Order::Plain, Element::F16) => Self::dense(start, Element::F16, sizes),
                (Order::Plain, _) => Self::dense(start, Element::F32, sizes),
                _ => Self::tiled(start, order, sizes),
            };
        }
        let area = Span::buffer(tensor.place.slot().unwrap_or(0), tensor.bytes(lengths));
        if let Place::Buffer(_) = tensor.place {
            return Self::new(area, tensor.element, order, tensor.strides, sizes);
        }
        let room = Self::tiled(area, order, tensor.shape.at(&[]));
        Self { sizes, ..room }
    }

    /// Token-major, from the start of `area`.
    pub(super) fn dense(area: Span, element: Element, sizes: [usize; 4]) -> Self {
        let [batches, tokens, heads, channels] = sizes;
        let row = heads * channels;
        let mut strides = [tokens * row, row, channels, 1];
        for (stride, size) in strides.iter_mut().zip(sizes) {
            *stride *= usize::from(size > 1);
        }
        let area = area.with_len((batches * tokens * row).saturating_mul(element.bytes()));
        Self::new(area, element, Order::Plain, strides, sizes)
    }

    /// `[batch][head][token tile][channel tile]`, from the start of `area`.
    pub(super) fn tiled(area: Span, order: Order, sizes: [usize; 4]) -> Self {
        let [batches, tokens, heads, channels] = sizes;
        let width = channels.div_ceil(SIDE);
        let head = tokens.div_ceil(SIDE) * width;
        let area = area.with_len(batches * heads * head * size_of::<Tile>());
        Self::new(
            area,
            Element::F16,
            order,
            [heads * head, width, head, 1],
            sizes,
        )
    }

    fn new(
        area: Span,
        element: Element,
        order: Order,
        strides: [usize; 4],
        sizes: [usize; 4],
    ) -> Self {
        let view = View {
            area,
            offset: 0,
            element,
            order,
            strides,
        };
        Self { view, sizes }
    }

    /// Tiles of scratch that would hold it.
    pub(super) fn tiles(&self) -> usize {
        self.view.area.len().div_ceil(size_of::<Tile>())
    }

    /// Values in a row.
    pub(super) fn width(&self) -> usize {
        self.sizes[2] * self.sizes[3]
    }

    /// One batch of it.
    pub(super) fn batch(mut self, batch: usize) -> Self {
        (self.view, self.sizes[0]) = (self.view.batch(batch), 1);
        self
    }

    /// Where a kernel can make one batch of it in tiles: in its own place, or else in `room`.
    pub(super) fn tiled_or(self, room: Span) -> Self {
        match self.view.order {
            Order::Tiled => self,
            _ => Self::tiled(room, Order::Tiled, self.sizes),
        }
    }

    /// Some tokens of a [float matrix](Self::is_float_matrix), or of tiles with one head. They
    /// start on a tile.
    pub(super) fn rows(mut self, rows: Range<usize>) -> Self {
        let (area, stride) = (self.view.area, self.view.strides[1]);
        let dropped = core::mem::replace(&mut self.sizes[1], rows.len()) - rows.len();
        if self.view.order != Order::Plain {
            let before = rows.start / SIDE * stride * size_of::<Tile>();
            return Self::tiled(area.skip(before), self.view.order, self.sizes);
        }
        let [before, dropped] = [rows.start, dropped].map(|rows| rows * stride * size_of::<f32>());
        self.view.area = area.skip(before).with_len(area.len() - dropped);
        self
    }

    /// Some channels of a [float matrix](Self::is_float_matrix) with one head.
    pub(super) fn channels(mut self, channels: Range<usize>) -> Self {
        let [before, dropped] =
            [channels.start, self.sizes[3] - channels.len()].map(|count| count * size_of::<f32>());
        let area = self.view.area;
        (self.view.area, self.sizes[3]) = (
            area.skip(before).with_len(area.len() - dropped),
            channels.len(),
        );
        self
    }

    /// The bytes of one batch of a tiled tensor.
    pub(super) fn batch_span(&self) -> Span {
        let bytes = self.view.strides[0] * size_of::<Tile>();
        self.view.area.skip(self.view.offset).with_len(bytes)
    }

    /// The same values with one head, if the heads follow one another evenly.
    pub(super) fn as_one_head(mut self) -> Option<Self> {
        let ([_, _, heads, channels], [_, _, head, channel]) = (self.sizes, self.view.strides);
        if heads > 1 && channels == 1 {
            self.view.strides[3] = head;
        } else if heads > 1 && channels.checked_mul(channel) != Some(head) {
            return None;
        }
        (self.sizes[2], self.sizes[3]) = (1, heads * channels);
        (self.view.order == Order::Plain).then_some(self)
    }

    /// Whether it is one sequence of FP32 rows, each of adjacent values.
    fn has_float_rows(&self) -> bool {
        let adjacent = |one: Self| one.view.strides[3] == 1 || one.width() == 1;
        self.view.element == Element::F32 && self.as_one_head().is_some_and(adjacent)
    }

    /// Whether it is an FP32 matrix that a GEMM's epilogue or a norm can stream.
    pub(super) fn is_float_matrix(&self) -> bool {
        let apart = self.sizes[1] == 1 || self.view.strides[1] >= self.width();
        self.has_float_rows() && self.sizes[0] == 1 && apart
    }

    /// Whether it is one row of FP32 values, the same for every token.
    pub(super) fn is_float_vector(&self) -> bool {
        self.has_float_rows() && self.view.strides[..2] == [0, 0]
    }
}
