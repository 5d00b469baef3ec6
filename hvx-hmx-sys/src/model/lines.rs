//! A set of cache lines that needs no allocation.

use core::ops::Range;

/// Bytes in a line of the L2 cache.
pub(super) const LINE: usize = 128;
const MOST_EDGES: usize = 1024;

/// Runs of lines. When there are too many, the two that are closest become one.
pub(super) struct Lines {
    /// The first line of each run, then the one after its last, in rising order.
    edges: [usize; MOST_EDGES],
    len: usize,
}

impl Lines {
    pub(super) const NONE: Self = Self {
        edges: [0; MOST_EDGES],
        len: 0,
    };

    pub(super) fn clear(&mut self) {
        self.len = 0;
    }

    /// Whether every line of `bytes` is inside the set, or else whether every one is outside.
    pub(super) fn all(&self, bytes: &Range<usize>, inside: bool) -> bool {
        let (lines, edges) = (lines_of(bytes), &self.edges[..self.len]);
        let passed = edges.partition_point(|&edge| edge <= lines.start);
        (passed % 2 == 1) == inside && edges.get(passed).is_none_or(|&next| lines.end <= next)
    }

    /// Puts the lines of `bytes` inside the set, or else outside.
    pub(super) fn set(&mut self, bytes: &Range<usize>, inside: bool) {
        if bytes.is_empty() || self.all(bytes, inside) {
            return;
        }
        if self.len == MOST_EDGES {
            let gaps = (1..self.len - 1).step_by(2);
            let narrowest = gaps.min_by_key(|&at| self.edges[at + 1] - self.edges[at]);
            self.replace(narrowest.map_or(0..0, |at| at..at + 2), &[]);
        }
        let (lines, edges) = (lines_of(bytes), &self.edges[..self.len]);
        let first = edges.partition_point(|&edge| edge < lines.start);
        let end = edges.partition_point(|&edge| edge <= lines.end);
        // An end of the run is an edge unless its neighbour is on the same side already.
        let joins = |passed: usize| usize::from((passed % 2 == 1) == inside);
        let ends = [lines.start, lines.end];
        self.replace(first..end, &ends[joins(first)..2 - joins(end)]);
    }

    fn replace(&mut self, old: Range<usize>, new: &[usize]) {
        let next = old.start + new.len();
        self.edges.copy_within(old.end..self.len, next);
        self.edges[old.start..next].copy_from_slice(new);
        self.len = self.len - old.len() + new.len();
    }
}

/// The numbers of the lines that `bytes` touch.
pub(super) fn lines_of(bytes: &Range<usize>) -> Range<usize> {
    bytes.start / LINE..bytes.end.div_ceil(LINE)
}

#[test]
fn agrees_with_a_flag_for_each_line() {
    fn holds(changes: std::vec::Vec<(u8, u8, bool)>) -> bool {
        let (mut set, mut flags) = (Lines::NONE, [false; 48]);
        changes.into_iter().all(|(start, len, inside)| {
            let (start, len) = (usize::from(start % 40), 1 + usize::from(len % 8));
            let bytes = start * LINE + 5..(start + len) * LINE - 5;
            let flags = &mut flags[start..start + len];
            let agree = |side| set.all(&bytes, side) == flags.iter().all(|&flag| flag == side);
            let agreed = agree(false) && agree(true);
            flags.fill(inside);
            set.set(&bytes, inside);
            agreed
        })
    }
    let seeded = quickcheck::Gen::from_size_and_seed(64, 1);
    let mut runs = quickcheck::QuickCheck::new().rng(seeded);
    runs.quickcheck(holds as fn(_) -> _);
}

#[test]
fn a_full_set_loses_no_line() {
    let (mut set, run) = (Lines::NONE, |at: usize| at * at * LINE..at * at * LINE + 1);
    (0..MOST_EDGES).for_each(|at| set.set(&run(at), true));
    assert!((0..MOST_EDGES).all(|at| set.all(&run(at), true)));
    assert!(set.all(&(run(1000).start + LINE..run(1001).start), false));
}
