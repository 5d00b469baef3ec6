//! The row operations themselves, on a pair of FP32 rows.

use heterovdiff_layout::program::{Activation, Pairing};
use hvx_hmx_sys::{Vector, hot, hvx};

use super::convert::{self, Operand};
use crate::fault::Fault;
use crate::lanes::{self, WORDS, mul, mul_add, sub};
use crate::norm::{Moments, rotate};
use crate::pipeline::clear;
use crate::{Grid, GridMut, activation, exp2};

/// What a pass computes, from which inputs.
#[derive(Clone, Copy)]
pub(crate) enum Function {
    Copy,
    /// A copy in which minus infinity, and all else that hides a key, becomes an FP16 number.
    Mask,
    Add,
    Multiply,
    Exp2,
    /// The argument, and perhaps a factor.
    Activate(Activation),
    /// The input and the table.
    Rope(Pairing),
    /// The input, perhaps a gain, and perhaps a bias.
    Norm(Norm),
}

#[derive(Clone, Copy)]
pub(crate) struct Norm {
    pub(crate) centred: bool,
    pub(crate) eps: f32,
    pub(crate) per_head: bool,
    /// Added to the gain.
    pub(crate) gain_offset: f32,
}

impl Function {
    /// The parts of a head of `channels` that must each start on a vector, and would not already.
    pub(crate) fn parts(self, channels: usize) -> usize {
        let is_split = matches!(self, Self::Rope(Pairing::SplitHalf));
        1 + usize::from(is_split && !channels.is_multiple_of(2 * WORDS))
    }

    pub(super) fn is_mask(self) -> bool {
        matches!(self, Self::Mask)
    }

    /// Replaces `first` by the result. `spare` is as large, in whole fours of vectors a row.
    pub(super) fn apply(
        self,
        first: &mut Operand<'_>,
        [second, third]: [Option<Operand<'_>>; 2],
        spare: &mut [Vector],
        fault: &Fault,
    ) {
        let vectors = first.piece.vectors;
        let other = second.as_ref().map_or(&[][..], |second| second.values);
        match self {
            Self::Copy | Self::Mask => {}
            Self::Add => add(first.values, other),
            Self::Multiply => multiply(first.values, other),
            Self::Exp2 => {
                fault.check_below(largest(first.values), 16.0);
                let (powers, results) = narrow(first, spare, fault);
                exp2::exp2_row(powers, results);
                crate::convert::widen_rows(results, 1, first.rows());
            }
            Self::Activate(function) => {
                let (halves, _) = narrow(first, spare, fault);
                activation::activate(function, halves.as_chunks_mut().0);
                crate::convert::widen_rows(halves, 1, first.rows());
                multiply(first.values, other);
            }
            Self::Rope(Pairing::Adjacent) => {
                let (even, odd) = other.split_at(other.len() / 2);
                rotate_adjacent(first.rows(), [even, odd]);
            }
            Self::Rope(_) => {
                let table = Grid::dense(other, vectors);
                for vector in 0..vectors / 2 {
                    rotate_split(GridMut::dense(first.values, vectors), table, vector);
                }
            }
            Self::Norm(norm) => {
                norm.standardise(first, fault);
                if let Some(gain) = second {
                    if norm.gain_offset != 0.0 {
                        add_constant(gain.values, norm.gain_offset);
                    }
                    multiply(first.values, gain.values);
                }
                if let Some(bias) = third {
                    add(first.values, bias.values);
                }
            }
        }
    }
}

impl Norm {
    fn standardise(&self, operand: &mut Operand<'_>, fault: &Fault) {
        let piece = operand.piece;
        let heads = if self.per_head { 1 } else { piece.heads.len() };
        let moments = Moments::new(self.centred, self.eps, heads * piece.channels.len());
        operand.pad([lanes::opaque_zero(); 2]);
        let [even, odd] = operand
            .rows()
            .map(|row| row.chunks_mut(heads * piece.vectors));
        fault.watch(|peaks| {
            for (even, odd) in even.zip(odd) {
                let means = moments.centres([even, odd], peaks);
                // Padding that equals the mean adds nothing to the variance.
                convert::pad(even, piece, means[0]);
                convert::pad(odd, piece, means[1]);
                let scales = moments.inverse_deviations([even, odd], &means);
                centre_and_scale(even, &[means[0], scales[0]]);
                centre_and_scale(odd, &[means[1], scales[1]]);
            }
        });
    }
}

/// Narrows both rows into the first half of `spare`, and returns its two halves.
fn narrow<'s>(
    operand: &mut Operand<'_>,
    spare: &'s mut [Vector],
    fault: &Fault,
) -> (&'s mut [Vector], &'s mut [Vector]) {
    if fault.check_as_halves(convert::peak(operand.values)) {
        // An infinity would make the fault look like another.
        clear(operand.values);
    }
    let [even, odd] = operand.rows();
    convert::narrow_pair([even, odd], GridMut::dense(spare, 1));
    spare.split_at_mut(spare.len() / 2)
}

/// Right wherever it is positive.
#[inline(never)]
fn largest(values: &[Vector]) -> Vector {
    let mut largest = Vector::zero();
    for &values in hot!(WORDS, values) {
        largest = hvx::vw_vmax_vwvw(largest, values);
    }
    largest
}

// Two rows have an even number of vectors, and two a trip fill the packets.

#[inline(never)]
fn add(sums: &mut [Vector], terms: &[Vector]) {
    let both = sums
        .as_chunks_mut::<2>()
        .0
        .iter_mut()
        .zip(terms.as_chunks::<2>().0);
    for (sums, terms) in hot!(64, both) {
        *sums = [lanes::add(sums[0], terms[0]), lanes::add(sums[1], terms[1])];
    }
}

#[inline(never)]
fn multiply(products: &mut [Vector], factors: &[Vector]) {
    let both = products
        .as_chunks_mut::<2>()
        .0
        .iter_mut()
        .zip(factors.as_chunks::<2>().0);
    for (products, factors) in hot!(64, both) {
        *products = [mul(products[0], factors[0]), mul(products[1], factors[1])];
    }
}

#[inline(never)]
fn add_constant(values: &mut [Vector], constant: f32) {
    let constant = Vector::splat_sf(constant);
    for two in hot!(64, values.as_chunks_mut::<2>().0) {
        *two = [lanes::add(two[0], constant), lanes::add(two[1], constant)];
    }
}

#[inline(never)]
fn centre_and_scale(row: &mut [Vector], &[mean, scale]: &[Vector; 2]) {
    for two in hot!(64, row.as_chunks_mut::<2>().0) {
        *two = [mul(sub(two[0], mean), scale), mul(sub(two[1], mean), scale)];
    }
}

#[inline(never)]
fn rotate_adjacent([even, odd]: [&mut [Vector]; 2], table: [&[Vector]; 2]) {
    let angles = table[0].iter().zip(table[1]);
    for ((even, odd), (&first, &second)) in hot!(64, even.iter_mut().zip(odd).zip(angles)) {
        [*even, *odd] = rotate([*even, *odd], [first, second]);
    }
}

/// Rotates one vector of each head's first half with the same of its second half.
#[inline(never)]
fn rotate_split(heads: GridMut<'_, Vector>, table: Grid<'_, Vector>, vector: usize) {
    let partner = vector + heads.columns() / 2;
    for (head, table) in hot!(64, heads.into_iter().zip(table.iter())) {
        let (a, b, cos, sin) = (head[vector], head[partner], table[vector], table[partner]);
        head[vector] = sub(mul(a, cos), mul(b, sin));
        head[partner] = mul_add(a, sin, mul(b, cos));
    }
}
