//! HMX and DMA against the instruction model, one behaviour at a time.

use half::f16;

use super::Samples;
use super::integer::Part;
use crate::model::product::{self, Columns};
use crate::model::{lanes, settings};
use crate::{Bias, Descriptor, Dma, Hmx, Tile, Transfer, Vector, clean, fence};

const DEPTH: usize = 3;

/// One behaviour of HMX or DMA.
pub struct Behaviour {
    name: &'static str,
    exact: bool,
    vital: bool,
    integer: bool,
    agrees: fn(&mut Samples, &mut [Tile]) -> bool,
}

/// Every behaviour that can be probed.
pub const BEHAVIOURS: &[Behaviour] = &[
    Behaviour::exact("DMA of one run", |samples, vtcm| {
        copy(samples, vtcm, [1, 1], false)
    }),
    Behaviour::exact("DMA of rows", |samples, vtcm| {
        copy(samples, vtcm, [5, 5], false)
    }),
    Behaviour::exact("DMA of a chain", |samples, vtcm| {
        copy(samples, vtcm, [4, 2], false)
    }),
    Behaviour::exact("DMA past the cache", |samples, vtcm| {
        copy(samples, vtcm, [4, 2], true)
    }),
    Behaviour::exact("HMX product", |samples, vtcm| {
        product(samples, vtcm, [small, small])
    }),
    Behaviour::exact("HMX scale and output bias", |samples, vtcm| {
        let bias = Bias {
            low: vector(samples, small),
            high: Vector::zero(),
        };
        multiply(samples, vtcm, [sparse, small], bias)
    }),
    // Sums of about 70,000.
    Behaviour::vital("HMX sums beyond FP16 before the scale", |samples, vtcm| {
        let values = [|word| 64.0 * small(word), |word| 16.0 * small(word)];
        multiply(samples, vtcm, values, uniform(0.0, 1.0 / 16384.0, 0.0))
    }),
    // Whole numbers near 3,936, where FP16 has only the even ones.
    Behaviour::exact(
        "HMX sums finer than FP16 before the output bias",
        |samples, vtcm| {
            let values = [|_| 8.0, |word| 5.0 + (word % 3) as f32 / 8.0];
            multiply(samples, vtcm, values, uniform(0.0, 1.0, -3936.0))
        },
    ),
    // Halves near 49,200, which take 17 bits.
    Behaviour::vital("HMX input bias on the whole sum", |samples, vtcm| {
        let values = [|_| 16.0, |word| 32.0 + (word % 3) as f32 / 32.0];
        multiply(samples, vtcm, values, uniform(-49184.0, 0.5, 1.0))
    }),
    Behaviour::open("HMX input bias and shape", |samples, vtcm| {
        let words = vector(samples, small);
        let high = lanes::build(|i| lanes::at::<u32>(&words, i) & !0xFFFF | (i as u32 % 8) << 8);
        let low = Bias::IDENTITY.low;
        multiply(samples, vtcm, [small, small], Bias { low, high })
    }),
    Behaviour::open("HMX rounding of a store", |samples, vtcm| {
        product(samples, vtcm, [small, |word| 41.0 * small(word)])
    }),
    Behaviour::open("HMX rounding of sums", |samples, vtcm| {
        let fraction = |word: u32| word.cast_signed() as f32 / i32::MAX as f32;
        product(samples, vtcm, [fraction, fraction])
    }),
    Behaviour::open("HMX subnormals", |samples, vtcm| {
        product(samples, vtcm, [small, |word| small(word) / 16_777_216.0])
    }),
    Behaviour::open("HMX saturation", |samples, vtcm| {
        product(samples, vtcm, [small, |word| 1024.0 * small(word)])
    }),
    Behaviour::integer("integer HMX planes of a narrow product", |samples, vtcm| {
        Part::NarrowPlanes.agrees(samples, vtcm)
    }),
    Behaviour::integer("integer HMX planes of a wide product", |samples, vtcm| {
        Part::WidePlanes.agrees(samples, vtcm)
    }),
    Behaviour::integer("integer HMX scaled bytes", |samples, vtcm| {
        Part::ScaledBytes.agrees(samples, vtcm)
    }),
    Behaviour::integer("integer HMX wrapped halfwords", |samples, vtcm| {
        Part::WrappedHalfwords.agrees(samples, vtcm)
    }),
    Behaviour::integer("integer HMX scaled halfwords", |samples, vtcm| {
        Part::ScaledHalfwords.agrees(samples, vtcm)
    }),
    Behaviour::integer("HMX product after a narrow integer one", |samples, vtcm| {
        Part::ThenHalves.agrees(samples, vtcm)
    }),
];

/// Whether this chip's integer HMX is the one that the kernels were written for.
///
/// The calling thread must hold the HMX lock, and `vtcm` must have [`Behaviour::VTCM_BYTES`].
pub fn integer_known_answer(vtcm: &mut [u8]) -> bool {
    // Going through `BEHAVIOURS` would link them all, and any call through a pointer could then
    // reach their large stack frames, as far as the audit can tell.
    let (_, tiles, _) = bytemuck::pod_align_to_mut(&mut vtcm[..Behaviour::VTCM_BYTES]);
    let mut parts = Part::ALL.into_iter();
    parts.all(|part| part.agrees(&mut Samples::new(0, false), tiles))
}

impl Behaviour {
    /// The VTCM that [`Behaviour::mismatches`] needs, with any alignment.
    pub const VTCM_BYTES: usize = (2 * DEPTH + 3) * Tile::BYTES;

    const fn exact(name: &'static str, agrees: fn(&mut Samples, &mut [Tile]) -> bool) -> Self {
        Self {
            name,
            exact: true,
            vital: false,
            integer: false,
            agrees,
        }
    }

    const fn vital(name: &'static str, agrees: fn(&mut Samples, &mut [Tile]) -> bool) -> Self {
        Self {
            vital: true,
            ..Self::exact(name, agrees)
        }
    }

    const fn open(name: &'static str, agrees: fn(&mut Samples, &mut [Tile]) -> bool) -> Self {
        Self {
            exact: false,
            ..Self::exact(name, agrees)
        }
    }

    /// A V73 differs, and works in FP16 instead.
    const fn integer(name: &'static str, agrees: fn(&mut Samples, &mut [Tile]) -> bool) -> Self {
        Self {
            integer: true,
            ..Self::open(name, agrees)
        }
    }

    /// A few words for people.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// Whether this build runs the unit itself, so that a comparison tests its model.
    pub fn is_real(&self) -> bool {
        cfg!(all(target_feature = "hvx", not(feature = "qemu")))
    }

    /// Whether a mismatch is a failure. Otherwise the sources leave the behaviour open, or the
    /// kernels can do without it, and a mismatch tells how this chip differs from the instruction model.
    pub fn must_match(&self) -> bool {
        self.exact
    }

    /// Whether attention rests on it although no public kernel does, so that every session tests it.
    #[doc(hidden)]
    pub fn is_vital(&self) -> bool {
        self.vital
    }

    /// Whether it is a part of [`integer_known_answer`].
    #[doc(hidden)]
    pub fn is_integer(&self) -> bool {
        self.integer
    }

    /// Counts the seeded rounds in which the unit and its model differ. The calling thread must
    /// hold the HMX lock.
    pub fn mismatches(&self, vtcm: &mut [u8], rounds: u32) -> u32 {
        let (_, tiles, _) = bytemuck::pod_align_to_mut(&mut vtcm[..Self::VTCM_BYTES]);
        let differs = |&round: &u32| !(self.agrees)(&mut Samples::new(round, false), tiles);
        (0..rounds).filter(differs).count() as u32
    }
}

/// Sums of these are exact in FP16.
pub(super) fn small(word: u32) -> f32 {
    (word % 9) as f32 - 4.0
}

fn sparse(word: u32) -> f32 {
    f32::from(word.is_multiple_of(7))
}

fn vector(samples: &mut Samples, value: fn(u32) -> f32) -> Vector {
    Vector::from_lanes([(); 64].map(|()| f16::from_f32(value(samples.word()))))
}

/// The same input bias, scale and output bias for every column.
fn uniform(before: f32, scale: f32, after: f32) -> Bias {
    let words = |low, high| Vector::from_lanes([[low, high].map(f16::from_f32); 32]);
    Bias {
        low: words(scale, after),
        high: words(0.0, before),
    }
}

pub(super) fn product(
    samples: &mut Samples,
    vtcm: &mut [Tile],
    values: [fn(u32) -> f32; 2],
) -> bool {
    multiply(samples, vtcm, values, Bias::IDENTITY)
}

#[inline(never)]
fn multiply(
    samples: &mut Samples,
    vtcm: &mut [Tile],
    values: [fn(u32) -> f32; 2],
    bias: Bias,
) -> bool {
    let [result, slot, operands @ ..] = vtcm else {
        return false;
    };
    let (activations, weights) = operands[..2 * DEPTH].split_at_mut(DEPTH);
    let mut accumulators = [[0.0; 32]; 32];
    for (activation, weight) in activations.iter_mut().zip(&mut *weights) {
        let drawn = values.map(|value| Tile([(); 16].map(|()| vector(samples, value))));
        product::accumulate(&mut accumulators, &drawn[0], &drawn[1], settings().hmx);
        move_vectors(&drawn[0].0, &mut activation.0);
        move_vectors(&drawn[1].0, &mut weight.0);
    }
    let mut expected = [Vector::zero(); 16];
    let (columns, least) = (Columns::new(&bias), -product::LARGEST);
    product::convert(
        &accumulators,
        &columns,
        least,
        settings().hmx,
        &mut expected,
    );

    let [slot, ..] = bytemuck::cast_mut::<Tile, [Bias; 8]>(slot);
    move_vectors(
        &[bias.low, bias.high],
        bytemuck::cast_mut::<_, [Vector; 2]>(slot),
    );
    let mut hmx = Hmx::new();
    hmx.bias(slot);
    hmx.accumulate(activations, weights);
    hmx.store(result);
    hmx.wait();
    let mut found = [Vector::zero(); 16];
    move_vectors(&result.0, &mut found);
    // Zeros of either sign are equal.
    bytemuck::cast_ref::<_, [f16; 1024]>(&found) == bytemuck::cast_ref::<_, [f16; 1024]>(&expected)
}

/// Copies into or out of VTCM with HVX, as kernels do: scalar accesses may linger in the L1 cache.
pub(super) fn move_vectors(from: &[Vector], to: &mut [Vector]) {
    for (from, to) in from.iter().zip(to) {
        // SAFETY: both are references. Being volatile, the accesses stay whole vectors.
        unsafe { core::ptr::write_volatile(to, core::ptr::read_volatile(from)) };
    }
    fence();
}

/// Copies `rows` rows into VTCM and back out, to another stride each time, `each` to a descriptor.
fn copy(
    samples: &mut Samples,
    vtcm: &mut [Tile],
    [rows, each]: [usize; 2],
    bypasses: bool,
) -> bool {
    const STRIDES: [usize; 3] = [200, 256, 300];
    let row_bytes = 1 + samples.word() as usize % STRIDES[0];
    // As vectors, they share no cache line with the rest of the stack.
    let (mut from, mut to) = ([(); 8].map(|()| samples.vector()), [Vector::zero(); 12]);
    let [from, to] = [&mut from[..], &mut to].map(bytemuck::cast_slice_mut::<_, u8>);
    let vtcm: &mut [u8] = bytemuck::cast_slice_mut(vtcm);
    let (middle, mut descriptors) = (vtcm.as_mut_ptr(), [Descriptor::EMPTY; 2]);
    let mut dma = Dma::new(&mut descriptors, middle.addr()..middle.addr() + vtcm.len());
    if bypasses {
        dma = dma.bypassing_cache();
        clean(from);
        clean(to);
    }
    let legs = [(from.as_ptr(), middle), (middle, to.as_mut_ptr())];
    for (leg, (from, to)) in legs.into_iter().enumerate() {
        for row in (0..rows).step_by(each) {
            let transfer = Transfer {
                from: from.wrapping_add(row * STRIDES[leg]),
                to: to.wrapping_add(row * STRIDES[leg + 1]),
                row_bytes,
                rows: each,
                from_stride: STRIDES[leg],
                to_stride: STRIDES[leg + 1],
            };
            // SAFETY: five rows fit each buffer, and nothing else uses them before the wait.
            unsafe { dma.start(transfer) };
        }
        dma.poll();
        dma.wait();
    }
    if bypasses {
        clean(to);
    }
    to.iter().enumerate().all(|(at, &byte)| {
        let (row, column) = (at / STRIDES[2], at % STRIDES[2]);
        match row < rows && column < row_bytes {
            true => byte == from[row * STRIDES[0] + column],
            false => byte == 0,
        }
    })
}
