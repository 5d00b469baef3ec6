//! `heterovdiff bench decode`.

use std::time::Instant;

use adreno_kernels::decoder::Tiling;
use anyhow::{Result, ensure};
use heterovdiff::host::decoder::{Backend, GpuDecoder};
use heterovdiff::host::gpu::Gpu;
use heterovdiff::host::{Memfd, Region};
use heterovdiff::wan::Clip;
use heterovdiff::wan::decoder::CpuEngine;
use heterovdiff_layout::decoder::{Decoding, Format, Plan};
use heterovdiff_reference::bounds::DECODER_GPU_DB;
use heterovdiff_reference::decoder::Case;
use heterovdiff_reference::{Rng, metrics::psnr};
use serde::Serialize;

use super::gpu::ceiling;
use crate::cli::engines::GpuFlag;

/// The latent on which each tiling's answer is checked.
const CHECKED: [usize; 3] = [2, 2, 4];
const WHOLE: usize = usize::MAX;

#[derive(clap::Args)]
pub struct Args {
    /// Frames, 4n+1
    #[arg(long, default_value_t = 49)]
    frames: usize,
    /// Pixels, a multiple of 16
    #[arg(long, default_value_t = 832)]
    width: usize,
    /// Pixels, a multiple of 16
    #[arg(long, default_value_t = 480)]
    height: usize,
    /// Channels of the VAE's last stage
    #[arg(long, default_value_t = 96, value_parser = clap::value_parser!(u8).range(1..=128))]
    base_dim: u8,
    /// A part of the OpenCL device's name [default: HETEROVDIFF_GPU, or the largest GPU]
    #[arg(long)]
    device: Option<String>,
    /// Also measure every other tiling of the convolution
    #[arg(long)]
    variants: bool,
    /// Decodes with each tiling, of which the median counts
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..))]
    repeats: u16,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct DecodeReport {
    device: String,
    ceiling_ops_per_second: f64,
    /// Of a decode in one band. Rates are counted on these, so recomputed halos earn nothing.
    operations: u64,
    bands: usize,
    memory_bytes: u64,
    /// The usual tiling first.
    tilings: Vec<TilingResult>,
}

#[derive(Serialize)]
struct TilingResult {
    tiling: String,
    /// By the wall clock, from the latent to the last frame in FP32 on the CPU.
    seconds: f64,
    share_of_ceiling: f64,
    /// Against the FP32 path on a small clip.
    psnr_db: f64,
}

pub fn run(args: Args) -> Result<()> {
    let clip = Clip::new(args.frames, args.width, args.height)?;
    let [_, shape @ ..] = clip.latent_shape();
    let gpu = Gpu::open(&GpuFlag { gpu: args.device }.options())?;
    if !gpu.is_hardware() && clip.tokens() > 100 {
        eprintln!("note: this device is the CPU, so this size may take hours; see --frames");
    }
    let case = Case::new(Case::wan_program(args.base_dim.into()), CHECKED);
    let weights = Region::new(&Memfd, "decoder", case.program.weights_len())?;
    case.store(&mut weights.write()?)?;
    let exact = case.plan(Format::Float, WHOLE);
    let expected = case.decode(&exact, &mut CpuEngine::new(&exact, case.weights.clone())?)?;
    let small = case.plan(Format::Quantised, WHOLE);
    let plan = Plan::new(&case.program, shape, Format::Quantised)?;
    let latent = Rng::new(0).gaussians(clip.latent_len(), 0.0, 1.0);

    let mut report = DecodeReport {
        device: gpu.describe(),
        ceiling_ops_per_second: ceiling(&gpu, args.repeats.into())?,
        operations: plan.useful_operations(),
        bands: plan.bands(),
        memory_bytes: plan.memory(),
        tilings: Vec::new(),
    };
    let usual = gpu.session().decoder_tiling()?;
    let others = Tiling::ALL
        .iter()
        .filter(|&&tiling| args.variants && tiling != usual);
    for &tiling in [&usual].into_iter().chain(others) {
        let mut backend = GpuDecoder::new(&gpu).with_tiling(tiling);
        let video = case.decode(&small, &mut *backend.open(&weights, &small)?)?;
        let psnr_db = psnr(&video, &expected);
        ensure!(
            psnr_db >= DECODER_GPU_DB,
            "tiling {tiling} is wrong: {psnr_db:.1} dB against FP32"
        );
        let times = (0..args.repeats).map(|_| time(&mut backend, &weights, &plan, &latent));
        let mut times: Vec<f64> = times.collect::<Result<_>>()?;
        times.sort_by(f64::total_cmp);
        let seconds = times[times.len() / 2];
        report.tilings.push(TilingResult {
            tiling: tiling.to_string(),
            seconds,
            share_of_ceiling: report.operations as f64 / seconds / report.ceiling_ops_per_second,
            psnr_db,
        });
    }
    if args.json {
        println!("{}", serde_json::to_string_pretty(&report)?);
    } else {
        print(&report, clip);
    }
    Ok(())
}

fn time(backend: &mut dyn Backend, weights: &Region, plan: &Plan, latent: &[f32]) -> Result<f64> {
    let started = Instant::now();
    let (mut engine, mut decoding) = (backend.open(weights, plan)?, Decoding::new(plan, latent)?);
    while decoding.advance(&mut *engine)?.is_some() {}
    Ok(started.elapsed().as_secs_f64())
}

fn print(report: &DecodeReport, clip: Clip) {
    let tera = report.operations as f64 / 1e12;
    println!("{}", report.device);
    println!(
        "dp4a ceiling: {:.3} TOP/s",
        report.ceiling_ops_per_second / 1e12
    );
    println!(
        "{clip}: {tera:.3} TOP, {} MiB, bands: {}",
        report.memory_bytes >> 20,
        report.bands
    );
    println!(
        "{:<24} {:>9} {:>8} {:>10} {:>9}",
        "tiling", "seconds", "TOP/s", "of ceiling", "PSNR"
    );
    for row in &report.tilings {
        let (tiling, seconds, psnr_db) = (&row.tiling, row.seconds, row.psnr_db);
        let (rate, percent) = (tera / seconds, 100.0 * row.share_of_ceiling);
        println!("{tiling:<24} {seconds:>9.3} {rate:>8.3} {percent:>9.1}% {psnr_db:>6.1} dB");
    }
}
