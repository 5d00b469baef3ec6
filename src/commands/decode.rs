//! `heterovdiff decode`.

use std::path::PathBuf;

use anyhow::{Result, bail};
use heterovdiff::decoding::{self, VideoDecoder};
use heterovdiff::host::decoder::{Backend, GpuDecoder, NpuDecoder};
use heterovdiff::host::gpu::Gpu;
use heterovdiff::host::npu::{
    Backend::{Auto, FastRpc},
    Npu,
};
use heterovdiff::host::{Arena, Engine, Error};
use heterovdiff::wan::decoder::Decoder;
use heterovdiff::wan::{Model, Sources, read_latent};
use heterovdiff_pipeline::Decoders;
use heterovdiff_video::VideoWriter;

use crate::cli::engines::{DecodeOn, GpuFlag, NpuFlag};
use crate::cli::interrupt::{self, Interruptible};
use crate::cli::{model::progress_bar, overwrite::spare_inputs};

const TICKS: usize = 1000;

#[derive(clap::Args)]
pub struct Args {
    /// A checkpoint (folder, safetensors file or Hub repository), or MODEL.hvd
    #[arg(long, value_name = "MODEL", required_unless_present_any = ["vae", "taehv"])]
    model: Option<PathBuf>,
    /// The VAE, in place of the model's own: a file or a folder
    #[arg(long, value_name = "PATH", conflicts_with = "taehv")]
    vae: Option<PathBuf>,
    /// A file with the tensor `latent`, as `generate --save-latent` writes it
    #[arg(long, value_name = "FILE.safetensors")]
    latent: PathBuf,
    /// The tensor's name
    #[arg(long, value_name = "NAME", default_value = "latent")]
    tensor: String,
    /// The video: .mp4, .y4m, .safetensors, or a folder for PNGs
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
    /// Frames a second
    #[arg(long, default_value_t = decoding::FPS)]
    fps: u32,
    #[command(flatten)]
    decoding: decoding::Options,
    /// Where the decoder runs; auto is a real NPU, or a real GPU, or else the CPU
    #[arg(long, value_enum, default_value_t)]
    decode_on: DecodeOn,
    #[command(flatten)]
    npu: NpuFlag,
    #[command(flatten)]
    gpu: GpuFlag,
    /// Print the engine, the bands, the memory and the time as JSON
    #[arg(long)]
    json: bool,
    /// Print only warnings and errors
    #[arg(short, long)]
    quiet: bool,
}

pub fn run(args: Args) -> Result<()> {
    let (clip, latent) = read_latent(&args.latent, &args.tensor)?;
    spare_inputs(&args.output, &args.inputs())?;
    let spec = decoding::spec(clip, args.fps);
    let decoder = VideoDecoder::of(args.decoder()?, clip, args.decoding.memory);
    if let Some(engine) = args.decode_on.engine() {
        decoder.check(engine)?;
    }
    // From here on a signal must not leave the half-written file.
    interrupt::catch();
    let mut video = VideoWriter::create(&args.output, spec)?;
    let (mut backend, device) = args.backend(&decoder)?;
    let engine = backend.as_ref().map_or(Engine::Cpu, |b| b.engine());
    let plan = decoder.plan(engine)?;

    let bar = progress_bar("decoding", TICKS);
    if args.quiet {
        bar.finish_and_clear();
    } else {
        bar.suspend(|| eprintln!("{engine}: {device}"));
    }
    let started = std::time::Instant::now();
    decoder.decode(
        backend.as_deref_mut().map(|backend| backend as _),
        &latent,
        &Interruptible,
        &mut |frame| video.push(frame).map_err(Error::caller),
        &mut |share| bar.set_position((share * TICKS as f64) as u64),
    )?;
    video.finish()?;
    drop(bar);
    if args.json {
        let report = serde_json::json!({
            "output": args.output.to_string_lossy(),
            "frames": spec.frames,
            "width": spec.width,
            "height": spec.height,
            "decode_on": engine,
            "device": device,
            "bands": plan.bands(),
            "memory_bytes": plan.memory(),
            "seconds": started.elapsed().as_secs_f64(),
        });
        println!("{report:#}");
    } else if !args.quiet {
        println!("{}", args.output.display());
    }
    Ok(())
}

impl Args {
    fn inputs(&self) -> Vec<PathBuf> {
        let optional = [&self.model, &self.vae, &self.decoding.taehv];
        let inputs = optional.into_iter().flatten().chain([&self.latent]);
        inputs.cloned().collect()
    }

    fn decoder(&self) -> Result<Decoder> {
        match (
            self.decoding.taehv.as_ref().or(self.vae.as_ref()),
            &self.model,
        ) {
            (Some(file), _) => Ok(Decoder::open(file)?),
            (None, Some(model)) => {
                let mut sources = Sources::default();
                sources.download = true;
                Ok(Model::open_with(model, &sources)?.decoder()?)
            }
            (None, None) => bail!("give --model, --vae or --taehv"),
        }
    }

    /// The first engine that can decode, which is none for the CPU, and what to call it.
    fn backend(&self, decoder: &VideoDecoder) -> Result<(Option<Box<dyn Backend>>, String)> {
        let (named, options) = (self.decode_on.engine(), self.gpu.options());
        let may_use_npu = named.is_none_or(|engine| engine == Engine::Npu);
        let npu = may_use_npu.then(|| self.npu.open()).transpose()?;
        // An emulated engine is slower than the CPU itself, so it is a candidate only when named.
        let is_candidate = |&engine: &Engine| match (engine, &npu) {
            (Engine::Npu, Some(npu)) => self.npu.backend != Auto || npu.backend() == FastRpc,
            _ => self.gpu.is_named() || options.launcher().is_ok_and(|found| found.device().is_gpu),
        };
        let candidates = [Engine::Npu, Engine::Gpu].into_iter().filter(is_candidate);
        let (mut backend, mut device) = (None::<Box<dyn Backend>>, "FP32".to_owned());
        let chosen = Decoders::choose(named, candidates, 1, |engine| {
            if let (Engine::Npu, Some(npu)) = (engine, &npu) {
                // A refusal drops it, so that its memory does not count against the GPU's decode.
                let mut trial = NpuDecoder::new(npu, Arena::new(npu.allocator()));
                decoder.rehearse(Some(&mut trial))?;
                backend = Some(Box::new(trial));
                device = npu.describe();
                return Ok(());
            }
            decoder.check(engine)?;
            if engine == Engine::Gpu {
                let gpu = Gpu::open(&options)?;
                // An Adreno reads in place only the pages of FastRPC's heap.
                if let Some(npu) = npu.clone().or_else(|| Npu::open(FastRpc).ok()) {
                    decoder.load(&*npu.allocator())?;
                }
                backend = Some(Box::new(GpuDecoder::new(&gpu)));
                device = gpu.describe();
            }
            Ok(())
        })?;
        if let Some(reason) = chosen.moved {
            eprintln!("warning: {reason}");
        }
        Ok((backend, device))
    }
}
