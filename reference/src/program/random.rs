//! Seeded random programs, for property tests and fuzzing.

use alloc::format;
use alloc::vec::Vec;

use half::f16;
use heterovdiff_layout::program::{
    Activate, Activation, Attention, Builder, Element, Groups, Kind, Norm, Op, Pairing, Place,
    Pool, Program, Rope, Select, Shape, Size, Tensor, Unpool,
};

use super::{Case, Draft, Form, Layout};
use crate::Rng;

/// The lengths of a run.
const TOKENS: usize = 0;
const KEYS: usize = 1;
const LAST_KEY_COUNT: usize = 2;

const USUAL_CHAINS: &[&[Kind]] = {
    use Kind::{Activate, Add, Attention, Gemm, Multiply, Norm, Rope};
    &[
        &[Gemm, Activate],
        &[Gemm, Gemm, Activate],
        &[Gemm, Norm, Rope],
        &[Gemm, Add, Norm],
        &[Gemm, Multiply, Add, Norm],
        &[Gemm, Attention, Gemm],
        &[Norm, Gemm],
    ]
};

/// One operation in a random form. An append comes with the attention that shows it.
#[must_use]
pub fn operation(kind: Kind, seed: u64) -> Case {
    draft(kind, seed).finish()
}

/// Block-sparse attention in a random form. Some of its lists are empty, and its groups partial.
#[must_use]
pub fn sparse_attention(seed: u64) -> Case {
    let mut writer = Writer::new(Draft::new(format!("attention, sparse, seed {seed}")));
    writer.is_sparse = true;
    let input = writer.first_input(1, Kind::Attention);
    let op = writer.op(Kind::Attention, input);
    writer.store(op);
    writer.with_runs().finish()
}

/// The same [`operation`], with `value` in place of one value of one of its operands.
#[must_use]
pub fn spoilt(kind: Kind, seed: u64, value: f32) -> Case {
    let mut draft = draft(kind, seed);
    draft.spoil(value);
    draft.finish()
}

fn draft(kind: Kind, seed: u64) -> Draft {
    let mut writer = Writer::new(Draft::new(format!("{}, seed {seed}", kind.name())));
    // A norm of very few values magnifies any error in them.
    let input = writer.first_input(if kind == Kind::Norm { 4 } else { 1 }, kind);
    if kind == Kind::Append {
        return writer.decoder(input);
    }
    let op = writer.op(kind, input);
    writer.store(op);
    writer.with_runs()
}

/// A few operations, most of them joined by locals. Half of all chains are like those that engines
/// fuse, so that they fall on both sides of each condition for that.
#[must_use]
pub fn chain(seed: u64) -> Case {
    chain_draft(seed).finish()
}

/// The same [`chain`], with `value` in place of one value of one of its inputs.
#[must_use]
pub fn spoilt_chain(seed: u64, value: f32) -> Case {
    let mut draft = chain_draft(seed);
    draft.spoil(value);
    draft.blame_any();
    draft.finish()
}

fn chain_draft(seed: u64) -> Draft {
    let mut writer = Writer::new(Draft::new(format!("chain, seed {seed}")));
    (writer.is_chain, writer.is_usual) = (true, writer.one_in(2));
    let mut kinds = Vec::new();
    if writer.is_usual {
        kinds.extend(writer.pick(USUAL_CHAINS));
    }
    let more = if writer.is_usual {
        1
    } else {
        2 + writer.below(5)
    };
    kinds.extend((0..more).map(|_| writer.pick(Kind::ALL)));

    let mut last = writer.first_input(16, Kind::Rope);
    // Whether the values are still about standard normal, as attention's bounds assume.
    let mut is_normal = true;
    for (number, &kind) in kinds.iter().enumerate() {
        let kind = match kind {
            Kind::Append => {
                writer.earlier.push(last);
                last = writer.appended(last);
                continue;
            }
            // exp2 would magnify earlier errors.
            Kind::Exp2 => Kind::Gemm,
            // So would a selection, and a mean would cancel all but the errors.
            Kind::Select | Kind::Pool => Kind::Gemm,
            Kind::Unpool if last.shape.tokens.length().is_some() => Kind::Add,
            Kind::Attention if !is_normal => Kind::Norm,
            kind => kind,
        };
        is_normal &= matches!(kind, Kind::Gemm | Kind::Copy | Kind::Attention);
        // Two GEMMs may share their input, as before a gated activation.
        let op = if (number, kind) == (1, Kind::Gemm) && writer.one_in(2) {
            writer.gemm(writer.earlier[0], last.shape)
        } else {
            writer.op(kind, last)
        };
        writer.earlier.push(last);
        let is_residual = writer.is_usual && kind == Kind::Add && writer.one_in(2);
        last = if number + 1 == kinds.len() || is_residual || writer.one_in(6) {
            writer.store(op)
        } else {
            let element = writer.pick(Element::ALL);
            let usual = if kind == Kind::Add {
                Element::F32
            } else {
                Element::F16
            };
            let element = writer.usually(usual, element);
            writer.draft.builder.local_as(element, op)
        };
    }
    writer.with_runs()
}

/// An [`operation`] of any kind, or a [`chain`].
#[must_use]
pub fn valid(seed: u64) -> Case {
    match Kind::ALL.get(Rng::new(seed).below(2 * Kind::ALL.len())) {
        Some(&kind) => operation(kind, seed),
        None => chain(seed),
    }
}

/// The records of a [`valid`] program, [mutated](mutate) until they are refused.
#[must_use]
pub fn invalid(seed: u64) -> Vec<u8> {
    let (mut records, mut rng) = (valid(seed).runs.swap_remove(0).records, Rng::new(!seed));
    while Program::parse(&records).is_ok() {
        mutate(&mut records, &mut rng);
    }
    records
}

/// Sets one word of `records` to a number near its own, near a limit, or from another word.
pub fn mutate(records: &mut [u8], rng: &mut Rng) {
    let (words, _) = records.as_chunks_mut::<4>();
    let [at, other] = [(); 2].map(|()| rng.below(words.len()));
    let near = match rng.below(4) {
        0 => u32::from_le_bytes(words[at]),
        1 => u32::from_le_bytes(words[other]),
        2 => rng.below(8) as u32,
        _ => (1_u64 << rng.below(33)) as u32,
    };
    let word = near.wrapping_add(rng.below(3) as u32).wrapping_sub(1);
    words[at] = word.to_le_bytes();
}

struct Writer {
    draft: Draft,
    /// The largest value of each length.
    most: [usize; 3],
    /// Results that a later operation may read again.
    earlier: Vec<Tensor>,
    /// Whether each result must suit any operation that may follow.
    is_chain: bool,
    /// Whether most choices are those of a real model.
    is_usual: bool,
    /// Whether all attention has lists.
    is_sparse: bool,
}

impl Writer {
    fn new(draft: Draft) -> Self {
        Self {
            draft,
            most: [1; 3],
            earlier: Vec::new(),
            is_chain: false,
            is_usual: false,
            is_sparse: false,
        }
    }

    fn below(&mut self, limit: usize) -> usize {
        self.draft.rng.below(limit)
    }

    fn one_in(&mut self, times: usize) -> bool {
        self.below(times) == 0
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    fn usually<T>(&mut self, usual: T, other: T) -> T {
        if self.is_usual && !self.one_in(8) {
            usual
        } else {
            other
        }
    }

    /// A count from `least` to `most`, often the least or at the edge of a tile.
    fn count(&mut self, least: usize, most: usize) -> usize {
        let count = match self.below(6) {
            0 => least,
            1 | 2 => 32 * (1 + self.below(most.div_ceil(32))),
            3 => 32 * (1 + self.below(most.div_ceil(32))) + self.below(3) - 1,
            _ => least + self.below(most - least + 1),
        };
        count.clamp(least, most)
    }

    /// Fixed, or the run's `length`.
    fn size(&mut self, length: usize, most: usize) -> Size {
        if self.one_in(2) {
            return self.count(1, most).into();
        }
        // Every tensor of a program must allow the same values of a length.
        if self.most[length] == 1 {
            self.most[length] = self.count(2, most);
        }
        Size::variable(length, self.most[length])
    }

    fn form(&mut self) -> Form {
        let layout = self.pick(Layout::ALL);
        let form = Form(self.pick(Element::ALL), self.pick(&[Layout::Dense, layout]));
        self.usually(Element::F32.into(), form)
    }

    fn normal(&mut self, shape: Shape, mean: f32, spread: f32) -> Tensor {
        let form = self.form();
        self.draft.normal(form, shape, mean, spread)
    }

    /// Heads have at least `least` channels, and an even number for RoPE.
    fn first_input(&mut self, least: usize, kind: Kind) -> Tensor {
        let most = self.pick(&[64, 64, 128, 128, 512]);
        let even = if kind == Kind::Rope { 2 } else { 1 };
        let channels = self.count(least, most).next_multiple_of(even);
        let most_tokens = if channels > 128 { 8 } else { 70 };
        let tokens = match kind {
            Kind::Pool | Kind::Unpool | Kind::Select => self.count(1, 2 * most_tokens).into(),
            _ if self.is_sparse => self.size(TOKENS, 2 * most_tokens),
            _ => self.size(TOKENS, most_tokens),
        };
        let shape = Shape::rows(tokens, channels).with_heads(self.pick(&[1, 1, 2, 3, 4]));
        let shape = shape.with_batches(self.pick(&[1, 1, 1, 2, 3]));
        let shape = self.usually(Shape::rows(tokens, 64), shape);
        let input = self.normal(shape, 0.0, 1.0);
        if kind == Kind::Exp2 {
            let exact = |rng: &mut Rng, _| f16::from_f32(2.0 * rng.gaussian()).to_f32();
            self.draft.fill(input, exact);
        }
        input
    }

    /// `shape`, with some of its batches, tokens and heads made 1.
    fn broadcast(&mut self, mut shape: Shape) -> Shape {
        shape.batches = self.pick(&[1, shape.batches]);
        shape.tokens = self.pick(&[Size::ONE, shape.tokens]);
        shape.heads = self.pick(&[1, shape.heads]);
        shape
    }

    /// A second operand for rows of `shape`: an earlier result, or a new input that may broadcast.
    fn operand(&mut self, mut shape: Shape, usual: Shape, mean: f32) -> Tensor {
        let known = self.earlier.iter().rfind(|one| one.shape == shape).copied();
        if let Some(known) = known.filter(|_| usual == shape || !self.is_usual)
            && self.one_in(2)
        {
            return known;
        }
        if self.one_in(8) {
            shape.channels = Size::ONE;
        }
        let shape = self.broadcast(shape);
        let shape = self.usually(usual, shape);
        self.normal(shape, mean, 0.5)
    }

    fn op(&mut self, kind: Kind, input: Tensor) -> Op {
        let shape = input.shape;
        let vector = Shape::vector(shape.channels).with_heads(shape.heads);
        match kind {
            Kind::Gemm => {
                let (heads, channels) = match self.below(3) {
                    0 => (shape.heads, shape.channels.most()),
                    _ if self.is_chain => (self.pick(&[1, 2]), 2 * self.count(8, 64)),
                    _ => (self.pick(&[1, 1, 2, 3]), self.count(1, 100)),
                };
                let usual = self.pick(&[(1, 64), (1, 128), (2, 64)]);
                let (heads, channels) = self.usually(usual, (heads, channels));
                self.gemm(input, Shape::vector(channels).with_heads(heads))
            }
            Kind::Attention => {
                let mut keys = self.key_heads(shape);
                keys.tokens = self.size(KEYS, 140);
                let [k, v] = if self.one_in(5) {
                    [input; 2]
                } else {
                    [keys; 2].map(|shape| self.normal(shape, 0.0, 1.0))
                };
                self.attention(input, k, v)
            }
            Kind::Pool => Pool::new(input, self.groups()).into(),
            Kind::Unpool => {
                let (groups, mut rows) = (self.groups(), shape);
                rows.tokens = groups.count(shape.tokens.most()).into();
                let [gate, pooled] = [shape, rows].map(|shape| self.normal(shape, 0.0, 1.0));
                Unpool::new(input, gate, pooled, groups).into()
            }
            Kind::Select => {
                let (mut keys, all) = (self.key_heads(shape), self.count(1, 140));
                keys.tokens = all.into();
                Select::new(input, self.normal(keys, 0.0, 1.0), self.count(1, all)).into()
            }
            Kind::Norm => {
                let new = self.pick(&[Norm::layer, Norm::rms]);
                let mut op = new(input, self.pick(&[1e-6, 1e-5, 0.1]));
                op.per_head = self.one_in(4);
                op.gain = self.one_in(2).then(|| self.operand(shape, vector, 1.0));
                op.bias = self.one_in(3).then(|| self.operand(shape, vector, 0.0));
                op.modulated = op.gain.is_some() && self.one_in(2);
                op.into()
            }
            Kind::Rope => {
                let table = self.broadcast(shape);
                let table = self.usually(Shape::rows(shape.tokens, shape.channels), table);
                let table = self.normal(table, 0.0, 0.7);
                let pairing = self.pick(&[Pairing::Adjacent, Pairing::SplitHalf]);
                Rope::new(input, table, pairing).into()
            }
            Kind::Activate => {
                let mut op = Activate::new(self.pick(Activation::ALL), input);
                op.factor = self.one_in(2).then(|| self.operand(shape, shape, 1.0));
                op.into()
            }
            Kind::Add => {
                let other = self.operand(shape, shape, 0.0);
                self.pick(&[Op::Add(input, other), Op::Add(other, input)])
            }
            Kind::Multiply => {
                let other = self.operand(shape, vector, 1.0);
                self.pick(&[Op::Multiply(input, other), Op::Multiply(other, input)])
            }
            Kind::Exp2 => Op::Exp2(input),
            _ => Op::Copy(input),
        }
    }

    /// Its result has the heads and the channels of `row`.
    fn gemm(&mut self, input: Tensor, row: Shape) -> Op {
        let new = self.pick(&[Draft::gemm, Draft::linear]);
        let mut op = new(&mut self.draft, input, row.width()).with_heads(row.heads);
        if self.one_in(4) {
            let rank = self.count(1, 40);
            op = self.draft.adapt(op, rank);
        }
        op.into()
    }

    /// `queries`, with heads that divide its own.
    fn key_heads(&mut self, queries: Shape) -> Shape {
        let group = self.pick(&[1, 2, queries.heads]);
        let divides = queries.heads.is_multiple_of(group);
        queries.with_heads(queries.heads / if divides { group } else { 1 })
    }

    fn groups(&mut self) -> Groups {
        let runs = self.pick(&[1, 1, 2, 4, 8]);
        Groups::in_runs((0..runs).map(|_| {
            let most = self.pick(&[4, 20, 20, 64, 64, 256]);
            (self.below(3), self.count(1, most))
        }))
    }

    fn attention(&mut self, queries: Tensor, keys: Tensor, values: Tensor) -> Op {
        let mut op = Attention::new(queries, keys, values);
        // A query that is its own key has a score of the head size, times the scale.
        let size = queries.shape.channels.most() as f32;
        if queries == keys {
            op.scale = Some(1.0 / size);
        } else if self.one_in(3) {
            op.scale = Some((0.1 + self.draft.rng.uniform()) / libm::sqrtf(size));
        }
        if self.is_sparse || self.one_in(6) {
            let (form, groups, mut all) = (self.form(), self.groups(), queries.shape);
            all.tokens = groups.count(all.tokens.most()).into();
            all.channels = groups.count(keys.shape.tokens.most()).into();
            let shared = self.broadcast(all);
            let shape = self.pick(&[all, all, shared]);
            let mut lists = self.draft.lists(form, shape);
            if self.is_sparse && self.one_in(2) {
                lists = self.draft.local(Op::Copy(lists));
            }
            return op.with_lists(groups, lists).into();
        }
        op.causal = self.one_in(2);
        if self.one_in(2) {
            let (form, mut shape) = (self.form(), self.broadcast(queries.shape));
            shape.channels = keys.shape.tokens;
            op.mask = Some(self.draft.mask(form, shape));
        }
        if self.one_in(4) {
            op.last_key_count = self.size(LAST_KEY_COUNT, 500);
        }
        op.into()
    }

    /// Sends the result of `op` to a new buffer, or over an operand where that is allowed.
    fn store(&mut self, op: Op) -> Tensor {
        let shape = Builder::new().local(op).shape;
        let suits = |one: &Tensor| one.shape == shape && matches!(one.place, Place::Buffer(_));
        let operand = op.inputs().map(|(_, input)| input).find(suits);
        if let Some(operand) = operand.filter(|_| op.is_row_operation() && self.one_in(2)) {
            self.draft.builder.write(op, operand);
            return operand;
        }
        let form = self.form();
        self.draft.output(form, op)
    }

    /// Appends `input` to a new plain buffer, and gives the new tokens there.
    fn appended(&mut self, input: Tensor) -> Tensor {
        let (form, mut all, mut kept) = (self.form(), input.shape, 0);
        // The new tokens must have the same offset in every run.
        if all.tokens.length().is_none() {
            kept = self.count(1, 40);
            all.tokens = (kept + all.tokens.most()).into();
        }
        let all = self.draft.output_as(form, all, Op::Append(input));
        let mut new = all.at(all.offset + kept * all.strides[1] * all.element.bytes());
        new.shape = input.shape;
        new.with_strides(all.strides)
    }

    /// Appends to a cache or to plain buffers over several runs, and sometimes rolls back.
    fn decoder(mut self, queries: Tensor) -> Draft {
        let new = self.key_heads(queries.shape);
        let mut cached = new;
        let capacity = new.tokens.most() + self.count(1, 100);
        cached.tokens = Size::variable(KEYS, capacity);
        let element = self.pick(&[Element::F16, Element::F32]);
        let cache = match self.one_in(2) {
            true => self.draft.cache(element, cached),
            false => [cached; 2].map(|shape| self.normal(shape, 0.0, 1.0)),
        };
        for half in cache {
            let input = self.normal(new, 0.0, 1.0);
            self.draft.builder.write(Op::Append(input), half);
        }
        let op = self.attention(queries, cache[0], cache[1]);
        self.store(op);
        let mut held = 0;
        for _ in 0..2 + self.below(3) {
            let mut lengths = self.lengths();
            let (added, rolled_back) = (new.tokens.at(&lengths), self.below(held + 1));
            held = (self.pick(&[held, held, rolled_back]) + added).min(capacity);
            lengths[KEYS] = held;
            self.draft.run(&lengths);
        }
        self.draft
    }

    fn lengths(&mut self) -> [usize; 3] {
        self.most.map(|most| self.count(1, most))
    }

    fn with_runs(mut self) -> Draft {
        for _ in 0..if self.most == [1; 3] { 1 } else { 2 } {
            let lengths = self.lengths();
            self.draft.run(&lengths);
        }
        self.draft
    }
}
