//! The scheduler on the real clock, with a thread per engine.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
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

    /// An engine failed, and the other takes over.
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
    pub undecoded_cuts: Vec<usize>,
}

/// Makes videos `0..videos` on `workers`, one for each engine. Memory is two [`Carrier`]s from
/// `allocator` and a few latents, however long the stream.
///
/// # Errors
/// If the schedule does not fit the trajectory or the workers. Errors during the work are in the
/// [`Outcome`], beside what was finished.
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
    let stream = Running {
        trajectory,
        allocator,
        observer,
        buffers: Default::default(),
        started: Instant::now(),
        stopping: AtomicBool::new(false),
        changed: Condvar::new(),
        shared: Mutex::new(Shared {
            scheduler: Scheduler::new(schedule, blocks, videos, &engines)?,
            denoised: BTreeMap::new(),
            stop: None,
        }),
    };
    thread::scope(|scope| {
        for worker in workers {
            scope.spawn(|| stream.serve(*worker));
        }
    });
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
    /// Final states leave their hand-off buffer, so that the next video can have it.
    denoised: BTreeMap<usize, Arc<[f32]>>,
    stop: Option<Stop>,
}

struct Running<'a, T> {
    trajectory: &'a T,
    allocator: &'a dyn Allocator,
    observer: &'a dyn Observer,
    buffers: [OnceLock<Carrier>; BUFFERS],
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

    fn serve(&self, worker: &mut dyn Worker) {
        let _on_panic = StopOnPanic(self);
        worker.enter_thread();
        let engine = worker.executor().engine();
        while let Some(task) = self.next_task(engine) {
            let watch = Watch {
                observer: self.observer,
                stopping: &self.stopping,
                engine,
                video: task.video,
                next_block: AtomicUsize::new(match &task.stage {
                    Stage::Blocks(blocks) => blocks.start,
                    Stage::Decode => 0,
                }),
            };
            let result = self.perform(worker, &task, &watch);
            self.conclude(&task, watch, result);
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
        let (buffer, executor) = (self.buffer(task.buffer)?, worker.executor());
        buffer.advance(self.trajectory, executor, task.video, blocks.clone(), watch)?;
        if blocks.end == self.trajectory.extent().blocks() {
            let state = buffer.state.read()?.floats().into();
            self.lock().denoised.insert(task.video, state);
        }
        Ok(())
    }

    /// Allocated on first use, since one engine alone needs only one.
    fn buffer(&self, index: usize) -> Result<&Carrier> {
        if let Some(buffer) = self.buffers[index].get() {
            return Ok(buffer);
        }
        let buffer = Carrier::new(self.allocator, self.trajectory.extent())?;
        Ok(self.buffers[index].get_or_init(|| buffer))
    }

    fn conclude(&self, task: &Task, watch: Watch<'_>, result: Result<()>) {
        let mut shared = self.lock();
        let (scheduler, now) = (&mut shared.scheduler, self.now());
        match result {
            Ok(()) => {
                if scheduler.finish(watch.engine, now).is_some() {
                    self.observer.video_done(&scheduler.record);
                }
            }
            Err(error @ Error::Engine { .. })
                if scheduler.fail(watch.engine, now, error.to_string()) =>
            {
                let failures = &scheduler.record.failures;
                self.observer.engine_failed(&failures[failures.len() - 1]);
            }
            Err(error) => {
                let pass = watch.next_block.into_inner() / self.trajectory.extent().stack;
                let pass = pass.min(self.trajectory.extent().passes - 1);
                // The first cause is the one to report; the other thread's is only `Cancelled`.
                shared.stop.get_or_insert(Stop {
                    video: task.video,
                    pass: (task.stage != Stage::Decode).then_some(pass),
                    error,
                });
                self.stopping.store(true, Relaxed);
            }
        }
        self.changed.notify_all();
    }
}

/// Keeps the other threads from waiting for one that has panicked.
struct StopOnPanic<'a, 'b, T>(&'a Running<'b, T>);

impl<T> Drop for StopOnPanic<'_, '_, T> {
    fn drop(&mut self) {
        self.0.stopping.fetch_or(thread::panicking(), Relaxed);
    }
}

/// The observer, as one task's executor sees it.
struct Watch<'a> {
    observer: &'a dyn Observer,
    stopping: &'a AtomicBool,
    engine: Engine,
    video: usize,
    next_block: AtomicUsize,
}

impl Monitor for Watch<'_> {
    fn block_done(&self, _in_stack: usize) {
        let block = self.next_block.fetch_add(1, Relaxed);
        self.observer.block_done(self.engine, self.video, block);
    }

    fn is_cancelled(&self) -> bool {
        self.stopping.load(Relaxed) || self.observer.is_cancelled()
    }
}
