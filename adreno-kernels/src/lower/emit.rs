//! Writes down the dispatches of the steps, at one run's lengths.

use std::ops::Range;

use heterovdiff_layout::program::{Matrix, Norm, NormKind, Op, Size, Tensor};
use heterovdiff_layout::tile;

use super::Lowered;
use super::step::{Linear, Step, Work, local};
use super::strips::{Strip, Stripped};
use crate::attention::few::Problem;
use crate::gemm::{Operand, Product};
use crate::plan::{Builder, Slot};
use crate::rows::{PanelSlots, Panels, Transform, Vector};
use crate::strided::{Combine, Strided};
use crate::tensor::View;
use crate::{Element, Epilogue};

const LOCAL: &str = "local";
const PANELS: PanelSlots = PanelSlots::new(LOCAL, "local steps");

pub(super) struct Emitter<'a> {
    lowered: &'a Lowered,
    lengths: &'a [usize],
    /// The rows in hand, if not all.
    strip: Option<(&'a Stripped, Strip)>,
}

impl<'a> Emitter<'a> {
    pub const fn new(lowered: &'a Lowered, lengths: &'a [usize]) -> Self {
        Self {
            lowered,
            lengths,
            strip: None,
        }
    }

    pub fn all(mut self) -> Builder {
        let Lowered {
            steps,
            stripped,
            kernels,
            ..
        } = self.lowered;
        let (mut builder, mut next) = (Builder::new(kernels, ""), 0);
        for stripped in stripped {
            self.steps(&mut builder, &steps[next..*stripped.steps.start()]);
            for strip in stripped.strips(self.lengths) {
                self.strip = Some((stripped, strip));
                self.steps(&mut builder, &steps[stripped.steps.clone()]);
            }
            (self.strip, next) = (None, stripped.steps.end() + 1);
        }
        self.steps(&mut builder, &steps[next..]);
        builder
    }

    pub fn writes(&self) -> Vec<(usize, Range<usize>)> {
        let mut writes = Vec::new();
        for step in &self.lowered.steps {
            let Some(slot) = step.output.place.slot() else {
                continue;
            };
            let bytes = |part: Strided| (slot, part.offset * part.element.bytes()..part.end());
            let output = self.output(step);
            if let Work::Append(_) = step.work {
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

    fn steps(&self, builder: &mut Builder, steps: &[Step]) {
        for step in steps {
            builder.operation = Some(step.operation);
            self.step(builder, step);
        }
    }

    fn step(&self, builder: &mut Builder, step: &Step) {
        let output = self.output(step);
        builder.stage = match step.work {
            Work::Gemm(_) => "gemm",
            Work::Attention(_) => "attention",
            _ => "a row operation",
        };
        match step.work {
            Work::Rows(op) => self.row_operation(builder, &op, output),
            Work::Pad(input) => {
                let tail = step.output.strides[1] - output.width();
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
                    self.vector(gain),
                    eps,
                    table,
                    self.rows(step.output),
                );
            }
            Work::Quantise { input, norm } => {
                let panels = self.panels(step.output);
                let source = self.tensor(input).rows(panels.width);
                let transform = norm.map_or(Transform::Plain, |norm| self.transform(&norm));
                builder.quantise_within(Element::F16, source, transform, None, panels);
            }
            Work::Gemm(linear) => builder.gemm(&self.product(&linear, step.output)),
            Work::Attention(it) => {
                let problem = Problem {
                    q: self.tensor(it.queries),
                    k: self.tensor(it.keys),
                    v: self.tensor(it.values),
                    mask: it.mask.map(|mask| self.tensor(mask)),
                    output,
                    scale: it
                        .scale
                        .unwrap_or_else(|| (output.sizes[3] as f32).sqrt().recip()),
                    causal: it.causal,
                    last_key_count: it.last_key_count.at(self.lengths),
                };
                super::attention::plan(builder, &problem, it.last_key_count != Size::ONE);
            }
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
            gain: norm.gain.map(|gain| self.vector(gain)),
            bias: norm.bias.map(|bias| self.vector(bias)),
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
            bias: linear.bias.map(|bias| self.vector(bias)),
            adapter: linear.adapter.map(|factors| factors.map(operand)),
            gate: linear.gate.map(|gate| self.vector(gate)),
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

    /// What a step writes: of a cache, the last tokens.
    fn output(&self, step: &Step) -> Strided {
        let output = self.tensor(step.output);
        let Work::Append(input) = step.work else {
            return output;
        };
        let (new, all) = (input.shape.tokens.at(self.lengths), output.sizes[1]);
        output.part(1, all.saturating_sub(new)..all)
    }

    /// The part of `tensor` that is in hand.
    fn tensor(&self, tensor: Tensor) -> Strided {
        let Lowered { homes, lives, .. } = self.lowered;
        let local = local(&tensor);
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

    fn vector(&self, tensor: Tensor) -> Vector {
        let View {
            slot,
            tensor,
            width,
            ..
        } = self.rows(tensor);
        Vector {
            slot,
            offset: tensor.offset * size_of::<f32>(),
            len: width,
        }
    }

    fn panels(&self, panels: Tensor) -> Panels {
        let home = self.lowered.homes[local(&panels).expect("panels are a local")];
        PANELS
            .numbered(home)
            .sized(1, self.rows(panels).rows, tile::SIDE, panels.strides[1])
    }

    fn slot(&self, slot: usize) -> Slot {
        let role = if self.lowered.written[slot] {
            Slot::output
        } else {
            Slot::input
        };
        role(Lowered::SLOT).numbered(slot)
    }
}
