//! The instruction model's address space, in which a piece is a mapping of its own, as on the DSP.
//!
//! So a kernel that strays past a piece, or uses one that the window has dropped, faults at once.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Range;
use std::os::fd::RawFd;
use std::ptr::NonNull;

use heterovdiff_layout::message::Run;
use heterovdiff_skel::{Failure, Mapper};
use memmap2::{MmapOptions, MmapRaw};
use rustix::mm::{MprotectFlags, mprotect};

use super::link::Watch;

/// Dropped pieces whose addresses are not yet reused.
const QUARANTINE: usize = 64;

unsafe extern "C" {
    /// The C library's. `rustix::param::page_size` reads the vDSO, which valgrind unmaps.
    safe fn getpagesize() -> std::ffi::c_int;
}

#[derive(Default)]
pub(super) struct Space {
    /// The descriptor and the length of each offered region.
    pub(super) regions: BTreeMap<i32, (RawFd, usize)>,
    /// The addresses of offered regions that have no descriptor, and so are used where they are.
    pub(super) plain: BTreeMap<i32, Range<usize>>,
    /// By address, each with its length.
    pieces: BTreeMap<usize, (MmapRaw, usize)>,
}

impl Space {
    /// The mapper for one request, which may have `budget` bytes mapped.
    pub(super) fn during<'a>(&'a mut self, budget: usize, watch: Watch<'a>) -> Mappings<'a> {
        Mappings {
            space: self,
            budget,
            watch,
            dropped: Vec::new(),
        }
    }
}

pub(super) struct Mappings<'a> {
    space: &'a mut Space,
    budget: usize,
    watch: Watch<'a>,
    dropped: Vec<MmapRaw>,
}

// SAFETY: the instruction model leads on the calling thread, so `watch` never leaves that.
unsafe impl Send for Mappings<'_> {}

/// Makes a mapping fault from byte `start` on, which is on a page boundary.
fn forbid(map: &MmapRaw, start: usize) {
    let (address, len) = (map.as_mut_ptr().wrapping_add(start), map.len() - start);
    // SAFETY: the pages are the mapping's own, and are meant to fault.
    let _ = unsafe { mprotect(address.cast(), len, MprotectFlags::empty()) };
}

// SAFETY: each piece stays mapped until `unmap`, and a run holds the guards of its buffers.
unsafe impl Mapper for Mappings<'_> {
    fn map(&mut self, region: i32, bytes: Range<usize>) -> Option<NonNull<u8>> {
        let Space {
            regions,
            plain,
            pieces,
        } = self.space;
        if let Some(whole) = plain.get(&region) {
            let start = std::ptr::with_exposed_provenance_mut(whole.start + bytes.start);
            return NonNull::new(start)
                .filter(|_| bytes.end <= whole.len().next_multiple_of(Run::PAGE));
        }
        let is_inside = |&&(_, len): &&(_, usize)| bytes.end <= len.next_multiple_of(Run::PAGE);
        let &(fd, _) = regions.get(&region).filter(is_inside)?;
        let mapped: usize = pieces.values().map(|(_, len)| len).sum();
        assert!(
            mapped + bytes.len() <= self.budget,
            "the window is over its budget"
        );
        let page = getpagesize() as usize;
        let guard = bytes.len().next_multiple_of(page);
        let mut options = MmapOptions::new();
        options.offset(bytes.start as u64).len(guard + page);
        let map = options.map_raw(fd).ok()?;
        forbid(&map, guard);
        let address = NonNull::new(map.as_mut_ptr())?;
        pieces.insert(address.addr().get(), (map, bytes.len()));
        Some(address)
    }

    unsafe fn unmap(&mut self, bytes: NonNull<[u8]>) {
        let address = bytes.addr().get();
        if self.space.plain.values().any(|one| one.contains(&address)) {
            return;
        }
        let piece = self.space.pieces.remove(&address);
        let (map, _) = piece
            .filter(|&(_, len)| len == bytes.len())
            .expect("only a whole piece is unmapped");
        forbid(&map, 0);
        if self.dropped.len() == QUARANTINE {
            self.dropped.remove(0);
        }
        self.dropped.push(map);
    }

    fn clean(&mut self, bytes: Option<NonNull<[u8]>>) -> Result<(), Failure> {
        // A run looks into its mailbox now. The host has no thread of its own here, so it acts first.
        if bytes.is_some() {
            (self.watch)();
        }
        Ok(())
    }
}
