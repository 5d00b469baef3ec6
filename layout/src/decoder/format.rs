//! How a row of pixels lies in memory.

use half::f16;

use crate::tile;

/// How an engine stores rows. A *value* is the output of an operation; an *operand* is a value that
/// [`Prepare`](super::Prepare) has made ready for a convolution.
///
/// Rows are consecutive in every format, so cropping a frame is a matter of offsets. Padding
/// channels hold zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// FP32 `[pixel][channel]`. An operand's row has a zero pixel at either end.
    Float,
    /// FP16 tiles of 32 pixels by 32 channels, `[column][channel / 32]`, for values and operands.
    ///
    /// A row has `S = ceil(width / 32)` columns, and pixel `x` is row `x / S` of the tiles in column
    /// `x % S`. A pixel's neighbours are thus in the same row of the adjacent columns' tiles. An
    /// operand's pixels past the width hold zero.
    HalfTiles,
    /// Values are FP16 `[pixel][channel]`, the channels padded to a multiple of 4. An operand's row
    /// is INT8 `[channel / 16][pixel][channel % 16]`, the channels padded to a multiple of 32, and
    /// then each pixel's FP32 scale with the `i32` sum of its INT8 values.
    Quantised,
}

impl Format {
    /// Bytes in one row of a value, a multiple of 128.
    #[must_use]
    pub const fn value_row(self, width: usize, channels: usize) -> usize {
        let bytes = match self {
            Self::Float => 4 * width * channels,
            Self::HalfTiles => 2 * tile::padded(width) * tile::padded(channels),
            Self::Quantised => 2 * width * channels.next_multiple_of(4),
        };
        bytes.next_multiple_of(128)
    }

    /// Bytes in one row of an operand, a multiple of 128.
    #[must_use]
    pub const fn operand_row(self, width: usize, channels: usize) -> usize {
        match self {
            Self::Float => self.value_row(width + 2, channels),
            Self::HalfTiles => self.value_row(width, channels),
            Self::Quantised => (width * (tile::padded(channels) + 8)).next_multiple_of(128),
        }
    }

    /// The most bytes that the planner puts in one bank of the arena: for the NPU the largest buffer
    /// known to map, and for the GPU the largest that Adreno is trusted with.
    #[must_use]
    pub const fn bank_bytes(self) -> usize {
        match self {
            Self::Float | Self::HalfTiles => crate::block::MAX_REGION as usize,
            Self::Quantised => 256 << 20,
        }
    }

    /// How many values' room an attention's target has. The result comes first; the rest is scratch.
    #[must_use]
    pub const fn attention_room(self) -> usize {
        match self {
            Self::HalfTiles => 3,
            Self::Float | Self::Quantised => 1,
        }
    }

    /// The largest magnitude that a value can hold.
    #[must_use]
    pub const fn largest(self) -> f32 {
        match self {
            Self::Float => f32::MAX,
            Self::HalfTiles | Self::Quantised => f16::MAX.to_f32_const(),
        }
    }

    /// Reads `channel` of pixel `x` from a value's row of `[width, channels]`.
    #[inline]
    #[must_use]
    pub fn get(self, row: &[u8], shape: [usize; 2], x: usize, channel: usize) -> f32 {
        let at = &row[self.offset(shape, x, channel)..];
        match self {
            Self::Float => f32::from_le_bytes([at[0], at[1], at[2], at[3]]),
            Self::HalfTiles | Self::Quantised => f16::from_le_bytes([at[0], at[1]]).to_f32(),
        }
    }

    /// [`get`](Self::get) of each pixel of an RGB row, in loops that the compiler can vectorise. An
    /// FP16 infinity or NaN becomes a number above [`largest`](Self::largest).
    #[cfg(feature = "alloc")]
    pub(crate) fn get_rgb(self, row: &[u8], channel: usize, pixels: &mut [f32]) {
        let shape = [pixels.len(), 3];
        match self {
            Self::Float => {
                for (x, pixel) in pixels.iter_mut().enumerate() {
                    *pixel = self.get(row, shape, x, channel);
                }
            }
            Self::Quantised => {
                for (pixel, bytes) in pixels.iter_mut().zip(row.as_chunks::<8>().0) {
                    *pixel = widen((u64::from_le_bytes(*bytes) >> (16 * channel)) as u16);
                }
            }
            Self::HalfTiles => {
                let columns = pixels.len().div_ceil(tile::SIDE);
                let to_next_column = self.offset([2 * tile::SIDE, 3], 1, 0);
                for (lane, run) in pixels.chunks_mut(columns).enumerate() {
                    let first = self.offset(shape, lane * columns, channel);
                    for (pixel, at) in run.iter_mut().zip(row[first..].chunks(to_next_column)) {
                        *pixel = widen(u16::from_le_bytes([at[0], at[1]]));
                    }
                }
            }
        }
    }

    /// Writes `channel` of pixel `x` to a value's row of `[width, channels]`.
    #[inline]
    pub fn set(self, row: &mut [u8], shape: [usize; 2], x: usize, channel: usize, value: f32) {
        let at = &mut row[self.offset(shape, x, channel)..];
        match self {
            Self::Float => at[..4].copy_from_slice(&value.to_le_bytes()),
            Self::HalfTiles | Self::Quantised => {
                at[..2].copy_from_slice(&f16::from_f32(value).to_le_bytes());
            }
        }
    }

    #[inline]
    const fn offset(self, [width, channels]: [usize; 2], x: usize, channel: usize) -> usize {
        match self {
            Self::Float => 4 * (x * channels + channel),
            Self::Quantised => 2 * (x * channels.next_multiple_of(4) + channel),
            Self::HalfTiles => {
                let columns = width.div_ceil(tile::SIDE);
                let (lane, column) = (x / columns, x % columns);
                let tile = column * channels.div_ceil(tile::SIDE) + channel / tile::SIDE;
                2 * (tile * 1024 + lane / 2 * 64 + channel % tile::SIDE * 2 + lane % 2)
            }
        }
    }
}

/// A finite FP16 value, exactly and with no branch: its fields move to FP32's places, and a product
/// makes up for the 112 by which the exponents' biases differ.
#[inline]
#[cfg(feature = "alloc")]
fn widen(bits: u16) -> f32 {
    const REBIAS: f32 = (1_u128 << 112) as f32;
    let bits = u32::from(bits);
    f32::from_bits((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * REBIAS
}

#[cfg(all(test, feature = "alloc"))]
mod tests {
    use alloc::{vec, vec::Vec};

    use super::Format;

    #[test]
    fn a_whole_row_reads_as_its_pixels_do_for_every_fp16_value() {
        for (format, width) in [(Format::Quantised, 65_536), (Format::HalfTiles, 1000)] {
            let halves = (0..format.value_row(width, 3) / 2).map(|at| (at / 4 + at % 4 * 7) as u16);
            let row: Vec<u8> = halves.flat_map(u16::to_le_bytes).collect();
            let mut pixels = vec![0.0; width];
            for channel in 0..3 {
                format.get_rgb(&row, channel, &mut pixels);
                for (x, pixel) in pixels.iter().enumerate() {
                    match format.get(&row, [width, 3], x, channel) {
                        exact if exact.is_finite() => assert_eq!(pixel.to_bits(), exact.to_bits()),
                        _ => assert!(pixel.abs() > format.largest()),
                    }
                }
            }
        }
    }
}
