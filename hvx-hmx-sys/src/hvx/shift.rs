//! Shifts, and the narrowing instructions that interleave: `v` gives even lanes and `u` odd ones.

use crate::Vector;
use crate::model::lanes::{Int, map, narrow, round_shift, zip};

/// Shifts a halfword left by the low five bits of `by`, which are signed.
#[inline(always)]
fn left_16(value: i32, by: i16, sign: i32) -> i16 {
    let by = sign * i32::from(by << 11 >> 11);
    (value << by.max(0) >> (-by).max(0)) as i16
}

/// Shifts a word left by the low six bits of `by`, which are signed.
#[inline(always)]
fn left_32(value: i64, by: i32, sign: i32) -> i32 {
    let by = sign * (by << 26 >> 26);
    (value << by.max(0) >> (-by).max(0)) as i32
}

instructions! { integer:
    vh_vasl_vhr(u: Vector, r: i32) -> Vector = map(u, |a: i16| a << (r & 15));
    vh_vasr_vhr(u: Vector, r: i32) -> Vector = map(u, |a: i16| a >> (r & 15));
    vuh_vlsr_vuhr(u: Vector, r: i32) -> Vector = map(u, |a: u16| a >> (r & 15));
    vub_vlsr_vubr(u: Vector, r: i32) -> Vector = map(u, |a: u8| a >> (r & 7));
    vw_vasl_vwr(u: Vector, r: i32) -> Vector = map(u, |a: i32| a << (r & 31));
    vw_vasr_vwr(u: Vector, r: i32) -> Vector = map(u, |a: i32| a >> (r & 31));
    vuw_vlsr_vuwr(u: Vector, r: i32) -> Vector = map(u, |a: u32| a >> (r & 31));
    vh_vaslacc_vhvhr(x: Vector, u: Vector, r: i32) -> Vector =
        zip(x, vh_vasl_vhr(u, r), i16::wrapping_add);
    vh_vasracc_vhvhr(x: Vector, u: Vector, r: i32) -> Vector =
        zip(x, vh_vasr_vhr(u, r), i16::wrapping_add);
    vw_vaslacc_vwvwr(x: Vector, u: Vector, r: i32) -> Vector =
        zip(x, vw_vasl_vwr(u, r), i32::wrapping_add);
    vw_vasracc_vwvwr(x: Vector, u: Vector, r: i32) -> Vector =
        zip(x, vw_vasr_vwr(u, r), i32::wrapping_add);

    /// A lane's count is its low five bits, signed.
    vh_vasl_vhvh(u: Vector, v: Vector) -> Vector = zip(u, v, |a: i16, b| left_16(a.wide(), b, 1));
    vh_vasr_vhvh(u: Vector, v: Vector) -> Vector = zip(u, v, |a: i16, b| left_16(a.wide(), b, -1));
    vh_vlsr_vhvh(u: Vector, v: Vector) -> Vector = zip(u, v, |a: u16, b| left_16(a.wide(), b, -1));
    /// A lane's count is its low six bits, signed.
    vw_vasl_vwvw(u: Vector, v: Vector) -> Vector = zip(u, v, |a: i32, b| left_32(a.wide(), b, 1));
    vw_vasr_vwvw(u: Vector, v: Vector) -> Vector = zip(u, v, |a: i32, b| left_32(a.wide(), b, -1));
    vw_vlsr_vwvw(u: Vector, v: Vector) -> Vector = zip(u, v, |a: u32, b| left_32(a.wide(), b, -1));

    vh_vasr_vwvwr(u: Vector, v: Vector, r: i32) -> Vector =
        narrow(u, v, |a: i32| (a >> (r & 15)) as i16);
    vh_vasr_vwvwr_sat(u: Vector, v: Vector, r: i32) -> Vector =
        narrow(u, v, |a: i32| i16::saturate(a >> (r & 15)));
    vuh_vasr_vwvwr_sat(u: Vector, v: Vector, r: i32) -> Vector =
        narrow(u, v, |a: i32| u16::saturate(a >> (r & 15)));
    vh_vasr_vwvwr_rnd_sat(u: Vector, v: Vector, r: i32) -> Vector =
        narrow(u, v, |a: i32| i16::saturate(round_shift(a.wide(), r & 15) as i32));
    vuh_vasr_vwvwr_rnd_sat(u: Vector, v: Vector, r: i32) -> Vector =
        narrow(u, v, |a: i32| u16::saturate(round_shift(a.wide(), r & 15) as i32));
    vub_vasr_vhvhr_rnd_sat(u: Vector, v: Vector, r: i32) -> Vector =
        narrow(u, v, |a: i16| u8::saturate(round_shift(a.into(), r & 7) as i32));
    vh_vround_vwvw_sat(u: Vector, v: Vector) -> Vector =
        narrow(u, v, |a: i32| i16::saturate(round_shift(a.wide(), 16) as i32));
    vh_vsat_vwvw(u: Vector, v: Vector) -> Vector = narrow(u, v, i16::saturate);
    vub_vsat_vhvh(u: Vector, v: Vector) -> Vector = narrow(u, v, |a: i16| u8::saturate(a.wide()));
}
