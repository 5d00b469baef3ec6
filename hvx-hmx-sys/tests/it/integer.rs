//! Integer HMX against plain arithmetic, and against what others have seen on phones.

use bytemuck::{cast_mut, cast_ref, cast_slice_mut};
use hvx_hmx_sys::check::{Behaviour, integer_known_answer};
use hvx_hmx_sys::model::{IntegerFault, Settings, Vtcm};
use hvx_hmx_sys::{Bias, Convert, Hmx, NarrowTile, Tile, Vector, Weights, WideTile};

const MIB: usize = 1 << 20;
/// The first tile after a 1 MiB line.
const LINE: usize = MIB / Tile::BYTES;
const PLANES: [Convert; 4] = [plane(0), plane(1), plane(2), plane(3)];

const fn plane(set: u32) -> Convert {
    Convert::Plane { set, keep: set < 3 }
}

fn noise(a: usize, b: usize) -> u32 {
    let word = (a as u32).wrapping_mul(0x9E37_79B9) ^ (b as u32 + 1).wrapping_mul(0x85EB_CA6B);
    let word = (word ^ word >> 15).wrapping_mul(0x2C1B_3C6D);
    word ^ word >> 13
}

fn cells(rows: usize, columns: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..rows * columns).map(move |cell| (cell / columns, cell % columns))
}

/// Runs `work` with `biases` loaded, and nearly 3 MiB of VTCM.
pub fn with_biases<R>(biases: &[Bias], work: impl FnOnce(&mut Hmx, &mut [Tile]) -> R) -> R {
    let mut vtcm = Vtcm::new(3 * MIB);
    let mut vtcm = vtcm.lock();
    let (last, tiles) = cast_slice_mut(&mut vtcm).split_last_mut().unwrap();
    let mut hmx = Hmx::new();
    for ((set, slot), bias) in (0..).zip(cast_mut::<Tile, [Bias; 8]>(last)).zip(biases) {
        *slot = *bias;
        hmx.integer_bias(set, slot);
    }
    work(&mut hmx, tiles)
}

fn with_planes<R>(work: impl FnOnce(&mut Hmx, &mut [Tile]) -> R) -> R {
    with_biases(&[24, 16, 8, 0].map(Bias::integer), work)
}

fn bias(words: impl Fn(usize) -> (u32, i32)) -> Bias {
    let words: [_; 32] = std::array::from_fn(words);
    Bias {
        low: Vector::from_lanes(words.map(|word| word.0)),
        high: Vector::from_lanes(words.map(|word| word.1)),
    }
}

fn lay_bytes(tiles: &mut [Tile], value: impl Fn(usize, usize) -> u8) {
    for (row, k) in cells(64, 32 * tiles.len()) {
        cast_slice_mut(tiles)[k / 32 * 2048 + row / 4 * 128 + 4 * (k % 32) + row % 4] =
            value(row, k);
    }
}

fn lay_halfwords(tiles: &mut [Tile], value: impl Fn(usize, usize) -> u16) {
    for (row, k) in cells(32, 32 * tiles.len()) {
        cast_slice_mut(tiles)[k / 32 * 1024 + Tile::index(row, k % 32)] = value(row, k);
    }
}

fn lay_weights<W: Weights>(tiles: &mut [W], value: impl Fn(usize, usize) -> i8) {
    for (k, n) in cells(32 * tiles.len(), 32 * W::ACCUMULATORS) {
        let tile = k / 32 * W::ACCUMULATORS + n / 32;
        cast_slice_mut(tiles)[1024 * tile + k % 32 / 4 * 128 + n % 32 * 4 + k % 4] = value(k, n);
    }
}

fn byte(tile: &Tile, row: usize, column: usize) -> u8 {
    cast_ref::<_, [u8; 2048]>(tile)[Tile::byte_index(row, column)]
}

fn halfword(tile: &Tile, row: usize, column: usize) -> u16 {
    cast_ref::<_, [u16; 1024]>(tile)[Tile::index(row, column)]
}

/// From the four planes of each accumulator.
fn joined(planes: &[Tile], row: usize, column: usize) -> i32 {
    i32::from_le_bytes([0, 1, 2, 3].map(|at| byte(&planes[column / 32 * 4 + at], row, column % 32)))
}

/// The operands start `before` tiles ahead of a 1 MiB line.
fn assert_exact<W: Weights>(
    depths: impl IntoIterator<Item = usize> + Clone,
    before: [usize; 2],
    a: impl Fn(usize, usize) -> u8,
    w: impl Fn(usize, usize) -> i8,
) {
    let deepest = depths.clone().into_iter().max().unwrap();
    with_planes(|hmx, tiles| {
        let (planes, tiles) = tiles.split_at_mut(8);
        let (activations, weights) = tiles[LINE - 8 - before[0]..].split_at_mut(deepest);
        let weights = cast_slice_mut::<_, W>(weights);
        let line = (LINE + before[0] - deepest) * 2 / W::ACCUMULATORS;
        let weights = &mut weights[line - before[1]..][..deepest];
        lay_bytes(activations, &a);
        lay_weights(weights, &w);
        let (mut expected, mut done) = (vec![0; 64 * 32 * W::ACCUMULATORS], 0);
        for depth in depths {
            hmx.accumulate_integers(&activations[..depth], &weights[..depth]);
            for (at, tile) in planes[..4 * W::ACCUMULATORS].iter_mut().enumerate() {
                hmx.store_integers(PLANES[at % 4], tile);
            }
            hmx.wait();
            for k in 32 * done..32 * depth {
                let w = Vec::from_iter((0..32 * W::ACCUMULATORS).map(|n| i32::from(w(k, n))));
                for (row, sums) in expected.chunks_mut(w.len()).enumerate() {
                    let (a, mut n) = (i32::from(a(row, k)), 0);
                    while a != 0 && n < w.len() {
                        sums[n] += a * w[n];
                        n += 1;
                    }
                }
            }
            done = depth;
            for ((row, n), &sum) in cells(64, 32 * W::ACCUMULATORS).zip(&expected) {
                assert_eq!(joined(planes, row, n), sum, "[{row}][{n}] at depth {depth}");
            }
        }
    });
}

#[test]
fn sums_are_exact_at_every_depth_and_across_the_lines() {
    let (a, w) = (|row, k| noise(row, k) as u8, |k, n| noise(n + 99, k) as i8);
    assert_exact::<NarrowTile>(1..=66, [70, 140], a, w);
    assert_exact::<WideTile>(1..=66, [70, 70], a, w);
    for before in [[1, 3], [2, 1]] {
        assert_exact::<NarrowTile>([4], before, a, w);
        assert_exact::<WideTile>([4], before, a, w);
    }
}

#[test]
fn sums_are_exact_at_the_extremes_of_both_operands() {
    // As deep as Wan's deepest product.
    let a = |row: usize, _| if row % 16 == 1 { 255 } else { 0 };
    assert_exact::<WideTile>([280], [9, 100], a, |_, n| [-128, 127][n % 2]);
    assert_exact::<NarrowTile>([33], [9, 20], |_, _| 255, |_, n| [127, -128][n % 2]);
}

#[test]
fn one_activation_meets_one_weight() {
    for (row, k, n) in [
        (0, 0, 0),
        (1, 2, 3),
        (6, 17, 32),
        (35, 63, 45),
        (63, 36, 63),
    ] {
        let a = |at, input| 255 * u8::from((at, input) == (row, k));
        assert_exact::<WideTile>([2], [9, 9], a, |input, at| -i8::from((input, at) == (k, n)));
    }
}

#[test]
fn a_run_of_products_is_exact_wherever_a_line_falls() {
    for (depth, activations, weights) in [
        (3, 0, 200),
        (3, LINE - 7, 200),
        (3, 0, LINE - 2),
        (33, 0, 200),
    ] {
        with_planes(|hmx, tiles| {
            let (operands, results) = tiles.split_at_mut(2 * LINE);
            let all = |value: usize| Tile([Vector::from_lanes([value as u8; 128]); 16]);
            for at in 0..4 * depth {
                operands[activations + at] = all(at);
            }
            for step in 0..depth {
                operands[weights + step] = all(step + 1);
            }
            let right: &[WideTile] = bytemuck::cast_slice(&operands[weights..][..depth]);
            let (first, second) = results[..32].split_at_mut(16);
            let left = &operands[activations..][..4 * depth];
            hmx.integer_products(left, right, [PLANES; 2], [first, second]);
            hmx.wait();
            for (at, planes) in (0..4).cycle().zip(results[..32].chunks(4)) {
                let sum: usize = (0..depth)
                    .map(|step| 32 * (at * depth + step) * (step + 1))
                    .sum();
                assert_eq!(
                    [joined(planes, 0, 0), joined(planes, 63, 31)],
                    [sum as i32; 2]
                );
            }
        });
    }
}

/// The results of one wide step of 16-bit activations, each with its sum over 256, rounded down.
fn halfwords(
    table: Bias,
    a: impl Fn(usize, usize) -> u16,
    w: impl Fn(usize, usize) -> i8,
) -> Vec<(usize, i64, u16)> {
    let converts = [Convert::WrappedHalfwords { keep: false }; 2];
    with_biases(&[table], |hmx, tiles| {
        let (operands, results) = tiles.split_at_mut(2);
        lay_halfwords(&mut operands[..1], &a);
        lay_weights::<WideTile>(cast_slice_mut(&mut operands[1..]), &w);
        let weights: &[WideTile] = bytemuck::cast_slice(&operands[1..]);
        hmx.integer_products(&operands[..1], weights, [converts], [&mut results[..2]]);
        hmx.wait();
        let result = |(row, n)| {
            let sum: i64 = (0..32)
                .map(|k| i64::from(a(row, k)) * i64::from(w(k, n)))
                .sum();
            (n, sum >> 8, halfword(&results[n / 32], row, n % 32))
        };
        cells(32, 64).map(result).collect()
    })
}

/// The first rows and columns are at the ends of their ranges.
fn activation(row: usize, k: usize) -> u16 {
    *[0, 255, 256, 65535]
        .get(row)
        .unwrap_or(&(noise(row, k) as u16))
}

fn weight(k: usize, n: usize) -> i8 {
    *[-128, 127, 0].get(n).unwrap_or(&(noise(n + 99, k) as i8))
}

#[test]
fn halfwords_are_exact_shifts_that_wrap() {
    let (shift, offset) = (
        |n: usize| n as u32 % 32 % 17,
        |n| noise(n % 32, 7) as i32 >> 4,
    );
    let table = bias(|n| ((16 - shift(n)) << 10 | (n as u32 & 1) << 22, offset(n)));
    for (n, sum, found) in halfwords(table, activation, weight) {
        let half = (n as i64 & 1) << shift(n) >> 1;
        assert_eq!(
            found,
            ((sum + i64::from(offset(n)) + half) >> shift(n)) as u16
        );
    }
}

#[test]
fn scaled_halfwords_wrap_exactly_within_four_times_their_range() {
    let fraction = |n| noise(n % 32, 8) % 1024;
    let table = bias(|n| (14 << 10 | fraction(n), 0));
    for (n, sum, found) in halfwords(table, activation, weight) {
        assert!((-1 << 18..1 << 18).contains(&(sum >> 2)));
        assert_eq!(found, ((sum * i64::from(1024 + fraction(n))) >> 12) as u16);
    }
}

/// The results of one wide step with the zero point 128, each with its sum.
fn bytes(word: u32, a: impl Fn(usize, usize) -> u8) -> Vec<(i64, i64)> {
    let w = |k, n| weight(k, n) >> 4;
    let offset = |n| -128 * (0..32).map(|k| i32::from(w(k, n))).sum::<i32>();
    let biases = [0, 32].map(|first| bias(|n| (word, offset(first + n))));
    with_biases(&biases, |hmx, tiles| {
        let (operands, results) = tiles.split_at_mut(2);
        lay_bytes(&mut operands[..1], &a);
        lay_weights::<WideTile>(cast_slice_mut(&mut operands[1..]), w);
        let converts = [0, 1].map(|set| Convert::Bytes { set, keep: false });
        let weights: &[WideTile] = bytemuck::cast_slice(&operands[1..]);
        hmx.integer_products(&operands[..1], weights, [converts], [&mut results[..2]]);
        hmx.wait();
        let result = |(row, n)| {
            let term = |k| (i64::from(a(row, k)) - 128) * i64::from(w(k, n));
            let found = byte(&results[n / 32], row, n % 32);
            ((0..32).map(term).sum(), found.into())
        };
        cells(64, 64).map(result).collect()
    })
}

/// The words and the formulas are those that ExecuTorch's `hmx_int8_minimal` and
/// `hmx_quant_params` checked on a V79.
#[test]
fn bytes_are_a_v79_s() {
    let near_128 = |row: usize, k| (128 + (noise(row, k) as i32 >> (31 - row % 8))) as u8;
    for (sum, found) in bytes(0x4000_6000, near_128) {
        assert_eq!(found, (sum + 128).clamp(0, 255));
    }
    for (sum, found) in bytes(0xB9C0_3E18, near_128) {
        let t = sum << 15 >> 19 | i64::from(sum << 15 >> 20 != 0);
        let scaled = (t * 0xC31 + ((16 * 115 + 8) << 12)) >> 16;
        assert_eq!(found, scaled.clamp(0, 255));
    }
}

#[test]
fn the_known_answer_notices_each_other_chip() {
    let mut vtcm = Vtcm::new(Behaviour::VTCM_BYTES);
    for fault in [
        None,
        Some(IntegerFault::OneBiasSet),
        Some(IntegerFault::ShortTiles),
    ] {
        let mut settings = Settings::DEFAULT;
        settings.integer_fault = fault;
        let is_right = settings.apply(|| integer_known_answer(&mut vtcm.lock()));
        assert_eq!(is_right, fault.is_none(), "{fault:?}");
    }
}
