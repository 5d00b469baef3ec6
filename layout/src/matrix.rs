//! One INT8 matrix with a scale per output column.

use core::ops::Range;

use crate::{LayoutError, tile};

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
        if !(1..=self.inputs).contains(&inputs)
            || !weights.len().is_multiple_of(inputs)
            || weights.len() / inputs > self.outputs
        {
            return Err(LayoutError::Shape(
                "the weights must be whole rows that fit the matrix",
            ));
        }
        let stored = &mut region[self.offset..self.scales().end];
        stored.fill(0);
        let (tiles, scales) = stored.split_at_mut(self.tiles().len());
        let scales = scales.chunks_exact_mut(size_of::<f32>());
        for (output, (row, scale_bytes)) in weights.chunks_exact(inputs).zip(scales).enumerate() {
            let scale = scale_of(row);
            if !scale.is_finite() {
                return Err(LayoutError::NotFinite("weights"));
            }
            if !scale.is_normal() {
                continue;
            }
            scale_bytes.copy_from_slice(&scale.to_le_bytes());
            // One column's groups of four inputs are 128 bytes apart, across tiles too.
            let column = &mut tiles[tile::weight_offset(0, output, self.inputs)..];
            for (group, word) in row.chunks(4).zip(column.chunks_mut(128)) {
                for (weight, byte) in group.iter().zip(word) {
                    *byte = round_to_level(weight / scale) as u8;
                }
            }
        }
        Ok(())
    }

    fn check_fits(&self, region: &[u8]) -> Result<(), LayoutError> {
        let end = self.scales().end;
        LayoutError::check_len("weight region", end, region.len().min(end))
    }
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
