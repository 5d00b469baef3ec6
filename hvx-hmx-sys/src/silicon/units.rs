//! HMX and DMA instructions. LLVM 22 does not know HMX, so those are words with pinned registers.
//!
//! Each function's contract is that of its namesake in the model.

use core::arch::asm;

use crate::{Bias, Descriptor, Tile};

#[inline(always)]
pub(crate) fn hmx_clear() {
    // SAFETY: `mxclracc.hf` changes only the accumulators.
    unsafe { asm!(".word 0xA6E0C013", options(nostack, preserves_flags)) }
}

#[inline(always)]
pub(crate) unsafe fn hmx_bias(bias: *const Bias) {
    // SAFETY: `bias = mxmem2(r0)` reads what the caller vouches for.
    unsafe { asm!(".word 0x9200C3FE", in("r0") bias, options(nostack, preserves_flags)) }
}

#[inline(always)]
pub(crate) unsafe fn hmx_multiply(
    activations: *const Tile,
    activation_range: u32,
    weights: *const Tile,
    weight_range: u32,
) {
    // SAFETY: `{ activation.hf = mxmem(r0,r1):deep; weight.hf = mxmem(r2,r3) }` reads what the
    // caller vouches for.
    unsafe {
        asm!(
            ".word 0x920041E2, 0x9202E3EF",
            in("r0") activations,
            in("r1") activation_range,
            in("r2") weights,
            in("r3") weight_range,
            options(nostack, preserves_flags),
        );
    }
}

#[inline(always)]
pub(crate) fn hmx_convert(control: u32) {
    // SAFETY: `cvt.hf = acc(r4)` changes only HMX's own state.
    unsafe { asm!(".word 0xA6E4DA10", in("r4") control, options(nostack, preserves_flags)) }
}

#[inline(always)]
pub(crate) unsafe fn hmx_store(tile: *mut Tile, mask: u32) {
    // SAFETY: `mxmem(r0,r5) = cvt` writes what the caller vouches for.
    unsafe {
        asm!(".word 0xA6E0C518", in("r0") tile, in("r5") mask, options(nostack, preserves_flags));
    }
}

/// A load from the last tile stored returns only once that store, and so every one, is done.
#[inline(always)]
pub(crate) unsafe fn hmx_wait(last: *const Tile) {
    // SAFETY: the caller vouches for the address. Using the value makes the thread wait for it.
    unsafe {
        asm!(
            "{word} = memw({last}+#2044)",
            "{word} = add({word},#1)",
            last = in(reg) last,
            word = out(reg) _,
            options(nostack, preserves_flags),
        );
    }
}

#[inline(always)]
pub(crate) unsafe fn dma_start(first: *mut Descriptor) {
    // SAFETY: the caller vouches for the descriptor, which the release makes visible.
    unsafe { asm!("release({0}):at", "dmstart({0})", in(reg) first, options(nostack)) }
}

#[inline(always)]
pub(crate) unsafe fn dma_link(tail: *mut Descriptor, next: *mut Descriptor) {
    // SAFETY: as in `dma_start`.
    unsafe {
        asm!("release({1}):at", "dmlink({0},{1})", in(reg) tail, in(reg) next, options(nostack));
    }
}

#[inline(always)]
pub(crate) fn dma_wait() -> u32 {
    let status;
    // SAFETY: this only waits.
    unsafe { asm!("{0} = dmwait", out(reg) status, options(nostack)) };
    status
}

#[inline(always)]
pub(crate) fn l2_fetch(address: *const u8, shape: u64) {
    // SAFETY: a prefetch changes no memory and cannot fault.
    unsafe {
        asm!(
            "l2fetch({0},r1:0)",
            in(reg) address,
            in("r0") shape as u32,
            in("r1") (shape >> 32) as u32,
            options(nostack, readonly, preserves_flags),
        );
    }
}
