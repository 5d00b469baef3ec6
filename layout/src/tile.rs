//! The 32x32 INT8 weight tiles that both engines read in place.
//!
//! Tiles are ordered by output column, then by input row. Inside a tile, four consecutive inputs of
//! one column are adjacent, which is the operand of a dp4a instruction.

/// Rows and columns of a tile.
pub const SIDE: usize = 32;
/// Bytes of an INT8 tile.
pub const BYTES: usize = SIDE * SIDE;

/// Rounds a dimension up to whole tiles.
#[must_use]
pub const fn padded(len: usize) -> usize {
    len.next_multiple_of(SIDE)
}

/// Byte offset of weight (`input`, `output`) in a matrix of `inputs` rows, a multiple of [`SIDE`].
#[inline]
#[must_use]
pub const fn weight_offset(input: usize, output: usize, inputs: usize) -> usize {
    let tile = (output / SIDE) * (inputs / SIDE) + input / SIDE;
    tile * BYTES + (input % SIDE) / 4 * 128 + (output % SIDE) * 4 + input % 4
}
