#![allow(unsafe_code)]

use std::ptr::NonNull;

use hvx_hmx_sys::model::CachedRegion;

/// The host writes 20, the DSP adds 1, and the host reads. Returns that, and the stale lines.
fn exchange(invalidates: bool, flushes: bool) -> (u8, usize) {
    let mut memory = [0u8; 300];
    let shared = NonNull::from(&mut memory).cast::<u8>();
    // SAFETY: `memory` outlives the region, and this thread is its only user.
    unsafe {
        let mut region = CachedRegion::new(shared, 300);
        shared.add(299).write(20);
        if invalidates {
            region.invalidate();
        }
        *region.view().add(299).as_mut() += 1;
        if flushes {
            region.flush();
        }
        (shared.add(299).read(), region.stale_lines())
    }
}

#[test]
fn a_result_is_right_only_with_both_halves_of_the_upkeep() {
    assert_eq!(exchange(true, true), (21, 0));
    assert_eq!(exchange(true, false), (20, 1));
    assert_eq!(exchange(false, true), (1, 0));
}
