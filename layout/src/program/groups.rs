//! Groups of adjacent tokens, and the operations that block-sparse attention is chosen with.

use core::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::record::word;
use super::{Tensor, limits};

/// How a sequence is cut into groups of adjacent tokens.
///
/// The groups come in *runs*, each of one size. The last run goes on for as long as the tokens do,
/// and the last group has those that are left. So a partly filled group takes no padding.
///
/// ```
/// use heterovdiff_layout::program::Groups;
///
/// assert!(Groups::of(64).ranges(150).eq([0..64, 64..128, 128..150]));
/// assert!(Groups::in_runs([(1, 64), (2, 16)]).ranges(96).eq([0..64, 64..80, 80..96]));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(transparent)]
pub struct Groups([[u32; 2]; limits::GROUP_RUNS]);

impl Groups {
    pub(super) const NONE: Self = Self([[0; 2]; limits::GROUP_RUNS]);

    /// Each of `size` tokens, from 1 to 256.
    #[must_use]
    pub fn of(size: usize) -> Self {
        Self::in_runs([(1, size)])
    }

    /// Up to eight runs, each as a count of groups and their size.
    #[must_use]
    pub fn in_runs(runs: impl IntoIterator<Item = (usize, usize)>) -> Self {
        /// A size that every program refuses. Zero would end the runs.
        const REFUSED: u32 = u32::MAX;
        let (mut groups, mut runs) = (Self::NONE, runs.into_iter());
        for (run, (count, size)) in groups.0.iter_mut().zip(runs.by_ref()) {
            *run = [word(count), if size == 0 { REFUSED } else { word(size) }];
        }
        if runs.next().is_some() {
            groups.0[0][1] = REFUSED;
        }
        groups
    }

    /// How many groups hold `tokens` tokens.
    #[must_use]
    pub fn count(&self, tokens: usize) -> usize {
        let last = tokens.checked_sub(1);
        last.map_or(0, |last| self.containing(last).saturating_add(1))
    }

    /// The tokens of each group, of `tokens` in all.
    pub fn ranges(&self, tokens: usize) -> impl ExactSizeIterator<Item = Range<usize>> + use<> {
        let groups = *self;
        (0..self.count(tokens)).map(move |group| groups.range(group, tokens))
    }

    /// The tokens of one group, of `tokens` in all.
    #[doc(hidden)]
    #[must_use]
    pub fn range(&self, mut group: usize, tokens: usize) -> Range<usize> {
        let mut start = 0_usize;
        for (count, size) in self.runs() {
            start = start.saturating_add(group.min(count).saturating_mul(size));
            match group.checked_sub(count) {
                Some(later) => group = later,
                None => return start.min(tokens)..start.saturating_add(size).min(tokens),
            }
        }
        tokens..tokens
    }

    /// The group of `token`.
    #[doc(hidden)]
    #[must_use]
    pub fn containing(&self, mut token: usize) -> usize {
        let mut first = 0_usize;
        for (count, size) in self.runs() {
            match token.checked_sub(count.saturating_mul(size)) {
                Some(later) => (first, token) = (first.saturating_add(count), later),
                None => return first.saturating_add(token.checked_div(size).unwrap_or(0)),
            }
        }
        first
    }

    /// The count and the size of each run. The last count is `usize::MAX`.
    #[doc(hidden)]
    pub fn runs(&self) -> impl Iterator<Item = (usize, usize)> {
        let mut runs = self.0.iter().take_while(|[_, size]| *size != 0).peekable();
        core::iter::from_fn(move || {
            let &[count, size] = runs.next()?;
            let count = runs.peek().map_or(usize::MAX, |_| count as usize);
            Some((count, size as usize))
        })
    }

    pub(super) fn is_valid(&self) -> bool {
        let (used, rest) = self.0.split_at(self.runs().count());
        !used.is_empty()
            && self.runs().all(|(_, size)| size <= limits::GROUP_SIZE)
            && rest.iter().all(|run| *run == [0; 2])
    }
}

/// The mean of each group's tokens. The result has a token for each group. The input passes
/// through FP16.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Pool {
    /// With a fixed count of tokens.
    pub input: Tensor,
    /// The groups of its tokens.
    pub groups: Groups,
}

impl Pool {
    /// The means of `groups` of `input`.
    #[must_use]
    pub const fn new(input: Tensor, groups: Groups) -> Self {
        Self { input, groups }
    }
}

/// `input + gate * pooled`, where each token takes its group's row of `pooled`. All three pass
/// through FP16, and so does the result.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Unpool {
    /// In the output's shape, with a fixed count of tokens.
    pub input: Tensor,
    /// In the output's shape.
    pub gate: Tensor,
    /// In the shape that [`Pool`] makes of the input.
    pub pooled: Tensor,
    /// The groups of the input's tokens.
    pub groups: Groups,
}

impl Unpool {
    /// Adds `gate * pooled` to `input`.
    #[must_use]
    pub const fn new(input: Tensor, gate: Tensor, pooled: Tensor, groups: Groups) -> Self {
        Self {
            input,
            gate,
            pooled,
            groups,
        }
    }
}

/// For each query and head, flags the keys with which it has the largest dot products.
///
/// The result has the queries' shape, but a channel for each key: 1 for `count` of them, and 0 for
/// the others. Of equal products, the earlier key's wins. On the means of groups, that makes the
/// lists of [sparse attention](super::Attention::with_lists). Both operands pass through FP16, and
/// the products may too.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Select {
    /// With a fixed count of tokens.
    pub queries: Tensor,
    /// Likewise, with at most 16,384, and heads as in attention.
    pub keys: Tensor,
    /// From 1 to the count of keys.
    pub count: usize,
}

impl Select {
    /// The best `count` of `keys` for each of `queries`.
    #[must_use]
    pub const fn new(queries: Tensor, keys: Tensor, count: usize) -> Self {
        Self {
            queries,
            keys,
            count,
        }
    }
}
