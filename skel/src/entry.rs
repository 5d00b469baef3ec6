//! The one symbol that the library exports.

#![allow(unsafe_code)]

const UNSUPPORTED: i32 = 0x8000_0414_u32 as i32;

#[unsafe(no_mangle)]
extern "C" fn heterovdiff_skel_handle_invoke(_handle: u64, _scalars: u32, _: *mut u64) -> i32 {
    UNSUPPORTED
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
