//! Runs a feed-forward layer on one band of rows after another, so that its wide inner results are
//! never whole in the scratch.
//!
//! Such a layer is two or three GEMM kernels in a row. The last adds to a residual, and the others
//! make tiles that nothing later reads. Rows do not affect one another, so bands change no bit.

use core::ops::Range;

use heterovdiff_layout::program::{Operation, Size, Tensor};

use super::fuse::{Epilogue, Kernel};
use super::locals::Locals;
use crate::tiled::SIDE;

/// The gate, up and down projections.
const MOST_KERNELS: usize = 3;
/// Each band dequantises the weights again, which takes about as long as multiplying 128 rows.
const LEAST_ROWS: usize = 2048;
/// The inner results may take so many times the input's room. Attention's queries, keys and values
/// have taken as much.
const GROWTH: usize = 3;

/// Kernels that run in turn on each band.
#[derive(Clone)]
pub(super) struct Bands {
    pub(super) operations: Range<usize>,
    /// The operations of all kernels but the last. Their results hold one band.
    inner: Range<usize>,
    /// Of the whole layer.
    pub(super) tokens: Size,
    /// Of each band but the last: whole tiles.
    pub(super) rows: usize,
}

impl Bands {
    /// The layer that starts with `kernel`, at operation `first`, if it has more than one band.
    pub(super) fn at(locals: Locals<'_>, kernel: &Kernel, first: usize) -> Option<Self> {
        let Kernel::Gemm(fused) = kernel else {
            return None;
        };
        let (input, tokens) = (fused.gemm.input, fused.gemm.input.shape.tokens);
        if tokens.most() <= LEAST_ROWS {
            return None;
        }
        // Only with one head do the tiles of a band lie together.
        let suits =
            |x: &Tensor| locals.is_tiled(x) && x.shape.heads == 1 && x.shape.tokens == tokens;
        let (mut next, mut last_reader, mut inner_width) = (first, first, 0);
        for _ in 0..MOST_KERNELS {
            let (Kernel::Gemm(fused), count) = Kernel::at(locals, next)? else {
                return None;
            };
            let (inner, output) = (first..next, &fused.output);
            next += count;
            match fused.epilogue {
                _ if !suits(&fused.gemm.input) => return None,
                Epilogue::Residual { .. } if !inner.is_empty() && last_reader < next => {
                    let rows =
                        GROWTH * input.shape.width() * tokens.most().div_ceil(SIDE) / inner_width;
                    let rows = (rows * SIDE).max(LEAST_ROWS);
                    // A later band reads the earlier kernels' weights again.
                    let mut earlier = inner.clone().filter_map(|at| locals.program.get(at));
                    let is_safe = earlier.all(|operation| !reads(&operation, output));
                    return (is_safe && rows < tokens.most()).then_some(Self {
                        operations: first..next,
                        inner,
                        tokens,
                        rows,
                    });
                }
                Epilogue::None | Epilogue::Activate(_) | Epilogue::Gated { .. }
                    if suits(output) =>
                {
                    last_reader = last_reader.max(locals.note(output)?.last_reader as usize);
                    inner_width += output.shape.width();
                }
                _ => return None,
            }
        }
        None
    }

    pub(super) fn is_inner(&self, tensor: &Tensor) -> bool {
        tensor.maker().is_some_and(|at| self.inner.contains(&at))
    }
}

fn reads(operation: &Operation, tensor: &Tensor) -> bool {
    let (mut inputs, mut matrices) = (operation.op.inputs(), operation.op.matrices());
    inputs.any(|(_, x)| tensor.overlaps(&x)) || matrices.any(|(_, x)| tensor.overlaps_matrix(&x))
}
