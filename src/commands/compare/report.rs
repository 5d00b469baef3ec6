//! The figures of a comparison, as a table or as JSON.

use std::collections::BTreeMap;
use std::fmt;

use heterovdiff::{Setup, host::Engine};
use serde::Serialize;

use crate::cli::study::Sample;

/// Rises when a key changes its meaning or goes.
const VERSION: u32 = 1;

#[derive(Serialize)]
pub struct Scoreboard {
    version: u32,
    pub engines: BTreeMap<Engine, String>,
    npu_precision: Option<String>,
    cut: usize,
    blocks: usize,
    sparsity: f64,
    /// That of the path `base`, if there is one.
    pub base_sparsity: Option<f64>,
    /// The mean over the videos.
    paths: BTreeMap<&'static str, Score>,
    videos: Vec<VideoScores>,
    /// Of the first video.
    pub block_errors: Vec<BlockError>,
}

/// One path against FP32.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Score {
    /// Relative L2 of the final latent.
    pub latent: f64,
    pub psnr: f64,
    pub ssim: f64,
}

#[derive(Serialize)]
pub struct VideoScores {
    prompt: String,
    /// Its row's own.
    #[serde(skip_serializing_if = "Option::is_none")]
    negative_prompt: Option<String>,
    seed: u64,
    pub paths: BTreeMap<&'static str, Score>,
}

/// Relative L2 of one execution's update.
#[derive(Serialize)]
pub struct BlockError {
    pub step: usize,
    pub block: usize,
    #[serde(flatten)]
    pub errors: BTreeMap<Engine, f64>,
}

impl VideoScores {
    pub fn of(sample: &Sample<'_>) -> Self {
        Self {
            prompt: sample.text.to_owned(),
            negative_prompt: sample.negative.map(|(text, _)| text.to_owned()),
            seed: sample.seed,
            paths: BTreeMap::new(),
        }
    }
}

impl Scoreboard {
    pub fn new(
        setup: &Setup,
        cut: usize,
        blocks: usize,
        sparsity: f64,
        base_sparsity: Option<f64>,
    ) -> Self {
        Self {
            version: VERSION,
            engines: setup.engines.clone(),
            npu_precision: setup.npu_precision.map(|used| used.to_string()),
            cut,
            blocks,
            sparsity,
            base_sparsity,
            paths: BTreeMap::new(),
            videos: Vec::new(),
            block_errors: Vec::new(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.videos.is_empty()
    }

    pub fn add(&mut self, video: VideoScores) {
        let earlier = self.videos.len() as f64;
        let blend = |mean: f64, value: f64| (mean * earlier + value) / (earlier + 1.0);
        for (path, score) in &video.paths {
            let mean = self.paths.entry(path).or_default();
            *mean = Score {
                latent: blend(mean.latent, score.latent),
                psnr: blend(mean.psnr, score.psnr),
                ssim: blend(mean.ssim, score.ssim),
            };
        }
        self.videos.push(video);
    }

    fn write_blocks(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "\nError of each block's update in the first video, over its steps:"
        )?;
        write!(f, "block")?;
        for engine in self.engines.keys() {
            write!(f, "{engine:>6} mean{:>8}", "worst")?;
        }
        let stack = self.block_errors.iter().map(|error| error.block + 1).max();
        for block in 0..stack.unwrap_or(0) {
            write!(f, "\n{block:>5}")?;
            for engine in self.engines.keys() {
                let of_block = self
                    .block_errors
                    .iter()
                    .filter(|error| error.block == block);
                let percents: Vec<f64> =
                    of_block.map(|error| 100.0 * error.errors[engine]).collect();
                let mean = percents.iter().sum::<f64>() / percents.len() as f64;
                write!(
                    f,
                    "{mean:>10.2}%{:>7.2}%",
                    percents.into_iter().fold(0.0, f64::max)
                )?;
            }
        }
        writeln!(f)
    }
}

impl fmt::Display for Scoreboard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (engine, device) in &self.engines {
            writeln!(f, "{engine}: {device}")?;
        }
        self.write_blocks(f)?;
        writeln!(f, "\nAgainst FP32, mean of {} video(s):", self.videos.len())?;
        writeln!(f, "path   latent   PSNR dB  (least)     SSIM")?;
        for (path, Score { latent, psnr, ssim }) in self.paths.iter().rev() {
            let each = self.videos.iter().map(|video| video.paths[path].psnr);
            let (percent, least) = (100.0 * latent, each.fold(f64::INFINITY, f64::min));
            writeln!(
                f,
                "{path:<4}{percent:>8.2}%{psnr:>10.1}{least:>9.1}{ssim:>9.5}"
            )?;
        }
        if let Some(base) = self.base_sparsity {
            writeln!(
                f,
                "The base is FP32 at the sparsity that the model was trained for, {base}, so its row \
                 shows what {} changes.",
                self.sparsity
            )?;
        }
        if self.engines.contains_key(&Engine::Gpu) {
            writeln!(
                f,
                "The cut gives the GPU {} of {} block executions.",
                self.cut, self.blocks
            )?;
        }
        Ok(())
    }
}
