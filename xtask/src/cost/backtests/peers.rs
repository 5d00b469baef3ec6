//! Two peers' whole kernels, as phases.
//!
//! The packets are those of their loops under clang 22 at `-O2`, counted by `cargo xtask cost
//! --library FILE --show NAME`, stalls included. Their phones ran Qualcomm's compiler's code.

use super::super::phase::{Chip, Code};
use super::{BackTest, dma, hmx, seconds};

fn code(slots: u64, loads: u64, plain_bytes: u64) -> Code {
    Code {
        slots,
        loads,
        extracts: 0,
        plain_bytes,
    }
}

/// htp-ops-lib (426d1da) on a step of Z-Image: 32 calls with 30 heads of 128 and 4,224 tokens.
/// The fork that was measured has changed it in ways that are not public.
///
/// Each thread takes a head, in blocks of 256 queries by 448 keys. It tiles the block's keys and
/// values from memory, and does its softmax in turn with HMX, which the threads share.
fn attention_seconds(chip: &Chip, gather_packets: u64) -> f64 {
    let (rows, columns) = (256, 448);
    let vectors = rows * columns / 64;
    let softmax = 15 * vectors + 94 * rows / 2;
    let tiling = 2 * columns * 5;
    let waits = vectors * gather_packets;
    let job = code(softmax + tiling + waits, 0, 2 * columns * 256);
    let hvx = seconds(chip, &[], &[(chip.threads as u32, job)], 0);
    // The scores; then the output so far, rescaled by a diagonal, and the PV product.
    let (down, across) = (rows / 32, columns / 32);
    let steps = down * across * 4 + down * 4 * (down + across);
    let hmx = seconds(chip, &[hmx(steps, down * (across + 4), 2)], &[], 0);
    let threads = chip.threads as f64;
    let blocks = 32.0 * 30.0 * 4224.0 * 4224.0 / (rows * columns) as f64;
    blocks / threads * f64::max(hvx + hmx, threads * hmx)
}

pub fn attention(chip: &Chip) -> [BackTest; 2] {
    let test = |name, gather| BackTest::independent(name, 3.402, attention_seconds(chip, gather));
    [
        test(
            "[A fork] of htp-ops-lib: attention in a step of Z-Image, s",
            0,
        )
        .misses(
            "Its exp2 is a `vgather` from a table. The model gives that one packet, and that \
             library's paper (arXiv:2509.23324) 24 to 48. Our kernels have no gather. The next row \
             was added after this miss, so it is an explanation, not a confirmation.",
        ),
        BackTest {
            standing: "Fitted",
            ..test("The same, with 36 packets more for each gather, s", 36)
        },
    ]
}

/// A format of llama.cpp's weights: the bytes of a tile, and what makes it FP16.
#[derive(Clone, Copy)]
struct Weights {
    bytes: u64,
    slots: u64,
    loads: u64,
}

const fn weights(bytes: u64, slots: u64, loads: u64) -> Weights {
    Weights {
        bytes,
        slots,
        loads,
    }
}

const Q4_0: Weights = weights(576, 56, 5);
const Q8_0: Weights = weights(1088, 50, 9);
const F16: Weights = weights(2048, 215, 32);

/// Rows of activations in every GEMM.
const BATCH: u64 = 512;
const V75_THREADS: u32 = 4;

/// The clock, threads and stores are cdsp_peak's, and HMX's rate is that of htp-ops-lib's paper.
/// DMA is what this phone reached on one row of Q8_0. The other rates are a V79's.
fn v75(v79: &Chip) -> Chip {
    let mut chip = *v79;
    // HMX has a thread of its own.
    chip.threads = 1 + V75_THREADS as usize;
    chip.rates.core_hertz = 1.93e9;
    chip.rates.hmx_step_cycles = 65536.0 * 1.93e9 / 12.03e12;
    chip.rates.dma_bypass_bytes_per_second = 51.23e9;
    chip.rates.plain_bytes_per_second = 42.49e9 / f64::from(V75_THREADS);
    chip
}

/// The pipeline of ggml d99724f, with the `chunk` of rows and columns that its planner chooses.
///
/// For each chunk of rows it narrows the activations, and then streams all the weights through four
/// stages: DMA, conversion, HMX, and widening the result into memory.
fn gemm_milliseconds(
    chip: &Chip,
    weights: Weights,
    [depth, outputs]: [u64; 2],
    chunk: [u64; 2],
) -> f64 {
    let sizes = |all: u64, most: u64| {
        (0..all)
            .step_by(most as usize)
            .map(move |at| most.min(all - at) / 32)
    };
    let shared = |all: Code| {
        let part = |count| count / u64::from(V75_THREADS);
        [(
            V75_THREADS,
            code(part(all.slots), part(all.loads), part(all.plain_bytes)),
        )]
    };
    let (depth, panels) = (depth / 32, sizes(outputs, chunk[1]).collect::<Vec<_>>());
    let mut total = 0.0;
    for rows in sizes(BATCH, chunk[0]) {
        let tiles = rows * depth;
        let narrow = shared(code(80 * tiles, 32 * tiles, 0));
        total += seconds(chip, &[dma(16 * rows, 4096 * tiles, true)], &narrow, 1);
        for step in 0..panels.len() + 3 {
            let [fetched, converted, multiplied, widened] = [0, 1, 2, 3].map(|stage| {
                let panel = step.checked_sub(stage).and_then(|at| panels.get(at));
                panel.copied().unwrap_or(0)
            });
            let issued = [
                dma(1, fetched * depth * weights.bytes, true),
                hmx(tiles * multiplied, rows * multiplied, 1),
            ];
            let (converted, widened) = (converted * depth, widened * rows);
            let jobs = shared(code(
                converted * weights.slots + widened * 48,
                converted * weights.loads + widened * 16,
                widened * 4096,
            ));
            total += seconds(chip, &issued, &jobs, 2);
        }
    }
    total * 1e3
}

pub fn gemms(v79: &Chip) -> [BackTest; 5] {
    let chip = v75(v79);
    let test = |name, measured, weights, shape, chunk| {
        BackTest::independent(
            name,
            measured,
            gemm_milliseconds(&chip, weights, shape, chunk),
        )
    };
    let large = [14336, 4096];
    let at = |gigaflops: f64| (2 * BATCH * large[0] * large[1]) as f64 / gigaflops / 1e6;
    let planner = "The chunks are those of ggml's planner at d99724f; the commit that was measured \
                   could not be read. They would fetch the weights eight times, which alone takes \
                   longer than the measurement, so the planner has probably changed.";
    let call = "Both fall short by 0.4 ms. These times include a call from the CPU, which the model \
                leaves out: on only 64 rows the smaller GEMM still takes 0.43 ms.";
    [
        test(
            "[llama.cpp on a V75]: a GEMM of 512x14336x4096 in Q4_0, ms",
            at(7489.54),
            Q4_0,
            large,
            [96, 64],
        ),
        test("The same in Q8_0, ms", at(6623.72), Q8_0, large, [64, 64]).misses(planner),
        test("The same in F16, ms", at(3824.40), F16, large, [160, 32]),
        test(
            "[One call] of 512x2048x6144 in Q8_0, ms",
            1.809,
            Q8_0,
            [2048, 6144],
            [512, 416],
        )
        .misses(call),
        test(
            "One of 512x2048x2048, ms",
            0.973,
            Q8_0,
            [2048, 2048],
            [512, 416],
        )
        .misses(call),
    ]
}
