//! Integer sums, differences, averages and extremes.

use crate::model::lanes::{Int, both, map, widen, zip};
use crate::{Pair, Vector};

instructions! { integer:
    vb_vadd_vbvb(u: Vector, v: Vector) -> Vector = zip(u, v, i8::wrapping_add);
    vh_vadd_vhvh(u: Vector, v: Vector) -> Vector = zip(u, v, i16::wrapping_add);
    vw_vadd_vwvw(u: Vector, v: Vector) -> Vector = zip(u, v, i32::wrapping_add);
    vh_vadd_vhvh_sat(u: Vector, v: Vector) -> Vector = zip(u, v, i16::saturating_add);
    vw_vadd_vwvw_sat(u: Vector, v: Vector) -> Vector = zip(u, v, i32::saturating_add);
    vub_vadd_vubvub_sat(u: Vector, v: Vector) -> Vector = zip(u, v, u8::saturating_add);
    vuh_vadd_vuhvuh_sat(u: Vector, v: Vector) -> Vector = zip(u, v, u16::saturating_add);
    wh_vadd_whwh(u: Pair, v: Pair) -> Pair = both(u, v, vh_vadd_vhvh);
    ww_vadd_wwww(u: Pair, v: Pair) -> Pair = both(u, v, vw_vadd_vwvw);
    ww_vadd_vhvh(u: Vector, v: Vector) -> Pair = widen(u, v, |a: i16, b: i16| a.wide() + b.wide());
    ww_vadd_vuhvuh(u: Vector, v: Vector) -> Pair =
        widen(u, v, |a: u16, b: u16| a.wide() + b.wide());
    ww_vaddacc_wwvuhvuh(x: Pair, u: Vector, v: Vector) -> Pair =
        ww_vadd_wwww(x, ww_vadd_vuhvuh(u, v));

    vb_vsub_vbvb(u: Vector, v: Vector) -> Vector = zip(u, v, i8::wrapping_sub);
    vh_vsub_vhvh(u: Vector, v: Vector) -> Vector = zip(u, v, i16::wrapping_sub);
    vw_vsub_vwvw(u: Vector, v: Vector) -> Vector = zip(u, v, i32::wrapping_sub);
    vh_vsub_vhvh_sat(u: Vector, v: Vector) -> Vector = zip(u, v, i16::saturating_sub);
    vw_vsub_vwvw_sat(u: Vector, v: Vector) -> Vector = zip(u, v, i32::saturating_sub);
    vub_vsub_vubvub_sat(u: Vector, v: Vector) -> Vector = zip(u, v, u8::saturating_sub);
    vuh_vsub_vuhvuh_sat(u: Vector, v: Vector) -> Vector = zip(u, v, u16::saturating_sub);
    vuw_vsub_vuwvuw_sat(u: Vector, v: Vector) -> Vector = zip(u, v, u32::saturating_sub);

    vh_vabs_vh(u: Vector) -> Vector = map(u, i16::wrapping_abs);
    vh_vabs_vh_sat(u: Vector) -> Vector = map(u, i16::saturating_abs);
    vw_vabs_vw(u: Vector) -> Vector = map(u, i32::wrapping_abs);
    vuh_vabsdiff_vhvh(u: Vector, v: Vector) -> Vector = zip(u, v, i16::abs_diff);
    vh_vavg_vhvh(u: Vector, v: Vector) -> Vector =
        zip(u, v, |a: i16, b: i16| ((a.wide() + b.wide()) >> 1) as i16);
    vh_vavg_vhvh_rnd(u: Vector, v: Vector) -> Vector =
        zip(u, v, |a: i16, b: i16| ((a.wide() + b.wide() + 1) >> 1) as i16);
    vuh_vavg_vuhvuh(u: Vector, v: Vector) -> Vector = zip(u, v, u16::midpoint);
    vuh_vavg_vuhvuh_rnd(u: Vector, v: Vector) -> Vector =
        zip(u, v, |a: u16, b: u16| ((a.wide() + b.wide() + 1) >> 1) as u16);
    vh_vnavg_vhvh(u: Vector, v: Vector) -> Vector =
        zip(u, v, |a: i16, b: i16| ((a.wide() - b.wide()) >> 1) as i16);

    vb_vmax_vbvb(u: Vector, v: Vector) -> Vector = zip(u, v, i8::max);
    vub_vmax_vubvub(u: Vector, v: Vector) -> Vector = zip(u, v, u8::max);
    vh_vmax_vhvh(u: Vector, v: Vector) -> Vector = zip(u, v, i16::max);
    vuh_vmax_vuhvuh(u: Vector, v: Vector) -> Vector = zip(u, v, u16::max);
    vw_vmax_vwvw(u: Vector, v: Vector) -> Vector = zip(u, v, i32::max);
    vb_vmin_vbvb(u: Vector, v: Vector) -> Vector = zip(u, v, i8::min);
    vub_vmin_vubvub(u: Vector, v: Vector) -> Vector = zip(u, v, u8::min);
    vh_vmin_vhvh(u: Vector, v: Vector) -> Vector = zip(u, v, i16::min);
    vuh_vmin_vuhvuh(u: Vector, v: Vector) -> Vector = zip(u, v, u16::min);
    vw_vmin_vwvw(u: Vector, v: Vector) -> Vector = zip(u, v, i32::min);

    vuh_vcl0_vuh(u: Vector) -> Vector = map(u, |a: u16| a.leading_zeros() as u16);
    vuw_vcl0_vuw(u: Vector) -> Vector = map(u, u32::leading_zeros);
    vh_vnormamt_vh(u: Vector) -> Vector =
        map(u, |a: i16| (a ^ (a >> 15)).leading_zeros() as u16 - 1);
    vw_vnormamt_vw(u: Vector) -> Vector = map(u, |a: i32| (a ^ (a >> 31)).leading_zeros() - 1);
}
