//! Between an operand's stored form and the two FP32 rows that a job computes on.

use heterovdiff_layout::program::{Attention, Element};
use hvx_hmx_sys::{Vector, hot, hvx};

use super::view::{Form, Piece};
use crate::fault::Fault;
use crate::lanes::{self, WORDS};
use crate::{GridMut, cast, convert};

/// Takes any score that attention allows far below those that it counts as seen.
const FAR_BELOW: f32 = -32768.0;

/// A pair of rows in FP32, each `[head][vector]`.
pub(super) struct Operand<'a> {
    /// Both rows, one after the other.
    pub(super) values: &'a mut [Vector],
    pub(super) piece: &'a Piece,
}

impl<'a> Operand<'a> {
    pub(super) fn new(room: &'a mut [Vector], piece: &'a Piece) -> Self {
        let values = &mut room[..2 * piece.width()];
        Self { values, piece }
    }

    pub(super) fn rows(&mut self) -> [&mut [Vector]; 2] {
        let (even, odd) = self.values.split_at_mut(self.piece.width());
        [even, odd]
    }

    /// Widens `rows` of a stage, which are a pair or one row twice, and looks for what is not finite.
    pub(super) fn load(
        &mut self,
        form: Form,
        stage: &[Vector],
        rows: [usize; 2],
        is_mask: bool,
        fault: &Fault,
    ) {
        let piece = self.piece;
        let [even, odd] = self.rows();
        if let Some(pairs) = form.tile_pairs {
            let (tile_row, pair) = (rows[0] / 2 / pairs, rows[0] / 2 % pairs);
            let vectors = &stage[tile_row * piece.width() * pairs + pair..];
            convert::widen_rows(vectors, pairs, [even, odd]);
            if rows[0] == rows[1] {
                copy(even, odd);
            }
            return;
        }
        let [alike_tokens, alike_heads, alike_channels] = form.broadcasts;
        let stored = if alike_heads {
            piece.vectors
        } else {
            piece.width()
        };
        let load = |row: usize, to: &mut [Vector]| {
            let from = &stage[row * form.row_vectors(piece)..];
            let (first, rest) = to.split_at_mut(stored);
            widen(form.element, from, first, is_mask, fault);
            if alike_channels {
                first.chunks_mut(piece.vectors).for_each(spread_first);
            }
            rest.chunks_mut(stored).for_each(|head| copy(first, head));
        };
        load(if alike_tokens { 0 } else { rows[0] }, even);
        if alike_tokens {
            copy(even, odd);
        } else {
            load(rows[1], odd);
        }
    }

    /// Narrows both rows into `to`, which is one of [`Form::pairs`], and looks for what does not fit.
    pub(super) fn store(mut self, form: Form, to: GridMut<'_, Vector>, fault: &Fault) {
        self.pad([lanes::opaque_zero(); 2]);
        let peak = peak(self.values);
        fault.check_floats(peak);
        if form.element == Element::F16 {
            fault.check_as_halves(peak);
        }
        let [even, odd] = self.rows();
        if form.tile_pairs.is_some() {
            return narrow_pair([even, odd], to);
        }
        for (from, to) in [even, odd].into_iter().zip(to.into_pair()) {
            match form.element {
                Element::F32 => copy(from, to),
                Element::F16 => cast::cast_row(from, to),
                _ => narrow_to_bfloat(from, to),
            }
        }
    }

    /// Sets the padding after each head's channels to that row's `filler`.
    pub(super) fn pad(&mut self, fillers: [Vector; 2]) {
        let piece = self.piece;
        if piece.parts == 1 {
            for (row, filler) in self.rows().into_iter().zip(fillers) {
                pad(row, piece, filler);
            }
        }
    }
}

/// As [`Operand::pad`], for whole heads of one row.
pub(super) fn pad(heads: &mut [Vector], piece: &Piece, filler: Vector) {
    for vector in piece.channels.len() / WORDS..piece.vectors {
        let kept = piece.channels.len().saturating_sub(vector * WORDS);
        fill_after(GridMut::dense(heads, piece.vectors), vector, kept, &filler);
    }
}

/// Keeps the first `kept` values of one vector of each head.
#[inline(never)]
fn fill_after(heads: GridMut<'_, Vector>, vector: usize, kept: usize, &filler: &Vector) {
    let kept = hvx::q_vsetq_r((kept * size_of::<f32>()) as i32);
    for values in hot!(WORDS, heads.into_column(vector)) {
        *values = hvx::v_vmux_qvv(kept, *values, filler);
    }
}

/// A pair of rows that only pads a tile.
#[inline(never)]
pub(super) fn store_zeros(pair: GridMut<'_, Vector>) {
    let zero = lanes::opaque_zero();
    for vector in hot!(64, pair.into_column(0)) {
        *vector = zero;
    }
}

fn widen(element: Element, from: &[Vector], to: &mut [Vector], is_mask: bool, fault: &Fault) {
    match element {
        Element::F32 => copy(from, to),
        Element::F16 => widen_halves(from, to.as_chunks_mut().0, is_mask, fault),
        _ => widen_bfloats(from, to.as_chunks_mut().0),
    }
    if is_mask {
        hide(to, fault);
    } else if element != Element::F16 {
        fault.check_floats(peak(to));
    }
}

#[inline(never)]
fn copy(from: &[Vector], to: &mut [Vector]) {
    // Hidden from the compiler, which would otherwise call a scalar `memcpy` on VTCM.
    let zero = lanes::opaque_zero();
    for (&from, to) in hot!(WORDS, from.iter().zip(to)) {
        *to = hvx::v_vor_vv(from, zero);
    }
}

/// The largest magnitudes.
#[inline(never)]
pub(super) fn peak(values: &[Vector]) -> Vector {
    let mut peak = Vector::zero();
    for &values in hot!(WORDS, values) {
        peak = hvx::vw_vmax_vwvw(peak, lanes::magnitudes(values));
    }
    peak
}

/// Gives every value of a head its first.
#[inline(never)]
fn spread_first(head: &mut [Vector]) {
    let first = hvx::v_vsplat_r(hvx::r_vextract_vr(head[0], 0));
    for values in hot!(WORDS, head) {
        *values = first;
    }
}

/// The check comes first, since before V79 a product need not show that an operand was not finite.
#[inline(never)]
fn widen_halves(from: &[Vector], to: &mut [[Vector; 2]], is_mask: bool, fault: &Fault) {
    let hidden = Vector::splat_hf(FAR_BELOW);
    let minus_infinity = Vector::splat_hf(f32::NEG_INFINITY);
    let replaced = if is_mask { minus_infinity } else { hidden };
    let mut peak = Vector::zero();
    for (&from, to) in hot!(64, from.iter().zip(to)) {
        let from = hvx::v_vmux_qvv(hvx::q_vcmp_eq_vhvh(from, replaced), hidden, from);
        peak = lanes::half_peak_of(peak, from);
        *to = lanes::shuffle(lanes::widen(from), -4);
    }
    fault.check_finite_halves(peak);
}

#[inline(never)]
fn widen_bfloats(from: &[Vector], to: &mut [[Vector; 2]]) {
    for (&from, to) in hot!(64, from.iter().zip(to)) {
        *to = lanes::shuffle([Vector::zero(), from], -2);
    }
}

/// Makes every value of a mask that hides a key the same FP16 number.
#[inline(never)]
fn hide(values: &mut [Vector], fault: &Fault) {
    let [first, last, hidden] =
        [Attention::HIDDEN, f32::NEG_INFINITY, FAR_BELOW].map(Vector::splat_sf);
    let mut peak = Vector::zero();
    for values in hot!(WORDS, values) {
        // Negative numbers order as unsigned integers, and NaNs come after infinity.
        let stays = hvx::q_or_qq(
            hvx::q_vcmp_gt_vuwvuw(first, *values),
            hvx::q_vcmp_gt_vuwvuw(*values, last),
        );
        *values = hvx::v_vmux_qvv(stays, *values, hidden);
        peak = hvx::vw_vmax_vwvw(peak, lanes::magnitudes(*values));
    }
    fault.check_floats(peak);
}

/// Two FP32 rows as a column of the vectors of tiles.
#[inline(never)]
pub(super) fn narrow_pair([even, odd]: [&[Vector]; 2], to: GridMut<'_, Vector>) {
    for ((&even, &odd), to) in hot!(64, even.iter().zip(odd).zip(to.into_column(0))) {
        *to = lanes::narrow([even, odd]);
    }
}

/// To nearest, ties to even.
#[inline(never)]
fn narrow_to_bfloat(from: &[Vector], to: &mut [Vector]) {
    let round = |values| {
        let odd = hvx::v_vand_vv(hvx::vuw_vlsr_vuwr(values, 16), Vector::splat_w(1));
        hvx::vw_vadd_vwvw(hvx::vw_vadd_vwvw(values, Vector::splat_w(0x7FFF)), odd)
    };
    for (&[low, high], to) in hot!(64, from.as_chunks().0.iter().zip(to)) {
        *to = hvx::vh_vpacko_vwvw(round(high), round(low));
    }
}
