//! The real scheduler on a simulated clock.

use super::scheduler::{Next, Scheduler};
use super::{Record, Schedule, Stage};
use crate::{Engine, Error, Result};

const ENGINES: [Engine; 3] = [Engine::Npu, Engine::Gpu, Engine::Cpu];

/// Plays a stream of `videos`, each of `blocks` block executions, through the scheduler that
/// [`run`](super::run) uses. `seconds` gives the time that an engine takes for a stage of a video,
/// or `None` to make the engine fail there.
///
/// # Errors
/// If the schedule does not fit `blocks`, a time is negative or not finite, or both engines fail.
pub fn simulate(
    schedule: Schedule,
    blocks: usize,
    videos: usize,
    seconds: impl FnMut(Engine, usize, &Stage) -> Option<f64>,
) -> Result<Record> {
    simulate_slowed(schedule, blocks, videos, seconds, |_, until, _| until)
}

/// [`simulate`], with engines whose pace changes within a stage. `advance(now, until, running)`
/// returns a later time, `until` at most, and puts off the end of each running stage by the time
/// that its engine has lost meanwhile.
#[doc(hidden)]
pub fn simulate_slowed(
    schedule: Schedule,
    blocks: usize,
    videos: usize,
    mut seconds: impl FnMut(Engine, usize, &Stage) -> Option<f64>,
    mut advance: impl FnMut(f64, f64, &mut [(Engine, f64)]) -> f64,
) -> Result<Record> {
    let mut scheduler = Scheduler::new(schedule, blocks, videos, &ENGINES)?;
    let mut running: Vec<(Engine, f64)> = Vec::new();
    let mut now = 0.0;
    loop {
        let mut wake = f64::INFINITY;
        let mut changed = false;
        for engine in ENGINES {
            if running.iter().any(|&(busy, _)| busy == engine) {
                continue;
            }
            match scheduler.next(engine, now) {
                Next::Run(task) => {
                    changed = true;
                    let simulated = || Error::engine(engine, "simulated");
                    match seconds(engine, task.video, &task.stage) {
                        Some(time) if time.is_finite() && time >= 0.0 => {
                            running.push((engine, now + time));
                        }
                        Some(time) => return Err(Error::Invalid(format!("a stage of {time} s"))),
                        None if scheduler.fail(engine, now, &simulated(), true) => {}
                        None => return Err(simulated()),
                    }
                }
                Next::Wait(Some(until)) => wake = wake.min(until),
                Next::Wait(None) | Next::Done => {}
            }
        }
        if changed {
            continue;
        }
        let until = running.iter().fold(wake, |next, &(_, end)| next.min(end));
        if until.is_infinite() {
            return Ok(scheduler.record);
        }
        now = advance(now, until, &mut running);
        for (engine, _) in running.extract_if(.., |&mut (_, end)| end <= now) {
            scheduler.finish(engine, now);
        }
    }
}
