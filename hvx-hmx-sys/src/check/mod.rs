//! Compares each modelled instruction with the one that this build really runs.
//!
//! Under QEMU that proves the integer instructions, and on a phone it shows where the instruction
//! model is wrong. On a host it compares that model's fast and portable forms.

mod integer;
mod units;

pub use self::units::{BEHAVIOURS, Behaviour, integer_known_answer};
use crate::model::lanes::at;
use crate::model::qfloat::{self, Hf, Sf};
use crate::{Pair, Pred, Vector, hvx};

/// One HVX instruction.
pub struct Instruction {
    pub(crate) name: &'static str,
    pub(crate) emulated: bool,
    pub(crate) real: fn(&mut Samples) -> Pair,
    pub(crate) modelled: fn(&mut Samples) -> Pair,
}

/// Every instruction of [`crate::hvx`].
pub fn instructions() -> impl Iterator<Item = &'static Instruction> {
    hvx::TABLES.into_iter().flatten()
}

impl Instruction {
    /// Its name in [`crate::hvx`].
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// Whether this build runs the instruction itself, so that a comparison tests its model.
    pub fn is_real(&self) -> bool {
        cfg!(target_feature = "hvx") && (self.emulated || !cfg!(feature = "qemu"))
    }

    /// Runs both forms on `rounds` seeded inputs, and counts the rounds in which any bit differs.
    pub fn mismatches(&self, rounds: u32) -> u32 {
        let differs = |&round: &u32| {
            let mut samples = Samples::new(round, !self.emulated);
            (self.real)(&mut samples.clone()) != (self.modelled)(&mut samples)
        };
        (0..rounds).filter(differs).count() as u32
    }
}

/// Seeded operands.
#[derive(Clone)]
pub(crate) struct Samples {
    state: u32,
    floats: bool,
}

impl Samples {
    fn new(round: u32, floats: bool) -> Self {
        let state = round.wrapping_mul(0x9E37_79B9) | 1;
        Self { state, floats }
    }

    fn word(&mut self) -> u32 {
        self.state ^= self.state << 13;
        self.state ^= self.state >> 17;
        self.state ^= self.state << 5;
        self.state
    }

    /// Integers favour the ends of their ranges. Floats are moderate, as FP16 and as FP32.
    fn lane(&mut self) -> u32 {
        const EDGES: [u32; 8] = [
            0,
            1,
            !0,
            1 << 31,
            !0 >> 1,
            0x8000_8000,
            0x7FFF_7FFF,
            0x8080_7F7F,
        ];
        let (word, choice) = (self.word(), self.word() >> 8);
        match (self.floats, choice % 8) {
            (true, _) => (word & 0x9FFF_9FFF) + 0x2C00_2C00,
            (false, 0 | 1) => EDGES[word as usize % 8],
            (false, 2) => (word.cast_signed() >> (choice / 8 % 32)).cast_unsigned(),
            (false, _) => word,
        }
    }

    #[inline(never)]
    fn vector(&mut self) -> Vector {
        Vector::from_lanes([(); 32].map(|()| self.lane()))
    }
}

/// An operand. It is drawn first and loaded last, since a qfloat cannot live across a call.
pub(crate) trait Input {
    type Plain;

    fn draw(samples: &mut Samples) -> Self::Plain;
    fn load(plain: Self::Plain) -> Self;
}

/// A result.
pub(crate) trait Output {
    fn plain(self) -> Pair;
}

fn single(lo: Vector) -> Pair {
    Pair { lo, hi: lo }
}

macro_rules! operands {
    ($($type:ty as $plain:ty: $draw:expr, |$value:ident| $load:expr, $result:expr;)*) => {$(
        impl Input for $type {
            type Plain = $plain;

            fn draw(samples: &mut Samples) -> $plain {
                $draw(samples)
            }

            #[inline(always)]
            fn load($value: $plain) -> Self {
                $load
            }
        }

        impl Output for $type {
            #[inline(always)]
            fn plain(self) -> Pair {
                let $value = self;
                $result
            }
        }
    )*};
}

fn pair(samples: &mut Samples) -> Pair {
    Pair {
        lo: samples.vector(),
        hi: samples.vector(),
    }
}

fn mask(samples: &mut Samples) -> Vector {
    let bits = samples.vector();
    crate::model::lanes::build(|i| at::<i8>(&bits, i) >> 7)
}

fn scalar(samples: &mut Samples) -> i32 {
    // Shuffles and lookups take small numbers of either sign.
    let lane = samples.lane().cast_signed();
    if samples.word() & 0x100 == 0 {
        lane
    } else {
        lane % 5
    }
}

fn double(samples: &mut Samples) -> i64 {
    i64::from(samples.lane()) << 32 | i64::from(samples.lane())
}

// A qfloat operand is a sum, so that some lanes are not normalised.
operands! {
    i32 as i32: scalar, |r| r, single(Vector::from_lanes([r; 32]));
    i64 as i64: double, |p| p, single(Vector::from_lanes([p; 16]));
    Vector as Vector: Samples::vector, |v| v, single(v);
    Pair as Pair: pair, |w| w, w;
    Pred as Vector: mask, |q| Pred(q), single(q.0);
    qfloat::Qf16 as Pair: pair, |v| qfloat::add_16(Hf(v.lo), Hf(v.hi), 1.0), single(v.to_hf());
    qfloat::Qf32 as Pair: pair, |v| qfloat::add_32(Sf(v.lo), Sf(v.hi), 1.0), single(v.to_sf());
    qfloat::Qf32Pair as Pair: pair, |w| qfloat::multiply_wide(Hf(w.lo), Hf(w.hi)),
        Pair { lo: w.lo().to_sf(), hi: w.hi().to_sf() };
}

#[cfg(all(target_feature = "hvx", not(feature = "qemu")))]
operands! {
    crate::Qf16 as Pair: pair, |v| hvx::vqf16_vadd_vhfvhf(v.lo, v.hi),
        single(hvx::vhf_equals_vqf16(v));
    crate::Qf32 as Pair: pair, |v| hvx::vqf32_vadd_vsfvsf(v.lo, v.hi),
        single(hvx::vsf_equals_vqf32(v));
    crate::Qf32Pair as Pair: pair, |w| hvx::wqf32_vmpy_vhfvhf(w.lo, w.hi),
        Pair { lo: hvx::vsf_equals_vqf32(w.lo()), hi: hvx::vsf_equals_vqf32(w.hi()) };
}

#[cfg(test)]
mod tests {
    use super::instructions;

    #[test]
    fn the_samples_tell_near_twins_apart() {
        let find = |name| instructions().find(|found| found.name == name).unwrap();
        for (real, modelled) in [
            ("vh_vadd_vhvh", "vh_vadd_vhvh_sat"),
            ("vh_vasr_vwvwr_sat", "vh_vasr_vwvwr_rnd_sat"),
            ("w_vshuff_vvr", "w_vdeal_vvr"),
            ("q_vsetq_r", "q_vsetq2_r"),
            ("vqf16_vadd_vhfvhf", "vqf16_vsub_vhfvhf"),
        ] {
            let modelled = find(modelled).modelled;
            let twins = super::Instruction {
                modelled,
                ..*find(real)
            };
            assert!(twins.mismatches(20) > 0, "{real}");
        }
    }
}
