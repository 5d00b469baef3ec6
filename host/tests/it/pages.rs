//! Both executors on one copy of the weights.

use heterovdiff_host::{
    Arena, Executor, Region, Unwatched, Weights,
    gpu::{Gpu, GpuExecutor, Options},
    npu::{Backend, Npu},
};
use heterovdiff_layout::{BlockLayout, BlockShape, Expert, Projection};
use heterovdiff_reference::{SyntheticPass, block::FloatBlock, bounds, metrics::update_error};

const SHAPE: BlockShape = BlockShape::new(1, 128, 224);

struct Both {
    weights: Weights,
    executors: [Box<dyn Executor>; 2],
    hidden: Region,
    pass: SyntheticPass,
}

impl Both {
    fn new(blocks: usize) -> Self {
        let (npu, layout) = (
            Npu::open(Backend::Model).unwrap(),
            BlockLayout::new(SHAPE).unwrap(),
        );
        let fill = |seed: usize, region: &mut [u8]| -> heterovdiff_host::Result<()> {
            Ok(FloatBlock::synthetic(&layout, seed as u64).write(region)?)
        };
        let weights = Weights::load(&*npu.allocator(), layout, blocks, fill).unwrap();
        let gpu = GpuExecutor::new(&Gpu::open(&Options::default()).unwrap(), weights.clone());
        let pass = SyntheticPass::new(&SHAPE, 42, 16, 1);
        Self {
            hidden: Region::new(&*npu.allocator(), "hidden", size_of_val(&pass.hidden[..]))
                .unwrap(),
            executors: [
                Box::new(gpu),
                Box::new(
                    npu.executor(weights.clone(), Arena::new(npu.allocator()))
                        .unwrap(),
                ),
            ],
            weights,
            pass,
        }
    }

    /// Runs from each edge to the next.
    fn run(&mut self, engine: usize, edges: &[usize]) -> Vec<f32> {
        self.hidden
            .write()
            .unwrap()
            .floats_mut()
            .copy_from_slice(&self.pass.hidden);
        let inputs = self.pass.inputs(Expert::Semantic);
        for edge in edges.windows(2) {
            self.executors[engine]
                .run_blocks(edge[0]..edge[1], &inputs, &self.hidden, &Unwatched)
                .unwrap();
        }
        self.hidden.read().unwrap().floats().to_vec()
    }
}

#[test]
fn one_write_to_the_weights_reaches_both_executors() {
    let mut both = Both::new(1);
    let before = [0, 1].map(|engine| both.run(engine, &[0, 1]));
    let mut changed = FloatBlock::synthetic(both.weights.layout(), 0);
    changed.matrix_mut(Projection::FfnDown).reverse();
    let region = &both.weights.blocks()[0];
    changed.write(&mut region.write().unwrap()).unwrap();

    let expected = changed.forward(&both.pass.inputs(Expert::Semantic), &both.pass.hidden);
    for (engine, before) in before.iter().enumerate() {
        let after = both.run(engine, &[0, 1]);
        let error = |found| update_error(&both.pass.hidden, found, &expected);
        assert!(
            error(&after) < bounds::BLOCK_UPDATE_GPU,
            "engine {engine} kept a copy"
        );
        assert!(error(before) > 5.0 * bounds::BLOCK_UPDATE_GPU);
    }
}

#[test]
fn splitting_a_range_changes_no_bit_on_either_engine() {
    let mut both = Both::new(3);
    for engine in 0..2 {
        let whole = both.run(engine, &[0, 3]);
        for split in 0..=3 {
            assert!(
                both.run(engine, &[0, split, 3]) == whole,
                "engine {engine} at {split}"
            );
        }
    }
}
