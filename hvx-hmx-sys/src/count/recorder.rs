//! The calling thread's counters.

use core::cell::{Cell, RefCell};
use core::ops::Range;
use std::boxed::Box;
use std::vec::Vec;

/// Whether the work is done too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// It is.
    Real,
    /// It is only counted.
    Dry,
}

/// The use of one hot loop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Loop {
    /// The path of its function.
    pub function: &'static str,
    /// Values that one trip handles.
    pub values_per_trip: usize,
    /// Times the loop was reached.
    pub entries: u64,
    /// Trips in all.
    pub trips: u64,
}

/// Work for a unit that runs beside the thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Queued {
    /// A run of HMX instructions.
    Hmx(HmxWork),
    /// One DMA descriptor, of this many bytes, that goes through the cache.
    Dma(u64),
    /// The thread waited for DMA.
    DmaWait,
    /// One DMA descriptor, of this many bytes, that bypasses the cache.
    BypassingDma(u64),
}

/// HMX instructions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct HmxWork {
    /// Products of two FP16 tiles.
    pub steps: u64,
    /// Integer products of 32 columns.
    pub narrow_steps: u64,
    /// Integer products of 64 columns.
    pub wide_steps: u64,
    /// Tiles converted and stored.
    pub stores: u64,
    /// Loads of scales and biases.
    pub biases: u64,
    /// Times the thread worked out how much of its operands lies inside a page.
    pub splits: u64,
    /// Times the thread polled DMA between them.
    pub polls: u64,
    /// Times the thread took the place of a product's activations from the bits of a word.
    pub choices: u64,
}

/// Work that was asked for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counts {
    /// Hot loops, in the order in which they ended first.
    pub loops: Vec<Loop>,
    /// HVX instructions outside hot loops.
    pub loose_instructions: u64,
    /// Moves from a vector to a scalar register, which stall a thread.
    pub extracts: u64,
    /// What HMX and DMA were given, in order.
    pub queued: Vec<Queued>,
    /// Bytes of ordinary memory read or written without DMA.
    pub plain_bytes: u64,
    /// What kernels say that their heavier scalar work takes.
    pub scalar_packets: u64,
}

/// From a head, a group of queries and a word's number, the bits of 32 groups of keys.
type Lists = Box<dyn Fn(usize, usize, usize) -> u32>;

std::thread_local! {
    static MODE: Cell<Option<Mode>> = const { Cell::new(None) };
    static INSTRUCTIONS: Cell<u64> = const { Cell::new(0) };
    /// With the score blocks that have been seen.
    static RETRIES: Cell<Option<(Retries, u64)>> = const { Cell::new(None) };
    static LISTS: RefCell<Option<Lists>> = const { RefCell::new(None) };
    static COUNTS: RefCell<Counts> = RefCell::default();
}

/// Runs `work` while counting on this thread. [`take`] collects the counts, during or afterwards.
pub fn record<R>(mode: Mode, work: impl FnOnce() -> R) -> R {
    struct Restore(Option<Mode>);
    impl Drop for Restore {
        fn drop(&mut self) {
            MODE.set(self.0);
        }
    }
    take();
    RETRIES.set(None);
    LISTS.set(None);
    let _restore = Restore(MODE.replace(Some(mode)));
    work()
}

/// What was counted since the last call.
pub fn take() -> Counts {
    Counts {
        loose_instructions: INSTRUCTIONS.take(),
        ..COUNTS.take()
    }
}

/// Whether this is a dry run, in which results mean nothing.
#[inline]
pub fn is_dry() -> bool {
    MODE.get() == Some(Mode::Dry)
}

/// A dry run has no scores, so it is told how many of attention's score blocks to retry.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Retries {
    /// Of all score blocks.
    pub share: f64,
    /// So many in a row.
    pub run: u64,
}

/// Holds for the rest of the dry run under way.
pub fn plant_retries(retries: Retries) {
    RETRIES.set((is_dry() && retries.share > 0.0).then_some((retries, 0)));
}

/// The planted retries among `blocks`, each of which is one bit.
pub fn dry_retries(blocks: u32) -> u32 {
    let Some((retries, mut seen)) = RETRIES.get().filter(|_| is_dry()) else {
        return 0;
    };
    let period = (retries.run as f64 / retries.share) as u64;
    let mut planted = 0;
    for bit in (0..u32::BITS).filter(|bit| blocks >> bit & 1 == 1) {
        // In the middle of each period, so that a short run is not charged more than its share.
        planted |= u32::from((seen + period / 2) % period < retries.run) << bit;
        seen += 1;
    }
    RETRIES.set(Some((retries, seen)));
    planted
}

/// A dry run has no lists either, so it is told those of sparse attention, for the rest of the run.
pub fn plant_lists(lists: impl Fn(usize, usize, usize) -> u32 + 'static) {
    LISTS.set(Some(Box::new(lists)));
}

/// In a dry run, one word of all that is planted for some `groups` of queries.
pub fn dry_list(head: usize, groups: Range<usize>, word: usize) -> Option<u32> {
    is_dry().then(|| {
        LISTS.with_borrow(|lists| {
            let lists = lists.as_ref().expect("a dry run of sparse attention needs planted lists");
            groups.fold(0, |all, group| all | lists(head, group, word))
        })
    })
}

/// Notes scalar work that is too much to leave out.
pub fn scalar_packets(packets: usize) {
    add(|counts| counts.scalar_packets += packets as u64);
}

#[inline]
fn add(change: impl FnOnce(&mut Counts)) {
    if MODE.get().is_some() {
        COUNTS.with_borrow_mut(change);
    }
}

/// Notes bytes of ordinary memory that are read or written without DMA.
pub fn plain_bytes(bytes: usize) {
    add(|counts| counts.plain_bytes += bytes as u64);
}

#[inline(always)]
pub(crate) fn instruction() {
    INSTRUCTIONS.set(INSTRUCTIONS.get().wrapping_add(1));
}

pub(crate) fn extract() {
    add(|counts| counts.extracts += 1);
}

pub(crate) fn dma(bytes: usize, bypasses: bool) {
    let queued = match bypasses {
        true => Queued::BypassingDma(bytes as u64),
        false => Queued::Dma(bytes as u64),
    };
    add(|counts| counts.queued.push(queued));
}

pub(crate) fn dma_poll() {
    add_to_hmx(|run| run.polls += 1);
}

pub(crate) fn dma_wait() {
    add(|counts| counts.queued.push(Queued::DmaWait));
}

pub(crate) fn hmx(steps: usize, stores: u64, biases: u64) {
    add_to_hmx(|run| {
        run.steps += steps as u64;
        run.stores += stores;
        run.biases += biases;
    });
}

pub(crate) fn hmx_integers(steps: usize, is_wide: bool) {
    add_to_hmx(|run| match is_wide {
        true => run.wide_steps += steps as u64,
        false => run.narrow_steps += steps as u64,
    });
}

pub(crate) fn hmx_choice() {
    add_to_hmx(|run| run.choices += 1);
}

pub(crate) fn hmx_split() {
    add_to_hmx(|run| run.splits += 1);
}

#[inline]
fn add_to_hmx(change: impl FnOnce(&mut HmxWork)) {
    add(|counts| match counts.queued.last_mut() {
        Some(Queued::Hmx(run)) => change(run),
        _ => {
            let mut run = HmxWork::default();
            change(&mut run);
            counts.queued.push(Queued::Hmx(run));
        }
    });
}

/// A real run counts the trips that happen, and a dry run those that the iterator promises.
struct Hot<I> {
    items: Option<I>,
    tally: Tally,
}

struct Tally {
    record: Loop,
    instructions_before: u64,
}

#[doc(hidden)]
#[inline]
pub fn hot<F, I: ExactSizeIterator>(
    _site: F,
    values_per_trip: usize,
    items: I,
) -> impl Iterator<Item = I::Item> {
    let dry = is_dry();
    let record = Loop {
        function: core::any::type_name::<F>(),
        values_per_trip,
        entries: 1,
        trips: if dry { items.len() as u64 } else { 0 },
    };
    Hot {
        items: (!dry).then_some(items),
        tally: Tally {
            record,
            instructions_before: INSTRUCTIONS.get(),
        },
    }
}

impl<I: Iterator> Iterator for Hot<I> {
    type Item = I::Item;

    #[inline]
    fn next(&mut self) -> Option<I::Item> {
        let item = self.items.as_mut()?.next()?;
        self.tally.record.trips += 1;
        Some(item)
    }
}

impl Drop for Tally {
    fn drop(&mut self) {
        INSTRUCTIONS.set(self.instructions_before);
        add(|counts| {
            let site = self.record.function;
            let function = site.strip_suffix("::{{closure}}").unwrap_or(site);
            match counts.loops.iter_mut().find(|known| known.function == function) {
                Some(known) => {
                    known.entries += 1;
                    known.trips += self.record.trips;
                }
                None => counts.loops.push(Loop { function, ..self.record }),
            }
        });
    }
}
