//! Measures each channel of a head's keys, and decides whether 8 bits hold them.
//!
//! The rounding error grows with a channel's *radius*, half its range. What tells keys apart is
//! their *spread*, the mean distance between two of them, which a few outliers hardly move.

use core::iter::zip;
use core::ops::Range;
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bytemuck::{Pod, Zeroable, cast_slice_mut};
use hvx_hmx_sys::{Tile, Vector, count, hot, hvx};

use super::plan::MEASURED_HEADS;
use crate::Error;
use crate::arena::Arena;
use crate::attention::heads::Heads;
use crate::attention::stream::KeyStream;
use crate::fault::any_bits;
use crate::jobs::jobs;
use crate::lanes::{self, HALF_ONE, mul};
use crate::pipeline::{pieces, stages};
use crate::tiled::SIDE;

/// The largest magnitude of a quantised value.
pub(super) const LEVELS: f32 = 127.0;
/// The most that the radii may be, in spreads. Normal keys reach 3.6 among 20,000, where rounding
/// them moves a score by 0.9% of the scores' deviation. Here it would be 2.6%.
const MOST_SPREADS: f32 = 10.0;
/// The least normal FP16 number. A radius counts as at least this, and as this share of the largest.
const LEAST: f32 = 1.0 / 16384.0;
/// Beyond this, a distance might overflow FP16.
const MOST_RADIUS: f32 = 16384.0;

/// How 32 channels are quantised. FP16 values fill both halves of their channel's word.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Ranges {
    /// FP16.
    pub(super) centre: Vector,
    /// FP16: the square root of [`LEVELS`] over the radius. That itself may be beyond FP16.
    pub(super) root: Vector,
    /// FP16: the radius over the head's largest, or zero if all keys are alike in this channel.
    pub(super) share: Vector,
    /// FP32: the head's largest radius, in every lane.
    pub(super) largest: Vector,
    seen: Seen,
}

/// What the keys so far have shown.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Seen {
    /// FP16, with even and odd keys apart.
    least: Vector,
    most: Vector,
    /// FP32: the sum of about as many distances as half the keys.
    distances: Vector,
}

/// Fills `ranges`, which is `[key head][channel tile]`, and says which of the heads suit 8 bits.
pub(super) fn measure(
    stream: &KeyStream<'_>,
    mut vtcm: Arena<'_>,
    key_heads: Range<usize>,
    ranges: &mut [Ranges],
) -> Result<[bool; MEASURED_HEADS], Error> {
    let (heads, threads) = (stream.heads, stream.threads);
    let (chunk, width) = (heads.chunk_tiles(), heads.width());
    let chunks = pieces(heads.key_tiles(), chunk).count();
    let mut buffers = vtcm.take_each::<Tile, 2>(chunk * width)?;
    for [load, scan] in stages(key_heads.len() * chunks, 1) {
        // A head of the batch, and some of its key tiles.
        let [load, scan] = [load, scan].map(|mut piece| {
            let at = piece.next()?;
            Some((at / chunks, heads.visible(at % chunks, 0)))
        });
        let [arriving, arrived] = &mut buffers;
        let scanning = scan.map(|(head, tiles)| {
            let own = &mut ranges[head * width..][..width];
            let keys = tiles.start * SIDE..heads.keys.min(tiles.end * SIDE);
            jobs(zip(arrived.chunks_mut(chunk), own), move |(tiles, own)| {
                own.seen.add(cast_slice_mut(tiles), &keys);
            })
        });
        threads.phase(scanning, |lead| {
            if let Some((head, tiles)) = load {
                let keys = stream.keys(key_heads.start + head).row_range(tiles);
                stream.fetch_by_channel(lead, keys, arriving);
            }
        });
        buffers.rotate_right(1);
    }
    let suited = [const { AtomicBool::new(false) }; MEASURED_HEADS];
    let fitting = jobs(zip(ranges.chunks_mut(width), &suited), |(own, suits)| {
        suits.store(fit(heads, own), Relaxed);
    });
    threads.phase(fitting, |_| ());
    Ok(suited.map(AtomicBool::into_inner))
}

/// Overwrites what follows the first `keys` rows of `vectors` with the last of those, since padding
/// may hold anything.
pub(super) fn repeat_last_key(vectors: &mut [Vector], keys: usize) {
    let last = vectors[(keys - 1) / 2];
    let last = match keys % 2 {
        1 => hvx::vh_vshuffe_vhvh(last, last),
        _ => hvx::vh_vshuffo_vhvh(last, last),
    };
    vectors[keys / 2..].fill(last);
}

impl Seen {
    /// Takes in these `keys`, which lie at the start of `vectors`.
    fn add(&mut self, vectors: &mut [Vector], keys: &Range<usize>) {
        let vectors = &mut vectors[..keys.len().div_ceil(2).next_multiple_of(2)];
        repeat_last_key(vectors, keys.len());
        if keys.start == 0 {
            (self.least, self.most) = (vectors[0], vectors[0]);
            self.distances = Vector::zero();
        }
        // Neighbours are often alike, so each key is paired with a distant one.
        let (earlier, later) = vectors.split_at(vectors.len() / 2);
        self.scan(earlier, later);
    }

    #[inline(never)]
    fn scan(&mut self, earlier: &[Vector], later: &[Vector]) {
        let mut seen = *self;
        for (&a, &b) in hot!(128, zip(earlier, later)) {
            let (low, high) = (hvx::vhf_vmin_vhfvhf(a, b), hvx::vhf_vmax_vhfvhf(a, b));
            seen.least = hvx::vhf_vmin_vhfvhf(seen.least, low);
            seen.most = hvx::vhf_vmax_vhfvhf(seen.most, high);
            let distance = hvx::vhf_equals_vqf16(hvx::vqf16_vsub_vhfvhf(high, low));
            let wide = hvx::wqf32_vmpy_vhfvhf(distance, Vector::splat_h(HALF_ONE));
            let both = hvx::vqf32_vadd_vqf32vqf32(wide.lo(), wide.hi());
            seen.distances = hvx::vsf_equals_vqf32(hvx::vqf32_vadd_vqf32vsf(both, seen.distances));
        }
        *self = seen;
    }

    /// The FP16 centre, and the FP32 radius, which is zero only if all keys are alike.
    fn span(&self) -> [Vector; 2] {
        let [low, high] = [self.least, self.most].map(lanes::widen);
        let low = hvx::vsf_vmin_vsfvsf(low[0], low[1]);
        let high = hvx::vsf_vmax_vsfvsf(high[0], high[1]);
        let centre = lanes::narrow_twice(mul(lanes::add(low, high), Vector::splat_sf(0.5)));
        let [middle, _] = lanes::widen(centre);
        let radius = hvx::vsf_vmax_vsfvsf(lanes::sub(high, middle), lanes::sub(middle, low));
        let radius = hvx::vsf_vmax_vsfvsf(radius, Vector::splat_sf(LEAST));
        let is_constant = hvx::q_vcmp_eq_vwvw(low, high);
        [centre, hvx::v_vand_qnv(is_constant, radius)]
    }
}

/// Completes one head's `ranges`, and says whether its keys suit 8 bits.
fn fit(heads: &Heads, ranges: &mut [Ranges]) -> bool {
    // Positive FP32 numbers order as integers.
    let mut largest = Vector::splat_sf(LEAST);
    for own in &*ranges {
        largest = hvx::vw_vmax_vwvw(largest, own.seen.span()[1]);
    }
    let largest = lanes::largest(largest);
    let to_spreads = Vector::splat_sf(MOST_SPREADS * 2.0 / heads.keys as f32);
    let [mut radii, mut allowed] = [Vector::zero(); 2];
    for own in ranges {
        let [centre, radius] = own.seen.span();
        let spreads = mul(own.seen.distances, to_spreads);
        radii = lanes::mul_add(radius, radius, radii);
        allowed = lanes::mul_add(spreads, spreads, allowed);

        let is_constant = hvx::q_vcmp_eq_vwvw(radius, Vector::zero());
        let least = mul(largest, Vector::splat_sf(LEAST));
        let least = hvx::vw_vmax_vwvw(least, Vector::splat_sf(LEAST));
        let radius = hvx::vw_vmax_vwvw(radius, least);
        let share = lanes::narrow_twice(mul(radius, lanes::inverse(largest)));
        let share = hvx::vh_vmin_vhvh(share, Vector::splat_h(HALF_ONE));
        let root = lanes::inverse_root(mul(radius, Vector::splat_sf(1.0 / LEVELS)));
        (own.centre, own.root) = (centre, lanes::narrow_twice(root));
        (own.share, own.largest) = (hvx::v_vand_qnv(is_constant, share), largest);
    }
    // Below any radius squared, and far above what qfloat makes of a zero.
    let allowed = lanes::add(lanes::total(allowed), Vector::splat_sf(1e-9));
    let unsuited = hvx::q_or_qq(
        hvx::q_vcmp_gt_vsfvsf(lanes::total(radii), allowed),
        hvx::q_vcmp_gt_vwvw(largest, Vector::splat_sf(MOST_RADIUS)),
    );
    any_bits(hvx::v_vand_qv(unsuited, largest)) == 0 || count::is_dry()
}
