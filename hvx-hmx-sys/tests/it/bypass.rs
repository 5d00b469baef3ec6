//! Each way to get DMA past the cache wrong, and the clean that makes it right.

#![allow(unsafe_code)]

use std::ptr::NonNull;

use hvx_hmx_sys::model::{CachedRegion, Settings, Vtcm, declare_clean};
use hvx_hmx_sys::{Descriptor, Dma, Transfer, Vector, clean, prefetch};

use self::Step::*;
use crate::assert_refused;

/// Something that the DSP does to one line of ordinary memory.
#[derive(Clone, Copy)]
enum Step {
    Clean,
    Declare,
    Store(u8),
    Prefetch,
    CachedRead,
    CachedWrite(u8),
    BypassRead,
    BypassWrite(u8),
}

/// Takes the steps on `line`, and returns the first byte that the last copy into VTCM brought.
fn take(steps: &[Step], line: *mut Vector) -> u8 {
    let mut vtcm = Vtcm::new(128);
    let (mut vtcm, line) = (vtcm.lock(), line.cast::<u8>());
    for &step in steps {
        if let CachedWrite(byte) | BypassWrite(byte) = step {
            vtcm.fill(byte);
        }
        let (near, mut descriptors) = (vtcm.as_mut_ptr(), [Descriptor::EMPTY]);
        let mut dma = Dma::new(&mut descriptors, near.addr()..near.addr() + 128);
        if let BypassRead | BypassWrite(_) = step {
            dma = dma.bypassing_cache();
        }
        // SAFETY: the line and VTCM outlive `dma`. Copies take the first half of each.
        unsafe {
            match step {
                Clean => clean(std::slice::from_raw_parts(line, 128)),
                Declare => declare_clean(line.addr()..line.addr() + 128),
                Store(byte) => line.add(127).write(byte),
                Prefetch => prefetch(std::slice::from_raw_parts(line.add(127), 1)),
                CachedRead | BypassRead => dma.start(Transfer::contiguous(line, near, 64)),
                CachedWrite(_) | BypassWrite(_) => dma.start(Transfer::contiguous(near, line, 64)),
            }
        }
    }
    vtcm[0]
}

fn on_the_stack(steps: &[Step]) -> u8 {
    take(steps, &mut Vector::zero())
}

/// Also returns the first and the last byte of the shared memory.
fn behind_a_cache(steps: &[Step]) -> [u8; 3] {
    let mut shared = Vector::zero();
    // SAFETY: `shared` outlives the region, and this thread is its only user.
    let region = unsafe { CachedRegion::new(NonNull::from(&mut shared).cast(), 128) };
    let read = take(steps, region.view().as_ptr().cast());
    [read, shared.lanes()[0], shared.lanes()[127]]
}

#[test]
fn a_bypass_is_refused_unless_its_lines_are_known_to_be_clean() {
    for bypass in [BypassRead, BypassWrite(1)] {
        let refused =
            |steps: &[Step]| assert_refused("not known to be clean", || on_the_stack(steps));
        refused(&[bypass]);
        for cleaned in [Clean, Declare] {
            refused(&[cleaned, CachedWrite(1), bypass]);
            let steps = [CachedWrite(1), cleaned, CachedRead, bypass, BypassRead];
            assert_eq!(on_the_stack(&steps), 1);
        }
    }
}

#[test]
fn what_is_clean_is_forgotten_with_the_lock() {
    let line = &mut Vector::zero();
    take(&[Clean, BypassRead], line);
    assert_refused("not known to be clean", || take(&[BypassRead], line));
}

#[test]
fn the_cache_is_refused_for_lines_that_were_written_past_it() {
    for cached in [CachedRead, CachedWrite(1), Prefetch] {
        let early = [Clean, BypassWrite(1), cached];
        assert_refused("wrote past it", || on_the_stack(&early));
        assert_eq!(on_the_stack(&[Clean, BypassWrite(1), Clean, cached]), 1);
    }
}

#[test]
fn a_bypass_over_a_dirty_line_is_refused_whoever_stored_there() {
    for dirtied in [Store(2), CachedWrite(2)] {
        for bypass in [BypassRead, BypassWrite(1)] {
            assert_refused("over a dirty line", || behind_a_cache(&[dirtied, bypass]));
        }
    }
    assert_eq!(
        behind_a_cache(&[Store(2), Clean, BypassWrite(1)]),
        [1, 1, 2]
    );
    assert_eq!(
        behind_a_cache(&[CachedWrite(2), Clean, BypassRead]),
        [2, 2, 0]
    );
}

#[test]
fn a_write_past_the_cache_reaches_memory_and_spoils_the_view() {
    for settings in Settings::completions() {
        let after = |steps: &[Step]| {
            settings.apply(|| behind_a_cache(&[&[BypassWrite(1)], steps].concat()))
        };
        assert_eq!(after(&[BypassRead]), [1, 1, 0]);
        assert_eq!(after(&[CachedRead]), [0xFF, 1, 0]);
        assert_eq!(after(&[Clean, CachedRead]), [1, 1, 0]);
        // The whole line is written back, over what DMA wrote.
        assert_eq!(after(&[Store(2), Clean]), [1, 0xFF, 2]);
    }
}
