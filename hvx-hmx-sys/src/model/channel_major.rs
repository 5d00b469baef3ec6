//! The two `:cm` instructions of Qualcomm's published known answer, which no kernel issues.
//!
//! A `:cm` tile holds its bytes row by row. Both instructions only change that order, around the
//! product, the conversion and the store that the kernels' instructions have.

use bytemuck::{cast, cast_mut};

use super::hmx::{hmx_store, operand, with_lock};
use super::integer::{self, Scaling};
use crate::{NarrowTile, Tile, Vector};

/// Bits of a range that say how the rows form a picture, which matters only to a window.
const SPATIAL: u32 = 0x7E0;

/// `{ activation.ub = mxmem(a, a_range):cm; weight.b = mxmem(w, w_range) }`. Bits 4:0 of `a_range`
/// are the last input, and each vector of weights serves four.
///
/// # Safety
///
/// Nothing may be writing the operands.
pub unsafe fn hmx_multiply_cm(a: *const Tile, a_range: u32, w: *const Vector, w_range: u32) {
    let vectors = w_range as usize / Vector::BYTES + 1;
    assert!(
        (a_range & !SPATIAL) as usize / 4 + 1 == vectors && vectors <= 8,
        "HMX ranges do not have the same inputs"
    );
    with_lock(|units| {
        operand(units, a, 1);
        operand(units, w, vectors);
        // SAFETY: both are aligned, and in VTCM.
        let (rows, weights) = unsafe { (*a, core::slice::from_raw_parts(w, vectors)) };
        let (mut activation, mut weight) = (Tile::default(), NarrowTile::default());
        weight.0[..vectors].copy_from_slice(weights);
        for (at, byte) in cast::<_, [u8; 2048]>(rows).into_iter().enumerate() {
            cast_mut::<_, [u8; 2048]>(&mut activation)[Tile::byte_index(at / 32, at % 32)] = byte;
        }
        integer::accumulate(&mut units.hmx.sums_of(1)[0], &activation, &weight);
    });
}

/// `mxmem(tile, mask):after:cm:sat.ub = acc`.
///
/// # Safety
///
/// Nothing else may be using the tile.
pub unsafe fn hmx_store_bytes_cm(tile: *mut Tile, mask: u32) {
    with_lock(|units| {
        let slot = units.hmx.next_result(0);
        units.hmx.read_out(slot, 0, false, |sums, bias, out| {
            let mut scaling = Scaling::bytes(bias, false);
            scaling.centres = false;
            integer::to_bytes(sums, &scaling, out);
            let bytes: [u8; 2048] = cast(*out);
            *cast_mut(out) =
                core::array::from_fn::<u8, 2048, _>(|at| bytes[Tile::byte_index(at / 32, at % 32)]);
        });
    });
    // SAFETY: the caller vouches for it.
    unsafe { hmx_store(tile, mask & !SPATIAL) }
}
