//! Appends keys or values to a cache.
//!
//! A cache is tiled as attention reads it, `[head][token tile][channel tile]`, with every tile of
//! values transposed. New tokens rarely start on a tile's edge. So each column of their tiles is
//! shifted down, and joined to the tokens that the cache's last tile holds already. Rows after the
//! last token become zeros, since HMX multiplies them too. Nothing else of the cache is touched.
//!
//! Each block of heads and token tiles takes three phases: DMA in, the join on HVX, DMA out.

use bytemuck::{cast_slice, cast_slice_mut};
use hvx_hmx_sys::{Tile, Vector, hot, hvx};

use crate::area::{Area, Axis, Pattern};
use crate::jobs::jobs;
use crate::pipeline::pieces;
use crate::tiled::{PAIRS, SIDE, transpose};
use crate::{Error, Npu};

/// The most tiles that are written at once. With those that are read, they take 3 MiB of VTCM.
const TILES: usize = 512;

/// One sequence's new tokens, and where they go.
pub(crate) struct Append<'a> {
    /// Tiled as the cache is, but never transposed.
    pub(crate) new: Area<'a>,
    pub(crate) tokens: usize,
    pub(crate) cache: Area<'a>,
    /// Tokens that stay.
    pub(crate) kept: usize,
    pub(crate) capacity: usize,
    pub(crate) heads: usize,
    /// Channel tiles of a head.
    pub(crate) width: usize,
    pub(crate) transposed: bool,
}

impl Append<'_> {
    /// Runs inside the caller's scope.
    pub(crate) fn run(&self, npu: &mut Npu<'_>) -> Result<(), Error> {
        let (threads, mut vtcm) = npu.parts();
        let (first, shift) = (self.kept / SIDE, self.kept % SIDE);
        let height = (shift + self.tokens).div_ceil(SIDE);
        let new_height = self.tokens.div_ceil(SIDE);
        let most_rows = height.min(TILES / self.width);
        let most_heads = TILES / (most_rows * self.width);
        let blocks = pieces(self.heads, most_heads)
            .flat_map(|heads| pieces(height, most_rows).map(move |rows| (heads.clone(), rows)));
        for (heads, rows) in blocks {
            // In VTCM the tiles of one column are adjacent. A joined tile takes rows from two new
            // ones, so a column of those has one more in front.
            let mut vtcm = vtcm.lend();
            let columns = heads.len() * self.width;
            let joined = vtcm.take::<Tile>(columns * rows.len())?;
            let new = vtcm.take::<Tile>(columns * (rows.len() + 1))?;
            // `count` token tiles from `first` on, where a head has `in_memory` and `in_vtcm`.
            let pattern = |in_memory: usize, in_vtcm: usize, first: usize, count: usize| {
                let tiles = |count, memory: usize, vtcm: usize| {
                    Axis::new(count, memory * size_of::<Tile>(), vtcm * size_of::<Tile>())
                };
                Pattern {
                    offset: (heads.start * in_memory + first) * self.width * size_of::<Tile>(),
                    run: size_of::<Tile>(),
                    axes: [
                        tiles(heads.len(), in_memory * self.width, in_vtcm * self.width),
                        tiles(self.width, 1, in_vtcm),
                        tiles(count, self.width, 1),
                        Axis::ONE,
                    ],
                }
            };
            let in_cache = |count| {
                let height = self.capacity.div_ceil(SIDE);
                pattern(height, rows.len(), first + rows.start, count)
            };
            // Only the first tile holds old tokens, so no other is read from the cache.
            let kept = if rows.start == 0 { shift } else { 0 };
            threads.phase((), |lead| {
                let from = rows.start.saturating_sub(1)..rows.end.min(new_height);
                let to = &mut new[usize::from(rows.start == 0)..];
                let in_new = pattern(new_height, rows.len() + 1, from.start, from.len());
                lead.gather(self.new, &in_new, cast_slice_mut(to));
                lead.gather(self.cache, &in_cache(kept.min(1)), cast_slice_mut(joined));
            });

            let end = (shift + self.tokens - rows.start * SIDE).min(rows.len() * SIDE);
            let both = joined
                .chunks_mut(rows.len())
                .zip(new.chunks(rows.len() + 1));
            let transposed = self.transposed;
            let work = jobs(both, |(joined, new): (&mut [Tile], _)| {
                if transposed {
                    transpose(&mut joined[..kept.min(1)]);
                }
                join(cast_slice_mut(joined), cast_slice(new), shift, [kept, end]);
                if transposed {
                    transpose(joined);
                }
            });
            threads.phase(work, |_| ());
            threads.phase((), |lead| {
                lead.scatter(cast_slice(joined), &in_cache(rows.len()), self.cache);
            });
        }
        Ok(())
    }
}

/// Rows `kept..end` of `joined` become those of `new` that lie `32 - shift` further on.
#[inline(never)]
fn join(joined: &mut [Vector], new: &[Vector], shift: usize, [kept, end]: [usize; 2]) {
    // After an odd shift, a pair of rows is the second of one vector and the first of the next.
    let (firsts, seconds) = (&new[PAIRS - shift.div_ceil(2)..], &new[PAIRS - shift / 2..]);
    let bits = 16 * (shift % 2) as i32;
    let [kept, end, two] = [kept, end, 2].map(|rows| hvx::vh_vsplat_r(rows as i32));
    // Each lane's row: 0 in the low half of a word, and 1 in the high half.
    let mut rows = hvx::v_vsplat_r(1 << 16);
    for (pair, (&first, &second)) in hot!(64, joined.iter_mut().zip(firsts.iter().zip(seconds))) {
        let even = hvx::vuw_vlsr_vuwr(first, bits);
        let shifted = hvx::v_vor_vv(even, hvx::vw_vasl_vwr(second, bits));
        let fresh = hvx::v_vand_qv(hvx::q_vcmp_gt_vhvh(end, rows), shifted);
        *pair = hvx::v_vmux_qvv(hvx::q_vcmp_gt_vhvh(kept, rows), *pair, fresh);
        rows = hvx::vh_vadd_vhvh(rows, two);
    }
}
