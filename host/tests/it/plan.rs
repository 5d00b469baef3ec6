//! The planner, against the paper and against brute force.

use heterovdiff_host::{
    Engine,
    plan::{Plan, Rates},
};
use heterovdiff_reference::Rng;
use quickcheck::{Gen, QuickCheck};

#[test]
fn the_papers_rates_give_the_papers_cuts() {
    for (gpu, npu, decode, cut) in [
        (13.255, 3.163, 267.0, 51),
        (13.255, 3.163, 0.0, 34),
        (12.633, 3.352, 308.0, 57),
    ] {
        let plan = Plan::best(&Rates::new(180, gpu, npu, decode), None).unwrap();
        assert_eq!((plan.cut, plan.decode_on), (cut, Engine::Npu));
    }
}

#[test]
fn a_fast_gpu_decoder_is_used() {
    let mut rates = Rates::new(180, 13.255, 3.163, 267.0);
    rates.gpu.decode = Some(100.0);
    let plan = Plan::best(&rates, None).unwrap();
    assert_eq!((plan.cut, plan.decode_on), (28, Engine::Gpu));
    rates.gpu.decode = Some(2000.0);
    assert_eq!(Plan::best(&rates, None).unwrap().decode_on, Engine::Npu);
}

#[test]
fn a_deadline_moves_the_cut_down_to_the_npu_alone() {
    let rates = Rates::new(180, 13.255, 3.163, 267.0);
    let cut = |deadline| Plan::best(&rates, Some(deadline)).unwrap().cut;
    assert_eq!([1375.0, 1000.0, 840.0, 1.0].map(cut), [51, 16, 0, 0]);
}

#[test]
fn unusable_rates_are_refused() {
    for (blocks, gpu, decode) in [
        (0, 1.0, 1.0),
        (usize::MAX, 1.0, 1.0),
        (9, 0.0, 1.0),
        (9, f64::NAN, 1.0),
        (9, 1.0, -1.0),
        (9, 1.0, f64::INFINITY),
    ] {
        assert!(Plan::best(&Rates::new(blocks, gpu, 1.0, decode), None).is_err());
    }
    assert!(Plan::best(&Rates::new(9, 1.0, 1.0, 1.0), Some(f64::NAN)).is_err());
}

/// Period and latency, summed a block at a time.
fn by_hand(rates: &Rates, cut: usize, decode_on: Engine) -> Option<(f64, f64)> {
    let (mut gpu, mut npu) = (0.0, 0.0);
    for block in 0..rates.blocks {
        let (sum, engine) = match block < cut {
            true => (&mut gpu, rates.gpu),
            false => (&mut npu, rates.npu),
        };
        *sum += [engine.block, engine.detail_block][usize::from(block >= rates.detail_from)];
    }
    if decode_on == Engine::Npu {
        npu += rates.npu.decode?;
        return Some((f64::max(gpu, npu), gpu + npu));
    }
    gpu += rates.gpu.decode?;
    let waits = (1..rates.blocks).contains(&cut);
    Some((gpu.max(npu), gpu + if waits { gpu.max(npu) } else { npu }))
}

fn equals_brute_force(seed: u64, blocks: u8, gpu_decodes: bool, has_deadline: bool) -> bool {
    let mut rng = Rng::new(seed);
    let mut time = || (1.5 * f64::from(rng.gaussian())).exp();
    let blocks = usize::from(blocks) + 1;
    let mut rates = Rates::new(blocks, time(), time(), 30.0 * time());
    rates.detail_from = seed as usize % (blocks + 1);
    (rates.gpu.detail_block, rates.npu.detail_block) = (time(), time());
    rates.gpu.decode = gpu_decodes.then(|| 30.0 * time());
    let deadline = has_deadline.then(|| 2.0 * blocks as f64 * time());

    let places = (0..=blocks).flat_map(|cut| [(cut, Engine::Npu), (cut, Engine::Gpu)]);
    let all: Vec<_> = places
        .filter_map(|(k, on)| by_hand(&rates, k, on))
        .collect();
    let in_time = all.iter().filter(|p| p.1 <= deadline.unwrap_or(f64::MAX));
    let plan = Plan::best(&rates, deadline).unwrap();
    let (period, latency) = by_hand(&rates, plan.cut, plan.decode_on).unwrap();
    let close = |a: f64, b: f64| (a / b - 1.0).abs() < 1e-9;
    close(period, plan.period)
        && close(latency, plan.latency)
        && match in_time.map(|p| p.0).reduce(f64::min) {
            Some(least) => plan.meets(deadline) && close(period, least),
            None => close(latency, all.iter().map(|p| p.1).fold(f64::MAX, f64::min)),
        }
}

#[test]
fn no_cut_beats_the_plan() {
    QuickCheck::new()
        .rng(Gen::from_size_and_seed(255, 7))
        .tests(500)
        .quickcheck(equals_brute_force as fn(u64, u8, bool, bool) -> bool);
}
