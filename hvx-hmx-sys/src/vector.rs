//! HVX registers that hold plain bits.

use core::fmt;

use bytemuck::{Pod, Zeroable};
use half::f16;
use static_assertions::const_assert_eq;

use crate::hvx;

#[cfg(target_feature = "hvx")]
type Bits = core::arch::hexagon::v128::HvxVector;

#[cfg(not(target_feature = "hvx"))]
#[derive(Clone, Copy)]
#[repr(C, align(128))]
pub(crate) struct Bits([u8; 128]);

/// One HVX register. Lane 0 is at the lowest address.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Vector(pub(crate) Bits);

const_assert_eq!(size_of::<Vector>(), 128);
const_assert_eq!(align_of::<Vector>(), 128);

// SAFETY: a vector is 128 bytes with no padding, and any bits are valid.
unsafe impl Zeroable for Vector {}
// SAFETY: as above.
unsafe impl Pod for Vector {}

impl Vector {
    /// Bytes in a vector.
    pub const BYTES: usize = 128;

    /// All bits clear.
    #[inline(always)]
    pub const fn zero() -> Self {
        bytemuck::zeroed()
    }

    /// A constant, from an array of 128 bytes' worth of lanes.
    #[inline(always)]
    pub const fn from_lanes<T: Pod, const N: usize>(lanes: [T; N]) -> Self {
        const { assert!(size_of::<[T; N]>() == Self::BYTES) };
        // SAFETY: the sizes are equal, and both types are plain data.
        unsafe { core::mem::transmute_copy(&lanes) }
    }

    /// The lanes, in memory. Scalar access to VTCM is very slow on silicon.
    #[inline(always)]
    pub fn lanes<T: Pod>(&self) -> &[T] {
        bytemuck::cast_slice(core::slice::from_ref(self))
    }

    /// As [`Vector::lanes`].
    #[inline(always)]
    pub fn lanes_mut<T: Pod>(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(core::slice::from_mut(self))
    }

    /// `bits` in each of 64 lanes.
    #[inline(always)]
    pub fn splat_h(bits: u16) -> Self {
        hvx::vh_vsplat_r(bits.into())
    }

    /// `bits` in each of 32 lanes.
    #[inline(always)]
    pub fn splat_w(bits: u32) -> Self {
        hvx::v_vsplat_r(bits.cast_signed())
    }

    /// `value`, rounded to FP16, in each of 64 lanes.
    #[inline(always)]
    pub fn splat_hf(value: f32) -> Self {
        Self::splat_h(f16::from_f32_const(value).to_bits())
    }

    /// `value` in each of 32 lanes.
    #[inline(always)]
    pub fn splat_sf(value: f32) -> Self {
        Self::splat_w(value.to_bits())
    }
}

impl Default for Vector {
    #[inline(always)]
    fn default() -> Self {
        Self::zero()
    }
}

impl PartialEq for Vector {
    fn eq(&self, other: &Self) -> bool {
        self.lanes::<u32>() == other.lanes::<u32>()
    }
}

impl Eq for Vector {}

impl fmt::Debug for Vector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:04x?}", self.lanes::<u16>())
    }
}

/// Two registers. Most widening instructions put even lanes in `lo` and odd lanes in `hi`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Pair {
    /// The even register.
    pub lo: Vector,
    /// The odd register.
    pub hi: Vector,
}

/// A predicate register: one bit for each byte of a vector, kept here as a byte of 0 or 255.
#[derive(Clone, Copy)]
pub struct Pred(pub(crate) Vector);
