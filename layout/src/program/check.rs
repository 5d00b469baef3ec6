//! The rules that make a program valid. They are the same for every device.

use super::operation::{KEYS, MASK, VALUES};
use super::{Access, Attention, Cause, Element, Gemm, Groups, Matrix, Norm, Op, Operation};
use super::{Place, Pool, Program, Select, Shape, Size, Tensor, Unpool};

/// The largest of everything in a program.
pub mod limits {
    /// Operations in a program.
    pub const OPERATIONS: usize = 1 << 16;
    /// Buffers of a run.
    pub const SLOTS: usize = 1024;
    /// Lengths of a run.
    pub const LENGTHS: usize = 16;
    /// Where a tensor or a matrix may end in its buffer, in bytes.
    pub const END: usize = i32::MAX as usize;
    /// Values in a tensor, with its tokens and channels rounded up to 32.
    pub const VALUES: usize = 1 << 29;
    /// Tokens of a sequence.
    pub const TOKENS: usize = 1 << 20;
    /// Heads of a token.
    pub const HEADS: usize = 1 << 10;
    /// Channels of a head in attention, in a cache, in RoPE and in the operations on groups.
    pub const HEAD_SIZE: usize = 512;
    /// Inputs of a matrix.
    pub const INPUTS: usize = 1 << 16;
    /// An adapter's rank.
    pub const RANK: usize = 1024;
    /// Values that a norm takes together, with each head rounded up to 64.
    pub const NORM_WIDTH: usize = 16384;
    /// Tokens of a group.
    pub const GROUP_SIZE: usize = 256;
    /// Runs of groups of one size.
    pub const GROUP_RUNS: usize = 8;
    /// Flags in a list: the groups of keys in sparse attention, and the keys to select from.
    pub const LIST: usize = 16384;
}

/// Operations before `number` have passed.
pub(super) fn operation(
    program: &Program<'_>,
    number: usize,
    operation: &Operation,
) -> Result<(), Cause> {
    let Operation { op, output } = operation;
    let within = number < limits::OPERATIONS;
    Cause::unless(within, "program", "must have at most 65536 operations")?;
    for (name, input) in op.inputs() {
        tensor(name, &input)?;
        if let Some(maker) = input.maker() {
            let made = (maker < number).then(|| program.get(maker)).flatten();
            let rule = "must be the unchanged result of an earlier operation, if local";
            Cause::unless(made.is_some_and(|made| made.output == input), name, rule)?;
        }
    }
    op.matrices()
        .try_for_each(|(name, one)| matrix(name, &one))?;
    tensor("output", output)?;
    result(number, operation)?;
    match op {
        Op::Gemm(op) => gemm(op, output),
        Op::Attention(op) => attention(op, output),
        Op::Append(input) => append(input, output),
        Op::Pool(op) => pool(op, output),
        Op::Unpool(op) => unpool(op, output),
        Op::Select(op) => select(op, output),
        _ => rows(op, output),
    }
}

fn tensor(name: &'static str, tensor: &Tensor) -> Result<(), Cause> {
    let unless = |holds, rule| Cause::unless(holds, name, rule);
    let [batches, tokens, heads, channels] = tensor.shape.at(&[]);
    let sizes = [batches, tokens.div_ceil(32), heads, channels.div_ceil(32)];
    unless(!sizes.contains(&0), "must have no size of 0")?;
    unless(
        tokens <= limits::TOKENS && heads <= limits::HEADS,
        "must have at most 1048576 tokens and 1024 heads",
    )?;
    unless(
        sizes.into_iter().fold(32 * 32, usize::saturating_mul) <= limits::VALUES,
        "must have at most 2^29 values, with tokens and channels rounded up to 32",
    )?;
    size(name, tensor.shape.tokens)?;
    size(name, tensor.shape.channels)?;
    unless(
        name == MASK || tensor.shape.channels.length().is_none(),
        "must have a fixed number of channels",
    )?;
    unless(
        matches!(tensor.place, Place::Buffer(_)) || tensor.strides == [0; 4],
        "must have no strides, unless in a plain buffer",
    )?;
    if tensor.place.is_cache() {
        unless(
            matches!(name, KEYS | VALUES | "output"),
            "cannot be a cache",
        )?;
        unless(
            tensor.element != Element::BF16,
            "must be F16 or F32, if a cache",
        )?;
    }
    match Access::of(name, tensor, &[]) {
        Some(access) => place(&access),
        None => unless(tensor.offset == 0, "must have no offset, if local"),
    }
}

fn size(name: &'static str, size: Size) -> Result<(), Cause> {
    let known = size.length().is_none_or(|at| at < limits::LENGTHS);
    Cause::unless(known, name, "must use only the first 16 lengths")
}

fn matrix(name: &'static str, matrix: &Matrix) -> Result<(), Cause> {
    Cause::unless(
        (1..=limits::INPUTS).contains(&matrix.inputs) && matrix.outputs > 0,
        name,
        "must have 1 to 65536 inputs, and an output",
    )?;
    place(&Access {
        name,
        slot: matrix.slot,
        bytes: matrix.bytes(),
        align: Matrix::ALIGN,
        written: false,
    })
}

fn place(access: &Access) -> Result<(), Cause> {
    let unless = |holds, rule| Cause::unless(holds, access.name, rule);
    unless(access.slot < limits::SLOTS, "must have a slot under 1024")?;
    unless(access.bytes.end <= limits::END, "must end within 2 GiB")?;
    unless(
        access.bytes.start.is_multiple_of(access.align),
        "must start on a multiple of the element's size, of 128 for a matrix, or of 2048 for a cache",
    )
}

/// The output is written once, and clobbers no operand.
fn result(number: usize, operation: &Operation) -> Result<(), Cause> {
    let Operation { op, output } = operation;
    let unless = |holds, rule| Cause::unless(holds, "output", rule);
    match op {
        Op::Append(_) => unless(output.maker().is_none(), "cannot be local in an append"),
        _ => unless(!output.place.is_cache(), "can be a cache only in an append"),
    }?;
    let Some(written) = Access::of("output", output, &[]) else {
        let is_own = output.place == Place::Local(number);
        return unless(is_own, "must have its operation's number, if local");
    };
    unless(
        output.place.is_cache() || is_one_to_one(output),
        "must have strides that keep its values apart",
    )?;
    let is_output = |name| op.inputs().any(|input| input == (name, *output));
    let clash = operation.accesses(&[]).find(|read| {
        !read.written && read.overlaps(&written) && !(op.is_row_operation() && is_output(read.name))
    });
    clash.map_or(Ok(()), |read| Err(Cause::Aliased(read.name)))
}

/// Whether each axis steps over all that the axes of smaller strides span.
fn is_one_to_one(tensor: &Tensor) -> bool {
    let sizes = tensor.shape.at(&[]);
    let mut axes: [_; 4] = core::array::from_fn(|axis| (tensor.strides[axis], sizes[axis]));
    axes.sort_unstable();
    let mut span = 1_usize;
    axes.into_iter().all(|(stride, size)| {
        let apart = size == 1 || stride >= span;
        span = span.saturating_add(size.saturating_sub(1).saturating_mul(stride));
        apart
    })
}

fn gemm(op: &Gemm, output: &Tensor) -> Result<(), Cause> {
    let (input, shape, weights) = (op.input.shape, output.shape, op.weights);
    Cause::unless(
        input.width() == weights.inputs,
        "input",
        "must have rows of as many values as the weights have inputs",
    )?;
    Cause::unless(
        (shape.batches, shape.tokens) == (input.batches, input.tokens)
            && shape.width() == weights.outputs,
        "output",
        "must have the input's rows, each of as many values as the weights have outputs",
    )?;
    if let Some(bias) = op.bias {
        let slot = bias.place.slot().unwrap_or(0);
        let plain = Tensor::new(slot, Element::F32, Shape::vector(weights.outputs));
        Cause::unless(
            bias == plain.at(bias.offset),
            "bias",
            "must be a vector in a buffer, of adjacent F32 values, one for each output",
        )?;
    }
    Cause::unless(
        op.adapter.is_none_or(|[down, up]| {
            (down.inputs, down.outputs, up.outputs) == (weights.inputs, up.inputs, weights.outputs)
                && up.inputs <= limits::RANK
        }),
        "adapter",
        "must lead from the weights' inputs to their outputs, through a rank of at most 1024",
    )
}

fn queries_and_keys(queries: &Shape, keys: &Shape) -> Result<(), Cause> {
    head_size("queries", queries)?;
    Cause::unless(
        (keys.batches, keys.channels) == (queries.batches, queries.channels)
            && queries.heads.is_multiple_of(keys.heads),
        "keys",
        "must have the queries' batches and head size, and heads that divide the queries'",
    )
}

fn attention(op: &Attention, output: &Tensor) -> Result<(), Cause> {
    let (queries, keys) = (op.queries.shape, op.keys.shape);
    queries_and_keys(&queries, &keys)?;
    let same = op.values.shape == keys;
    Cause::unless(same, "values", "must have the keys' shape")?;
    Cause::unless(
        !matches!(op.keys.place, Place::ValueCache(_))
            && !matches!(op.values.place, Place::KeyCache(_)),
        "keys and values",
        "must each come from their own half of a cache",
    )?;
    let same = output.shape == queries;
    Cause::unless(same, "output", "must have the queries' shape")?;
    let scores = Shape {
        channels: keys.tokens,
        ..queries
    };
    Cause::unless(
        op.mask
            .is_none_or(|mask| mask.shape.channels == keys.tokens && broadcasts(&mask, &scores)),
        "mask",
        "must have a channel for each key, and the queries' batches, tokens and heads or 1",
    )?;
    Cause::unless(
        op.scale
            .is_none_or(|scale| (1.0 / 4096.0..=256.0).contains(&scale)),
        "scale",
        "must be from 2^-12 to 2^8",
    )?;
    size("last key's count", op.last_key_count)?;
    let within = op.last_key_count.most() < u32::MAX as usize;
    Cause::unless(within, "last key's count", "must be from 1 to 4294967294")?;
    (op.lists.as_ref()).map_or(Ok(()), |(groups, lists)| sparse(op, groups, lists))
}

fn sparse(op: &Attention, groups: &Groups, lists: &Tensor) -> Result<(), Cause> {
    Cause::unless(
        op.mask.is_none() && !op.causal && op.last_key_count == Size::ONE,
        "lists",
        "cannot go with a mask, causality or a last key's count",
    )?;
    let mut flags = pooled(&op.queries.shape, groups)?;
    flags.channels = pooled(&op.keys.shape, groups)?.tokens;
    let within = flags.channels.most() <= limits::LIST;
    Cause::unless(within, "keys", "must come to at most 16384 groups")?;
    Cause::unless(
        lists.shape.channels == flags.channels && broadcasts(lists, &flags),
        "lists",
        "must have a channel for each group of keys, a token for each group of queries or 1, and the queries' batches and heads or 1",
    )
}

/// `shape`, with a token for each group of its most tokens.
fn pooled(shape: &Shape, groups: &Groups) -> Result<Shape, Cause> {
    let rule = "must be 1 to 8 runs, each with a size from 1 to 256";
    Cause::unless(groups.is_valid(), "groups", rule)?;
    let tokens = groups.count(shape.tokens.most()).into();
    Ok(Shape { tokens, ..*shape })
}

/// The operand of a pool, an unpool or a select.
fn fixed_heads(name: &'static str, tensor: &Tensor) -> Result<(), Cause> {
    head_size(name, &tensor.shape)?;
    let is_fixed = tensor.shape.tokens.length().is_none();
    Cause::unless(is_fixed, name, "must have a fixed number of tokens")
}

const POOLED: &str = "must have the input's shape, but a token for each group";

fn pool(op: &Pool, output: &Tensor) -> Result<(), Cause> {
    fixed_heads("input", &op.input)?;
    let same = output.shape == pooled(&op.input.shape, &op.groups)?;
    Cause::unless(same, "output", POOLED)
}

fn unpool(op: &Unpool, output: &Tensor) -> Result<(), Cause> {
    fixed_heads("input", &op.input)?;
    let same = op.input.shape == output.shape && op.gate.shape == output.shape;
    Cause::unless(same, "input and the gate", "must have the output's shape")?;
    let same = op.pooled.shape == pooled(&op.input.shape, &op.groups)?;
    Cause::unless(same, "pooled rows", POOLED)
}

fn select(op: &Select, output: &Tensor) -> Result<(), Cause> {
    let (queries, keys) = (op.queries.shape, op.keys.shape);
    fixed_heads("queries", &op.queries)?;
    fixed_heads("keys", &op.keys)?;
    queries_and_keys(&queries, &keys)?;
    Cause::unless(
        keys.tokens.most() <= limits::LIST && !op.keys.place.is_cache(),
        "keys",
        "must have at most 16384 tokens, and cannot be a cache",
    )?;
    let within = (1..=keys.tokens.most()).contains(&op.count);
    Cause::unless(within, "count", "must be from 1 to the number of keys")?;
    let flags = Shape {
        channels: keys.tokens,
        ..queries
    };
    let rule = "must have the queries' shape, but a channel for each key";
    Cause::unless(output.shape == flags, "output", rule)
}

fn append(input: &Tensor, output: &Tensor) -> Result<(), Cause> {
    if output.place.is_cache() {
        head_size("input", &input.shape)?;
    }
    let (new, all) = (input.shape, output.shape);
    Cause::unless(
        (new.batches, new.heads, new.channels) == (all.batches, all.heads, all.channels)
            && new.tokens.most() <= all.tokens.most(),
        "input",
        "must have the cache's batches, heads and head size, and fit its capacity",
    )
}

fn rows(op: &Op, output: &Tensor) -> Result<(), Cause> {
    let shape = &output.shape;
    for (name, input) in op.inputs() {
        let rule = "must have the output's size, or 1, on each axis";
        Cause::unless(broadcasts(&input, shape), name, rule)?;
    }
    let whole = |input: &Tensor| {
        let same = input.shape == *shape;
        Cause::unless(same, "input", "must have the output's shape")
    };
    match op {
        Op::Norm(op) => whole(&op.input).and_then(|()| norm(op)),
        Op::Rope(op) => {
            whole(&op.input)?;
            head_size("input", shape)?;
            Cause::unless(
                op.table.shape.channels == shape.channels
                    && shape.channels.most().is_multiple_of(2),
                "input and the table",
                "must have the same even number of channels",
            )
        }
        _ => Ok(()),
    }
}

fn norm(op: &Norm) -> Result<(), Cause> {
    let shape = op.input.shape;
    let heads = if op.per_head { 1 } else { shape.heads };
    Cause::unless(
        shape.channels.most().div_ceil(64).saturating_mul(heads) <= limits::NORM_WIDTH / 64,
        "input",
        "must have at most 16384 values to normalise together, with each head rounded up to 64",
    )?;
    let has_gain = op.gain.is_some() || !op.modulated;
    Cause::unless(has_gain, "modulation", "must have a gain")?;
    let within = (1e-30..=1.0).contains(&op.eps);
    Cause::unless(within, "eps", "must be from 1e-30 to 1")
}

fn head_size(name: &'static str, shape: &Shape) -> Result<(), Cause> {
    let within = shape.channels.most() <= limits::HEAD_SIZE;
    Cause::unless(within, name, "must have heads of at most 512 channels")
}

fn broadcasts(tensor: &Tensor, to: &Shape) -> bool {
    let mut axes = tensor.shape.sizes().into_iter().zip(to.sizes());
    axes.all(|(size, full)| size == full || size == Size::ONE)
}
