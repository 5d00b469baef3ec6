//! Each rule of programs and of runs, with the words in which it refuses.

use bytemuck::cast_slice;
use heterovdiff_layout::LayoutError;
use heterovdiff_layout::program::Element::{BF16, F16, F32};
use heterovdiff_layout::program::*;

const TOKENS: Size = Size::variable(0, 40);
const KEYS: Size = Size::variable(1, 100);

/// 40 tokens of two heads of 32 channels.
fn heads(slot: usize) -> Tensor {
    Tensor::new(slot, F16, Shape::rows(TOKENS, 32).with_heads(2))
}

fn rows(slot: usize, tokens: impl Into<Size>, channels: impl Into<Size>) -> Tensor {
    Tensor::new(slot, F32, Shape::rows(tokens, channels))
}

fn cache(slot: usize) -> [Tensor; 2] {
    Tensor::cache(slot, 0, F16, Shape::rows(KEYS, 32).with_heads(2))
}

fn gemm() -> Gemm {
    Gemm::new(heads(0), Matrix::new(1, 64, 64))
}

fn attention() -> Attention {
    Attention::new(heads(0), heads(1), heads(2))
}

/// Five groups of 40 tokens.
fn cubes() -> Groups {
    Groups::in_runs([(2, 16), (1, 3)])
}

fn with<T>(mut value: T, change: impl FnOnce(&mut T)) -> T {
    change(&mut value);
    value
}

/// The records of a sound operation and then `op`, so that a refusal must name operation 1.
fn records(op: impl Into<Op>, output: Tensor) -> [Record; 2] {
    let mut records = [Record::EMPTY; 2];
    let mut builder = Builder::in_place(&mut records);
    builder.local(Op::Copy(heads(0)));
    builder.write(op, output);
    records
}

/// The local that the first of those makes.
fn local() -> Tensor {
    Builder::in_place(&mut []).local(Op::Copy(heads(0)))
}

fn parse(op: impl Into<Op>, output: Tensor) -> Result<(), Error> {
    let op = op.into();
    let outcome = Program::parse(cast_slice(&records(op, output))).map(drop);
    outcome.inspect_err(|error| assert_eq!(error.kind, Some(op.kind())))
}

trait Outcome {
    /// Demands a refusal of operation 1, in these words.
    #[track_caller]
    fn fails_with(self, words: &str);
}

impl<T> Outcome for Result<T, Error> {
    fn fails_with(self, words: &str) {
        let error = self.err().expect(words);
        assert_eq!(error.operation, 1, "{error}");
        assert!(error.to_string().contains(words), "{error}");
    }
}

/// Each kind, with each of its operands and options.
fn examples() -> Vec<(Op, Tensor)> {
    let (x, y, out, [keys, values]) = (heads(0), heads(1).at(64), heads(9), cache(3));
    let adapted = gemm().with_adapter(Matrix::new(2, 64, 8), Matrix::new(2, 8, 64).at(4096));
    let cached = Attention::new(x, keys, values).with_mask(rows(4, TOKENS, KEYS));
    let cached = cached.with_scale(0.5).with_causal(true);
    let norm = Norm::layer(local(), 1e-5).with_bias(y);
    let mut all = vec![
        gemm().with_heads(2).into(),
        adapted.with_bias(rows(3, 1, 64)).with_heads(2).into(),
        attention().into(),
        cached.with_last_key_count(Size::variable(2, 9)).into(),
        norm.into(),
        norm.with_modulation(x).into(),
        Norm::rms(x, 1e-6).with_gain(y).with_per_head(true).into(),
        Rope::new(x, y, Pairing::Adjacent).into(),
        Rope::new(x, rows(1, TOKENS, 32), Pairing::SplitHalf).into(),
        Activate::new(Activation::Silu, x).times(y).into(),
        attention().with_lists(cubes(), rows(4, 5, 5)).into(),
        Op::Add(x, y),
        Op::Multiply(local(), rows(1, 1, 1)),
        Op::Exp2(x.head_major()),
        Op::Copy(Tensor::new(0, BF16, x.shape)),
    ];
    let activate = |&function| Op::from(Activate::new(function, x));
    all.extend(Activation::ALL.iter().map(activate));
    let appends = [keys, values].map(|half| (Op::Append(x), half));
    let (fixed, pooled) = (rows(0, 40, 8), rows(1, 5, 8));
    let on_groups = [
        (Pool::new(fixed, cubes()).into(), pooled),
        (
            Unpool::new(fixed, fixed, pooled, cubes()).into(),
            rows(9, 40, 8),
        ),
        (Select::new(fixed, pooled, 2).into(), rows(9, 40, 5)),
    ];
    let all = all.into_iter().map(|op| (op, out));
    all.chain(appends).chain(on_groups).collect()
}

#[test]
fn records_give_back_every_kind_of_operation() {
    for (op, output) in examples() {
        // One byte in, since a message may hold records at any alignment.
        let bytes = [&[0], cast_slice::<_, u8>(&records(op, output))].concat();
        let read = Program::parse(&bytes[1..]).unwrap().get(1).unwrap();
        assert_eq!((read.op, read.output), (op, output));
    }
    let kinds = Vec::from_iter(examples().iter().map(|(op, _)| op.kind()));
    for kind in Kind::ALL {
        assert!(kinds.contains(kind), "{kind:?}");
    }
}

#[test]
fn malformed_records_are_refused() {
    let changed = |op: Op, change: fn(&mut Record)| {
        let records = with(records(op, heads(9)), |records| change(&mut records[1]));
        Program::parse(cast_slice(&records)).map(drop)
    };
    let (copy, gemm) = (Op::Copy(heads(0)), Op::from(gemm()));
    let lacks = "that its operation lacks";
    changed(copy, |r| r.size += 4).fails_with("the size of another version");
    changed(copy, |r| r.kind = 0).fails_with("the kind is unknown");
    changed(copy, |r| r.flags = code::CAUSAL).fails_with(lacks);
    changed(copy, |r| r.parameter = 1.0).fails_with(lacks);
    changed(copy, |r| r.count = 1).fails_with(lacks);
    changed(copy, |r| r.count_length = 1).fails_with(lacks);
    changed(copy, |r| r.groups = cubes()).fails_with(lacks);
    changed(attention().into(), |r| r.groups = cubes()).fails_with(lacks);
    changed(copy, |r| r.operands[1] = r.operands[0]).fails_with(lacks);
    changed(copy, |r| r.operands[4].index = 1).fails_with(lacks);
    changed(copy, |r| r.output.place = code::MATRIX).fails_with("output must be a tensor");
    changed(copy, |r| r.operands[0].element = 0).fails_with("input must be F32, F16 or BF16");
    changed(copy, |r| r.operands[0].lengths[0] = 1).fails_with("fixed batches and heads");
    changed(copy, |r| r.operands[0].lengths[2] = 1).fails_with("fixed batches and heads");
    changed(gemm, |r| r.operands[1] = r.operands[0]).fails_with("weights must be a matrix");
    changed(gemm, |r| r.operands[3] = r.operands[1]).fails_with("up factor must be a matrix");
    // An operand whose place was forgotten must not pass for one that is left out.
    changed(gemm, |r| r.operands[2].index = 3).fails_with("bias must be a tensor");
    changed(gemm, |r| r.operands[3].index = 3).fails_with("down factor must be a matrix");

    let whole = records(copy, heads(9));
    let bytes: &[u8] = cast_slice(&whole);
    Program::parse(&bytes[..bytes.len() - 1]).fails_with("cut short");
}

#[test]
fn a_program_has_a_limited_number_of_operations() {
    let mut one = [Record::EMPTY];
    let mut builder = Builder::in_place(&mut one);
    builder.write(Op::Copy(heads(0)), heads(1));
    builder.write(Op::Copy(heads(0)), heads(1));
    builder.program().fails_with("has no record left");

    let many = vec![one[0]; limits::OPERATIONS + 1];
    let error = Program::parse(cast_slice(&many)).unwrap_err();
    assert_eq!(error.operation, limits::OPERATIONS);
    assert!(error.to_string().contains("at most 65536 operations"));
}

#[test]
fn tensors_keep_to_their_limits() {
    let copy = |input| parse(Op::Copy(input), heads(9));
    let shaped = |shape| Tensor::new(0, F16, shape);
    let row = Shape::vector(1);
    for empty in [
        row.with_batches(0),
        row.with_heads(0),
        Shape::rows(0, 1),
        Shape::vector(0),
    ] {
        copy(shaped(empty)).fails_with("input must have no size of 0");
    }
    copy(rows(0, limits::TOKENS + 1, 1)).fails_with("at most 1048576 tokens");
    copy(shaped(row.with_heads(limits::HEADS + 1))).fails_with("1024 heads");
    copy(rows(0, limits::TOKENS, 513)).fails_with("at most 2^29 values");
    copy(shaped(row.with_batches(usize::MAX))).fails_with("at most 2^29 values");
    copy(rows(0, Size::variable(limits::LENGTHS, 4), 1)).fails_with("first 16 lengths");
    copy(rows(0, Size::variable(usize::MAX, 4), 1)).fails_with("first 16 lengths");
    copy(rows(0, 1, KEYS)).fails_with("a fixed number of channels");
    copy(heads(limits::SLOTS)).fails_with("a slot under 1024");
    copy(heads(0).at(limits::END - 1)).fails_with("end within 2 GiB");
    copy(heads(0).at(usize::MAX - 1)).fails_with("end within 2 GiB");
    copy(heads(0).with_strides([0, usize::MAX, 32, 1])).fails_with("end within 2 GiB");
    copy(heads(0).at(1)).fails_with("start on a multiple");
    copy(cache(0)[0]).fails_with("input cannot be a cache");

    let largest = shaped(Shape::rows(limits::TOKENS, 512));
    parse(Op::Copy(largest), largest).unwrap();
    let last = Size::variable(15, 4);
    parse(Op::Copy(rows(1023, last, 1)), rows(9, last, 1)).unwrap();
}

/// Such a stride is never checked against a buffer, so an engine could overflow in scaling it.
#[test]
fn an_axis_of_at_most_one_has_no_stride() {
    let one = rows(0, Size::variable(0, 1), 8);
    let mut records = records(Op::Copy(one), one);
    records[1].operands[0].strides = [u32::MAX, u32::MAX, u32::MAX, 1];
    let program = Program::parse(cast_slice(&records)).unwrap();
    assert_eq!(program.get(1).unwrap().op, Op::Copy(one));
    assert_eq!(one.strides, [0, 0, 0, 1]);
}

#[test]
fn a_local_is_the_unchanged_result_of_an_earlier_operation() {
    let own = with(local(), |x| x.place = Place::Local(1));
    let wider = with(local(), |x| x.element = F32);
    for changed in [own, wider, with(local(), |x| x.shape.heads = 1)] {
        parse(Op::Copy(changed), heads(9)).fails_with("unchanged result of an earlier operation");
    }
    parse(Op::Copy(local().at(2)), heads(9)).fails_with("no offset, if local");
    parse(Op::Copy(local().head_major()), heads(9)).fails_with("no strides");
    parse(Op::Copy(heads(0)), local()).fails_with("its operation's number");
    parse(Op::Copy(local()), own).unwrap();
}

#[test]
fn an_output_clobbers_nothing() {
    let (x, y) = (heads(0), heads(1));
    for strides in [[0, 0, 32, 1], [0, 64, 31, 1], [0, 63, 32, 1], [0, 64, 1, 1]] {
        parse(Op::Copy(x), y.with_strides(strides)).fails_with("keep its values apart");
    }
    parse(Op::Copy(x), x.at(2)).fails_with("the output overlaps the input");
    parse(Op::Copy(x), x.head_major()).fails_with("the output overlaps the input");
    parse(Op::Add(x, rows(0, 1, 1)), x).fails_with("overlaps the second input");
    parse(gemm(), x).fails_with("the output overlaps the input");
    parse(gemm(), y).fails_with("the output overlaps the weights");
    parse(attention(), heads(2)).fails_with("the output overlaps the values");
    parse(Op::Append(x), cache(0)[0]).fails_with("the output overlaps the input");
    parse(Op::Add(x, x), x).unwrap();
    parse(Op::Copy(x), x.at(x.bytes(&[]).end)).unwrap();
}

#[test]
fn a_gemm_s_operands_fit_together() {
    let with_weights = |matrix| parse(Gemm::new(heads(0), matrix), heads(9));
    for (inputs, outputs) in [(0, 64), (limits::INPUTS + 1, 64), (64, 0)] {
        with_weights(Matrix::new(1, inputs, outputs))
            .fails_with("1 to 65536 inputs, and an output");
    }
    with_weights(Matrix::new(1, 64, usize::MAX)).fails_with("weights must end within 2 GiB");
    with_weights(Matrix::new(1024, 64, 64)).fails_with("weights must have a slot under 1024");
    with_weights(Matrix::new(1, 64, 64).at(64)).fails_with("weights must start on a multiple");
    with_weights(Matrix::new(1, 63, 64)).fails_with("as the weights have inputs");
    with_weights(Matrix::new(1, 64, 63)).fails_with("as the weights have outputs");
    parse(gemm(), rows(9, 40, 64)).fails_with("must have the input's rows");
    let bias = rows(2, 1, 64);
    let spread = bias.with_strides([0, 0, 0, 2]);
    let half = with(bias, |x| x.element = F16);
    for wrong in [rows(2, 1, 63), half, spread, local()] {
        parse(gemm().with_bias(wrong), heads(9)).fails_with("bias must be a vector in a buffer");
    }
    for [a, b, c, d] in [
        [63, 8, 8, 64],
        [64, 8, 9, 64],
        [64, 8, 8, 63],
        [64, 1025, 1025, 64],
    ] {
        let op = gemm().with_adapter(Matrix::new(2, a, b), Matrix::new(3, c, d));
        parse(op, heads(9)).fails_with("the adapter must lead from");
    }
}

#[test]
fn attention_s_operands_fit_together() {
    let attend = |op: Attention| parse(op, heads(9));
    let (x, [keys, values]) = (heads(0), cache(3));
    attend(Attention::new(rows(0, 1, 513), x, x))
        .fails_with("queries must have heads of at most 512");
    let narrow = Shape::rows(TOKENS, 31);
    for wrong in [x.shape.with_batches(2), x.shape.with_heads(3), narrow] {
        let wrong = Tensor::new(1, F16, wrong);
        attend(Attention::new(x, wrong, wrong)).fails_with("keys must have the queries' batches");
    }
    attend(Attention::new(x, x, values)).fails_with("values must have the keys' shape");
    attend(Attention::new(x, values, values)).fails_with("their own half of a cache");
    attend(Attention::new(x, keys, keys)).fails_with("their own half of a cache");
    attend(Attention::new(keys, keys, values)).fails_with("queries cannot be a cache");
    parse(attention(), rows(9, TOKENS, 64)).fails_with("output must have the queries' shape");
    for mask in [rows(4, TOKENS, 40), rows(4, TOKENS, 1), rows(4, 2, TOKENS)] {
        attend(attention().with_mask(mask)).fails_with("mask must have a channel for each key");
    }
    for scale in [0.0, -1.0, 2e-4, 257.0, f32::NAN] {
        attend(attention().with_scale(scale)).fails_with("scale must be from 2^-12 to 2^8");
    }
    for count in [0, u32::MAX as usize] {
        attend(attention().with_last_key_count(count))
            .fails_with("count must be from 1 to 4294967294");
    }
    attend(attention().with_last_key_count(Size::variable(16, 2))).fails_with("first 16 lengths");
}

#[test]
fn only_an_append_writes_a_cache() {
    let (x, [keys, _]) = (heads(0), cache(3));
    parse(Op::Copy(x), keys).fails_with("can be a cache only in an append");
    parse(Op::Append(x), with(keys, |x| x.element = BF16)).fails_with("F16 or F32, if a cache");
    parse(Op::Append(x), keys.at(1024)).fails_with("start on a multiple");
    parse(Op::Append(x), keys.head_major()).fails_with("no strides");
    parse(Op::Append(rows(0, 1, 513)), keys).fails_with("heads of at most 512");
    let long = with(x.shape, |shape| shape.tokens = 101.into());
    for wrong in [x.shape.with_batches(2), x.shape.with_heads(1), long] {
        parse(Op::Append(Tensor::new(0, F16, wrong)), keys)
            .fails_with("must have the cache's batches");
    }
}

#[test]
fn an_append_may_write_a_plain_buffer_with_any_head_size() {
    let (new, all) = (rows(0, TOKENS, 4096), rows(9, KEYS, 4096));
    assert_eq!(
        parse(Op::Append(new), with(all, |x| x.element = BF16)),
        Ok(())
    );
    parse(Op::Append(new), rows(9, 39, 4096)).fails_with("fit its capacity");
    parse(Op::Append(new), rows(9, KEYS, 4095)).fails_with("heads and head size");
    parse(Op::Append(new), all.with_strides([0, 4095, 0, 1])).fails_with("keep its values apart");
    parse(Op::Append(new), new).fails_with("the output overlaps the input");
    let own = with(local(), |x| x.place = Place::Local(1));
    parse(Op::Append(heads(0)), own).fails_with("cannot be local in an append");
}

/// 70 outputs of 45 inputs. One is all zeros, and one too small for a scale.
fn weights() -> (Matrix, Vec<f32>) {
    let weight = |at: usize| match at / 45 {
        3 => 0.0,
        40 => 1e-38,
        output => (at as f32).sin() * (1 + output) as f32,
    };
    let matrix = Matrix::new(0, 45, 70).at(256);
    (matrix, (0..45 * 70).map(weight).collect())
}

#[test]
fn a_matrix_is_quantised_some_outputs_at_a_time_and_read_back() {
    let (matrix, weights) = weights();
    let [mut whole, mut pieced] = [(); 2].map(|()| vec![0; matrix.bytes().end + 8]);
    matrix.quantise(&mut whole, &weights).unwrap();
    // What the outputs held must not show, and later outputs must survive earlier ones.
    matrix.quantise(&mut pieced, &[1.0; 45 * 70]).unwrap();
    for (first, end) in [(33, 70), (70, 70), (1, 33), (0, 1)] {
        let rows = &weights[45 * first..45 * end];
        matrix.quantise_outputs(&mut pieced, first, rows).unwrap();
    }
    assert_eq!(pieced, whole);

    let mut found = [f32::NAN; 45];
    for (output, row) in weights.chunks(45).enumerate() {
        matrix
            .dequantise_output(&whole, output, &mut found)
            .unwrap();
        let half_a_level = (1 + output) as f32 / 254.0;
        let is_near = |(a, b): (&f32, &f32)| (a - b).abs() <= half_a_level;
        assert!(found.iter().zip(row).all(is_near), "output {output}");
    }
}

#[test]
fn outputs_outside_a_matrix_are_refused() {
    let (matrix, mut weights) = weights();
    let (mut buffer, rows) = (vec![0; matrix.bytes().end], "whole rows that fit");
    let refuses = |outcome: Result<(), LayoutError>, words| {
        let error = outcome.expect_err(words).to_string();
        assert!(error.contains(words), "{error}");
    };
    // The padding has room for outputs up to 96.
    for (first, count) in [(0, 44), (69, 90), (71, 0), (usize::MAX, 45)] {
        refuses(
            matrix.quantise_outputs(&mut buffer, first, &weights[..count]),
            rows,
        );
    }
    refuses(
        Matrix::new(0, 0, 1).quantise_outputs(&mut buffer, 0, &[]),
        rows,
    );
    let row = &mut weights[..45];
    refuses(
        matrix.quantise_outputs(&mut buffer[1..], 0, row),
        "weight buffer",
    );
    refuses(
        matrix.dequantise_output(&buffer[1..], 0, row),
        "weight buffer",
    );
    refuses(matrix.dequantise_output(&buffer, 70, row), rows);
    refuses(
        matrix.dequantise_output(&buffer, 0, &mut row[1..]),
        "44 elements where 45",
    );
    row[44] = f32::INFINITY;
    refuses(matrix.quantise_outputs(&mut buffer, 0, row), "not finite");
    assert!(buffer.iter().all(|&byte| byte == 0));
}

#[test]
fn row_operations_broadcast_only_from_one() {
    let (x, out, row) = (heads(0), heads(9), rows(1, 1, 32));
    let batched = Tensor::new(1, F16, x.shape.with_batches(2));
    for wrong in [rows(1, 40, 32), rows(1, 1, 16), batched] {
        parse(Op::Add(x, wrong), out).fails_with("second input must have the output's size, or 1");
    }
    parse(Norm::rms(row, 1e-6), out).fails_with("input must have the output's shape");
    for eps in [0.0, 1.5, f32::NAN] {
        parse(Norm::rms(x, eps), out).fails_with("eps must be from 1e-30 to 1");
    }
    let unscaled = with(Norm::rms(x, 1e-6), |op| op.modulated = true);
    parse(unscaled, out).fails_with("modulation must have a gain");
    let wide = Tensor::new(0, F16, Shape::vector(1).with_heads(257));
    parse(Norm::rms(wide, 1e-6), wide).fails_with("at most 16384 values");
    parse(Norm::rms(wide, 1e-6).with_per_head(true), wide).unwrap();

    let rope = |input, table| Rope::new(input, table, Pairing::Adjacent);
    parse(rope(row, row), out).fails_with("input must have the output's shape");
    parse(rope(x, rows(1, 1, 1)), out).fails_with("the same even number of channels");
    for (channels, words) in [(7, "the same even number"), (514, "at most 512 channels")] {
        let row = rows(0, 1, channels);
        parse(rope(row, row), row).fails_with(words);
    }
}

type Buffers = [Option<Binding>; 10];

/// Ten buffers of a mebibyte, one after the other.
fn buffers() -> Buffers {
    std::array::from_fn(|slot| Some(Binding::new(0, slot << 20, 1 << 20, true)))
}

fn check_run(records: &[Record], buffers: &Buffers, lengths: &[usize]) -> Result<(), Error> {
    Program::parse(cast_slice(records))?.check_run(&|slot| *buffers.get(slot)?, lengths)
}

#[test]
fn a_run_s_lengths_are_in_range() {
    let run = |records: [Record; 2], lengths: &[usize]| check_run(&records, &buffers(), lengths);
    let append = records(Op::Append(heads(0)), cache(3)[0]);

    run(append, &[5]).fails_with("(append): length 1 must be from 1 to 100, and is missing");
    run(append, &[5, 0]).fails_with("and is 0");
    run(append, &[5, 101]).fails_with("and is 101");
    run(append, &[5, 4]).fails_with("cache must count the new tokens");
    assert_eq!(run(append, &[40, 40, usize::MAX]), Ok(()));

    let counted = attention().with_last_key_count(Size::variable(1, 9));
    run(records(counted, heads(9)), &[5, 10]).fails_with("from 1 to 9, and is 10");
}

#[test]
fn a_run_s_buffers_hold_their_tensors() {
    let run = |op: Op, output, slot: usize, binding| {
        let buffers = with(buffers(), |all| all[slot] = binding);
        check_run(&records(op, output), &buffers, &[5, 5])
    };
    let (gemm, out) = (Op::from(gemm()), heads(9));
    let bound = |slot, binding| run(gemm, out, slot, binding);
    let at = |start, bytes, writable| Some(Binding::new(1, start, bytes, writable));
    bound(1, None).fails_with("slot 1 needs 4352 bytes for the weights, and has no buffer");
    bound(1, at(0, 4351, true)).fails_with("and its buffer has 4351");
    bound(9, at(0, 639, true)).fails_with("slot 9 needs 640 bytes for the output");
    bound(1, at(2, 4352, true)).fails_with("weights must be in a buffer that is aligned");
    bound(9, at(1, 640, true)).fails_with("output must be in a buffer that is aligned");
    bound(9, at(0, 640, false)).fails_with("output must be in a writable buffer");
    assert_eq!(run(gemm, out, 9, at(2, 640, true)), Ok(()));
    assert_eq!(run(gemm, out, 1, at(4, 4352, false)), Ok(()));

    // A cache needs all its bytes, however few tokens it holds.
    let append = |binding| run(Op::Append(heads(0)), cache(3)[0], 3, binding);
    append(at(0, 16_383, true)).fails_with("needs 16384 bytes");
    append(at(1024, 16_384, true)).fails_with("2048 for a cache");
}

#[test]
fn a_written_buffer_shares_no_byte_with_another_that_is_used() {
    let records = records(Op::Add(heads(0), heads(5)), heads(9));
    let run = |slot: usize, binding| {
        // Slots with no buffer must not hide those after them.
        let buffers = with(buffers(), |all| (all[1], all[slot]) = (None, Some(binding)));
        check_run(&records, &buffers, &[5])
    };
    let last_bytes = Binding::new(0, (10 << 20) - 2, 1 << 20, false);
    let words = "the buffer of slot 9 is written, and overlaps that of slot 5";
    run(5, last_bytes).fails_with(words);
    assert_eq!(run(4, last_bytes), Ok(()));
    assert_eq!(run(5, with(last_bytes, |one| one.memory = 1)), Ok(()));
    assert_eq!(run(5, with(last_bytes, |one| one.start += 2)), Ok(()));
    assert_eq!(run(5, buffers()[0].unwrap()), Ok(()));
}

/// Sums of what is accepted must fit 32 bits, whatever the width of `usize` here.
#[test]
fn no_two_extreme_words_cause_a_panic_or_pass_2_gib() {
    const WORDS: usize = size_of::<Record>() / 4;
    let extremes = [0, 1 << 16, 1 << 30, 1 << 31, u32::MAX];
    let last_page = usize::MAX - 2047;
    let huge = |slot| Some(Binding::new(slot as u64, last_page, usize::MAX, true));
    let mut accepted = 0;
    for (op, output) in examples() {
        let sound = records(op, output);
        // A size and its stride are four words apart.
        for (at, apart) in (WORDS..2 * WORDS).flat_map(|at| [(at, 0), (at, 1), (at, 4)]) {
            for (first, second) in extremes.into_iter().flat_map(|a| extremes.map(|b| (a, b))) {
                let mut records = sound;
                let words: &mut [u32] = bytemuck::cast_slice_mut(&mut records);
                (words[at], words[(at + apart).min(2 * WORDS - 1)]) = (first, second);
                let Ok(program) = Program::parse(cast_slice(&records)) else {
                    continue;
                };
                accepted += 1;
                let outcome = program.check_run(&huge, &[1; limits::LENGTHS]);
                if outcome.is_err() {
                    outcome.fails_with("must count the new tokens");
                }
                let Operation { op, output, .. } = program.get(1).unwrap();
                for tensor in op.inputs().map(|(_, input)| input).chain([output]) {
                    let axes = tensor.shape.at(&[]).into_iter().zip(tensor.strides);
                    let last: u128 = axes.map(|(size, by)| (size as u128 - 1) * by as u128).sum();
                    let end = tensor.offset as u128 + (last + 1) * tensor.element.bytes() as u128;
                    assert!(end < 1 << 31, "{tensor:?}");
                }
            }
        }
    }
    assert!(accepted > 1000, "{accepted}");
}

#[test]
fn groups_cover_their_tokens_in_order() {
    let groups = Groups::in_runs([(2, 64), (0, 9), (1, 5), (0, 3)]);
    assert!(
        groups
            .ranges(140)
            .eq([0..64, 64..128, 128..133, 133..136, 136..139, 139..140])
    );
    assert!(groups.ranges(70).eq([0..64, 64..70]));
    for (group, mut tokens) in groups.ranges(200).enumerate() {
        assert!(tokens.all(|token| groups.containing(token) == group));
    }
}

#[test]
fn sparse_attention_has_rules() {
    let sparse = |op: Attention, groups, lists| parse(op.with_lists(groups, lists), heads(9));
    let lists = rows(4, 5, 5);
    sparse(attention(), cubes(), rows(4, 1, 5)).unwrap();
    sparse(attention(), cubes(), rows(4, 4, 5)).fails_with("a token for each group of queries");
    sparse(attention(), cubes(), rows(4, 5, 1)).fails_with("a channel for each group of keys");
    for op in [
        attention().with_causal(true),
        attention().with_last_key_count(2),
        attention().with_mask(rows(5, 1, TOKENS)),
    ] {
        sparse(op, cubes(), lists).fails_with("cannot go with a mask, causality or");
    }
    for groups in [
        Groups::of(0),
        Groups::of(257),
        Groups::in_runs([]),
        Groups::in_runs([(1, 8), (1, 0)]),
        Groups::in_runs([(1, 8); 9]),
    ] {
        sparse(attention(), groups, lists).fails_with("groups must be 1 to 8 runs");
    }
    let many = rows(1, 16385, 32);
    sparse(
        Attention::new(heads(0), many, many),
        Groups::of(1),
        rows(4, 1, 16385),
    )
    .fails_with("at most 16384 groups");
}

#[test]
fn the_operations_on_groups_have_rules() {
    let (x, pooled, out) = (rows(0, 40, 8), rows(1, 5, 8), rows(9, 40, 8));
    let for_each = "but a token for each group";
    parse(Pool::new(x, cubes()), out).fails_with(for_each);
    parse(Pool::new(heads(0), cubes()), pooled).fails_with("a fixed number of tokens");
    parse(Pool::new(rows(0, 40, 513), cubes()), rows(1, 5, 513)).fails_with("at most 512");
    parse(Unpool::new(x, x, x, cubes()), out).fails_with(for_each);
    parse(Unpool::new(x, pooled, pooled, cubes()), out).fails_with("the output's shape");
    let in_place = parse(Unpool::new(x, out, pooled, cubes()), x);
    assert_eq!(in_place.unwrap_err().cause, Cause::Aliased("input"));

    let flags = rows(9, 40, 5);
    for count in [0, 6] {
        parse(Select::new(x, pooled, count), flags).fails_with("from 1 to the number of keys");
    }
    parse(Select::new(x, pooled, 2), out).fails_with("a channel for each key");
    parse(Select::new(x, rows(1, 5, 9), 2), flags).fails_with("the queries' batches and head size");
    parse(Select::new(x, rows(1, 16385, 8), 2), flags).fails_with("at most 16384 tokens");
    let [cached, _] = Tensor::cache(1, 0, F16, pooled.shape);
    parse(Select::new(x, cached, 2), flags).fails_with("cannot be a cache");
}
