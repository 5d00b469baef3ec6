//! `heterovdiff decode`.

use std::{path::PathBuf, time::Instant};

use anyhow::{Result, bail};
use heterovdiff::Precision;
use heterovdiff::decoding::{self, VideoDecoder};
use heterovdiff::host::decoder::{Backend, GpuDecoder, NpuDecoder};
use heterovdiff::host::gpu::{Gpu, cancellable};
use heterovdiff::host::npu::{
    Backend::{Auto, FastRpc},
    Npu,
};
use heterovdiff::host::{self, Arena, Engine, Error};
use heterovdiff::wan::decoder::Decoder;
use heterovdiff::wan::{LatentScale, Model, SavedLatent, Sources};
use heterovdiff_video::VideoWriter;

use crate::cli::engines::{DecodeOn, GpuFlag, NpuFlag, warn};
use crate::cli::interrupt::{self, Interruptible};
use crate::cli::recipe::{Decoding, Recipe, RecipeFlag, Stored};
use crate::cli::{model::progress_bar, overwrite::check_video};

const TICKS: usize = 1000;

#[derive(clap::Args)]
pub struct Args {
    /// A checkpoint (folder, safetensors file or Hub repository), or MODEL.hvd
    #[arg(long, value_name = "MODEL", required_unless_present_any = ["vae", "taehv"])]
    model: Option<PathBuf>,
    /// The VAE, in place of the model's own: a file or a folder
    #[arg(long, value_name = "PATH", conflicts_with = "taehv")]
    vae: Option<PathBuf>,
    /// A latent from `generate --save-latent`, ComfyUI or another tool
    #[arg(long, value_name = "FILE.safetensors")]
    latent: PathBuf,
    /// The tensor's name [default: latent, latent_tensor, or the only one of a latent's shape]
    #[arg(long, value_name = "NAME")]
    tensor: Option<String>,
    /// Whether the latent has the VAE's mean and deviation yet [default: vae for ComfyUI's own, or
    /// else sampler]
    #[arg(long, value_name = "SCALE", value_enum)]
    latent_scale: Option<Scale>,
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
    #[command(flatten)]
    carried: RecipeFlag,
    /// Print the engine, the bands, the memory and the time as JSON
    #[arg(long)]
    json: bool,
    /// Print only warnings and errors
    #[arg(short, long)]
    quiet: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Scale {
    /// Not yet, as the sampler leaves it
    Sampler,
    /// Already, as the VAE takes it
    Vae,
}

pub fn run(args: Args) -> Result<()> {
    let scale = args.latent_scale.map(|scale| match scale {
        Scale::Sampler => LatentScale::Sampler,
        Scale::Vae => LatentScale::Vae,
    });
    let saved = SavedLatent::read(&args.latent, args.tensor.as_deref(), scale)?;
    let (clip, mut latent) = (saved.clip, saved.values);
    let spec = decoding::spec(clip, args.fps);
    check_video(&args.output, spec, &args.inputs())?;
    let decoder = VideoDecoder::of(args.decoder()?, clip, args.decoding.memory);
    warn(saved.warning.iter().chain(decoder.network().warnings()));
    if saved.scale == LatentScale::Vae {
        decoder.network().normalise(&mut latent);
    }
    if let Some(engine) = args.decode_on.engine() {
        decoder.check(engine)?;
    }
    // From here on a signal must not leave the half-written file.
    interrupt::catch();
    let recipe = if saved.is_own {
        args.recipe(&decoder)?
    } else {
        None
    };
    let mut engines = Engines::new(&args)?;
    let mut engine = engines.next().expect("there is the named one, or the CPU");
    let (video, device, started) = loop {
        // Each engine starts a new file, so that the video is one engine's.
        let recipe = recipe.as_ref().map(|(latent, decoding)| {
            latent.decoded(decoding.at(engines.npu_precision()).on(engine))
        });
        let mut video = args.carried.writer(&args.output, spec, recipe.as_slice())?;
        let opened = engines.open(engine, &decoder);
        let is_open = opened.is_ok();
        let attempt = opened.and_then(|(backend, device)| {
            let started = Instant::now();
            args.decode(&decoder, backend, &device, &latent, &mut video)?;
            Ok((video, device, started))
        });
        let error = match attempt {
            Ok(done) => break done,
            Err(error @ (Error::Cancelled | Error::Caller(_))) => return Err(error.into()),
            Err(_) if interrupt::is_interrupted() => return Err(Error::Cancelled.into()),
            Err(error) if engine == Engine::Cpu => return Err(error.into()),
            Err(error) => error,
        };
        // A named engine is replaced only once it has begun the work.
        let has_begun = is_open && !matches!(error, Error::Invalid(_));
        if args.decode_on.engine() == Some(engine) && !has_begun {
            bail!("{error}; the CPU may yet decode it, with --decode-on cpu");
        }
        engine = engines.next().expect("the CPU is the last");
        eprintln!("warning: {error}; decoding on the {engine}");
    };
    let plan = decoder.plan(engine)?;
    video.finish()?;
    if args.json {
        let report = serde_json::json!({
            "output": args.output.to_string_lossy(),
            "frames": spec.frames,
            "width": spec.width,
            "height": spec.height,
            "decode_on": engine,
            "device": device,
            "npu_precision": engines.npu_precision().filter(|_| engine == Engine::Npu).map(|used| used.to_string()),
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

    /// The latent's, if it has one, and what this decode adds to it.
    fn recipe(&self, decoder: &VideoDecoder) -> Result<Option<(Recipe, Decoding)>> {
        let Ok(Some(Stored::Video(latent))) = Stored::read(&self.latent) else {
            return Ok(None);
        };
        let decoding = Decoding::new(decoder, self.decoding.memory, self.fps)?;
        Ok(Some((*latent, decoding)))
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

    /// Releases `backend` at the end, so that its memory does not count against another engine's.
    fn decode(
        &self,
        decoder: &VideoDecoder,
        mut backend: Option<Box<dyn Backend>>,
        device: &str,
        latent: &[f32],
        video: &mut VideoWriter,
    ) -> host::Result<()> {
        let engine = backend.as_ref().map_or(Engine::Cpu, |b| b.engine());
        let bar = progress_bar("decoding", TICKS);
        if self.quiet {
            bar.finish_and_clear();
        } else {
            bar.suspend(|| eprintln!("{engine}: {device}"));
        }
        let mut backend = backend.as_deref_mut();
        let outcome = decoder.decode(
            backend.as_deref_mut().map(|backend| backend as _),
            latent,
            &Interruptible,
            &mut |frame| video.push(frame).map_err(Error::caller),
            &mut |share| bar.set_position((share * TICKS as f64) as u64),
        );
        backend.into_iter().for_each(Backend::release);
        outcome
    }
}

/// The engines to try in turn: the named one, and then a real NPU, a real GPU and the CPU. An emulated
/// engine is slower than the CPU itself, so it is among them only when `--npu` or `--gpu` names it.
struct Engines<'a> {
    args: &'a Args,
    left: std::vec::IntoIter<Engine>,
    /// The session, or why it did not open.
    npu: Option<host::Result<Npu>>,
}

impl<'a> Engines<'a> {
    fn new(args: &'a Args) -> host::Result<Self> {
        let named = args.decode_on.engine();
        let mut left = vec![Engine::Npu, Engine::Gpu, Engine::Cpu];
        left.sort_by_key(|&engine| Some(engine) != named);
        let wants_npu = named.map_or(args.npu.device.backend != Auto, |one| one == Engine::Npu);
        let npu = match named {
            Some(Engine::Cpu) => None,
            _ if wants_npu => match args.npu.open() {
                Err(error @ Error::Unavailable { .. }) => return Err(error),
                opened => Some(opened),
            },
            _ => Some(args.npu.open_on(FastRpc)),
        };
        if let Some(Err(Error::Unavailable { .. })) = npu {
            left.retain(|&engine| engine != Engine::Npu);
        }
        let left = left.into_iter();
        Ok(Self { args, left, npu })
    }

    fn npu_precision(&self) -> Option<Precision> {
        Some(self.npu.as_ref()?.as_ref().ok()?.precision())
    }

    fn next(&mut self) -> Option<Engine> {
        let Args { gpu, decode_on, .. } = self.args;
        let is_real = || (gpu.options().launcher()).is_ok_and(|found| found.device().is_gpu);
        let is_named = gpu.is_named() || decode_on.engine() == Some(Engine::Gpu);
        (self.left).find(|&engine| engine != Engine::Gpu || is_named || is_real())
    }

    /// The kernels of `engine`, which are none for the CPU, and what to call it.
    fn open(
        &mut self,
        engine: Engine,
        decoder: &VideoDecoder,
    ) -> host::Result<(Option<Box<dyn Backend>>, String)> {
        if engine == Engine::Npu {
            let npu = self.npu.take().expect("the NPU is tried once")?;
            self.npu = Some(Ok(npu.clone()));
            let mut backend = NpuDecoder::new(&npu, Arena::new(npu.allocator()));
            decoder.rehearse(Some(&mut backend))?;
            return Ok((Some(Box::new(backend)), npu.describe()));
        }
        decoder.check(engine)?;
        if engine == Engine::Cpu {
            return Ok((None, "FP32".into()));
        }
        let options = self.args.gpu.options();
        let gpu = cancellable(&interrupt::is_interrupted, || Gpu::open(&options))?;
        // An Adreno reads in place only the pages of FastRPC's heap.
        if let Some(Ok(npu)) = &self.npu {
            // If that has no room, the decode loads them elsewhere.
            let _ = decoder.load(&*npu.allocator());
        }
        let mut backend = GpuDecoder::new(&gpu);
        cancellable(&interrupt::is_interrupted, || {
            decoder.rehearse(Some(&mut backend))
        })?;
        Ok((Some(Box::new(backend)), gpu.describe()))
    }
}
