//! A model that is not Wan, streamed across both engines: 4 steps over 5 blocks with heads of 64,
//! one expert, no patches, and a sampler of its own. It checks each result against FP64.
//!
//! Run it with `cargo run -p heterovdiff-host --example other_model`.

use heterovdiff_host::{
    Arena, Engine, Executor, Monitor, Result, Unwatched, Weights,
    gpu::{Gpu, GpuExecutor, Options},
    npu::{Backend, Npu},
    stream::{self, Extent, Schedule, Trajectory, Worker},
};
use heterovdiff_layout::{BlockLayout, BlockShape, Expert, PassInputs};
use heterovdiff_reference::{Rng, SyntheticPass, block::FloatBlock, bounds, metrics::relative_l2};

const SHAPE: BlockShape = BlockShape::new(2, 64, 160);
const STEPS: usize = 4;
const STACK: usize = 5;
const TOKENS: usize = 20;
const SAMPLES: usize = 3;

struct Model {
    blocks: Vec<FloatBlock>,
    /// Each step's modulation, rotary table and context.
    steps: Vec<SyntheticPass>,
}

impl Trajectory for Model {
    type Cache = ();

    fn extent(&self) -> Extent {
        let values = TOKENS * SHAPE.dim();
        Extent {
            passes: STEPS,
            detail_from: STEPS,
            stack: STACK,
            hidden: values,
            state: values,
        }
    }

    fn start(&self, sample: usize, state: &mut [f32]) -> Result<()> {
        let mut rng = Rng::new(sample as u64);
        state.fill_with(|| rng.gaussian());
        Ok(())
    }

    fn embed(&self, _step: usize, state: &[f32], hidden: &mut [f32]) -> Result<()> {
        hidden.copy_from_slice(state);
        Ok(())
    }

    fn inputs<'a>(&'a self, _sample: usize, step: usize, (): &'a mut ()) -> Result<PassInputs<'a>> {
        Ok(self.steps[step].inputs(Expert::Semantic))
    }

    fn update(&self, _step: usize, hidden: &[f32], state: &mut [f32]) -> Result<()> {
        for (value, predicted) in state.iter_mut().zip(hidden) {
            *value += (predicted - *value) / STEPS as f32;
        }
        Ok(())
    }
}

impl Model {
    /// The same sample with no engine.
    fn in_fp64(&self, sample: usize) -> Result<Vec<f32>> {
        let mut state = vec![0.0; self.extent().state];
        self.start(sample, &mut state)?;
        for (step, pass) in self.steps.iter().enumerate() {
            let forward = |hidden: Vec<f32>, block: &FloatBlock| {
                let output = block.forward(&pass.inputs(Expert::Semantic), &hidden);
                output.into_iter().map(|value| value as f32).collect()
            };
            self.update(
                step,
                &self.blocks.iter().fold(state.clone(), forward),
                &mut state,
            )?;
        }
        Ok(state)
    }
}

struct Checker<'a, E>(E, &'a Model);

impl<E: Executor> Worker for Checker<'_, E> {
    fn executor(&mut self) -> &mut dyn Executor {
        &mut self.0
    }

    fn decode(&mut self, sample: usize, state: &[f32], _: &dyn Monitor) -> Result<()> {
        let error = relative_l2(state, &self.1.in_fp64(sample)?);
        println!("sample {sample}: {:.2}% from FP64", 100.0 * error);
        assert!(error < bounds::LATENT_GPU);
        Ok(())
    }
}

fn main() -> Result<()> {
    let layout = BlockLayout::new(SHAPE)?;
    let model = Model {
        blocks: (0..STACK as u64)
            .map(|seed| FloatBlock::synthetic(&layout, seed))
            .collect(),
        steps: (0..STEPS as u64)
            .map(|seed| SyntheticPass::new(&SHAPE, TOKENS, 6, seed))
            .collect(),
    };

    let npu = Npu::open(Backend::Auto)?;
    let allocator = npu.allocator();
    let fill =
        |block: usize, region: &mut [u8]| Result::<()>::Ok(model.blocks[block].write(region)?);
    let weights = Weights::load(&*allocator, layout, STACK, fill)?;
    let gpu = GpuExecutor::new(&Gpu::open(&Options::default())?, weights.clone());
    let npu = npu.executor(weights, Arena::new(allocator.clone()))?;

    let schedule = Schedule::Pipeline {
        cut: 7,
        decode_on: Engine::Npu,
    };
    let workers: &mut [&mut dyn Worker] =
        &mut [&mut Checker(gpu, &model), &mut Checker(npu, &model)];
    let outcome = stream::run(&model, SAMPLES, schedule, workers, &*allocator, &Unwatched)?;
    if let Some(stop) = outcome.stop {
        return Err(stop.error);
    }
    assert!(
        outcome
            .record
            .videos
            .iter()
            .map(|sample| sample.cut())
            .eq([7; SAMPLES])
    );
    Ok(())
}
