//! The geometry of a convolution, in tiles.
//!
//! A *line* is a row of what the convolution reads. That is the operand, unless the upsampling
//! before it is [folded](super::fold) in: then a line is a row of the smaller source.

use core::ops::Range;

use heterovdiff_layout::decoder::{Convolve, Step};

use crate::tiled::SIDE;

/// The doubling that a convolution does itself.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Fold {
    None,
    Rows,
    RowsAndColumns,
}

#[derive(Clone, Copy)]
pub(super) struct Shape {
    /// The frames under the kernel, without those before the clip.
    pub(super) frames: usize,
    pub(super) side: usize,
    /// Tiles in a column of a line.
    pub(super) depth: usize,
    /// Tiles in a column of the target.
    pub(super) outputs: usize,
    /// Rows of the target.
    pub(super) rows: usize,
    pub(super) lines: usize,
    /// Columns in a line.
    pub(super) columns: usize,
    /// Rows at the target's size from the top of the first line to the target.
    pub(super) rows_above: usize,
    pub(super) fold: Fold,
    pub(super) has_residual: bool,
    pub(super) is_integer: bool,
}

impl Shape {
    /// In FP16, with nothing folded.
    pub(super) fn new(step: &Step, work: &Convolve) -> Self {
        Self {
            frames: work.operands.iter().flatten().count(),
            side: work.kernel.side,
            depth: work.kernel.inputs.div_ceil(SIDE),
            outputs: work.kernel.outputs.div_ceil(SIDE),
            rows: step.rows,
            lines: work.operand_rows,
            columns: step.width.div_ceil(SIDE),
            rows_above: work.row_above.into(),
            fold: Fold::None,
            has_residual: work.residual.is_some(),
            is_integer: false,
        }
    }

    /// Lines, and columns, that the kernel reaches on each side.
    pub(super) fn halo(&self) -> usize {
        self.side / 2
    }

    /// Rows of the target for each line.
    pub(super) fn row_copies(&self) -> usize {
        1 + usize::from(self.fold != Fold::None)
    }

    /// Columns of the target for each column of a line.
    pub(super) fn column_copies(&self) -> usize {
        1 + usize::from(self.fold == Fold::RowsAndColumns)
    }

    /// Tiles that one kernel row covers in a line.
    pub(super) fn span(&self) -> usize {
        (self.side + 1 - self.column_copies()) * self.depth
    }

    /// Stored weight tiles for a tile of outputs.
    pub(super) fn stored_depth(&self) -> usize {
        self.frames * self.side * self.side * self.depth
    }

    /// The same after folding: two kernel rows for each copy of a pixel.
    pub(super) fn folded_depth(&self) -> usize {
        self.row_copies() * self.column_copies() * 2 * self.span()
    }

    /// The lines under the kernel's centre.
    pub(super) fn centres(&self) -> Range<usize> {
        let copies = self.row_copies();
        self.rows_above / copies..(self.rows_above + self.rows).div_ceil(copies)
    }

    /// The rows of the target whose centres are on `lines`.
    pub(super) fn rows_on(&self, lines: Range<usize>) -> Range<usize> {
        let row = |line: usize| (line * self.row_copies()).saturating_sub(self.rows_above);
        row(lines.start).min(self.rows)..row(lines.end).min(self.rows)
    }
}
