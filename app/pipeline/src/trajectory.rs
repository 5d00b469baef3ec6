//! A job's videos and Wan's sampler, in the form that the stream runs.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use heterovdiff_layout::{PassInputs, wan::Sparsity};

use crate::Videos;
use crate::host::stream::{Background, Extent, Trajectory};
use crate::host::{Error, Result};
use crate::wan::sampler::{Passes, Prompt};

/// The next video, and the one that each engine has: the second engine needs the prompt too.
const PREPARED_VIDEOS: usize = 3;

/// A video's inputs, made ahead. Whoever needs them while they are being made waits for the lock.
#[derive(Default)]
pub(crate) struct Prepared {
    noise: Option<Vec<f32>>,
    prompt: Option<Prompt>,
}

pub(crate) struct JobTrajectory<'a> {
    pub(crate) sampler: Passes<'a>,
    pub(crate) extent: Extent,
    pub(crate) sparsity: Option<Sparsity>,
    pub(crate) videos: &'a dyn Videos,
    pub(crate) prepared: Mutex<BTreeMap<usize, Arc<Mutex<Prepared>>>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl JobTrajectory<'_> {
    fn ready<T>(&self, video: usize, part: fn(&mut Prepared) -> Option<T>) -> Option<T> {
        let inputs = Arc::clone(lock(&self.prepared).get(&video)?);
        part(&mut lock(&inputs))
    }

    fn prompt(&self, video: usize) -> Result<Prompt> {
        let positive = self.videos.prompt(video)?;
        Ok(Prompt::new(positive, self.videos.negative(video)?))
    }

    /// The prompt as each expert reads it.
    fn projected_prompt(&self, video: usize) -> Option<Prompt> {
        let mut prompt = self.prompt(video).ok()?;
        for pass in 0..self.extent.passes {
            self.sampler.inputs(pass, &mut prompt).ok()?;
        }
        Some(prompt)
    }
}

impl Background for JobTrajectory<'_> {
    fn prepare(&self, video: usize) {
        let (inputs, mut prepared) = (Arc::<Mutex<Prepared>>::default(), lock(&self.prepared));
        let mut made = lock(&inputs);
        prepared.insert(video, Arc::clone(&inputs));
        if prepared.len() > PREPARED_VIDEOS {
            prepared.pop_first();
        }
        drop(prepared);
        // The engine's thread will meet any error again, and name its place.
        made.noise = self.videos.noise(video).ok();
        made.prompt = self.projected_prompt(video);
    }

    fn complete(&self, video: usize) -> Result<()> {
        self.videos.complete(video)
    }
}

impl Trajectory for JobTrajectory<'_> {
    type Cache = Option<Prompt>;

    fn extent(&self) -> Extent {
        self.extent
    }

    fn start(&self, video: usize, state: &mut [f32]) -> Result<()> {
        let ready = self.ready(video, |inputs| inputs.noise.take());
        let noise = ready.map_or_else(|| self.videos.noise(video), Ok)?;
        let started = self.sampler.start(&noise, self.videos.seed(video), state);
        started.map_err(|error| Error::Invalid(error.to_string()))
    }

    fn embed(&self, _pass: usize, state: &[f32], hidden: &mut [f32]) -> Result<()> {
        self.sampler.embed(state, hidden).map_err(Error::caller)
    }

    fn inputs<'b>(
        &'b self,
        video: usize,
        pass: usize,
        cache: &'b mut Self::Cache,
    ) -> Result<PassInputs<'b>> {
        let prompt = match cache {
            Some(known) => known,
            None => cache.insert(match self.ready(video, |inputs| inputs.prompt.clone()) {
                Some(ready) => ready,
                None => self.prompt(video)?,
            }),
        };
        self.sampler.inputs(pass, prompt).map_err(Error::caller)
    }

    fn update(&self, pass: usize, hidden: &[f32], state: &mut [f32]) -> Result<()> {
        let updated = self.sampler.update(pass, hidden, state);
        updated.map_err(Error::caller)
    }

    fn sparsity(&self) -> Option<Sparsity> {
        self.sparsity
    }

    fn background(&self) -> Option<&dyn Background> {
        self.videos.works_in_background().then_some(self)
    }
}
