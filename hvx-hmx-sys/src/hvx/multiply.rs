//! Integer products. A scalar operand is repeated along the vector.

use crate::model::lanes::{Int, at, both, build, build_pair, part, widen, zip};
use crate::{Pair, Vector};

#[inline(always)]
fn repeat(r: i32) -> Vector {
    build(|_| r)
}

#[inline(always)]
fn add_h(u: Vector, v: Vector) -> Vector {
    zip(u, v, i16::wrapping_add)
}

#[inline(always)]
fn add_w(u: Vector, v: Vector) -> Vector {
    zip(u, v, i32::wrapping_add)
}

/// The quarter of `p` that the top two bits of `selector` choose.
#[inline(always)]
fn quarter(p: i64, selector: u16) -> u16 {
    (p >> (16 * (selector >> 14))) as u16
}

/// One Horner step of a polynomial in four pieces.
#[inline(always)]
fn piecewise(x: Vector, u: Vector, step: impl Fn(i64, u16) -> i64) -> Vector {
    zip(x, u, |x: i16, u| {
        i16::saturate((step(x.into(), u) >> 16) as i32)
    })
}

instructions! { integer:
    /// The Q15 product, rounded.
    vh_vmpy_vhvh_s1_rnd_sat(u: Vector, v: Vector) -> Vector =
        zip(u, v, |a: i16, b: i16| i16::saturate((a.wide() * b.wide() + 0x4000) >> 15));
    /// Even lanes take the low half of `r`, odd lanes the high half.
    vh_vmpy_vhrh_s1_rnd_sat(u: Vector, r: i32) -> Vector = vh_vmpy_vhvh_s1_rnd_sat(u, repeat(r));
    vh_vmpy_vhrh_s1_sat(u: Vector, r: i32) -> Vector =
        zip(u, repeat(r), |a: i16, b: i16| i16::saturate((a.wide() * b.wide()) >> 15));

    vh_vmpyi_vhvh(u: Vector, v: Vector) -> Vector = zip(u, v, i16::wrapping_mul);
    vh_vmpyiacc_vhvhvh(x: Vector, u: Vector, v: Vector) -> Vector = add_h(x, vh_vmpyi_vhvh(u, v));
    vh_vmpyi_vhrb(u: Vector, r: i32) -> Vector =
        vh_vmpyi_vhvh(u, build(|_| r.to_le_bytes().map(|b| i16::from(b as i8))));
    vh_vmpyiacc_vhvhrb(x: Vector, u: Vector, r: i32) -> Vector = add_h(x, vh_vmpyi_vhrb(u, r));
    vw_vmpyi_vwrh(u: Vector, r: i32) -> Vector =
        build(|i| at::<i32>(&u, i).wrapping_mul(part::<i16>(r, i).into()));
    vw_vmpyie_vwvuh(u: Vector, v: Vector) -> Vector =
        zip(u, v, |a: i32, b: i32| a.wrapping_mul(b & 0xFFFF));
    vw_vmpye_vwvuh(u: Vector, v: Vector) -> Vector =
        zip(u, v, |a: i32, b: i32| ((a.wide() * (b & 0xFFFF).wide()) >> 16) as i32);
    vw_vmpyo_vwvh_s1_rnd_sat(u: Vector, v: Vector) -> Vector =
        zip(u, v, |a: i32, b: i32| i32::saturate((a.wide() * (b >> 16).wide() + 0x4000) >> 15));

    wh_vmpy_vbvb(u: Vector, v: Vector) -> Pair =
        widen(u, v, |a: i8, b: i8| i16::from(a) * i16::from(b));
    wh_vmpy_vubvb(u: Vector, v: Vector) -> Pair =
        widen(u, v, |a: u8, b: i8| i16::from(a) * i16::from(b));
    wh_vmpy_vubrb(u: Vector, r: i32) -> Pair = wh_vmpy_vubvb(u, repeat(r));
    wh_vmpyacc_whvubrb(x: Pair, u: Vector, r: i32) -> Pair = both(x, wh_vmpy_vubrb(u, r), add_h);
    ww_vmpy_vhvh(u: Vector, v: Vector) -> Pair = widen(u, v, |a: i16, b: i16| a.wide() * b.wide());
    ww_vmpy_vhrh(u: Vector, r: i32) -> Pair = ww_vmpy_vhvh(u, repeat(r));
    ww_vmpyacc_wwvhvh(x: Pair, u: Vector, v: Vector) -> Pair = both(x, ww_vmpy_vhvh(u, v), add_w);
    wuw_vmpy_vuhvuh(u: Vector, v: Vector) -> Pair =
        widen(u, v, |a: u16, b: u16| u32::from(a) * u32::from(b));

    vh_vdmpy_vubrb(u: Vector, r: i32) -> Vector = {
        let products = wh_vmpy_vubrb(u, r);
        add_h(products.lo, products.hi)
    };
    vw_vdmpy_vhvh_sat(u: Vector, v: Vector) -> Vector = {
        let products = ww_vmpy_vhvh(u, v);
        zip(products.lo, products.hi, i32::saturating_add)
    };
    vw_vdmpy_vhrh_sat(u: Vector, r: i32) -> Vector = vw_vdmpy_vhvh_sat(u, repeat(r));
    vw_vrmpy_vbvb(u: Vector, v: Vector) -> Vector = zip(u, v, |a: [i8; 4], b: [i8; 4]| {
        (0..4).map(|k| a[k].wide() * b[k].wide()).sum::<i32>()
    });
    ww_vmpa_whrb(u: Pair, r: i32) -> Pair = build_pair(|i, odd| {
        let term = |v, k| at::<[i16; 2]>(v, i)[odd].wide() * part::<i8>(r, 2 * odd + k).wide();
        term(&u.lo, 0) + term(&u.hi, 1)
    });

    /// The quarter of `p` that each lane's top two bits choose.
    vh_vlut4_vuhph(u: Vector, p: i64) -> Vector = build(|i| quarter(p, at(&u, i)));
    /// `(2 x u + (c << 15)) >> 16`, with `c` chosen as by [`vh_vlut4_vuhph`].
    vh_vmpa_vhvhvhph_sat(x: Vector, u: Vector, p: i64) -> Vector = piecewise(x, u, |x, u| {
        2 * x * i64::from(u as i16) + (i64::from(quarter(p, u) as i16) << 15)
    });
    /// `(x u + (c << 15)) >> 16`, with `c` chosen as by [`vh_vlut4_vuhph`].
    vh_vmpa_vhvhvuhpuh_sat(x: Vector, u: Vector, p: i64) -> Vector =
        piecewise(x, u, |x, u| x * i64::from(u) + (i64::from(quarter(p, u)) << 15));
    /// `(x u - (c << 15)) >> 16`, with `c` chosen as by [`vh_vlut4_vuhph`].
    vh_vmps_vhvhvuhpuh_sat(x: Vector, u: Vector, p: i64) -> Vector =
        piecewise(x, u, |x, u| x * i64::from(u) - (i64::from(quarter(p, u)) << 15));
}
