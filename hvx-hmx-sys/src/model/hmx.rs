//! HMX's state, the rules for its operands, and its FP16 instructions.

use core::ops::Range;

use bytemuck::zeroed;

use super::hmx_integer::reachable;
use super::integer::Sums;
use super::poison::{self, Readable};
use super::product::{self, Columns, Matrix};
use super::state::{Units, with_units};
use super::{Completion, settings};
use crate::hmx::integer::SETS;
use crate::hmx::{DEEPEST, PAGE, SIGNED, range};
use crate::{Bias, Tile, Vector, count};

/// Stores that can be in flight. One more makes the oldest finish.
const QUEUE: usize = 8;

pub(super) const NO_BIAS: &str = "HMX converts before a bias was loaded";

/// What the accumulators hold. The sources leave open what one kind of sum does to the other.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Sum {
    /// Nothing, and they are ready for FP16.
    FloatsRead,
    Floats,
    /// Nothing, and they are ready for integers.
    Cleared,
    /// A sum in `width` accumulators, of which `read` are finished.
    Integers {
        width: usize,
        read: usize,
    },
    /// Nothing, and they are to be cleared.
    IntegersRead,
}

pub(super) struct HmxState {
    /// Empty unless the lock is held.
    vtcm: Range<usize>,
    accumulator: Matrix,
    /// The selected integer accumulator of a sum's products, and the other one.
    pub(super) sums: [Sums; 2],
    pub(super) sum: Sum,
    pub(super) biases: [Option<Bias>; SETS],
    /// Set 0 as FP16 reads it, once it has.
    columns: Option<Columns>,
    /// The result that a store would write, and the mask that it needs.
    converted: Option<(usize, u32)>,
    /// A ring of results, with their destinations while they are in flight.
    pub(super) results: [[Vector; 16]; QUEUE],
    destinations: [*mut Tile; QUEUE],
    next: usize,
}

impl HmxState {
    pub(super) const IDLE: Self = Self {
        vtcm: 0..0,
        accumulator: zeroed(),
        sums: zeroed(),
        sum: Sum::FloatsRead,
        biases: [None; SETS],
        columns: None,
        converted: None,
        results: zeroed(),
        destinations: zeroed(),
        next: 0,
    };

    /// False if unknown.
    pub(super) fn is_outside_vtcm(&self, address: usize) -> bool {
        !self.vtcm.is_empty() && !self.vtcm.contains(&address)
    }

    /// The bytes of each store in flight.
    pub(super) fn unfinished(&self) -> impl Iterator<Item = Range<usize>> {
        let tiles = self.destinations.iter().filter(|tile| !tile.is_null());
        tiles.map(|tile| tile.addr()..tile.addr() + Tile::BYTES)
    }

    /// Notes a clear.
    pub(super) fn begin(&mut self, next: Sum) {
        let is_lost = match core::mem::replace(&mut self.sum, next) {
            Sum::Integers { .. } => true,
            last => last == Sum::Floats && next == Sum::Cleared,
        };
        assert!(!is_lost, "HMX clears a sum that was not all stored");
    }

    /// Notes an FP16 instruction.
    fn use_floats(&mut self, next: Sum) {
        assert!(
            matches!(
                core::mem::replace(&mut self.sum, next),
                Sum::Floats | Sum::FloatsRead
            ),
            "HMX goes from integers to FP16 without a clear"
        );
    }

    /// Makes room for a conversion whose store needs `mask`.
    pub(super) fn next_result(&mut self, mask: u32) -> usize {
        let slot = self.next;
        self.next = (slot + 1) % QUEUE;
        self.finish(slot);
        self.converted = Some((slot, mask));
        slot
    }

    fn finish(&mut self, slot: usize) {
        let tile = core::mem::take(&mut self.destinations[slot]);
        if !tile.is_null() {
            // SAFETY: the tile is in VTCM, which is valid while the lock is held.
            unsafe { (*tile).0 = self.results[slot] };
        }
    }

    /// HMX sees its own stores in order.
    fn finish_within(&mut self, bytes: &Range<usize>) {
        for slot in 0..QUEUE {
            let start = self.destinations[slot].addr();
            if start < bytes.end && bytes.start < start + Tile::BYTES {
                self.finish(slot);
            }
        }
    }
}

pub(super) fn with_lock<R>(work: impl FnOnce(&mut Units) -> R) -> R {
    with_units(|units| {
        assert!(!units.hmx.vtcm.is_empty(), "HMX was used without its lock");
        work(units)
    })
}

/// Checks an operand, and returns its bytes.
pub(super) fn operand<T>(units: &mut Units, start: *const T, count: usize) -> Range<usize> {
    let bytes = start.addr()..start.addr() + count * size_of::<T>();
    let vtcm = &units.hmx.vtcm;
    assert!(start.is_aligned(), "an HMX operand is misaligned");
    assert!(
        vtcm.start <= bytes.start && bytes.end <= vtcm.end,
        "an HMX operand is outside VTCM"
    );
    assert!(
        bytes.start / PAGE == (bytes.end - 1) / PAGE,
        "an HMX operand crosses a 1 MiB line"
    );
    if !count::is_dry() {
        assert!(
            !units.dma.writes(&bytes),
            "HMX touches a DMA result before it was waited for"
        );
        units.hmx.finish_within(&bytes);
    }
    bytes
}

/// Checks the operands of a product, and returns their depth.
pub(super) fn deep_operands<W>(
    units: &mut Units,
    (activations, activation_range): (*const Tile, u32),
    (weights, weight_range): (*const W, u32),
) -> usize {
    let depth = activation_range as usize / Tile::BYTES + 1;
    assert!(
        activation_range == range::<Tile>(depth) && weight_range == range::<W>(depth),
        "HMX ranges are not equal, whole tiles"
    );
    assert!(depth <= DEEPEST, "HMX multiplies at most 32 tiles at once");
    operand(units, activations, depth);
    operand(units, weights, depth);
    depth
}

/// Takes the HMX lock, with `bytes` from `start` as VTCM. On a host, prefer `Vtcm::lock`.
///
/// # Safety
///
/// The memory must stay valid until [`unlock_hmx`].
pub unsafe fn lock_hmx(start: *mut u8, bytes: usize) {
    with_units(|Units { hmx, .. }| {
        assert!(hmx.vtcm.is_empty(), "HMX is already locked");
        hmx.vtcm = start.addr()..start.addr() + bytes;
        // The last owner may have left anything.
        hmx.accumulator.as_flattened_mut().fill(f32::NAN);
        (hmx.biases, hmx.columns) = ([None; SETS], None);
        (hmx.sum, hmx.converted) = (Sum::FloatsRead, None);
    });
}

/// Gives the HMX lock back. Stores that were never waited for are lost.
pub fn unlock_hmx() {
    with_units(|Units { hmx, cache, .. }| {
        (hmx.vtcm, hmx.destinations) = (0..0, zeroed());
        cache.forget();
    });
}

/// `mxclracc.hf`.
pub fn hmx_clear() {
    with_lock(|Units { hmx, .. }| {
        hmx.begin(Sum::FloatsRead);
        hmx.accumulator = zeroed();
    });
}

/// `bias = mxmem2(bias)`. The last two bits of the address choose the set.
///
/// # Safety
///
/// Nothing may be writing the operand.
pub unsafe fn hmx_bias(bias: *const Bias) {
    let set = bias.addr() % SETS;
    let bias = bias.wrapping_byte_sub(set);
    with_lock(|units| {
        operand(units, bias, 1);
        count::hmx(0, 0, 1);
        if count::is_dry() {
            return;
        }
        // SAFETY: it is aligned, and in VTCM.
        let bias = unsafe { &*bias };
        bias.low.check();
        (units.hmx.biases[reachable(set)], units.hmx.columns) = (Some(*bias), None);
    });
}

/// `{ activation.hf = mxmem(activations, range):deep; weight.hf = mxmem(weights, range) }`.
///
/// # Safety
///
/// Nothing may be writing the operands.
pub unsafe fn hmx_multiply(
    activations: *const Tile,
    activation_range: u32,
    weights: *const Tile,
    weight_range: u32,
) {
    with_lock(|units| {
        let depth = deep_operands(
            units,
            (activations, activation_range),
            (weights, weight_range),
        );
        units.hmx.use_floats(Sum::Floats);
        count::hmx(depth, 0, 0);
        if count::is_dry() {
            return;
        }
        let rounding = settings().hmx;
        for step in 0..depth {
            // SAFETY: both are aligned, and in VTCM.
            let (activation, weight) = unsafe { (&*activations.add(step), &*weights.add(step)) };
            activation.0[0].check();
            weight.0[0].check();
            product::accumulate(&mut units.hmx.accumulator, activation, weight, rounding);
        }
    });
}

/// `cvt.hf = acc(control)`. Bit 0 keeps the accumulator, and bit 1 keeps negative results.
pub fn hmx_convert(control: u32) {
    assert!(
        control < 4,
        "an HMX conversion has options that are not modelled"
    );
    with_lock(|Units { hmx, .. }| {
        hmx.use_floats([Sum::FloatsRead, Sum::Floats][control as usize & 1]);
        let slot = hmx.next_result(0);
        if count::is_dry() {
            return;
        }
        let decode = || Columns::new(hmx.biases[0].as_ref().expect(NO_BIAS));
        let bias = hmx.columns.get_or_insert_with(decode);
        let least = if control & SIGNED == 0 {
            0.0
        } else {
            -product::LARGEST
        };
        let (result, settings) = (&mut hmx.results[slot], settings());
        match settings.early_rounding {
            None => product::convert(&hmx.accumulator, bias, least, settings.hmx, result),
            Some(early) => {
                let (sums, rest) = bias.round_early(&hmx.accumulator, early);
                product::convert(&sums, &rest, least, settings.hmx, result);
            }
        }
        if settings.zero_hmx {
            *result = zeroed();
        }
        if control & 1 == 0 {
            hmx.accumulator = zeroed();
        }
    });
}

/// `mxmem(tile, mask) = cvt`.
///
/// # Safety
///
/// Nothing else may be using the tile.
pub unsafe fn hmx_store(tile: *mut Tile, mask: u32) {
    with_lock(|units| {
        let bytes = operand(units, tile, 1);
        let (slot, whole) = units
            .hmx
            .converted
            .take()
            .expect("HMX stores without a conversion");
        assert!(
            mask == whole,
            "an HMX store has a mask that is not modelled"
        );
        count::hmx(0, 1, 0);
        if count::is_dry() {
            return;
        }
        assert!(
            !units.dma.reads(&bytes),
            "HMX overwrites what DMA is still reading"
        );
        units.hmx.destinations[slot] = tile;
        match settings().completion {
            Completion::Immediate => units.hmx.finish(slot),
            // SAFETY: it is in VTCM.
            _ => unsafe { poison::fill(tile.cast(), Tile::BYTES) },
        }
    });
}

/// Finishes every store.
///
/// # Safety
///
/// Nothing else may be using their tiles.
#[allow(dead_code, reason = "silicon waits with a load")]
pub unsafe fn hmx_wait(_last: *const Tile) {
    with_units(|units| units.hmx.finish_within(&(0..usize::MAX)));
}
