//! Decides what each engine does next. It runs nothing and reads no clock.

use std::collections::VecDeque;

use super::{Failure, Record, Span, Stage, VideoRecord, tuner::Tuner};
use crate::plan::{Plan, Rates};
use crate::{Engine, Error, Result};

/// Hand-off buffers: the GPU fills one while the NPU works in the other.
pub(super) const BUFFERS: usize = 2;
/// The engines that may take over blocks, the faster first.
const ACCELERATORS: [Engine; 2] = [Engine::Npu, Engine::Gpu];
/// How often a video is tried again on an engine that was busy. The NPU waits 10 s each time.
const BUSY_RETRIES: usize = 5;

/// How videos are spread over the engines.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Schedule {
    /// One engine runs every block.
    Only {
        /// That engine.
        engine: Engine,
        /// The engine that decodes.
        decode_on: Engine,
    },
    /// The GPU and the NPU each take whole videos from one queue.
    DataParallel {
        /// The engine that decodes for both.
        decode_on: Engine,
    },
    /// The GPU runs each video's first block executions and the NPU the rest.
    Pipeline {
        /// How many the GPU runs.
        cut: usize,
        /// The engine that decodes.
        decode_on: Engine,
    },
    /// A pipeline that the planner places, and places again between videos as the rates drift.
    /// At a sign of throttling it also tries less of the GPU, and keeps what shortens the period.
    /// A lone video has nothing to overlap with, so it takes the plan of the shortest latency.
    Adaptive {
        /// The rates to start from.
        rates: Rates,
        /// The longest latency allowed, in seconds.
        deadline: Option<f64>,
    },
}

/// A stage for an engine to run now.
#[derive(Clone, Debug)]
pub(super) struct Task {
    pub(super) video: usize,
    pub(super) stage: Stage,
    /// The hand-off buffer that holds the video until its last block.
    pub(super) buffer: usize,
}

pub(super) enum Next {
    Run(Task),
    /// Ask again when any task ends or starts, or at this time.
    Wait(Option<f64>),
    Done,
}

type Route = VecDeque<(Engine, Stage)>;

/// A video that has been started.
struct Job {
    record: VideoRecord,
    /// What is left; the first stage may be running.
    route: Route,
    running_since: Option<f64>,
    buffer: usize,
    /// The engines that failed at its blocks, and those that failed to decode it.
    failed: [Vec<Engine>; 2],
    busy_retries: usize,
}

impl Job {
    fn is_at(&self, engine: Engine) -> bool {
        self.route[0].0 == engine
    }

    fn waits_for(&self, engine: Engine) -> bool {
        self.is_at(engine) && self.running_since.is_none()
    }

    fn holds(&self, buffer: usize) -> bool {
        self.buffer == buffer && self.route[0].1 != Stage::Decode
    }
}

pub(super) struct Scheduler {
    schedule: Schedule,
    tuner: Option<Tuner>,
    blocks: usize,
    unstarted: std::ops::Range<usize>,
    jobs: Vec<Job>,
    alive: Vec<Engine>,
    /// The engines that may take over a decode.
    pub(super) decoders: Vec<Engine>,
    pub(super) record: Record,
}

impl Scheduler {
    pub(super) fn new(
        schedule: Schedule,
        blocks: usize,
        videos: usize,
        engines: &[Engine],
    ) -> Result<Self> {
        let tuner = match schedule {
            Schedule::Pipeline { cut, .. } => {
                let rule = format_args!("the cut must be 0 to {blocks}, not {cut}");
                Error::unless(cut <= blocks, rule).map(|()| None)?
            }
            Schedule::Adaptive { rates, deadline } => {
                let rule = format_args!("the rates must be for a video of {blocks} blocks");
                Error::unless(rates.blocks == blocks, rule)?;
                // No plan meets a deadline of 0, so the planner takes the shortest latency.
                let deadline = if videos == 1 { Some(0.0) } else { deadline };
                Some(Tuner::new(rates, deadline)?)
            }
            _ => None,
        };
        // With one engine there is nothing to try.
        let has_both = ACCELERATORS.iter().all(|one| engines.contains(one));
        let (schedule, tuner) = match tuner.as_ref().map(|tuner| tuner.plan) {
            Some(Plan { cut, decode_on, .. }) if !has_both => {
                (Schedule::Pipeline { cut, decode_on }, None)
            }
            _ => (schedule, tuner),
        };
        let scheduler = Self {
            schedule,
            tuner,
            blocks,
            unstarted: 0..videos,
            jobs: Vec::new(),
            alive: engines.to_vec(),
            decoders: ACCELERATORS.to_vec(),
            record: Record::default(),
        };
        let routes = [Engine::Gpu, Engine::Npu].map(|engine| scheduler.planned_route(engine));
        match routes.iter().flatten().find(|(e, _)| !engines.contains(e)) {
            Some(&(missing, _)) => Err(Error::unavailable(missing, "the schedule needs it")),
            None => Ok(scheduler),
        }
    }

    /// What `engine`, which is idle, should do.
    pub(super) fn next(&mut self, engine: Engine, now: f64) -> Next {
        if !self.alive.contains(&engine) || self.jobs.is_empty() && self.unstarted.is_empty() {
            return Next::Done;
        }
        if !self.jobs.iter().any(|job| job.waits_for(engine))
            && let Err(until) = self.admit(engine, now)
        {
            return Next::Wait(until);
        }
        let oldest = self.jobs.iter_mut().find(|job| job.waits_for(engine));
        let job = oldest.expect("one was waiting or has been admitted");
        job.running_since = Some(now);
        // Only the decode follows these blocks, and the next video has yet to start.
        if let (Some(tuner), 2) = (&mut self.tuner, job.route.len()) {
            tuner.end_round(now, self.unstarted.len());
        }
        Next::Run(Task {
            video: job.record.video,
            stage: job.route[0].1.clone(),
            buffer: job.buffer,
        })
    }

    /// The block executions that the GPU has run for `video`, which is in hand.
    pub(super) fn cut(&self, video: usize) -> usize {
        let job = self.jobs.iter().find(|job| job.record.video == video);
        job.map_or(0, |job| job.record.cut())
    }

    /// Ends `engine`'s task. Returns the video if that was its last stage.
    pub(super) fn finish(&mut self, engine: Engine, now: f64) -> Option<&VideoRecord> {
        let (index, start) = self.stop_running(engine);
        let job = &mut self.jobs[index];
        let (_, stage) = job.route.pop_front().expect("a job has a stage");
        let span = Span {
            engine,
            stage,
            start,
            end: now,
        };
        if let Some(tuner) = &mut self.tuner {
            tuner.observe(&span);
        }
        job.record.spans.push(span);
        if !job.route.is_empty() {
            return None;
        }
        self.record.videos.push(self.jobs.remove(index).record);
        self.record.videos.last()
    }

    /// Hears that `made` is whole, which may be well after its last stage.
    pub(super) fn complete(&mut self, made: &VideoRecord) {
        if let Some(tuner) = &mut self.tuner {
            tuner.observe_completion(made.completing);
        }
    }

    /// Gives the video at which `engine` failed to another, and all its other work too if it
    /// `is_lost`. Returns false if none can take it. Every video still equals the one that some
    /// single cut makes. An engine that was only busy first gets the video again, a few times.
    pub(super) fn fail(&mut self, engine: Engine, now: f64, error: &Error, is_lost: bool) -> bool {
        let (index, _) = self.stop_running(engine);
        if let Some(tuner) = &mut self.tuner {
            tuner.observe_failure();
        }
        self.alive.retain(|&alive| alive != engine || !is_lost);
        let job = &mut self.jobs[index];
        let in_decoder = job.route[0].1 == Stage::Decode;
        let failed = &mut job.failed[usize::from(in_decoder)];
        let is_retried = matches!(error, Error::Busy { .. }) && job.busy_retries < BUSY_RETRIES;
        match is_retried {
            true => job.busy_retries += 1,
            false => failed.push(engine),
        }
        let first = |able: &[Engine], but: &[Engine]| {
            let is_fit = |one: &Engine| self.alive.contains(one) && !but.contains(one);
            able.iter().copied().find(is_fit)
        };
        let successor = match in_decoder {
            _ if is_retried => Some(engine),
            true => first(&self.decoders, failed),
            false => first(&ACCELERATORS, failed),
        };
        self.record.failures.push(Failure {
            engine,
            video: job.record.video,
            time: now,
            message: error.to_string(),
            is_lost,
            in_decoder,
            successor,
        });
        let Some(successor) = successor else {
            return false;
        };
        if in_decoder {
            job.route[0].0 = successor;
        } else {
            // The blocks work in place, so the hidden state is lost: start again.
            job.record.spans.clear();
            job.route.drain(..job.route.len() - 1);
            (job.route).push_front((successor, Stage::Blocks(0..self.blocks)));
        }
        if is_lost {
            let decoder = first(&self.decoders, &[]).unwrap_or(successor);
            for (owner, stage) in self.jobs.iter_mut().flat_map(|job| &mut job.route) {
                match stage {
                    _ if *owner != engine => {}
                    Stage::Blocks(_) => *owner = successor,
                    Stage::Decode => *owner = decoder,
                }
            }
            let planned = self.decoder().filter(|&planned| planned != engine);
            let (engine, decode_on) = (successor, planned.unwrap_or(decoder));
            (self.schedule, self.tuner) = (Schedule::Only { engine, decode_on }, None);
        }
        true
    }

    fn stop_running(&mut self, engine: Engine) -> (usize, f64) {
        let jobs = self.jobs.iter_mut().enumerate();
        jobs.filter(|(_, job)| job.is_at(engine))
            .find_map(|(index, job)| Some((index, job.running_since.take()?)))
            .expect("the engine was given a task")
    }

    /// The engine that decodes, unless that is the planner's choice.
    fn decoder(&self) -> Option<Engine> {
        match self.schedule {
            Schedule::Only { decode_on, .. }
            | Schedule::DataParallel { decode_on }
            | Schedule::Pipeline { decode_on, .. } => Some(decode_on),
            Schedule::Adaptive { rates, .. } => {
                let on_cpu = rates.gpu.decode.or(rates.npu.decode).is_none();
                on_cpu.then_some(Engine::Cpu)
            }
        }
    }

    /// The stages of a video that starts now, when `idle` is the engine that asks.
    fn planned_route(&self, idle: Engine) -> Route {
        let (first, cut, decode_on) = match (self.schedule, &self.tuner) {
            (Schedule::Only { engine, decode_on }, _) => (engine, self.blocks, decode_on),
            (Schedule::DataParallel { decode_on }, _) => {
                (idle.min(Engine::Npu), self.blocks, decode_on)
            }
            (Schedule::Pipeline { cut, decode_on }, _) => (Engine::Gpu, cut, decode_on),
            (Schedule::Adaptive { .. }, tuner) => {
                let plan = tuner.as_ref().expect("`new` made a tuner").plan;
                (Engine::Gpu, plan.cut, plan.decode_on)
            }
        };
        [(first, 0..cut), (Engine::Npu, cut..self.blocks)]
            .into_iter()
            .filter(|(_, blocks)| !blocks.is_empty())
            .map(|(engine, blocks)| (engine, Stage::Blocks(blocks)))
            .chain([(decode_on, Stage::Decode)])
            .collect()
    }

    /// Starts the next video on `engine`, or says until when it cannot.
    fn admit(&mut self, engine: Engine, now: f64) -> Result<(), Option<f64>> {
        let route = self.planned_route(engine);
        let is_free = |&buffer: &usize| !self.jobs.iter().any(|job| job.holds(buffer));
        let buffer = (0..BUFFERS).find(is_free).ok_or(None)?;
        // Off the route too: videos that were handed over must not pile up.
        if route[0].0 != engine || self.alive.iter().any(|&one| self.has_backlog(one)) {
            return Err(None);
        }
        if let Some(start) = self.just_in_time(&route).filter(|&start| start > now) {
            return Err(Some(start));
        }
        let video = self.unstarted.next().ok_or(None)?;
        let spans = Vec::new();
        self.jobs.push(Job {
            record: VideoRecord::new(video, spans),
            route,
            running_since: None,
            buffer,
            failed: Default::default(),
            busy_retries: 0,
        });
        Ok(())
    }

    /// Whether starting more work for `engine` would only lengthen its queue.
    fn has_backlog(&self, engine: Engine) -> bool {
        // A data-parallel GPU goes on while the NPU finishes its own video's blocks.
        let allowed = match self.schedule {
            Schedule::DataParallel { .. } => BUFFERS,
            _ => 0,
        };
        self.jobs.iter().filter(|job| job.waits_for(engine)).count() > allowed
    }

    /// Under a deadline, the start at which `route` finds its second engine just free. Starting
    /// sooner gains nothing, and the wait would count against the video.
    fn just_in_time(&self, route: &Route) -> Option<f64> {
        let tuner = self.tuner.as_ref().filter(|t| t.deadline.is_some())?;
        let rates = tuner.rates();
        let seconds = |(engine, stage): &(Engine, Stage)| stage.seconds(&rates, *engine);
        let second = route[1].0;
        let ahead = self.jobs.iter().find(|job| job.is_at(second))?;
        let left = ahead.route.iter().filter(|(engine, _)| *engine == second);
        Some(ahead.running_since? + left.map(seconds).sum::<f64>() - seconds(&route[0]))
    }
}
