//! Counts the work that kernels ask for, in a real run or a dry one. On Hexagon nothing is counted.
//!
//! A dry run goes through a kernel's real loop nest, but skips the trips of [`hot!`](crate::hot)
//! loops, HMX's arithmetic and DMA's copies.

/// Marks the innermost HVX loop of a function: `for item in hot!(values_per_trip, items)`.
///
/// The function must be `#[inline(never)]` and have only this one hot loop, because the cost model
/// finds the loop's packets by the function's name. `items` must know its length.
#[macro_export]
macro_rules! hot {
    ($values:expr, $items:expr) => {
        $crate::count::hot(
            || (),
            $values,
            ::core::iter::IntoIterator::into_iter($items),
        )
    };
}

cfg_select! {
    target_arch = "hexagon" => {
        #[doc(hidden)]
        #[inline(always)]
        pub fn hot<F, I: ExactSizeIterator>(_: F, _: usize, items: I) -> I {
            items
        }

        /// Notes bytes of ordinary memory that are read or written without DMA.
        #[inline(always)]
        pub fn plain_bytes(_: usize) {}

        /// Whether this is a dry run, in which results mean nothing.
        #[inline(always)]
        pub fn is_dry() -> bool {
            false
        }

        #[doc(hidden)]
        #[inline(always)]
        pub fn dry_retries(_: u32) -> u32 {
            0
        }

        #[doc(hidden)]
        #[inline(always)]
        pub fn dry_list(_: usize, _: core::ops::Range<usize>, _: usize) -> Option<u32> {
            None
        }

        #[doc(hidden)]
        #[inline(always)]
        pub fn scalar_packets(_: usize) {}

        pub(crate) fn dma(_: usize, _: bool) {}
        pub(crate) fn dma_poll() {}
        pub(crate) fn dma_wait() {}
        pub(crate) fn extract() {}
        pub(crate) fn hmx(_: usize, _: u64, _: u64) {}
        pub(crate) fn hmx_choice() {}
        pub(crate) fn hmx_integers(_: usize, _: bool) {}
        pub(crate) fn hmx_split() {}
    }
    _ => {
        mod recorder;
        pub use recorder::{Counts, HmxWork, Loop, Mode, Queued, hot, is_dry, plain_bytes, record, take};
        #[doc(hidden)]
        pub use recorder::{Retries, dry_list, dry_retries, plant_lists, plant_retries, scalar_packets};
        pub(crate) use recorder::{dma, dma_poll, dma_wait, extract, hmx, hmx_choice, hmx_integers, hmx_split, instruction};
    }
}
