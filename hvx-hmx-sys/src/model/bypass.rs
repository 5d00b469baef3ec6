//! When DMA may bypass the cache.
//!
//! Plain loads and stores are invisible here, so any line may be dirty until it is cleaned or
//! declared clean: a stack never is by chance. After that the instruction model follows what DMA
//! does to the line. Only a `CachedRegion` also shows what plain loads and stores do.

use core::ops::Range;

use super::lines::Lines;
use super::state::{Units, with_units};

/// What is known of the cache. A strided copy counts as touching the gaps between its rows.
pub(super) struct CacheState {
    /// The cache has nothing newer than memory here.
    clean: Lines,
    /// Memory may be newer than the cache here.
    stale: Lines,
}

/// How bytes of ordinary memory are reached.
#[derive(Clone, Copy)]
pub(super) struct Access {
    pub(super) bypasses: bool,
    pub(super) writes: bool,
}

impl CacheState {
    pub(super) const UNKNOWN: Self = Self {
        clean: Lines::NONE,
        stale: Lines::NONE,
    };

    pub(super) fn forget(&mut self) {
        self.clean.clear();
        self.stale.clear();
    }

    /// Refuses an access that could miss the newest bytes, and notes what it changes.
    pub(super) fn admit(&mut self, bytes: &Range<usize>, Access { bypasses, writes }: Access) {
        if bypasses {
            assert!(
                self.clean.all(bytes, true),
                "DMA bypasses the cache over lines that are not known to be clean"
            );
        } else {
            assert!(
                self.stale.all(bytes, false),
                "the cache is used for lines that DMA wrote past it, before they were cleaned"
            );
        }
        match (writes, bypasses) {
            (true, true) => self.stale.set(bytes, true),
            (true, false) => self.clean.set(bytes, false),
            (false, _) => {}
        }
    }
}

/// Tells the instruction model that the cache holds none of these addresses, as after the system
/// has flushed and invalidated it. On silicon it does nothing.
///
/// The instruction model forgets this when HMX is unlocked.
#[inline]
pub fn declare_clean(bytes: Range<usize>) {
    if cfg!(any(feature = "qemu", not(target_feature = "hvx"))) {
        note_clean(bytes);
    }
}

/// [`declare_clean`] in any build. The opcode level runs the instruction model in one for silicon.
pub fn note_clean(bytes: Range<usize>) {
    with_units(|Units { cache, .. }| {
        cache.clean.set(&bytes, true);
        cache.stale.set(&bytes, false);
    });
}

/// `dccleaninva(address)`.
///
/// # Safety
///
/// The address must be mapped.
pub unsafe fn cache_clean(address: *const u8) {
    #[cfg(not(target_arch = "hexagon"))]
    if let Some(view) = super::cache::View::around(address) {
        // SAFETY: as on silicon, no other thread may be using the line.
        return unsafe { view.clean(address) };
    }
    note_clean(address.addr()..address.addr() + 1);
}

/// `l2fetch`, which stands for the loads that follow it.
#[allow(dead_code, reason = "silicon fetches")]
pub fn l2_fetch(bytes: Range<usize>) {
    let load = Access {
        bypasses: false,
        writes: false,
    };
    if !bytes.is_empty() {
        with_units(|units| units.cache.admit(&bytes, load));
    }
}
