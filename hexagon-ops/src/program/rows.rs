//! Row operations that no GEMM has taken.

use heterovdiff_layout::program::{Cause, Norm, NormKind, Op, Operation, Tensor};

use super::Run;
use super::memory::Loans;
use super::stored::Stored;
use crate::norm::LayerNorm;
use crate::parameter::Parameter;
use crate::rows::{self, Function, Pass};
use crate::tiled::SIDE;
use crate::{Grid, GridMut, Operation as Stage};

impl Run<'_, '_> {
    pub(super) fn stored(&self, tensor: &Tensor) -> Stored {
        Stored::of(self.locals, tensor, self.lengths)
    }

    pub(super) fn row_operation(&mut self, operation: &Operation) -> Result<(), Cause> {
        let (function, inputs) = match operation.op {
            Op::Norm(op) => {
                let norm = rows::Norm {
                    centred: op.kind == NormKind::Layer,
                    eps: op.eps,
                    per_head: op.per_head,
                    gain_offset: op.modulated.into(),
                };
                (Function::Norm(norm), [Some(op.input), op.gain, op.bias])
            }
            Op::Rope(op) => (
                Function::Rope(op.pairing),
                [Some(op.input), Some(op.table), None],
            ),
            Op::Activate(op) => (
                Function::Activate(op.function),
                [Some(op.input), op.factor, None],
            ),
            Op::Add(a, b) => (Function::Add, [Some(a), Some(b), None]),
            Op::Multiply(a, b) => (Function::Multiply, [Some(a), Some(b), None]),
            Op::Exp2(x) => (Function::Exp2, [Some(x), None, None]),
            Op::Copy(x) => (Function::Copy, [Some(x), None, None]),
            _ => return Err(Cause::Invalid("operation", "has no kernel on the NPU")),
        };
        let inputs = inputs.map(|input| Some(self.stored(&input?)));
        self.pass(
            Stage::Rows,
            function,
            inputs,
            self.stored(&operation.output),
        )
    }

    /// Copies `from` to `to`, as a part of `stage`.
    pub(super) fn copy(&mut self, stage: Stage, from: Stored, to: Stored) -> Result<(), Cause> {
        self.pass(stage, Function::Copy, [Some(from), None, None], to)
    }

    pub(super) fn pass(
        &mut self,
        stage: Stage,
        function: Function,
        inputs: [Option<Stored>; 3],
        output: Stored,
    ) -> Result<(), Cause> {
        let spans = inputs.map(|input| Some(input?.view.area));
        let (areas, written) = self.memory.areas(spans, output.view.area)?;
        let pass = Pass {
            function,
            sizes: output.sizes,
            inputs: [0, 1, 2].map(|at| Some(inputs[at]?.view.within(areas[at]?))),
            output: output.view.within(written),
        };
        Ok(self.npu.scope(stage, |npu| pass.run(npu))?)
    }

    pub(super) fn norm(&mut self, op: &Norm, output: &Tensor) -> Result<(), Cause> {
        let (input, output) = (self.stored(&op.input), self.stored(output));
        let parameters = self.norm_parameters(op);
        let mut loans = self.memory.lend()?;
        let (norm, rows) = (parameters.lend(&mut loans)?, loans.rows(&input)?);
        let tiles = GridMut::dense(loans.write(output.view.area)?, output.width() / SIDE);
        Ok(self
            .npu
            .scope(Stage::Rows, |npu| norm.run(npu, rows, tiles))?)
    }

    pub(super) fn norm_parameters(&self, op: &Norm) -> NormParameters {
        NormParameters {
            op: *op,
            vectors: [op.gain, op.bias].map(|vector| Some(self.stored(&vector?))),
        }
    }
}

/// A norm whose gain and bias are FP32 vectors.
pub(super) struct NormParameters {
    op: Norm,
    vectors: [Option<Stored>; 2],
}

impl NormParameters {
    pub(super) fn lend<'m>(&self, loans: &mut Loans<'m, '_>) -> Result<LayerNorm<'m>, Cause> {
        let mut parameter = |vector: Option<Stored>, constant: f32| {
            let values = vector
                .map(|vector| loans.read(vector.view.area))
                .transpose();
            values.map(|values| Parameter::offset(self.op.input.shape.width(), values, constant))
        };
        let [gain, bias] = self.vectors;
        Ok(LayerNorm {
            gain: parameter(gain, (gain.is_none() || self.op.modulated).into())?,
            bias: parameter(bias, 0.0)?,
            centred: self.op.kind == NormKind::Layer,
            eps: self.op.eps,
        })
    }
}

impl<'m> Loans<'m, '_> {
    /// A tensor that [is a float matrix](Stored::is_float_matrix).
    pub(super) fn rows(&mut self, matrix: &Stored) -> Result<Grid<'m, f32>, Cause> {
        let [rows, columns, stride] = extent(matrix);
        Ok(Grid::new(
            self.read(matrix.view.area)?,
            rows,
            columns,
            stride,
        )?)
    }

    /// As [`Loans::rows`], to write.
    pub(super) fn rows_mut(&mut self, matrix: &Stored) -> Result<GridMut<'m, f32>, Cause> {
        let [rows, columns, stride] = extent(matrix);
        Ok(GridMut::new(
            self.write(matrix.view.area)?,
            rows,
            columns,
            stride,
        )?)
    }
}

/// A single row may have any stride.
fn extent(matrix: &Stored) -> [usize; 3] {
    let width = matrix.width();
    [matrix.sizes[1], width, matrix.view.strides[1].max(width)]
}
