//! The row tiles that one sweep of a kernel makes, when it may leave some to another.

use core::iter;
use core::ops::Range;
use core::sync::atomic::{AtomicU32, Ordering::Relaxed};

use crate::pipeline::stages_of;

/// Flags that jobs set, and that the lead reads after their phase.
#[derive(Default)]
pub(crate) struct Marks([AtomicU32; Self::LEN / 32]);

impl Marks {
    pub(crate) const LEN: usize = 1024;

    pub(crate) fn set(&self, index: usize) {
        self.0[index / 32].fetch_or(1 << (index % 32), Relaxed);
    }

    pub(crate) fn has(&self, index: usize) -> bool {
        self.0[index / 32].load(Relaxed) >> (index % 32) & 1 == 1
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.iter().all(|word| word.load(Relaxed) == 0)
    }
}

/// Row tiles from `first` up to `end`. Marks count from `first`.
#[derive(Clone, Copy)]
pub(crate) struct RowSet<'a> {
    first: usize,
    end: usize,
    only: Option<&'a Marks>,
    rejected: Option<&'a Marks>,
}

impl<'a> RowSet<'a> {
    pub(crate) fn all(tiles: Range<usize>) -> Self {
        Self {
            first: tiles.start,
            end: tiles.end,
            only: None,
            rejected: None,
        }
    }

    /// Itself, in parts that marks can cover. It has none yet.
    pub(crate) fn parts(self) -> impl Iterator<Item = Self> {
        let firsts = (self.first..self.end).step_by(Marks::LEN);
        firsts.map(move |first| Self {
            first,
            end: self.end.min(first + Marks::LEN),
            ..self
        })
    }

    /// The same tiles, from which [`RowSet::reject`] can then remove some. `marks` starts empty.
    pub(crate) fn on_trial(self, marks: &'a Marks) -> Self {
        assert!(self.end - self.first <= Marks::LEN);
        Self {
            rejected: Some(marks),
            ..self
        }
    }

    pub(crate) fn reject(&self, tile: usize) {
        let marks = self.rejected.expect("the tiles are on trial");
        marks.set(tile - self.first);
    }

    /// The tiles that were removed, if there are any.
    pub(crate) fn rejected(self) -> Option<Self> {
        let marks = self.rejected.filter(|marks| !marks.is_empty())?;
        Some(Self {
            only: Some(marks),
            rejected: None,
            ..self
        })
    }

    /// Whether it is just the tiles from 0 up to `height`.
    pub(crate) fn is_all(&self, height: usize) -> bool {
        self.only.or(self.rejected).is_none() && (self.first, self.end) == (0, height)
    }

    pub(crate) fn len(&self) -> usize {
        self.runs(self.first..self.end).map(|run| run.len()).sum()
    }

    /// Its runs of adjacent tiles among `tiles`.
    pub(crate) fn runs(self, tiles: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        self.pieces(tiles, usize::MAX)
    }

    fn pieces(self, mut tiles: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
        tiles = tiles.start.max(self.first)..tiles.end.min(self.end);
        let has = move |tile: &usize| {
            let is_marked = |marks: &Marks| marks.has(tile - self.first);
            self.only.is_none_or(is_marked) && !self.rejected.is_some_and(is_marked)
        };
        iter::from_fn(move || {
            let first = tiles.find(has)?;
            tiles.start += tiles.clone().take(size - 1).take_while(has).count();
            Some(first..tiles.start)
        })
    }

    /// As [`stages`](crate::pipeline::stages). A piece is adjacent tiles, so it may be short.
    pub(crate) fn stages<const N: usize>(
        self,
        size: usize,
    ) -> impl Iterator<Item = [Range<usize>; N]> {
        stages_of(self.pieces(self.first..self.end, size), self.end..self.end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rejected_tiles_of_a_later_part_pass_through_the_stages_in_runs() {
        let (all, marks) = (RowSet::all(0..Marks::LEN + 9), Marks::default());
        assert!(all.parts().map(|part| part.len()).eq([Marks::LEN, 9]));
        let part = all.parts().last().unwrap().on_trial(&marks);
        assert!(part.rejected().is_none());
        for tile in [1025, 1026, 1027, 1032] {
            part.reject(tile);
        }
        assert!(part.runs(0..1030).eq([1024..1025, 1028..1030]));
        assert!(part.rejected().unwrap().stages(2).eq([
            [1025..1027, 0..0],
            [1027..1028, 1025..1027],
            [1032..1033, 1027..1028],
            [1033..1033, 1032..1033],
        ]));
    }
}
