//! The HMX, DMA and cache instructions, one table line for each packet.
//!
//! To add one, write its line, and a function of the same name in `model::units`.
//! The audit and the opcode level read [`PACKETS`]. A test fails until one of
//! [`BEHAVIOURS`](crate::check::BEHAVIOURS) issues it, so the self-test covers it on a phone.

use crate::model::units as modelled;
use crate::{Bias, Descriptor, NarrowTile, Tile, WideTile};

/// An HMX or DMA packet.
pub struct Packet {
    /// Its text, with `R` for each scalar register and `; ` between instructions.
    pub form: &'static str,
    /// What the assembler is given. LLVM 22 does not know HMX, so that is given as words.
    pub assembly: &'static str,
    /// Each operand's register, such as `"r0"` with its quotes, or `reg` if the compiler chooses.
    pub registers: &'static [&'static str],
    /// Runs its model on the operands' values, in the order of the text, and writes any result.
    pub run: unsafe fn([usize; 4], &mut u32),
}

/// Runs the assembly on silicon, and the statement before it everywhere else.
macro_rules! issue {
    ($modelled:stmt; $($assembly:tt)*) => {
        cfg_select! {
            all(target_feature = "hvx", not(feature = "qemu")) => {
                core::arch::asm!($($assembly)* options(nostack, preserves_flags));
            }
            _ => { $modelled }
        }
    };
}

/// Each line gives the function, its call of the instruction model, and its entry in [`PACKETS`].
macro_rules! packets {
    ($(
        $name:ident($($arg:ident: $type:ty = $register:tt),*) $(-> $result:ident: $out:ty)?
            = $form:literal as $assembly:literal;
    )*) => {
        $(
            #[doc = concat!("`", $form, "`.\n\n# Safety\n\nAs for its model.")]
            #[inline(always)]
            pub unsafe fn $name($($arg: $type),*) $(-> $out)? {
                #[cfg(test)]
                ISSUED.with_borrow_mut(|forms| forms.push($form));
                $(let $result;)?
                #[allow(unused_unsafe)]
                // SAFETY: the caller vouches for the operands, and nothing else is touched.
                unsafe {
                    issue! {
                        $($result =)? modelled::$name($($arg),*);
                        $assembly, $($result = out(reg) $result,)? $(in($register) $arg,)*
                    }
                }
                $($result)?
            }
        )*

        /// Every HMX and DMA packet that this crate issues.
        pub const PACKETS: &[Packet] = &[$(Packet {
            form: $form,
            assembly: $assembly,
            registers: &[$(stringify!($register)),*],
            run: |[$($arg,)* ..], _register| {
                #[allow(unused_unsafe)]
                // SAFETY: the caller vouches for the operands.
                $(let $result =)? unsafe { modelled::$name($($arg as $type),*) };
                $(*_register = $result;)?
            },
        }),*];
    };
}

// An HMX word is its opcode, with Rs in bits 20:16 and Rt in bits 12:8. Bits 15:14 are 11 in a
// packet's last word, and 01 before it. An activation and its weight must share a packet.
packets! {
    hmx_clear() = "mxclracc.hf" as ".word 0xA6E0C013";
    hmx_bias(bias: *const Bias = "r0") = "bias = mxmem2(R)" as ".word 0x9200C3FE";
    hmx_multiply(a: *const Tile = "r0", a_range: u32 = "r1", w: *const Tile = "r2", w_range: u32 = "r3")
        = "activation.hf = mxmem(R,R):deep; weight.hf = mxmem(R,R)" as ".word 0x920041E2, 0x9202E3EF";
    hmx_convert(control: u32 = "r4") = "cvt.hf = acc(R)" as ".word 0xA6E4DA10";
    hmx_store(tile: *mut Tile = "r0", mask: u32 = "r5") = "mxmem(R,R) = cvt" as ".word 0xA6E0C518";

    hmx_clear_integers() = "mxclracc" as ".word 0xA6E0C011";
    hmx_multiply_narrow(a: *const Tile = "r0", a_range: u32 = "r1", w: *const NarrowTile = "r2", w_range: u32 = "r3")
        = "activation.ub = mxmem(R,R):deep; weight.b = mxmem(R,R)" as ".word 0x920041E0, 0x9202E3E0";
    hmx_multiply_wide(a: *const Tile = "r0", a_range: u32 = "r1", w: *const WideTile = "r2", w_range: u32 = "r3")
        = "activation.ub = mxmem(R,R):deep; weight.b = mxmem(R,R):deep" as ".word 0x920041E0, 0x9202E3E8";
    hmx_convert_bytes(control: u32 = "r4") = "cvt.ub = acc(R)" as ".word 0xA6E4D710";
    hmx_store_halfwords(tile: *mut Tile = "r0", mask: u32 = "r5")
        = "mxmem(R,R):after.uh = acc:2x1" as ".word 0xA6E0E50B";
    hmx_store_halfwords_kept(tile: *mut Tile = "r0", mask: u32 = "r5")
        = "mxmem(R,R):after:retain.uh = acc:2x1" as ".word 0xA6E0E50F";

    // The release makes the descriptor visible to the DMA engine.
    dma_start(first: *mut Descriptor = reg) = "dmstart(R)" as "release({0}):at\ndmstart({0})";
    dma_link(tail: *mut Descriptor = reg, next: *mut Descriptor = reg)
        = "dmlink(R,R)" as "release({1}):at\ndmlink({0},{1})";
    dma_wait() -> status: u32 = "R = dmwait" as "{status} = dmwait";
    dma_poll() -> status: u32 = "R = dmpoll" as "{status} = dmpoll";

    cache_clean(address: *const u8 = reg) = "dccleaninva(R)" as "dccleaninva({0})";
}

// The rest are ordinary scalar instructions, which every tool knows.

/// A load from the last tile stored returns only once that store, and so every one, is done.
///
/// # Safety
///
/// The tile must be mapped, and nothing else may be using the tiles of the stores.
#[inline(always)]
pub(crate) unsafe fn hmx_wait(last: *const Tile) {
    // SAFETY: the caller vouches for the address. Using the value makes the thread wait for it.
    unsafe {
        issue! {
            modelled::hmx_wait(last);
            "{1} = memw({0}+#2044)", "{1} = add({1},#1)", in(reg) last, out(reg) _,
        }
    }
    fence();
}

/// Returns when this thread's earlier stores, HVX's and HMX's too, are visible to every thread and unit.
///
/// Call it on the thread that stored, before another thread lets DMA or HMX read the result. Rust's
/// atomics order only scalar accesses on Hexagon.
#[inline(always)]
pub fn fence() {
    let mut word = core::mem::MaybeUninit::<u32>::uninit();
    #[allow(unused_unsafe)]
    // SAFETY: it only loads a local. That load cannot pass the release, nor the release the stores.
    unsafe {
        issue! {
            _ = &mut word;
            "release({0}):at", "{1} = memw_aq({0})", in(reg) word.as_mut_ptr(), out(reg) _,
        }
    }
}

/// Returns when the lines that [`cache_clean`] wrote back are in memory.
#[inline(always)]
pub(crate) fn cache_wait() {
    #[allow(unused_unsafe)]
    // SAFETY: it only waits.
    unsafe {
        issue! {
            _ = ();
            "syncht",
        }
    }
}

/// Starts to fetch `bytes`, which are at most 65,535 lines of 128.
#[inline(always)]
pub(crate) fn l2_fetch(address: *const u8, bytes: usize) {
    #[allow(unused_unsafe)]
    // SAFETY: a prefetch changes no memory and cannot fault.
    unsafe {
        issue! {
            modelled::l2_fetch(address.addr()..address.addr() + bytes);
            "l2fetch({0},r1:0)", in(reg) address, in("r0") 128 << 16 | bytes.div_ceil(128), in("r1") 128,
            options(readonly),
        }
    }
}

#[cfg(test)]
std::thread_local! {
    static ISSUED: core::cell::RefCell<std::vec::Vec<&'static str>> = Default::default();
}

#[test]
fn the_self_test_issues_every_packet() {
    use crate::check::{BEHAVIOURS, Behaviour};
    let mut vtcm = crate::model::Vtcm::new(Behaviour::VTCM_BYTES);
    for behaviour in BEHAVIOURS {
        behaviour.mismatches(&mut vtcm.lock(), 1);
    }
    let issued = ISSUED.take();
    for Packet { form, .. } in PACKETS {
        assert!(issued.contains(form), "no behaviour issues `{form}`");
    }
}
