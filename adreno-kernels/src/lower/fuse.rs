//! Turns operations into tasks.
//!
//! A tuned kernel takes as many operations as it can, and copies fit its operands to it. Operations are
//! fused where a local has only one reader, and then run at the place of the last of them.

use std::collections::HashMap;

use heterovdiff_layout::program::{
    Activation, Element, Gemm, Norm, NormKind, Op, Operation, Pairing, Place, Program, Rope, Shape,
    Size, Tensor,
};
use heterovdiff_layout::tile;

use super::task::{Linear, Task, Work};
use crate::plan::Slot;
use crate::strided::Strided;

/// How many operations apart two may be and still fuse, which keeps the search for hazards short.
const REACH: usize = 64;

pub(super) fn tasks(program: Program<'_>) -> Vec<Task> {
    let operations: Vec<Operation> = program.operations().collect();
    let mut readers = vec![Vec::new(); operations.len()];
    for (reader, operation) in operations.iter().enumerate() {
        for maker in operation.op.inputs().filter_map(|(_, input)| input.maker()) {
            readers[maker].push(reader);
        }
    }
    let mut fuser = Fuser {
        operations: &operations,
        readers,
        claims: vec![None; operations.len()],
        results: vec![None; operations.len()],
        panels: HashMap::new(),
        quantised_buffers: Vec::new(),
        tasks: Vec::new(),
        number: 0,
    };
    for number in 0..operations.len() {
        fuser.number = number;
        fuser.operation();
    }
    fuser.tasks
}

/// What becomes of an operation that an earlier one has fused with.
#[derive(Clone, Copy)]
enum Claim {
    /// A later one finishes the work.
    Inside,
    /// It ends this GEMM, whose vectors and residual are still the program's tensors.
    Gemm(Linear),
    /// It is the RoPE after this norm.
    Normalise(Norm, Tensor),
}

struct Fuser<'a> {
    operations: &'a [Operation],
    /// For each operation with a local result, one entry for each use.
    readers: Vec<Vec<usize>>,
    claims: Vec<Option<Claim>>,
    /// The tasks' tensor for each of the program's locals.
    results: Vec<Option<Tensor>>,
    /// The program's tensors that are quantised already.
    panels: HashMap<Tensor, Tensor>,
    /// Those of them that a write can outdate.
    quantised_buffers: Vec<Tensor>,
    tasks: Vec<Task>,
    /// The operation in hand.
    number: usize,
}

impl Fuser<'_> {
    fn operation(&mut self) {
        let Operation { op, output, .. } = self.operations[self.number];
        match (self.claims[self.number], op) {
            (Some(Claim::Inside), _) => {}
            (Some(Claim::Gemm(linear)), _) => self.finish_gemm(linear),
            (Some(Claim::Normalise(norm, table)), _) => self.normalise(&norm, Some(table)),
            (None, Op::Gemm(gemm)) => self.start_gemm(&gemm),
            (None, Op::Norm(norm)) => self.norm(&norm),
            (None, _) => self.unfused(op),
        }
        self.quantised_buffers
            .retain(|input| !(input.overlaps(&output) && self.panels.remove(input).is_some()));
    }

    fn unfused(&mut self, mut op: Op) {
        let laid = |tensor: &mut Tensor| *tensor = self.laid(*tensor);
        match &mut op {
            Op::Attention(it) => [&mut it.queries, &mut it.keys, &mut it.values]
                .into_iter()
                .chain(&mut it.mask)
                .chain(it.lists.as_mut().map(|(_, lists)| lists))
                .for_each(laid),
            Op::Pool(it) => laid(&mut it.input),
            Op::Unpool(it) => [&mut it.input, &mut it.gate, &mut it.pooled]
                .into_iter()
                .for_each(laid),
            Op::Select(it) => [&mut it.queries, &mut it.keys].into_iter().for_each(laid),
            Op::Norm(it) => [&mut it.input]
                .into_iter()
                .chain(&mut it.gain)
                .chain(&mut it.bias)
                .for_each(laid),
            Op::Rope(it) => [&mut it.input, &mut it.table].into_iter().for_each(laid),
            Op::Activate(it) => [&mut it.input]
                .into_iter()
                .chain(&mut it.factor)
                .for_each(laid),
            Op::Add(a, b) | Op::Multiply(a, b) => [a, b].into_iter().for_each(laid),
            Op::Append(input) | Op::Exp2(input) | Op::Copy(input) => laid(input),
            other => unreachable!("{other:?} has no kernel"),
        }
        self.finish(match op {
            Op::Attention(attention) => Work::Attention(attention),
            Op::Append(input) => Work::Append(input),
            Op::Pool(_) | Op::Unpool(_) | Op::Select(_) => Work::Groups(op),
            _ => Work::Rows(op),
        });
    }

    /// Quantises the input now, and claims the operations that the epilogue can do.
    fn start_gemm(&mut self, gemm: &Gemm) {
        let mut linear = Linear {
            panels: self.quantised(gemm.input),
            weights: gemm.weights,
            bias: gemm.bias,
            adapter: gemm.adapter,
            gelu: false,
            gate: None,
            residual: None,
        };
        let (first, mut last) = (self.number, self.number);
        while let Some(reader) = self.sole_reader(last) {
            let result = self.operations[last].output;
            let other = |a, b| if a == result { b } else { a };
            let mut longer = linear;
            let is_open = linear.residual.is_none() && result.shape.width().is_multiple_of(4);
            match self.operations[reader].op {
                Op::Activate(it)
                    if last == first
                        && (it.function, it.factor) == (Activation::GeluTanh, None) =>
                {
                    longer.gelu = true;
                }
                Op::Multiply(a, b)
                    if is_open && linear.gate.is_none() && is_one_row(&other(a, b)) =>
                {
                    longer.gate = Some(other(a, b));
                }
                Op::Add(a, b)
                    if is_open
                        && !linear.gelu
                        && other(a, b).shape == result.shape
                        && is_flat(&other(a, b)) =>
                {
                    longer.residual = Some(other(a, b));
                }
                _ => break,
            }
            // The residual is read at its own operation's place, so it does not wait.
            let waiting = Linear {
                residual: None,
                ..longer
            };
            if !self.can_wait(&Work::Gemm(waiting), reader, None) {
                break;
            }
            self.claims[reader] = Some(Claim::Inside);
            (linear, last) = (longer, reader);
        }
        if last == first {
            self.finish_gemm(linear);
        } else {
            self.claims[last] = Some(Claim::Gemm(linear));
        }
    }

    fn finish_gemm(&mut self, linear: Linear) {
        let output = self.operations[self.number].output;
        let (shape, outputs) = (output.shape, linear.weights.outputs);
        let work = Work::Gemm(Linear {
            bias: linear
                .bias
                .map(|bias| self.vector(bias, Shape::vector(outputs))),
            gate: linear.gate.map(|gate| self.vector(gate, shape)),
            residual: linear.residual.map(|residual| self.laid(residual)),
            ..linear
        });
        if output.maker().is_some() || (is_flat(&output) && outputs.is_multiple_of(4)) {
            self.finish(work);
        } else {
            let whole_quads = self.make_local(work, output.element, shape, 4);
            self.finish(Work::Rows(Op::Copy(whole_quads)));
        }
    }

    /// The INT8 panels of a GEMM's input.
    fn quantised(&mut self, original: Tensor) -> Tensor {
        if let Some(&panels) = self.panels.get(&original) {
            return panels;
        }
        let (mut input, shape) = (self.laid(original), original.shape);
        if !is_flat(&original) || !shape.width().is_multiple_of(tile::SIDE) {
            input = self.make_local(Work::Pad(input), input.element, shape, tile::SIDE);
        }
        self.quantise(original, input, None)
    }

    fn quantise(&mut self, original: Tensor, input: Tensor, norm: Option<Norm>) -> Tensor {
        let work = Work::Quantise { input, norm };
        let panels = self.make_local(work, Element::F16, input.shape, tile::SIDE);
        self.panels.insert(original, panels);
        if original.maker().is_none() {
            self.quantised_buffers.push(original);
        }
        panels
    }

    fn norm(&mut self, norm: &Norm) {
        let (output, shape) = (self.operations[self.number].output, norm.input.shape);
        let is_tuned = (!norm.per_head || shape.heads == 1)
            && is_flat(&norm.input)
            && shape.width().is_multiple_of(tile::SIDE)
            && [norm.gain, norm.bias].iter().flatten().all(is_one_row);
        let is_gemm = |&reader: &usize| matches!(self.operations[reader].op, Op::Gemm(_));
        let readers = &self.readers[self.number];
        if is_tuned && !readers.is_empty() && readers.iter().all(is_gemm) {
            let mut laid = *norm;
            laid.gain = norm.gain.map(|gain| self.vector(gain, shape));
            laid.bias = norm.bias.map(|bias| self.vector(bias, shape));
            self.quantise(output, self.laid(norm.input), Some(laid));
            return;
        }
        let is_plain_rms = norm.kind == NormKind::Rms
            && norm.gain.is_some()
            && norm.bias.is_none()
            && !norm.modulated;
        if !(is_tuned && is_plain_rms && is_flat(&output)) {
            return self.unfused(Op::Norm(*norm));
        }
        match self.rope_after(norm) {
            Some((reader, table)) => self.claims[reader] = Some(Claim::Normalise(*norm, table)),
            None => self.normalise(norm, None),
        }
    }

    /// The RoPE that the tuned kernel can do after the norm in hand, and its table.
    fn rope_after(&self, norm: &Norm) -> Option<(usize, Tensor)> {
        let reader = self.sole_reader(self.number)?;
        let Operation { op, output, .. } = self.operations[reader];
        let Op::Rope(Rope {
            table,
            pairing: Pairing::Adjacent,
            ..
        }) = op
        else {
            return None;
        };
        let Shape {
            batches,
            heads,
            channels,
            ..
        } = table.shape;
        let suits = (table.element, batches, heads) == (Element::F32, 1, 1)
            && channels.most().is_multiple_of(16)
            && table != self.operations[self.number].output
            && is_flat(&table)
            && is_flat(&output)
            && !table.overlaps(&output)
            && self.can_wait(&Work::Rows(Op::Norm(*norm)), reader, Some(norm.input));
        suits.then_some((reader, table))
    }

    fn normalise(&mut self, norm: &Norm, table: Option<Tensor>) {
        let gain = norm.gain.expect("the tuned kernel was chosen for its gain");
        let work = Work::Normalise {
            gain: self.vector(gain, norm.input.shape),
            input: self.laid(norm.input),
            eps: norm.eps,
            table: table.map(|table| self.laid(table)),
        };
        self.finish(work);
    }

    /// The only reader of an operation's result, if it is near, unclaimed and of the same shape.
    fn sole_reader(&self, maker: usize) -> Option<usize> {
        let &[reader] = &*self.readers[maker] else {
            return None;
        };
        let shape = |number: usize| self.operations[number].output.shape;
        (reader - self.number <= REACH
            && self.claims[reader].is_none()
            && shape(reader) == shape(maker))
        .then_some(reader)
    }

    /// Whether `work` may run in the place of operation `last`: nothing up to there writes what it
    /// reads, except that `last` may replace the operand `in_place`.
    fn can_wait(&self, work: &Work, last: usize, in_place: Option<Tensor>) -> bool {
        let (mut inputs, matrices) = (work.inputs(), work.matrices());
        (self.number + 1..=last).all(|number| {
            let output = self.operations[number].output;
            if number == last && in_place == Some(output) {
                let replaced = inputs.iter().position(|input| *input == output);
                inputs.swap_remove(replaced.expect("`in_place` is an operand"));
            }
            !inputs.iter().any(|input| input.overlaps(&output))
                && !matrices.iter().any(|matrix| output.overlaps_matrix(matrix))
        })
    }

    /// One row as adjacent FP32 values in whole quads, with a value for each of a row of `shape`.
    fn vector(&mut self, original: Tensor, shape: Shape) -> Tensor {
        let laid = self.laid(original);
        let is_whole = laid.shape.width() == shape.width() && shape.width().is_multiple_of(4);
        if laid.element == Element::F32 && is_whole && is_flat(&laid) {
            return laid;
        }
        let row = Shape::vector(shape.channels).with_heads(shape.heads);
        self.make_local(Work::Pad(laid), Element::F32, row, 4)
    }

    /// The tasks' tensor for one of the program's.
    fn laid(&self, mut tensor: Tensor) -> Tensor {
        match tensor.place {
            Place::Local(maker) => self.results[maker].expect("a local that is read alone is made"),
            Place::KeyCache(slot) | Place::ValueCache(slot) => {
                let [_, capacity, heads, channels] = tensor.shape.at(&[]);
                let head = channels.next_multiple_of(4);
                (tensor.place, tensor.element) = (Place::Buffer(slot), Element::F16);
                tensor.with_strides([capacity * heads * head, heads * head, head, 1])
            }
            _ => tensor,
        }
    }

    /// Adds the task that gives the result of the operation in hand.
    fn finish(&mut self, work: Work) {
        let output = self.operations[self.number].output;
        if output.maker().is_some() {
            let made = self.make_local(work, output.element, output.shape, 4);
            self.results[self.number] = Some(made);
        } else {
            self.push(work, self.laid(output));
        }
    }

    /// Adds a task whose result is a local, with rows that start on a `multiple` of values. A single
    /// row is kept in FP32, so that it can serve as a vector.
    fn make_local(
        &mut self,
        work: Work,
        element: Element,
        shape: Shape,
        multiple: usize,
    ) -> Tensor {
        let mut output = Tensor::new(0, Element::F32, shape);
        if element == Element::F16 && !is_one_row(&output) {
            output.element = Element::F16;
        }
        output.place = Place::Local(self.tasks.len());
        output.strides = [
            0,
            shape.width().next_multiple_of(multiple),
            shape.channels.most(),
            1,
        ];
        self.push(work, output);
        output
    }

    fn push(&mut self, work: Work, output: Tensor) {
        self.tasks.push(Task {
            operation: self.number,
            work,
            output,
        });
    }
}

fn is_one_row(tensor: &Tensor) -> bool {
    (tensor.shape.batches, tensor.shape.tokens) == (1, Size::ONE)
}

/// Whether the tuned kernels can take the rows of all batches as one matrix, at any length.
fn is_flat(tensor: &Tensor) -> bool {
    let (
        Shape {
            batches, tokens, ..
        },
        [batch, token, ..],
    ) = (tensor.shape, tensor.strides);
    let is_even = batches == 1
        || tokens == Size::ONE
        || (tokens.length().is_none() && batch == tokens.most() * token);
    tensor.maker().is_some()
        || (is_even && Strided::of_tensor(Slot::input(""), tensor, &[]).has_plain_rows())
}
