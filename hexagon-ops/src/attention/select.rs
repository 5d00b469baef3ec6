//! Flags the keys that each query scores highest.
//!
//! As in attention, HMX makes the scores with a key a row and a query a column, so that 32 queries
//! are served at once and nothing is sorted:
//!
//! ```text
//! rank      = the score's FP16 bits, as an integer that orders as the scores do
//! threshold = the largest integer that `count` ranks reach        one bit in each of 16 passes
//! flag      = rank > threshold, or equal to it while places are left
//! ```
//!
//! It runs on the means of groups, which are few. So its stages take turns, and do not overlap.

use core::iter::zip;

use bytemuck::cast_slice_mut;
use half::f16;
use hvx_hmx_sys::{Bias, Tile, Vector, hot, hvx};

use super::heads::Heads;
use super::softmax::{halves, softmax_hide};
use crate::fault::Fault;
use crate::jobs::jobs;
use crate::lanes::{self, HALF_ONE};
use crate::pipeline::{grid_mut, pieces};
use crate::tiled::{SIDE, transpose};
use crate::{Error, Grid, GridMut, Npu};

/// Tiles of keys in VTCM at once.
const KEY_ROOM: usize = 256;

/// `queries` and `keys` are tiled as for attention. `flags` is `[head][query tile][key tile]`.
pub(crate) fn select(
    npu: &mut Npu<'_>,
    heads: &Heads,
    [queries, keys]: [&[Tile]; 2],
    count: usize,
    flags: &mut [Tile],
) -> Result<(), Error> {
    let (threads, mut vtcm) = npu.parts();
    let (width, query_tiles, key_tiles) = (heads.width(), heads.query_tiles(), heads.key_tiles());
    let own_keys = vtcm.take::<Tile>(KEY_ROOM)?;
    let bias = vtcm.take::<Bias>(1)?;
    let row_bytes = (width + key_tiles) * size_of::<Tile>();
    vtcm.require(row_bytes)?;
    let most = vtcm.remaining() / row_bytes;
    let (own_queries, scores) = (
        vtcm.take::<Tile>(most * width)?,
        vtcm.take(most * key_tiles)?,
    );

    // A power of two near attention's usual scale gives the scores its range, and rounds none.
    let scale = f16::from_f32(1.0 / (1 << (heads.head_dim.ilog2() / 2)) as f32);
    let set_scale = |bias: &mut Bias| {
        (bias.low, bias.high) = (
            Vector::splat_w(scale.to_bits().into()),
            lanes::opaque_zero(),
        );
    };
    threads.phase(jobs(bias.iter_mut(), set_scale), |_| ());

    let by_head = zip(
        queries.chunks(query_tiles * width),
        flags.chunks_mut(query_tiles * key_tiles),
    );
    for (head, (queries, flags)) in by_head.enumerate() {
        let keys = &keys[head / heads.group() * key_tiles * width..];
        let bands = zip(
            queries.chunks(most * width),
            flags.chunks_mut(most * key_tiles),
        );
        for (band, (queries, flags)) in bands.enumerate() {
            let (own_queries, scores) = (
                &mut own_queries[..queries.len()],
                &mut scores[..flags.len()],
            );
            threads.phase((), |lead| {
                lead.copy(Grid::from(queries), GridMut::from(&mut *own_queries))
            });
            for chunk in pieces(key_tiles, KEY_ROOM / width) {
                let keys = &keys[chunk.start * width..chunk.end * width];
                let turning =
                    (chunk.start == 0).then(|| jobs(own_queries.chunks_mut(width), transpose));
                threads.phase(turning, |lead| {
                    lead.copy(Grid::from(keys), grid_mut(own_keys, 1, keys.len()));
                });
                threads.phase((), |lead| {
                    lead.bias(&bias[0]);
                    for (queries, scores) in
                        zip(own_queries.chunks(width), scores.chunks_mut(key_tiles))
                    {
                        lead.products(&own_keys[..keys.len()], queries, &mut scores[chunk.clone()]);
                    }
                });
            }
            let fault = threads.fault();
            let choosing = jobs(scores.chunks_mut(key_tiles).enumerate(), |(row, scores)| {
                let queries = SIDE.min(heads.queries - (band * most + row) * SIDE);
                choose(scores, [queries, heads.keys], count, fault);
            });
            threads.phase(choosing, |_| ());
            threads.phase((), |lead| {
                lead.copy(Grid::from(&*scores), GridMut::from(flags))
            });
        }
    }
    Ok(())
}

/// Replaces the scores of up to 32 `queries` against so many `keys` by their flags, with a query a row.
fn choose(scores: &mut [Tile], [queries, keys]: [usize; 2], count: usize, fault: &Fault) {
    // Padding may hold any finite values, so its scores must raise no fault.
    let is_query = hvx::q_vsetq2_r((queries * size_of::<u32>()) as i32);
    let limits = hvx::v_vand_qv(is_query, halves(keys as i16));
    softmax_hide(cast_slice_mut(scores), limits, Vector::zero());
    fault.check_tiles(scores);
    to_ranks(cast_slice_mut(scores));
    let lowest = halves(i16::MIN);
    if let padding @ [_, ..] = &mut cast_slice_mut(scores)[keys / 2..] {
        softmax_hide(padding, halves(keys as i16 % 2), lowest);
    }
    let (wanted, mut threshold) = (halves(count as i16), lowest);
    for bit in (0..i16::BITS).rev() {
        let below = hvx::vh_vadd_vhvh(threshold, halves(((1 << bit) - 1) as i16));
        let is_too_high = hvx::q_vcmp_gt_vhvh(wanted, count_above(scores, below));
        threshold = hvx::v_vmux_qvv(is_too_high, threshold, hvx::vh_vadd_vhvh(below, halves(1)));
    }
    let places_left = hvx::vh_vsub_vhvh(wanted, count_above(scores, threshold));
    to_flags(cast_slice_mut(scores), threshold, places_left);
    transpose(scores);
}

/// Both zeros become 0.
#[inline(never)]
fn to_ranks(scores: &mut [Vector]) {
    for score in hot!(64, scores) {
        let negated = hvx::vh_vsub_vhvh(Vector::zero(), lanes::half_magnitudes(*score));
        *score = hvx::v_vmux_qvv(hvx::q_vcmp_gt_vhvh(Vector::zero(), *score), negated, *score);
    }
}

/// How many of each query's ranks are above its `limit`, in both halves of its word.
#[inline(never)]
fn count_above(ranks: &[Tile], limit: Vector) -> Vector {
    let mut counts = Vector::zero();
    for Tile(pairs) in hot!(SIDE * SIDE, ranks) {
        for &ranks in pairs {
            let above = hvx::v_vand_qv(hvx::q_vcmp_gt_vhvh(ranks, limit), halves(1));
            counts = hvx::vh_vadd_vhvh(counts, above);
        }
    }
    of_both_keys(counts)
}

#[inline(never)]
fn to_flags(ranks: &mut [Vector], threshold: Vector, mut places_left: Vector) {
    for rank in hot!(64, ranks) {
        let tied = hvx::v_vand_qv(hvx::q_vcmp_eq_vhvh(*rank, threshold), halves(1));
        // The even key of a pair takes its place before the odd one does.
        let left = hvx::vh_vsub_vhvh(places_left, hvx::vw_vasl_vwr(tied, 16));
        let raised = hvx::v_vand_qv(hvx::q_vcmp_gt_vhvh(left, Vector::zero()), tied);
        let is_chosen = hvx::q_vcmp_gt_vhvh(hvx::vh_vadd_vhvh(*rank, raised), threshold);
        *rank = hvx::v_vand_qv(is_chosen, Vector::splat_h(HALF_ONE));
        places_left = hvx::vh_vsub_vhvh(places_left, of_both_keys(tied));
    }
}

/// The sum of each word's halves, in both.
#[inline(always)]
fn of_both_keys(counts: Vector) -> Vector {
    hvx::vh_vadd_vhvh(lanes::twice(counts), hvx::vh_vshuffo_vhvh(counts, counts))
}
