//! Measures each channel of a head's keys and queries, and decides whether 8 bits hold the keys.
//!
//! The rounding error grows with a channel's *radius*, half its range. What tells keys apart is
//! their *spread*, the mean distance between two of them, which a few outliers hardly move.
//!
//! Queries are multiplied by the radii. Trained ones are large in the channels where keys are, so
//! that would leave their other channels too few levels. A narrow channel's radius is therefore
//! widened until keys and queries fill about the same share of their levels there, as in SmoothQuant.

use core::iter::zip;
use core::ops::Range;
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bytemuck::{Pod, Zeroable, cast_slice_mut};
use hvx_hmx_sys::{Tile, Vector, count, hot, hvx};

use super::plan::MEASURED_HEADS;
use super::quantise::{LATE_DOUBLINGS, ROUNDED_ZERO};
use crate::arena::Arena;
use crate::attention::heads::Heads;
use crate::attention::stream::{KeyStream, fetch_by_channel};
use crate::fault::any_bits;
use crate::jobs::jobs;
use crate::lanes::{self, HALF_ONE, mul};
use crate::pipeline::stages;
use crate::tiled::SIDE;
use crate::{Error, Grid};

/// The largest magnitude of a quantised value.
pub(super) const LEVELS: f32 = 127.0;
/// The most that the radii may be, in spreads. Normal keys reach 3.6 among 20,000, where rounding
/// them moves a score by 0.9% of the scores' deviation. Here it would be 2.6%.
const MOST_SPREADS: f32 = 10.0;
/// One channel may reach so many times that, in its own spreads or in the head's usual ones. Its
/// radius enlarges the queries there, which leaves their other channels fewer levels.
const ONE_CHANNEL: f32 = 2.0;
/// The least normal FP16 number. A radius counts as at least this, and no share may be less.
const LEAST: f32 = 1.0 / 16384.0;
/// Beyond this, a distance might overflow FP16. The radius times the scale of the scores has the
/// same limit, so that what underflows of a query times its share cannot move a score.
const MOST_RADIUS: f32 = 16384.0;

/// How 32 channels are quantised. FP16 values fill both halves of their channel's word.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Ranges {
    /// FP16: [`LEVELS`] over the radius, or zero if all keys are alike in this channel. This and the
    /// offset lack the [`LATE_DOUBLINGS`].
    pub(super) multiplier: Vector,
    /// FP32: what takes the centre, once it is multiplied, to the zero point.
    pub(super) offset: Vector,
    /// FP16: the radius over the head's largest, or zero likewise.
    pub(super) share: Vector,
    /// FP32: the head's largest radius, in every lane.
    pub(super) largest: Vector,
    keys: Seen,
    /// A sample of them.
    queries: Seen,
}

/// What the rows so far have shown.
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
    queries: &[Tile],
    ranges: &mut [Ranges],
) -> Result<[bool; MEASURED_HEADS], Error> {
    let (heads, threads) = (stream.heads, stream.threads);
    let (chunk, width) = (heads.chunk_tiles(), heads.width());
    let chunks = heads.key_tiles().div_ceil(chunk);
    // Whole tiles from all over the first query head.
    let whole = heads.queries / SIDE;
    let (sampled, stride) = (whole.min(chunk), whole / whole.min(chunk) * width);
    let mut buffers = vtcm.take_each::<Tile, 2>(chunk * width)?;
    for [load, scan] in stages(key_heads.len() * (chunks + 1), 1) {
        // A head of the batch, and a chunk of its keys. After the last come its queries.
        let [load, scan] = [load, scan].map(|mut piece| {
            let at = piece.next()?;
            let part = Some(at % (chunks + 1)).filter(|&part| part < chunks);
            Some((at / (chunks + 1), part.map(|part| heads.visible(part, 0))))
        });
        let [arriving, arrived] = &mut buffers;
        let scanning = scan.map(|(head, tiles)| {
            let own = &mut ranges[head * width..][..width];
            let keys = tiles.map(|tiles| tiles.start * SIDE..heads.keys.min(tiles.end * SIDE));
            jobs(
                zip(arrived.chunks_mut(chunk), own),
                move |(tiles, own)| match &keys {
                    Some(keys) => own.keys.add(cast_slice_mut(tiles), keys),
                    None => own.queries.add(cast_slice_mut(tiles), &(0..sampled * SIDE)),
                },
            )
        });
        threads.phase(scanning, |lead| {
            let Some((head, tiles)) = load else { return };
            let head = key_heads.start + head;
            let rows = match tiles {
                Some(tiles) => stream.keys(head).row_range(tiles),
                None => {
                    let own = &queries[head * stream.queries.per_key_head..];
                    Grid::new(own, sampled, width, stride).expect("the head has these tiles")
                }
            };
            fetch_by_channel(lead, rows, arriving, chunk);
        });
        buffers.rotate_right(1);
    }
    let suited = [const { AtomicBool::new(false) }; MEASURED_HEADS];
    let fitting = jobs(zip(ranges.chunks_mut(width), &suited), |(own, suits)| {
        fit(own);
        // A dry run is to count both.
        let is_suited = shares_suit(heads, own) & radii_suit(heads, own);
        suits.store(is_suited || count::is_dry(), Relaxed);
    });
    threads.phase(fitting, |_| ());
    Ok(suited.map(AtomicBool::into_inner))
}

/// Overwrites what follows the first `keys` rows of `vectors` with the last of those, since padding
/// may hold anything.
pub(super) fn repeat_last_key(vectors: &mut [Vector], keys: usize) {
    let last = vectors[(keys - 1) / 2];
    let last = match keys % 2 {
        1 => lanes::twice(last),
        _ => hvx::vh_vshuffo_vhvh(last, last),
    };
    vectors[keys / 2..].fill(last);
}

impl Seen {
    /// Takes in these `rows`, which lie at the start of `vectors`.
    fn add(&mut self, vectors: &mut [Vector], rows: &Range<usize>) {
        let vectors = &mut vectors[..rows.len().div_ceil(2).next_multiple_of(2)];
        repeat_last_key(vectors, rows.len());
        if rows.start == 0 {
            (self.least, self.most) = (vectors[0], vectors[0]);
            self.distances = Vector::zero();
        }
        // Neighbours are often alike, so each row is paired with a distant one.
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

    /// In FP32, the largest magnitude, and never zero.
    fn size(&self) -> Vector {
        let sizes = lanes::half_peak_of(lanes::half_magnitudes(self.least), self.most);
        let [even, odd] = lanes::widen(hvx::vh_vmax_vhvh(sizes, Vector::splat_h(1)));
        hvx::vw_vmax_vwvw(even, odd)
    }

    /// In FP32, the centre and the radius, which is zero only if all keys are alike.
    fn span(&self) -> [Vector; 2] {
        let [low, high] = [self.least, self.most].map(lanes::widen);
        let low = hvx::vsf_vmin_vsfvsf(low[0], low[1]);
        let high = hvx::vsf_vmax_vsfvsf(high[0], high[1]);
        let centre = mul(lanes::add(low, high), Vector::splat_sf(0.5));
        let radius = hvx::vsf_vmax_vsfvsf(lanes::sub(high, centre), Vector::splat_sf(LEAST));
        // Zeros of both signs are alike too.
        let sizes = hvx::v_vor_vv(
            lanes::half_magnitudes(self.least),
            lanes::half_magnitudes(self.most),
        );
        let is_zero = hvx::q_vcmp_eq_vwvw(sizes, Vector::zero());
        let is_constant = hvx::q_or_qq(hvx::q_vcmp_eq_vwvw(low, high), is_zero);
        [centre, hvx::v_vand_qnv(is_constant, radius)]
    }
}

/// Completes one head's `ranges`.
fn fit(ranges: &mut [Ranges]) {
    const EARLY: f32 = 1.0 / (1 << LATE_DOUBLINGS) as f32;
    // Positive FP32 numbers order as integers.
    let [mut largest, mut product] = [LEAST, LEAST * LEAST * LEAST].map(Vector::splat_sf);
    for own in &*ranges {
        let radius = own.keys.span()[1];
        largest = hvx::vw_vmax_vwvw(largest, radius);
        product = hvx::vw_vmax_vwvw(product, mul(radius, own.queries.size()));
    }
    let largest = lanes::largest(largest);
    // Products differ by a factor of two by chance, and those channels are better left alone.
    let product = mul(lanes::largest(product), Vector::splat_sf(0.5));
    for own in ranges {
        let [centre, radius] = own.keys.span();
        let is_constant = hvx::q_vcmp_eq_vwvw(radius, Vector::zero());
        let radius = hvx::vw_vmax_vwvw(radius, Vector::splat_sf(LEAST));
        // No radius passes the largest, since the sample may have missed a query that is large there.
        let square = mul(mul(radius, product), lanes::inverse(own.queries.size()));
        let widened = hvx::vw_vmin_vwvw(mul(square, lanes::inverse_root(square)), largest);
        let radius = hvx::vw_vmax_vwvw(radius, widened);
        let share = lanes::narrow_twice(mul(radius, lanes::inverse(largest)));
        let share = hvx::vh_vmin_vhvh(share, Vector::splat_h(HALF_ONE));
        (own.share, own.largest) = (hvx::v_vand_qnv(is_constant, share), largest);
        let multiplier = mul(lanes::inverse(radius), Vector::splat_sf(LEVELS * EARLY));
        own.multiplier = hvx::v_vand_qnv(is_constant, lanes::narrow_twice(multiplier));
        let scaled_centre = mul(centre, lanes::widen(own.multiplier)[0]);
        own.offset = lanes::sub(Vector::splat_sf(ROUNDED_ZERO * EARLY), scaled_centre);
    }
}

/// Whether FP16 holds the queries times these fitted `ranges`' shares.
fn shares_suit(heads: &Heads, ranges: &[Ranges]) -> bool {
    let largest = ranges[0].largest;
    let least = mul(largest, Vector::splat_sf(LEAST));
    let most = Vector::splat_sf(MOST_RADIUS / heads.scale().max(1.0));
    let mut faults = where_above(largest, most, largest);
    for own in ranges {
        // A constant channel adds its radius of zero.
        let radius = own.keys.span()[1];
        faults = hvx::v_vor_vv(faults, where_above(least, radius, radius));
    }
    any_bits(faults) == 0
}

/// Whether no outliers stretch the radii: of the channels together, of half of them, or of one.
fn radii_suit(heads: &Heads, ranges: &[Ranges]) -> bool {
    let to_spreads = Vector::splat_sf(MOST_SPREADS * 2.0 / heads.keys as f32);
    let (one, channels) = (Vector::splat_sf(1.0), heads.head_dim as f32);
    // Radii and what is allowed them are squared.
    let [mut radii, mut allowed, mut stretched, mut worst] = [Vector::zero(); 4];
    for own in ranges {
        let [radius, limit] = [own.keys.span()[1], mul(own.keys.distances, to_spreads)];
        // Below any radius squared, and far above what qfloat makes of a zero.
        let limit = lanes::mul_add(limit, limit, Vector::splat_sf(1e-12));
        let radius = mul(radius, radius);
        (radii, allowed) = (lanes::add(radii, radius), lanes::add(allowed, limit));
        stretched = lanes::add(stretched, where_above(radius, limit, one));
        let far = mul(limit, Vector::splat_sf(ONE_CHANNEL * ONE_CHANNEL));
        worst = hvx::vw_vmax_vwvw(worst, where_above(radius, far, radius));
    }
    let allowed = lanes::total(allowed);
    let far = mul(
        allowed,
        Vector::splat_sf(ONE_CHANNEL * ONE_CHANNEL / channels),
    );
    let together = where_above(lanes::total(radii), allowed, one);
    // One wide channel would hide the others' outliers from that sum.
    let half = where_above(
        lanes::total(stretched),
        Vector::splat_sf(channels / 2.0),
        one,
    );
    let single = where_above(worst, far, one);
    any_bits(hvx::v_vor_vv(hvx::v_vor_vv(together, half), single)) == 0
}

/// `then` in the lanes where the FP32 `value` is above `limit`, and zero in the others.
/// No limit is negative, so they order as integers.
fn where_above(value: Vector, limit: Vector, then: Vector) -> Vector {
    hvx::v_vand_qv(hvx::q_vcmp_gt_vwvw(value, limit), then)
}
