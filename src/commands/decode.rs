//! `heterovdiff decode`.

use std::path::PathBuf;

use anyhow::{Result, bail};
use heterovdiff::decoding::{self, VideoDecoder};
use heterovdiff::host::decoder::{Backend, GpuDecoder, NpuDecoder};
use heterovdiff::host::gpu::Gpu;
use heterovdiff::host::npu::{self, Npu};
use heterovdiff::host::{Arena, Engine, Error};
use heterovdiff::wan::decoder::Decoder;
use heterovdiff::wan::{Model, Sources, read_latent};
use heterovdiff_video::{Spec, VideoWriter};

use super::engines::backends;
use super::generate::DecodeOn;
use super::interrupt::{self, Interruptible};
use super::model::progress_bar;
use super::overwrite::spare_inputs;

const TICKS: usize = 1000;

/// The command's arguments.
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
    /// The NPU, or what stands in for it; auto is FastRPC on a phone and the model elsewhere
    #[arg(long, default_value = "auto", value_parser = backends())]
    npu: npu::Backend,
    /// The OpenCL device, as `doctor` lists it, or none [env: HETEROVDIFF_GPU]
    #[arg(long, value_name = "DEVICE")]
    gpu: Option<String>,
    /// Print the engine, the bands, the memory and the time as JSON
    #[arg(long)]
    json: bool,
    /// Print only warnings and errors
    #[arg(short, long)]
    quiet: bool,
}

/// Runs the command.
pub fn run(args: Args) -> Result<()> {
    let (clip, latent) = read_latent(&args.latent, &args.tensor)?;
    spare_inputs(&args.output, &args.inputs())?;
    let spec = Spec {
        width: clip.width(),
        height: clip.height(),
        frames: clip.frames(),
        fps: args.fps,
    };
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
        let mut refusal = None;
        if let Some(npu) = self.npu()? {
            let mut backend = NpuDecoder::new(&npu, Arena::new(npu.allocator()));
            match decoder.rehearse(Some(&mut backend)) {
                Ok(()) => return Ok((Some(Box::new(backend)), npu.describe())),
                Err(error) => refusal = Some(error),
            }
        }
        let Some(gpu) = self.gpu()? else {
            refusal.map_or_else(|| decoder.check(Engine::Cpu), Err)?;
            return Ok((None, "FP32".into()));
        };
        if let Some(refusal) = refusal {
            eprintln!("warning: {refusal}; decoding on the GPU");
        } else if let Ok(npu) = Npu::open(npu::Backend::FastRpc) {
            // An Adreno reads in place only the pages of FastRPC's heap.
            decoder.load(&*npu.allocator())?;
        }
        decoder.check(Engine::Gpu)?;
        Ok((Some(Box::new(GpuDecoder::new(&gpu))), gpu.describe()))
    }

    /// An emulator is slower than the CPU itself, so it is used only when named.
    fn npu(&self) -> Result<Option<Npu>> {
        let wanted = self.decode_on.engine();
        if wanted.is_some_and(|engine| engine != Engine::Npu) {
            return Ok(None);
        }
        let npu = Npu::open(self.npu)?;
        let is_named = wanted.is_some() || self.npu != npu::Backend::Auto;
        Ok((is_named || npu.backend() == npu::Backend::FastRpc).then_some(npu))
    }

    /// Likewise OpenCL on the CPU.
    fn gpu(&self) -> Result<Option<Gpu>> {
        let wanted = self.decode_on.engine();
        if wanted.is_some_and(|engine| engine != Engine::Gpu) {
            return Ok(None);
        }
        let mut options = heterovdiff::host::gpu::Options::default();
        options.device = self.gpu.clone().or(options.device);
        let is_named = wanted.is_some() || self.gpu.as_ref().is_some_and(|name| name != "none");
        let is_used = is_named || options.launcher().is_ok_and(|found| found.device().is_gpu);
        Ok(is_used.then(|| Gpu::open(&options)).transpose()?)
    }
}
