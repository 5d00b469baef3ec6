//! What holds for both executors, on one copy of the weights.

use std::{io::ErrorKind::OutOfMemory, ops::Range, os::unix::net::UnixStream, sync::Arc, thread};

use heterovdiff_host::npu::{Backend, Npu};
use heterovdiff_host::remote::{self, RemoteExecutor};
use heterovdiff_host::{Allocator, Monitor, Region, Result, Unwatched, memory::Backing};
use heterovdiff_host::{Arena, Engine, Error, Executor, Weights, gpu::GpuExecutor, memory::Kind};
use heterovdiff_layout::{BlockShape, BlockVector, Expert, PassInputs, Projection};
use heterovdiff_reference::bounds;

use crate::support::{GPU, Stack, assert_has, region_of, run, twin};

fn stack(blocks: u64) -> Stack {
    let shape = BlockShape::new(1, 128, 224).with_detail_rank(32);
    Stack::new(shape, blocks, 42)
}

fn both(weights: &Weights) -> [Box<dyn Executor>; 2] {
    let npu = Npu::open(Backend::Model).unwrap();
    let npu = npu.executor(weights.clone(), Arena::new(npu.allocator()));
    let gpu = GpuExecutor::new(&GPU, weights.clone());
    [Box::new(gpu), Box::new(npu.unwrap())]
}

#[test]
fn one_write_to_the_weights_reaches_each_engine_that_shares_memory() {
    let mut stack = stack(1);
    let (weights, expert) = (stack.weights(), Expert::Semantic);
    let mut executors = both(&weights);
    let before = executors
        .each_mut()
        .map(|one| stack.all(&mut **one, expert).unwrap());
    stack.floats[0].matrix_mut(Projection::FfnDown).reverse();
    let pages = twin(&weights.blocks()[0], Kind::Host);
    stack.floats[0].write(&mut pages.write().unwrap()).unwrap();

    let is_unified = GPU.session().launcher.device().unified_memory;
    assert_eq!(GpuExecutor::new(&GPU, weights).shares_weights(), is_unified);
    for (mut executor, before) in executors.into_iter().zip(before) {
        let after = stack.all(&mut *executor, expert).unwrap();
        let engine = executor.engine();
        assert!(stack.error(&before, expert) > 5.0 * bounds::BLOCK_UPDATE_GPU);
        let is_in_place = stack.error(&after, expert) < bounds::BLOCK_UPDATE_GPU;
        assert_eq!(is_in_place, is_unified || engine == Engine::Npu, "{engine}");
    }
}

#[test]
fn splitting_a_range_changes_no_bit() {
    let stack = stack(3);
    for mut executor in both(&stack.weights()) {
        let engine = executor.engine();
        let mut run =
            |expert, edges: &[usize]| run(&mut *executor, &stack.pass, expert, edges).unwrap();
        for expert in Expert::ALL {
            let whole = run(expert, &[0, 3]);
            for cut in 0..=3 {
                assert!(run(expert, &[0, cut, 3]) == whole, "{engine} at {cut}");
                assert!(run(expert, &[cut, cut]) == stack.pass.hidden);
            }
        }
    }
}

#[test]
fn an_input_that_is_not_finite_names_its_block_and_leaves_the_executor_usable() {
    let clean = stack(2);
    for mut executor in both(&clean.weights()) {
        let expected = clean.all(&mut *executor, Expert::Detail).unwrap();
        for (input, bad) in (0..).zip([f32::NAN, f32::NAN, f32::NAN, f32::INFINITY]) {
            let mut pass = stack(0).pass;
            let inputs = [
                &mut pass.hidden,
                &mut pass.modulation,
                &mut pass.rope,
                &mut pass.context,
            ];
            inputs[input][5] = bad;
            let outcome = run(&mut *executor, &pass, Expert::Detail, &[1, 2]);
            let is_named = matches!(outcome, Err(Error::NotFinite { engine, block: 1 }) if engine == executor.engine());
            assert!(is_named, "{bad} in input {input}: {:?}", outcome.err());
        }
        assert!(clean.all(&mut *executor, Expert::Detail).unwrap() == expected);
    }
}

#[test]
fn the_hidden_state_and_its_updates_may_be_far_beyond_fp16() {
    let mut scaled = stack(1);
    let louder = |values: &mut [f32]| values.iter_mut().for_each(|value| *value *= 1e5);
    louder(&mut scaled.pass.hidden);
    let block = &mut scaled.floats[0];
    for last in [
        Projection::SelfOut,
        Projection::CrossOut,
        Projection::FfnDown,
    ] {
        louder(block.matrix_mut(last));
        louder(block.vector_mut(BlockVector::Bias(last)));
    }
    let mut one_channel = stack(1);
    let rows = one_channel.pass.hidden.chunks_mut(128);
    rows.for_each(|row| row[5] = 1e5);
    for stack in [scaled, one_channel] {
        let bounds = [bounds::BLOCK_UPDATE_GPU, bounds::BLOCK_UPDATE_NPU];
        for (mut executor, bound) in both(&stack.weights()).into_iter().zip(bounds) {
            let found = stack.all(&mut *executor, Expert::Detail).unwrap();
            let error = stack.error(&found, Expert::Detail);
            assert!(error <= bound, "{}: {error}", executor.engine());
        }
    }
}

#[test]
fn the_gpu_overflows_only_where_the_npu_does() {
    use BlockVector::*;
    let gains = [SelfQGain, SelfKGain, CrossQGain, CrossKGain, CrossNormGain];
    let vectors = Projection::ALL.map(Bias).into_iter().chain(gains);
    let places = vectors.map(|vector| (vector, 0));
    let mut overflows = 0;
    for (vector, row) in places.chain((0..6).map(|row| (Modulation, row))) {
        let mut stack = stack(1);
        stack.floats[0].vector_mut(vector)[128 * row + 5] = 1e6;
        let fails = |mut one: Box<dyn Executor>| stack.all(&mut *one, Expert::Detail).is_err();
        let [gpu, npu] = both(&stack.weights()).map(fails);
        assert!(npu || !gpu, "{vector:?}, row {row}");
        overflows += usize::from(gpu);
    }
    assert!(overflows > 0);
}

/// An engine that is given up on while it may still write.
struct Frozen;

impl Executor for Frozen {
    fn engine(&self) -> Engine {
        Engine::Gpu
    }

    fn describe(&self) -> String {
        "frozen".into()
    }

    fn run_blocks(
        &mut self,
        _: Range<usize>,
        _: &PassInputs<'_>,
        hidden: &Region,
        _: &dyn Monitor,
    ) -> Result<()> {
        hidden.abandon();
        Err(Error::engine(Engine::Gpu, "frozen"))
    }
}

#[test]
fn a_buffer_that_another_process_may_still_write_is_refused_to_everyone() {
    let stack = stack(1);
    let (weights, pass) = (stack.weights(), stack.pass.inputs(Expert::Semantic));
    let (ours, theirs) = UnixStream::pair().unwrap();
    thread::spawn(move || remote::serve(&theirs, |_| Ok(Frozen)));
    let mut remote = RemoteExecutor::new(ours, Engine::Gpu, &weights, &Unwatched).unwrap();
    let hidden = region_of(&stack.pass.hidden);
    let refusal = |executor: &mut dyn Executor| {
        let outcome = executor.run_blocks(0..1, &pass, &hidden, &Unwatched);
        outcome.unwrap_err().to_string()
    };
    assert_has(&refusal(&mut remote), &["frozen"]);
    assert!(hidden.read().is_err());
    let [mut gpu, mut npu] = both(&weights);
    for executor in [&mut remote as &mut dyn Executor, &mut *gpu, &mut *npu] {
        assert_has(&refusal(executor), &["the buffer is lost"]);
    }
}

pub struct FullHeap;

impl Allocator for FullHeap {
    fn allocate(&self, _: &str, _: usize) -> Result<Box<dyn Backing>> {
        Err(Error::system("allocate", OutOfMemory))
    }
}

#[test]
fn an_npu_without_heap_has_failed_so_that_the_gpu_may_take_over() {
    let (stack, npu) = (stack(1), Npu::open(Backend::Model).unwrap());
    let executor = npu.executor(stack.weights(), Arena::new(Arc::new(FullHeap)));
    let outcome = stack.all(&mut executor.unwrap(), Expert::Semantic);
    assert!(matches!(outcome, Err(Error::Engine { .. })), "{outcome:?}");
}
