//! The matrix that a LoRA adds to a tensor, in the forms that files hold it.

use std::ops::Range;

use super::factors::{Factors, kronecker, row_products};
use crate::Result;
use crate::files::{Tensor, Tensors};

/// A tensor's first axis, and all the others joined.
pub(super) fn as_matrix(shape: &[usize]) -> [usize; 2] {
    let columns = shape.iter().skip(1).copied().fold(1, usize::saturating_mul);
    [shape.first().copied().unwrap_or(1), columns]
}

/// A tensor of a LoRA, read as a matrix.
#[derive(Clone)]
pub(super) struct Operand {
    tensor: Tensor,
    extent: [usize; 2],
    /// Not if it has an axis of length 1 more or less than the model's tensor.
    has_same_rows: bool,
}

/// A matrix, or `up * down`.
#[derive(Clone)]
pub(super) enum Product {
    Whole(Operand),
    Factored { up: Operand, down: Operand },
}

#[derive(Clone)]
pub(super) enum Delta {
    /// LoRA's, or a difference.
    Plain(Product),
    /// LoKr's.
    Kronecker([Product; 2]),
    /// LoHa's: the two multiplied element by element.
    Hadamard([Product; 2]),
    /// A trained tensor less the one that it replaces: that one, or else the tensor being changed.
    /// As a difference it leaves other LoRAs, and the detail expert's own training, in place.
    Replacement(Operand, Option<Tensor>),
}

impl Operand {
    pub(super) fn new(lora: &Tensors, key: &str, extent: [usize; 2]) -> Result<Self> {
        Ok(Self {
            tensor: lora.tensor(key)?.clone(),
            extent,
            has_same_rows: as_matrix(lora.shape(key)?) == extent,
        })
    }

    pub(super) fn rows(&self, rows: Range<usize>) -> Result<Vec<f32>> {
        if self.has_same_rows {
            return self.tensor.read_rows(rows);
        }
        let columns = self.extent[1];
        Ok(self.tensor.read_all()?[rows.start * columns..rows.end * columns].to_vec())
    }
}

impl Product {
    pub(super) fn extent(&self) -> [usize; 2] {
        match self {
            Self::Whole(whole) => whole.extent,
            Self::Factored { up, down } => [up.extent[0], down.extent[1]],
        }
    }

    /// The axis that its factors share.
    pub(super) fn inner(&self) -> Option<usize> {
        match self {
            Self::Whole(_) => None,
            Self::Factored { down, .. } => Some(down.extent[0]),
        }
    }

    fn rank(&self) -> usize {
        let [rows, columns] = self.extent();
        self.inner().unwrap_or(rows.min(columns))
    }

    fn factors(&self, rows: Range<usize>) -> Result<Factors> {
        Ok(match self {
            Self::Whole(whole) => Factors::of_matrix(whole.rows(rows)?, whole.extent[1]),
            Self::Factored { up, down } => Factors {
                up: up.rows(rows)?,
                down: down.tensor.read_all()?,
                rank: down.extent[0],
            },
        })
    }

    fn values(&self, rows: Range<usize>) -> Result<Vec<f32>> {
        if let Self::Whole(whole) = self {
            return whole.rows(rows);
        }
        let mut values = vec![0.0; rows.len() * self.extent()[1]];
        self.factors(rows)?.add_to(&mut values, 1.0);
        Ok(values)
    }
}

impl Delta {
    fn extent(&self) -> [usize; 2] {
        match self {
            Self::Plain(product) | Self::Hadamard([product, _]) => product.extent(),
            Self::Kronecker([a, b]) => [0, 1].map(|axis| a.extent()[axis] * b.extent()[axis]),
            Self::Replacement(saved, _) => saved.extent,
        }
    }

    /// Adds `scale` times these `rows` of it to `values`. `original` is those rows before any LoRA.
    pub(super) fn add_to(
        &self,
        values: &mut [f32],
        scale: f32,
        rows: Range<usize>,
        original: &[f32],
    ) -> Result<()> {
        let own = match self {
            Self::Plain(product @ Product::Factored { .. }) => {
                product.factors(rows)?.add_to(values, scale);
                return Ok(());
            }
            Self::Plain(whole) => whole.values(rows)?,
            Self::Kronecker(pair) => {
                let [a, b] = pair.each_ref().map(|it| it.values(0..it.extent()[0]));
                let widths = pair.each_ref().map(|it| it.extent()[1]);
                kronecker([&a?, &b?], widths, rows)
            }
            Self::Hadamard(pair) => {
                let [a, b] = pair.each_ref().map(|it| it.values(rows.clone()));
                a?.iter().zip(b?).map(|(a, b)| a * b).collect()
            }
            Self::Replacement(saved, replaced) => {
                let replaced = replaced.as_ref().map(|it| it.read_rows(rows.clone()));
                let replaced = replaced.transpose()?;
                let pairs =
                    (saved.rows(rows)?.into_iter()).zip(replaced.as_deref().unwrap_or(original));
                pairs.map(|(saved, replaced)| saved - replaced).collect()
            }
        };
        (values.iter_mut().zip(own)).for_each(|(value, own)| *value += scale * own);
        Ok(())
    }

    /// That of [`Delta::factors`].
    pub(super) fn rank(&self) -> usize {
        let [outputs, inputs] = self.extent();
        let structured = match self {
            Self::Plain(product) => product.rank(),
            Self::Kronecker([a, b]) | Self::Hadamard([a, b]) => a.rank().saturating_mul(b.rank()),
            Self::Replacement(..) => usize::MAX,
        };
        structured.min(outputs).min(inputs)
    }

    /// Two factors whose product is exactly this.
    pub(super) fn factors(&self, original: &[f32]) -> Result<Factors> {
        let ([outputs, inputs], rank) = (self.extent(), self.rank());
        let all = |product: &Product| product.factors(0..product.extent()[0]);
        let is_low_rank = rank < outputs.min(inputs);
        Ok(match self {
            Self::Plain(product) if is_low_rank => all(product)?,
            // (A B) x (C D) = (A x C) (B x D), where x is the Kronecker product.
            Self::Kronecker(pair @ [a, b]) if is_low_rank => {
                let (a, b, widths) = (all(a)?, all(b)?, pair.each_ref().map(|it| it.extent()[1]));
                Factors {
                    up: kronecker([&a.up, &b.up], [a.rank, b.rank], 0..outputs),
                    down: kronecker([&a.down, &b.down], widths, 0..rank),
                    rank,
                }
            }
            // Multiplied out, the two sums have a term for each pair of their own terms.
            Self::Hadamard([a, b]) if is_low_rank => {
                let (a, b) = (all(a)?, all(b)?);
                let rows = a.up.chunks(a.rank).zip(b.up.chunks(b.rank));
                let pairs = a.down.chunks(inputs).flat_map(|first| {
                    let seconds = b.down.chunks(inputs);
                    seconds.flat_map(move |second| first.iter().zip(second))
                });
                Factors {
                    up: rows.flat_map(|(a, b)| row_products(a, b)).collect(),
                    down: pairs.map(|(a, b)| a * b).collect(),
                    rank,
                }
            }
            _ => {
                let mut matrix = vec![0.0; outputs * inputs];
                self.add_to(&mut matrix, 1.0, 0..outputs, original)?;
                Factors::of_matrix(matrix, inputs)
            }
        })
    }
}
