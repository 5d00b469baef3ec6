//! One module per subcommand: its arguments and its printing.

mod bench;
mod calibrate;
mod compare;
mod convert;
mod decode;
mod demo;
mod doctor;
mod encode;
mod generate;
mod gpu_process;
mod inspect;
mod plan;
mod selftest;

/// What to do.
#[derive(clap::Subcommand)]
#[allow(clippy::large_enum_variant, reason = "one value exists per process")]
pub enum Command {
    /// Make a few videos with the small built-in model
    Demo(demo::Args),
    /// Make videos from prompts or prompt embeddings
    Generate(generate::Args),
    /// Quantise a checkpoint into one MODEL.hvd file
    Convert(convert::Args),
    /// Turn a prompt into embeddings, so that a phone needs no text encoder
    Encode(encode::Args),
    /// Turn a saved latent into a video
    Decode(decode::Args),
    /// Place the cut between the GPU and the NPU from their rates
    Plan(plan::Args),
    /// Measure the kernels and the stream
    Bench(bench::Args),
    /// Store static activation scales in an artifact
    Calibrate(calibrate::Args),
    /// Measure each engine's error against FP32
    Compare(compare::Args),
    /// Describe and verify an artifact, or print a video's recipe
    Inspect(inspect::Args),
    /// Say which engines this machine has, and why one does not load
    Doctor(doctor::Args),
    /// Check the kernels against FP64 on the engines present
    Selftest(selftest::Args),
    /// Run the GPU's blocks for a `generate` in another process
    GpuProcess(gpu_process::Args),
}

impl Command {
    /// Runs the command.
    pub fn run(self) -> anyhow::Result<()> {
        crate::cli::interrupt::install()?;
        if self.computes_on_the_cpu()
            && let Some(cause) = heterovdiff_device::math::start_threads()
        {
            eprintln!(
                "warning: cannot start a thread for each core ({cause}), so the CPU's work runs on \
                 one; RAYON_NUM_THREADS asks for fewer"
            );
        }
        match self {
            Self::Demo(args) => demo::run(args),
            Self::Generate(args) => generate::run(args),
            Self::Convert(args) => convert::run(args),
            Self::Encode(args) => encode::run(args),
            Self::Decode(args) => decode::run(args),
            Self::Plan(args) => plan::run(args),
            Self::Bench(args) => bench::run(args),
            Self::Calibrate(args) => calibrate::run(args),
            Self::Compare(args) => compare::run(args),
            Self::Inspect(args) => inspect::run(args),
            Self::Doctor(args) => doctor::run(args),
            Self::Selftest(args) => selftest::run(args),
            Self::GpuProcess(args) => gpu_process::run(args),
        }
    }

    const fn computes_on_the_cpu(&self) -> bool {
        !matches!(self, Self::Plan(_) | Self::Doctor(_) | Self::GpuProcess(_))
    }
}
