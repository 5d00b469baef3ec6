//! The row operations, and append, which is a copy.

use std::f32::consts::FRAC_1_SQRT_2;

use super::{State, math, zeros};
use crate::program::{Activation, Cause, Norm, NormKind, Op, Pairing, Tensor};

/// Values that are worth a task of their own.
const TASK_VALUES: usize = 1 << 14;

/// A result of these sizes, which starts as the first operand and is changed in place.
struct Rows<'a, 'b> {
    state: &'a State<'b>,
    sizes: [usize; 4],
    values: &'a mut [f32],
}

pub(super) fn rows(
    state: &State<'_>,
    op: &Op,
    sizes: [usize; 4],
    values: &mut [f32],
) -> Result<(), Cause> {
    let mut rows = Rows {
        state,
        sizes,
        values,
    };
    let (_, first) = op.inputs().next().expect("every operation has an input");
    rows.with_heads(&first, <[f32]>::copy_from_slice)?;
    match op {
        Op::Copy(_) | Op::Append(_) => Ok(()),
        Op::Add(_, other) => rows.combine(other, |a, b| a + b),
        Op::Multiply(_, other) => rows.combine(other, |a, b| a * b),
        Op::Exp2(_) if rows.values.iter().any(|&value| value >= 16.0) => Err(Cause::Overflow),
        Op::Exp2(_) => {
            math::map_in_place(rows.values, f32::exp2);
            Ok(())
        }
        Op::Norm(op) => norm(rows, op),
        Op::Rope(op) => rows.with_heads(&op.table, |head, table| rotate(op.pairing, head, table)),
        Op::Activate(op) => {
            activate(op.function, rows.values)?;
            op.factor
                .map_or(Ok(()), |factor| rows.combine(&factor, |a, b| a * b))
        }
        _ => Err(UNKNOWN),
    }
}

const UNKNOWN: Cause = Cause::Invalid("operation", "is newer than the CPU engine");

impl Rows<'_, '_> {
    /// Calls `change` with each head of the result, and the head of `operand` that goes with it.
    fn with_heads(
        &mut self,
        operand: &Tensor,
        change: impl Fn(&mut [f32], &[f32]) + Sync,
    ) -> Result<(), Cause> {
        let [_, tokens, heads, channels] = self.sizes;
        let operand = self.state.view(operand);
        let task_heads = TASK_VALUES.div_ceil(channels);
        math::try_for_each_chunk(self.values, task_heads * channels, |task, values| {
            let mut other = zeros(channels)?;
            for (at, head) in (task * task_heads..).zip(values.chunks_mut(channels)) {
                let row = at / heads;
                operand.read_head([row / tokens, row % tokens, at % heads], &mut other);
                change(head, &other);
            }
            Ok(())
        })
    }

    fn combine(
        &mut self,
        operand: &Tensor,
        function: impl Fn(f32, f32) -> f32 + Sync,
    ) -> Result<(), Cause> {
        self.with_heads(operand, |head, other| {
            let pairs = head.iter_mut().zip(other);
            pairs.for_each(|(value, &other)| *value = function(*value, other));
        })
    }
}

fn norm(mut rows: Rows<'_, '_>, op: &Norm) -> Result<(), Cause> {
    let [_, _, heads, channels] = rows.sizes;
    let together = channels * if op.per_head { 1 } else { heads };
    math::for_each_chunk(rows.values, together, |_, values| {
        let centre = match op.kind {
            NormKind::Layer => math::mean(values),
            _ => 0.0,
        };
        let inverse = math::inverse_deviation(values, centre, op.eps);
        for value in values {
            *value = (*value - centre) * inverse;
        }
    });
    if let Some(gain) = &op.gain {
        let base = f32::from(op.modulated);
        rows.combine(gain, |value, gain| value * (base + gain))?;
    }
    op.bias
        .map_or(Ok(()), |bias| rows.combine(&bias, |a, b| a + b))
}

fn rotate(pairing: Pairing, head: &mut [f32], table: &[f32]) {
    let half = head.len() / 2;
    for pair in 0..half {
        let (first, second) = match pairing {
            Pairing::Adjacent => (2 * pair, 2 * pair + 1),
            _ => (pair, pair + half),
        };
        let ([a, b], [cos, sin]) = ([head[first], head[second]], [table[first], table[second]]);
        (head[first], head[second]) = (a * cos - b * sin, a * sin + b * cos);
    }
}

fn activate(function: Activation, values: &mut [f32]) -> Result<(), Cause> {
    match function {
        // 1 + erf(x) would cancel for negative x.
        Activation::Gelu => {
            math::map_in_place(values, |x| 0.5 * x * libm::erfcf(-x * FRAC_1_SQRT_2));
        }
        Activation::GeluTanh => math::map_in_place(values, math::gelu),
        Activation::Silu => math::map_in_place(values, math::silu),
        Activation::Relu => math::map_in_place(values, |x| x.max(0.0)),
        _ => return Err(UNKNOWN),
    }
    Ok(())
}
