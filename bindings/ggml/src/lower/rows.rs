//! The nodes that become row operations.

use heterovdiff_device::program::{
    Activate, Activation, Element, Norm, NormKind, Op, Shape, Tensor, limits,
};

use super::Lowering;
use super::operand::{CHANNELS, Operand, TOKENS};
use crate::ffi::{Node, Task};
use crate::{Result, require};

/// The least that a program takes. ggml allows 0, which differs only in making a row of zeros NaN.
const LEAST_EPS: f32 = 1e-30;

impl<'g> Lowering<'g, '_> {
    pub(super) fn binary(&mut self, node: Node<'g>, op: fn(Tensor, Tensor) -> Op) -> Result<()> {
        let [a, b] = node.sources()?;
        let [output, a, b] = self.oriented([node, a, b].map(Operand::of))?;
        let op = op(self.pending.read(a)?, self.pending.read(b)?);
        self.emit(op, output)
    }

    pub(super) fn scale(&mut self, node: Node<'g>, factor: f32, bias: f32) -> Result<()> {
        let [input] = node.sources()?;
        let [output, input] = self.oriented([node, input].map(Operand::of))?;
        let factor = self.pending.constant(Shape::vector(1), &[factor]);
        let mut op = Op::Multiply(self.pending.read(input)?, factor);
        if bias != 0.0 {
            let bias = self.pending.constant(Shape::vector(1), &[bias]);
            op = Op::Add(self.pending.local(Element::F32, op), bias);
        }
        self.emit(op, output)
    }

    pub(super) fn copy(&mut self, node: Node<'g>) -> Result<()> {
        let [source] = node.sources()?;
        if node.kind().element().is_none() {
            return self.quantise(node, source);
        }
        if is_cast_of_input(node, source) {
            return self.cast_input(node, source);
        }
        let (mut output, mut input) = (Operand::of(node)?, Operand::of(source)?);
        // ggml copies value by value in each side's own order, so the shapes may differ.
        if node.is_contiguous() {
            output = output.reshaped(input.sizes);
        } else if source.is_contiguous() {
            input = input.reshaped(output.sizes);
        }
        require(input.sizes == output.sizes)?;
        let [output, input] = self.oriented([output, input].map(Ok))?;
        let op = Op::Copy(self.pending.read(input)?);
        self.emit(op, output)
    }

    /// Takes along a gain, and a bias after that.
    pub(super) fn norm(&mut self, node: Node<'g>, kind: NormKind, eps: f32) -> Result<()> {
        let [input] = node.sources()?;
        let (mut last, mut parameters) = (node, [None; 2]);
        for (task, parameter) in [Task::Multiply, Task::Add].into_iter().zip(&mut parameters) {
            let Some((next, other)) = self.absorb(last, task, |_, _| true) else {
                break;
            };
            (last, *parameter) = (next, Some(other));
        }
        let [gain, bias] = parameters.map(|parameter| parameter.unwrap_or(input));
        let [output, input, gain, bias] =
            self.oriented([last, input, gain, bias].map(Operand::of))?;

        let mut norm = Norm::rms(self.pending.read(input)?, eps.max(LEAST_EPS));
        (norm.kind, norm.per_head) = (kind, output.heads() > 1);
        norm.gain = parameters[0].map(|_| self.pending.read(gain)).transpose()?;
        norm.bias = parameters[1].map(|_| self.pending.read(bias)).transpose()?;
        self.emit(norm, output)
    }

    pub(super) fn activate(&mut self, node: Node<'g>, function: Activation) -> Result<()> {
        let [input] = node.sources()?;
        let [output, input] = self.oriented([node, input].map(Operand::of))?;
        let op = Activate::new(function, self.pending.read(input)?);
        self.emit(op, output)
    }

    pub(super) fn gate(
        &mut self,
        node: Node<'g>,
        function: Activation,
        swapped: bool,
    ) -> Result<()> {
        let [first] = node.sources()?;
        let [gate, factor] = match node.source(1) {
            Some(second) => [first, second].map(Operand::of),
            None => {
                let (rows, width) = (Operand::of(first)?, node.sizes()[0]);
                let starts = if swapped { [width, 0] } else { [0, width] };
                starts.map(|start| Ok(rows.slice(CHANNELS, start..start + width)))
            }
        };
        let [output, gate, factor] = self.oriented([Operand::of(node), gate, factor])?;
        let op =
            Activate::new(function, self.pending.read(gate)?).times(self.pending.read(factor)?);
        self.emit(op, output)
    }

    /// The operands of a row operation, its output first, with ggml's second axis as either heads or
    /// tokens. Both give the same result, but a local can be read in only one of the two ways.
    fn oriented<const N: usize>(
        &self,
        operands: [Result<Operand<'g>>; N],
    ) -> Result<[Operand<'g>; N]> {
        let operands: Vec<_> = operands.into_iter().collect::<Result<_>>()?;
        let output = operands[0];
        let has_local = |turn: fn(Operand<'g>) -> Operand<'g>| {
            let mut whole = operands.iter().filter(|one| one.sizes == output.sizes);
            whole.any(|&one| self.pending.is_local(turn(one)))
        };
        let suits_tokens = output.sizes[TOKENS] == 1 || output.heads() > limits::HEADS;
        let is_turned = !has_local(|same| same) && (suits_tokens || has_local(Operand::transposed));
        Ok(std::array::from_fn(|at| {
            if is_turned {
                operands[at].transposed()
            } else {
                operands[at]
            }
        }))
    }
}

/// llama.cpp casts its masks so. They hold minus infinity, which no device would copy.
fn is_cast_of_input(node: Node<'_>, source: Node<'_>) -> bool {
    node.source(1) == Some(node) && source.task() == Task::Leaf && source.is_contiguous()
}
