#![allow(unsafe_code)]

use half::f16;
use hvx_hmx_sys::check::{BEHAVIOURS, Behaviour};
use hvx_hmx_sys::model::{EarlyRounding, Settings, Vtcm};
use hvx_hmx_sys::{Bias, Descriptor, Dma, Hmx, Tile, Transfer, Vector, hvx, raw};

use crate::assert_refused;

const MIB: usize = 1 << 20;

fn tile(value: impl Fn(usize, usize) -> f32) -> Tile {
    let mut halves = [f16::ZERO; 1024];
    for (row, column) in cells() {
        halves[Tile::index(row, column)] = f16::from_f32(value(row, column));
    }
    bytemuck::cast(halves)
}

fn cells() -> impl Iterator<Item = (usize, usize)> {
    (0..1024).map(|cell| (cell / 32, cell % 32))
}

/// Runs `work` with HMX ready, `bias` loaded, and the rest of 2 MiB of VTCM as zero tiles.
fn with_hmx<R>(bias: Bias, work: impl FnOnce(&mut Hmx, &mut [Tile]) -> R) -> R {
    let mut vtcm = Vtcm::new(2 * MIB);
    let mut vtcm = vtcm.lock();
    vtcm.fill(0);
    let tiles: &mut [Tile] = bytemuck::cast_slice_mut(&mut vtcm);
    let (last, tiles) = tiles.split_last_mut().unwrap();
    let slot = &mut bytemuck::cast_mut::<Tile, [Bias; 8]>(last)[0];
    *slot = bias;
    let mut hmx = Hmx::new();
    hmx.bias(slot);
    work(&mut hmx, tiles)
}

/// What a store makes of the sum `a b`.
fn stored(bias: Bias, a: f32, b: f32) -> f32 {
    with_hmx(bias, |hmx, tiles| {
        tiles[0] = tile(|_, k| if k == 0 { a } else { 0.0 });
        tiles[1] = tile(|_, _| b);
        hmx.accumulate(&tiles[..1], &tiles[1..2]);
        hmx.store(&mut tiles[2]);
        hmx.wait();
        tiles[2].0[0].lanes::<f16>()[0].to_f32()
    })
}

#[test]
fn a_deep_product_across_a_page_line_is_exact() {
    const DEPTH: usize = 45;
    let a = |row: usize, k: usize| ((row * 7 + k * 3) % 5) as f32 - 2.0;
    let w = |k: usize, column: usize| ((k + column * column) % 3) as f32 - 1.0;
    let expected = tile(|row, column| (0..32 * DEPTH).map(|k| a(row, k) * w(k, column)).sum());
    for settings in [Settings::roundings(), Settings::completions()].concat() {
        let found = settings.apply(|| {
            with_hmx(Bias::IDENTITY, |hmx, tiles| {
                let start = MIB / Tile::BYTES - 5;
                for step in 0..DEPTH {
                    tiles[start + step] = tile(|row, k| a(row, 32 * step + k));
                    tiles[step] = tile(|k, column| w(32 * step + k, column));
                }
                hmx.accumulate(&tiles[start..][..DEPTH], &tiles[..DEPTH]);
                hmx.store(&mut tiles[100]);
                hmx.wait();
                tiles[100]
            })
        });
        assert_eq!(found, expected);
    }
}

#[test]
fn chosen_products_are_exact_wherever_a_page_line_falls() {
    let line = MIB / Tile::BYTES;
    let value = |at: usize| (at % 7) as f32;
    for chosen in [u64::MAX, 1 << 63, 0x3_FFFF_FFFF_F000, 0x8000_0001_8000_0065] {
        let places = Vec::from_iter((0..64).filter(|at| chosen >> at & 1 == 1));
        for (activations, weights) in [(0, 200), (line - 63, 200), (0, line - 1)] {
            let found = with_hmx(Bias::IDENTITY, |hmx, tiles| {
                let (operands, results) = tiles.split_at_mut(line + 100);
                for at in 0..128 {
                    operands[activations + at] = tile(|_, k| if k == 0 { value(at) } else { 0.0 });
                    operands[weights + at / 2] = tile(|_, _| value(at / 2 + 1));
                }
                let (left, right) = (&operands[activations..][..128], &operands[weights..]);
                hmx.accumulate_chosen(left, chosen, &right[..places.len()]);
                hmx.store(&mut results[0]);
                hmx.chosen_products(left, chosen, &right[..2], &mut results[1..=places.len()]);
                hmx.wait();
                results[..=places.len()].to_vec()
            });
            let terms = places
                .iter()
                .zip(1..)
                .map(|(&at, step)| value(at) * value(step));
            let products = places
                .iter()
                .map(|at| value(2 * at) + 2.0 * value(2 * at + 1));
            let expected = [terms.sum()].into_iter().chain(products);
            assert!(
                found.into_iter().eq(expected.map(|sum| tile(|_, _| sum))),
                "{chosen:x}"
            );
        }
    }
}

#[test]
fn a_run_of_products_is_exact_wherever_a_page_line_falls() {
    const RESULTS: usize = 4;
    let line = MIB / Tile::BYTES;
    for (depth, activations, weights) in [
        (3, 0, 200),
        (3, line - 6, 200),
        (3, line - 7, 200),
        (3, line - 1, 200),
        (3, 0, line - 2),
        (33, 0, 200),
    ] {
        let value = |at: usize| (at % 7) as f32;
        let found = with_hmx(Bias::IDENTITY, |hmx, tiles| {
            let (operands, results) = tiles.split_at_mut(line + 100);
            for at in 0..RESULTS * depth {
                operands[activations + at] = tile(|_, k| if k == 0 { value(at) } else { 0.0 });
            }
            for step in 0..depth {
                operands[weights + step] = tile(|_, _| value(step + 1));
            }
            let left = &operands[activations..][..RESULTS * depth];
            hmx.products(left, &operands[weights..][..depth], &mut results[..RESULTS]);
            hmx.wait();
            results[..=RESULTS].to_vec()
        });
        for (at, found) in found.into_iter().enumerate() {
            let terms = (0..depth).map(|step| value(at * depth + step) * value(step + 1));
            let sum = if at < RESULTS { terms.sum() } else { 0.0 };
            let expected = tile(|_, _| sum);
            assert!(found == expected, "{at} of {activations}, {weights}");
        }
    }
}

#[test]
fn a_store_scales_shapes_and_saturates() {
    let half = |value: f32| u32::from(f16::from_f32(value).to_bits());
    let bias = |scale, after, high| Bias {
        low: Vector::splat_w(half(scale) | half(after) << 16),
        high: Vector::splat_w(high),
    };
    assert_eq!(stored(bias(0.5, 3.0, half(-2.0) << 16), 2.0, 5.0), 7.0);
    for (shape, of_minus_six, of_six) in
        [(1, -6.0, 0.0), (2, 0.0, 6.0), (3, 6.0, 6.0), (4, 6.0, -6.0)]
    {
        assert_eq!(stored(bias(1.0, 0.0, shape << 8), -2.0, 3.0), of_minus_six);
        assert_eq!(stored(bias(1.0, 0.0, shape << 8), 2.0, 3.0), of_six);
    }
    assert_eq!(stored(bias(1.0, -2048.0, 8), 2048.0, 1.0), 1.0);
    assert_eq!(stored(Bias::IDENTITY, 300.0, 300.0), 65504.0);
    assert_eq!(stored(Bias::IDENTITY, f32::NAN, 1.0), -65504.0);
}

#[test]
fn the_settings_change_a_tie_and_can_zero_the_output() {
    let tie = |settings: Settings| settings.apply(|| stored(Bias::IDENTITY, 3.0, 683.0));
    assert_eq!(Settings::roundings().map(tie), [2048.0, 2050.0, 2050.0]);
    let mut broken = Settings::DEFAULT;
    broken.zero_hmx = true;
    assert_eq!(tie(broken), 0.0);
}

#[test]
fn hmx_reads_its_own_results_without_waiting() {
    with_hmx(Bias::IDENTITY, |hmx, tiles| {
        tiles[0] = tile(|row, column| if row == column { 2.0 } else { 0.0 });
        tiles[1] = tile(|_, _| 1.0);
        for step in 1..12 {
            hmx.accumulate(&tiles[step..=step], &tiles[..1]);
            hmx.store(&mut tiles[step + 1]);
        }
        hmx.wait();
        assert_eq!(tiles[12], tile(|_, _| 2048.0));
    });
}

#[test]
fn misuse_is_refused() {
    assert_refused("without its lock", Hmx::new);
    let refused = |reason, work: fn(&mut Hmx, &mut [Tile])| {
        assert_refused(reason, || with_hmx(Bias::IDENTITY, work));
    };
    refused("outside VTCM", |hmx, tiles| {
        hmx.accumulate(&[Tile::default()], &tiles[..1])
    });
    refused("outside VTCM", |hmx, _| hmx.store(&mut Tile::default()));
    refused("outside VTCM", |hmx, _| hmx.bias(&Bias::IDENTITY));
    refused("before it was waited for", |hmx, tiles| {
        hmx.store(&mut tiles[0]);
        let _ = hvx::v_vnot_v(tiles[0].0[7]);
    });
}

#[test]
fn raw_operands_are_checked() {
    for (reason, byte, tiles) in [
        ("misaligned", 128, 1),
        ("crosses a 1 MiB line", MIB - Tile::BYTES, 2),
        ("at most 32 tiles", 0, 33),
    ] {
        assert_refused(reason, || {
            with_hmx(Bias::IDENTITY, |_, vtcm| {
                let (start, range) = (vtcm.as_ptr(), (tiles * Tile::BYTES - 1) as u32);
                // SAFETY: both ranges lie in `vtcm`.
                unsafe { raw::hmx_multiply(start.byte_add(byte), range, start, range) }
            })
        });
    }
}

#[test]
fn hmx_and_dma_may_not_race() {
    type Use = fn(&mut Hmx, &mut [Tile]);
    let nothing: Use = |_, _| ();
    let multiply: Use = |hmx, tiles| hmx.accumulate(&tiles[1..2], &tiles[2..3]);
    let store: Use = |hmx, tiles| hmx.store(&mut tiles[0]);
    let cases = [
        ("HMX touches a DMA result", nothing, multiply),
        ("DMA is still reading", nothing, store),
        ("DMA touches an HMX result", store, nothing),
    ];
    for (reason, before, during) in cases {
        assert_refused(reason, || {
            with_hmx(Bias::IDENTITY, |hmx, tiles| {
                let mut descriptors = [Descriptor::EMPTY];
                let mut dma = Dma::new(&mut descriptors, 0..0);
                before(hmx, tiles);
                let first = tiles.as_mut_ptr().cast::<u8>();
                // SAFETY: the tiles outlive `dma`, and the model stops the race before it happens.
                unsafe { dma.start(Transfer::contiguous(first, first.add(2048), 2048)) };
                during(hmx, tiles);
            })
        });
    }
}

#[test]
fn a_probe_that_must_match_notices_each_early_rounding() {
    let mut vtcm = Vtcm::new(Behaviour::VTCM_BYTES);
    for (early, probe) in [
        (EarlyRounding::BeforeScale, "before the scale"),
        (EarlyRounding::BeforeOutputBias, "before the output bias"),
    ] {
        let mut broken = Settings::DEFAULT;
        broken.early_rounding = Some(early);
        let probe = BEHAVIOURS.iter().find(|one| one.name().ends_with(probe));
        let probe = probe.filter(|one| one.must_match()).unwrap();
        assert_eq!(broken.apply(|| probe.mismatches(&mut vtcm.lock(), 4)), 4);
    }
}

#[test]
fn only_the_input_bias_sees_the_whole_sum() {
    // 32 * 1024 + 0.25 has 18 bits. Cut to 15, with the last one set, it is 32,770.
    let less_32768 = |low: u32, high: u32| {
        let [low, high] = [low, high].map(|word| Vector::from_lanes([word; 32]));
        with_hmx(Bias { low, high }, |hmx, tiles| {
            let [result, a, w, small, ..] = tiles else {
                unreachable!()
            };
            for (tile, value) in [
                (&mut *a, 1.0),
                (&mut *w, 1024.0),
                (&mut *small, 1.0 / 128.0),
            ] {
                tile.0.fill(Vector::splat_hf(value));
            }
            hmx.accumulate(core::slice::from_ref(a), core::slice::from_ref(w));
            hmx.accumulate(core::slice::from_ref(a), core::slice::from_ref(small));
            hmx.store(result);
            hmx.wait();
            result.0[0]
        })
    };
    assert_eq!(less_32768(0x3C00, 0xF800_0000), Vector::splat_hf(0.25));
    assert_eq!(less_32768(0xF800_3C00, 0), Vector::splat_hf(2.0));
}

#[test]
fn the_probes_pass_on_the_model_and_notice_a_dead_hmx() {
    let mut vtcm = Vtcm::new(Behaviour::VTCM_BYTES + 1);
    let vtcm = &mut vtcm.lock()[1..];
    let mut broken = Settings::DEFAULT;
    broken.zero_hmx = true;
    for behaviour in BEHAVIOURS {
        let name = behaviour.name();
        assert_eq!(behaviour.mismatches(vtcm, 4), 0, "{name}");
        let noticed = broken.apply(|| behaviour.mismatches(vtcm, 4));
        let expected = if name.starts_with("HMX") { 4 } else { 0 };
        assert_eq!(noticed, expected, "{name}");
    }
}
