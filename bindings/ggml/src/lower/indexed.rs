//! `GET_ROWS` and `SET_ROWS` on matrices. Programs have no indices, but llama.cpp's come in a few
//! runs of adjacent rows, and each run is one copy. Others are left to the host.

use std::ops::Range;

use heterovdiff_device::program::{Builder, Op, Size, Tensor};

use super::Lowering;
use super::host::{all_rows, has_plain_rows, scatter};
use super::operand::{Operand, TOKENS};
use crate::ffi::Node;
use crate::{Error, Result, require};

/// The most runs that a program takes. Each needs one of its lengths.
const RUNS: usize = 8;

/// Adjacent entries of a list of indices that name adjacent rows.
struct Run {
    entries: Range<usize>,
    rows: Range<usize>,
}

impl<'g> Lowering<'g, '_> {
    pub(super) fn get_rows(&mut self, node: Node<'g>) -> Result<()> {
        let [matrix, indices] = node.sources()?;
        require(is_matrix(matrix))?;
        let (input, output) = (Operand::head_major(matrix)?, Operand::head_major(node)?);
        let rows = self.rows_of(matrix, indices)?;
        let runs = runs_of(&rows);
        if runs.len() > RUNS {
            return scatter(
                &self.gather(matrix, &offsets(matrix, &rows))?,
                node,
                &all_rows(node),
            );
        }
        for Run { entries, rows } in &runs {
            let copy = Op::Copy(self.pending.read(input.slice(TOKENS, rows.clone()))?);
            match runs.len() {
                1 => self.emit(copy, output)?,
                _ => self
                    .pending
                    .store(copy, output.slice(TOKENS, entries.clone()))?,
            }
        }
        Ok(())
    }

    /// ggml aborts if a cache's device declines this, so any cache is taken.
    pub(super) fn set_rows(&mut self, node: Node<'g>) -> Result<()> {
        let [source, indices] = node.sources()?;
        require(is_matrix(node) && is_matrix(source))?;
        if self.is_trial() {
            return Ok(());
        }
        let rows = self.rows_of(node, indices)?;
        let runs = runs_of(&rows);
        if runs.len() > RUNS || !can_append(node, source) {
            return scatter(
                &self.gather(source, &all_rows(source))?,
                node,
                &offsets(node, &rows),
            );
        }
        if !self
            .pending
            .has_room_for(runs.iter().map(|run| run.rows.end))
        {
            self.flush()?;
        }
        let (input, cache) = (Operand::head_major(source)?, Operand::head_major(node)?);
        for Run { entries, rows } in runs {
            let new = self.pending.read_rows(input.slice(TOKENS, entries))?;
            let mut output = self.pending.in_memory(cache.with_heads(new.shape.heads))?;
            // As a length, the place of the new rows is no part of the program.
            output.shape.tokens = self.pending.size(rows.end, cache.sizes[TOKENS]);
            self.pending.write(Op::Append(new), output);
        }
        Ok(())
    }

    /// The rows of `matrix` that `indices` name. A trial takes the first ones.
    fn rows_of(&mut self, matrix: Node<'g>, indices: Node<'g>) -> Result<Vec<usize>> {
        let count = matrix.sizes()[1];
        if self.is_trial() {
            return Ok((0..indices.count().min(count)).collect());
        }
        let row = |index: i64| {
            let row = usize::try_from(index).ok().filter(|&row| row < count);
            row.ok_or_else(|| {
                Error::Invalid(format!("the index {index} is outside the {count} rows"))
            })
        };
        self.integers(indices)?.into_iter().map(row).collect()
    }
}

fn is_matrix(node: Node<'_>) -> bool {
    node.sizes()[2..] == [1, 1] && has_plain_rows(node)
}

/// Not if the cache is quantised or too large, as one with transposed values can be.
fn can_append(cache: Node<'_>, source: Node<'_>) -> bool {
    let tensor = |slot, node| Operand::head_major(node).map(|operand| operand.tensor(slot, 0));
    let (Ok(new), Ok(mut cache)): (_, Result<Tensor>) = (tensor(0, source), tensor(1, cache))
    else {
        return false;
    };
    cache.shape.tokens = Size::variable(0, cache.shape.tokens.most());
    let mut builder = Builder::new();
    builder.write(Op::Append(new), cache);
    builder.program().is_ok()
}

fn runs_of(rows: &[usize]) -> Vec<Run> {
    let mut start = 0;
    let run = |rows: &[usize]| {
        let entries = start..start + rows.len();
        start = entries.end;
        Run {
            entries,
            rows: rows[0]..rows[0] + rows.len(),
        }
    };
    rows.chunk_by(|row, next| row + 1 == *next)
        .map(run)
        .collect()
}

fn offsets(matrix: Node<'_>, rows: &[usize]) -> Vec<usize> {
    rows.iter().map(|row| row * matrix.steps()[1]).collect()
}
