//! `heterovdiff bench generate`: how long the GPU waits for the CPU in a stream of whole videos.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, io};

use anyhow::{Context, Result, ensure};
use heterovdiff::wan::{Embeddings, Model};
use heterovdiff_files::ScratchFolder;
use heterovdiff_reference::Rng;
use serde_json::{Value, json};

use super::seeded::REAL;
use crate::cli::interrupt;

/// As in `bench gpu`.
const PROMPT_ROWS: usize = 64;

#[derive(clap::Args)]
pub struct Args {
    /// A checkpoint or MODEL.hvd [default: seeded weights of DCM-Wan2.1's size, 6.5 GB in TMPDIR]
    #[arg(long)]
    model: Option<PathBuf>,
    /// Videos in the stream
    #[arg(long, value_name = "N", default_value_t = 5)]
    #[arg(value_parser = clap::value_parser!(u8).range(2..))]
    videos: u8,
    /// Keep the weights, the prompts and the videos in a new folder in this one
    #[arg(long, value_name = "FOLDER")]
    keep: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// More flags for `generate`, such as --frames
    #[arg(last = true, value_name = "FLAGS")]
    flags: Vec<OsString>,
}

pub fn run(args: Args) -> Result<()> {
    // So that after Ctrl-C the folder stays until `generate` has ended.
    interrupt::catch();
    let parent = args.keep.clone().unwrap_or_else(env::temp_dir);
    let refusal = || format!("cannot make a folder in {}", parent.display());
    let report = if args.keep.is_some() {
        let folder = (tempfile::Builder::new().prefix("heterovdiff-")).tempdir_in(&parent);
        generate(&args, &folder.with_context(refusal)?.keep())?
    } else {
        let folder = ScratchFolder::create(&parent).with_context(refusal)?;
        generate(&args, &folder.path())?
    };

    let is_gpus = |video: &Value| video["cut"] == report["blocks"] && video["decode_on"] == "gpu";
    let videos = report["videos"].as_array().map_or(&[][..], Vec::as_slice);
    let (period, kernels) = (report["period"].as_f64())
        .zip(report["gpu_kernel_seconds"].as_f64())
        .filter(|_| videos.iter().all(is_gpus))
        .context(
            "the GPU did not make every video in this process, so its kernels are not timed",
        )?;
    let kernels = kernels / videos.len() as f64;
    let (waits, ratio) = (period - kernels, period / kernels);
    if args.json {
        let json = json!({ "period": period, "kernels": kernels, "waits": waits, "ratio": ratio, "report": report });
        println!("{json:#}");
    } else {
        println!("period   {period:.2} s, or {ratio:.3} times the kernels'");
        println!("kernels  {kernels:.2} s a video, by device events");
        println!("waits    {waits:.2} s a video, which `plan --cpu` takes");
    }
    Ok(())
}

/// Runs the command itself on seeded prompts, and returns its report.
fn generate(args: &Args, folder: &Path) -> Result<Value> {
    let seeded = || {
        let path = folder.join("model");
        REAL.write_to(&path).map(|_| path)
    };
    let model: io::Result<_> = args.model.clone().map_or_else(seeded, Ok);
    let model = model.with_context(|| format!("cannot write weights in {}", folder.display()))?;
    let width = Model::open(&model)?.text_dim();
    let rows = |seed: u8| Rng::new(seed.into()).gaussians(PROMPT_ROWS * width, 0.0, 1.0);
    let prompts = (0..args.videos).map(|seed| Embeddings::new(width, rows(seed)));
    let embeds = folder.join("prompts.safetensors");
    Embeddings::write(&embeds, &prompts.collect::<Result<Vec<_>, _>>()?, None)?;
    ensure!(!interrupt::is_interrupted(), "interrupted");

    let mut command = Command::new(env::current_exe()?);
    command.args("generate --json --schedule gpu --decode-on gpu".split(' '));
    command.arg("--model").arg(model);
    command.arg("--embeds").arg(embeds);
    command.arg("-o").arg(folder.join("video.mp4"));
    let output = command.args(&args.flags).stderr(Stdio::inherit()).output();
    let output = output.context("cannot start `generate`")?;
    ensure!(output.status.success(), "`generate` failed");
    Ok(serde_json::from_slice(&output.stdout)?)
}
