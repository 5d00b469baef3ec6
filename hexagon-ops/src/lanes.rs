//! Arithmetic on whole vectors. Every function returns IEEE values, so no qfloat outlives it.

use hvx_hmx_sys::{Pair, Qf32, Qf32Pair, Vector, hvx};

/// FP32 lanes of a vector.
pub(crate) const WORDS: usize = size_of::<Vector>() / size_of::<f32>();
/// The bits of 1 in FP16.
pub(crate) const HALF_ONE: u16 = 0x3C00;

/// Zero, for filling memory. The compiler would turn a constant into a call to `memset`, which
/// stores a word at a time and which the cost model does not see.
#[inline(always)]
pub(crate) fn opaque_zero() -> Vector {
    core::hint::black_box(Vector::zero())
}

#[inline(always)]
pub(crate) fn add(a: Vector, b: Vector) -> Vector {
    hvx::vsf_equals_vqf32(hvx::vqf32_vadd_vsfvsf(a, b))
}

#[inline(always)]
pub(crate) fn sub(a: Vector, b: Vector) -> Vector {
    hvx::vsf_equals_vqf32(hvx::vqf32_vsub_vsfvsf(a, b))
}

#[inline(always)]
pub(crate) fn mul(a: Vector, b: Vector) -> Vector {
    hvx::vsf_equals_vqf32(hvx::vqf32_vmpy_vsfvsf(a, b))
}

/// `a * b + c`.
#[inline(always)]
pub(crate) fn mul_add(a: Vector, b: Vector, c: Vector) -> Vector {
    hvx::vsf_equals_vqf32(hvx::vqf32_vadd_vqf32vsf(hvx::vqf32_vmpy_vsfvsf(a, b), c))
}

#[inline(always)]
pub(crate) fn add_three(a: Vector, b: Vector, c: Vector) -> Vector {
    hvx::vsf_equals_vqf32(hvx::vqf32_vadd_vqf32vsf(hvx::vqf32_vadd_vsfvsf(a, b), c))
}

/// `a * a + b * b + sum`.
#[inline(always)]
pub(crate) fn add_squares([a, b]: [Vector; 2], sum: Vector) -> Vector {
    let (a, b) = (hvx::vqf32_vmpy_vsfvsf(a, a), hvx::vqf32_vmpy_vsfvsf(b, b));
    add_products(a, b, sum)
}

/// As [`add_squares`], from two vectors of a tile to the sums of their two rows.
#[inline(always)]
pub(crate) fn add_half_squares([a, b]: [Vector; 2], [even, odd]: [Vector; 2]) -> [Vector; 2] {
    let (a, b) = (hvx::wqf32_vmpy_vhfvhf(a, a), hvx::wqf32_vmpy_vhfvhf(b, b));
    [
        add_products(a.lo(), b.lo(), even),
        add_products(a.hi(), b.hi(), odd),
    ]
}

/// As [`wide_mul`], plus an FP32 row for the even lanes and one for the odd lanes.
#[inline(always)]
pub(crate) fn wide_mul_add(a: Vector, b: Vector, [even, odd]: [Vector; 2]) -> [Vector; 2] {
    let products = hvx::wqf32_vmpy_vhfvhf(a, b);
    [
        hvx::vsf_equals_vqf32(hvx::vqf32_vadd_vqf32vsf(products.lo(), even)),
        hvx::vsf_equals_vqf32(hvx::vqf32_vadd_vqf32vsf(products.hi(), odd)),
    ]
}

#[inline(always)]
fn add_products(a: Qf32, b: Qf32, sum: Vector) -> Vector {
    let both = hvx::vqf32_vadd_vqf32vqf32(a, b);
    hvx::vsf_equals_vqf32(hvx::vqf32_vadd_vqf32vsf(both, sum))
}

/// FP32 magnitudes, which order as integers do, with NaN above infinity.
#[inline(always)]
pub(crate) fn magnitudes(values: Vector) -> Vector {
    hvx::v_vand_vv(values, Vector::splat_w(0x7FFF_FFFF))
}

/// As [`magnitudes`], for FP16.
#[inline(always)]
pub(crate) fn half_magnitudes(values: Vector) -> Vector {
    hvx::v_vand_vv(values, Vector::splat_h(0x7FFF))
}

/// Two FP32 rows as the FP16 vector of a tile. For the same row twice, use [`narrow_twice`].
#[inline(always)]
pub(crate) fn narrow(rows: [Vector; 2]) -> Vector {
    // Adding zero would do too, but sums share a unit with the conversion.
    narrow_mul(rows, Vector::splat_sf(1.0))
}

/// One FP32 row as both rows of a tile's vector. [`narrow`] would make the compiler copy a qfloat.
#[inline(always)]
pub(crate) fn narrow_twice(row: Vector) -> Vector {
    twice(narrow([row, Vector::zero()]))
}

/// The low half of each word, in both its halves.
#[inline(always)]
pub(crate) fn twice(words: Vector) -> Vector {
    hvx::vh_vshuffe_vhvh(words, words)
}

/// `a * b + c` for each of two FP32 rows, as the FP16 vector of a tile.
#[inline(always)]
pub(crate) fn narrow_mul_add(a: [Vector; 2], b: Vector, c: Vector) -> Vector {
    let even = hvx::vqf32_vadd_vqf32vsf(hvx::vqf32_vmpy_vsfvsf(a[0], b), c);
    let odd = hvx::vqf32_vadd_vqf32vsf(hvx::vqf32_vmpy_vsfvsf(a[1], b), c);
    hvx::vhf_equals_wqf32(Qf32Pair::new(even, odd))
}

/// `a * b` for each of two FP32 rows, as the FP16 vector of a tile.
#[inline(always)]
pub(crate) fn narrow_mul(a: [Vector; 2], b: Vector) -> Vector {
    let even = hvx::vqf32_vmpy_vsfvsf(a[0], b);
    let odd = hvx::vqf32_vmpy_vsfvsf(a[1], b);
    hvx::vhf_equals_wqf32(Qf32Pair::new(even, odd))
}

/// The vector of a tile as two FP32 rows.
#[inline(always)]
pub(crate) fn widen(pair: Vector) -> [Vector; 2] {
    wide_mul(pair, Vector::splat_h(HALF_ONE))
}

/// FP32 products of FP16 values: the even lanes', then the odd lanes'.
#[inline(always)]
pub(crate) fn wide_mul(a: Vector, b: Vector) -> [Vector; 2] {
    let products = hvx::wqf32_vmpy_vhfvhf(a, b);
    [
        hvx::vsf_equals_vqf32(products.lo()),
        hvx::vsf_equals_vqf32(products.hi()),
    ]
}

/// FP16 products, rounded once. A qf16 product would lose another bit.
#[inline(always)]
pub(crate) fn half_mul(a: Vector, b: Vector) -> Vector {
    hvx::vhf_equals_wqf32(hvx::wqf32_vmpy_vhfvhf(a, b))
}

/// The larger of `peak` and the FP32 magnitudes of both `rows`.
#[inline(always)]
pub(crate) fn peak_of(peak: Vector, [even, odd]: [Vector; 2]) -> Vector {
    hvx::vw_vmax_vwvw(peak, hvx::vw_vmax_vwvw(magnitudes(even), magnitudes(odd)))
}

/// The larger of `peak` and the FP16 magnitudes of `values`.
#[inline(always)]
pub(crate) fn half_peak_of(peak: Vector, values: Vector) -> Vector {
    hvx::vh_vmax_vhvh(peak, half_magnitudes(values))
}

/// `vshuff` on two vectors, low one first.
#[inline(always)]
pub(crate) fn shuffle([low, high]: [Vector; 2], control: i32) -> [Vector; 2] {
    let Pair { lo, hi } = hvx::w_vshuff_vvr(high, low, control);
    [lo, hi]
}

/// The inverse of [`shuffle`].
#[inline(always)]
pub(crate) fn deal([low, high]: [Vector; 2], control: i32) -> [Vector; 2] {
    let Pair { lo, hi } = hvx::w_vdeal_vvr(high, low, control);
    [lo, hi]
}

/// The sum of all FP32 lanes, in every lane.
#[inline(always)]
pub(crate) fn total(mut values: Vector) -> Vector {
    for bytes in [64, 32, 16, 8, 4] {
        values = add(values, hvx::v_vror_vr(values, bytes));
    }
    values
}

/// The largest of all 32-bit integer lanes, in every lane.
#[inline(always)]
pub(crate) fn largest(mut values: Vector) -> Vector {
    for bytes in [64, 32, 16, 8, 4] {
        values = hvx::vw_vmax_vwvw(values, hvx::v_vror_vr(values, bytes));
    }
    values
}

/// One over positive FP32 values.
#[inline(always)]
pub(crate) fn inverse(values: Vector) -> Vector {
    // Mirroring the bits is within 12.5%, and each Newton iteration squares the error.
    let mut inverse = hvx::vw_vsub_vwvw(Vector::splat_w(0x7F00_0000), values);
    for _ in 0..3 {
        inverse = mul(inverse, sub(Vector::splat_sf(2.0), mul(values, inverse)));
    }
    inverse
}

/// One over the square root of positive FP32 values, within 1e-5.
#[inline(always)]
pub(crate) fn inverse_root(values: Vector) -> Vector {
    // Halving the exponent is within 3.5%, and each Newton iteration squares the error.
    let mut root = hvx::vw_vsub_vwvw(Vector::splat_w(0x5F37_5A86), hvx::vuw_vlsr_vuwr(values, 1));
    let minus_half = mul(values, Vector::splat_sf(-0.5));
    for _ in 0..2 {
        let correction = mul_add(mul(minus_half, root), root, Vector::splat_sf(1.5));
        root = mul(root, correction);
    }
    root
}
