//! The lane patterns that instructions share.

use bytemuck::Pod;

use crate::{Pair, Pred, Vector};

/// An integer lane.
pub(crate) trait Int: Pod + Ord {
    /// Holds any sum of two lanes, and any product of narrower ones.
    type Wide;

    fn wide(self) -> Self::Wide;
    fn saturate(wide: Self::Wide) -> Self;
}

macro_rules! int {
    ($($lane:ty => $wide:ty),*) => {$(
        impl Int for $lane {
            type Wide = $wide;

            #[inline(always)]
            fn wide(self) -> $wide {
                self.into()
            }

            #[inline(always)]
            fn saturate(wide: $wide) -> Self {
                wide.max(Self::MIN.into()).min(Self::MAX.into()) as Self
            }
        }
    )*};
}

int!(i8 => i32, u8 => i32, i16 => i32, u16 => i32, i32 => i64, u32 => i64);

/// Lanes of `T` in a vector.
pub(crate) const fn count<T>() -> usize {
    Vector::BYTES / size_of::<T>()
}

#[inline(always)]
pub(crate) fn at<T: Pod>(vector: &Vector, lane: usize) -> T {
    const { assert!(Vector::BYTES.is_multiple_of(size_of::<T>())) };
    // SAFETY: the index wraps inside the vector, whose alignment suits any lane.
    unsafe { *(&raw const *vector).cast::<T>().add(lane % count::<T>()) }
}

/// Element `index` of a scalar that is repeated along a vector.
#[inline(always)]
pub(crate) fn part<T: Pod>(scalar: i32, index: usize) -> T {
    bytemuck::cast_slice(&[scalar])[index % (4 / size_of::<T>())]
}

#[inline(always)]
pub(crate) fn build<T: Pod>(lane: impl Fn(usize) -> T) -> Vector {
    let mut out = Vector::zero();
    for index in 0..count::<T>() {
        // SAFETY: as in `at`.
        unsafe { *(&raw mut out).cast::<T>().add(index) = lane(index) };
    }
    out
}

/// Lane `i` of `lo` is `lane(i, 0)`, and of `hi` is `lane(i, 1)`.
#[inline(always)]
pub(crate) fn build_pair<T: Pod>(lane: impl Fn(usize, usize) -> T) -> Pair {
    Pair {
        lo: build(
            #[inline(always)]
            |i| lane(i, 0),
        ),
        hi: build(
            #[inline(always)]
            |i| lane(i, 1),
        ),
    }
}

#[inline(always)]
pub(crate) fn map<A: Pod, T: Pod>(u: Vector, f: impl Fn(A) -> T) -> Vector {
    build(|i| f(at(&u, i)))
}

#[inline(always)]
pub(crate) fn zip<A: Pod, B: Pod, T: Pod>(u: Vector, v: Vector, f: impl Fn(A, B) -> T) -> Vector {
    build(|i| f(at(&u, i), at(&v, i)))
}

#[inline(always)]
pub(crate) fn both(u: Pair, v: Pair, f: impl Fn(Vector, Vector) -> Vector) -> Pair {
    Pair {
        lo: f(u.lo, v.lo),
        hi: f(u.hi, v.hi),
    }
}

/// Even lanes go to `lo`, odd lanes to `hi`.
#[inline(always)]
pub(crate) fn widen<A: Pod, B: Pod, T: Pod>(u: Vector, v: Vector, f: impl Fn(A, B) -> T) -> Pair {
    build_pair(|i, odd| f(at::<[A; 2]>(&u, i)[odd], at::<[B; 2]>(&v, i)[odd]))
}

/// `v` gives the even lanes, `u` the odd ones.
#[inline(always)]
pub(crate) fn narrow<A: Pod, T: Pod>(u: Vector, v: Vector, f: impl Fn(A) -> T) -> Vector {
    build(|i| [f(at(&v, i)), f(at(&u, i))])
}

/// `v` gives the first half, `u` the second.
#[inline(always)]
pub(crate) fn pack<A: Pod, T: Pod>(u: Vector, v: Vector, f: impl Fn(A) -> T) -> Vector {
    let mut out = Vector::zero();
    let (first, second) = out.lanes_mut::<T>().split_at_mut(count::<A>());
    for i in 0..count::<A>() {
        (first[i], second[i]) = (f(at(&v, i)), f(at(&u, i)));
    }
    out
}

/// The first half goes to `lo`, the second to `hi`.
#[inline(always)]
pub(crate) fn unpack<A: Pod, T: Pod + From<A>>(u: Vector) -> Pair {
    build_pair(|i, half| T::from(at(&u, half * count::<T>() + i)))
}

#[inline(always)]
pub(crate) fn compare<T: Pod>(u: Vector, v: Vector, f: impl Fn(T, T) -> bool) -> Pred {
    let ones: T = at(&Vector::from_lanes([u8::MAX; 128]), 0);
    Pred(zip(u, v, |a, b| if f(a, b) { ones } else { T::zeroed() }))
}

/// Shifts right, rounding half up.
#[inline(always)]
pub(crate) fn round_shift(value: i64, bits: i32) -> i64 {
    (value + ((1 << bits) >> 1)) >> bits
}
