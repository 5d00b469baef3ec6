//! INT8 weight tiles to the FP16 tiles that HMX reads.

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
pub(crate) const LEVELS: usize = PAIRS / 2;
/// Tiles in a job.
const UNIT: usize = 64;
/// Column tiles whose scales are in VTCM at once.
const COLUMNS: usize = 512;

/// The least VTCM that [`to_tiles`] needs.
pub const VTCM_BYTES: usize = map::vtcm_bytes(UNIT * (LEVELS + PAIRS) * size_of::<Vector>())
    + (COLUMNS + 1) * size_of::<Vector>();

/// Multiplies each level of `weights` by its output's scale.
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
    Error::check_len(
        "output row of tiles",
        weights.inputs / SIDE,
        output.columns(),
    )?;
    Error::check_len(
        "output column of tiles",
        weights.outputs / SIDE,
        output.rows(),
    )?;
    npu.scope(Operation::Dequant, |npu| {
        for columns in pieces(output.rows(), COLUMNS) {
            let (team, mut vtcm) = npu.parts();
            let part = linear
                .outputs_in(columns.start * SIDE..columns.end * SIDE)
                .base;
            let scales = Parameter::Plain(part.scales).stage(&team, &mut vtcm)?;
            let fault = team.fault();
            for depth in pieces(output.columns(), UNIT) {
                let from = part
                    .inputs_in(&(depth.start * SIDE..depth.end * SIDE))
                    .levels
                    .cast();
                let to = output.reborrow().part(columns.clone(), depth).cast();
                Map {
                    from,
                    to,
                    heights: [1; 2],
                }
                .run(&team, vtcm.lend(), |column, from, to| {
                    fault.check_floats(lanes::magnitudes(scales[column]));
                    fault.check_as_halves(lanes::mul(scales[column], Vector::splat_sf(128.0)));
                    dequantise(
                        from.row(0),
                        &Multiplier::new(scales[column]),
                        to.into_row(0),
                    );
                })?;
            }
        }
        Ok(())
    })
}

/// A column tile's scales, each as a power of two and an FP16 factor, in the lanes of a tile.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Multiplier {
    /// Taken from a level's exponent field.
    lower: Vector,
    factor: Vector,
}

impl Multiplier {
    /// A small scale borrows 2^7 from the level, so it is a normal FP16 number if any product is.
    #[inline(always)]
    pub(crate) fn new(scales: Vector) -> Self {
        let small = hvx::vw_vasr_vwr(
            hvx::vw_vsub_vwvw(lanes::magnitudes(scales), Vector::splat_sf(1.0)),
            31,
        );
        let raised = hvx::vw_vadd_vwvw(scales, hvx::v_vand_vv(small, Vector::splat_w(7 << 23)));
        Self {
            lower: hvx::v_vand_vv(small, Vector::splat_h(7 << 10)),
            factor: lanes::narrow_twice(raised),
        }
    }
}

/// Whole tiles. A vector of `levels` holds four inputs of each column, and one of `weights` two.
#[inline(never)]
pub(crate) fn dequantise(levels: &[Vector], multiplier: &Multiplier, weights: &mut [Vector]) {
    let Multiplier { lower, factor } = *multiplier;
    let tiles = levels.as_chunks::<LEVELS>().0.iter();
    for (levels, weights) in hot!(1024, tiles.zip(weights.as_chunks_mut::<PAIRS>().0)) {
        for (&levels, weights) in levels.iter().zip(weights.as_chunks_mut::<2>().0) {
            // Saturation keeps a zero.
            let scale = |levels| {
                lanes::half_mul(
                    hvx::vuh_vsub_vuhvuh_sat(hvx::vhf_equals_vh(levels), lower),
                    factor,
                )
            };
            // `vunpack` would do for the last two steps, but the conversions keep its unit busy.
            let levels = hvx::wh_vsxt_vb(hvx::vb_vshuff_vb(hvx::vh_vdeal_vh(levels)));
            *weights = [scale(levels.lo), scale(levels.hi)];
        }
    }
}
