//! The flags that choose the engines.

use clap::builder::{PossibleValuesParser, TypedValueParser};
use heterovdiff::{Options, host::npu::Backend};

/// Which NPU and which GPU.
#[derive(clap::Args)]
#[command(next_help_heading = "Engines")]
pub struct Engines {
    /// The NPU, or what stands in for it; auto is FastRPC on a phone and the model elsewhere
    #[arg(long, default_value = "auto", value_parser = backends())]
    npu: Backend,
    #[command(flatten)]
    pub gpu: GpuFlags,
}

/// The GPU and its arithmetic.
#[derive(clap::Args)]
pub struct GpuFlags {
    /// A part of the OpenCL device's name, as `doctor` lists it, or none [env: HETEROVDIFF_GPU]
    #[arg(long, value_name = "DEVICE")]
    gpu: Option<String>,
    /// Quantise the GPU's activations with the scales that `calibrate` stored
    #[arg(long)]
    static_scales: bool,
    /// Blocks of the stack in which the GPU keeps attention probabilities in floating point
    #[arg(long, value_name = "N,...", value_delimiter = ',')]
    float_blocks: Vec<usize>,
}

/// The values of `--npu`.
pub fn backends() -> impl TypedValueParser<Value = Backend> {
    PossibleValuesParser::new(Backend::NAMES).try_map(|name| name.parse::<Backend>())
}

impl Engines {
    /// The library's form.
    pub fn options(&self) -> Options {
        let mut options = self.gpu.options();
        options.npu = self.npu;
        options
    }
}

impl GpuFlags {
    /// The library's form.
    pub fn options(&self) -> Options {
        let mut options = Options::default();
        if self.gpu.is_some() {
            options.gpu.device.clone_from(&self.gpu);
        }
        options.static_scales = self.static_scales;
        options.float_blocks.clone_from(&self.float_blocks);
        options
    }

    /// The same flags, for another process.
    pub fn to_args(&self) -> Vec<String> {
        let device = self.gpu.iter().map(|device| format!("--gpu={device}"));
        let scales = self.static_scales.then(|| "--static-scales".into());
        let blocks = self
            .float_blocks
            .iter()
            .map(|n| format!("--float-blocks={n}"));
        device.chain(scales).chain(blocks).collect()
    }
}
