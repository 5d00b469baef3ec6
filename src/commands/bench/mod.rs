//! `heterovdiff bench`.

mod decode;
mod generate;
mod gpu;
mod npu;
mod seeded;
mod sparsity;
mod stream;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    target: Target,
}

#[derive(clap::Subcommand)]
#[allow(clippy::large_enum_variant, reason = "one value exists per process")]
enum Target {
    /// The GPU's kernels beside its dp4a ceiling
    Gpu(gpu::Args),
    /// The NPU's rates and kernels beside the published and modelled ones
    Npu(npu::Args),
    /// The five ways to spread a stream of videos over both engines
    Stream(stream::Args),
    /// The video decoder on the GPU beside its dp4a ceiling
    Decode(decode::Args),
    /// The period of `generate` on the GPU beside its kernels' time
    Generate(generate::Args),
}

pub fn run(args: Args) -> anyhow::Result<()> {
    match args.target {
        Target::Gpu(args) => gpu::run(args),
        Target::Npu(args) => npu::run(args),
        Target::Stream(args) => stream::run(args),
        Target::Decode(args) => decode::run(args),
        Target::Generate(args) => generate::run(args),
    }
}
