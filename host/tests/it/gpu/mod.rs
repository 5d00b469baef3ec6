//! The GPU executor, on the best OpenCL device.

mod fake_adreno;

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{fs, path::Path};

use heterovdiff_host::gpu::{Gpu, GpuExecutor, Options, Scales};
use heterovdiff_host::{Engine, Error, Executor, Monitor};
use heterovdiff_layout::{BlockShape, BlockVector, Expert, Projection};
use heterovdiff_reference::{bounds::BLOCK_UPDATE_GPU, metrics::update_error};

use crate::support::{GPU, Stack, region_of, run};

impl Stack {
    fn executor(&self) -> GpuExecutor {
        GpuExecutor::new(&GPU, self.weights())
    }

    /// The error of a stack of one block.
    fn error_on(&self, mut executor: GpuExecutor, expert: Expert) -> f64 {
        self.error(&self.all(&mut executor, expert).unwrap(), expert)
    }
}

#[test]
fn a_block_matches_fp64_with_an_adapter_on_any_matrix() {
    let mut shape = BlockShape::new(2, 128, 224).with_detail_rank(64);
    shape.ranks[Expert::Semantic as usize][Projection::FfnUp as usize..].fill(32);
    for tokens in [1, 77] {
        let stack = Stack::new(shape, 1, tokens);
        for expert in Expert::ALL {
            let error = stack.error_on(stack.executor(), expert);
            assert!(error <= BLOCK_UPDATE_GPU, "{tokens}, {expert:?}: {error}");
        }
    }
}

#[test]
fn the_float_route_applies_only_to_its_blocks() {
    let stack = Stack::small(2);
    let float = |stack: &Stack, block| stack.executor().with_float_blocks([block]).unwrap();
    let first = |mut executor: GpuExecutor, count| {
        run(&mut executor, &stack.pass, Expert::Semantic, &[0, count]).unwrap()
    };
    let same = |count| first(stack.executor(), count) == first(float(&stack, 1), count);
    assert!(same(1) && !same(2));
    assert!(stack.executor().with_float_blocks([2]).is_err());

    let stack = Stack::small(1);
    let error = stack.error_on(float(&stack, 0), Expert::Detail);
    assert!(error <= BLOCK_UPDATE_GPU, "{error}");
}

#[test]
fn static_scales_are_used_and_must_exist() {
    let stack = Stack::small(1);
    let refusal = stack.executor().with_scales(Scales::Static).err().unwrap();
    assert!(refusal.to_string().contains("calibrate"), "{refusal}");
    let error_with = |scale: f32| {
        let weights = stack.weights();
        let place = weights.layout().vector(BlockVector::StaticScales);
        weights.blocks()[0].write().unwrap()[place]
            .copy_from_slice(bytemuck::bytes_of(&[scale; 10]));
        let executor = GpuExecutor::new(&GPU, weights).with_scales(Scales::Static);
        stack.error_on(executor.unwrap(), Expert::Detail)
    };
    assert!(error_with(6.0 / 127.0) <= BLOCK_UPDATE_GPU);
    // A scale that saturates must show.
    assert!(error_with(0.5 / 127.0) > 0.2);
}

#[test]
fn static_scales_survive_an_outlier_whether_or_not_calibration_met_it() {
    let mut stack = Stack::small(1);
    let (floats, unit) = (&mut stack.floats[0], 5);
    floats.vector_mut(BlockVector::Bias(Projection::FfnUp))[unit] = 1000.0;
    let (inputs, _) = floats.shape().extent(Projection::FfnDown);
    let columns = floats.matrix_mut(Projection::FfnDown).chunks_mut(inputs);
    columns.for_each(|column| column[unit] = 0.0);
    for peak in [6.0, 1000.0] {
        let (weights, mut scales) = (stack.weights(), [6.0_f32 / 127.0; 10]);
        scales[Projection::FfnDown as usize] = peak / 127.0;
        let place = weights.layout().vector(BlockVector::StaticScales);
        weights.blocks()[0].write().unwrap()[place].copy_from_slice(bytemuck::bytes_of(&scales));
        let executor = GpuExecutor::new(&GPU, weights).with_scales(Scales::Static);
        let error = stack.error_on(executor.unwrap(), Expert::Semantic);
        assert!(error <= BLOCK_UPDATE_GPU, "{peak}: {error}");
    }
}

#[test]
fn an_overflow_names_its_block() {
    use Projection::{CrossQ, FfnDown, FfnUp, SelfOut, SelfV};
    // The hidden state is FP32, so only its own limit stops the layers that add to it.
    let of_fp16 = [SelfV, CrossQ, FfnUp].map(|projection| (projection, 1e6));
    for (projection, value) in of_fp16
        .into_iter()
        .chain([(SelfOut, 1e30), (FfnDown, f32::MAX)])
    {
        let (mut stack, bias) = (Stack::small(3), BlockVector::Bias(projection));
        stack.floats[1].vector_mut(bias).fill(value);
        let outcome = stack.all(&mut stack.executor(), Expert::Semantic);
        let is_named =
            matches!(outcome, Err(Error::NotFinite { engine, block: 1 }) if engine == Engine::Gpu);
        assert!(is_named, "{projection:?}");
    }
}

#[test]
fn a_context_may_exceed_fp16_since_it_is_quantised_from_fp32() {
    let mut stack = Stack::small(1);
    stack.pass.context[5] = 70_000.0;
    let error = stack.error_on(stack.executor(), Expert::Semantic);
    assert!(error <= BLOCK_UPDATE_GPU, "{error}");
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
    let hidden = region_of(&stack.pass.hidden);
    let pass = stack.pass.inputs(Expert::Semantic);
    let outcome = stack.executor().run_blocks(0..3, &pass, &hidden, &monitor);
    assert!(matches!(outcome, Err(Error::Cancelled)));
    assert_eq!(*monitor.done.lock().unwrap(), [0, 1]);
}

#[test]
fn a_missing_device_is_a_condition_of_its_own() {
    for name in ["none", "no such device"] {
        let mut options = Options::default();
        options.device = Some(name.into());
        let refusal = Gpu::open(&options).err();
        assert!(
            matches!(refusal, Some(Error::Unavailable { engine, .. }) if engine == Engine::Gpu)
        );
    }
}

#[test]
#[ignore = "needs a real GPU, and two minutes for the oracle the first time"]
fn a_detail_block_of_the_real_size_is_within_its_bound() {
    const TOKENS: usize = 20_280;
    let stack = Stack::new(BlockShape::WAN.with_detail_rank(128), 1, TOKENS);
    let rows: Vec<usize> = (0..TOKENS).rev().step_by(317).collect();
    let pick = |values: &[f32]| {
        let picked = rows.iter().flat_map(|row| &values[row * 1536..][..1536]);
        Vec::from_iter(picked.copied())
    };
    let oracle = Path::new(env!("CARGO_TARGET_TMPDIR")).join("real-size-block.f64");
    if !oracle.exists() {
        let inputs = stack.pass.inputs(Expert::Detail);
        let expected = stack.floats[0].forward_rows(&inputs, &stack.pass.hidden, &rows);
        fs::write(&oracle, bytemuck::cast_slice(&expected)).unwrap();
    }
    let bytes = fs::read(oracle).unwrap();
    let expected: Vec<f64> = bytes.chunks(8).map(bytemuck::pod_read_unaligned).collect();
    let output = stack.all(&mut stack.executor(), Expert::Detail).unwrap();
    let error = update_error(&pick(&stack.pass.hidden), &pick(&output), &expected);
    println!("{}: {error:.4} on {} rows", GPU.describe(), rows.len());
    assert!(error <= BLOCK_UPDATE_GPU);
}
