//! What HMX stores for quantised rows, against sums of plain integers.

extern crate std;

use std::vec::Vec;

use bytemuck::{cast_slice, cast_slice_mut};
use half::f16;
use heterovdiff_layout::QuantMatrix;
use heterovdiff_layout::tile::weight_offset;
use heterovdiff_reference::Rng;
use hvx_hmx_sys::model::{Settings, Vtcm};

use super::*;
use crate::Serial;
use crate::gemm::Scaling;

/// Columns at both extremes, of alternate signs, of zeros, of one weight, and random.
fn weight(rng: &mut Rng, input: usize, output: usize) -> i8 {
    // In the first two tiles a column is like its partner, so they share a table.
    match (output + output / 64) % 32 {
        0 => i8::MAX,
        1 => i8::MIN,
        2 => [i8::MAX, i8::MIN][input % 2],
        3 => 0,
        4 => i8::from(input == 3),
        5 => (rng.bits() as i8).saturating_abs(),
        _ if output >= 96 => rng.bits() as i8 / 16,
        _ => rng.bits() as i8,
    }
}

/// Rows along those columns, with one value, of the least values, and random.
fn value(rng: &mut Rng, row: usize, input: usize) -> f16 {
    match row % 8 {
        0 => f16::from_f32(32_752.0),
        1 => f16::from_f32([-1.0, 1.0][input % 2]),
        2 => f16::from_f32(if input == 3 { -1.999 } else { 0.0 }),
        3 => f16::from_bits(0x8001),
        _ => f16::from_f32(rng.gaussian()),
    }
}

fn check(bits: Bits, rows: usize, depth: usize, width: usize) {
    let (inputs, outputs, rng) = (depth * SIDE, width * SIDE, &mut Rng::new(rows as u64));
    let mut tiles = std::vec![0; inputs * outputs];
    for (input, output) in (0..inputs * outputs).map(|at| (at % inputs, at / inputs)) {
        tiles[weight_offset(input, output, inputs)] = weight(rng, input, output);
    }
    let matrix = QuantMatrix {
        inputs,
        outputs,
        tiles: &tiles,
        scales: &std::vec![1.0; outputs],
    };
    let linear = Linear::new(matrix).unwrap();
    let mut vtcm = Vtcm::new(2 << 20);
    let mut vtcm = vtcm.lock();
    let mut npu = Npu::new(&mut vtcm, &Serial);
    let (threads, mut vtcm) = npu.parts();
    let panel = Resident::load(&threads, &mut vtcm, bits, 1.0, &linear, Scaling::Whole).unwrap();
    let quantised = vtcm.take::<Tile>(2 * depth).unwrap();
    let sums = vtcm.take::<Tile>(2 * width).unwrap();
    let scales = vtcm.take::<RowScales>(OCTETS).unwrap();

    let halfword = |row: usize, column: usize, width: usize| {
        (row / SIDE * width + column / SIDE) * SIDE * SIDE + Tile::index(row % SIDE, column % SIDE)
    };
    let byte = |row: usize, column: usize| {
        let among_bytes = 2 * (row % SIDE) + row / SIDE;
        column / SIDE * Tile::BYTES + Tile::byte_index(among_bytes, column % SIDE)
    };
    for (row, input) in (0..2 * SIDE * inputs).map(|at| (at / inputs, at % inputs)) {
        cast_slice_mut(quantised)[halfword(row, input, depth)] = value(rng, row, input);
    }
    threads.phase(quantise_jobs(bits, quantised, depth, rows, scales), |_| ());
    threads.phase((), |lead| {
        panel.multiply(lead, grid(quantised, 2, depth), grid_mut(sums, 2, width));
    });

    // Bytes refuse the row of the least values.
    for row in (0..rows).filter(|row| bits == Bits::Sixteen || row % 8 != 3) {
        let unsigned = |input| match bits {
            Bits::Sixteen => {
                i64::from(cast_slice::<_, u16>(quantised)[halfword(row, input, depth)])
            }
            Bits::Eight => i64::from(cast_slice::<_, u8>(quantised)[byte(row, input)]),
        };
        let values = Vec::from_iter((0..inputs).map(unsigned));
        for output in 0..outputs {
            let weights = (0..inputs).map(|at| i64::from(tiles[weight_offset(at, output, inputs)]));
            let sum: i64 = weights.clone().zip(&values).map(|(w, x)| w * x).sum();
            let (window, total) = (&panel.windows[output / SIDE], weights.sum::<i64>());
            let table = window.tables[0].low.lanes::<u32>()[output % SIDE];
            let (stored, expected) = if bits == Bits::Sixteen {
                let j = (f16::from_bits(table as u16).to_f32() * 64.0) as i64;
                let signed = (sum - 32_768 * total) >> 8;
                let stored = cast_slice::<_, u16>(sums)[halfword(row, output, width)];
                (stored, (signed * j + 64) >> 7)
            } else {
                let shift = 24 - (table >> 10);
                let rounded = |sum: i64| (sum + (1 << shift >> 1)) >> shift;
                let plane = |at: usize| cast_slice(&sums[at * width..])[byte(row, output)];
                let stored = u16::from_le_bytes([plane(0), plane(1)]);
                (stored, rounded(sum) - rounded(128 * total))
            };
            let offset = window.offset.lanes::<u16>()[2 * (output % SIDE)];
            let found = i64::from(stored.wrapping_sub(offset).cast_signed());
            assert_eq!(found, expected, "{row}, {output} of {inputs} inputs");
        }
    }
}

#[test]
fn stored_sums_are_exact_at_every_tail_and_extreme() {
    for bits in [Bits::Sixteen, Bits::Eight] {
        for (rows, depth) in [(1, 1), (33, 2), (64, 3), (8, 32), (8, 33)] {
            (2..=5).for_each(|width| check(bits, rows, depth, width));
        }
        for settings in Settings::roundings() {
            settings.apply(|| check(bits, 5, MOST_INPUTS / SIDE, 5));
        }
    }
}
