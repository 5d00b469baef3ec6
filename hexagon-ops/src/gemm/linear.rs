//! The weights of a linear layer.

use core::ops::Range;

use heterovdiff_layout::QuantMatrix;

use crate::tiled::SIDE;
use crate::{Error, Grid};

/// An INT8 matrix, or whole tiles of one.
#[derive(Clone, Copy)]
pub(crate) struct Factor<'a> {
    /// A row for each column tile.
    pub(crate) int8: Grid<'a, i8>,
    pub(crate) scales: &'a [f32],
    /// A power of two that multiplies every scale.
    pub(crate) gain: f32,
}

impl<'a> Factor<'a> {
    fn checked(matrix: QuantMatrix<'a>) -> Result<Self, Error> {
        let whole = |len: usize| len > 0 && len.is_multiple_of(SIDE);
        Error::unless(
            whole(matrix.inputs) && whole(matrix.outputs),
            "a matrix's inputs and outputs must be positive multiples of 32",
        )?;
        let count = matrix.inputs.saturating_mul(matrix.outputs);
        Error::check_len("weight tiles", count, matrix.tiles.len())?;
        Error::check_len("weight scales", matrix.outputs, matrix.scales.len())?;
        Ok(Self {
            int8: Grid::dense(matrix.tiles, matrix.inputs * SIDE),
            scales: matrix.scales,
            gain: 1.0,
        })
    }

    pub(crate) fn input_tiles(&self) -> usize {
        self.int8.columns() / (SIDE * SIDE)
    }

    pub(crate) fn inputs_in(mut self, inputs: &Range<usize>) -> Self {
        self.int8 = self
            .int8
            .column_range(inputs.start * SIDE..inputs.end * SIDE);
        self
    }

    fn outputs_in(mut self, outputs: &Range<usize>) -> Self {
        self.int8 = self
            .int8
            .row_range(outputs.start / SIDE..outputs.end / SIDE);
        self.scales = &self.scales[outputs.clone()];
        self
    }
}

/// `x W + bias + (x down) up`, with INT8 matrices as [`heterovdiff_layout`] stores them.
#[derive(Clone, Copy)]
pub struct Linear<'a> {
    pub(crate) base: Factor<'a>,
    /// It may end inside the last tile.
    pub(crate) bias: Option<&'a [f32]>,
    pub(crate) adapter: Option<[Factor<'a>; 2]>,
}

impl<'a> Linear<'a> {
    /// A layer with no bias and no adapter.
    ///
    /// # Errors
    /// Unless the matrix is whole tiles, with slices of the right lengths.
    pub fn new(weights: QuantMatrix<'a>) -> Result<Self, Error> {
        Factor::checked(weights).map(Self::from)
    }

    /// Adds one value to each output.
    ///
    /// # Errors
    /// If the length is wrong.
    pub fn with_bias(mut self, bias: &'a [f32]) -> Result<Self, Error> {
        Error::check_len("bias", self.outputs(), bias.len())?;
        self.bias = Some(bias);
        Ok(self)
    }

    /// Adds a low-rank adapter. Its strength is part of `up`'s scales.
    ///
    /// # Errors
    /// Unless the factors are whole tiles, and lead from the layer's inputs to its outputs.
    pub fn with_adapter(
        mut self,
        down: QuantMatrix<'a>,
        up: QuantMatrix<'a>,
    ) -> Result<Self, Error> {
        Error::unless(
            (down.inputs, down.outputs, up.outputs) == (self.inputs(), up.inputs, self.outputs()),
            "an adapter's factors must lead from the layer's inputs to its outputs",
        )?;
        self.adapter = Some([Factor::checked(down)?, Factor::checked(up)?]);
        Ok(self)
    }

    /// Columns of the input.
    #[must_use]
    pub fn inputs(&self) -> usize {
        self.base.input_tiles() * SIDE
    }

    /// Columns of the result.
    #[must_use]
    pub fn outputs(&self) -> usize {
        self.base.scales.len()
    }

    pub(crate) fn up(&self) -> Option<Factor<'a>> {
        self.adapter.map(|[_, up]| up)
    }

    pub(crate) fn rank_tiles(&self) -> usize {
        self.up().map_or(0, |up| up.input_tiles())
    }

    /// Tiles in a column of weights: the inputs, and the adapter's rank.
    pub(crate) fn depth(&self) -> usize {
        self.base.input_tiles() + self.rank_tiles()
    }

    /// The share of some inputs in the result. The first share has the bias.
    pub(crate) fn inputs_in(self, inputs: Range<usize>) -> Self {
        Self {
            base: self.base.inputs_in(&inputs),
            bias: self.bias.filter(|_| inputs.start == 0),
            adapter: self.adapter.map(|[down, up]| [down.inputs_in(&inputs), up]),
        }
    }

    /// The layer that gives only some outputs.
    pub(crate) fn outputs_in(self, outputs: Range<usize>) -> Self {
        Self {
            base: self.base.outputs_in(&outputs),
            adapter: self
                .adapter
                .map(|[down, up]| [down, up.outputs_in(&outputs)]),
            bias: self
                .bias
                .map(|bias| &bias[outputs.start..outputs.end.min(bias.len())]),
        }
    }
}

impl<'a> From<Factor<'a>> for Linear<'a> {
    fn from(base: Factor<'a>) -> Self {
        Self {
            base,
            bias: None,
            adapter: None,
        }
    }
}
