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
