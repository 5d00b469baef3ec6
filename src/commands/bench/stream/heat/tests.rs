//! The real scheduler and tuner on simulated phones.

use adreno_kernels::Traffic;
use heterovdiff::host::stream::Record;

use super::*;
use crate::cli::{costs::gpu_blocks, power::IDLE_WATTS};

const BOUND: f64 = 1.05;

/// Round figures, so that a change to a kernel moves no test.
fn rates(gpu_share: f64) -> Rates {
    let [gpu, _] = gpu_blocks(gpu_share * Traffic::ADRENO_OPERATIONS_PER_SECOND);
    Rates::new(180, gpu, 0.4, 20.0)
}

fn auto(phone: &Phone, videos: usize) -> Record {
    phone.stream(phone.auto(None), videos).unwrap()
}

fn cuts(record: &Record) -> Vec<usize> {
    record.videos.iter().map(VideoRecord::cut).collect()
}

fn over_best_fixed(phone: &Phone, videos: usize) -> f64 {
    period(&auto(phone, videos)) / phone.best_fixed(videos).unwrap().period
}

fn assert_near_best_fixed(phone: &Phone, videos: usize) {
    let over = over_best_fixed(phone, videos);
    let cuts = || cuts(&auto(phone, videos));
    assert!(over <= BOUND, "{over} with {:?} on {phone:?}", cuts());
}

/// Every phone of `phones` with each of `values`.
fn vary<T: Copy>(phones: Vec<Phone>, values: &[T], set: fn(&mut Phone, T)) -> Vec<Phone> {
    let with = |mut phone, value| {
        set(&mut phone, value);
        phone
    };
    let variants = |phone| values.iter().map(move |&value| with(phone, value));
    phones.into_iter().flat_map(variants).collect()
}

fn grid(budgets: &[f64], energy_ratios: &[f64]) -> Vec<Phone> {
    let papers_gpu = Rates::new(180, 13.255, 0.4, 20.0);
    let gpus = [papers_gpu, rates(0.15), rates(0.25), rates(0.36)];
    let phones = gpus.map(|rates| Phone::new(rates, 0.0)).to_vec();
    let phones = vary(phones, energy_ratios, |p, r| {
        p.draw = Draw::new(Default::default(), &p.rates, r)
    });
    let phones = vary(phones, budgets, |phone, watts| phone.watts = watts);
    // Throttled within seconds; after a minute or more; and from the start.
    let stores = [(30.0, false), (STORE, false), (STORE, true)];
    let phones = vary(phones, &stores, |p, store| (p.store, p.is_warm) = store);
    let phones = vary(phones, &Policy::ALL, |phone, policy| phone.policy = policy);
    vary(phones, &[0, 1, 2, 3], |phone, seed| phone.seed = seed)
}

/// The NPU alone needs about 11 W, and 40 W bind no phone.
fn whole_grid() -> Vec<Phone> {
    let budgets = [4.0, 6.0, 9.0, 11.0, 13.0, 16.0, 20.0, 40.0];
    grid(&budgets, &[1.0, 2.0, 4.0, 6.0])
}

fn without_a_cooler() -> Vec<Phone> {
    grid(&[4.0, 5.0, 6.0], &[GPU_ENERGY_RATIO])
}

#[test]
fn fifty_videos_come_near_the_best_fixed_cut() {
    // A prime step meets every value of every parameter.
    for phone in whole_grid().iter().step_by(61) {
        assert_near_best_fixed(phone, 50);
    }
}

#[test]
fn without_a_cooler_twenty_videos_do_and_the_balanced_cut_does_not() {
    for phone in without_a_cooler().iter().step_by(13) {
        assert_near_best_fixed(phone, 20);
    }
    let row = Row::new(&Phone::new(rates(0.25), 5.0), 20).unwrap();
    assert_eq!(row.best_fixed.cut, 0);
    assert!(row.balanced.period > 1.4 * row.best_fixed.period);
}

#[test]
#[ignore = "takes minutes without --release"]
fn the_whole_grids_give_the_evidence_pages_table() {
    let mut table = String::new();
    for (name, phones) in [("No cooler", without_a_cooler()), ("All", whole_grid())] {
        for videos in [10, 20, 50] {
            let overs = Vec::from_iter(phones.iter().map(|phone| over_best_fixed(phone, videos)));
            let within = overs.iter().filter(|&&over| over <= BOUND).count();
            let (all, worst) = (phones.len(), overs.iter().copied().fold(0.0, f64::max));
            let mean = overs.iter().sum::<f64>() / all as f64;
            let [mean, worst] = [mean, worst].map(|over| 100.0 * (over - 1.0));
            let row =
                format!("| {name} | {videos} | {within} of {all} | {mean:.1}% | {worst:.1}% |\n");
            table.push_str(&row);
        }
    }
    let page = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/evidence.md");
    let page = std::fs::read_to_string(page).unwrap();
    assert!(page.contains(&table), "the page lacks these rows:\n{table}");
}

#[test]
fn a_throttled_phone_spends_its_budget_and_its_store() {
    for policy in [Policy::Alike, Policy::GpuFirst, Policy::NpuFirst] {
        let mut phone = Phone::new(rates(0.25), 5.0);
        (phone.policy, phone.noise) = (policy, 0.0);
        let Plan { cut, decode_on, .. } = Plan::best(&phone.rates, None).unwrap();
        let plan = Plan::at(&phone.rates, cut, decode_on);
        let joules = plan.gpu_seconds * phone.draw.gpu + plan.npu_seconds * phone.draw.npu;
        let record = (phone.stream(Schedule::Pipeline { cut, decode_on }, 10)).unwrap();
        let shed = record.seconds() * (phone.watts - IDLE_WATTS);
        assert!((10.0 * joules - shed - STORE).abs() < 1e-6, "{policy:?}");
        // Until the store was full, nothing was slowed.
        assert_eq!(record.videos[0].spans[0].seconds(), plan.gpu_seconds);
    }
}

#[test]
fn a_budget_that_does_not_bind_costs_no_trial() {
    for phone in grid(&[40.0], &[GPU_ENERGY_RATIO]).iter().step_by(7) {
        let (cuts, balanced) = (cuts(&auto(phone, 50)), Plan::best(&phone.rates, None));
        let lowest = balanced.unwrap().cut * 9 / 10;
        assert!(cuts.iter().all(|&cut| cut >= lowest), "{cuts:?}");
    }
}

#[test]
fn the_gpu_returns_with_a_cooler_and_leaves_without() {
    let phones = vec![Phone::new(rates(0.25), 0.0)];
    let phones = vary(phones, &Policy::ALL, |phone, policy| phone.policy = policy);
    let phones = vary(phones, &[false, true], |phone, warm| phone.is_warm = warm);
    for mut phone in vary(phones, &[0, 1], |phone, seed| phone.seed = seed) {
        for (before, after) in [(5.0, 40.0), (40.0, 5.0)] {
            const CHANGE: f64 = 2000.0;
            (phone.watts, phone.later) = (before, Some((CHANGE, after)));
            let mut record = auto(&phone, 60);
            let whole = period(&record) / phone.best_fixed(60).unwrap().period;
            let all = cuts(&record);
            record.videos.retain(|video| video.end() > CHANGE);
            record.videos.drain(..8);
            let mut settled = phone;
            (settled.watts, settled.later, settled.is_warm) = (after, None, true);
            let late = period(&record) / settled.best_fixed(20).unwrap().period;
            assert!(whole.max(late) <= BOUND, "{whole} {late} {all:?} {phone:?}");
        }
    }
}

#[test]
fn the_decoder_leaves_the_gpu_under_a_budget_and_returns() {
    let mut rates = rates(0.25);
    (rates.npu.decode, rates.gpu.decode) = (Some(40.0), Some(60.0));
    let mut phone = Phone::new(rates, 5.0);
    phone.draw.gpu *= 2.0;
    phone.later = Some((5000.0, 40.0));
    let record = auto(&phone, 50);
    let places = Vec::from_iter(record.videos.iter().map(VideoRecord::decoded_on));
    let found = [0, 10, 49].map(|video| places[video]);
    assert_eq!(found, [Engine::Gpu, Engine::Npu, Engine::Gpu], "{places:?}");
    assert_near_best_fixed(&phone, 50);
    phone.later = None;
    assert_near_best_fixed(&phone, 50);
}

/// Throttling that begins in mid-video cannot be foreseen, so the first few may be late.
#[test]
fn under_a_budget_trials_keep_a_deadline() {
    for mut phone in without_a_cooler().into_iter().step_by(4 * 5) {
        phone.noise = 0.0;
        let mut warm = phone;
        warm.is_warm = true;
        let alone = warm
            .fixed(Plan::at(&phone.rates, 0, Engine::Npu), 10)
            .unwrap();
        for deadline in [1.1, 1.3].map(|factor| factor * alone.period) {
            let mut record = phone.stream(phone.auto(Some(deadline)), 50).unwrap();
            record.videos.drain(..5);
            let (worst, cuts) = (record.worst_latency() / deadline, cuts(&record));
            assert!(worst <= 1.0, "{worst} with {cuts:?} on {phone:?}");
        }
    }
}
