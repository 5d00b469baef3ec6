//! The scheduler on the real clock, with a thread per engine.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use super::scheduler::{BUFFERS, Next, Scheduler, Task};
use super::{Carrier, Failure, Record, Schedule, Stage, Trajectory, Worker};
use crate::{Allocator, Engine, Error, Monitor, Result};

/// Hears of a stream's progress, from every engine's thread, and can stop it.
pub trait Observer: Sync {
    /// `engine` finished block execution `block` of `video`.
    fn block_done(&self, _engine: Engine, _video: usize, _block: usize) {}

    /// A `share`, from 0 to 1, of `video` is decoded. It is for workers to call.
    fn decode_progress(&self, _video: usize, _share: f64) {}

    /// The last video of `record` is finished. No engine gets new work during this call.
    fn video_done(&self, _record: &Record) {}

    /// An engine failed or overflowed, and another takes over.
    fn engine_failed(&self, _failure: &Failure) {}

    /// Asked before each block and between dispatches.
    fn is_cancelled(&self) -> bool {
        false
    }
}

impl Observer for crate::Unwatched {}

/// Why and where a stream ended early.
#[derive(Debug)]
#[non_exhaustive]
pub struct Stop {
    /// The video in hand.
    pub video: usize,
    /// The pass in hand; `None` in the decoder.
    pub pass: Option<usize>,
    /// The cause, which may be [`Error::Cancelled`].
    pub error: Error,
}

/// How a stream ended.
#[derive(Debug)]
#[non_exhaustive]
#[must_use = "the stream may have stopped early"]
pub struct Outcome {
    /// What was finished.
    pub record: Record,
    /// Set unless every video was.
    pub stop: Option<Stop>,
    /// The final state of each video that was denoised but not decoded.
    pub undecoded: Vec<(usize, Vec<f32>)>,
    /// The cut that made each of `undecoded`, in the same order.
    #[doc(hidden)]
    pub undecoded_cuts: Vec<usize>,
}

/// Makes videos `0..videos` on `workers`, one for each engine. Memory is two [`Carrier`]s from
/// `allocator` and a few latents, however long the stream.
///
/// # Errors
/// If the schedule does not fit the trajectory or the workers, or a thread cannot start. Errors and
/// panics during the work are in the [`Outcome`], beside what was finished.
pub fn run<T: Trajectory>(
    trajectory: &T,
    videos: usize,
    schedule: Schedule,
    workers: &mut [&mut dyn Worker],
    allocator: &dyn Allocator,
    observer: &dyn Observer,
) -> Result<Outcome> {
    let engines: Vec<_> = workers.iter_mut().map(|w| w.executor().engine()).collect();
    let blocks = trajectory.extent().blocks();
    let is_repeated = (1..engines.len()).any(|n| engines[..n].contains(&engines[n]));
    let rule = "a stream needs at least one block, and at most one worker for each engine";
    Error::unless(blocks > 0 && !is_repeated, rule)?;
    let mut scheduler = Scheduler::new(schedule, blocks, videos, &engines)?;
    let is_able = |one| (workers.iter().zip(&engines)).any(|(w, &e)| e == one && w.can_decode());
    scheduler.decoders.push(Engine::Cpu);
    scheduler.decoders.retain(|&engine| is_able(engine));
    let stream = Running {
        trajectory,
        allocator,
        observer,
        started: Instant::now(),
        stopping: AtomicBool::new(false),
        changed: Condvar::new(),
        shared: Mutex::new(Shared {
            scheduler,
            buffers: Default::default(),
            denoised: BTreeMap::new(),
            stop: None,
        }),
    };
    thread::scope(|scope| {
        // No thread takes work until all have started.
        let _gate = stream.lock();
        let started = workers.iter_mut().try_for_each(|worker| {
            let serve = || stream.serve(*worker);
            thread::Builder::new().spawn_scoped(scope, serve).map(drop)
        });
        stream.stopping.store(started.is_err(), Relaxed);
        started.map_err(|cause| Error::system("start a thread", cause))
    })?;
    let shared = stream.shared.into_inner();
    let shared = shared.unwrap_or_else(PoisonError::into_inner);
    let cuts = shared.denoised.keys().map(|&v| shared.scheduler.cut(v));
    let (undecoded_cuts, denoised) = (cuts.collect(), shared.denoised.into_iter());
    Ok(Outcome {
        undecoded_cuts,
        record: shared.scheduler.record,
        stop: shared.stop,
        undecoded: denoised.map(|(v, state)| (v, state.to_vec())).collect(),
    })
}

struct Shared {
    scheduler: Scheduler,
    /// Allocated on first use, since one engine alone needs only one.
    buffers: [Option<Carrier>; BUFFERS],
    /// Final states leave their hand-off buffer, so that the next video can have it.
    denoised: BTreeMap<usize, Arc<[f32]>>,
    stop: Option<Stop>,
}

struct Running<'a, T> {
    trajectory: &'a T,
    allocator: &'a dyn Allocator,
    observer: &'a dyn Observer,
    started: Instant,
    stopping: AtomicBool,
    changed: Condvar,
    shared: Mutex<Shared>,
}

impl<T: Trajectory> Running<'_, T> {
    fn lock(&self) -> MutexGuard<'_, Shared> {
        self.shared.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn now(&self) -> f64 {
        self.started.elapsed().as_secs_f64()
    }

    /// A panic stops the stream as an error does, so that the latents in hand survive it.
    fn serve(&self, worker: &mut dyn Worker) {
        let mut last = None;
        let served = catch_unwind(AssertUnwindSafe(|| {
            worker.enter_thread();
            let engine = worker.executor().engine();
            while let Some(task) = self.next_task(engine) {
                let watch = last.insert(Watch {
                    observer: self.observer,
                    stopping: &self.stopping,
                    engine,
                    video: task.video,
                    next_block: match &task.stage {
                        Stage::Blocks(blocks) => Some(blocks.start.into()),
                        Stage::Decode => None,
                    },
                });
                let result = self.perform(worker, &task, watch);
                self.conclude(&task, engine, result)?;
            }
            Ok(())
        }));
        if let Err(error) = served.unwrap_or_else(|panic| Err(Error::panicked(&*panic))) {
            let (video, block) = last.map_or((0, None), |watch| (watch.video, watch.next_block));
            let extent = self.trajectory.extent();
            let pass = block.map(|next| (next.into_inner() / extent.stack).min(extent.passes - 1));
            // The first cause is the one to report; the other thread's is only `Cancelled`.
            self.lock().stop.get_or_insert(Stop { video, pass, error });
            self.stopping.store(true, Relaxed);
            self.changed.notify_all();
        }
    }

    fn next_task(&self, engine: Engine) -> Option<Task> {
        /// The longest sleep, so that a timed wait cannot hide a request to cancel.
        const NAP: f64 = 0.1;
        let mut shared = self.lock();
        while !self.stopping.load(Relaxed) {
            let now = self.now();
            let until = match shared.scheduler.next(engine, now) {
                Next::Run(task) => {
                    self.changed.notify_all();
                    return Some(task);
                }
                Next::Wait(until) => until.unwrap_or(f64::INFINITY),
                Next::Done => break,
            };
            let nap = Duration::from_secs_f64((until - now).clamp(0.0, NAP));
            let woken = self.changed.wait_timeout(shared, nap);
            shared = woken.unwrap_or_else(PoisonError::into_inner).0;
        }
        None
    }

    fn perform(&self, worker: &mut dyn Worker, task: &Task, watch: &Watch<'_>) -> Result<()> {
        let Stage::Blocks(blocks) = &task.stage else {
            let state = Arc::clone(&self.lock().denoised[&task.video]);
            let cut = self.lock().scheduler.cut(task.video);
            watch.check()?;
            worker.decode_of_cut(task.video, cut, &state, watch)?;
            self.lock().denoised.remove(&task.video);
            return Ok(());
        };
        // Only success puts it back: an engine that was given up on may yet wake and write to it.
        let (buffer, extent) = (
            self.lock().buffers[task.buffer].take(),
            self.trajectory.extent(),
        );
        let buffer = buffer.map_or_else(|| Carrier::anywhere(self.allocator, extent), Ok)?;
        let executor = worker.executor();
        buffer.advance(self.trajectory, executor, task.video, blocks.clone(), watch)?;
        if blocks.end == extent.blocks() {
            let state = buffer.state.read()?.floats().into();
            self.lock().denoised.insert(task.video, state);
        }
        self.lock().buffers[task.buffer] = Some(buffer);
        Ok(())
    }

    /// Passes on an error that no other engine can make good.
    fn conclude(&self, task: &Task, engine: Engine, result: Result<()>) -> Result<()> {
        let (scheduler, now) = (&mut self.lock().scheduler, self.now());
        if let Err(error) = result {
            let is_lost = match error {
                _ if self.stopping.load(Relaxed) => return Err(error),
                // A decoder reports an overflow this way too. The engine's next task will tell.
                Error::Engine { .. } => task.stage != Stage::Decode,
                Error::NotFinite { .. } if engine != Engine::Cpu => false,
                _ => return Err(error),
            };
            if !scheduler.fail(engine, now, &error, is_lost) {
                return Err(error);
            }
            let failures = &scheduler.record.failures;
            self.observer.engine_failed(&failures[failures.len() - 1]);
        } else if scheduler.finish(engine, now).is_some() {
            self.observer.video_done(&scheduler.record);
        }
        self.changed.notify_all();
        Ok(())
    }
}

/// The observer, as one task's executor sees it.
struct Watch<'a> {
    observer: &'a dyn Observer,
    stopping: &'a AtomicBool,
    engine: Engine,
    video: usize,
    /// `None` in the decoder.
    next_block: Option<AtomicUsize>,
}

impl Monitor for Watch<'_> {
    fn block_done(&self, _in_stack: usize) {
        let block = self
            .next_block
            .as_ref()
            .map_or(0, |n| n.fetch_add(1, Relaxed));
        self.observer.block_done(self.engine, self.video, block);
    }

    fn is_cancelled(&self) -> bool {
        self.stopping.load(Relaxed) || self.observer.is_cancelled()
    }
}
