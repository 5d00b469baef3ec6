//! Makes HMX subtract each query's reference from its scores.
//!
//! HMX cuts its sum to about 15 bits before the scale and the output bias, so a large reference must
//! be taken off earlier. There are two ways, and in each the output bias takes what FP16 has rounded
//! away, so that a whole number is subtracted:
//!
//! | Way | Holds | Costs | For |
//! |---|---|---|---|
//! | The input bias | The reference over the scale, if FP16 reaches that far | Nothing | First attempts |
//! | A tile, added as a mask is | The reference in base e | A step for each tile of scores | Retries |
//!
//! With a head of 128 and its usual scale, the input bias reaches a score of 5,300. Beyond its reach
//! the output bias serves to find the peak, and every score block is retried.

use core::f32::consts::LOG2_E;

use half::f16;
use hvx_hmx_sys::{Bias, Tile, Vector, hvx};

use crate::lanes;

/// Safely under the largest FP16 number.
const LARGEST_INPUT_BIAS: f32 = 60000.0;

/// What HMX multiplies one way's FP16 number by, on its way into a score.
struct Factor {
    value: f32,
    /// FP16.
    inverse: u16,
}

impl Factor {
    fn new(value: f32) -> Self {
        let inverse = f16::from_f32(1.0 / value).to_bits();
        Self { value, inverse }
    }

    /// The FP16 number that comes nearest to adding `offset`.
    fn carry(&self, offset: Vector) -> Vector {
        lanes::half_mul(offset, Vector::splat_h(self.inverse))
    }
}

/// The constants of one call. References are integers that FP16 holds, in both halves of a word.
pub(super) struct Subtraction {
    /// FP16: from a dot product to a power of two.
    scale: u16,
    /// FP16: from a mask's value to a dot product.
    pub(super) gain: u16,
    of_input_bias: Factor,
    of_tile: Factor,
    /// The largest reference that the input bias holds.
    reach: i16,
}

impl Subtraction {
    /// `scale` leads from a dot product to a score in base e.
    pub(super) fn new(scale: f32) -> Self {
        let [scale, gain] = [scale * LOG2_E, 1.0 / scale].map(f16::from_f32);
        Self {
            scale: scale.to_bits(),
            gain: gain.to_bits(),
            of_input_bias: Factor::new(scale.to_f32()),
            of_tile: Factor::new(scale.to_f32() * gain.to_f32()),
            reach: (LARGEST_INPUT_BIAS * scale.to_f32()) as i16,
        }
    }

    /// Subtracts nothing.
    pub(super) fn of_zero(&self) -> Bias {
        Bias {
            low: Vector::splat_w(self.scale.into()),
            high: Vector::zero(),
        }
    }

    /// Subtracts `reference`, but only roughly where it is [out of reach](Self::excess).
    pub(super) fn by_input_bias(&self, reference: Vector) -> Bias {
        let offset = negated(reference);
        let reaches = hvx::q_vcmp_eq_vhvh(self.excess(reference), Vector::zero());
        let carried = self.of_input_bias.carry(hvx::v_vand_qv(reaches, offset));
        Bias {
            low: self.rest(offset, carried, &self.of_input_bias),
            high: hvx::vh_vshuffe_vhvh(carried, Vector::zero()),
        }
    }

    /// Subtracts `reference`, if `tile` is also added to the scores as a mask.
    pub(super) fn by_tile(&self, reference: Vector, tile: &mut Tile) -> Bias {
        let offset = negated(reference);
        let carried = self.of_tile.carry(offset);
        tile.0 = [carried; 16];
        Bias {
            low: self.rest(offset, carried, &self.of_tile),
            high: Vector::zero(),
        }
    }

    /// How far `reference` lies beyond the input bias's reach, or zero.
    pub(super) fn excess(&self, reference: Vector) -> Vector {
        let beyond = hvx::vh_vsub_vhvh(size(reference), hvx::vh_vsplat_r(self.reach.into()));
        hvx::vh_vmax_vhvh(beyond, Vector::zero())
    }

    /// The scale, and as the output bias what `carried` leaves of `offset`.
    fn rest(&self, offset: Vector, carried: Vector, factor: &Factor) -> Vector {
        let added = lanes::mul(lanes::widen(carried)[0], Vector::splat_sf(factor.value));
        let rest = lanes::narrow([lanes::sub(lanes::widen(offset)[0], added), Vector::zero()]);
        hvx::vh_vshuffe_vhvh(rest, Vector::splat_h(self.scale))
    }
}

/// The magnitudes of 16-bit integers.
pub(super) fn size(values: Vector) -> Vector {
    hvx::vh_vmax_vhvh(values, hvx::vh_vsub_vhvh(Vector::zero(), values))
}

/// As FP16.
fn negated(reference: Vector) -> Vector {
    hvx::vhf_equals_vh(hvx::vh_vsub_vhvh(Vector::zero(), reference))
}
