//! What the plans of programs promise. These need no device.

use std::collections::BTreeSet;

use adreno_kernels::{Argument, AttentionVariant, Lowered, Plan};
use heterovdiff_layout::program::Element::{F16, F32};
use heterovdiff_layout::program::{
    Activate, Activation, Attention, Builder, Cause, Gemm, Matrix, Norm, Op, Pairing, Rope, Shape,
    Size, Tensor,
};

use crate::support::adreno;

const CAPACITY: usize = 8192;
/// Bytes of one token's keys and values in one layer.
const TOKEN_BYTES: usize = 2 * 8 * 64 * 2;

fn lower(builder: &Builder<'_>) -> Lowered {
    Lowered::new(builder.program().unwrap(), &adreno())
}

fn kernels(plan: &Plan) -> Vec<&str> {
    plan.dispatches().iter().map(|one| one.kernel).collect()
}

/// Layers of Llama 3.2 1B's shape. The slots are weights, hidden state, table and cache, and the
/// lengths are new tokens and keys.
pub fn llama(layers: usize) -> Lowered {
    let (tokens, keys) = (Size::variable(0, 512), Size::variable(1, CAPACITY));
    let hidden = Tensor::new(1, F32, Shape::rows(tokens, 2048));
    let table = Tensor::new(2, F32, Shape::rows(tokens, 64));
    let (b, mut end) = (&mut Builder::new(), 0);
    let mut project = |b: &mut Builder<'_>, input: Tensor, heads, channels| {
        let matrix = Matrix::new(0, input.shape.width(), heads * channels).at(end);
        end = matrix.bytes().end;
        b.local(Gemm::new(input, matrix).with_heads(heads))
    };
    for layer in 0..layers {
        let cached = Shape::rows(keys, 64).with_heads(8);
        let cache = Tensor::cache(3, layer * CAPACITY * TOKEN_BYTES, F16, cached);
        let input = b.local(Norm::rms(hidden, 1e-5));
        let [q, k, v] = [32, 8, 8].map(|heads| project(b, input, heads, 64));
        let [q, k] = [q, k].map(|it| b.local(Rope::new(it, table, Pairing::SplitHalf)));
        b.write(Op::Append(k), cache[0]);
        b.write(Op::Append(v), cache[1]);
        let attended = b.local(Attention::new(q, cache[0], cache[1]).with_causal(true));
        let update = project(b, attended, 1, 2048);
        b.write(Op::Add(hidden, update), hidden);
        let input = b.local(Norm::rms(hidden, 1e-5));
        let [gate, up] = [(); 2].map(|()| project(b, input, 1, 8192));
        let inner = b.local(Activate::new(Activation::Silu, gate).times(up));
        let update = project(b, inner, 1, 2048);
        b.write(Op::Add(hidden, update), hidden);
    }
    lower(b)
}

#[test]
fn a_decoded_token_reads_weights_and_cache_once_and_copies_neither() {
    let lowered = llama(1);
    let plan = lowered.plan(&[1, CAPACITY]).unwrap();
    let once = lowered.program().buffer_bytes(0) + CAPACITY * TOKEN_BYTES;
    let (traffic, scratch) = (plan.traffic(), plan.scratch_bytes());
    assert!(
        traffic.shared as f64 <= 1.06 * once as f64,
        "{traffic:?}, {once}"
    );
    assert!(scratch < 2 << 20, "{scratch}");
    assert_eq!(scratch, lowered.plan(&[1, 1]).unwrap().scratch_bytes());

    let users = |slot| {
        let is_slot = |argument: &Argument| matches!(*argument, Argument::Buffer(index) if (plan.buffers()[index].name, plan.buffers()[index].number) == (Lowered::SLOT, slot));
        let users = plan
            .dispatches()
            .iter()
            .filter(|one| one.arguments.iter().any(is_slot));
        users.map(|one| one.kernel).collect::<Vec<_>>()
    };
    assert_eq!(users(0), ["gemm"; 7]);
    assert_eq!(users(3), ["combine", "combine", "attend_few"]);
    let writes = lowered.writes(&[1, 100]);
    let cached = writes.iter().filter(|(slot, _)| *slot == 3);
    let bytes: usize = cached.map(|(_, bytes)| bytes.len()).sum();
    assert_eq!(bytes, TOKEN_BYTES);
}

#[test]
fn the_extremes_have_the_programs_of_every_run() {
    let lowered = llama(1);
    let names = |plan: &Plan| Vec::from_iter(plan.programs().iter().map(|one| one.name.clone()));
    let built: BTreeSet<_> = lowered.extremes().unwrap().iter().flat_map(names).collect();
    let runs = [
        [1, 1],
        [1, 5000],
        [16, 17],
        [17, 17],
        [100, 700],
        [512, CAPACITY],
    ];
    let used: BTreeSet<_> = runs
        .iter()
        .flat_map(|lengths| names(&lowered.plan(lengths).unwrap()))
        .collect();
    assert_eq!((used.len(), &used), (8, &built));
}

#[test]
fn scratch_does_not_grow_with_the_layers() {
    let [few, many] =
        [2, 16].map(|layers| llama(layers).plan(&[512, 512]).unwrap().scratch_bytes());
    assert_eq!(few, many);
}

#[test]
fn a_write_between_two_operations_keeps_them_apart() {
    let (rows, matrix) = (Shape::rows(40, 64), Matrix::new(0, 64, 64));
    let [x, y] = [1, 2].map(|slot| Tensor::new(slot, F32, rows));
    let gate = Tensor::new(3, F32, Shape::vector(64));
    let plan = |disturbed: Tensor| {
        let mut builder = Builder::new();
        let first = builder.local(Gemm::new(x, matrix));
        let gated = builder.local(Op::Multiply(first, gate));
        builder.write(Op::Exp2(disturbed), disturbed);
        builder.write(Op::Add(y, gated), y);
        builder.write(Gemm::new(x, matrix), y);
        lower(&builder).plan(&[]).unwrap()
    };
    assert_eq!(kernels(&plan(y)), ["quantise", "combine", "gemm", "gemm"]);
    assert_eq!(
        kernels(&plan(x)),
        ["quantise", "combine", "gemm", "quantise", "gemm"]
    );
    assert_eq!(
        kernels(&plan(gate)),
        ["quantise", "gemm", "combine", "combine", "gemm"]
    );
}

#[test]
fn what_cannot_fit_names_its_operation() {
    let x = Tensor::new(0, F16, Shape::rows(Size::variable(0, 1 << 20), 256));
    let mut builder = Builder::new();
    builder.write(Op::Exp2(x), x);
    let q = builder.local(Op::Copy(x));
    builder.local(Attention::new(q, x, x));
    let lowered = lower(&builder);
    let error = lowered.extremes().unwrap_err();
    assert_eq!(error.operation, 1);
    assert!(matches!(error.cause, Cause::Short { needed, found, .. } if needed == 2 * found));
    let error = lowered.plan(&[0]).unwrap_err();
    assert!(matches!(error.cause, Cause::Length { .. }));
    assert!(lowered.plan(&[1000]).is_ok());
}

#[test]
fn a_long_cache_fits_whichever_variant_was_chosen() {
    let queries = Tensor::new(0, F16, Shape::rows(Size::variable(0, 1024), 64));
    let [keys, values] = Tensor::cache(1, 0, F16, Shape::rows(Size::variable(1, 1 << 17), 64));
    let mut builder = Builder::new();
    builder.local(Attention::new(queries, keys, values));
    for &variant in AttentionVariant::ALL {
        let mut kernels = adreno();
        kernels.attention = variant;
        let lowered = Lowered::new(builder.program().unwrap(), &kernels);
        assert_eq!(lowered.extremes().err(), None, "{variant}");
    }
}
