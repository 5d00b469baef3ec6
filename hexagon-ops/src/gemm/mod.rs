//! FP16 activations times INT8 weights on HMX, with a bias and a low-rank adapter.
//!
//! Each weight is read and dequantised once. If the rows fit VTCM the weights stream past them, and
//! otherwise the rows stream past panels of weights, with DMA, HMX and the HVX epilogue overlapped.
//! No FP16 weight reaches ordinary memory. A block of the result passes through these stages, while
//! the blocks before and after it are in the others:
//!
//! ```text
//! DMA in -> HVX dequantises -> HMX multiplies -> HVX epilogue -> DMA out
//! ```
//!
//! At an integer [precision](Npu::precision), many rows are quantised in VTCM instead, and HMX reads
//! the INT8 weights as they are. Rows that would lose too much still take the path above.
//!
//! | | |
//! |---|---|
//! | Layout | [`row_major`] takes any stride; the others take [tiles](crate::convert). [`MatrixLayout::quantise`](heterovdiff_layout::MatrixLayout::quantise) makes the weights |
//! | Alignment | That of the element type |
//! | Scratch | [`scratch_bytes`] or [`row_major_scratch_bytes`], with any alignment |
//! | VTCM | [`vtcm_bytes`] at the least: under 4 MiB up to 16,384 inputs |
//! | Error | Relative L2 of [`MAX_ERROR`] against FP64 on the same weights and FP16 input. At `Int8`, 2% |
//!
//! ```
//! use hexagon_ops::gemm::{self, Linear};
//! use hexagon_ops::hvx_hmx_sys::model::Vtcm;
//! use hexagon_ops::layout::MatrixLayout;
//! use hexagon_ops::{Grid, GridMut, Npu, Serial};
//!
//! // Two outputs of three inputs, padded to one tile.
//! let layout = MatrixLayout { offset: 0, inputs: 32, outputs: 32 };
//! let mut region = vec![0_u32; layout.scales().end / 4];
//! let region = bytemuck::cast_slice_mut(&mut region);
//! layout.quantise(region, &[1.0, 1.0, 1.0, 2.0, 0.0, -2.0], 3)?;
//! let linear = Linear::new(layout.view(region)?)?;
//!
//! let mut vtcm = Vtcm::new(gemm::vtcm_bytes(&linear));
//! let mut scratch = vec![0; gemm::row_major_scratch_bytes(&linear, 1)];
//! let mut output = [0_f32; 2];
//! gemm::row_major(
//!     &mut Npu::new(&mut vtcm.lock(), &Serial),
//!     Grid::dense(&[1_f32, 2.0, 3.0], 3),
//!     &linear,
//!     GridMut::dense(&mut output, 2),
//!     &mut scratch,
//! )?;
//! assert_eq!(output.map(f32::round), [6.0, -4.0]);
//! # Ok::<(), hexagon_ops::Error>(())
//! ```

mod column;
mod epilogue;
mod integer;
mod linear;
mod panel;
mod plan;
mod product;
mod results;
mod stream;

use hvx_hmx_sys::Tile;

pub(crate) use self::column::{Column, Scaling};
pub(crate) use self::epilogue::{Addend, Finish, Gated, Output};
pub(crate) use self::integer::IntegerPanel;
pub use self::linear::Linear;
pub(crate) use self::panel::Panel;
use self::plan::{Extent, Side};
pub(crate) use self::product::Product;
use self::stream::LeftOperand;
use crate::arena::{ALIGN, Arena};
use crate::convert::{self, Element};
use crate::tiled::{SIDE, Tiled, TiledMut};
use crate::{Error, Grid, GridMut, Npu, Operation};

/// The relative L2 error of a result whose values are normal FP16 numbers.
pub const MAX_ERROR: f64 = 0.002;

/// Inputs of the deepest product that fits 4 MiB of VTCM. A deeper one is a sum of such slabs,
/// which are the same for any VTCM, and so is the result.
pub(crate) const SLAB: usize = 16384;

/// The inputs of each slab when `rows` rows are summed in FP32. It must not depend on VTCM.
///
/// Few columns of a deep matrix fit VTCM, and each such panel reads all the rows again. Shallow slabs
/// give wide panels, at the price of reading and writing the sums once for each.
pub(crate) fn slab_inputs(rows: usize, inputs: usize) -> usize {
    /// So few rows stay in VTCM while the weights stream past, which reads everything once.
    const FEW_ROWS: usize = 256;
    /// With 8 MiB, a panel of this depth has 24 column tiles and leaves room for long stages.
    const SHALLOW: usize = 3072;
    if rows <= FEW_ROWS || inputs <= SHALLOW + SHALLOW / 2 {
        return SLAB;
    }
    inputs
        .div_ceil(inputs.div_ceil(SHALLOW))
        .next_multiple_of(SIDE)
}

/// The least VTCM that any function here needs for `linear`. More makes them faster.
#[must_use]
pub fn vtcm_bytes(linear: &Linear<'_>) -> usize {
    let halves = Extent::of(linear, Side::Residual).least_bytes();
    (halves.max(integer::least_bytes(linear, Side::Residual)) + ALIGN).max(convert::VTCM_BYTES)
}

/// Bytes of scratch for [`tiled`] and [`accumulate`] on `rows` rows; none without an adapter.
#[must_use]
pub fn scratch_bytes(linear: &Linear<'_>, rows: usize) -> usize {
    tile_bytes(rows, linear.rank_tiles() * SIDE)
}

/// Bytes of scratch for [`row_major`] on `rows` rows.
#[must_use]
pub fn row_major_scratch_bytes(linear: &Linear<'_>, rows: usize) -> usize {
    tile_bytes(
        rows,
        linear.inputs() + linear.outputs() + linear.rank_tiles() * SIDE,
    )
}

fn tile_bytes(rows: usize, columns: usize) -> usize {
    match convert::tile_count(rows, columns) {
        0 => 0,
        tiles => tiles
            .saturating_mul(size_of::<Tile>())
            .saturating_add(ALIGN),
    }
}

/// `output = linear(input)`, for row-major FP16 or FP32 matrices. Both pass through FP16.
///
/// Rows may end inside the last tile of `linear`'s inputs or outputs. Missing inputs count as zero.
///
/// # Errors
/// If the sizes disagree, scratch or VTCM is short, or a value overflows FP16 or is not finite.
pub fn row_major<I: Element, O: Element>(
    npu: &mut Npu<'_>,
    input: Grid<'_, I>,
    linear: &Linear<'_>,
    output: GridMut<'_, O>,
    scratch: &mut [u8],
) -> Result<(), Error> {
    let rows = input.rows();
    let padded = |columns: usize| columns.div_ceil(SIDE).saturating_mul(SIDE);
    Error::check_len("input row", linear.inputs(), padded(input.columns()))?;
    Error::check_len("output row", linear.outputs(), padded(output.columns()))?;
    Error::check_len("output column", rows, output.rows())?;
    let mut arena = Arena::new(scratch);
    arena.require(row_major_scratch_bytes(linear, rows).saturating_sub(ALIGN))?;
    let mut tiles = |columns| {
        let tiles = arena.take(convert::tile_count(rows, columns));
        tiles.map(|tiles| GridMut::dense(tiles, columns / SIDE))
    };
    let (mut left, mut products) = (tiles(linear.inputs())?, tiles(linear.outputs())?);
    convert::to_tiles(npu, input, left.reborrow())?;
    tiled(npu, left.into(), linear, products.reborrow(), arena.rest())?;
    convert::from_tiles(npu, products.into(), output)
}

/// `output = linear(input)`, from tiles to tiles. Rows that only pad `input` must be finite.
///
/// # Errors
/// If the sizes disagree, scratch or VTCM is short, or a result overflows FP16.
pub fn tiled(
    npu: &mut Npu<'_>,
    input: Grid<'_, Tile>,
    linear: &Linear<'_>,
    output: GridMut<'_, Tile>,
    scratch: &mut [u8],
) -> Result<(), Error> {
    Error::check_len(
        "output row of tiles",
        linear.outputs() / SIDE,
        output.columns(),
    )?;
    let rows = output.rows() * SIDE;
    let output = Output::tiles(TiledMut::new(output, 1), Finish::Check);
    run(npu, rows, input, linear, output, scratch)
}

/// `output += linear(input)`, from tiles to a row-major FP32 matrix.
///
/// HMX stores each product divided by 4,096 times its column's weight scale, and the rest is FP32.
/// So a result may pass 65,504, whatever the scales.
///
/// # Errors
/// As [`tiled`], or if a sum is not finite.
pub fn accumulate(
    npu: &mut Npu<'_>,
    input: Grid<'_, Tile>,
    linear: &Linear<'_>,
    output: GridMut<'_, f32>,
    scratch: &mut [u8],
) -> Result<(), Error> {
    Error::check_len("output row", linear.outputs(), output.columns())?;
    let rows = output.rows();
    let output = Output::residual(output, Addend::Output, None, None);
    run(npu, rows, input, linear, output, scratch)
}

/// The least VTCM that [`half_weights`] needs for rows of `inputs` values.
#[must_use]
pub fn half_weights_vtcm_bytes(inputs: usize) -> usize {
    Extent::new(inputs.div_ceil(SIDE), 1, Side::Fixed(0)).least_bytes() + ALIGN
}

/// `output = input x weights`, for FP16 weights in the layout that
/// [`dequant::to_tiles`](crate::dequant::to_tiles) writes. It needs no scratch.
///
/// # Errors
/// If the sizes disagree, VTCM is short, or a result overflows FP16.
pub fn half_weights(
    npu: &mut Npu<'_>,
    input: Grid<'_, Tile>,
    weights: Grid<'_, Tile>,
    output: GridMut<'_, Tile>,
) -> Result<(), Error> {
    Error::unless(
        weights.rows() > 0 && weights.columns() > 0,
        "the weights must not be empty",
    )?;
    Error::check_len("input row of tiles", weights.columns(), input.columns())?;
    Error::check_len("output row of tiles", weights.rows(), output.columns())?;
    Error::check_len("output column of tiles", input.rows(), output.rows())?;
    if input.rows() == 0 {
        return Ok(());
    }
    let extent = Extent::new(weights.columns(), weights.rows(), Side::Fixed(0));
    let operand = LeftOperand::new(input.rows() * SIDE, Tiled::new(input, 1));
    let output = Output::tiles(TiledMut::new(output, 1), Finish::Check);
    npu.scope(Operation::Gemm, |npu| {
        product::sweep(
            npu,
            extent,
            operand,
            output,
            &|threads, vtcm, columns, _| Panel::copy(threads, vtcm, weights.row_range(columns)),
        )
    })
}

fn run(
    npu: &mut Npu<'_>,
    rows: usize,
    input: Grid<'_, Tile>,
    linear: &Linear<'_>,
    output: Output<'_>,
    scratch: &mut [u8],
) -> Result<(), Error> {
    Error::check_len(
        "input row of tiles",
        linear.inputs() / SIDE,
        input.columns(),
    )?;
    Error::check_len("input column of tiles", rows.div_ceil(SIDE), input.rows())?;
    if rows == 0 {
        return Ok(());
    }
    let low_rank = Arena::new(scratch).take(input.rows().saturating_mul(linear.rank_tiles()))?;
    let product = Product {
        rows,
        layer_rows: rows,
        input: Tiled::new(input, 1),
        linear: *linear,
    };
    product.run(npu, Operation::Gemm, output, low_rank)
}
