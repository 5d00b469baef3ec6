//! Programs on the host processor, in FP32.
//!
//! Operations run one by one, with no fusion. Each makes its whole result as dense FP32 values,
//! which are checked and then kept as a local or stored in the caller's buffer.

mod attention;
mod gemm;
mod groups;
#[allow(missing_docs, reason = "only `heterovdiff-wan` shares it")]
pub mod math;
mod rows;
#[cfg(test)]
mod tests;
mod view;

use std::borrow::Cow;

use self::view::{Grid, View, check_range};
use crate::Result;
use crate::engine::{Execute, Prepare, Run};
use crate::program::{self, Cause, Element, Op, Operation, Place, Program, Tensor};

pub(crate) struct Cpu;

impl Prepare for Cpu {
    fn describe(&self) -> String {
        format!("FP32 on the CPU, {} threads", math::threads())
    }

    fn cache_element(&self) -> Element {
        Element::F32
    }

    fn prepare(&self, _: Program<'_>) -> Result<Box<dyn Execute>> {
        Ok(Box::new(Self))
    }
}

impl Execute for Cpu {
    fn run(&mut self, mut run: Run<'_>) -> Result<()> {
        let slots = run.slots.iter_mut();
        let views = slots.map(|slot| slot.as_mut().map(|slot| slot.on_cpu()).transpose());
        let mut views = views.collect::<Result<Vec<_>>>()?;
        let buffers = views.iter_mut().map(|view| match view {
            Some(view) => match view.is_written() {
                true => Bytes::Written(view.bytes_mut().expect(CHECKED)),
                false => Bytes::Read(view.bytes()),
            },
            None => Bytes::Read(&[]),
        });
        let state = State::new(buffers.collect(), run.lengths, run.is_cancelled);
        Ok(state.run(run.program, &mut |_, _, _| None)?)
    }
}

/// One slot of [`run_on_slices`].
pub enum Bytes<'a> {
    /// The program only reads it.
    Read(&'a [u8]),
    /// The program may write it.
    Written(&'a mut [u8]),
}

/// Gets the number of a GEMM or an attention, the operation, and its operands as dense rows. It may
/// return the result, which the engine then does not compute.
pub type Substitute<'a> = dyn FnMut(usize, &Op, &[Cow<'_, [f32]>]) -> Option<Vec<f32>> + 'a;

/// Runs a program of fixed sizes on the caller's memory, which must pass [`Program::check_run`].
/// With `substitute`, a caller can multiply by weights that are not INT8, or on another engine.
///
/// # Errors
/// If a value is not finite, or memory is short.
pub fn run_on_slices(
    program: Program<'_>,
    buffers: Vec<Bytes<'_>>,
    substitute: &mut Substitute<'_>,
) -> Result<(), program::Error> {
    State::new(buffers, &[], &|| false).run(program, substitute)
}

/// The locals that an operation reads or makes.
fn locals_of(operation: &Operation) -> impl Iterator<Item = usize> + use<> {
    let inputs = operation.op.inputs().map(|(_, input)| input);
    let tensors = inputs.chain([operation.output]);
    tensors.filter_map(|tensor| tensor.maker())
}

/// A run under way.
struct State<'a> {
    /// By slot.
    buffers: Vec<Bytes<'a>>,
    /// By the number of the operation that makes each.
    locals: Vec<Vec<f32>>,
    lengths: &'a [usize],
    is_cancelled: &'a dyn Fn() -> bool,
}

impl<'a> State<'a> {
    fn new(
        buffers: Vec<Bytes<'a>>,
        lengths: &'a [usize],
        is_cancelled: &'a dyn Fn() -> bool,
    ) -> Self {
        Self {
            buffers,
            locals: Vec::new(),
            lengths,
            is_cancelled,
        }
    }

    fn run(
        mut self,
        program: Program<'_>,
        substitute: &mut Substitute<'_>,
    ) -> Result<(), program::Error> {
        self.locals.resize(program.len(), Vec::new());
        let mut last_readers: Vec<usize> = (0..program.len()).collect();
        for (number, operation) in program.operations().enumerate() {
            locals_of(&operation).for_each(|local| last_readers[local] = number);
        }
        for (number, operation) in program.operations().enumerate() {
            let outcome = self.execute(number, &operation, substitute);
            outcome.map_err(|cause| program.error(number, cause))?;
            for local in locals_of(&operation).filter(|&local| last_readers[local] == number) {
                self.locals[local] = Vec::new();
            }
        }
        Ok(())
    }

    fn execute(
        &mut self,
        number: usize,
        operation: &Operation,
        substitute: &mut Substitute<'_>,
    ) -> Result<(), Cause> {
        let Operation { op, output, .. } = operation;
        self.proceed()?;
        for (name, input) in op.inputs() {
            // A local was checked when it was made.
            if input.place.slot().is_some() {
                self.view(&input).check_finite(name == "mask")?;
            }
        }

        let mut grid = Grid::new(output, self.lengths);
        if let Op::Append(input) = op {
            let (new, all) = (input.shape.tokens.at(self.lengths), grid.sizes[1]);
            grid = grid.narrow(1, all - new..all);
        }
        let result = self.compute(number, op, grid, substitute)?;

        if output.place == Place::Local(number) {
            check_range(Element::F32, &result)?;
            self.locals[number] = result;
        } else {
            check_range(output.element, &result)?;
            let Bytes::Written(bytes) = &mut self.buffers[output.place.slot().expect(CHECKED)]
            else {
                unreachable!("{CHECKED}");
            };
            let bytes = &mut bytes[output.bytes(self.lengths)];
            grid.store(output.element, &result, bytes);
        }
        Ok(())
    }

    fn compute(
        &self,
        number: usize,
        op: &Op,
        grid: Grid,
        substitute: &mut Substitute<'_>,
    ) -> Result<Vec<f32>, Cause> {
        let dense = |tensor: &Tensor| self.view(tensor).dense();
        let operands = match op {
            Op::Gemm(op) => vec![dense(&op.input)?],
            Op::Attention(op) => vec![dense(&op.queries)?, dense(&op.keys)?, dense(&op.values)?],
            _ => Vec::new(),
        };
        if !operands.is_empty()
            && let Some(result) = substitute(number, op, &operands)
        {
            return Ok(result);
        }
        let mut result = zeros(grid.rows() * grid.width())?;
        match op {
            Op::Gemm(op) => gemm::gemm(self, op, &operands[0], &mut result),
            Op::Attention(op) => attention::attention(self, op, &operands, &mut result),
            Op::Pool(op) => groups::pool(self, op, &mut result),
            Op::Unpool(op) => groups::unpool(self, op, &mut result),
            Op::Select(op) => groups::select(self, op, &mut result),
            _ => rows::rows(self, op, grid.sizes, &mut result),
        }?;
        Ok(result)
    }

    fn view(&self, tensor: &Tensor) -> View<'_> {
        let (element, bytes) = match tensor.place {
            Place::Local(number) => (Element::F32, bytemuck::cast_slice(&self.locals[number])),
            place => {
                let buffer = self.buffer(place.slot().expect(CHECKED));
                (tensor.element, &buffer[tensor.bytes(self.lengths)])
            }
        };
        View {
            grid: Grid::new(tensor, self.lengths),
            element,
            bytes,
        }
    }

    fn buffer(&self, slot: usize) -> &[u8] {
        match &self.buffers[slot] {
            Bytes::Read(bytes) => bytes,
            Bytes::Written(bytes) => bytes,
        }
    }

    /// A chance to cancel.
    fn proceed(&self) -> Result<(), Cause> {
        (!(self.is_cancelled)())
            .then_some(())
            .ok_or(Cause::Cancelled)
    }
}

const CHECKED: &str = "the run's buffers were checked";

/// `count` zeros. A tensor may take 2 GiB, so a lack of memory is an error and not an abort.
fn zeros(count: usize) -> Result<Vec<f32>, Cause> {
    bytemuck::allocation::try_zeroed_vec(count).map_err(|()| Cause::Short {
        what: "memory",
        needed: count.saturating_mul(size_of::<f32>()),
        found: 0,
    })
}
