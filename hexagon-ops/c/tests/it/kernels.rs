//! Each function reaches its kernel with the right arguments.

use std::ffi::c_void;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};
use std::{mem, thread};

use half::f16;
use heterovdiff_reference::attention::{Problem, Shape};
use heterovdiff_reference::metrics::{relative_l1, relative_l2};
use heterovdiff_reference::{Rng, bounds, ops::matmul};
use hexagon_ops_c::*;

use crate::{Memory, Outcome, outcome, succeeds, values};

pub fn attend(npu: &Npu, args: &Attention) -> Outcome {
    outcome(|message| unsafe { hvd_attention(npu, args, message) })
}

pub fn multiply(npu: &Npu, args: &Gemm) -> Outcome {
    outcome(|message| unsafe { hvd_gemm(npu, args, message) })
}

/// Grouped heads, causal, masked, and with a weighted last key.
pub fn attention(memory: &mut Memory) -> (Npu, Attention, Problem) {
    let mut shape = Shape::new(35, 50, 4, 64);
    shape.kv_heads = 2;
    let mut problem = Problem::gaussian(shape, 1);
    problem.mask = Some(Rng::new(2).half_gaussians(35 * 50, 0.0, 1.0));
    (problem.causal, problem.last_key_count) = (true, 9);
    let mut args = Attention {
        size: size_of::<Attention>(),
        queries: memory.matrix(HVD_F16, 256, &problem.q),
        keys: memory.matrix(HVD_F16, 128, &problem.k),
        values: memory.matrix(HVD_F16, 128, &problem.v),
        mask: memory.matrix(HVD_F16, 50, problem.mask.as_ref().unwrap()),
        output: memory.zeros(HVD_F16, 35, 256),
        head_dim: 64,
        flags: HVD_CAUSAL,
        last_key_count: 9,
        ..unsafe { mem::zeroed() }
    };
    let npu = memory.provide(&mut args, |args| &mut args.scratch, hvd_attention_needs);
    (npu, args, problem)
}

/// Weights that INT8 holds exactly, `[outputs][inputs]`.
pub fn exact_weights(rng: &mut Rng, inputs: usize, outputs: usize) -> Vec<f32> {
    let mut weights = vec![127.0 / 512.0; inputs * outputs];
    // The first of each row keeps the peak, which sets the scale.
    for weight in weights.chunks_mut(inputs).flat_map(|row| &mut row[1..]) {
        *weight = (rng.below(255) as f32 - 127.0) / 512.0;
    }
    weights
}

/// With a bias and an adapter.
pub fn gemm(memory: &mut Memory, [from, to]: [u32; 2]) -> (Npu, Gemm, Vec<f64>) {
    let mut rng = Rng::new(3);
    let input = rng.half_gaussians(35 * 64, 0.0, 1.0);
    let bias = rng.gaussians(96, 0.0, 1.0);
    let [base, down, up] =
        [(64, 96), (64, 32), (32, 96)].map(|(i, o)| exact_weights(&mut rng, i, o));
    let mut args = Gemm {
        size: size_of::<Gemm>(),
        input: memory.matrix(from, 64, &input),
        output: memory.zeros(to, 35, 96),
        weights: memory.weights(64, &base),
        bias: memory.floats(&bias),
        adapter_down: memory.weights(64, &down),
        adapter_up: memory.weights(32, &up),
        scratch: memory.buffer(0),
    };
    let npu = memory.provide(&mut args, |args| &mut args.scratch, hvd_gemm_needs);
    let adapted = matmul(&matmul(&input, &down, 64), &up, 32);
    let terms = matmul(&input, &base, 64).into_iter().zip(adapted);
    let sum = |((a, b), &bias)| a + b + f64::from(bias);
    (npu, args, terms.zip(bias.iter().cycle()).map(sum).collect())
}

unsafe extern "C" fn on_threads(
    pool: *mut c_void,
    phase: *mut c_void,
    jobs: usize,
    job: Job,
    lead: Lead,
) {
    unsafe { *pool.cast::<usize>() += jobs };
    let shared = &AtomicPtr::new(phase);
    thread::scope(|scope| {
        for index in 0..jobs {
            scope.spawn(move || unsafe { job(shared.load(Relaxed), index) });
        }
        unsafe { lead(phase) };
    });
}

#[test]
fn attention_keeps_its_bound_and_its_bits_on_the_callers_threads() {
    let memory = &mut Memory::default();
    let (mut npu, mut args, problem) = attention(memory);
    attend(&npu, &args).succeeds();
    let serial = values(args.output);
    assert!(relative_l1(&serial, &problem.expected()) <= bounds::ATTENTION_LARGE_SCORES_NPU);

    let mut jobs = 0_usize;
    npu.run_phase = Some(on_threads);
    npu.pool = (&raw mut jobs).cast();
    (args.output, args.scale) = (memory.zeros(HVD_F16, 35, 256), 0.125);
    attend(&npu, &args).succeeds();
    assert!(jobs > 0 && values(args.output) == serial);
}

#[test]
fn gemm_keeps_its_bound_for_each_pair_of_types() {
    let elements = [HVD_F16, HVD_F32].into_iter();
    for types in elements.flat_map(|from| [[from, HVD_F16], [from, HVD_F32]]) {
        let memory = &mut Memory::default();
        let (npu, args, expected) = gemm(memory, types);
        multiply(&npu, &args).succeeds();
        assert!(relative_l2(&values(args.output), &expected) <= hexagon_ops::gemm::MAX_ERROR);
    }
}

#[test]
fn cast_then_exp2() {
    let memory = &mut Memory::default();
    let npu = memory.npu(hvd_elementwise_vtcm_bytes());
    let input = Rng::new(4).gaussians(3 * 70, 0.0, 3.0);
    let floats = memory.matrix(HVD_F32, 70, &input);
    let [halves, powers] = [(); 2].map(|()| memory.zeros(HVD_F16, 3, 70));
    succeeds(|message| unsafe { hvd_cast(&npu, &floats, &halves, message) });
    succeeds(|message| unsafe { hvd_exp2(&npu, &halves, &powers, message) });
    for ((x, half), power) in input.into_iter().zip(values(halves)).zip(values(powers)) {
        assert_eq!(half, f16::from_f32(x).to_f32());
        assert!(f64::from(power / half.exp2() - 1.0).abs() <= bounds::EXP2);
    }
}

#[test]
fn dequantised_tiles_equal_converted_ones() {
    let memory = &mut Memory::default();
    let npu = memory.npu(hvd_elementwise_vtcm_bytes());
    let stored = exact_weights(&mut Rng::new(5), 32, 32);
    let transposed: Vec<f32> = (0..1024).map(|at| stored[at % 32 * 32 + at / 32]).collect();
    let weights = memory.weights(32, &stored);
    for element in [HVD_F16, HVD_F32] {
        let [dequantised, converted] = [(); 2].map(|()| memory.buffer(2048));
        let input = memory.matrix(element, 32, &transposed);
        succeeds(|message| unsafe { hvd_dequant(&npu, &weights, &dequantised, message) });
        succeeds(|message| unsafe { hvd_to_tiles(&npu, &input, &converted, message) });
        for tiles in [dequantised, converted] {
            let output = memory.zeros(element, 32, 32);
            succeeds(|message| unsafe { hvd_from_tiles(&npu, &tiles, &output, message) });
            assert!(relative_l2(&values(output), &transposed) < 1e-6);
        }
    }
}

#[test]
fn an_extended_npu_asks_for_dma_past_the_cache() {
    use hexagon_ops::hvx_hmx_sys::count::{self, Mode, Queued};
    let memory = &mut Memory::default();
    let (npu, args, _) = gemm(memory, [HVD_F32, HVD_F32]);
    for bypass_cache in [0, 1] {
        let mut extended: ExtendedNpu = unsafe { mem::zeroed() };
        (extended.npu, extended.bypass_cache) = (npu, bypass_cache);
        extended.npu.size = size_of::<ExtendedNpu>();
        let call = |message| unsafe { hvd_gemm((&raw const extended).cast(), &args, message) };
        count::record(Mode::Real, || succeeds(call));
        let is_cached = |one: &Queued| matches!(one, Queued::Dma(_));
        assert_eq!(
            count::take().queued.iter().any(is_cached),
            bypass_cache == 0
        );
    }
}

#[test]
fn integers_are_granted_only_to_a_chip_that_passes_their_known_answer() {
    use hexagon_ops::hvx_hmx_sys::model::{IntegerFault, Settings};
    let memory = &mut Memory::default();
    let (npu, args, _) = gemm(memory, [HVD_F32, HVD_F32]);
    let mut extended: ExtendedNpu = unsafe { mem::zeroed() };
    extended.npu = npu;
    let set =
        |npu: &mut ExtendedNpu, code| unsafe { hvd_set_precision(npu, code, std::ptr::null_mut()) };
    let run = |npu: &ExtendedNpu| unsafe {
        hvd_gemm(std::ptr::from_ref(npu).cast(), &args, std::ptr::null_mut())
    };
    assert_eq!(set(&mut extended, HVD_PRECISION_INT8), HVD_STRUCT_SIZE);
    extended.npu.size = size_of::<ExtendedNpu>();
    assert_eq!(set(&mut extended, 0), HVD_INVALID);
    assert_eq!(
        [set(&mut extended, HVD_PRECISION_INT8), run(&extended)],
        [HVD_OK; 2]
    );
    assert_ne!(extended.checked_precision, 0);

    let mut settings = Settings::DEFAULT;
    settings.integer_fault = Some(IntegerFault::ShortTiles);
    let mut on_other_chip =
        |code| settings.apply(|| (set(&mut extended, code), extended.checked_precision));
    assert_eq!(on_other_chip(HVD_PRECISION_INT16), (HVD_UNAVAILABLE, 0));
    assert_eq!(on_other_chip(HVD_PRECISION_F16), (HVD_OK, 0));

    extended.checked_precision = HVD_PRECISION_INT16 as usize;
    assert_eq!(run(&extended), HVD_INVALID);
    // The struct before it had that field.
    extended.npu.size -= size_of::<usize>();
    assert_eq!(run(&extended), HVD_OK);
}
