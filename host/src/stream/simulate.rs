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
    mut seconds: impl FnMut(Engine, usize, &Stage) -> Option<f64>,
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
                    let simulated = Error::engine(engine, "simulated");
                    match seconds(engine, task.video, &task.stage) {
                        Some(time) if time.is_finite() && time >= 0.0 => {
                            running.push((engine, now + time));
                        }
                        Some(time) => return Err(Error::Invalid(format!("a stage of {time} s"))),
                        None if scheduler.fail(engine, now, &simulated, true) => {}
                        None => return Err(simulated),
                    }
                }
                Next::Wait(Some(until)) => wake = wake.min(until),
                Next::Wait(None) | Next::Done => {}
            }
        }
        if changed {
            continue;
        }
        now = running.iter().fold(wake, |next, &(_, end)| next.min(end));
        if now.is_infinite() {
            return Ok(scheduler.record);
        }
        for (engine, _) in running.extract_if(.., |&mut (_, end)| end <= now) {
            scheduler.finish(engine, now);
        }
    }
}
