//! The GPU executor, on the best OpenCL device.

mod fake_adreno;

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex};
use std::{fs, ops::Range, path::Path};

use heterovdiff_host::gpu::{Gpu, GpuExecutor, Options, Scales};
use heterovdiff_host::{Engine, Error, Executor, Memfd, Monitor, Region, Unwatched, Weights};
use heterovdiff_layout::{BlockLayout, BlockShape, BlockVector, Expert, Projection};
use heterovdiff_reference::block::FloatBlock;
use heterovdiff_reference::metrics::update_error;
use heterovdiff_reference::{SyntheticPass, bounds};

static GPU: LazyLock<Gpu> = LazyLock::new(|| Gpu::open(&Options::default()).unwrap());

struct Stack {
    floats: Vec<FloatBlock>,
    pass: SyntheticPass,
}

impl Stack {
    fn new(shape: BlockShape, blocks: u64, tokens: usize) -> Self {
        let layout = BlockLayout::new(shape).unwrap();
        let floats = (0..blocks)
            .map(|seed| FloatBlock::synthetic(&layout, seed))
            .collect();
        Self {
            floats,
            pass: SyntheticPass::new(&shape, tokens, 9, 7),
        }
    }

    fn small(blocks: u64) -> Self {
        Self::new(
            BlockShape::new(2, 128, 224).with_detail_rank(32),
            blocks,
            77,
        )
    }

    fn weights(&self) -> Weights {
        let layout = BlockLayout::new(*self.floats[0].shape()).unwrap();
        Weights::load(&Memfd, layout, self.floats.len(), |block, region| {
            self.floats[block].write(region).map_err(Error::from)
        })
        .unwrap()
    }

    fn executor(&self) -> GpuExecutor {
        GpuExecutor::new(&GPU, self.weights())
    }

    /// Runs the ranges in turn, from the pass's hidden state.
    fn run(
        &self,
        executor: &mut GpuExecutor,
        expert: Expert,
        ranges: &[Range<usize>],
        monitor: &dyn Monitor,
    ) -> Result<Vec<f32>, Error> {
        let hidden = Region::new(&Memfd, "hidden", size_of_val(&*self.pass.hidden))?;
        hidden
            .write()?
            .floats_mut()
            .copy_from_slice(&self.pass.hidden);
        for range in ranges {
            executor.run_blocks(range.clone(), &self.pass.inputs(expert), &hidden, monitor)?;
        }
        Ok(hidden.read()?.floats().to_vec())
    }

    fn all(&self, executor: &mut GpuExecutor, expert: Expert) -> Result<Vec<f32>, Error> {
        self.run(
            executor,
            expert,
            std::slice::from_ref(&(0..self.floats.len())),
            &Unwatched,
        )
    }

    /// The error of a stack of one block.
    fn error(&self, executor: &mut GpuExecutor, expert: Expert) -> f64 {
        let expected = self.floats[0].forward(&self.pass.inputs(expert), &self.pass.hidden);
        update_error(
            &self.pass.hidden,
            &self.all(executor, expert).unwrap(),
            &expected,
        )
    }
}

#[test]
fn a_block_matches_fp64_with_an_adapter_on_any_matrix() {
    let mut shape = BlockShape::new(2, 128, 224).with_detail_rank(64);
    shape.ranks[Expert::Semantic as usize][Projection::FfnUp as usize..].fill(32);
    for tokens in [1, 77] {
        let stack = Stack::new(shape, 1, tokens);
        for expert in Expert::ALL {
            let error = stack.error(&mut stack.executor(), expert);
            assert!(
                error <= bounds::BLOCK_UPDATE_GPU,
                "{tokens} tokens, {expert:?}: {error}"
            );
        }
    }
}

#[test]
fn splitting_a_range_changes_no_bit() {
    let stack = Stack::small(3);
    let mut executor = stack.executor();
    let whole = stack.all(&mut executor, Expert::Detail).unwrap();
    for cut in 0..=3 {
        assert_eq!(
            stack
                .run(&mut executor, Expert::Detail, &[0..cut, cut..3], &Unwatched)
                .unwrap(),
            whole
        );
    }
    let untouched = stack
        .run(&mut executor, Expert::Detail, &[1..1, 3..3], &Unwatched)
        .unwrap();
    assert_eq!(untouched, stack.pass.hidden);
}

#[test]
fn the_float_route_applies_only_to_its_blocks() {
    let stack = Stack::small(2);
    let (mut plain, mut mixed) = (
        stack.executor(),
        stack.executor().with_float_blocks([1]).unwrap(),
    );
    let mut same = |ranges: &[Range<usize>]| {
        let [plain, mixed] = [&mut plain, &mut mixed].map(|executor| {
            stack
                .run(executor, Expert::Semantic, ranges, &Unwatched)
                .unwrap()
        });
        plain == mixed
    };
    assert!(same(&[0..1, 1..1]) && !same(&[0..1, 1..2]));
    assert!(stack.executor().with_float_blocks([2]).is_err());

    let stack = Stack::small(1);
    let error = stack.error(
        &mut stack.executor().with_float_blocks([0]).unwrap(),
        Expert::Detail,
    );
    assert!(error <= bounds::BLOCK_UPDATE_GPU, "{error}");
}

#[test]
fn static_scales_are_used_and_must_exist() {
    let stack = Stack::small(1);
    let refusal = stack.executor().with_scales(Scales::Static).err().unwrap();
    assert!(refusal.to_string().contains("calibrate"), "{refusal}");
    let error_with = |step: f32| {
        let weights = stack.weights();
        let place = weights.layout().vector(BlockVector::StaticScales);
        weights.blocks()[0].write().unwrap()[place]
            .copy_from_slice(bytemuck::bytes_of(&[step; 10]));
        stack.error(
            &mut GpuExecutor::new(&GPU, weights)
                .with_scales(Scales::Static)
                .unwrap(),
            Expert::Detail,
        )
    };
    assert!(error_with(6.0 / 127.0) <= bounds::BLOCK_UPDATE_GPU);
    assert!(
        error_with(0.5 / 127.0) > 0.2,
        "a step that saturates must show"
    );
}

#[test]
fn an_overflow_names_its_block() {
    for projection in [
        Projection::SelfV,
        Projection::SelfOut,
        Projection::CrossQ,
        Projection::FfnUp,
        Projection::FfnDown,
    ] {
        let mut stack = Stack::small(3);
        stack.floats[1]
            .vector_mut(BlockVector::Bias(projection))
            .fill(1e6);
        let outcome = stack.all(&mut stack.executor(), Expert::Semantic);
        assert!(
            matches!(
                outcome,
                Err(Error::NotFinite {
                    engine: Engine::Gpu,
                    block: 1
                })
            ),
            "{projection:?}"
        );
    }
}

#[test]
fn an_input_that_is_not_finite_is_an_error_and_leaves_the_executor_usable() {
    let clean = Stack::small(1);
    let mut executor = clean.executor();
    let expected = clean.all(&mut executor, Expert::Detail).unwrap();
    for (input, bad) in [
        (0, f32::NAN),
        (0, 70_000.0),
        (1, f32::NAN),
        (2, f32::NAN),
        (3, f32::INFINITY),
    ] {
        let mut stack = Stack::small(1);
        let SyntheticPass {
            hidden,
            modulation,
            rope,
            context,
            ..
        } = &mut stack.pass;
        [hidden, modulation, rope, context][input][5] = bad;
        let outcome = stack.all(&mut executor, Expert::Detail);
        assert!(
            matches!(outcome, Err(Error::NotFinite { block: 0, .. })),
            "{bad} in input {input}"
        );
    }
    assert_eq!(clean.all(&mut executor, Expert::Detail).unwrap(), expected);
}

#[test]
fn a_cancellation_stops_inside_a_block() {
    #[derive(Default)]
    struct Impatient {
        done: Mutex<Vec<usize>>,
        asked_since: AtomicUsize,
    }
    impl Monitor for Impatient {
        fn block_done(&self, block: usize) {
            self.done.lock().unwrap().push(block);
        }
        fn is_cancelled(&self) -> bool {
            self.done.lock().unwrap().len() == 2 && self.asked_since.fetch_add(1, Relaxed) > 5
        }
    }
    let (stack, monitor) = (Stack::small(3), Impatient::default());
    let outcome = stack.run(
        &mut stack.executor(),
        Expert::Semantic,
        &[0..0, 0..3],
        &monitor,
    );
    assert!(matches!(outcome, Err(Error::Cancelled)));
    assert_eq!(*monitor.done.lock().unwrap(), [0, 1]);
}

#[test]
fn the_device_reads_the_hosts_pages_if_it_shares_memory() {
    let stack = Stack::small(1);
    let weights = stack.weights();
    let mut executor = GpuExecutor::new(&GPU, weights.clone());
    let before = stack.all(&mut executor, Expert::Semantic).unwrap();
    // A device with a copy of its own cannot see a later write.
    let bias = weights
        .layout()
        .vector(BlockVector::Bias(Projection::CrossOut));
    weights.blocks()[0].write().unwrap()[bias].fill(0);
    let in_place = stack.all(&mut executor, Expert::Semantic).unwrap() != before;
    let unified = GPU.session().launcher.device().unified_memory;
    assert_eq!((in_place, executor.shares_weights()), (unified, unified));
}

#[test]
fn a_missing_device_is_a_condition_of_its_own() {
    for name in ["none", "no such device"] {
        let mut options = Options::default();
        options.device = Some(name.into());
        assert!(matches!(
            Gpu::open(&options),
            Err(Error::Unavailable {
                engine: Engine::Gpu,
                ..
            })
        ));
    }
}

#[test]
#[ignore = "needs a real GPU, and two minutes for the oracle the first time"]
fn a_detail_block_of_the_real_size_is_within_its_bound() {
    const TOKENS: usize = 20_280;
    let stack = Stack::new(
        BlockShape::new(12, 128, 8960).with_detail_rank(128),
        1,
        TOKENS,
    );
    let rows: Vec<usize> = (0..TOKENS).rev().step_by(317).collect();
    let pick = |values: &[f32]| {
        rows.iter()
            .flat_map(|row| values[row * 1536..][..1536].to_vec())
            .collect::<Vec<_>>()
    };
    let oracle = Path::new(env!("CARGO_TARGET_TMPDIR")).join("real-size-block.f64");
    if !oracle.exists() {
        let expected = stack.floats[0].forward_rows(
            &stack.pass.inputs(Expert::Detail),
            &stack.pass.hidden,
            &rows,
        );
        fs::write(&oracle, bytemuck::cast_slice(&expected)).unwrap();
    }
    let expected: Vec<f64> = fs::read(oracle)
        .unwrap()
        .chunks(8)
        .map(bytemuck::pod_read_unaligned)
        .collect();
    let output = stack.all(&mut stack.executor(), Expert::Detail).unwrap();
    let error = update_error(&pick(&stack.pass.hidden), &pick(&output), &expected);
    println!("{}: {error:.4} on {} rows", GPU.describe(), rows.len());
    assert!(error <= bounds::BLOCK_UPDATE_GPU);
}
