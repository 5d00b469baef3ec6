//! Writes down the dispatches of the tasks, at one run's lengths.

use std::ops::Range;

use heterovdiff_layout::program::{
    Attention, Groups, Matrix, Norm, NormKind, Op, Size, Tensor, Use,
};
use heterovdiff_layout::tile;

use super::Lowered;
use super::strips::{Strip, Stripped};
use super::task::{Linear, Task, Work};
use crate::attention::few::{MOST_QUERIES, Problem};
use crate::attention::{Lists, Mask};
use crate::gemm::{Operand, Product};
use crate::plan::{Builder, Slot};
use crate::rows::{PanelSlots, Panels, Transform};
use crate::strided::{Combine, Strided};
use crate::tensor::View;
use crate::{Block, Element, Epilogue, Mixing};

const LOCAL: &str = "local";
const PANELS: PanelSlots = PanelSlots::new(LOCAL, "local scales");

pub(super) struct Emitter<'a> {
    lowered: &'a Lowered,
    lengths: &'a [usize],
    /// Whether dispatches name their operation.
    has_operations: bool,
    /// The rows in hand, if not all.
    strip: Option<(&'a Stripped, Strip)>,
}

impl<'a> Emitter<'a> {
    pub const fn new(lowered: &'a Lowered, lengths: &'a [usize]) -> Self {
        Self {
            lowered,
            lengths,
            has_operations: true,
            strip: None,
        }
    }

    pub const fn without_operations(mut self) -> Self {
        self.has_operations = false;
        self
    }

    pub fn all(mut self) -> Builder {
        let Lowered {
            tasks,
            stripped,
            kernels,
            ..
        } = self.lowered;
        let (mut builder, mut next) = (Builder::new(kernels, ""), 0);
        for stripped in stripped {
            self.tasks(&mut builder, &tasks[next..*stripped.tasks.start()]);
            for strip in stripped.strips(self.lengths) {
                self.strip = Some((stripped, strip));
                self.tasks(&mut builder, &tasks[stripped.tasks.clone()]);
            }
            (self.strip, next) = (None, stripped.tasks.end() + 1);
        }
        self.tasks(&mut builder, &tasks[next..]);
        builder
    }

    pub fn writes(&self) -> Vec<(usize, Range<usize>)> {
        let mut writes = Vec::new();
        for task in &self.lowered.tasks {
            let Some(slot) = task.output.place.slot() else {
                continue;
            };
            let bytes = |part: Strided| (slot, part.offset * part.element.bytes()..part.end());
            let output = self.output(task);
            if let Work::Append(_) = task.work {
                writes.extend(
                    (0..output.sizes[0]).map(|batch| bytes(output.part(0, batch..batch + 1))),
                );
            } else {
                writes.push(bytes(output));
            }
        }
        writes.sort_by_key(|(slot, bytes)| (*slot, bytes.start));
        writes.dedup_by(|(slot, bytes), (kept_slot, kept)| {
            let touches = slot == kept_slot && bytes.start <= kept.end;
            if touches {
                kept.end = kept.end.max(bytes.end);
            }
            touches
        });
        writes
    }

    fn tasks(&self, builder: &mut Builder, tasks: &[Task]) {
        for task in tasks {
            builder.operation = self.has_operations.then_some(task.operation);
            self.task(builder, task);
        }
    }

    fn task(&self, builder: &mut Builder, task: &Task) {
        let output = self.output(task);
        let hint = self.lowered.hints.get(task.operation);
        let stage = |plain| hint.map_or(plain, |hint| hint.stage);
        builder.stage = match task.work {
            Work::Gemm(_) => stage("gemm"),
            Work::Attention(_) => stage("attention"),
            Work::Groups(_) => stage("an operation on groups"),
            _ => hint.map_or("a row operation", |_| Block::ROWS),
        };
        match task.work {
            Work::Rows(op) => self.row_operation(builder, &op, output),
            Work::Pad(input) => {
                let tail = task.output.strides[1] - output.width();
                builder.pad(self.tensor(input), output.sizes[3], tail, output);
            }
            Work::Append(input) => builder.combine(Combine::Copy, self.tensor(input), None, output),
            Work::Normalise {
                input,
                gain,
                eps,
                table,
            } => {
                let table = table.map(|table| self.rows(table));
                builder.normalise(
                    self.rows(input),
                    self.rows(gain),
                    eps,
                    table,
                    self.rows(task.output),
                );
            }
            Work::Quantise { input, norm } => {
                let panels = self.panels(task.output);
                let source = self.tensor(input).rows(panels.width);
                let transform = norm.map_or(Transform::Plain, |norm| self.transform(&norm));
                let scale = hint.and_then(|hint| hint.scale);
                let scale = scale.map(|scale| self.tensor(scale).rows(1));
                // Every engine refuses a program whose GEMM has an input that FP16 cannot hold.
                // A block, which is what has hints, takes any finite input.
                let range = hint.map_or(Element::F16, |_| Element::F32);
                builder.quantise_transformed(source, transform, scale, range, panels);
            }
            Work::Gemm(linear) => builder.gemm(&self.product(&linear, task.output)),
            Work::Groups(op) => self.group_operation(builder, &op, output),
            Work::Attention(it) => {
                let sparse = (it.lists).map(|lists| self.lists(builder, lists, hint.is_some()));
                let problem = Problem {
                    q: self.tensor(it.queries),
                    k: self.tensor(it.keys),
                    v: self.tensor(it.values),
                    mask: it.mask.map(|mask| Mask {
                        values: self.tensor(mask),
                        hides: Attention::HIDDEN,
                    }),
                    sparse,
                    output,
                    scale: it
                        .scale
                        .unwrap_or_else(|| (output.sizes[3] as f32).sqrt().recip()),
                    causal: it.causal,
                    last_key_count: it.last_key_count.at(self.lengths),
                };
                let mixing = match hint.and_then(|hint| hint.mixing) {
                    Some(mixing) => mixing,
                    None if output.sizes[1] <= MOST_QUERIES => return builder.attend_few(&problem),
                    None if it.last_key_count == Size::ONE => Mixing::Int8,
                    // A last key that repeats can outweigh all the others, which INT8 serves badly.
                    None => Mixing::Float,
                };
                super::attention::plan(builder, &problem, mixing);
            }
        }
    }

    /// Checks the flags, unless a selection made them. A block's keys are all of one kind, so there
    /// the skipped ones help to even out the channels, as they do in its dense attention.
    fn lists(
        &self,
        builder: &mut Builder,
        (groups, flags): (Groups, Tensor),
        in_block: bool,
    ) -> Lists {
        let chosen = match flags.maker().map(|maker| self.lowered.tasks[maker].work) {
            Some(Work::Groups(Op::Select(it))) => Some(it.count),
            _ => None,
        };
        let flags = self.tensor(flags);
        if chosen.is_none() {
            builder.check(Combine::Check, flags);
        }
        Lists {
            groups,
            flags,
            chosen,
            is_centred: in_block,
        }
    }

    fn group_operation(&self, builder: &mut Builder, op: &Op, output: Strided) {
        let tensor = |tensor| self.tensor(tensor);
        match *op {
            Op::Pool(it) => builder.pool(tensor(it.input), &it.groups, output),
            Op::Unpool(it) => {
                builder.unpool(
                    [it.input, it.gate, it.pooled].map(tensor),
                    &it.groups,
                    output,
                );
            }
            Op::Select(it) => builder.select(tensor(it.queries), tensor(it.keys), it.count, output),
            other => unreachable!("{other:?} is no operation on groups"),
        }
    }

    fn row_operation(&self, builder: &mut Builder, op: &Op, output: Strided) {
        let tensor = |tensor| self.tensor(tensor);
        let (combine, a, b) = match *op {
            Op::Norm(it) => {
                let vectors = [it.gain, it.bias].map(|vector| vector.map(tensor));
                return builder.norm(&it, tensor(it.input), vectors, output);
            }
            Op::Rope(it) => {
                return builder.rope(tensor(it.input), tensor(it.table), it.pairing, output);
            }
            Op::Activate(it) => (it.function.into(), it.input, it.factor),
            Op::Add(a, b) => (Combine::Add, a, Some(b)),
            Op::Multiply(a, b) => (Combine::Multiply, a, Some(b)),
            Op::Exp2(a) => (Combine::Exp2, a, None),
            Op::Copy(a) => (Combine::Copy, a, None),
            other => unreachable!("{other:?} is no row operation"),
        };
        builder.combine(combine, tensor(a), b.map(tensor), output);
    }

    fn transform(&self, norm: &Norm) -> Transform {
        Transform::Norm {
            centred: norm.kind == NormKind::Layer,
            gain: norm.gain.map(|gain| self.rows(gain)),
            bias: norm.bias.map(|bias| self.rows(bias)),
            modulated: norm.modulated,
            eps: norm.eps,
        }
    }

    fn product(&self, linear: &Linear, output: Tensor) -> Product {
        let operand = |matrix: Matrix| Operand {
            slot: self.slot(matrix.slot),
            ..Operand::new(matrix.layout(), 0)
        };
        Product {
            bias: linear.bias.map(|bias| self.rows(bias)),
            adapter: linear.adapter.map(|factors| factors.map(operand)),
            gate: linear.gate.map(|gate| self.rows(gate)),
            epilogue: match linear.residual {
                Some(_) => Epilogue::Add,
                None if linear.gelu => Epilogue::Gelu,
                None => Epilogue::Store,
            },
            residual: linear.residual.map(|residual| self.rows(residual)),
            ..Product::new(
                self.panels(linear.panels),
                operand(linear.weights),
                self.rows(output),
            )
        }
    }

    /// What a task writes: of an append's output, the last tokens.
    fn output(&self, task: &Task) -> Strided {
        let output = self.tensor(task.output);
        let Work::Append(input) = task.work else {
            return output;
        };
        let (new, all) = (input.shape.tokens.at(self.lengths), output.sizes[1]);
        output.part(1, all.saturating_sub(new)..all)
    }

    /// The part of `tensor` that is in hand.
    fn tensor(&self, tensor: Tensor) -> Strided {
        let Lowered { homes, lives, .. } = self.lowered;
        let local = tensor.maker();
        let slot = match local {
            Some(local) => Slot::scratch(LOCAL).numbered(homes[local]),
            None => self.slot(tensor.place.slot().unwrap_or(0)),
        };
        let mut whole = Strided::of_tensor(slot, &tensor, self.lengths);
        if local.is_some() {
            whole.strides[0] = whole.sizes[1] * whole.strides[1];
        }
        let Some((stripped, strip)) = &self.strip else {
            return whole;
        };
        let mut part = whole
            .part(0, strip.batches.clone())
            .part(1, strip.tokens.clone());
        if local.is_some_and(|local| stripped.owns(&lives.span(local))) {
            (part.offset, part.strides[0]) = (0, part.sizes[1] * part.strides[1]);
        }
        part
    }

    /// In whole quads, for which a local has room.
    fn rows(&self, tensor: Tensor) -> View {
        self.tensor(tensor)
            .rows(tensor.shape.width().next_multiple_of(4))
    }

    fn panels(&self, panels: Tensor) -> Panels {
        PANELS
            .numbered(self.lowered.homes[panels.maker().expect("panels are a local")])
            .sized(1, self.rows(panels).rows, tile::SIDE, panels.strides[1])
            .with_outliers()
    }

    fn slot(&self, slot: usize) -> Slot {
        let role = if self.lowered.uses[slot] == Use::Written {
            Slot::output
        } else {
            Slot::input
        };
        role(Lowered::SLOT).numbered(slot)
    }
}
