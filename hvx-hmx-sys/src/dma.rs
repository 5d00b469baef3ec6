//! The calling thread's DMA engine.

use core::marker::PhantomData;
use core::ops::Range;

use bytemuck::Zeroable;

use crate::units;

/// Whether the two-dimensional descriptor with 24-bit fields exists.
const WIDE: bool = cfg!(any(not(target_feature = "hvx"), target_feature = "hvxv75"));
/// The engine's state is in the low bits of its status: idle is 0, and 2 is an error.
const STATE: u32 = 3;
pub(crate) const RUNNING: u32 = 1;

/// One request to the engine. [`Dma`] fills these in.
// Addresses are pointer-sized, so on Hexagon this is the layout that the engine reads.
#[derive(Clone, Copy, Debug, Zeroable)]
#[repr(C, align(64))]
pub struct Descriptor {
    pub(crate) next: *mut Descriptor,
    pub(crate) control: u32,
    pub(crate) from: *const u8,
    pub(crate) to: *mut u8,
    pub(crate) shape: [u32; 4],
}

#[cfg(target_arch = "hexagon")]
static_assertions::const_assert_eq!(core::mem::offset_of!(Descriptor, shape), 16);

impl Descriptor {
    /// An unused descriptor.
    pub const EMPTY: Self = bytemuck::zeroed();

    pub(crate) const TWO_DIMENSIONS: u32 = 1 << 24;
    pub(crate) const BYPASS_TO: u32 = 1 << 28;
    pub(crate) const BYPASS_FROM: u32 = 1 << 29;
    pub(crate) const DONE: u32 = 1 << 31;
    pub(crate) const WIDE_TYPE: u32 = 9;
    pub(crate) const LONGEST: usize = (1 << 24) - 1;

    fn new(transfer: &Transfer, flags: u32) -> Self {
        let [bytes, rows] = [transfer.row_bytes as u32, transfer.rows as u32];
        let [from, to] = [transfer.from_stride as u32, transfer.to_stride as u32];
        let (control, shape) = if rows == 1 {
            (bytes, [0; 4])
        } else if WIDE {
            let shape = [
                Self::WIDE_TYPE,
                bytes | rows << 24,
                rows >> 8 | from << 8,
                0,
            ];
            (Self::TWO_DIMENSIONS | to, shape)
        } else {
            (
                Self::TWO_DIMENSIONS,
                [0, bytes | rows << 16, from | to << 16, 0],
            )
        };
        Self {
            next: core::ptr::null_mut(),
            control: control | flags,
            from: transfer.from,
            to: transfer.to,
            shape,
        }
    }
}

/// A copy of `rows` rows of `row_bytes` each. Strides are in bytes.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Transfer {
    pub from: *const u8,
    pub to: *mut u8,
    pub row_bytes: usize,
    pub rows: usize,
    pub from_stride: usize,
    pub to_stride: usize,
}

impl Transfer {
    /// A copy of one run of bytes.
    pub fn contiguous(from: *const u8, to: *mut u8, bytes: usize) -> Self {
        Self {
            from,
            to,
            row_bytes: bytes,
            rows: 1,
            from_stride: bytes,
            to_stride: bytes,
        }
    }

    pub(crate) fn row(&self, row: usize) -> (*const u8, *mut u8) {
        let from = self.from.wrapping_add(row * self.from_stride);
        (from, self.to.wrapping_add(row * self.to_stride))
    }
}

/// A queue of copies, which may finish in any order. Outside VTCM they go through the DSP's
/// cache, so they agree with its loads and stores, unless they are told to
/// [bypass it](Dma::bypassing_cache). A thread has one engine: use one `Dma` at a time.
pub struct Dma<'a> {
    descriptors: *mut [Descriptor],
    used: usize,
    /// The addresses at which copies bypass the cache.
    uncached: Range<usize>,
    borrow: PhantomData<&'a mut [Descriptor]>,
}

impl<'a> Dma<'a> {
    /// `descriptors` must be in ordinary memory. When they run out, [`Dma::start`] waits.
    /// `vtcm` is the range of addresses that have no cache.
    pub fn new(descriptors: &'a mut [Descriptor], vtcm: Range<usize>) -> Self {
        assert!(!descriptors.is_empty());
        Self {
            descriptors,
            used: 0,
            uncached: vtcm,
            borrow: PhantomData,
        }
    }

    /// Makes every copy bypass the cache, which is faster.
    ///
    /// [`clean`] what the DSP has stored to before a copy touches its lines, and what a copy has
    /// written before the DSP loads or stores there. Otherwise either side may see old bytes.
    #[must_use]
    pub fn bypassing_cache(mut self) -> Self {
        self.uncached = 0..usize::MAX;
        self
    }

    /// Starts a copy of any size.
    ///
    /// # Safety
    ///
    /// Until [`Dma::wait`] returns or this is dropped, one of which must happen, the source must
    /// stay valid and unchanged, and the destination valid and otherwise unused.
    pub unsafe fn start(&mut self, mut transfer: Transfer) {
        let (row_bytes, rows) = (transfer.row_bytes, transfer.rows);
        let (from_stride, to_stride) = (transfer.from_stride, transfer.to_stride);
        if row_bytes == 0 {
            return;
        }
        if from_stride == row_bytes && to_stride == row_bytes {
            transfer = Transfer::contiguous(transfer.from, transfer.to, rows * row_bytes);
        }
        let widest = if WIDE { Descriptor::LONGEST } else { 0xFFFF };
        let fits = transfer.row_bytes.max(from_stride).max(to_stride) <= widest;
        let most_rows = if fits { 0xFFFF } else { 1 };
        for row in (0..transfer.rows).step_by(most_rows) {
            let (from, to) = transfer.row(row);
            for byte in (0..transfer.row_bytes).step_by(Descriptor::LONGEST) {
                self.push(&Transfer {
                    from: from.wrapping_add(byte),
                    to: to.wrapping_add(byte),
                    row_bytes: Descriptor::LONGEST.min(transfer.row_bytes - byte),
                    rows: most_rows.min(transfer.rows - row),
                    ..transfer
                });
            }
        }
    }

    fn push(&mut self, transfer: &Transfer) {
        if self.used == self.descriptors.len() {
            self.wait();
        }
        let bypass = |address: usize, flag| {
            if self.uncached.contains(&address) {
                flag
            } else {
                0
            }
        };
        let flags = bypass(transfer.from.addr(), Descriptor::BYPASS_FROM)
            | bypass(transfer.to.addr(), Descriptor::BYPASS_TO);
        // SAFETY: the slot is borrowed and idle, and `start`'s caller vouches for the memory.
        unsafe {
            let slot = self.descriptors.cast::<Descriptor>().add(self.used);
            slot.write(Descriptor::new(transfer, flags));
            match self.used {
                0 => units::dma_start(slot),
                _ => units::dma_link(slot.sub(1), slot),
            }
        }
        self.used += 1;
    }

    /// Keeps the copies going. The engine halts at a TLB miss until its thread polls or waits, so
    /// call this every few microseconds of other work. With no copy in flight it issues nothing.
    ///
    /// # Panics
    ///
    /// As [`Dma::wait`].
    #[inline]
    pub fn poll(&mut self) {
        // SAFETY: it only reads the status.
        if self.used > 0 && unsafe { units::dma_poll() } & STATE != RUNNING {
            // It returns at once, or reports the error.
            self.wait();
        }
    }

    /// Returns when every copy is done.
    ///
    /// # Panics
    ///
    /// If the engine reports an error, such as an address that is not mapped.
    #[inline]
    pub fn wait(&mut self) {
        if core::mem::take(&mut self.used) > 0 {
            // SAFETY: it only waits.
            let status = unsafe { units::dma_wait() };
            assert!(status & STATE == 0, "the DMA engine failed");
        }
    }
}

impl Drop for Dma<'_> {
    #[inline]
    fn drop(&mut self) {
        self.wait();
    }
}

/// Starts to fetch `data`, which is in ordinary memory, into the L2 cache for loads that follow.
///
/// It is only a hint, and covers at most 65,535 lines of 128 bytes. All of `data` is added to
/// [`count::plain_bytes`](crate::count::plain_bytes).
#[inline]
pub fn prefetch<T>(data: &[T]) {
    crate::count::plain_bytes(size_of_val(data));
    units::l2_fetch(data.as_ptr().cast(), size_of_val(data).min(0xFFFF * 128));
}

/// Flushes and invalidates the cache's lines of `data`, which is in ordinary memory.
///
/// For megabytes, the system's call that cleans the whole cache is faster.
#[inline]
pub fn clean<T>(data: &[T]) {
    /// No Hexagon has shorter lines in either level of its cache.
    const STEP: usize = 32;
    let (start, bytes) = (data.as_ptr().cast::<u8>(), size_of_val(data));
    // Steps from an odd start may end a line short of the last byte.
    for offset in (0..bytes).step_by(STEP).chain(bytes.checked_sub(1)) {
        // SAFETY: the byte is borrowed, and cleaning changes no value that the DSP has stored.
        unsafe { units::cache_clean(start.add(offset)) };
    }
    units::cache_wait();
}
