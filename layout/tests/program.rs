//! Each rule of programs and of runs, with the words in which it refuses.

use bytemuck::cast_slice;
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

#[track_caller]
fn assert_blames(error: Error, words: &str) {
    assert_eq!(error.operation, 1, "{error}");
    assert!(error.to_string().contains(words), "{error}");
}

#[track_caller]
fn refuses(op: impl Into<Op>, output: Tensor, words: &str) {
    let op = op.into();
    let error = Program::parse(cast_slice(&records(op, output))).unwrap_err();
    assert_eq!(error.kind, Some(op.kind()));
    assert_blames(error, words);
}

#[track_caller]
fn accepts(op: impl Into<Op>, output: Tensor) {
    Program::parse(cast_slice(&records(op, output))).unwrap();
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
        Op::Add(x, y),
        Op::Multiply(local(), rows(1, 1, 1)),
        Op::Exp2(x.head_major()),
        Op::Copy(Tensor::new(0, BF16, x.shape)),
    ];
    all.extend(
        Activation::ALL
            .iter()
            .map(|&function| Op::from(Activate::new(function, x))),
    );
    let appends = [keys, values].map(|half| (Op::Append(x), half));
    all.into_iter().map(|op| (op, out)).chain(appends).collect()
}

#[test]
fn records_give_back_every_kind_of_operation() {
    for (op, output) in examples() {
        // One byte in, since a message may hold records at any alignment.
        let bytes = [&[0], cast_slice::<_, u8>(&records(op, output))].concat();
        let read = Program::parse(&bytes[1..]).unwrap().get(1).unwrap();
        assert_eq!((read.op, read.output), (op, output));
    }
    for &kind in Kind::ALL {
        assert!(
            examples().iter().any(|(op, _)| op.kind() == kind),
            "{kind:?}"
        );
    }
}

#[test]
fn malformed_records_are_refused() {
    let refuses = |op: Op, change: fn(&mut Record), words| {
        let records = with(records(op, heads(9)), |records| change(&mut records[1]));
        assert_blames(Program::parse(cast_slice(&records)).unwrap_err(), words);
    };
    let (copy, gemm) = (Op::Copy(heads(0)), Op::from(gemm()));
    let lacks = "that its operation lacks";
    refuses(copy, |r| r.size += 4, "the size of another version");
    refuses(copy, |r| r.kind = 0, "the kind is unknown");
    refuses(copy, |r| r.flags = code::CAUSAL, lacks);
    refuses(copy, |r| r.parameter = 1.0, lacks);
    refuses(copy, |r| r.count = 1, lacks);
    refuses(copy, |r| r.count_length = 1, lacks);
    refuses(copy, |r| r.operands[1] = r.operands[0], lacks);
    refuses(copy, |r| r.operands[4].index = 1, lacks);
    refuses(
        copy,
        |r| r.output.place = code::MATRIX,
        "output must be a tensor",
    );
    refuses(
        copy,
        |r| r.operands[0].element = 0,
        "input must be F32, F16 or BF16",
    );
    refuses(
        copy,
        |r| r.operands[0].lengths[0] = 1,
        "fixed batches and heads",
    );
    refuses(
        copy,
        |r| r.operands[0].lengths[2] = 1,
        "fixed batches and heads",
    );
    refuses(
        gemm,
        |r| r.operands[1] = r.operands[0],
        "weights must be a matrix",
    );
    refuses(
        gemm,
        |r| r.operands[3] = r.operands[1],
        "up factor must be a matrix",
    );
    // An operand whose place was forgotten must not pass for one that is left out.
    refuses(gemm, |r| r.operands[2].index = 3, "bias must be a tensor");
    refuses(
        gemm,
        |r| r.operands[3].index = 3,
        "down factor must be a matrix",
    );

    let whole = records(copy, heads(9));
    let bytes: &[u8] = cast_slice(&whole);
    assert_blames(
        Program::parse(&bytes[..bytes.len() - 1]).unwrap_err(),
        "cut short",
    );
}

#[test]
fn a_program_has_a_limited_number_of_operations() {
    let mut one = [Record::EMPTY];
    let mut builder = Builder::in_place(&mut one);
    builder.write(Op::Copy(heads(0)), heads(1));
    builder.write(Op::Copy(heads(0)), heads(1));
    assert_blames(builder.program().unwrap_err(), "has no record left");

    let many = vec![one[0]; limits::OPERATIONS + 1];
    let error = Program::parse(cast_slice(&many)).unwrap_err();
    assert_eq!(error.operation, limits::OPERATIONS);
    assert!(error.to_string().contains("at most 65536 operations"));
}

#[test]
fn tensors_keep_to_their_limits() {
    let input = |input: Tensor, words| refuses(Op::Copy(input), heads(9), words);
    let shaped = |shape| Tensor::new(0, F16, shape);
    let row = Shape::vector(1);
    for empty in [
        row.with_batches(0),
        row.with_heads(0),
        Shape::rows(0, 1),
        Shape::vector(0),
    ] {
        input(shaped(empty), "input must have no size of 0");
    }
    input(rows(0, limits::TOKENS + 1, 1), "at most 1048576 tokens");
    input(shaped(row.with_heads(limits::HEADS + 1)), "1024 heads");
    input(rows(0, limits::TOKENS, 513), "at most 2^29 values");
    input(shaped(row.with_batches(usize::MAX)), "at most 2^29 values");
    input(
        rows(0, Size::variable(limits::LENGTHS, 4), 1),
        "first 16 lengths",
    );
    input(
        rows(0, Size::variable(usize::MAX, 4), 1),
        "first 16 lengths",
    );
    input(rows(0, 1, KEYS), "a fixed number of channels");
    input(heads(limits::SLOTS), "a slot under 1024");
    input(heads(0).at(limits::END - 1), "end within 2 GiB");
    input(heads(0).at(usize::MAX - 1), "end within 2 GiB");
    input(
        heads(0).with_strides([0, usize::MAX, 32, 1]),
        "end within 2 GiB",
    );
    input(heads(0).at(1), "start on a multiple");
    input(cache(0)[0], "input cannot be a cache");

    let largest = shaped(Shape::rows(limits::TOKENS, 512));
    accepts(Op::Copy(largest), largest);
    accepts(
        Op::Copy(rows(1023, Size::variable(15, 4), 1)),
        rows(9, Size::variable(15, 4), 1),
    );
}

/// Such a stride is never checked against a buffer, so an engine could overflow in scaling it.
#[test]
fn an_axis_of_at_most_one_has_no_stride() {
    let one = rows(0, Size::variable(0, 1), 8);
    let mut records = records(Op::Copy(one), one);
    records[1].operands[0].strides = [u32::MAX, u32::MAX, u32::MAX, 1];
    let read = Program::parse(cast_slice(&records))
        .unwrap()
        .get(1)
        .unwrap();
    assert_eq!(read.op, Op::Copy(one));
    assert_eq!(one.strides, [0, 0, 0, 1]);
}

#[test]
fn a_local_is_the_unchanged_result_of_an_earlier_operation() {
    let own = with(local(), |x| x.place = Place::Local(1));
    let changes = [
        own,
        with(local(), |x| x.element = F32),
        with(local(), |x| x.shape.heads = 1),
    ];
    for changed in changes {
        refuses(
            Op::Copy(changed),
            heads(9),
            "unchanged result of an earlier operation",
        );
    }
    refuses(Op::Copy(local().at(2)), heads(9), "no offset, if local");
    refuses(Op::Copy(local().head_major()), heads(9), "no strides");
    refuses(Op::Copy(heads(0)), local(), "its operation's number");
    accepts(Op::Copy(local()), own);
}

#[test]
fn an_output_clobbers_nothing() {
    let (x, y) = (heads(0), heads(1));
    for strides in [[0, 0, 32, 1], [0, 64, 31, 1], [0, 63, 32, 1], [0, 64, 1, 1]] {
        refuses(
            Op::Copy(x),
            y.with_strides(strides),
            "keep its values apart",
        );
    }
    refuses(Op::Copy(x), x.at(2), "the output overlaps the input");
    refuses(Op::Copy(x), x.head_major(), "the output overlaps the input");
    refuses(Op::Add(x, rows(0, 1, 1)), x, "overlaps the second input");
    refuses(gemm(), x, "the output overlaps the input");
    refuses(gemm(), y, "the output overlaps the weights");
    refuses(attention(), heads(2), "the output overlaps the values");
    refuses(Op::Append(x), cache(0)[0], "the output overlaps the input");
    accepts(Op::Add(x, x), x);
    accepts(Op::Copy(x), x.at(x.bytes(&[]).end));
}

#[test]
fn a_gemm_s_operands_fit_together() {
    let weights = |matrix, words| refuses(Gemm::new(heads(0), matrix), heads(9), words);
    for (inputs, outputs) in [(0, 64), (limits::INPUTS + 1, 64), (64, 0)] {
        weights(
            Matrix::new(1, inputs, outputs),
            "1 to 65536 inputs, and an output",
        );
    }
    weights(
        Matrix::new(1, 64, usize::MAX),
        "weights must end within 2 GiB",
    );
    weights(
        Matrix::new(1024, 64, 64),
        "weights must have a slot under 1024",
    );
    weights(
        Matrix::new(1, 64, 64).at(64),
        "weights must start on a multiple",
    );
    weights(Matrix::new(1, 63, 64), "as the weights have inputs");
    weights(Matrix::new(1, 64, 63), "as the weights have outputs");
    refuses(gemm(), rows(9, 40, 64), "must have the input's rows");
    let bias = rows(2, 1, 64);
    let spread = bias.with_strides([0, 0, 0, 2]);
    for wrong in [
        rows(2, 1, 63),
        with(bias, |x| x.element = F16),
        spread,
        local(),
    ] {
        refuses(
            gemm().with_bias(wrong),
            heads(9),
            "bias must be a vector in a buffer",
        );
    }
    for [a, b, c, d] in [
        [63, 8, 8, 64],
        [64, 8, 9, 64],
        [64, 8, 8, 63],
        [64, 1025, 1025, 64],
    ] {
        let op = gemm().with_adapter(Matrix::new(2, a, b), Matrix::new(3, c, d));
        refuses(op, heads(9), "the adapter must lead from");
    }
}

#[test]
fn attention_s_operands_fit_together() {
    let op = |op: Attention, words| refuses(op, heads(9), words);
    let (x, [keys, values]) = (heads(0), cache(3));
    op(
        Attention::new(rows(0, 1, 513), x, x),
        "queries must have heads of at most 512",
    );
    for wrong in [
        x.shape.with_batches(2),
        x.shape.with_heads(3),
        Shape::rows(TOKENS, 31),
    ] {
        let wrong = Tensor::new(1, F16, wrong);
        op(
            Attention::new(x, wrong, wrong),
            "keys must have the queries' batches",
        );
    }
    op(
        Attention::new(x, x, values),
        "values must have the keys' shape",
    );
    op(
        Attention::new(x, values, values),
        "their own half of a cache",
    );
    op(Attention::new(x, keys, keys), "their own half of a cache");
    op(
        Attention::new(keys, keys, values),
        "queries cannot be a cache",
    );
    refuses(
        attention(),
        rows(9, TOKENS, 64),
        "output must have the queries' shape",
    );
    for mask in [rows(4, TOKENS, 40), rows(4, TOKENS, 1), rows(4, 2, TOKENS)] {
        op(
            attention().with_mask(mask),
            "mask must have a channel for each key",
        );
    }
    for scale in [0.0, -1.0, 2e-4, 257.0, f32::NAN] {
        op(
            attention().with_scale(scale),
            "scale must be from 2^-12 to 2^8",
        );
    }
    for count in [0, limits::TOKENS + 1] {
        op(
            attention().with_last_key_count(count),
            "count must be from 1 to 1048576",
        );
    }
    op(
        attention().with_last_key_count(Size::variable(16, 2)),
        "first 16 lengths",
    );
}

#[test]
fn only_an_append_writes_a_cache() {
    let (x, [keys, _]) = (heads(0), cache(3));
    refuses(Op::Copy(x), keys, "a cache in an append, and nowhere else");
    refuses(
        Op::Append(x),
        heads(9),
        "a cache in an append, and nowhere else",
    );
    refuses(
        Op::Append(x),
        with(keys, |x| x.element = BF16),
        "F16 or F32, if a cache",
    );
    refuses(Op::Append(x), keys.at(1024), "start on a multiple");
    refuses(Op::Append(x), keys.head_major(), "no strides");
    refuses(Op::Append(rows(0, 1, 513)), keys, "heads of at most 512");
    let long = with(x.shape, |shape| shape.tokens = 101.into());
    for wrong in [x.shape.with_batches(2), x.shape.with_heads(1), long] {
        refuses(
            Op::Append(Tensor::new(0, F16, wrong)),
            keys,
            "must have the cache's batches",
        );
    }
}

#[test]
fn row_operations_broadcast_only_from_one() {
    let (x, out, row) = (heads(0), heads(9), rows(1, 1, 32));
    for wrong in [
        rows(1, 40, 32),
        rows(1, 1, 16),
        Tensor::new(1, F16, x.shape.with_batches(2)),
    ] {
        refuses(
            Op::Add(x, wrong),
            out,
            "second input must have the output's size, or 1",
        );
    }
    refuses(
        Norm::rms(row, 1e-6),
        out,
        "input must have the output's shape",
    );
    for eps in [0.0, 1.5, f32::NAN] {
        refuses(Norm::rms(x, eps), out, "eps must be from 1e-30 to 1");
    }
    let unscaled = with(Norm::rms(x, 1e-6), |op| op.modulated = true);
    refuses(unscaled, out, "modulation must have a gain");
    let wide = Tensor::new(0, F16, Shape::vector(1).with_heads(257));
    refuses(Norm::rms(wide, 1e-6), wide, "at most 16384 values");
    accepts(Norm::rms(wide, 1e-6).with_per_head(true), wide);

    let rope = |input, table| Rope::new(input, table, Pairing::Adjacent);
    refuses(rope(row, row), out, "input must have the output's shape");
    refuses(
        rope(x, rows(1, 1, 1)),
        out,
        "the same even number of channels",
    );
    for (channels, words) in [(7, "the same even number"), (514, "at most 512 channels")] {
        let row = rows(0, 1, channels);
        refuses(rope(row, row), row, words);
    }
}

/// Ten buffers of a mebibyte, one after the other.
fn buffers() -> Vec<Option<Binding>> {
    let all = (0..10).map(|slot| Some(Binding::new(0, slot << 20, 1 << 20, true)));
    all.collect()
}

fn check_run(
    records: &[Record],
    buffers: &[Option<Binding>],
    lengths: &[usize],
) -> Result<(), Error> {
    Program::parse(cast_slice(records))?.check_run(&|slot| *buffers.get(slot)?, lengths)
}

#[test]
fn a_run_s_lengths_are_in_range() {
    let run = |records: [Record; 2], lengths: &[usize]| check_run(&records, &buffers(), lengths);
    let append = records(Op::Append(heads(0)), cache(3)[0]);
    let wrong = |lengths: &[usize], words| assert_blames(run(append, lengths).unwrap_err(), words);
    wrong(
        &[5],
        "(append): length 1 must be from 1 to 100, and is missing",
    );
    wrong(&[5, 0], "and is 0");
    wrong(&[5, 101], "and is 101");
    wrong(&[5, 4], "cache must count the new tokens");
    assert_eq!(run(append, &[40, 40, usize::MAX]), Ok(()));

    let counted = records(
        attention().with_last_key_count(Size::variable(1, 9)),
        heads(9),
    );
    assert_blames(
        run(counted, &[5, 10]).unwrap_err(),
        "from 1 to 9, and is 10",
    );
}

#[test]
fn a_run_s_buffers_hold_their_tensors() {
    let run = |op: Op, output, slot: usize, binding| {
        let buffers = with(buffers(), |all| all[slot] = binding);
        check_run(&records(op, output), &buffers, &[5, 5])
    };
    let (gemm, out) = (Op::from(gemm()), heads(9));
    let wrong =
        |slot, binding, words| assert_blames(run(gemm, out, slot, binding).unwrap_err(), words);
    let at = |start, bytes, writable| Some(Binding::new(1, start, bytes, writable));
    wrong(
        1,
        None,
        "slot 1 needs 4352 bytes for the weights, and has no buffer",
    );
    wrong(1, at(0, 4351, true), "and its buffer has 4351");
    wrong(9, at(0, 639, true), "slot 9 needs 640 bytes for the output");
    wrong(
        1,
        at(2, 4352, true),
        "weights must be in a buffer that is aligned",
    );
    wrong(
        9,
        at(1, 640, true),
        "output must be in a buffer that is aligned",
    );
    wrong(9, at(0, 640, false), "output must be in a writable buffer");
    assert_eq!(run(gemm, out, 9, at(2, 640, true)), Ok(()));
    assert_eq!(run(gemm, out, 1, at(4, 4352, false)), Ok(()));

    // A cache needs all its bytes, however few tokens it holds.
    let append = |binding| run(Op::Append(heads(0)), cache(3)[0], 3, binding);
    assert_blames(
        append(at(0, 16_383, true)).unwrap_err(),
        "needs 16384 bytes",
    );
    assert_blames(
        append(at(1024, 16_384, true)).unwrap_err(),
        "2048 for a cache",
    );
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
    assert_blames(run(5, last_bytes).unwrap_err(), words);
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
    let huge = |slot| {
        Some(Binding::new(
            slot as u64,
            usize::MAX - 2047,
            usize::MAX,
            true,
        ))
    };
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
                if let Err(error) = program.check_run(&huge, &[1; limits::LENGTHS]) {
                    assert_blames(error, "must count the new tokens");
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
