//! Row operations that no GEMM has taken.

use heterovdiff_layout::program::{Cause, Norm, NormKind, Op, Operation, Tensor};

use super::Run;
use super::memory::KernelLoans;
use super::stored::{Places, Stored};
use crate::parameter::Parameter;
use crate::rows::{self, Function, Pass};
use crate::{Grid, GridMut, norm};

impl Run<'_, '_> {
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
        let inputs = inputs.map(|input| Some(self.places.of(&input?)));
        self.pass(function, inputs, self.places.of(&operation.output))
    }

    pub(super) fn copy(&mut self, from: Stored, to: Stored) -> Result<(), Cause> {
        self.pass(Function::Copy, [Some(from), None, None], to)
    }

    pub(super) fn pass(
        &mut self,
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
        Ok(self.npu.scope(self.scope, |npu| pass.run(npu))?)
    }

    pub(super) fn norm(&mut self, op: &Norm, output: &Tensor) -> Result<(), Cause> {
        let (places, mut loans) = (&self.places, self.memory.lend()?);
        let (norm, rows) = (loans.norm(places, op)?, loans.rows(&places.of(&op.input))?);
        let tiles = loans.tiles_mut(&places.of(output))?.into_plain();
        Ok(self
            .npu
            .scope(self.scope, |npu| norm.run_on_rows(npu, rows, tiles))?)
    }
}

impl<'m> KernelLoans<'m, '_> {
    /// A norm whose gain and bias are FP32 vectors.
    pub(super) fn norm(&mut self, places: &Places<'_>, op: &Norm) -> Result<norm::Norm<'m>, Cause> {
        let mut parameter = |vector: Option<Tensor>, constant: f32| {
            let values = self.vector(places, vector)?.unwrap_or_default();
            Ok::<_, Cause>(Parameter::Offset(op.input.shape.width(), values, constant))
        };
        Ok(norm::Norm {
            gain: parameter(op.gain, (op.gain.is_none() || op.modulated).into())?,
            bias: parameter(op.bias, 0.0)?,
            centred: op.kind == NormKind::Layer,
            eps: op.eps,
        })
    }

    /// A tensor that [is a float vector](Stored::is_float_vector), if there is one.
    pub(super) fn vector(
        &mut self,
        places: &Places<'_>,
        vector: Option<Tensor>,
    ) -> Result<Option<&'m [f32]>, Cause> {
        let span = vector.map(|vector| places.of(&vector).view.area);
        span.map(|span| self.read(span)).transpose()
    }

    /// A tensor that [is a float matrix](Stored::is_float_matrix).
    pub(super) fn rows(&mut self, matrix: &Stored) -> Result<Grid<'m, f32>, Cause> {
        let [rows, columns, stride] = extent(matrix);
        let values = self.read(matrix.view.area)?;
        Ok(Grid::new(values, rows, columns, stride)?)
    }

    /// As [`KernelLoans::rows`], to write.
    pub(super) fn rows_mut(&mut self, matrix: &Stored) -> Result<GridMut<'m, f32>, Cause> {
        let [rows, columns, stride] = extent(matrix);
        let values = self.write(matrix.view.area)?;
        Ok(GridMut::new(values, rows, columns, stride)?)
    }
}

/// A single row may have any stride.
fn extent(matrix: &Stored) -> [usize; 3] {
    let width = matrix.width();
    [matrix.sizes[1], width, matrix.view.strides[1].max(width)]
}
