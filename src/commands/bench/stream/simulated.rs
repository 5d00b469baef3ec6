//! Streams played from given rates.

use std::{
    fs::File,
    io::{BufReader, Read},
    path::Path,
};

use anyhow::{Context, Result, ensure};
use heterovdiff::host::{
    Engine,
    stream::{self, Record, Schedule, Stage},
};
use heterovdiff_layout::BlockLayout;
use serde::Deserialize;

use super::{
    Configuration, Testbed,
    evaluation::{Times, Workload},
};
use crate::cli::costs::dcm_block;

const MAX_FILE_BYTES: u64 = 1 << 20;

#[derive(Deserialize)]
pub struct Simulated {
    #[serde(flatten)]
    workload: Workload,
    clips: Vec<ClipRates>,
    #[serde(skip)]
    source: String,
    #[serde(skip)]
    videos: usize,
}

#[derive(Clone, Copy, Deserialize)]
struct ClipRates {
    frames: usize,
    solo: Times,
    corun: Times,
    tensor_block: Option<f64>,
}

impl Simulated {
    pub fn open(path: Option<&Path>, videos: usize) -> Result<Self> {
        let Some(path) = path else {
            return Self::paper(videos);
        };
        let name = path.display();
        let read = || -> Result<Self> {
            let file = BufReader::new(File::open(path)?.take(MAX_FILE_BYTES));
            let given: Self = serde_json::from_reader(file)?;
            ensure!(!given.clips.is_empty(), "there is no clip");
            ensure!(given.workload.stack > 0, "a step needs at least one block");
            for times in given.clips.iter().flat_map(|clip| [clip.solo, clip.corun]) {
                times.rates(given.workload.blocks).validate()?;
            }
            Ok(given)
        };
        let given = read().with_context(|| format!("cannot use the rates in {name}"))?;
        let source = format!("simulated from the rates in {name}");
        Ok(Self {
            source,
            videos,
            ..given
        })
    }

    /// The paper states its rates at 49 frames only. For the other lengths it gives the NPU-only
    /// latency and GPU-only's gain; the decoder is taken to scale with the frames, and running
    /// together to change each rate by the same factor as at 49.
    fn paper(videos: usize) -> Result<Self> {
        const BLOCKS: usize = 180;
        /// Hetero-Tensor's waiting, less the GEMM time that it saves.
        const SPLIT_COST: f64 = 0.155 - 0.050;
        let solo = Times {
            gpu: 12.633,
            npu: 3.352,
            decode: 308.0,
        };
        let corun = Times {
            gpu: 13.255,
            npu: 3.163,
            decode: 267.0,
        };
        let scaled = |frames: usize, own: Times| ClipRates {
            frames,
            solo: own,
            corun: Times {
                gpu: corun.gpu * (own.gpu / solo.gpu),
                npu: corun.npu * (own.npu / solo.npu),
                decode: corun.decode * (own.decode / solo.decode),
            },
            tensor_block: Some(own.npu + SPLIT_COST * frames as f64 / 49.0),
        };
        let derived = |(frames, npu_latency, gpu_gain): (usize, f64, f64)| {
            let decode = solo.decode * frames as f64 / 49.0;
            let block = |latency: f64| (latency - decode) / BLOCKS as f64;
            let (gpu, npu) = (block(npu_latency / gpu_gain), block(npu_latency));
            scaled(frames, Times { gpu, npu, decode })
        };
        let shorter = [(17, 329.3, 0.48), (25, 472.0, 0.44), (33, 616.0, 0.40)].map(derived);
        let layout = BlockLayout::new(dcm_block())?;
        Ok(Self {
            workload: Workload {
                blocks: BLOCKS,
                stack: 30,
                weight_bytes: 30 * layout.bytes(),
            },
            clips: shorter.into_iter().chain([scaled(49, solo)]).collect(),
            source: "simulated from the paper's rates".into(),
            videos,
        })
    }

    pub fn lengths(&self) -> Vec<usize> {
        self.clips.iter().map(|clip| clip.frames).collect()
    }

    fn clip(&self, frames: usize) -> Result<ClipRates> {
        let clip = self
            .clips
            .iter()
            .find(|clip| clip.frames == frames)
            .copied();
        clip.with_context(|| {
            format!(
                "there are rates for {:?} frames, not {frames}",
                self.lengths()
            )
        })
    }
}

impl Testbed for Simulated {
    fn source(&self) -> String {
        self.source.clone()
    }

    fn workload(&self) -> Workload {
        self.workload
    }

    fn copies(&self, _: Configuration) -> usize {
        1
    }

    fn stream(&mut self, frames: usize, configuration: Configuration) -> Result<Record> {
        let (clip, decode_on) = (self.clip(frames)?, Engine::Npu);
        let only = |engine| Schedule::Only { engine, decode_on };
        let (schedule, times) = match configuration {
            Configuration::NpuOnly => (only(Engine::Npu), clip.solo),
            Configuration::GpuOnly => (only(Engine::Gpu), clip.solo),
            Configuration::DataParallel => (Schedule::DataParallel { decode_on }, clip.corun),
            Configuration::HeteroTensor { .. } => {
                let npu = clip
                    .tensor_block
                    .context("the rates have no tensor_block: add --quick")?;
                (only(Engine::Npu), Times { npu, ..clip.solo })
            }
            Configuration::Pipeline { cut } => (Schedule::Pipeline { cut, decode_on }, clip.corun),
        };
        let rates = times.rates(self.workload.blocks);
        rates.validate()?;
        let seconds = |engine, _, stage: &Stage| Some(stage.seconds(&rates, engine));
        Ok(stream::simulate(
            schedule,
            rates.blocks,
            self.videos,
            seconds,
        )?)
    }

    fn corun_rates(&mut self, frames: usize, _solo: Times) -> Result<Times> {
        Ok(self.clip(frames)?.corun)
    }
}
