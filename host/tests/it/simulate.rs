//! The scheduler on a simulated clock.

use heterovdiff_host::{
    Engine::{self, Gpu, Npu},
    plan::{Plan, Rates},
    stream::{Record, Schedule, Stage, VideoRecord, simulate},
};
use heterovdiff_reference::Rng;

fn paper() -> Rates {
    Rates::new(180, 13.255, 3.163, 267.0)
}

fn adaptive(rates: Rates, deadline: Option<f64>) -> Schedule {
    Schedule::Adaptive { rates, deadline }
}

/// Plays `videos` at `rates`, with each stage's time multiplied by `pace`.
fn play(
    schedule: Schedule,
    rates: &Rates,
    videos: usize,
    mut pace: impl FnMut(Engine, usize) -> Option<f64>,
) -> Record {
    let seconds =
        |engine, video, stage: &Stage| Some(stage.seconds(rates, engine) * pace(engine, video)?);
    simulate(schedule, rates.blocks, videos, seconds).unwrap()
}

fn steady(_: Engine, _: usize) -> Option<f64> {
    Some(1.0)
}

fn cuts(record: &Record) -> Vec<usize> {
    record.videos.iter().map(VideoRecord::cut).collect()
}

#[test]
fn every_cut_has_the_period_of_equation_4() {
    let mut rates = paper();
    rates.gpu.decode = Some(400.0);
    for decode_on in [Npu, Gpu] {
        for cut in (0..=180).step_by(6) {
            let record = play(Schedule::Pipeline { cut, decode_on }, &rates, 12, steady);
            let found = (record.videos[8].end() - record.videos[4].end()) / 4.0;
            let expected = Plan::at(&rates, cut, decode_on).period;
            let error = (found / expected - 1.0).abs();
            assert!(error < 1e-9, "{cut} {decode_on}: {found}");
        }
    }
}

#[test]
fn a_slower_npu_is_followed_within_three_videos() {
    // 40% more time, and 40% less speed.
    for factor in [1.4, 1.0 / 0.6] {
        let pace = |engine, video| {
            let is_slowed = engine == Npu && video >= 5;
            Some(if is_slowed { factor } else { 1.0 })
        };
        let record = play(adaptive(paper(), None), &paper(), 16, pace);
        let slowed = Rates::new(180, 13.255, 3.163 * factor, 267.0 * factor);
        let best = Plan::best(&slowed, None).unwrap();
        assert!(Plan::at(&slowed, 51, Npu).period > 1.05 * best.period);
        assert_eq!(cuts(&record)[..5], [51; 5]);
        for pair in record.videos[7..].windows(2) {
            let (video, period) = (pair[1].video, pair[1].end() - pair[0].end());
            assert!(period <= 1.03 * best.period, "video {video}: {period}");
        }
        assert_eq!(cuts(&record)[8..], [best.cut; 8]);
    }
}

#[test]
fn noise_and_hiccups_do_not_move_the_cut_to_and_fro() {
    for seed in 0..10 {
        let mut rng = Rng::new(seed);
        let pace = |engine, video| {
            let hiccup = engine == Npu && video % 20 == 19;
            let mut noisy = || 1.0 + 0.02 * f64::from(rng.gaussian());
            Some(if hiccup { 1.6 } else { noisy() })
        };
        let cuts = cuts(&play(adaptive(paper(), None), &paper(), 200, pace));
        let moves = cuts.windows(2).filter(|pair| pair[0] != pair[1]).count();
        assert!(moves <= 4, "seed {seed}: {cuts:?}");
    }
}

#[test]
fn a_hiccup_of_the_gpu_starts_no_trial() {
    let pace = |engine, video| {
        Some(if engine == Gpu && video % 10 == 9 {
            1.6
        } else {
            1.0
        })
    };
    let record = play(adaptive(paper(), None), &paper(), 40, pace);
    assert_eq!(cuts(&record), [51; 40]);
}

/// As after Ctrl-Z: the GPU's stage of one video, and the NPU's of the video before.
#[test]
fn one_pause_does_not_cost_an_engine() {
    for rates in [paper(), Rates::new(180, 1.0, 1.0, 20.0)] {
        let unhurried = Plan::best(&rates, None).unwrap().latency;
        for deadline in [None, Some(1.01 * unhurried), Some(1.2 * unhurried)] {
            for paused in [0, 1, 2, 5] {
                let mut is_over = false;
                let pace = |engine, video| {
                    let is_paused = match engine {
                        Gpu => video == paused,
                        _ => video + 1 == paused && !std::mem::replace(&mut is_over, true),
                    };
                    Some(if is_paused { 10.0 } else { 1.0 })
                };
                let mut record = play(adaptive(rates, deadline), &rates, 45, pace);
                let (cuts, best) = (cuts(&record), Plan::best(&rates, deadline).unwrap());
                record.videos.drain(..paused + 10);
                let over = record.period().unwrap() / best.period;
                assert!(over <= 1.03, "{over} with {deadline:?}, {paused}: {cuts:?}");
                assert!(deadline.is_none_or(|deadline| record.worst_latency() <= deadline));
            }
        }
    }
}

#[test]
fn a_slower_gpu_that_is_not_heat_costs_little_and_keeps_the_deadline() {
    let pace = |engine, video| {
        Some(if engine == Gpu && video >= 5 {
            1.4
        } else {
            1.0
        })
    };
    let slowed = Rates::new(180, 13.255 * 1.4, 3.163, 267.0);
    for deadline in [None, Some(1200.0)] {
        let mut record = play(adaptive(paper(), deadline), &paper(), 60, pace);
        record.videos.drain(..7);
        let (cuts, best) = (cuts(&record), Plan::best(&slowed, deadline).unwrap());
        assert!(cuts.contains(&0) && cuts.contains(&best.cut), "{cuts:?}");
        assert!(record.period().unwrap() <= 1.03 * best.period, "{cuts:?}");
        assert!(deadline.is_none_or(|deadline| record.worst_latency() <= deadline));
    }
}

#[test]
fn no_trial_gives_a_video_to_a_far_slower_npu() {
    let mut rates = Rates::new(180, 0.05, 100.0, 5000.0);
    rates.gpu.decode = Some(2.0);
    // A first stage that is unlike the probe is a sign of heat.
    let record = play(adaptive(rates, None), &rates, 20, |_, _| Some(1.5));
    assert_eq!(record.engines(), [Gpu]);
}

#[test]
fn no_video_of_a_stream_misses_a_deadline_that_can_be_met() {
    for deadline in [840.0, 1000.0, 1200.0, 1375.0] {
        let record = play(adaptive(paper(), Some(deadline)), &paper(), 10, steady);
        assert!(record.worst_latency() <= deadline, "{deadline}");
        let planned = Plan::best(&paper(), Some(deadline)).unwrap().period;
        assert!(record.period().unwrap() <= planned * 1.0001, "{deadline}");
    }
}

#[test]
fn either_engine_finishes_the_stream_when_the_other_fails() {
    let mut rates = paper();
    rates.gpu.decode = Some(900.0);
    let decode_on = Npu;
    let schedules = [
        adaptive(rates, None),
        Schedule::Pipeline { cut: 51, decode_on },
        Schedule::DataParallel { decode_on },
    ];
    for schedule in schedules {
        for (failing, working_stages) in [(Gpu, 0), (Gpu, 1), (Npu, 0), (Npu, 1)] {
            let mut stages = 0;
            let record = play(schedule, &rates, 8, |engine, _| {
                stages += usize::from(engine == failing);
                (engine != failing || stages <= working_stages).then_some(1.0)
            });
            let mut made: Vec<_> = record.videos.iter().map(|video| video.video).collect();
            made.sort_unstable();
            assert_eq!(made, [0, 1, 2, 3, 4, 5, 6, 7], "{schedule:?}");
            let [failure] = &record.failures[..] else {
                panic!("{:?}", record.failures);
            };
            assert_eq!(failure.engine, failing);
        }
    }
}
