//! Programs, at the sizes where the NPU cuts its work into pieces, and what they cost.

use std::cell::RefCell;
use std::ops::Range;
use std::ptr::NonNull;

use heterovdiff_reference::program::{
    Case, Draft, Engine, Form, Layout, conformance, conformance_where, random,
};
use hexagon_ops::layout::program::{Element::*, *};
use hexagon_ops::layout::tile;
use hexagon_ops::program::{self, Buffer, Buffers, Prepared};
use hexagon_ops::{Npu, Operation, Serial, Workers};
use hvx_hmx_sys::count::{self, Mode, Queued};
use hvx_hmx_sys::model::{Vtcm, declare_clean};

use crate::cache::Behind;
use crate::fixture::{Fixture, dirty};

fn writable<'a>(buffers: &'a mut [&mut [u8]]) -> Vec<Buffer<'a>> {
    Vec::from_iter(buffers.iter_mut().map(|all| Buffer::writable(all)))
}

pub fn run_on(
    npu: &mut Npu<'_>,
    program: Program<'_>,
    buffers: &mut [&mut [u8]],
    lengths: &[usize],
) -> Result<(), Error> {
    let mut plan = dirty(program::plan_bytes(program) + 1);
    let prepared = Prepared::new(program, &mut plan[1..])?;
    let mut buffers = writable(buffers);
    let mut scratch = dirty(prepared.scratch_bytes());
    prepared.run(npu, &mut &mut buffers[..], lengths, &mut scratch)
}

/// Holds `case` to its bound, and gives every byte after each run.
pub fn check(fixture: Fixture, case: &Case) -> Result<Vec<Vec<u8>>, String> {
    let mut results = Vec::new();
    let outcome = case.check(engine(fixture), |program, buffers, lengths| {
        fixture.run(|npu| run_on(npu, program, buffers, lengths))?;
        results.push(buffers.concat());
        Ok::<_, Error>(())
    });
    outcome.map_err(|fault| format!("{}, {fixture:?}: {fault}", case.name()))?;
    Ok(results)
}

fn engine(fixture: Fixture) -> Engine {
    match fixture.precision {
        Precision::Int8 => Engine::NpuInt8,
        _ => Engine::Npu,
    }
}

pub fn least_vtcm() -> Fixture {
    Fixture::with_vtcm(program::VTCM_BYTES)
}

fn assert_all(outcomes: impl Iterator<Item = Result<Vec<Vec<u8>>, String>>) {
    let faults: Vec<_> = outcomes.filter_map(Result::err).collect();
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
fn every_conformance_case_passes_under_each_rounding() {
    let cases: Vec<_> = conformance(Engine::Npu).collect();
    let fixtures = Fixture::each_rounding().map(|fixture| Fixture {
        settings: fixture.settings,
        ..least_vtcm()
    });
    assert_all(fixtures.flat_map(|fixture| cases.iter().map(move |case| check(fixture, case))));
}

#[test]
fn every_case_with_a_gemm_passes_at_the_other_precisions() {
    let cases: Vec<_> = conformance_where(2, has_gemm).collect();
    let fixtures = [Precision::F16, Precision::Int8].map(|precision| least_vtcm().at(precision));
    let each = |fixture| cases.iter().map(move |case| check(fixture, case));
    assert_all(fixtures.into_iter().flat_map(each));
}

fn has_gemm(name: &str) -> bool {
    name.starts_with("GEMM") || name.starts_with("chain")
}

#[test]
fn every_conformance_case_passes_past_a_cache_that_holds_only_nan() {
    let run =
        |fixture: Fixture, program: Program<'_>, buffers: &mut [&mut [u8]], lengths: &[usize]| {
            let mut plan = dirty(program::plan_bytes(program));
            let prepared = Prepared::new(program, &mut plan)?;
            let mut scratch = dirty(prepared.scratch_bytes());
            let mut scratch = Behind::new(&mut scratch);
            let mut cached = Vec::from_iter(buffers.iter_mut().map(|all| Behind::new(all)));
            let mut views =
                Vec::from_iter(cached.iter_mut().map(|all| Buffer::writable(all.view())));
            fixture.run(|npu| prepared.run(npu, &mut &mut views[..], lengths, scratch.view()))
        };
    let in_bytes = conformance_where(2, has_gemm).map(|case| (case, Precision::Int8));
    let all = conformance(Engine::Npu).map(|case| (case, Precision::default()));
    for (case, precision) in all.chain(in_bytes) {
        let fixture = Fixture::bypassing().at(precision);
        let outcome = case.check(engine(fixture), |program, buffers, lengths| {
            run(fixture, program, buffers, lengths)
        });
        if let Err(fault) = outcome {
            panic!("{}: {fault}", case.name());
        }
    }
}

#[test]
fn random_programs_pass() {
    let count = std::env::var("QUICKCHECK_TESTS").map_or(200, |count| count.parse().unwrap());
    assert_all((0..count).map(|seed| check(least_vtcm(), &random::valid(seed))));
}

pub fn case(name: &str, write: impl FnOnce(&mut Draft)) -> Case {
    let mut draft = Draft::new(name);
    write(&mut draft);
    draft.finish()
}

/// Each is cut into several stages, pieces or blocks.
fn large_cases() -> Vec<Case> {
    vec![
        case("pieces of channels", |draft| {
            let x = draft.input(BF16, Shape::rows(70, 8300));
            let x = draft.local(Op::Copy(x));
            let y = draft.input(Form(F16, Layout::Gapped), Shape::vector(8300));
            draft.output(F16, Activate::new(Activation::Silu, x).times(y));
        }),
        case("pieces of heads", |draft| {
            let shape = Shape::rows(67, 64).with_heads(70);
            let x = draft.input(Form(F32, Layout::HeadMajor), shape);
            let x = draft.local(Norm::rms(x, 1e-6).with_per_head(true));
            let table = draft.input(F32, Shape::rows(67, 64));
            draft.output(F32, Rope::new(x, table, Pairing::SplitHalf));
        }),
        case("the widest norm, in parts of tiles", |draft| {
            let shape = Shape::rows(37, limits::NORM_WIDTH);
            let [x, gain, bias] = [0; 3].map(|_| draft.input(F32, shape));
            let x = draft.local(Op::Copy(x));
            let x = draft.local(Norm::layer(x, 1e-6).with_gain(gain).with_bias(bias));
            draft.output(F32, Op::Copy(x));
        }),
        case("a gate over several panels", |draft| {
            let x = draft.input(F16, Shape::rows(70, 1024));
            let [gate, up] = [0; 2]
                .map(|_| draft.linear(x, 2100))
                .map(|op| draft.local(op));
            let gated = draft.local(Activate::new(Activation::Silu, gate).times(up));
            draft.output(F32, Op::Copy(gated));
        }),
        case("a residual and a norm over slabs", |draft| {
            let x = draft.input(F16, Shape::rows(3, 160).with_heads(104));
            let x = draft.local(Op::Copy(x));
            let gemm = draft.linear(x, 64);
            let gemm = draft.adapt(gemm, 8);
            let (update, hidden) = (draft.local(gemm), draft.input(F32, Shape::rows(3, 64)));
            let sum = draft.output(F32, Op::Add(hidden, update));
            let normalised = draft.local(Norm::rms(sum, 1e-6));
            draft.output(F32, Op::Copy(normalised));
        }),
        case("many rows over shallow slabs", |draft| {
            let x = draft.input(F16, Shape::rows(260, 4650));
            let gemm = draft.linear(x, 64);
            let gemm = draft.adapt(gemm, 8);
            let (update, hidden) = (draft.local(gemm), draft.input(F32, Shape::rows(260, 64)));
            let sum = draft.output(F32, Op::Add(hidden, update));
            let normalised = draft.local(Norm::rms(sum, 1e-6));
            draft.output(F32, Op::Copy(normalised));
            let gemm = draft.linear(x, 20);
            draft.output(F16, gemm);
        }),
        case("feed-forward layers in bands of rows", |draft| {
            let hidden = draft.input(F32, Shape::rows(Size::variable(0, 4200), 64));
            let mut sum = hidden;
            for is_gated in [false, true, false] {
                let x = draft.local(Norm::rms(sum, 1e-6));
                let gate = is_gated.then(|| draft.linear(x, 256));
                let gate = gate.map(|op| draft.local(op));
                let up = draft.linear(x, 256);
                let up = draft.adapt(up, 8);
                let mut activate = Activate::new(Activation::Silu, draft.local(up));
                activate.factor = gate;
                let inner = draft.local(activate);
                let down = draft.linear(inner, 64);
                let update = draft.local(down);
                sum = draft.builder.local_as(F32, Op::Add(sum, update));
            }
            draft.output(F32, Op::Copy(sum));
            draft.run(&[4200]);
            draft.run(&[33]);
        }),
        case("slabs, with rows that end inside a tile", |draft| {
            let x = draft.input(F16, Shape::rows(3, 16_400));
            let gemm = draft.linear(x, 40);
            draft.output(F32, gemm);
            draft.output(F16, gemm.with_heads(4));
        }),
        case("appends in several blocks", |draft| {
            let (new, all) = (Size::variable(0, 1100), Size::variable(1, 1200));
            let shape = |tokens: Size| Shape::rows(tokens, 512).with_heads(2);
            let cache = draft.cache(F16, shape(all));
            for half in cache {
                let new = draft.input(F16, shape(new));
                draft.builder.write(Op::Append(new), half);
            }
            let queries = draft.input(F16, Shape::rows(3, 512).with_heads(4));
            let attention = Attention::new(queries, cache[0], cache[1]);
            draft.output(F16, attention.with_causal(true));
            draft.run(&[7, 7]);
            draft.run(&[1100, 1107]);
        }),
        case("a group of heads over chunks and batches", |draft| {
            let queries = draft.input(F16, Shape::rows(70, 32).with_heads(40));
            let [keys, values] = [0; 2].map(|_| draft.input(F16, Shape::rows(1050, 32)));
            let mask = draft.mask(F16, Shape::rows(70, 1050));
            let attention = Attention::new(queries, keys, values).with_mask(mask);
            draft.output(F16, attention.with_causal(true));
        }),
        case("more folded heads than a tile holds", |draft| {
            let queries = draft.input(F16, Shape::rows(Size::variable(0, 16), 32).with_heads(38));
            let shape = Shape::rows(40, 32).with_heads(2);
            let [keys, values] = [0; 2].map(|_| draft.input(F16, shape));
            draft.output(F16, Attention::new(queries, keys, values).with_causal(true));
            for queries in [1, 3, 16] {
                draft.run(&[queries]);
            }
        }),
    ]
}

#[test]
fn large_cases_pass_with_the_same_bits_on_any_machine() {
    let machine = Fixture::each_machine().last().unwrap();
    for case in large_cases() {
        let [least, most] = [least_vtcm(), machine].map(|fixture| check(fixture, &case).unwrap());
        assert!(least == most, "{}", case.name());
    }
}

/// Row tiles that the guard rejects, before each epilogue that could do a row twice. With 768 KiB the
/// norms are passes of their own.
#[test]
fn rejected_rows_are_added_and_normalised_once() {
    const INPUTS: usize = 256;
    const OUTPUTS: usize = 1024;
    let case = case("rejected rows", |draft| {
        let x = draft.tensor(F16, Shape::rows(130, INPUTS));
        draft.fill(x, |rng, [_, row, _, column]| match (row, column) {
            (40 | 129, 7) => 5000.0,
            (70, 7) => 30.0,
            _ => rng.gaussian(),
        });
        let mut weights = draft.rng.gaussians(OUTPUTS * INPUTS, 0.0, 0.02);
        weights
            .iter_mut()
            .skip(7)
            .step_by(INPUTS)
            .for_each(|x| *x = 0.0);
        let gemm = Gemm::new(x, draft.matrix_of(INPUTS, &weights));
        let gain = draft.normal(F32, Shape::vector(OUTPUTS), 1.0, 0.3);
        let projected = draft.local(gemm);
        let normalised = draft.local(Norm::rms(projected, 1e-6).with_gain(gain));
        draft.output(F32, Op::Copy(normalised));
        let table = draft.normal(F32, Shape::rows(130, 64), 0.0, 0.7);
        let heads = draft.local(gemm.with_heads(OUTPUTS / 64));
        let normalised = draft.local(Norm::rms(heads, 1e-6));
        let turned = draft.local(Rope::new(normalised, table, Pairing::Adjacent));
        draft.output(F32, Op::Copy(turned));
        let (gate, up) = (draft.local(gemm), draft.local(gemm));
        let gated = draft.local(Activate::new(Activation::Silu, gate).times(up));
        draft.output(F32, Op::Copy(gated));
        let (update, hidden) = (
            draft.local(gemm),
            draft.input(F32, Shape::rows(130, OUTPUTS)),
        );
        draft.builder.write(Op::Add(hidden, update), hidden);
        let normalised = draft.local(Norm::layer(hidden, 1e-6));
        draft.output(F32, Op::Copy(normalised));
    });
    for precision in [Precision::Int16, Precision::Int8] {
        let run = |vtcm| check(Fixture::with_vtcm(vtcm).at(precision), &case).unwrap();
        let first = run(8 << 20);
        assert!(first == run(768 << 10), "{precision:?}");
    }
}

const DIM: usize = 512;
const HEAD: usize = 64;
const KV_HEADS: usize = 2;
const FFN: usize = 2048;
const CAPACITY: usize = 4096;

/// Llama's layers. The slots are the weights, the hidden state, RoPE's table and the caches.
fn llama(layers: usize, tokens: usize) -> Builder<'static> {
    let (tokens, keys) = (Size::variable(0, tokens), Size::variable(1, CAPACITY));
    let hidden = Tensor::new(1, F32, Shape::rows(tokens, DIM));
    let table = Tensor::new(2, F32, Shape::rows(tokens, HEAD));
    let (mut builder, mut weights_end, mut cache_end) = (Builder::new(), 0, 0);
    let mut linear = |x: Tensor, outputs: usize| {
        let matrix = Matrix::new(0, x.shape.width(), outputs).at(weights_end);
        weights_end = matrix.bytes().end;
        Gemm::new(x, matrix)
    };
    for _ in 0..layers {
        let shape = Shape::rows(keys, HEAD).with_heads(KV_HEADS);
        let [keys, values] = Tensor::cache(3, cache_end, F16, shape);
        cache_end = values.bytes(&[]).end;
        let x = builder.local(Norm::rms(hidden, 1e-5));
        let [q, k, v] = [DIM / HEAD, KV_HEADS, KV_HEADS]
            .map(|heads| builder.local(linear(x, heads * HEAD).with_heads(heads)));
        let [q, k] = [q, k].map(|x| builder.local(Rope::new(x, table, Pairing::SplitHalf)));
        builder.write(Op::Append(k), keys);
        builder.write(Op::Append(v), values);
        let x = builder.local(Attention::new(q, keys, values).with_causal(true));
        let x = builder.local(linear(x, DIM));
        builder.write(Op::Add(hidden, x), hidden);
        let x = builder.local(Norm::rms(hidden, 1e-5));
        let [gate, up] = [0; 2].map(|_| builder.local(linear(x, FFN)));
        let x = builder.local(Activate::new(Activation::Silu, gate).times(up));
        let x = builder.local(linear(x, DIM));
        builder.write(Op::Add(hidden, x), hidden);
    }
    builder
}

/// What one kernel asked of DMA and HMX.
#[derive(Default)]
struct Work {
    bytes: usize,
    steps: usize,
}

#[derive(Default)]
struct Log(RefCell<Vec<(Operation, Work)>>);

impl Workers for Log {
    fn run(&self, jobs: usize, job: &(dyn Fn(usize) + Sync), lead: &mut dyn FnMut()) {
        Serial.run(jobs, job, lead);
        let mut log = self.0.borrow_mut();
        let (_, work) = log.last_mut().unwrap();
        for queued in count::take().queued {
            match queued {
                Queued::Dma(bytes) | Queued::BypassingDma(bytes) => work.bytes += bytes as usize,
                Queued::Hmx(run) => work.steps += run.steps as usize,
                _ => {}
            }
        }
    }

    fn mark(&self, operation: Option<Operation>) {
        let begun = operation.map(|operation| (operation, Work::default()));
        self.0.borrow_mut().extend(begun);
    }
}

fn with_zeros<T>(program: Program<'_>, work: impl FnOnce(&mut [&mut [u8]]) -> T) -> T {
    let tiles =
        |slot| vec![hvx_hmx_sys::Tile::default(); program.buffer_bytes(slot).div_ceil(2048)];
    let mut buffers: Vec<_> = (0..4).map(tiles).collect();
    let buffers = buffers.iter_mut().map(|all| bytemuck::cast_slice_mut(all));
    work(&mut buffers.collect::<Vec<_>>())
}

fn kernels(program: Program<'_>, lengths: &[usize]) -> Vec<(Operation, Work)> {
    let (log, mut vtcm) = (Log::default(), Vtcm::new(8 << 20));
    with_zeros(program, |buffers| {
        let mut vtcm = vtcm.lock();
        let npu = &mut Npu::new(&mut vtcm, &log);
        count::record(Mode::Dry, || run_on(npu, program, buffers, lengths)).unwrap();
    });
    log.0.into_inner()
}

#[test]
fn every_copy_bypasses_the_cache_if_that_was_asked_for_and_otherwise_none() {
    let builder = llama(1, 64);
    let program = builder.program().unwrap();
    for fixture in [Fixture::default(), Fixture::bypassing()] {
        with_zeros(program, |buffers| {
            declare_clean(0..usize::MAX);
            let run = || fixture.succeeds(|npu| run_on(npu, program, buffers, &[64, 64]));
            count::record(Mode::Dry, run);
        });
        let queued = count::take().queued;
        let cached = queued.iter().any(|one| matches!(one, Queued::Dma(_)));
        let bypassing = queued
            .iter()
            .any(|one| matches!(one, Queued::BypassingDma(_)));
        assert_eq!((cached, bypassing), (!fixture.bypasses, fixture.bypasses));
    }
}

#[test]
fn a_layer_is_fused() {
    use Operation::{Append, Attention, Gemm, Rows};
    let kernels = kernels(llama(2, 64).program().unwrap(), &[64, 64]);
    let found: Vec<_> = kernels.iter().map(|(operation, _)| *operation).collect();
    let layer = [
        Gemm, Gemm, Gemm, Rows, Rows, Append, Append, Attention, Gemm, Gemm, Gemm, Gemm,
    ];
    assert_eq!(found, [&[Rows][..], &layer, &layer].concat());
}

#[test]
fn a_product_with_a_vector_as_large_as_vtcm_runs() {
    let width = program::VTCM_BYTES / size_of::<f32>();
    let x = Tensor::new(1, F16, Shape::vector(32));
    let [gate, hidden] = [2, 3].map(|slot| Tensor::new(slot, F32, Shape::vector(width)));
    let mut builder = Builder::new();
    let x = builder.local(Gemm::new(x, Matrix::new(0, 32, width)));
    let x = builder.local(Op::Multiply(x, gate));
    builder.write(Op::Add(hidden, x), hidden);
    let program = builder.program().unwrap();
    let outcome = with_zeros(program, |buffers| {
        least_vtcm().run(|npu| count::record(Mode::Dry, || run_on(npu, program, buffers, &[])))
    });
    assert_eq!(outcome, Ok(()));
}

#[test]
fn a_decoded_token_reads_each_weight_and_key_once_and_its_heads_share_a_tile() {
    use Operation::{Append, Attention, Gemm};
    let builder = llama(1, 64);
    let program = builder.program().unwrap();
    let total = |operation, keys, of: fn(&Work) -> usize| -> usize {
        let all = kernels(program, &[1, keys]).into_iter();
        let own = all.filter(|(other, _)| *other == operation);
        own.map(|(_, work)| of(&work)).sum()
    };
    // The token itself moves as whole tiles.
    let token_bytes = 32 * 2 * (9 * DIM + 4 * FFN);
    let weights = program.buffer_bytes(0);
    let moved = total(Gemm, 1, |work| work.bytes);
    let allowed = weights..weights + token_bytes;
    assert!(allowed.contains(&moved), "{moved} for {weights}");

    let growth = |operation, of| total(operation, CAPACITY, of) - total(operation, 32, of);
    let more_values = (CAPACITY - 32) * KV_HEADS * HEAD * 2;
    assert_eq!(growth(Attention, |work| work.bytes), 2 * more_values);
    assert_eq!(growth(Append, |work| work.bytes), 0);
    // One HMX step for each tile of keys or values, though four query heads read it.
    assert_eq!(growth(Attention, |work| work.steps), more_values / 1024);
}

fn scratch_bytes(builder: &Builder<'_>) -> usize {
    let program = builder.program().unwrap();
    let mut plan = dirty(program::plan_bytes(program));
    Prepared::new(program, &mut plan).unwrap().scratch_bytes()
}

#[test]
fn a_long_prompt_holds_only_a_band_of_the_feed_forward_layer() {
    let bytes = scratch_bytes(&llama(2, CAPACITY));
    let most = 2 * (2048 * 2 * FFN + CAPACITY * 2 * DIM) + 2048;
    assert!(bytes <= most, "{bytes}");
}

#[test]
fn layers_share_their_scratch() {
    let [few, many] = [2, 20].map(|layers| scratch_bytes(&llama(layers, 64)));
    assert_eq!(few, many);
    assert!(few <= 64 * 2 * (2 * FFN + 2 * DIM) + 2048, "{few}");
}

#[test]
fn a_huge_matrix_is_borrowed_in_pieces() {
    // Only the last input is not zero.
    let (matrix, int8) = (Matrix::new(0, 4096, 65_600), |output| (output % 127) as i8);
    let x = Tensor::new(1, F32, Shape::vector(matrix.inputs));
    let bias = Tensor::new(2, F32, Shape::vector(matrix.outputs));
    let y = Tensor::new(3, F32, Shape::vector(matrix.outputs));
    let mut builder = Builder::new();
    let product = builder.local(Gemm::new(x, matrix).with_bias(bias));
    builder.write(Op::Add(product, bias), y);
    let program = builder.program().unwrap();
    let mut plan = dirty(program::plan_bytes(program));
    let prepared = Prepared::new(program, &mut plan).unwrap();

    with_zeros(program, |buffers| {
        let floats = bytemuck::cast_slice_mut::<u8, f32>;
        floats(&mut buffers[0][matrix.layout().scales()]).fill(1.0);
        floats(buffers[1])[4095] = 1.0;
        for output in 0..matrix.outputs {
            buffers[0][tile::weight_offset(4095, output, 4096)] = int8(output) as u8;
            floats(buffers[2])[output] = (output % 11) as f32;
        }
        let lent = &mut Impatient {
            buffers: &mut writable(buffers),
            kernels: usize::MAX,
        };
        let scratch = &mut dirty(prepared.scratch_bytes());
        least_vtcm().succeeds(|npu| prepared.run(npu, lent, &[], scratch));
        for (output, found) in floats(buffers[3])[..matrix.outputs].iter().enumerate() {
            let expected = f32::from(int8(output)) + 2.0 * (output % 11) as f32;
            assert!((found - expected).abs() < 0.2, "{output}: {found}");
        }
    });
}

/// Stops before the kernel after `kernels`, and lends no more than a window's piece at once.
struct Impatient<'a, 'b> {
    buffers: &'a mut [Buffer<'b>],
    kernels: usize,
}

#[allow(unsafe_code)]
// SAFETY: the addresses are those of the buffers.
unsafe impl Buffers for Impatient<'_, '_> {
    fn binding(&self, slot: usize) -> Option<Binding> {
        self.buffers.binding(slot)
    }

    fn locate(&mut self, slot: usize, bytes: Range<usize>) -> Result<NonNull<u8>, Cause> {
        assert!(bytes.len() < 256 << 20);
        self.buffers.locate(slot, bytes)
    }

    fn release(&mut self) -> Result<(), Cause> {
        self.kernels = self.kernels.checked_sub(1).ok_or(Cause::Cancelled)?;
        Ok(())
    }
}

#[test]
fn what_stops_a_run_is_named_with_its_operation() {
    let builder = llama(1, 64);
    let program = builder.program().unwrap();
    let short = Prepared::new(program, &mut [0; 8]).err().unwrap();
    assert!(short.to_string().contains("8 bytes of plan"), "{short}");
    let mut plan = dirty(program::plan_bytes(program));
    let prepared = Prepared::new(program, &mut plan).unwrap();
    let stop = |vtcm, scratch_bytes, kernels| {
        with_zeros(program, |buffers| {
            let buffers = &mut writable(buffers);
            let buffers = &mut Impatient { buffers, kernels };
            let run =
                |npu: &mut Npu<'_>| prepared.run(npu, buffers, &[1, 1], &mut dirty(scratch_bytes));
            Fixture::with_vtcm(vtcm).run(run).unwrap_err().to_string()
        })
    };
    let (vtcm, scratch) = (program::VTCM_BYTES, prepared.scratch_bytes());
    assert_eq!(stop(vtcm, scratch, 4), "operation 4 (RoPE): cancelled");
    assert!(stop(vtcm, scratch - 1, 99).contains("bytes of scratch where"));
    assert!(stop(4096, scratch, 99).contains("4096 bytes of VTCM where"));
}
