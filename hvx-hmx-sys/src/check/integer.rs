//! Integer HMX against the instruction model. Together these are the integer known answer.
//!
//! The bias words keep to the fields that kernels use, so that no chip loses its integers over the rest.

use bytemuck::{cast_mut, cast_slice, cast_slice_mut};

use super::Samples;
use super::units::{move_vectors, product, small};
use crate::hmx::integer::SETS;
use crate::model::integer::{self, Scaling, Sums};
use crate::{Bias, Convert, Hmx, NarrowTile, Tile, Vector, Weights, WideTile};

const DEPTH: usize = 2;
/// The depth of each instruction of two sums. The second shows what the first leaves behind, and
/// that instructions add up, as those of a kernel's long sums must.
const SUMS: [&[usize]; 2] = [&[1], &[DEPTH, 1]];

/// Each is one of [`BEHAVIOURS`](super::BEHAVIOURS).
#[derive(Clone, Copy)]
pub(super) enum Part {
    NarrowPlanes,
    WidePlanes,
    ScaledBytes,
    WrappedHalfwords,
    ScaledHalfwords,
    /// An FP16 product after a narrow integer one.
    ThenHalves,
}

impl Part {
    pub(super) const ALL: [Self; 6] = [
        Self::NarrowPlanes,
        Self::WidePlanes,
        Self::ScaledBytes,
        Self::WrappedHalfwords,
        Self::ScaledHalfwords,
        Self::ThenHalves,
    ];

    pub(super) fn agrees(self, samples: &mut Samples, vtcm: &mut [Tile]) -> bool {
        // So many planes of each accumulator.
        let planes = |each: u32| {
            let keep = |set| set % each < each - 1;
            [0, 1, 2, 3].map(|set| Convert::Plane {
                set,
                keep: keep(set),
            })
        };
        let bytes = [0, 1].map(|set| Convert::Bytes { set, keep: false });
        let [kept, done] = [true, false].map(|keep| Convert::WrappedHalfwords { keep });
        let (words, converts): (Words, &[Convert]) = match self {
            Self::NarrowPlanes => return agrees::<NarrowTile>(samples, vtcm, PLANES, &planes(4)),
            Self::WidePlanes => (PLANES, &planes(2)),
            Self::ScaledBytes => (BYTES, &bytes),
            Self::WrappedHalfwords => (HALVES, &[kept, done, kept, done]),
            Self::ScaledHalfwords => (HALFWORDS, &[done; 2]),
            Self::ThenHalves => {
                return agrees::<NarrowTile>(samples, vtcm, HALFWORDS, &[done])
                    && product(samples, vtcm, [small, small]);
            }
        };
        agrees::<WideTile>(samples, vtcm, words, converts)
    }
}

/// The low and the high word of each column of a bias set.
type Words = fn(&mut Samples, usize) -> [u32; 2];

/// Each set gives another byte of a sum with any input bias.
const PLANES: Words = |samples, set| [(24 - 8 * set as u32) << 10, samples.word()];

/// The low and the high half of a sum with any input bias, in both orders.
const HALVES: Words = |samples, set| [[16, 0, 0, 16][set] << 10, samples.word()];

/// Any significand and zero point, rounded, at exponents where most bytes do not saturate.
const BYTES: Words = |samples, _| {
    let (word, bias) = (samples.word(), samples.word().cast_signed() >> 16);
    [
        word & 0xFF80_03FF | 1 << 22 | (10 + word % 4) << 10,
        bias.cast_unsigned(),
    ]
};

/// Any significand, with an input bias that makes most halfwords wrap, up to four times.
const HALFWORDS: Words = |samples, _| {
    let (word, bias) = (samples.word(), samples.word().cast_signed());
    let exponent = 11 + word % 3;
    [
        word & 0x0040_03FF | exponent << 10,
        (bias >> (exponent - 2)).cast_unsigned(),
    ]
};

/// Multiplies seeded bytes, which serve as both operands, and stores by each of `converts`.
#[inline(never)]
fn agrees<W: Weights>(
    samples: &mut Samples,
    vtcm: &mut [Tile],
    words: Words,
    converts: &[Convert],
) -> bool {
    let [slot, tiles @ ..] = vtcm else {
        return false;
    };
    let (operands, results) = tiles.split_at_mut(DEPTH);
    for vector in cast_slice_mut(operands).chunks_mut(1) {
        move_vectors(&[samples.vector()], vector);
    }
    let weights = &cast_slice::<_, W>(operands)[..DEPTH];
    let slots = &mut cast_mut::<Tile, [Bias; 8]>(slot)[..SETS];
    let mut biases = [Bias::default(); SETS];
    for (set, bias) in biases.iter_mut().enumerate() {
        for column in 0..32 {
            [bias.low.lanes_mut()[column], bias.high.lanes_mut()[column]] = words(samples, set);
        }
    }
    move_vectors(cast_slice(&biases), cast_slice_mut(slots));

    let mut hmx = Hmx::new();
    for (set, slot) in (0..).zip(&*slots) {
        hmx.integer_bias(set, slot);
    }
    for depths in SUMS {
        for &depth in depths {
            hmx.accumulate_integers(&operands[..depth], &weights[..depth]);
        }
        for ((&convert, result), slot) in converts.iter().zip(&mut *results).zip(&*slots) {
            // These read only set 0, which kernels load again in the middle of a sum.
            if let Convert::WrappedHalfwords { .. } = convert {
                hmx.integer_bias(0, slot);
            }
            hmx.store_integers(convert, result);
        }
    }
    hmx.wait();

    let (mut sums, mut stored) = (bytemuck::zeroed(), results.iter().enumerate());
    let each = converts.split_inclusive(|convert| !convert.keeps());
    each.enumerate().all(|(accumulator, converts)| {
        let weights = cast_slice::<_, NarrowTile>(weights)[accumulator..].iter();
        let steps = operands.iter().zip(weights.step_by(W::ACCUMULATORS));
        let steps = SUMS[1].iter().flat_map(|&depth| steps.clone().take(depth));
        sum(steps, &mut sums);
        let mut stores = converts.iter().zip(&mut stored);
        stores.all(|(&convert, (at, result))| is_converted(result, &sums, &biases, at, convert))
    })
}

#[inline(never)]
fn sum<'a>(steps: impl Iterator<Item = (&'a Tile, &'a NarrowTile)>, sums: &mut Sums) {
    bytemuck::write_zeroes(sums);
    let (mut activation, mut weight) = (Tile::default(), NarrowTile::default());
    for step in steps {
        move_vectors(&step.0.0, &mut activation.0);
        move_vectors(&step.1.0, &mut weight.0);
        integer::accumulate(sums, &activation, &weight);
    }
}

#[inline(never)]
fn is_converted(
    result: &Tile,
    sums: &Sums,
    biases: &[Bias; SETS],
    at: usize,
    convert: Convert,
) -> bool {
    let [mut expected, mut found] = [[Vector::zero(); 16]; 2];
    match convert {
        Convert::Plane { set, .. } | Convert::Bytes { set, .. } => {
            let wraps = matches!(convert, Convert::Plane { .. });
            let scaling = Scaling::bytes(&biases[set as usize], wraps);
            integer::to_bytes(sums, &scaling, &mut expected);
        }
        Convert::WrappedHalfwords { .. } => {
            integer::to_halfwords(sums, &Scaling::halfwords(&biases[at]), &mut expected);
        }
    }
    move_vectors(&result.0, &mut found);
    found == expected
}
