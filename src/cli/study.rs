//! What `calibrate` and `compare` share: sample videos, run in FP32 a block at a time.

use anyhow::{Context, Result, ensure};
use heterovdiff::Job;
use heterovdiff::wan::{
    Clip, Embeddings, Fp32Block, Model, PromptRow, Sampling, sampler::state_len,
};
use heterovdiff_layout::PassInputs;

use super::model::{Steps, advise};
use super::prompts::{self, Name, PromptFlags, Texts};
use super::seeds::{FirstSeed, Seeds};

/// The videos to study.
#[derive(clap::Args)]
pub struct Samples {
    #[command(flatten)]
    pub prompts: PromptFlags,
    /// Videos of each prompt, from successive seeds
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    samples: u16,
    #[command(flatten)]
    first: FirstSeed,
    /// Frames, 4n+1
    #[arg(long, value_name = "N", default_value_t = 49)]
    frames: usize,
    /// Pixels, a multiple of 16
    #[arg(long, value_name = "W", default_value_t = 832)]
    width: usize,
    /// Pixels, a multiple of 16
    #[arg(long, value_name = "H", default_value_t = 480)]
    height: usize,
    #[command(flatten)]
    steps: Steps,
}

/// [`Samples`], checked without a model.
pub struct Study {
    pub prompts: Vec<PromptRow>,
    pub samples: usize,
    pub sampling: Sampling,
    pub negative: Option<String>,
    seeds: Seeds,
    clip: Clip,
}

/// One video of a study.
pub struct Sample<'a> {
    pub text: &'a str,
    /// Its place among the videos of its prompt.
    pub index: usize,
    pub seed: u64,
    pub prompt: &'a Embeddings,
    /// Its row's own, in place of the job's.
    pub negative: Option<(&'a str, &'a Embeddings)>,
}

/// One block execution that [`Sample::denoise`] asks for.
pub struct Execution<'a> {
    pub step: usize,
    pub block: usize,
    pub weights: Fp32Block,
    pub pass: &'a PassInputs<'a>,
}

impl Samples {
    pub fn check(self) -> Result<Study> {
        let prompts = self.prompts.read()?;
        ensure!(!prompts.is_empty(), "give --prompt TEXT or --prompts FILE");
        let own_seeds = prompts.iter().map(|row| row.seed);
        let seeds = Seeds::new(self.first.seed, self.samples.into(), own_seeds);
        Ok(Study {
            prompts,
            samples: self.samples.into(),
            sampling: self.steps.sampling()?,
            negative: self.prompts.negative_prompt,
            seeds,
            clip: Clip::new(self.frames, self.width, self.height)?,
        })
    }
}

impl Study {
    pub fn videos(&self) -> usize {
        self.prompts.len() * self.samples
    }

    /// The size, steps and negative prompt. Rows lose their own if it has no guidance.
    pub fn job(&mut self, model: &Model) -> Result<Job<'static>> {
        advise(model, &self.sampling, false);
        let mut job = Job::new(self.clip, model.schedule(&self.sampling)?);
        if job.is_guided() {
            let text = (Name::Negative, self.negative.as_deref().unwrap_or_default());
            job.negative = prompts::encode(&model.text_encoder()?, &[text])?.pop();
        } else {
            ensure!(
                self.negative.is_none(),
                "a negative prompt has no effect without --guidance"
            );
            prompts::drop_negatives(&mut self.prompts);
        }
        Ok(job)
    }

    /// Visits each video in turn.
    pub fn for_each(
        &self,
        model: &Model,
        mut visit: impl FnMut(Sample<'_>) -> Result<()>,
    ) -> Result<()> {
        // Few enough that their embeddings are small, and enough to share the encoder's reading.
        const BATCH: usize = 32;
        let count = self.prompts.len();
        self.seeds.announce(0..count);
        for first in (0..count).step_by(BATCH) {
            let batch = first..count.min(first + BATCH);
            let texts = Texts::of(&self.prompts, batch.clone());
            let encoded = prompts::encode(&model.text_encoder()?, &texts.all)?;
            for ((row, prompt), negative) in batch.zip(&encoded).zip(texts.negatives) {
                for index in 0..self.samples {
                    visit(Sample {
                        text: &self.prompts[row].text,
                        index,
                        seed: self.seeds.of(row).wrapping_add(index as u64),
                        prompt,
                        negative: negative.map(|place| (texts.all[place].1, &encoded[place])),
                    })?;
                }
            }
        }
        Ok(())
    }
}

impl Sample<'_> {
    /// The study's job, with this video's negative prompt.
    pub fn job<'a>(&self, common: &Job<'a>) -> Job<'a> {
        let mut job = common.clone();
        job.negative = self.negative.map(|(_, own)| own.clone()).or(job.negative);
        job
    }

    /// The final latent, where `run` applies each block to the hidden state.
    pub fn denoise(
        &self,
        model: &Model,
        job: &Job<'_>,
        mut run: impl FnMut(Execution<'_>, &mut [f32]) -> Result<()>,
    ) -> Result<Vec<f32>> {
        let (sampler, per_step) = (job.sampler(model)?, job.schedule.passes_per_step());
        let mut state = vec![0.0; state_len(job.clip, &job.schedule)];
        sampler.start(&job.clip.noise(self.seed), self.seed, &mut state)?;
        let mut hidden = vec![0.0; job.clip.tokens() * model.layout().shape().dim()];
        let mut prompt = self.prompt.clone().into();
        for index in 0..job.schedule.steps.len() * per_step {
            let (step, pass) = (index / per_step, &sampler.inputs(index, &mut prompt)?);
            sampler.embed(&state, &mut hidden)?;
            for block in 0..model.blocks() {
                let weights = model.fp32_block(block)?.with_sparsity(job.sparsity());
                let execution = Execution {
                    step,
                    block,
                    weights,
                    pass,
                };
                run(execution, &mut hidden)
                    .with_context(|| format!("step {step}, block {block}"))?;
            }
            sampler.update(index, &hidden, &mut state)?;
        }
        state.truncate(job.clip.latent_len());
        Ok(state)
    }
}
