//! The DMA engine. It reads the same descriptors as the real one.

use core::ops::Range;
use core::ptr::null_mut;

use super::bypass::Access;
#[cfg(not(target_arch = "hexagon"))]
use super::cache::View;
use super::state::{Units, with_units};
use super::{Completion, poison, settings};
use crate::dma::RUNNING;
use crate::{Descriptor, Transfer, count};

/// The chain of descriptors that have been started and not waited for.
pub(super) struct DmaState {
    head: *mut Descriptor,
    tail: *mut Descriptor,
}

impl DmaState {
    pub(super) const IDLE: Self = Self {
        head: null_mut(),
        tail: null_mut(),
    };

    fn chain(&self) -> impl Iterator<Item = *mut Descriptor> + use<> {
        let present = |at: *mut Descriptor| (!at.is_null()).then_some(at);
        core::iter::successors(present(self.head), move |&at| {
            // SAFETY: whoever started a descriptor keeps it valid until the wait.
            present(unsafe { (*at).next })
        })
    }

    fn transfers(&self) -> impl Iterator<Item = Transfer> + use<> {
        // SAFETY: as in `chain`.
        self.chain().map(|at| decode(unsafe { &*at }))
    }

    /// Whether a copy in flight writes any of `bytes`.
    pub(super) fn writes(&self, bytes: &Range<usize>) -> bool {
        self.transfers()
            .any(|t| touches(&t, t.to, t.to_stride, bytes))
    }

    /// Whether a copy in flight reads any of `bytes`.
    pub(super) fn reads(&self, bytes: &Range<usize>) -> bool {
        self.transfers()
            .any(|t| touches(&t, t.from, t.from_stride, bytes))
    }
}

fn touches(transfer: &Transfer, start: *const u8, stride: usize, bytes: &Range<usize>) -> bool {
    let start = start.addr();
    if bytes.end <= start {
        return false;
    }
    // The first row that ends after `bytes` begins.
    let row = (bytes.start + 1).saturating_sub(start + transfer.row_bytes);
    let row = row.div_ceil(stride.max(1));
    row < transfer.rows && start + row * stride < bytes.end
}

fn decode(descriptor: &Descriptor) -> Transfer {
    let Descriptor {
        control,
        from,
        to,
        shape,
        ..
    } = *descriptor;
    let length = control as usize & Descriptor::LONGEST;
    let [_, size, strides, _] = shape.map(|word| word as usize);
    let [row_bytes, rows, from_stride, to_stride] = match (control >> 24 & 3, shape[0]) {
        (0, _) => [length, 1, length, length],
        (1, 0) => [size & 0xFFFF, size >> 16, strides & 0xFFFF, strides >> 16],
        (1, Descriptor::WIDE_TYPE) => {
            let rows = size >> 24 | (strides & 0xFF) << 8;
            [size & Descriptor::LONGEST, rows, strides >> 8, length]
        }
        _ => panic!("unknown kind of DMA descriptor"),
    };
    Transfer {
        from,
        to,
        row_bytes,
        rows,
        from_stride,
        to_stride,
    }
}

/// The copy that a descriptor makes: past the cache, a `CachedRegion` is its shared memory.
fn reached(descriptor: &Descriptor) -> Transfer {
    let transfer = decode(descriptor);
    let end = |address: *const u8, _flag: u32| {
        #[cfg(not(target_arch = "hexagon"))]
        if descriptor.control & _flag != 0
            && let Some(view) = View::around(address)
        {
            return view.behind(address);
        }
        address.cast_mut()
    };
    Transfer {
        from: end(transfer.from, Descriptor::BYPASS_FROM),
        to: end(transfer.to, Descriptor::BYPASS_TO),
        ..transfer
    }
}

/// Holds one end of a copy to the rules of the cache.
unsafe fn admit(units: &mut Units, transfer: &Transfer, access: Access) {
    let (start, stride) = match access.writes {
        true => (transfer.to.cast_const(), transfer.to_stride),
        false => (transfer.from, transfer.from_stride),
    };
    #[cfg(not(target_arch = "hexagon"))]
    if let Some(view) = View::around(start) {
        for row in (0..transfer.rows).filter(|_| access.bypasses) {
            let row = start.wrapping_add(row * stride);
            // SAFETY: whoever started the copy vouches for its rows.
            unsafe { view.bypass(row, transfer.row_bytes, access.writes) };
        }
        return;
    }
    if units.hmx.is_outside_vtcm(start.addr()) {
        let end = start.addr() + (transfer.rows - 1) * stride + transfer.row_bytes;
        units.cache.admit(&(start.addr()..end), access);
    }
}

/// Calls `work` on the source and destination of each row, unless this is a dry run.
fn each_row(transfer: &Transfer, work: impl Fn(*const u8, *mut u8)) {
    if !count::is_dry() {
        (0..transfer.rows)
            .map(|row| transfer.row(row))
            .for_each(|(from, to)| work(from, to));
    }
}

unsafe fn finish(descriptor: *mut Descriptor) {
    // SAFETY: whoever started the descriptor vouches for it and for its rows.
    unsafe {
        if (*descriptor).control & Descriptor::DONE == 0 {
            let transfer = reached(&*descriptor);
            each_row(&transfer, |from, to| to.copy_from(from, transfer.row_bytes));
            (*descriptor).control |= Descriptor::DONE;
        }
    }
}

unsafe fn issue(units: &mut Units, descriptor: *mut Descriptor) {
    assert!(descriptor.is_aligned(), "a DMA descriptor is misaligned");
    // SAFETY: the caller vouches for the descriptor.
    let (transfer, control) = unsafe { (decode(&*descriptor), (*descriptor).control) };
    assert!(
        transfer.rows > 0 && transfer.row_bytes > 0,
        "a DMA transfer is empty"
    );
    let bypasses = [Descriptor::BYPASS_FROM, Descriptor::BYPASS_TO].map(|flag| control & flag != 0);
    for (bypasses, writes) in bypasses.into_iter().zip([false, true]) {
        // SAFETY: the caller vouches for the rows.
        unsafe { admit(units, &transfer, Access { bypasses, writes }) };
    }
    for tile in units.hmx.unfinished() {
        let early = touches(&transfer, transfer.from, transfer.from_stride, &tile)
            || touches(&transfer, transfer.to, transfer.to_stride, &tile);
        assert!(!early, "DMA touches an HMX result before it was waited for");
    }
    count::dma(transfer.rows * transfer.row_bytes, bypasses == [true; 2]);
    units.dma.tail = descriptor;
    // SAFETY: the caller vouches for the rows.
    unsafe {
        match settings().completion {
            Completion::Immediate => finish(descriptor),
            _ => each_row(&reached(&*descriptor), |_, to| {
                poison::fill(to, transfer.row_bytes)
            }),
        }
    }
}

/// `dmstart(first)`.
///
/// # Safety
///
/// The descriptor and the memory that it names must stay valid until [`dma_wait`].
pub unsafe fn dma_start(first: *mut Descriptor) {
    with_units(|units| {
        assert!(
            units.dma.head.is_null(),
            "DMA was started while it was busy"
        );
        // SAFETY: the caller vouches for it.
        unsafe { issue(units, first) };
        units.dma.head = first;
    });
}

/// `dmlink(tail, next)`.
///
/// # Safety
///
/// As [`dma_start`].
pub unsafe fn dma_link(tail: *mut Descriptor, next: *mut Descriptor) {
    with_units(|units| {
        assert!(
            tail == units.dma.tail,
            "DMA was linked to a descriptor that is not the last"
        );
        // SAFETY: the caller vouches for both.
        unsafe {
            issue(units, next);
            (*tail).next = next;
        }
    });
}

/// `dmpoll`: returns the status. Copies that finish only when they are waited for are running.
pub fn dma_poll() -> u32 {
    count::dma_poll();
    let is_idle = with_units(|units| units.dma.head.is_null());
    match is_idle || settings().completion == Completion::Immediate {
        true => 0,
        false => RUNNING,
    }
}

/// `dmwait`: returns the status, which is 0 for idle.
pub fn dma_wait() -> u32 {
    count::dma_wait();
    let engine = with_units(|units| core::mem::replace(&mut units.dma, DmaState::IDLE));
    // SAFETY: whoever started these vouches for them until now.
    let finish = |descriptor| unsafe { finish(descriptor) };
    if settings().completion == Completion::Reordered {
        let last_first = (0..engine.chain().count()).rev();
        last_first
            .filter_map(|at| engine.chain().nth(at))
            .for_each(finish);
    }
    engine.chain().for_each(finish);
    0
}
