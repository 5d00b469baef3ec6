//! `heterovdiff bench stream`: the paper's evaluation, on the engines present or from rates.

mod evaluation;
mod heat;
mod hetero_tensor;
mod measured;
mod print;
mod simulated;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use heterovdiff::host::stream::Record;
use serde_json::json;

use self::{
    evaluation::{Evaluation, Workload},
    measured::Measured,
    simulated::Simulated,
};
use crate::cli::{
    engines::EngineFlags, model::Steps, output::write_trace, overwrite::check_output,
    power::parse_watts,
};

/// More would make a picture unreadable.
const TRACED_VIDEOS: usize = 10;

#[derive(clap::Args)]
pub struct Args {
    /// Run nothing: play the rates in this file, or the paper's, through the scheduler
    #[arg(long, value_name = "RATES.json", conflicts_with_all = ["model", "width", "height", "Steps"])]
    #[allow(clippy::option_option, reason = "the flag's value is optional")]
    simulate: Option<Option<PathBuf>>,
    /// With --simulate: `--cut auto` against every fixed cut, at the modelled rates, on a phone that sheds this much heat
    #[arg(long, value_name = "W", value_parser = parse_watts)]
    #[arg(conflicts_with_all = ["frames", "slo", "quick", "trace"])]
    watts: Option<f64>,
    /// A checkpoint or MODEL.hvd [default: the demo's model, without its decoder]
    #[arg(long)]
    model: Option<PathBuf>,
    /// The clip lengths [default: 17,25,33,49, or all that the rates have]
    #[arg(long, value_name = "N,...", value_delimiter = ',')]
    frames: Vec<usize>,
    /// Pixels [default: 832, or 64 with the demo's model]
    #[arg(long, value_name = "W")]
    width: Option<usize>,
    /// Pixels [default: 480, or 64 with the demo's model]
    #[arg(long, value_name = "H")]
    height: Option<usize>,
    /// Videos in each stream [default: 10, 1000 simulated, or 20 with --watts]
    #[arg(long, value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u16).range(2..=10_000))]
    videos: Option<u16>,
    /// The SLO, as a multiple of the NPU-only latency
    #[arg(long, value_name = "FACTOR", default_value_t = 1.5)]
    slo: f64,
    /// Only the pipeline and each engine alone, and no ablation
    #[arg(long)]
    quick: bool,
    /// Leave the decoder out
    #[arg(long, conflicts_with = "simulate")]
    no_decode: bool,
    /// Keep the GPU on one CPU core and the NPU on another, where the CPU emulates both
    #[arg(long, conflicts_with = "simulate")]
    one_core_each: bool,
    /// Write the longest clip's pipeline: FILE.json for ui.perfetto.dev, or FILE.svg
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Print JSON, which --simulate also reads
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    steps: Steps,
    #[command(flatten)]
    engines: EngineFlags,
}

/// A way to spread a stream over the engines. The NPU decodes in all of them.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Configuration {
    NpuOnly,
    GpuOnly,
    DataParallel,
    /// The GPU takes `cut` in every `blocks` columns.
    HeteroTensor {
        cut: usize,
    },
    Pipeline {
        cut: usize,
    },
}

/// Where streams run.
trait Testbed {
    /// What the times come from, for the heading.
    fn source(&self) -> String;
    fn workload(&self) -> Workload;
    /// The copies of the weights that a configuration holds.
    fn copies(&self, configuration: Configuration) -> usize;
    fn stream(&mut self, frames: usize, configuration: Configuration) -> Result<Record>;
    /// The rates while both engines run. `solo` are those of each alone.
    fn corun_rates(&mut self, frames: usize, solo: evaluation::Times) -> Result<evaluation::Times>;
}

pub fn run(args: Args) -> Result<()> {
    ensure!(
        args.slo > 0.0 && args.slo.is_finite(),
        "--slo must be a positive number"
    );
    if let Some(watts) = args.watts {
        ensure!(
            args.simulate == Some(None),
            "--watts needs --simulate, with no file: it plays the modelled rates"
        );
        return heat::run(watts, args.videos.unwrap_or(heat::VIDEOS).into(), args.json);
    }
    if let Some(path) = &args.trace {
        let inputs = [args.model.clone(), args.simulate.clone().flatten()];
        check_output(path, &Vec::from_iter(inputs.into_iter().flatten()))?;
    }
    let (mut testbed, mut lengths): (Box<dyn Testbed>, _) = match &args.simulate {
        Some(rates) => {
            let testbed = Simulated::open(rates.as_deref(), args.videos.unwrap_or(1000).into())?;
            let lengths = testbed.lengths();
            (Box::new(testbed), lengths)
        }
        None => (Box::new(Measured::open(&args)?), measured::LENGTHS.to_vec()),
    };
    if !args.frames.is_empty() {
        lengths.clone_from(&args.frames);
    }
    lengths.sort_unstable();
    lengths.dedup();
    let evaluation = Evaluation::run(&mut *testbed, &lengths, args.slo, args.quick)?;
    if let Some(path) = &args.trace {
        let longest = evaluation.longest();
        let title = format!(
            "{} frames, cut {}; {}",
            longest.frames, longest.cut, evaluation.source
        );
        let mut record = longest.pipeline().record.clone();
        record.videos.truncate(TRACED_VIDEOS);
        write_trace(path, &record, &title)?;
    }
    match args.json {
        true => println!("{:#}", json!(evaluation)),
        false => print::tables(&evaluation),
    }
    Ok(())
}
