//! Failures that jobs notice. HMX and HVX raise no exception, so the kernels look for themselves.

use core::sync::atomic::{AtomicU32, Ordering::Relaxed};

use hvx_hmx_sys::{Tile, Vector, count, hot, hvx};

use crate::{Error, Operation, lanes};

const OVERFLOW: u32 = 1;
const NOT_FINITE: u32 = 2;

/// The bits of 65,504, where HMX saturates.
const HALF_LIMIT: u16 = 0x7BFF;
const HALF_INFINITY: u16 = 0x7C00;
const HALF_NAN: u16 = 0x7C01;
const NARROW_LIMIT: u32 = 65_504_f32.to_bits();
/// The bits of 2^56. A row of smaller values has a finite sum of squares.
const FLOAT_LIMIT: u32 = (127 + 56) << 23;

/// The largest magnitudes that a job has seen. Reading a vector back is slow, so a job checks once.
pub(crate) struct Peaks {
    pub(crate) halves: Vector,
    pub(crate) floats: Vector,
}

/// What has gone wrong since the last [`Fault::take`].
#[derive(Default)]
pub(crate) struct Fault(AtomicU32);

impl Fault {
    /// Runs `job`, and checks what it saw.
    #[inline]
    pub(crate) fn watch(&self, job: impl FnOnce(&mut Peaks)) {
        let zero = lanes::opaque_zero();
        let mut peaks = Peaks {
            halves: zero,
            floats: zero,
        };
        job(&mut peaks);
        self.check_halves(peaks.halves);
        self.check_floats(peaks.floats);
    }

    /// Notes an overflow if any of these FP16 magnitudes is 65,504 or more.
    #[inline]
    pub(crate) fn check_halves(&self, magnitudes: Vector) {
        self.raise_if(is_saturated(magnitudes), OVERFLOW);
    }

    /// As [`Fault::check_halves`], but tells a NaN from an overflow.
    #[inline]
    pub(crate) fn check_input(&self, magnitudes: Vector) {
        self.check_halves(magnitudes);
        self.raise_if(half_reaches(magnitudes, HALF_NAN), NOT_FINITE);
    }

    /// Notes any of these FP16 magnitudes that is not finite.
    #[inline]
    pub(crate) fn check_finite_halves(&self, magnitudes: Vector) {
        self.raise_if(half_reaches(magnitudes, HALF_INFINITY), NOT_FINITE);
    }

    /// Notes an overflow if any of these FP32 values is `limit`, which is positive, or more.
    #[inline]
    pub(crate) fn check_below(&self, values: Vector, limit: f32) {
        let positive = hvx::vw_vmax_vwvw(values, Vector::zero());
        self.raise_if(reaches(positive, limit.to_bits()), OVERFLOW);
    }

    /// Notes an overflow if HMX saturated any value of `tiles`.
    #[inline(never)]
    pub(crate) fn check_tiles(&self, tiles: &[Tile]) {
        let mut peaks = [Vector::zero(); 2];
        for eight in hot!(512, bytemuck::cast_slice::<Tile, [Vector; 8]>(tiles)) {
            for (at, &vector) in eight.iter().enumerate() {
                peaks[at % 2] = hvx::vh_vmax_vhvh(peaks[at % 2], lanes::half_magnitudes(vector));
            }
        }
        self.check_halves(hvx::vh_vmax_vhvh(peaks[0], peaks[1]));
    }

    /// Notes any of these FP32 magnitudes that is not finite, or too large to square.
    #[inline]
    pub(crate) fn check_floats(&self, magnitudes: Vector) {
        self.raise_if(reaches(magnitudes, FLOAT_LIMIT), NOT_FINITE);
    }

    /// Notes an overflow if any of these FP32 values would be 65,504 or more in FP16, and says
    /// whether it did.
    #[inline]
    pub(crate) fn check_as_halves(&self, values: Vector) -> bool {
        let overflows = reaches(lanes::magnitudes(values), NARROW_LIMIT);
        self.raise_if(overflows, OVERFLOW);
        overflows
    }

    pub(crate) fn overflow(&self) {
        self.raise_if(true, OVERFLOW);
    }

    pub(crate) fn not_finite(&self) {
        self.raise_if(true, NOT_FINITE);
    }

    /// Clears the faults, and reports the one that may have caused the others.
    pub(crate) fn take(&self, operation: Operation) -> Result<(), Error> {
        match self.0.swap(0, Relaxed) {
            0 => Ok(()),
            OVERFLOW => Err(Error::Overflow(operation)),
            _ => Err(Error::NotFinite(operation)),
        }
    }

    fn raise_if(&self, holds: bool, fault: u32) {
        if holds && !count::is_dry() {
            self.0.fetch_or(fault, Relaxed);
        }
    }
}

/// Whether any of these FP16 magnitudes is 65,504 or more.
#[inline(always)]
pub(crate) fn is_saturated(magnitudes: Vector) -> bool {
    half_reaches(magnitudes, HALF_LIMIT)
}

/// Whether any magnitude is `limit` or more: only then does the sum carry into its top bit.
#[inline(always)]
fn reaches(magnitudes: Vector, limit: u32) -> bool {
    let sums = hvx::vw_vadd_vwvw(magnitudes, Vector::splat_w(0x8000_0000 - limit));
    any_bits(sums) & 0x8000_0000 != 0
}

#[inline(always)]
fn half_reaches(magnitudes: Vector, limit: u16) -> bool {
    let sums = hvx::vh_vadd_vhvh(magnitudes, Vector::splat_h(0x8000 - limit));
    any_bits(sums) & 0x8000_8000 != 0
}

/// The bits that are set in any word.
#[inline(always)]
pub(crate) fn any_bits(mut words: Vector) -> u32 {
    for bytes in [64, 32, 16, 8, 4] {
        words = hvx::v_vor_vv(words, hvx::v_vror_vr(words, bytes));
    }
    hvx::r_vextract_vr(words, 0).cast_unsigned()
}
