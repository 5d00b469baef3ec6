//! INT8 weight tiles to the FP16 tiles that HMX reads.
//!
//! Each INT8 value is widened to 16 bits, converted to FP16, which is exact, and multiplied by its
//! column's scale. A small scale is raised first, since it would lose bits as an FP16 subnormal.

use bytemuck::{Pod, Zeroable};
use heterovdiff_layout::QuantMatrix;
use hvx_hmx_sys::{Tile, Vector, hot, hvx};

use crate::gemm::Linear;
use crate::lanes;
use crate::map::{self, Map};
use crate::parameter::Parameter;
use crate::pipeline::pieces;
use crate::tiled::{PAIRS, SIDE};
use crate::{Error, GridMut, Npu, Operation};

/// Vectors of an INT8 tile.
pub(crate) const INT8_VECTORS: usize = PAIRS / 2;
/// Tiles in a job.
const UNIT: usize = 64;
/// Column tiles whose scales are in VTCM at once.
const COLUMNS: usize = 512;

/// The least VTCM that [`to_tiles`] needs.
pub const VTCM_BYTES: usize = map::vtcm_bytes(UNIT * (INT8_VECTORS + PAIRS) * size_of::<Vector>())
    + (COLUMNS + 1) * size_of::<Vector>();

/// Multiplies each INT8 value of `weights` by its output's scale.
///
/// | | |
/// |---|---|
/// | Layout | `output` is `[outputs / 32][inputs / 32]` tiles. Each has a row for each input and a column for each output |
/// | Alignment | That of the element types |
/// | Scratch | None, and [`VTCM_BYTES`] of VTCM |
/// | Error | 0.2% where the product is a normal FP16 number, and 2^-23 below that |
///
/// # Errors
/// If the sizes disagree, VTCM is short, or 128 times a scale is not a finite FP16 number.
pub fn to_tiles(
    npu: &mut Npu<'_>,
    weights: QuantMatrix<'_>,
    mut output: GridMut<'_, Tile>,
) -> Result<(), Error> {
    let linear = Linear::new(weights)?;
    let (across, down) = (weights.inputs / SIDE, weights.outputs / SIDE);
    Error::check_len("output row of tiles", across, output.columns())?;
    Error::check_len("output column of tiles", down, output.rows())?;
    npu.scope(Operation::Dequant, |npu| {
        for columns in pieces(output.rows(), COLUMNS) {
            let (threads, mut vtcm) = npu.parts();
            let part = linear
                .outputs_in(columns.start * SIDE..columns.end * SIDE)
                .base;
            let scales = Parameter::Plain(part.scales).stage(&threads, &mut vtcm)?;
            let fault = threads.fault();
            for depth in pieces(output.columns(), UNIT) {
                let from = part.inputs_in(&(depth.start * SIDE..depth.end * SIDE));
                let to = output.reborrow().part(columns.clone(), depth);
                Map::new(from.int8, to, [1; 2]).run(
                    &threads,
                    vtcm.lend(),
                    |column, from, to| {
                        fault.check_floats(lanes::magnitudes(scales[column]));
                        fault.check_as_halves(lanes::mul(scales[column], Vector::splat_sf(128.0)));
                        let multiplier = Multiplier::new(scales[column]);
                        dequantise(from.row(0), &multiplier, to.into_row(0));
                    },
                )?;
            }
        }
        Ok(())
    })
}

/// A column tile's scales, each as a power of two and an FP16 factor, in the lanes of a tile.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Multiplier {
    /// Taken from the exponent field of each INT8 value, once that is FP16.
    lower: Vector,
    factor: Vector,
}

impl Multiplier {
    /// A scale under 1 is raised by 2^7, and the values lowered by as much. No value exceeds 2^7,
    /// so the factor is then a normal FP16 number if any product is.
    #[inline(always)]
    pub(crate) fn new(scales: Vector) -> Self {
        let excess = hvx::vw_vsub_vwvw(lanes::magnitudes(scales), Vector::splat_sf(1.0));
        let small = hvx::vw_vasr_vwr(excess, 31);
        let raised = hvx::vw_vadd_vwvw(scales, hvx::v_vand_vv(small, Vector::splat_w(7 << 23)));
        Self {
            lower: hvx::v_vand_vv(small, Vector::splat_h(7 << 10)),
            factor: lanes::narrow_twice(raised),
        }
    }
}

/// Whole tiles. A vector of `int8` holds four inputs of each column, and one of `weights` two.
#[inline(never)]
pub(crate) fn dequantise(int8: &[Vector], multiplier: &Multiplier, weights: &mut [Vector]) {
    let Multiplier { lower, factor } = *multiplier;
    let tiles = int8.as_chunks::<INT8_VECTORS>().0.iter();
    for (int8, weights) in hot!(1024, tiles.zip(weights.as_chunks_mut::<PAIRS>().0)) {
        for (&int8, weights) in int8.iter().zip(weights.as_chunks_mut::<2>().0) {
            // Saturation keeps a zero.
            let lowered = |int8| hvx::vuh_vsub_vuhvuh_sat(hvx::vhf_equals_vh(int8), lower);
            let scale = |int8| lanes::half_mul(lowered(int8), factor);
            // Separates the two pairs of inputs, and widens each. `vunpack` would do for the last
            // two instructions, but the conversions keep its unit busy.
            let int8 = hvx::wh_vsxt_vb(hvx::vb_vshuff_vb(hvx::vh_vdeal_vh(int8)));
            *weights = [scale(int8.lo), scale(int8.hi)];
        }
    }
}
