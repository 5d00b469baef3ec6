//! One engine's side of a stream: its blocks, and the videos that end on it.

use crate::host::{
    Error, Executor, Monitor, Result,
    stream::{Observer, Worker},
};
use crate::{Denoised, Job, Videos, engines};

pub(crate) struct EngineWorker<'a> {
    pub(crate) executor: &'a mut dyn Executor,
    pub(crate) job: &'a Job<'a>,
    pub(crate) videos: &'a dyn Videos,
    pub(crate) observer: &'a dyn Observer,
    /// Whether the planner may put the decoder here.
    pub(crate) may_decode: bool,
    /// Whether it may take the decoder over.
    pub(crate) is_spare: bool,
    pub(crate) core: Option<usize>,
}

impl Worker for EngineWorker<'_> {
    fn executor(&mut self) -> &mut dyn Executor {
        self.executor
    }

    fn decode(&mut self, video: usize, state: &[f32], monitor: &dyn Monitor) -> Result<()> {
        self.decode_of_cut(video, 0, state, monitor)
    }

    fn decode_of_cut(
        &mut self,
        video: usize,
        cut: usize,
        state: &[f32],
        monitor: &dyn Monitor,
    ) -> Result<()> {
        if let Some(decoder) = self.job.decoder.filter(|_| self.is_spare) {
            // It has had no rehearsal, and a process that is killed for memory keeps no latent.
            let engine = self.executor.engine();
            (decoder.check(engine)).map_err(|refusal| Error::engine(engine, refusal))?;
        }
        let denoised = Denoised {
            video,
            cut,
            latent: &state[..self.job.clip.latent_len()],
            decoder: self.job.decoder,
            executor: self.executor,
            monitor,
            observer: self.observer,
        };
        self.videos.finish(video, denoised)
    }

    fn can_decode(&self) -> bool {
        self.may_decode || self.is_spare
    }

    fn time_decode(&mut self, monitor: &dyn Monitor) -> Result<Option<f64>> {
        match self.job.decoder {
            _ if !self.may_decode => Ok(None),
            Some(decoder) => decoder.time(self.executor.decoder(), monitor).map(Some),
            None => Ok(Some(0.0)),
        }
    }

    fn enter_thread(&mut self) {
        // The engine was opened on this core, which proved that it may be used.
        let _ = engines::pin(self.core);
    }
}
