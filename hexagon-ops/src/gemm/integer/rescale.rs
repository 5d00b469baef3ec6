//! From integer sums to the FP16 tiles that HMX would have stored, in place, and the guard.
//!
//! The error of a stored sum is the same whatever its size. So a row is accurate just if its sums
//! are large enough, and the *guard* looks at those of the layer's first 64 columns, which every
//! first panel has. It also rejects the rows that quantising has refused.

use core::hint::black_box;

use hvx_hmx_sys::{Qf32Pair, Tile, Vector, count, hot, hvx};

use super::Bits;
use super::octet::{Octet, Part, fold, four, spread};
use super::quantise::RowScales;
use super::window::Window;
use crate::fault::{Fault, is_saturated};
use crate::jobs::{Jobs, jobs};
use crate::lanes::{self, HALF_ONE};
use crate::row_set::RowSet;
use crate::tiled::SIDE;

/// The column tiles that the guard looks at.
pub(super) const SAMPLE: usize = 2;

/// What the jobs of one stage share.
#[derive(Clone, Copy)]
pub(super) struct Rescale<'a> {
    pub(super) bits: Bits,
    pub(super) windows: &'a [Window],
    /// The set to reject row tiles from, and the stage's first tile and its end.
    pub(super) rows: RowSet<'a>,
    pub(super) piece: [usize; 2],
    /// Whether the guard's columns are in this panel.
    pub(super) is_first: bool,
    /// Earlier panels may then have added to its rows, which cannot be made again.
    pub(super) has_residual: bool,
    pub(super) fault: &'a Fault,
}

impl Rescale<'_> {
    /// `sums` is an even number of rows of tiles. `terms` is an adapter's share of each result,
    /// with the bias, or is empty.
    pub(super) fn jobs(
        self,
        sums: &mut [Tile],
        terms: &mut [Tile],
        scales: &[RowScales],
    ) -> impl Jobs {
        let (width, windows) = (self.windows.len(), self.windows);
        let mut terms = Octet::by_job(terms, width);
        let items = Octet::by_job(sums, width).zip(scales.chunks(Octet::per_job(width)));
        let items = items.map(move |(octets, scales)| (octets.zip(scales), terms.next()));
        jobs(items, move |(octets, mut terms)| {
            for (mut octet, scales) in octets {
                let mut scales = *scales;
                if self.is_first {
                    let failed = judge(self.bits, &mut octet, windows, &mut scales.verdicts);
                    self.reject(&octet, failed);
                }
                let (octet, scales) = (&mut octet, &scales);
                match (self.bits, terms.as_mut().and_then(Iterator::next)) {
                    (Bits::Sixteen, None) => halfwords(octet, scales, windows),
                    (Bits::Eight, None) => planes(octet, scales, windows),
                    (Bits::Sixteen, Some(mut terms)) => {
                        let peaks = halfwords_and_terms(octet, scales, windows, &mut terms);
                        self.check_terms(octet, peaks);
                    }
                    (Bits::Eight, Some(mut terms)) => {
                        let peaks = planes_and_terms(octet, scales, windows, &mut terms);
                        self.check_terms(octet, peaks);
                    }
                }
            }
        })
    }

    /// Rejects the octet's upper row tile and its lower one, if they `failed` and are not padding.
    fn reject(&self, octet: &Octet<'_>, failed: [bool; 2]) {
        let [first, end] = self.piece;
        for (tile, failed) in (first + octet.first_row / SIDE..end).zip(failed) {
            if failed && !count::is_dry() {
                self.rows.reject(tile);
            }
        }
    }

    /// An adapter's terms may saturate although their sums with the base would not. FP16 adds both in
    /// one accumulator, so it gets those row tiles. `peaks` are the upper tile's and the lower one's.
    #[inline(always)]
    fn check_terms(&self, octet: &mut Octet<'_>, [upper, lower]: [Vector; 2]) {
        if !is_saturated(hvx::vh_vmax_vhvh(upper, lower)) || count::is_dry() {
            return;
        }
        if self.has_residual {
            return self.fault.overflow();
        }
        let failed = [is_saturated(upper), is_saturated(lower)];
        self.reject(octet, failed);
        clear(octet, failed);
    }
}

/// Zeroes the results in the tiles that `failed`, so that the epilogue finds no overflow there.
#[inline(never)]
fn clear(octet: &mut Octet<'_>, failed: [bool; 2]) {
    let kept = four!(|at| Vector::splat_w(u32::from(failed[at / 2]).wrapping_sub(1)));
    for part in hot!(256, octet.tiles()) {
        let values = part.get();
        part.set(four!(|at| hvx::v_vand_vv(values[at], kept[at])));
    }
}

/// An octet's sums in one column tile, without the zero point.
#[inline(always)]
fn signed(bits: Bits, part: &Part<'_>, window: &Window) -> [Vector; 4] {
    let sums = match (bits, part.get()) {
        (Bits::Sixteen, sums) => sums,
        (Bits::Eight, [a, b, c, d]) => {
            // The low plane lies in the upper tile, and the upper rows are each plane's even bytes.
            let (first, second) = (hvx::wb_vshuffoe_vbvb(c, a), hvx::wb_vshuffoe_vbvb(d, b));
            [first.lo, second.lo, first.hi, second.hi]
        }
    };
    four!(|at| hvx::vh_vsub_vhvh(sums[at], window.offset))
}

/// Says whether a row of the upper tile fails, and one of the lower. Their verdicts then say so too.
#[inline(never)]
fn judge(
    bits: Bits,
    octet: &mut Octet<'_>,
    windows: &[Window],
    verdicts: &mut Vector,
) -> [bool; 2] {
    let mut scores = [Vector::zero(); 4];
    // Unrolled, this would be no loop for the cost model to find.
    let sample = &windows[..black_box(SAMPLE)];
    for (part, window) in hot!(256, octet.tiles().zip(sample)) {
        // A few large sums must not vouch for the others.
        let most = hvx::vh_vasl_vhr(window.needed, 2);
        let sums = signed(bits, &part, window);
        scores = four!(|at| {
            let size = hvx::vh_vmin_vhvh(hvx::vh_vabs_vh_sat(sums[at]), most);
            hvx::vh_vadd_vhvh(scores[at], hvx::vh_vsub_vhvh(size, window.needed))
        });
    }
    let scores = hvx::vh_vadd_vhvh_sat(fold(scores, hvx::vh_vadd_vhvh_sat), *verdicts);
    let signs = hvx::v_vand_vv(scores, Vector::splat_h(0x8000));
    *verdicts = hvx::v_vor_vv(*verdicts, signs);
    let signs = hvx::v_vor_vv(signs, hvx::v_vror_vr(signs, 4));
    [
        hvx::r_vextract_vr(signs, 0) != 0,
        hvx::r_vextract_vr(signs, 8) != 0,
    ]
}

/// The scales of each vector of an octet.
#[allow(clippy::large_enum_variant, reason = "it lives in registers")]
enum Scales {
    /// FP32, of the even rows and of the odd ones.
    Sixteen([[Vector; 4]; 2]),
    /// FP16, which has the range of their scales and errs far less than their sums do.
    Eight([Vector; 4]),
}

impl Scales {
    /// A row with a verdict gets 0, so that nothing in it can overflow.
    #[inline(always)]
    fn new(bits: Bits, &RowScales { scales, verdicts }: &RowScales) -> Self {
        let even = hvx::q_vcmp_eq_vwvw(hvx::vw_vasl_vwr(verdicts, 16), Vector::zero());
        let odd = hvx::q_vcmp_eq_vwvw(hvx::vuw_vlsr_vuwr(verdicts, 16), Vector::zero());
        let (even, odd) = (
            hvx::v_vand_qv(even, scales[0]),
            hvx::v_vand_qv(odd, scales[1]),
        );
        match bits {
            Bits::Sixteen => Self::Sixteen([spread(even), spread(odd)]),
            Bits::Eight => Self::Eight(spread(lanes::narrow([even, odd]))),
        }
    }

    /// The signed `sums` of vector `at`, times both scales. Only a sum over 2^11 is rounded on its
    /// way through FP16.
    #[inline(always)]
    fn times(&self, at: usize, sums: Vector, window: &Window) -> Qf32Pair {
        let (first, [even, odd]) = match self {
            Self::Sixteen([even, odd]) => (Vector::splat_h(HALF_ONE), [even[at], odd[at]]),
            Self::Eight(rows) => (rows[at], [Vector::splat_sf(1.0); 2]),
        };
        let sums = hvx::wqf32_vmpy_vhfvhf(hvx::vhf_equals_vh(sums), first);
        Qf32Pair::new(
            hvx::vqf32_vmpy_vqf32vqf32(sums.lo(), hvx::vqf32_vmpy_vsfvsf(even, window.scale)),
            hvx::vqf32_vmpy_vqf32vqf32(sums.hi(), hvx::vqf32_vmpy_vsfvsf(odd, window.scale)),
        )
    }

    #[inline(always)]
    fn with_bias(&self, sums: [Vector; 4], window: &Window) -> [Vector; 4] {
        four!(|at| {
            let products = self.times(at, sums[at], window);
            hvx::vhf_equals_wqf32(Qf32Pair::new(
                hvx::vqf32_vadd_vqf32vsf(products.lo(), window.bias),
                hvx::vqf32_vadd_vqf32vsf(products.hi(), window.bias),
            ))
        })
    }

    #[inline(always)]
    fn with_terms(&self, sums: [Vector; 4], window: &Window, terms: [Vector; 4]) -> [Vector; 4] {
        four!(|at| {
            let products = self.times(at, sums[at], window);
            let terms = hvx::wqf32_vmpy_vhfvhf(terms[at], Vector::splat_h(HALF_ONE));
            hvx::vhf_equals_wqf32(Qf32Pair::new(
                hvx::vqf32_vadd_vqf32vqf32(products.lo(), terms.lo()),
                hvx::vqf32_vadd_vqf32vqf32(products.hi(), terms.hi()),
            ))
        })
    }
}

/// The loops for one kind of sums. The cost model tells loops apart by their functions' names.
macro_rules! loops {
    ($bits:expr, $plain:ident, $with_terms:ident) => {
        #[inline(never)]
        fn $plain(octet: &mut Octet<'_>, scales: &RowScales, windows: &[Window]) {
            let scales = Scales::new($bits, scales);
            for (part, window) in hot!(256, octet.tiles().zip(windows)) {
                let sums = signed($bits, &part, window);
                part.set(scales.with_bias(sums, window));
            }
        }

        #[inline(never)]
        fn $with_terms(
            octet: &mut Octet<'_>,
            scales: &RowScales,
            windows: &[Window],
            terms: &mut Octet<'_>,
        ) -> [Vector; 2] {
            let (scales, mut peaks) = (Scales::new($bits, scales), [lanes::opaque_zero(); 2]);
            let tiles = octet.tiles().zip(terms.tiles()).zip(windows);
            for ((part, terms), window) in hot!(256, tiles) {
                let (sums, terms) = (signed($bits, &part, window), terms.get());
                for (at, vector) in terms.into_iter().enumerate() {
                    peaks[at / 2] = lanes::half_peak_of(peaks[at / 2], vector);
                }
                part.set(scales.with_terms(sums, window, terms));
            }
            peaks
        }
    };
}

loops!(Bits::Sixteen, halfwords, halfwords_and_terms);
loops!(Bits::Eight, planes, planes_and_terms);
