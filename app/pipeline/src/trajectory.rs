//! A job's videos and Wan's sampler, in the form that the stream runs.

use heterovdiff_layout::PassInputs;

use crate::host::stream::{Extent, Trajectory};
use crate::host::{Error, Result};
use crate::wan::sampler::{Euler, Prompt};
use crate::{Job, Videos};

pub(crate) struct JobTrajectory<'a> {
    pub(crate) sampler: Euler<'a>,
    pub(crate) extent: Extent,
    pub(crate) job: &'a Job<'a>,
    pub(crate) videos: &'a dyn Videos,
}

impl Trajectory for JobTrajectory<'_> {
    type Cache = Option<Prompt>;

    fn extent(&self) -> Extent {
        self.extent
    }

    fn start(&self, video: usize, state: &mut [f32]) -> Result<()> {
        let (noise, needed) = (self.videos.noise(video)?, self.job.clip.latent_len());
        if noise.len() != needed {
            let found = noise.len();
            return Err(Error::Invalid(format!(
                "the noise has {found} values, not {needed}"
            )));
        }
        state[..needed].copy_from_slice(&noise);
        Ok(())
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
            None => cache.insert(self.videos.prompt(video)?.into()),
        };
        self.sampler.inputs(pass, prompt).map_err(Error::caller)
    }

    fn update(&self, pass: usize, hidden: &[f32], state: &mut [f32]) -> Result<()> {
        let updated = self.sampler.update(pass, hidden, state);
        updated.map_err(Error::caller)
    }
}
