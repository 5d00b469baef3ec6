//! A model on the engines: embeddings in, latents or frames out.

mod decoders;
mod engines;
mod error;
mod fp32;
mod job;
mod sampler;
mod setup;
mod station;
mod tensor;

use std::{
    ops::Range,
    os::unix::net::UnixStream,
    sync::{Arc, OnceLock},
};

use heterovdiff_layout::PassInputs;

pub use engines::Options;
pub use error::{Error, Result};
pub use job::{Denoised, Job, Placement, Videos};
pub use setup::Setup;

use self::{engines::Engines, sampler::Sampler, station::Station, tensor::TensorExecutor};
use crate::{
    host::{
        self, Engine, Executor, Monitor, Region, Unwatched, Weights,
        plan::Rates,
        stream::{self, Observer, Record, Schedule, Worker},
    },
    wan::{Embeddings, Model},
};

/// A model with its engines. Each is opened, and the weights are loaded, when a job first needs it.
pub struct Pipeline {
    model: Arc<Model>,
    engines: Engines,
}

/// How a stream went.
#[derive(Debug)]
#[non_exhaustive]
#[must_use = "the stream may have stopped early"]
pub struct Report {
    /// The finished videos, with their cuts and times, and the engines that failed.
    pub record: Record,
    /// The rates from which a measured cut started.
    pub rates: Option<Rates>,
    /// Why the stream ended early, if it did.
    pub stop: Option<Error>,
    /// The latent of each video that was denoised but not finished.
    pub undecoded: Vec<(usize, Vec<f32>)>,
}

impl Pipeline {
    /// Opens nothing yet.
    #[must_use]
    pub fn new(model: Arc<Model>, options: &Options) -> Self {
        let engines = Engines::new(Arc::clone(&model), options.clone());
        Self { model, engines }
    }

    /// The model.
    #[must_use]
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// The regions that both engines read, once a job has loaded them.
    #[must_use]
    pub fn weights(&self) -> Option<&Weights> {
        self.engines.options.weights.as_ref()
    }

    /// Bytes that a GPU in this process could not read in place, and so holds a copy of.
    #[must_use]
    pub fn copied_bytes(&self) -> usize {
        self.engines
            .gpu
            .as_ref()
            .map_or(0, host::gpu::Gpu::copied_bytes)
    }

    /// Leaves the GPU's blocks to the process that calls [`Options::serve_gpu`] at the other end of
    /// `socket`. That process does not decode.
    pub fn use_gpu_process(&mut self, socket: UnixStream) {
        self.engines
            .opened
            .retain(|opened| opened.executor.engine() != Engine::Gpu);
        self.engines.gpu_socket = Some(socket);
    }

    /// Opens what `job` needs, and says what that is. [`run`](Self::run) does this too.
    ///
    /// # Errors
    /// If the job does not fit the model or the memory, or an engine other than the GPU is missing.
    pub fn prepare(&mut self, job: &Job<'_>, observer: &dyn Observer) -> Result<Setup> {
        job.check(&self.model)?;
        Setup::new(&self.model, &mut self.engines, job, &Cancel(observer))
    }

    /// Makes `videos`, overlapping them across the engines.
    ///
    /// # Errors
    /// As for [`prepare`](Self::prepare). What goes wrong during the work is in the [`Report`].
    pub fn run(
        &mut self,
        job: &Job<'_>,
        videos: &dyn Videos,
        observer: &dyn Observer,
    ) -> Result<Report> {
        let setup = self.prepare(job, observer)?;
        let sampler = Sampler::new(&self.model, job, videos)?;
        let allocator = self.engines.allocator();
        let share = job.cut.unwrap_or(0) as f64 / job.blocks(&self.model) as f64;
        let splitter = (setup.placement == Placement::HeteroTensor)
            .then(|| self.engines.splitter(share))
            .transpose()?;
        let Engines {
            opened, options, ..
        } = &mut self.engines;
        opened.sort_by_key(|opened| opened.executor.engine());
        let mut executors: Vec<&mut dyn Executor> = opened
            .iter_mut()
            .map(|opened| &mut *opened.executor as _)
            .collect();
        executors.retain(|executor| setup.uses(executor.engine()));
        let mut split;
        if let Some(splitter) = splitter {
            // After the GPU's comes the NPU's.
            split = TensorExecutor(splitter, executors.remove(1));
            executors.push(&mut split);
        }
        let mut stations: Vec<_> = executors
            .into_iter()
            .map(|executor| Station {
                may_decode: setup.decoders.contains(&executor.engine()),
                core: options.core(executor.engine()),
                executor,
                job,
                videos,
                observer,
            })
            .collect();
        let (schedule, rates) = match (setup.schedule(), &mut stations[..]) {
            (None, [gpu, npu, ..]) if videos.count() > 0 => {
                let monitor = Cancel(observer);
                let measured =
                    match stream::measure_rates(&sampler, gpu, npu, &*allocator, &monitor) {
                        // The stream will meet the same fault, and knows how to place it or to go on.
                        Err(host::Error::Engine { .. } | host::Error::NotFinite { .. }) => None,
                        measured => Some(measured?),
                    };
                let rates = measured.unwrap_or_else(|| setup.even_rates(job.blocks(&self.model)));
                let deadline = job.deadline;
                (Schedule::Adaptive { rates, deadline }, measured)
            }
            (fixed, _) => (fixed.unwrap_or(setup.only(Engine::Npu)), None),
        };
        let mut workers: Vec<_> = stations.iter_mut().map(|s| s as &mut dyn Worker).collect();
        let count = videos.count();
        let outcome = stream::run(
            &sampler,
            count,
            schedule,
            &mut workers,
            &*allocator,
            observer,
        )?;
        let mut undecoded = outcome.undecoded;
        for (_, state) in &mut undecoded {
            state.truncate(job.clip.latent_len());
        }
        Ok(Report {
            record: outcome.record,
            rates,
            stop: outcome.stop.map(|stop| Error::Stopped {
                video: stop.video,
                step: stop.pass.map(|pass| pass / job.passes_per_step()),
                cause: stop.error,
            }),
            undecoded,
        })
    }

    /// Runs `blocks` of the stack on `engine`, in place on `hidden`.
    #[doc(hidden)]
    pub fn run_blocks(
        &mut self,
        engine: Engine,
        blocks: Range<usize>,
        pass: &PassInputs<'_>,
        hidden: &mut [f32],
    ) -> Result<()> {
        self.engines.open(engine, &Unwatched)?;
        let region = Region::new(&*self.engines.allocator(), "hidden", size_of_val(hidden))?;
        region.write()?.floats_mut().copy_from_slice(hidden);
        let executor = &mut self.engines.open(engine, &Unwatched)?.executor;
        executor.run_blocks(blocks, pass, &region, &Unwatched)?;
        hidden.copy_from_slice(region.read()?.floats());
        Ok(())
    }

    /// The final latent of one video.
    ///
    /// # Errors
    /// As for [`prepare`](Self::prepare), or [`Error::Stopped`].
    pub fn denoise(
        &mut self,
        job: &Job<'_>,
        prompt: &Embeddings,
        noise: &[f32],
        observer: &dyn Observer,
    ) -> Result<Vec<f32>> {
        let latent = OnceLock::new();
        let one = One {
            prompt,
            noise,
            latent,
        };
        let job = Job {
            decoder: None,
            decode_on: None,
            ..job.clone()
        };
        match self.run(&job, &one, observer)?.stop {
            Some(error) => Err(error),
            None => Ok(one
                .latent
                .into_inner()
                .expect("the stream finished its video")),
        }
    }
}

struct Cancel<'a>(&'a dyn Observer);

impl Monitor for Cancel<'_> {
    fn is_cancelled(&self) -> bool {
        self.0.is_cancelled()
    }
}

struct One<'a> {
    prompt: &'a Embeddings,
    noise: &'a [f32],
    latent: OnceLock<Vec<f32>>,
}

impl Videos for One<'_> {
    fn count(&self) -> usize {
        1
    }

    fn prompt(&self, _: usize) -> host::Result<Embeddings> {
        Ok(self.prompt.clone())
    }

    fn noise(&self, _: usize) -> host::Result<Vec<f32>> {
        Ok(self.noise.to_vec())
    }

    fn finish(&self, _: usize, denoised: Denoised<'_>) -> host::Result<()> {
        self.latent.get_or_init(|| denoised.latent().to_vec());
        Ok(())
    }
}
