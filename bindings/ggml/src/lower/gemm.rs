//! `MUL_MAT`.

use heterovdiff_device::program::{Element, Gemm, Matrix, limits};

use super::Lowering;
use super::operand::{BATCHES, CHANNELS, HEADS, Operand, TOKENS};
use crate::ffi::{Node, Task};
use crate::storage::{self, Format};
use crate::{Error, Result, require};

impl<'g> Lowering<'g, '_> {
    /// Takes along a bias.
    pub(super) fn gemm(&mut self, node: Node<'g>, needs_f32: bool) -> Result<()> {
        let [weights, input] = node.sources()?;
        let matrix = self.weights(weights)?;
        let is_bias = |this: &Self, other: Node<'g>| {
            other.sizes() == [matrix.outputs, 1, 1, 1]
                && other.kind().element() == Some(Element::F32)
                && other.is_contiguous()
                && this.uses.is_constant(other)
        };
        let (last, bias) = self.absorb(node, Task::Add, is_bias).unzip();
        let last = last.unwrap_or(node);

        let [mut input, mut output] = [rows_of(input)?, rows_of(last)?];
        if let [Some(rows), Some(results)] = [input, output].map(|one| one.merged(TOKENS, BATCHES))
        {
            [input, output] = [rows, results];
        }
        let heads = self.heads_read(last, matrix.outputs);
        let mut gemm = Gemm::new(self.pending.read_rows(input)?, matrix).with_heads(heads);
        gemm.bias = bias
            .map(|bias| self.pending.read(Operand::of(bias)?))
            .transpose()?;
        if needs_f32 {
            return self.emit_as(Element::F32, gemm.into(), output.with_heads(heads));
        }
        self.emit(gemm, output.with_heads(heads))
    }

    fn weights(&mut self, weights: Node<'g>) -> Result<Matrix> {
        // Results are left to the CPU, since rounding them to INT8 is not what a model expects.
        let matrix = storage::matrix_of(weights).filter(|_| weights.task() == Task::Leaf);
        let matrix = matrix.ok_or(Error::Unsupported)?;
        let is_tiled = weights.format() == Some(Format::Tiles);
        if self.is_trial() {
            // Declining weights in any other buffer is how llama.cpp learns to load them into tiles.
            require(is_tiled || !weights.is_placed())?;
            return Ok(matrix);
        }
        if is_tiled {
            return self.pending.matrix(weights);
        }
        // An input of the graph, which may differ in each run.
        let (rows, mut tiles) = (self.contents(weights)?, vec![0; matrix.bytes().end]);
        storage::quantise(weights, &matrix, &mut tiles, 0, &rows)?;
        Ok(self.pending.constant_matrix(matrix, &tiles))
    }

    /// The heads that the first reader of `node` cuts its rows of `width` into.
    fn heads_read(&self, node: Node<'g>, width: usize) -> usize {
        let head_size = self
            .uses
            .first_view(node)
            .map_or(width, |view| view.sizes()[CHANNELS]);
        let heads = width / head_size;
        if width.is_multiple_of(head_size) && heads <= limits::HEADS {
            heads
        } else {
            1
        }
    }
}

/// With ggml's second axis as tokens, and its last two as batches.
fn rows_of(node: Node<'_>) -> Result<Operand<'_>> {
    let rows = Operand::head_major(node)?.merged(HEADS, BATCHES);
    Ok(rows.ok_or(Error::Unsupported)?.swapped(HEADS, BATCHES))
}
