//! Any program, one operation after the other, in FP64.

use alloc::vec::Vec;

use heterovdiff_layout::program::{
    Activate, Activation, Attention, Binding, Cause, Element, Error, Gemm, Matrix, Norm, NormKind,
    Op, Operation, Pairing, Place, Program, Rope, Tensor,
};

use super::Engine;
use super::bound::{arithmetic, passes_through_half};
use super::groups::{self, group_of_each};
use super::values::{Index, Values, indices, round};
use crate::attention::{Problem, Shape};
use crate::ops;

/// The largest FP16 number. Reaching it counts as overflow, because HMX saturates there.
const HALF_LIMIT: f64 = 65_504.0;
const NO_REFERENCE: Cause = Cause::Invalid("operation", "has no reference");

/// Runs `program` as a device would, with a buffer for each slot. Locals keep FP64, and all else is
/// rounded to its type as it is stored.
///
/// # Errors
/// As [`Program::check_run`], or if a value is not finite or overflows an `F16` buffer.
pub fn interpret(
    program: Program<'_>,
    buffers: &mut [&mut [u8]],
    lengths: &[usize],
) -> Result<(), Error> {
    results(Engine::Cpu, program, buffers, lengths).map(drop)
}

/// As [`interpret`], with the range of `engine`. Gives each operation's result before rounding.
pub(super) fn results(
    engine: Engine,
    program: Program<'_>,
    buffers: &mut [&mut [u8]],
    lengths: &[usize],
) -> Result<Vec<Values>, Error> {
    let binding = |slot: usize| Some(Binding::new(slot as u64, 0, buffers.get(slot)?.len(), true));
    program.check_run(&binding, lengths)?;
    let mut state = State {
        engine,
        buffers,
        lengths,
        results: Vec::new(),
    };
    for (number, operation) in program.operations().enumerate() {
        let done = state.carry_out(&operation);
        done.map_err(|cause| program.error(number, cause))?;
    }
    Ok(state.results)
}

struct State<'a, 'b> {
    engine: Engine,
    buffers: &'a mut [&'b mut [u8]],
    lengths: &'a [usize],
    results: Vec<Values>,
}

impl State<'_, '_> {
    fn carry_out(&mut self, operation: &Operation) -> Result<(), Cause> {
        let (op, output) = (&operation.op, &operation.output);
        self.check_operands(operation)?;
        let sizes = output.shape.at(self.lengths);
        let result = self.compute(op, sizes)?;
        let is_half = output.element == Element::F16 && output.place.slot().is_some()
            || self.engine != Engine::Cpu && matches!(op, Op::Unpool(_));
        for &value in &result.data {
            refuse(!(value as f32).is_finite(), Cause::NotFinite)?;
            refuse(is_half && overflows(value), Cause::Overflow)?;
        }
        if let Some(slot) = output.place.slot() {
            // Only an append has fewer tokens than its output, and they go last.
            result.store(output, self.buffers[slot], sizes[1] - result.sizes[1]);
        }
        self.results.push(result);
        Ok(())
    }

    fn check_operands(&self, operation: &Operation) -> Result<(), Cause> {
        let op = &operation.op;
        for (position, (name, tensor)) in op.inputs().enumerate() {
            let is_narrowed = self.engine != Engine::Cpu
                && passes_through_half(arithmetic(operation))
                && (position == 0 || !matches!(op, Op::Gemm(_) | Op::Activate(_)));
            let hides = |value: f64| name == "mask" && value <= Attention::HIDDEN.into();
            for value in self.read(&tensor).data.into_iter().filter(|&x| !hides(x)) {
                refuse(!value.is_finite(), Cause::NotFinite)?;
                refuse(is_narrowed && overflows(value), Cause::Overflow)?;
                refuse(matches!(op, Op::Exp2(_)) && value >= 16.0, Cause::Overflow)?;
            }
        }
        Ok(())
    }

    fn read(&self, tensor: &Tensor) -> Values {
        match (tensor.place, tensor.place.slot()) {
            (Place::Local(number), _) => self.results[number].clone(),
            (_, slot) => Values::load(tensor, self.buffers[slot.unwrap_or(0)], self.lengths),
        }
    }

    fn compute(&self, op: &Op, sizes: Index) -> Result<Values, Cause> {
        let map = |x: &Tensor, function: fn(f64) -> f64| {
            let x = self.read(x);
            Values::from_fn(sizes, |index| function(x.at(index)))
        };
        let same = |x: &Tensor| map(x, |x| x);
        Ok(match op {
            Op::Gemm(op) => Values {
                sizes,
                data: self.gemm(op)?,
            },
            Op::Attention(op) => self.attention(op),
            Op::Append(input) => self.read(input),
            Op::Pool(op) => groups::pool(&self.read(&op.input), &op.groups),
            Op::Unpool(op) => {
                let operands = [op.input, op.gate, op.pooled].map(|tensor| self.read(&tensor));
                groups::unpool(operands, &op.groups)
            }
            Op::Select(op) => {
                let products = groups::products(&self.read(&op.queries), &self.read(&op.keys));
                groups::select(products, op.count)
            }
            Op::Norm(op) => self.norm(op)?,
            Op::Rope(op) => self.rope(op)?,
            Op::Activate(op) => self.combine(map(&op.input, function(op)?), op.factor, times),
            Op::Add(a, b) => self.combine(same(a), Some(*b), plus),
            Op::Multiply(a, b) => self.combine(same(a), Some(*b), times),
            Op::Exp2(input) => map(input, ops::exp2),
            Op::Copy(input) => same(input),
            _ => return Err(NO_REFERENCE),
        })
    }

    /// Joins each of `values` with its value of `other`, if there is one.
    fn combine(&self, values: Values, other: Option<Tensor>, join: fn(f64, f64) -> f64) -> Values {
        let Some(other) = other.map(|other| self.read(&other)) else {
            return values;
        };
        Values::from_fn(values.sizes, |at| join(values.at(at), other.at(at)))
    }

    fn product(&self, rows: &[f64], matrix: &Matrix) -> Result<Vec<f64>, Cause> {
        let layout = matrix.layout();
        let stored = layout.view(self.buffers[matrix.slot]);
        let stored =
            stored.map_err(|_| Cause::Invalid("weights", "must be in an aligned buffer"))?;
        let padded = ops::dequantise(&stored);
        let columns = padded.chunks(layout.inputs).take(matrix.outputs);
        let weights = columns.flat_map(|column| &column[..matrix.inputs]);
        let weights: Vec<_> = weights.copied().collect();
        Ok(ops::matmul(rows, &weights, matrix.inputs))
    }

    fn gemm(&self, op: &Gemm) -> Result<Vec<f64>, Cause> {
        let input = self.read(&op.input).data;
        let mut sums = self.product(&input, &op.weights)?;
        let mut add = |terms: Vec<f64>| {
            let pairs = sums.iter_mut().zip(terms.iter().cycle());
            pairs.for_each(|(sum, term)| *sum += term);
        };
        if let Some(bias) = &op.bias {
            add(self.read(bias).data);
        }
        if let Some([down, up]) = &op.adapter {
            add(self.product(&self.product(&input, down)?, up)?);
        }
        Ok(sums)
    }

    fn attention(&self, op: &Attention) -> Values {
        let [q, k, v] = [op.queries, op.keys, op.values].map(|tensor| self.read(&tensor));
        let ([batches, queries, heads, channels], keys) = (q.sizes, k.sizes[1]);
        // Lists are the mask that hides every key of a skipped group.
        let of_lists = op.lists.map(|(groups, lists)| {
            let (lists, group) = (self.read(&lists), group_of_each(&groups, queries.max(keys)));
            let sizes = [lists.sizes[0], queries, lists.sizes[2], keys];
            Values::from_fn(sizes, |[batch, query, head, key]| {
                let is_listed = lists.at([batch, group[query], head, group[key]]) > 0.5;
                if is_listed { 0.0 } else { f64::NEG_INFINITY }
            })
        });
        let mask = op.mask.map(|mask| self.read(&mask)).or(of_lists);
        // A problem has the default scale, so the queries make up for any other.
        let root = libm::sqrt(channels as f64);
        let gain = op.scale.map_or(1.0, |scale| f64::from(scale) * root);
        let solve = |[batch, _, head, _]: Index| {
            let key_head = head / (heads / k.sizes[2]);
            let terms = |mask: &Values| {
                let all = indices([1, queries, 1, keys]);
                all.map(|[_, query, _, key]| mask.at([batch, query, head, key]) as f32)
                    .map(|term| match term {
                        ..=Attention::HIDDEN => f32::NEG_INFINITY,
                        _ => term,
                    })
                    .collect()
            };
            let problem = Problem {
                shape: Shape::new(queries, keys, 1, channels),
                q: q.head(batch, head).iter().map(|q| q * gain).collect(),
                k: k.head(batch, key_head),
                v: v.head(batch, key_head),
                causal: op.causal,
                mask: mask.as_ref().map(terms),
                last_key_count: op.last_key_count.at(self.lengths) as u32,
            };
            problem.expected()
        };
        let solved: Vec<_> = indices([batches, 1, heads, 1]).map(solve).collect();
        Values::from_fn(q.sizes, |[batch, query, head, channel]| {
            solved[batch * heads + head][query * channels + channel]
        })
    }

    fn norm(&self, op: &Norm) -> Result<Values, Cause> {
        let normalise = match op.kind {
            NormKind::Layer => ops::layer_norm,
            NormKind::Rms => ops::rms_norm,
            _ => return Err(NO_REFERENCE),
        };
        let mut values = self.read(&op.input);
        let together = if op.per_head {
            values.sizes[3]
        } else {
            values.width()
        };
        for group in values.data.chunks_mut(together) {
            normalise(group, op.eps.into());
        }
        let modulate = |value, scale| value * (1.0 + scale);
        let scaled = self.combine(values, op.gain, if op.modulated { modulate } else { times });
        Ok(self.combine(scaled, op.bias, plus))
    }

    fn rope(&self, op: &Rope) -> Result<Values, Cause> {
        let (input, table) = (self.read(&op.input), self.read(&op.table));
        let apart = match op.pairing {
            Pairing::Adjacent => 1,
            Pairing::SplitHalf => input.sizes[3] / 2,
            _ => return Err(NO_REFERENCE),
        };
        Ok(Values::from_fn(input.sizes, |index| {
            let [batch, token, head, channel] = index;
            let member = channel / apart % 2;
            let first = channel - member * apart;
            let both = [first, first + apart].map(|channel| [batch, token, head, channel]);
            let mut pair = both.map(|at| input.at(at));
            ops::rotate(&mut pair, &both.map(|at| table.at(at) as f32));
            pair[member]
        }))
    }
}

fn function(op: &Activate) -> Result<fn(f64) -> f64, Cause> {
    Ok(match op.function {
        Activation::Gelu => ops::gelu_erf,
        Activation::GeluTanh => ops::gelu,
        Activation::Silu => ops::silu,
        Activation::Relu => |x| x.max(0.0),
        _ => return Err(NO_REFERENCE),
    })
}

fn plus(a: f64, b: f64) -> f64 {
    a + b
}

fn times(a: f64, b: f64) -> f64 {
    a * b
}

fn overflows(value: f64) -> bool {
    round(Element::F16, value).abs() >= HALF_LIMIT
}

fn refuse(is_wrong: bool, cause: Cause) -> Result<(), Cause> {
    if is_wrong { Err(cause) } else { Ok(()) }
}
