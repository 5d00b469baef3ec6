//! Bitwise operations, splats, comparisons and selection.

use crate::model::lanes::{build, compare, map, zip};
use crate::{Pred, Vector};

instructions! { integer:
    v_vand_vv(u: Vector, v: Vector) -> Vector = zip(u, v, |a: u32, b: u32| a & b);
    v_vor_vv(u: Vector, v: Vector) -> Vector = zip(u, v, |a: u32, b: u32| a | b);
    v_vxor_vv(u: Vector, v: Vector) -> Vector = zip(u, v, |a: u32, b: u32| a ^ b);
    v_vnot_v(u: Vector) -> Vector = map(u, |a: u32| !a);

    v_vsplat_r(r: i32) -> Vector = build(|_| r);
    vh_vsplat_r(r: i32) -> Vector = build(|_| r as i16);
    vb_vsplat_r(r: i32) -> Vector = build(|_| r as i8);

    q_vcmp_eq_vbvb(u: Vector, v: Vector) -> Pred = compare(u, v, |a: i8, b| a == b);
    q_vcmp_eq_vhvh(u: Vector, v: Vector) -> Pred = compare(u, v, |a: i16, b| a == b);
    q_vcmp_eq_vwvw(u: Vector, v: Vector) -> Pred = compare(u, v, |a: i32, b| a == b);
    q_vcmp_gt_vhvh(u: Vector, v: Vector) -> Pred = compare(u, v, |a: i16, b| a > b);
    q_vcmp_gt_vuhvuh(u: Vector, v: Vector) -> Pred = compare(u, v, |a: u16, b| a > b);
    q_vcmp_gt_vwvw(u: Vector, v: Vector) -> Pred = compare(u, v, |a: i32, b| a > b);
    q_vcmp_gt_vuwvuw(u: Vector, v: Vector) -> Pred = compare(u, v, |a: u32, b| a > b);

    /// Sets the first `r % 128` bytes.
    q_vsetq_r(r: i32) -> Pred = Pred(build(|i| -i8::from((i as i32) < r & 127)));
    /// Sets the first `r % 128` bytes, or all if that is 0.
    q_vsetq2_r(r: i32) -> Pred = Pred(build(|i| -i8::from(i as i32 <= r.wrapping_sub(1) & 127)));
    q_and_qq(s: Pred, t: Pred) -> Pred = Pred(v_vand_vv(s.0, t.0));
    q_or_qq(s: Pred, t: Pred) -> Pred = Pred(v_vor_vv(s.0, t.0));
    q_not_q(s: Pred) -> Pred = Pred(v_vnot_v(s.0));

    /// `u` where `q` is set, else `v`.
    v_vmux_qvv(q: Pred, u: Vector, v: Vector) -> Vector =
        v_vor_vv(v_vand_qv(q, u), v_vand_qnv(q, v));
    v_vand_qv(q: Pred, u: Vector) -> Vector = v_vand_vv(q.0, u);
    v_vand_qnv(q: Pred, u: Vector) -> Vector = v_vand_vv(v_vnot_v(q.0), u);
}
