//! One INT8 matrix with a scale per output column.

use core::ops::Range;

use crate::{LayoutError, tile};

/// Bytes from one of a column's groups of four inputs to the next, across tiles too.
const GROUP_STEP: usize = 128;
const NOT_ROWS: LayoutError =
    LayoutError::Shape("the weights must be whole rows that fit the matrix");

/// Where a matrix lies in a region: its tiles, then one FP32 scale per output.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MatrixLayout {
    /// Byte offset of the first tile, a multiple of 128.
    pub offset: usize,
    /// Input rows, a multiple of 32.
    pub inputs: usize,
    /// Output columns, a multiple of 32.
    pub outputs: usize,
}

impl MatrixLayout {
    /// The bytes of the tiles.
    #[must_use]
    pub const fn tiles(&self) -> Range<usize> {
        self.offset..self.offset + self.inputs * self.outputs
    }

    /// The bytes of the scales. They end the matrix.
    #[must_use]
    pub const fn scales(&self) -> Range<usize> {
        let start = self.tiles().end;
        start..start + self.outputs * size_of::<f32>()
    }

    /// Borrows the matrix from its region.
    ///
    /// # Errors
    /// If `region` is too short or not aligned to 4 bytes.
    pub fn view<'a>(&self, region: &'a [u8]) -> Result<QuantMatrix<'a>, LayoutError> {
        self.check_fits(region)?;
        Ok(QuantMatrix {
            inputs: self.inputs,
            outputs: self.outputs,
            tiles: bytemuck::cast_slice(&region[self.tiles()]),
            scales: bytemuck::try_cast_slice(&region[self.scales()])
                .map_err(|_| LayoutError::Misaligned("weight region"))?,
        })
    }

    /// Stores `weights`, row-major `[outputs][inputs]` as PyTorch keeps them, as INT8.
    ///
    /// Each output's scale is its largest magnitude over 127. `weights` may be smaller than the
    /// matrix on either axis: the rest is stored as zero.
    ///
    /// # Errors
    /// If the weights do not fit, or one is not finite.
    pub fn quantise(
        &self,
        region: &mut [u8],
        weights: &[f32],
        inputs: usize,
    ) -> Result<(), LayoutError> {
        self.check_fits(region)?;
        if inputs > self.inputs {
            return Err(NOT_ROWS);
        }
        check_rows(weights, inputs, 0, self.outputs)?;
        region[self.offset..self.scales().end].fill(0);
        self.store(region, 0, weights, inputs)
    }

    /// Quantises rows of `inputs` weights as the outputs from `first` on. They and the matrix fit.
    pub(crate) fn store(
        &self,
        region: &mut [u8],
        first: usize,
        weights: &[f32],
        inputs: usize,
    ) -> Result<(), LayoutError> {
        for (output, row) in (first..).zip(weights.chunks_exact(inputs)) {
            let scale = scale_of(row);
            if !scale.is_finite() {
                return Err(LayoutError::NotFinite("weights"));
            }
            // Weights too small for a normal scale become zeros.
            let (scale, divisor) = match scale.is_normal() {
                true => (scale, scale),
                false => (0.0, 1.0),
            };
            region[self.scale(output)].copy_from_slice(&scale.to_le_bytes());
            let column = &mut region[self.column(output)];
            for (group, word) in row.chunks(4).zip(column.chunks_mut(GROUP_STEP)) {
                for (weight, byte) in group.iter().zip(word) {
                    *byte = round_to_level(weight / divisor) as u8;
                }
            }
        }
        Ok(())
    }

    /// The first weights of `output`. They and the matrix fit.
    pub(crate) fn load(&self, region: &[u8], output: usize, weights: &mut [f32]) {
        let scale = f32::from_le_bytes(bytemuck::pod_read_unaligned(&region[self.scale(output)]));
        let column = &region[self.column(output)];
        for (group, word) in weights.chunks_mut(4).zip(column.chunks(GROUP_STEP)) {
            for (weight, &byte) in group.iter_mut().zip(word) {
                *weight = f32::from(byte as i8) * scale;
            }
        }
    }

    /// The bytes of the tiles, from the first weight of `output` on.
    const fn column(&self, output: usize) -> Range<usize> {
        self.offset + tile::weight_offset(0, output, self.inputs)..self.tiles().end
    }

    const fn scale(&self, output: usize) -> Range<usize> {
        let start = self.scales().start + output * size_of::<f32>();
        start..start + size_of::<f32>()
    }

    fn check_fits(&self, region: &[u8]) -> Result<(), LayoutError> {
        let end = self.scales().end;
        LayoutError::check_len("weight region", end, region.len().min(end))
    }
}

/// Demands whole rows of `inputs` weights, which from output `first` on stay within `outputs`.
pub(crate) fn check_rows(
    weights: &[f32],
    inputs: usize,
    first: usize,
    outputs: usize,
) -> Result<(), LayoutError> {
    let rows = weights.len().checked_div(inputs);
    let fits = rows.is_some_and(|rows| first.saturating_add(rows) <= outputs);
    let is_whole = weights.len().is_multiple_of(inputs);
    (fits && is_whole).then_some(()).ok_or(NOT_ROWS)
}

/// The quantisation scale of one output's weights. It is not finite if one of them is not.
pub(crate) fn scale_of(row: &[f32]) -> f32 {
    // Magnitudes order as their bits do, with NaN above infinity.
    let peak = row.iter().map(|weight| weight.abs().to_bits()).max();
    f32::from_bits(peak.unwrap_or(0)) / 127.0
}

/// Rounds to nearest, ties to even, which `core` does not offer: the sum's last place is worth 1.
#[inline]
pub(crate) fn round_to_level(value: f32) -> i8 {
    const UNIT_SPACING: f32 = 12_582_912.0;
    (value + UNIT_SPACING).to_bits() as i8
}

/// A borrowed INT8 matrix. Weight (i, j) is `tiles[weight_offset(i, j, inputs)] * scales[j]`.
#[derive(Clone, Copy, Debug)]
pub struct QuantMatrix<'a> {
    /// Input rows, a multiple of 32.
    pub inputs: usize,
    /// Output columns, a multiple of 32.
    pub outputs: usize,
    /// Values from -127 to 127, in the order of [`tile::weight_offset`].
    pub tiles: &'a [i8],
    /// One scale per output.
    pub scales: &'a [f32],
}

impl QuantMatrix<'_> {
    /// The quantised value of weight (`input`, `output`).
    #[inline]
    #[must_use]
    pub fn level(&self, input: usize, output: usize) -> i8 {
        self.tiles[tile::weight_offset(input, output, self.inputs)]
    }
}
