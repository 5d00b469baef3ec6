//! Programs as the release's users wrote them, with the release's error bounds. The examples in
//! `released/examples.sha256` add a caller's own OpenCL and a caller's own stream.

use std::sync::{Arc, Mutex};

use adreno_kernels::launcher::{Device, Launcher};
use clap::Parser;
use half::f16;
use heterovdiff::decoding::{self, VideoDecoder};
use heterovdiff::host::gpu::{self, Gpu, GpuExecutor};
use heterovdiff::host::npu::{Backend, Npu};
use heterovdiff::host::{self, Arena, Engine, Executor, Region, Unwatched, Weights};
use heterovdiff::wan::{self, Clip, Embeddings, EmbeddingsFile, Fp32Block, Model, Sampling};
use heterovdiff::{Denoised, Job, Options, Pipeline, Placement, Videos};
use heterovdiff_layout::QuantMatrix;
use heterovdiff_layout::{BlockLayout, BlockShape, BlockWeights, Context, Expert, PassInputs};
use heterovdiff_reference::attention::{Problem, Shape};
use heterovdiff_reference::metrics::{relative_l1, relative_l2, update_error};
use heterovdiff_reference::{SyntheticPass, block::FloatBlock, ops};
use hexagon_ops::attention::{self, Heads, Inputs};
use hexagon_ops::{Grid, GridMut, Serial, block, gemm};
use hvx_hmx_sys::model::Vtcm;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

const SHAPE: BlockShape = BlockShape {
    heads: 2,
    head_dim: 64,
    ffn: 160,
    eps: 1e-6,
    ranks: [[0; 10], [32; 10]],
};
const TOKENS: usize = 45;
const CONTEXT_ROWS: usize = 9;

/// Has `run` update a hidden state by one block, whose region it is given, and compares with FP64.
fn check_block(
    bound: f64,
    run: impl FnOnce(&BlockLayout, &[u8], &PassInputs<'_>, &mut [f32]) -> Result,
) -> Result {
    let layout = BlockLayout::new(SHAPE)?;
    let floats = FloatBlock::synthetic(&layout, 1);
    let mut region = vec![0_u32; layout.bytes() / 4];
    floats.write(bytemuck::cast_slice_mut(&mut region))?;
    let inputs = SyntheticPass::new(&SHAPE, TOKENS, CONTEXT_ROWS, 2);
    let pass = PassInputs {
        tokens: TOKENS,
        expert: Expert::Detail,
        modulation: &inputs.modulation,
        rope: &inputs.rope,
        context: Context {
            rows: &inputs.context,
            last_row_count: 500,
        },
    };
    let mut hidden = inputs.hidden.clone();
    run(&layout, bytemuck::cast_slice(&region), &pass, &mut hidden)?;
    let expected = floats.forward(&pass, &inputs.hidden);
    let error = update_error(&inputs.hidden, &hidden, &expected);
    assert!(error <= bound, "{error}");
    Ok(())
}

fn gpu_options() -> gpu::Options {
    let mut options = gpu::Options::default();
    options.cache = Some(env!("CARGO_TARGET_TMPDIR").into());
    options
}

#[test]
fn a_projection_and_attention_run_on_the_instruction_model() -> Result {
    let mut vtcm = Vtcm::new(4 << 20);
    let (mut vtcm, scratch) = (vtcm.lock(), &mut vec![0; 1 << 20]);
    let npu = &mut hexagon_ops::Npu::new(&mut vtcm, &Serial);
    let weights = QuantMatrix {
        inputs: 128,
        outputs: 64,
        tiles: &Vec::from_iter((0..128 * 64).map(|at| (at % 251 - 125) as i8)),
        scales: &[0.001; 64],
    };
    let input = SyntheticPass::new(&SHAPE, TOKENS, CONTEXT_ROWS, 2).hidden;
    let [mut projected, mut output] = [[f16::ZERO; TOKENS * 64]; 2];
    let (from, to) = (Grid::dense(&input, 128), GridMut::dense(&mut projected, 64));
    gemm::row_major(npu, from, &gemm::Linear::new(weights)?, to, scratch)?;
    let expected = ops::matmul(&input, &ops::dequantise(&weights), 128);
    assert!(relative_l2(&projected, &expected) <= 0.002);

    let (from, to) = (Grid::dense(&projected, 64), GridMut::dense(&mut output, 64));
    let heads = Heads::new(1, 64, TOKENS, TOKENS);
    attention::forward(npu, &heads, Inputs::new(from, from, from), to, scratch)?;
    let [q, k, v] = [projected; 3].map(Vec::from);
    let expected = Problem::unmasked(Shape::new(TOKENS, TOKENS, 1, 64), q, k, v).expected();
    assert!(relative_l1(&output, &expected) <= 0.01);
    Ok(())
}

#[test]
fn a_block_runs_on_the_instruction_model() -> Result {
    check_block(0.02, |layout, region, pass, hidden| {
        let (weights, mut vtcm) = (BlockWeights::new(layout, region)?, Vtcm::new(4 << 20));
        let mut vtcm = vtcm.lock();
        let npu = &mut hexagon_ops::Npu::new(&mut vtcm, &Serial);
        let scratch = &mut vec![0; block::range_scratch_bytes(&SHAPE, TOKENS, CONTEXT_ROWS)];
        let mut by_parts = hidden.to_vec();
        block::run_blocks(npu, [weights], pass, hidden, scratch)?;

        let cache = &mut vec![0; block::context_bytes(&SHAPE, CONTEXT_ROWS)];
        let scratch = &mut scratch[..block::scratch_bytes(&SHAPE, TOKENS, CONTEXT_ROWS)];
        block::project_context(npu, &weights, pass, cache, scratch)?;
        block::forward(npu, &weights, pass, cache, &mut by_parts, scratch)?;
        assert_eq!(by_parts, hidden);

        let refusal = block::run_blocks(npu, [weights], pass, &mut by_parts, &mut []);
        assert!(matches!(
            refusal,
            Err(hexagon_ops::Error::Scratch { found: 0, .. })
        ));
        Ok(())
    })
}

#[test]
fn a_blocks_plan_runs_on_the_buffers_that_it_documents() -> Result {
    check_block(0.04, |layout, region, pass, hidden| {
        let device = Device::all()?.remove(0);
        let mut launcher = Launcher::new(device)?.with_cache(env!("CARGO_TARGET_TMPDIR"));
        let plan = adreno_kernels::Block::new(layout, pass).plan(&launcher.likely_kernels())?;
        let halves: Vec<f16> = hidden.iter().copied().map(f16::from_f32).collect();
        let state = launcher.upload(&halves)?;
        let buffers = [
            ("weights", &launcher.upload(region)?),
            ("hidden", &state),
            ("modulation", &launcher.upload(pass.modulation)?),
            ("rope", &launcher.upload(pass.rope)?),
            ("context", &launcher.upload(pass.context.rows)?),
        ];
        launcher.run(&plan, &buffers)?;
        for (value, half) in hidden.iter_mut().zip(launcher.download::<f16>(&state)?) {
            *value = half.to_f32();
        }
        Ok(())
    })
}

#[test]
fn a_block_runs_in_fp32() -> Result {
    check_block(0.02, |layout, region, pass, hidden| {
        Ok(Fp32Block::dequantised(BlockWeights::new(layout, region)?)?.run(pass, hidden)?)
    })
}

#[test]
fn each_executor_runs_a_block() -> Result {
    let npu = Npu::open(Backend::Model)?;
    let allocator = npu.allocator();
    for (engine, bound) in [(Engine::Npu, 0.02), (Engine::Gpu, 0.04)] {
        check_block(bound, |layout, region, pass, hidden| {
            let weights = Weights::load(&*allocator, *layout, 1, |_, pages| {
                pages[..region.len()].copy_from_slice(region);
                host::Result::<()>::Ok(())
            })?;
            let mut executor: Box<dyn Executor> = match engine {
                Engine::Npu => Box::new(npu.executor(weights, Arena::new(allocator.clone()))?),
                _ => Box::new(GpuExecutor::new(&Gpu::open(&gpu_options())?, weights)),
            };
            let state = Region::new(&*allocator, "hidden", size_of_val(hidden))?;
            state.write()?.copy_from_slice(bytemuck::cast_slice(hidden));
            executor.run_blocks(0..1, pass, &state, &Unwatched)?;
            hidden.copy_from_slice(bytemuck::cast_slice(&state.read()?));
            assert_eq!(executor.engine(), engine);
            Ok(())
        })?;
    }
    Ok(())
}

/// A user's own command, which borrows flags from the library.
#[derive(Parser)]
struct Flags {
    #[arg(long, value_enum)]
    schedule: Placement,
    #[command(flatten)]
    decoding: decoding::Options,
}

/// The golden set's video, and how many of its frames have arrived.
struct GoldenVideo {
    prompt: Embeddings,
    clip: Clip,
    latent: Vec<f32>,
    frames: Mutex<usize>,
}

impl Videos for GoldenVideo {
    fn count(&self) -> usize {
        1
    }

    fn prompt(&self, _video: usize) -> host::Result<Embeddings> {
        Ok(self.prompt.clone())
    }

    fn noise(&self, _video: usize) -> host::Result<Vec<f32>> {
        Ok(self.clip.noise(7))
    }

    fn finish(&self, _video: usize, denoised: Denoised<'_>) -> host::Result<()> {
        assert!(relative_l2(denoised.latent(), &self.latent) < 0.025);
        denoised.decode(|_| {
            *self.frames.lock().unwrap() += 1;
            Ok(())
        })
    }
}

#[test]
fn the_pipeline_makes_the_golden_video_across_both_engines() -> Result {
    let flags = Flags::try_parse_from(["user", "--schedule=pipeline", "--memory=1G"])?;
    assert_eq!(flags.decoding.memory, Some(1 << 30));
    let model = Arc::new(Model::open("../golden/small/DCM_WAN")?);
    let expected = "../golden/small/expected.safetensors";
    let (clip, latent) = wan::read_latent(expected, "step5.latent")?;
    let video = GoldenVideo {
        prompt: EmbeddingsFile::open(expected)?.read(0)?,
        clip,
        latent,
        frames: Mutex::new(0),
    };

    let decoder = VideoDecoder::new(&model, clip, &flags.decoding)?;
    let mut job = Job::new(clip, model.schedule(&Sampling::default())?);
    (job.placement, job.cut, job.decoder) = (flags.schedule, Some(5), Some(&decoder));
    let mut options = Options::default();
    options.gpu = gpu_options();
    let report = Pipeline::new(model, &options).run(&job, &video, &Unwatched)?;
    assert!(report.stop.is_none(), "{:?}", report.stop);
    assert_eq!(report.record.videos[0].cut(), 5);
    assert_eq!(video.frames.into_inner()?, clip.frames());
    Ok(())
}
