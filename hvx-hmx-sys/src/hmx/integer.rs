//! The matrix unit, in integers: unsigned bytes times signed bytes, summed exactly in 32 bits.
//!
//! Each instruction here, with its control word and store mask, is one that a public kernel has run
//! on a phone. `docs/instruction-model.md` says which.

use bytemuck::{Pod, Zeroable};

use super::{Bias, Hmx, Operand, Tile, cut, range};
use crate::{Vector, units};

/// The bias sets that a chip has from V75 on.
pub(crate) const SETS: usize = 4;

/// The bits of a conversion's control word.
pub(crate) mod control {
    /// Leaves the accumulator as it is. Otherwise it is cleared, and the other one is selected.
    pub const KEEP: u32 = 1;
    /// Wraps instead of saturating. Bit 15 has no known meaning, but is set where this has run.
    pub const WRAP: u32 = 0x8002;
    /// Where the bias set is.
    pub const SET_SHIFT: u32 = 12;
}

/// The mask with which planes have been stored whole. Another one wrote only half their rows.
pub(crate) const PLANE_MASK: u32 = 0xF00;

/// 32 x 32 signed bytes: the weight of input `k` for column `n` is byte `4 n + k % 4` of vector `k / 4`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C, align(1024))]
pub struct NarrowTile(pub [Vector; 8]);

/// The weights of 64 columns: those of the selected accumulator, then those of the other one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C, align(2048))]
pub struct WideTile(pub [NarrowTile; 2]);

/// The weights of one integer step.
#[allow(private_bounds, reason = "the hardware has only these")]
pub trait Weights: Pod + Operand {
    /// How many accumulators its products fill.
    const ACCUMULATORS: usize = size_of::<Self>() / size_of::<NarrowTile>();
}

impl Weights for NarrowTile {}
impl Weights for WideTile {}

impl Operand for NarrowTile {
    #[inline(always)]
    unsafe fn multiply(a: *const Tile, w: *const Self, depth: usize) {
        // SAFETY: the caller vouches for both.
        unsafe { units::hmx_multiply_narrow(a, range::<Tile>(depth), w, range::<Self>(depth)) }
    }
}

impl Operand for WideTile {
    #[inline(always)]
    unsafe fn multiply(a: *const Tile, w: *const Self, depth: usize) {
        // SAFETY: the caller vouches for both.
        unsafe { units::hmx_multiply_wide(a, range::<Tile>(depth), w, range::<Self>(depth)) }
    }
}

/// How a store turns an integer accumulator into a tile.
///
/// Each column has a word in each half of a [`Bias`]. The high word is an integer `B`. The low word has
///
/// | Bits | Field |
/// |---|---|
/// | 14:10 | The exponent `e` |
/// | 9:0, then 31 | The fraction of a significand `m`, whose leading 1 is left out if bit 16 is set |
/// | 30:19 | The output bias `z`, in sixteenths, so that bit 22 rounds half up |
/// | 15, 18:17 | 0 |
///
/// **Bytes** lie at [`Tile::byte_index`], and are `floor((sum + B) 2^(e - 24) m + z)`. Only four
/// fraction bits reach the product with `m`.
///
/// **Halfwords** are for 16-bit activations. Both lie at [`Tile::index`], which makes a value's
/// two bytes two rows. They are `floor((floor(sum / 256) + B) 2^(e - 16) m + z)`, and eight fraction bits
/// reach the product with `m`.
///
/// Wrapping is exact if `m` is 1. Otherwise what `m` multiplies must be within four times the
/// result's range.
///
/// A store finishes its accumulator, unless it is to `keep` it. A narrow sum has one to finish, and a wide sum two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Convert {
    /// Bytes that wrap. With `e = 24 - p`, they are bits `p` to `p + 7` of `sum + B`.
    Plane {
        /// The bias set.
        set: u32,
        /// Whether the next store reads the same accumulator.
        keep: bool,
    },
    /// Bytes that saturate at 0 and 255.
    Bytes {
        /// The bias set.
        set: u32,
        /// Whether the next store reads the same accumulator.
        keep: bool,
    },
    /// Halfwords that wrap, always by bias set 0. Of `z` there is only bit 22, since bits 30:23 are
    /// eight more of `m`.
    WrappedHalfwords {
        /// Whether the next store reads the same accumulator.
        keep: bool,
    },
}

impl Tile {
    /// The byte that holds element `[row][column]` of a tile of 64 x 32 bytes.
    pub const fn byte_index(row: usize, column: usize) -> usize {
        row / 4 * 128 + 4 * column + row % 4
    }
}

impl Bias {
    /// For a [`Convert`] that only shifts: each column has the exponent `e`, which is below 32.
    pub const fn integer(e: u32) -> Self {
        assert!(e < 32);
        Self {
            low: Vector::from_lanes([e << 10; 32]),
            high: Vector::zero(),
        }
    }
}

/// Integer and FP16 sums take turns: finish one before the next begins.
impl Hmx {
    /// Loads one of the four bias sets. Set 0 is also that of [`Hmx::bias`], and is all that a V73 has.
    #[inline(always)]
    pub fn integer_bias(&mut self, set: u32, bias: &Bias) {
        let tagged = (&raw const *bias).wrapping_byte_add(checked(set) as usize);
        // SAFETY: the reference is valid, and the address's last two bits only choose the set.
        unsafe { units::hmx_bias(tagged) }
    }

    /// Adds `activations[i] x weights[i]`, for every `i`, to the sum under way, or begins one.
    #[inline(always)]
    pub fn accumulate_integers<W: Weights>(&mut self, activations: &[Tile], weights: &[W]) {
        self.begin_integers();
        cut(activations, weights);
    }

    /// Converts the selected accumulator into `tile`.
    #[inline(always)]
    pub fn store_integers(&mut self, convert: Convert, tile: &mut Tile) {
        let tile = &raw mut *tile;
        let of = |set| checked(set) << control::SET_SHIFT;
        let keeps = |keep| if keep { control::KEEP } else { 0 };
        // SAFETY: the tile is valid and not shared.
        unsafe {
            match convert {
                Convert::Plane { set, keep } => {
                    units::hmx_convert_bytes(of(set) | keeps(keep) | control::WRAP);
                    units::hmx_store(tile, PLANE_MASK);
                }
                Convert::Bytes { set, keep } => {
                    units::hmx_convert_bytes(of(set) | keeps(keep));
                    units::hmx_store(tile, 0);
                }
                Convert::WrappedHalfwords { keep: true } => {
                    units::hmx_store_halfwords_kept(tile, 0)
                }
                Convert::WrappedHalfwords { keep: false } => units::hmx_store_halfwords(tile, 0),
            }
        }
        self.is_summing = convert.keeps();
        self.last_store = tile;
    }

    /// For each run of `weights.len()` activations: [`Hmx::accumulate_integers`], and then the stores
    /// of each of `converts`, which should be a constant, into the next `N` tiles of its `results`.
    #[inline(always)]
    pub fn integer_products<W: Weights, const N: usize, const A: usize>(
        &mut self,
        activations: &[Tile],
        weights: &[W],
        converts: [[Convert; N]; A],
        mut results: [&mut [Tile]; A],
    ) {
        let count = results[0].len() / N;
        assert!(results.iter().all(|tiles| tiles.len() == count * N));
        assert!(!self.is_summing && !converts[A - 1][N - 1].keeps());
        let results = results.each_mut().map(|tiles| tiles.as_mut_ptr());
        self.runs(
            activations,
            weights,
            0..count,
            // SAFETY: it changes only the accumulators.
            || unsafe { units::hmx_clear_integers() },
            #[inline(always)]
            |hmx, product| {
                for (converts, tiles) in converts.into_iter().zip(results) {
                    for (at, convert) in converts.into_iter().enumerate() {
                        // SAFETY: each of `results` has `N` tiles for each product.
                        hmx.store_integers(convert, unsafe { &mut *tiles.add(product * N + at) });
                    }
                }
            },
        );
    }

    /// Every public kernel clears before each sum, although the last store should have.
    #[inline(always)]
    fn begin_integers(&mut self) {
        if !core::mem::replace(&mut self.is_summing, true) {
            // SAFETY: it changes only the accumulators.
            unsafe { units::hmx_clear_integers() };
        }
    }
}

impl Convert {
    /// Whether the next store reads the same accumulator.
    #[inline(always)]
    pub(crate) fn keeps(self) -> bool {
        let (Self::Plane { keep, .. } | Self::Bytes { keep, .. } | Self::WrappedHalfwords { keep }) =
            self;
        keep
    }
}

#[inline(always)]
fn checked(set: u32) -> u32 {
    assert!(set < SETS as u32, "HMX has four bias sets");
    set
}
