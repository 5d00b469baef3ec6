//! HMX's integer instructions, and the order that they must come in.

use bytemuck::zeroed;

use super::hmx::{HmxState, NO_BIAS, Sum, deep_operands, hmx_store, with_lock};
use super::integer::{self, Scaling, Sums};
use super::poison::Readable;
use super::{IntegerFault, settings};
use crate::hmx::integer::{PLANE_MASK, control};
use crate::{Bias, NarrowTile, Tile, Vector, Weights, WideTile, count};

/// `mxclracc`. The model zeroes an accumulator when a product first reaches it.
pub fn hmx_clear_integers() {
    with_lock(|units| units.hmx.begin(Sum::Cleared));
}

/// `{ activation.ub = mxmem(activations, range):deep; weight.b = mxmem(weights, range) }`.
///
/// # Safety
///
/// Nothing may be writing the operands.
pub unsafe fn hmx_multiply_narrow(
    a: *const Tile,
    a_range: u32,
    w: *const NarrowTile,
    w_range: u32,
) {
    // SAFETY: the caller vouches for them.
    unsafe { multiply(a, a_range, w, w_range) }
}

/// The same with `weight.b = mxmem(weights, range):deep`.
///
/// # Safety
///
/// Nothing may be writing the operands.
pub unsafe fn hmx_multiply_wide(a: *const Tile, a_range: u32, w: *const WideTile, w_range: u32) {
    // SAFETY: the caller vouches for them.
    unsafe { multiply(a, a_range, w, w_range) }
}

unsafe fn multiply<W: Weights>(a: *const Tile, a_range: u32, w: *const W, w_range: u32) {
    with_lock(|units| {
        let depth = deep_operands(units, (a, a_range), (w, w_range));
        count::hmx_integers(depth, W::ACCUMULATORS == 2);
        let sums = units.hmx.sums_of(W::ACCUMULATORS);
        if count::is_dry() {
            return;
        }
        for step in 0..depth {
            // SAFETY: both are aligned, and in VTCM.
            let (activation, weights) = unsafe { (&*a.add(step), &*w.add(step)) };
            activation.0[0].check();
            let weights: &[NarrowTile] = bytemuck::cast_slice(core::slice::from_ref(weights));
            for (sums, weight) in sums.iter_mut().zip(weights) {
                weight.0[0].check();
                integer::accumulate(sums, activation, weight);
            }
        }
    });
}

/// `cvt.ub = acc(control)`.
pub fn hmx_convert_bytes(control: u32) {
    let set = control >> control::SET_SHIFT & 3;
    let options = control ^ set << control::SET_SHIFT;
    let (wraps, keeps) = (options & control::WRAP != 0, options & control::KEEP != 0);
    assert!(
        options & !control::KEEP == if wraps { control::WRAP } else { 0 },
        "an HMX conversion has options that are not modelled"
    );
    with_lock(|units| {
        let slot = units.hmx.next_result(if wraps { PLANE_MASK } else { 0 });
        units
            .hmx
            .read_out(slot, set as usize, keeps, |sums, bias, out| {
                integer::to_bytes(sums, &Scaling::bytes(bias, wraps), out);
            });
    });
}

/// `mxmem(tile, mask):after.uh = acc:2x1`.
///
/// # Safety
///
/// Nothing else may be using the tile.
pub unsafe fn hmx_store_halfwords(tile: *mut Tile, mask: u32) {
    convert_halfwords(false);
    // SAFETY: the caller vouches for it.
    unsafe { hmx_store(tile, mask) }
}

/// `mxmem(tile, mask):after:retain.uh = acc:2x1`.
///
/// # Safety
///
/// Nothing else may be using the tile.
pub unsafe fn hmx_store_halfwords_kept(tile: *mut Tile, mask: u32) {
    convert_halfwords(true);
    // SAFETY: the caller vouches for it.
    unsafe { hmx_store(tile, mask) }
}

fn convert_halfwords(keeps: bool) {
    with_lock(|units| {
        let slot = units.hmx.next_result(0);
        units.hmx.read_out(slot, 0, keeps, |sums, bias, out| {
            integer::to_halfwords(sums, &Scaling::halfwords(bias), out);
        });
    });
}

impl HmxState {
    /// The accumulators of a product that fills `width` of them.
    pub(super) fn sums_of(&mut self, width: usize) -> &mut [Sums] {
        let (sums, whole) = (&mut self.sums[..width], Sum::Integers { width, read: 0 });
        match core::mem::replace(&mut self.sum, whole) {
            Sum::Cleared if count::is_dry() => {}
            Sum::Cleared => bytemuck::fill_zeroes(sums),
            last if last == whole => {}
            Sum::Integers { read: 0, .. } => panic!("HMX mixes narrow and wide steps in one sum"),
            _ => panic!("HMX begins an integer sum without a clear"),
        }
        sums
    }

    /// Converts the selected accumulator into the result `slot`, by the bias set `set`.
    pub(super) fn read_out(
        &mut self,
        slot: usize,
        set: usize,
        keeps: bool,
        convert: impl FnOnce(&Sums, &Bias, &mut [Vector; 16]),
    ) {
        let Sum::Integers { width, read } = self.sum else {
            panic!("HMX converts integers without a sum");
        };
        self.sum = match read + usize::from(!keeps) {
            read if read == width => Sum::IntegersRead,
            read => Sum::Integers { width, read },
        };
        if count::is_dry() {
            return;
        }
        let bias = self.biases[reachable(set)].as_ref();
        let (bias, result) = (bias.expect(NO_BIAS), &mut self.results[slot]);
        convert(&self.sums[read], bias, result);
        if settings().integer_fault == Some(IntegerFault::ShortTiles) {
            result[8..].fill(zeroed());
        }
    }
}

/// The bias set that this chip takes for `set`.
pub(super) fn reachable(set: usize) -> usize {
    match settings().integer_fault {
        Some(IntegerFault::OneBiasSet) => 0,
        _ => set,
    }
}
