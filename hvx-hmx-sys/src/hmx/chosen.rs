//! FP16 products with only some of the activations, which the bits of a word choose.
//!
//! They are often one or two tiles deep, which HMX finishes sooner than [`Hmx::accumulate`] has
//! looked for the pages' edges. So these look once for all.

use super::{DEEPEST, Hmx, Operand, Tile, cut, room};
use crate::count;

impl Hmx {
    /// As [`Hmx::products`], but only for each run `n` of activations whose bit `n` is set in
    /// `chosen`. The results follow one another.
    #[doc(hidden)]
    #[inline(never)]
    pub fn chosen_products(
        &mut self,
        activations: &[Tile],
        mut chosen: u64,
        weights: &[Tile],
        results: &mut [Tile],
    ) {
        let depth = weights.len();
        let activations = &activations[..reach(chosen) * depth];
        assert!(depth > 0 && chosen.count_ones() as usize == results.len());
        count::hmx_split();
        if depth > DEEPEST || !is_in_a_page(activations) || !is_in_a_page(weights) {
            return self.chosen_products_across_pages(activations, chosen, weights, results);
        }
        for result in results {
            count::hmx_choice();
            let run = activations
                .as_ptr()
                .wrapping_add(chosen.trailing_zeros() as usize * depth);
            // SAFETY: `activations` reaches to the end of the last chosen run.
            unsafe { Tile::multiply(run, weights.as_ptr(), depth) };
            self.store(result);
            chosen &= chosen - 1;
        }
    }

    #[cold]
    #[inline(never)]
    fn chosen_products_across_pages(
        &mut self,
        activations: &[Tile],
        mut chosen: u64,
        weights: &[Tile],
        results: &mut [Tile],
    ) {
        for result in results {
            count::hmx_choice();
            let first = chosen.trailing_zeros() as usize * weights.len();
            cut(&activations[first..][..weights.len()], weights);
            self.store(result);
            chosen &= chosen - 1;
        }
    }

    /// As [`Hmx::accumulate`], on only those activations `n` whose bit `n` is set in `chosen`. There
    /// is a tile of weights for each of them.
    #[doc(hidden)]
    #[inline(never)]
    pub fn accumulate_chosen(&mut self, activations: &[Tile], chosen: u64, weights: &[Tile]) {
        let activations = &activations[..reach(chosen)];
        assert!(chosen.count_ones() as usize == weights.len());
        count::hmx_split();
        if !is_in_a_page(activations) || !is_in_a_page(weights) {
            return accumulate_across_pages(activations, chosen, weights);
        }
        let mut next = weights.as_ptr();
        for (first, depth) in stretches(chosen) {
            // SAFETY: a stretch lies in `activations`, and `weights` has a tile for each chosen one.
            unsafe { Tile::multiply(activations.as_ptr().wrapping_add(first), next, depth) };
            next = next.wrapping_add(depth);
        }
    }
}

#[cold]
#[inline(never)]
fn accumulate_across_pages(activations: &[Tile], chosen: u64, mut weights: &[Tile]) {
    for (first, depth) in stretches(chosen) {
        cut(&activations[first..][..depth], &weights[..depth]);
        weights = &weights[depth..];
    }
}

/// The first and the count of each stretch of set bits. One instruction takes it whole, since
/// stretches are parted in the middle of the word.
#[inline(always)]
fn stretches(chosen: u64) -> impl Iterator<Item = (usize, usize)> {
    const MIDDLE: u64 = 1 << DEEPEST;
    let mut firsts = chosen & !(chosen << 1 & !MIDDLE);
    let mut lasts = chosen & !((chosen & !MIDDLE) >> 1);
    (0..firsts.count_ones()).map(move |_| {
        count::hmx_choice();
        let (first, last) = (firsts.trailing_zeros(), lasts.trailing_zeros());
        (firsts, lasts) = (firsts & (firsts - 1), lasts & (lasts - 1));
        (first as usize, (last + 1 - first) as usize)
    })
}

/// One more than the highest bit that is set.
#[inline(always)]
fn reach(chosen: u64) -> usize {
    (u64::BITS - chosen.leading_zeros()) as usize
}

#[inline(always)]
fn is_in_a_page(tiles: &[Tile]) -> bool {
    tiles.len() <= room(tiles)
}
