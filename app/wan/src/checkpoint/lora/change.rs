//! What one LoRA does to one tensor, in FP32. An artifact's adapters stand for this arithmetic.

use std::ops::Range;

use super::delta::{Delta, Operand, as_matrix};
use crate::Result;
use crate::files::{Tensor, Update};

/// Rows are a layer's outputs, and columns its inputs.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Axis {
    Rows,
    Columns,
}

/// DoRA's magnitudes `m`. With weights `W`, the scaled delta `D` and the strength `s`:
#[derive(Clone)]
pub(super) enum Dora {
    /// `(W + s D) m / |W + s D|` for each row. The norm leaves out any other LoRA.
    Peft(Operand),
    /// `(1 - s) W + s (W + D) m / n`, where `n` is `|W|` for rows and `|W + D|` for columns.
    Comfy(Operand, Axis),
}

#[derive(Clone)]
pub(super) struct Change {
    pub(super) delta: Delta,
    /// Such as alpha over rank.
    scale: f32,
    strength: f32,
    dora: Option<Dora>,
}

/// One multiplier for each row or each column.
pub(super) struct Gains {
    pub(super) axis: Axis,
    pub(super) values: Vec<f32>,
}

/// What a DoRA came to: the new weights are the old ones and the delta, each times its gains.
pub(super) struct Blend {
    pub(super) old: Gains,
    pub(super) delta: Gains,
}

impl Gains {
    /// `width` is the length of the matrix's rows.
    pub(super) fn multiply(&self, matrix: &mut [f32], width: usize) {
        for (index, row) in matrix.chunks_mut(width).enumerate() {
            match self.axis {
                Axis::Rows => row.iter_mut().for_each(|v| *v *= self.values[index]),
                Axis::Columns => {
                    (row.iter_mut().zip(&self.values)).for_each(|(v, gain)| *v *= gain)
                }
            }
        }
    }
}

impl Change {
    pub(super) fn new(delta: Delta, scale: f32, strength: f32) -> Self {
        Self {
            delta,
            scale,
            strength,
            dora: None,
        }
    }

    pub(super) fn with_dora(self, dora: Option<Dora>) -> Self {
        Self { dora, ..self }
    }

    /// The same change for the detail expert's version of `tensor`.
    pub(super) fn for_copy_of(&self, tensor: &Tensor) -> Self {
        let mut change = self.clone();
        if let Delta::Replacement(_, replaced) = &mut change.delta {
            *replaced = Some(tensor.clone());
        }
        change
    }

    /// What multiplies the delta, unless there are magnitudes.
    pub(super) fn gain(&self) -> f32 {
        self.strength * self.scale
    }

    /// Along which its magnitudes go, if it has any.
    pub(super) fn axis(&self) -> Option<Axis> {
        self.dora.as_ref().map(|dora| match dora {
            Dora::Peft(_) => Axis::Rows,
            Dora::Comfy(_, axis) => *axis,
        })
    }

    /// Whether it depends on the weights that it changes.
    pub(super) fn reads_weights(&self) -> bool {
        self.dora.is_some() || matches!(self.delta, Delta::Replacement(..))
    }

    /// Changes `values`, which are these `rows`: all of them, for magnitudes of columns. `original` is
    /// the same rows before any LoRA, if it [reads them](Self::reads_weights).
    pub(super) fn apply(
        &self,
        values: &mut [f32],
        rows: Range<usize>,
        original: &[f32],
    ) -> Result<Option<Blend>> {
        let (Some(dora), Some(axis)) = (&self.dora, self.axis()) else {
            self.delta.add_to(values, self.gain(), rows, original)?;
            return Ok(None);
        };
        let (width, strength) = (values.len() / rows.len(), self.strength);
        let mut delta = vec![0.0; values.len()];
        self.delta.add_to(&mut delta, 1.0, rows.clone(), original)?;
        let norms = |weights: &[f32], gain: f32| {
            let sums = weights.iter().zip(&delta).map(|(w, d)| w + gain * d);
            norms(sums, axis, [rows.len(), width])
        };
        let (magnitudes, norms) = match dora {
            Dora::Peft(m) => (m.rows(rows.clone())?, norms(original, self.gain())),
            Dora::Comfy(m, Axis::Rows) => (m.rows(rows.clone())?, norms(values, 0.0)),
            Dora::Comfy(m, Axis::Columns) => (m.rows(0..width)?, norms(values, self.scale)),
        };
        let gains = magnitudes.iter().zip(norms).map(|(magnitude, norm)| {
            let (ratio, old);
            if let Dora::Peft(_) = dora {
                ratio = magnitude / norm.max(f32::MIN_POSITIVE);
                old = ratio;
            } else {
                ratio = magnitude / (norm + f32::EPSILON);
                old = 1.0 + strength * (ratio - 1.0);
            }
            (old, ratio * self.gain())
        });
        let gains: (Vec<f32>, Vec<f32>) = gains.unzip();
        let [old, of_delta] = [gains.0, gains.1].map(|values| Gains { axis, values });
        old.multiply(values, width);
        of_delta.multiply(&mut delta, width);
        crate::math::add(values, &delta);
        Ok(Some(Blend {
            old,
            delta: of_delta,
        }))
    }
}

fn norms(matrix: impl Iterator<Item = f32>, axis: Axis, [rows, width]: [usize; 2]) -> Vec<f32> {
    let mut squares = vec![0.0; if axis == Axis::Rows { rows } else { width }];
    for (index, value) in matrix.enumerate() {
        let line = match axis {
            Axis::Rows => index / width,
            Axis::Columns => index % width,
        };
        squares[line] += f64::from(value).powi(2);
    }
    squares.iter().map(|sum| sum.sqrt() as f32).collect()
}

/// Makes each of `changes` in turn.
pub(super) fn apply_all(changes: &[Change], values: &mut [f32], rows: Range<usize>) -> Result<()> {
    let original = match changes.iter().any(Change::reads_weights) {
        true => values.to_vec(),
        false => Vec::new(),
    };
    let mut changes = changes.iter();
    changes.try_for_each(|change| change.apply(values, rows.clone(), &original).map(drop))
}

/// Merges changes into a tensor as it is read.
pub(super) struct Merged {
    unchanged: Tensor,
    extent: [usize; 2],
    changes: Vec<Change>,
}

impl Merged {
    pub(super) fn new(tensor: &Tensor, shape: &[usize], changes: Vec<Change>) -> Self {
        Self {
            unchanged: tensor.clone(),
            extent: as_matrix(shape),
            changes,
        }
    }
}

impl Update for Merged {
    fn apply(&self, rows: Range<usize>, values: &mut [f32]) -> Result<()> {
        let [outputs, inputs] = self.extent;
        let spans_rows = |change: &Change| change.axis() == Some(Axis::Columns);
        if rows.len() == outputs || !self.changes.iter().any(spans_rows) {
            return apply_all(&self.changes, values, rows);
        }
        let mut whole = self.unchanged.read_all()?;
        apply_all(&self.changes, &mut whole, 0..outputs)?;
        values.copy_from_slice(&whole[rows.start * inputs..rows.end * inputs]);
        Ok(())
    }
}
