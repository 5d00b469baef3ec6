//! Instructions that move lanes.

use bytemuck::Pod;

use crate::model::lanes::{Int, at, build, build_pair, count, narrow, pack, unpack, widen, zip};
use crate::{Pair, Vector};

/// Transposes each 2 x 2 block of `T`s.
#[inline(always)]
fn transpose<T: Pod>(u: Vector, v: Vector) -> Pair {
    Pair {
        lo: narrow(u, v, |[even, _]: [T; 2]| even),
        hi: narrow(u, v, |[_, odd]: [T; 2]| odd),
    }
}

/// Transposes blocks of `1 << level` bytes, for each of `levels` that is a bit of `r`.
#[inline(always)]
fn exchange(u: Vector, v: Vector, r: i32, levels: impl Iterator<Item = u32>) -> Pair {
    let mut pair = Pair { lo: v, hi: u };
    for level in levels.filter(|level| r >> level & 1 == 1) {
        let Pair { lo, hi } = pair;
        pair = match level {
            0 => transpose::<u8>(hi, lo),
            1 => transpose::<u16>(hi, lo),
            2 => transpose::<u32>(hi, lo),
            3 => transpose::<u64>(hi, lo),
            4 => transpose::<[u64; 2]>(hi, lo),
            5 => transpose::<[u64; 4]>(hi, lo),
            _ => transpose::<[u64; 8]>(hi, lo),
        };
    }
    pair
}

#[inline(always)]
fn interleave<T: Pod>(u: Vector, v: Vector) -> Pair {
    let lane = |i| [at::<T>(&v, i), at(&u, i)];
    build_pair(|i, half| lane(half * count::<[T; 2]>() + i))
}

#[inline(always)]
fn separate<T: Pod>(u: Vector, v: Vector) -> Pair {
    Pair {
        lo: pack(u, v, |[even, _]: [T; 2]| even),
        hi: pack(u, v, |[_, odd]: [T; 2]| odd),
    }
}

#[inline(always)]
fn shuffle<T: Pod>(u: Vector) -> Vector {
    build(|i| [at::<T>(&u, i), at(&u, i + count::<T>() / 2)])
}

#[inline(always)]
fn deal<T: Pod>(u: Vector) -> Vector {
    let mut out = Vector::zero();
    let (evens, odds) = out.lanes_mut::<T>().split_at_mut(count::<[T; 2]>());
    for i in 0..count::<[T; 2]>() {
        [evens[i], odds[i]] = at(&u, i);
    }
    out
}

/// 128 bytes of `v` followed by `u`, from byte `start`.
#[inline(always)]
fn window(u: Vector, v: Vector, start: i32) -> Vector {
    bytemuck::pod_read_unaligned(&bytemuck::bytes_of(&[v, u])[start as usize..][..Vector::BYTES])
}

/// Looks up `index` in the 16 halfwords of `table` that `r` chooses.
#[inline(always)]
fn entry_16(table: &Vector, index: u8, r: i32) -> u16 {
    let entry = at::<u16>(table, 2 * usize::from(index) + (r as usize >> 1 & 1));
    if i32::from(index >> 4) == r & 15 {
        entry
    } else {
        0
    }
}

/// Looks up `index` in the 32 bytes of `table` that `r` chooses.
#[inline(always)]
fn entry_32(table: &Vector, index: u8, r: i32) -> u8 {
    let entry = at::<u8>(table, 2 * usize::from(index) + (r as usize >> 1 & 1));
    if i32::from(index >> 5) == r & 7 {
        entry
    } else {
        0
    }
}

instructions! { integer:
    /// With `r = -n`, interleaves elements of `n` bytes, those of `v` first.
    w_vshuff_vvr(u: Vector, v: Vector, r: i32) -> Pair = match r {
        -2 => interleave::<u16>(u, v),
        -4 => interleave::<u32>(u, v),
        _ => exchange(u, v, r, 0..7),
    };
    /// With `r = -n`, puts the even elements of `n` bytes in `lo` and the odd ones in `hi`.
    w_vdeal_vvr(u: Vector, v: Vector, r: i32) -> Pair = match r {
        -2 => separate::<u16>(u, v),
        -4 => separate::<u32>(u, v),
        _ => exchange(u, v, r, (0..7).rev()),
    };
    vb_vshuff_vb(u: Vector) -> Vector = shuffle::<u8>(u);
    vh_vshuff_vh(u: Vector) -> Vector = shuffle::<u16>(u);
    vb_vdeal_vb(u: Vector) -> Vector = deal::<u8>(u);
    vh_vdeal_vh(u: Vector) -> Vector = deal::<u16>(u);
    vb_vshuffe_vbvb(u: Vector, v: Vector) -> Vector = transpose::<u8>(u, v).lo;
    vb_vshuffo_vbvb(u: Vector, v: Vector) -> Vector = transpose::<u8>(u, v).hi;
    wb_vshuffoe_vbvb(u: Vector, v: Vector) -> Pair = transpose::<u8>(u, v);
    vh_vshuffe_vhvh(u: Vector, v: Vector) -> Vector = transpose::<u16>(u, v).lo;
    vh_vshuffo_vhvh(u: Vector, v: Vector) -> Vector = transpose::<u16>(u, v).hi;
    wh_vshuffoe_vhvh(u: Vector, v: Vector) -> Pair = transpose::<u16>(u, v);

    vb_vpacke_vhvh(u: Vector, v: Vector) -> Vector = pack(u, v, |a: u16| a as u8);
    vb_vpacko_vhvh(u: Vector, v: Vector) -> Vector = pack(u, v, |a: u16| (a >> 8) as u8);
    vh_vpacke_vwvw(u: Vector, v: Vector) -> Vector = pack(u, v, |a: u32| a as u16);
    vh_vpacko_vwvw(u: Vector, v: Vector) -> Vector = pack(u, v, |a: u32| (a >> 16) as u16);
    vb_vpack_vhvh_sat(u: Vector, v: Vector) -> Vector = pack(u, v, |a: i16| i8::saturate(a.wide()));
    vub_vpack_vhvh_sat(u: Vector, v: Vector) -> Vector =
        pack(u, v, |a: i16| u8::saturate(a.wide()));
    vh_vpack_vwvw_sat(u: Vector, v: Vector) -> Vector = pack(u, v, i16::saturate);

    /// Keeps the natural order, unlike [`wh_vsxt_vb`].
    wh_vunpack_vb(u: Vector) -> Pair = unpack::<i8, i16>(u);
    wuh_vunpack_vub(u: Vector) -> Pair = unpack::<u8, u16>(u);
    ww_vunpack_vh(u: Vector) -> Pair = unpack::<i16, i32>(u);
    wuw_vunpack_vuh(u: Vector) -> Pair = unpack::<u16, u32>(u);
    wh_vsxt_vb(u: Vector) -> Pair = widen(u, u, |a: i8, _: i8| i16::from(a));
    wuh_vzxt_vub(u: Vector) -> Pair = widen(u, u, |a: u8, _: u8| u16::from(a));
    ww_vsxt_vh(u: Vector) -> Pair = widen(u, u, |a: i16, _: i16| i32::from(a));
    wuw_vzxt_vuh(u: Vector) -> Pair = widen(u, u, |a: u16, _: u16| u32::from(a));

    /// Byte `i` becomes byte `i + r` of `u`, wrapping.
    v_vror_vr(u: Vector, r: i32) -> Vector = window(u, u, r & 127);
    v_valign_vvr(u: Vector, v: Vector, r: i32) -> Vector = window(u, v, r & 127);
    v_vlalign_vvr(u: Vector, v: Vector, r: i32) -> Vector = window(u, v, 128 - (r & 127));
    /// Byte `i` is byte `i ^ d` of `u` when every byte of `v` is `d`.
    v_vdelta_vv(u: Vector, v: Vector) -> Vector = (0..7).rev().fold(u, |u, level| {
        build(|i| at::<u8>(&u, i ^ usize::from(at::<u8>(&v, i) & 1 << level)))
    });
    vw_vinsert_vwr(u: Vector, r: i32) -> Vector = {
        // With a constant lane, LLVM 22 puts its store in one packet with an earlier store of the
        // whole vector, and the wrong one wins.
        let first = core::hint::black_box(0);
        build(|i| if i == first { r } else { at(&u, i) })
    };
    /// The word at byte `r`. It stalls the thread for tens of cycles.
    r_vextract_vr(u: Vector, r: i32) -> i32 = {
        crate::count::extract();
        at(&u, r as usize / 4)
    };

    /// Index `i` reads halfword `2 (i % 32) + (r >> 1 & 1)` of `v`, or 0 unless `i / 16 == r`.
    wh_vlut16_vbvhr(u: Vector, v: Vector, r: i32) -> Pair =
        build_pair(|i, odd| entry_16(&v, at(&u, 2 * i + odd), r));
    wh_vlut16_vbvhr_nomatch(u: Vector, v: Vector, r: i32) -> Pair =
        build_pair(|i, odd| entry_16(&v, at::<u8>(&u, 2 * i + odd) & 15 | (r << 4) as u8, r));
    /// Index `i` reads byte `2 (i % 64) + (r >> 1 & 1)` of `v`, or 0 unless `i / 32 == r`.
    vb_vlut32_vbvbr(u: Vector, v: Vector, r: i32) -> Vector = build(|i| entry_32(&v, at(&u, i), r));
    vb_vlut32_vbvbr_nomatch(u: Vector, v: Vector, r: i32) -> Vector =
        build(|i| entry_32(&v, at::<u8>(&u, i) & 31 | (r << 5) as u8, r));
    vb_vlut32or_vbvbvbr(x: Vector, u: Vector, v: Vector, r: i32) -> Vector =
        zip(x, vb_vlut32_vbvbr(u, v, r), |a: u32, b: u32| a | b);
}
