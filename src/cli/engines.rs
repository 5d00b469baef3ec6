//! The flags that choose the engines.

use clap::builder::{PossibleValuesParser, TypedValueParser};
use heterovdiff::host::npu::{Backend, Npu};
use heterovdiff::host::{self, Engine, gpu};
use heterovdiff::{Options, Precision};

/// Which NPU and which GPU.
#[derive(clap::Args)]
#[command(next_help_heading = "Engines")]
pub struct EngineFlags {
    #[command(flatten)]
    pub npu: NpuFlag,
    #[command(flatten)]
    pub gpu: GpuSettings,
}

/// The GPU and its arithmetic.
#[derive(clap::Args)]
pub struct GpuSettings {
    #[command(flatten)]
    device: GpuFlag,
    /// Quantise the GPU's activations with the scales that `calibrate` stored
    #[arg(long)]
    pub static_scales: bool,
    /// Blocks of the stack in which the GPU does all of self-attention in FP32
    #[arg(long, value_name = "N,...", value_delimiter = ',')]
    pub float_blocks: Vec<usize>,
}

/// `--npu`.
#[derive(clap::Args)]
pub struct NpuBackendFlag {
    /// The NPU, or what stands in for it; auto is FastRPC on a phone and the instruction model elsewhere
    #[arg(id = "npu", long, value_name = "NPU", default_value = "auto", value_parser = backends())]
    pub backend: Backend,
}

/// `--npu` and `--npu-precision`.
#[derive(clap::Args)]
pub struct NpuFlag {
    #[command(flatten)]
    pub device: NpuBackendFlag,
    /// The NPU's arithmetic: f16 is the paper's, int16 is faster within the same bounds, and int8 is faster still within the GPU's
    #[arg(id = "npu_precision", long = "npu-precision", value_name = "PRECISION")]
    #[arg(default_value_t, value_parser = precisions())]
    pub precision: Precision,
}

impl NpuFlag {
    pub fn open(&self) -> host::Result<Npu> {
        self.open_on(self.device.backend)
    }

    /// Warns if the chip keeps to FP16.
    pub fn open_on(&self, backend: Backend) -> host::Result<Npu> {
        Npu::open_at(backend, self.precision).inspect(|npu| warn(npu.precision_note().as_ref()))
    }
}

/// Prints a note on the NPU's precision, if there is one.
pub fn warn<'a>(notes: impl IntoIterator<Item = &'a String>) {
    for note in notes {
        eprintln!("warning: {note}");
    }
}

/// `--gpu`.
#[derive(clap::Args)]
pub struct GpuFlag {
    /// A part of the OpenCL device's name, as `doctor` lists it, or none [env: HETEROVDIFF_GPU]
    #[arg(long, value_name = "DEVICE")]
    pub gpu: Option<String>,
}

impl GpuFlag {
    /// Whether it asks for a device.
    pub fn is_named(&self) -> bool {
        self.gpu.as_ref().is_some_and(|name| name != "none")
    }

    /// The library's form.
    pub fn options(&self) -> gpu::Options {
        let mut options = gpu::Options::default();
        options.device = self.gpu.clone().or(options.device);
        options
    }
}

/// `--decode-on`.
#[derive(Clone, Copy, Default, clap::ValueEnum)]
pub enum DecodeOn {
    #[default]
    Auto,
    Npu,
    Gpu,
    Cpu,
}

impl DecodeOn {
    /// The engine, unless it is left to choose.
    pub fn engine(self) -> Option<Engine> {
        match self {
            Self::Auto => None,
            Self::Npu => Some(Engine::Npu),
            Self::Gpu => Some(Engine::Gpu),
            Self::Cpu => Some(Engine::Cpu),
        }
    }
}

impl From<Engine> for DecodeOn {
    fn from(engine: Engine) -> Self {
        match engine {
            Engine::Npu => Self::Npu,
            Engine::Gpu => Self::Gpu,
            Engine::Cpu => Self::Cpu,
        }
    }
}

/// The values of `--npu`.
pub fn backends() -> impl TypedValueParser<Value = Backend> {
    PossibleValuesParser::new(Backend::NAMES).try_map(|name| name.parse::<Backend>())
}

/// The values of `--npu-precision`.
pub fn precisions() -> impl TypedValueParser<Value = Precision> {
    PossibleValuesParser::new(Precision::NAMES).try_map(|name| name.parse::<Precision>())
}

impl EngineFlags {
    /// The library's form.
    pub fn options(&self) -> Options {
        let mut options = self.gpu.options();
        options.npu = self.npu.device.backend;
        options.npu_precision = self.npu.precision;
        options
    }
}

impl GpuSettings {
    /// The library's form.
    pub fn options(&self) -> Options {
        let mut options = Options::default();
        options.gpu = self.device.options();
        options.static_scales = self.static_scales;
        options.float_blocks.clone_from(&self.float_blocks);
        options
    }

    /// The same flags, for another process.
    pub fn to_args(&self) -> Vec<String> {
        let device = self.device.gpu.iter().map(|name| format!("--gpu={name}"));
        let scales = self.static_scales.then(|| "--static-scales".into());
        let blocks = self
            .float_blocks
            .iter()
            .map(|n| format!("--float-blocks={n}"));
        device.chain(scales).chain(blocks).collect()
    }
}
