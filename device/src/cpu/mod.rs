//! Programs on the host processor, in FP32.
//!
//! Operations run one by one, with no fusion. Each makes its whole result as dense FP32 values,
//! which are checked and then kept as a local or stored in the caller's buffer.

mod attention;
mod gemm;
#[allow(missing_docs, reason = "only `heterovdiff-wan` shares it")]
pub mod math;
mod rows;
#[cfg(test)]
mod tests;
mod view;

use self::view::{Grid, View, check_range};
use crate::Result;
use crate::engine::{Execute, Prepare, Run};
use crate::memory::CpuView;
use crate::program::{Cause, Element, Op, Operation, Place, Program, Tensor};

pub(crate) struct Cpu;

impl Prepare for Cpu {
    fn describe(&self) -> String {
        format!("FP32 on the CPU, {} threads", rayon::current_num_threads())
    }

    fn cache_element(&self) -> Element {
        Element::F32
    }

    fn prepare(&self, program: Program<'_>) -> Result<Box<dyn Execute>> {
        let mut last_readers: Vec<usize> = (0..program.len()).collect();
        for (number, operation) in program.operations().enumerate() {
            locals_of(&operation).for_each(|local| last_readers[local] = number);
        }
        Ok(Box::new(Plan { last_readers }))
    }
}

struct Plan {
    /// For each local, the operation after which it is freed.
    last_readers: Vec<usize>,
}

impl Execute for Plan {
    fn run(&mut self, mut run: Run<'_>) -> Result<()> {
        let slots = run.slots.iter_mut();
        let buffers = slots.map(|slot| slot.as_mut().map(|slot| slot.on_cpu()).transpose());
        let mut state = State {
            buffers: buffers.collect::<Result<_>>()?,
            locals: vec![Vec::new(); run.program.len()],
            lengths: run.lengths,
            is_cancelled: run.is_cancelled,
        };
        for (number, operation) in run.program.operations().enumerate() {
            let outcome = state.execute(&operation);
            outcome.map_err(|cause| run.program.error(number, cause))?;
            for local in locals_of(&operation) {
                if self.last_readers[local] == number {
                    state.locals[local] = Vec::new();
                }
            }
        }
        Ok(())
    }
}

/// The locals that an operation reads or makes.
fn locals_of(operation: &Operation) -> impl Iterator<Item = usize> + use<> {
    let inputs = operation.op.inputs().map(|(_, input)| input);
    let tensors = inputs.chain([operation.output]);
    tensors.filter_map(|tensor| match tensor.place {
        Place::Local(number) => Some(number),
        _ => None,
    })
}

/// A run under way.
struct State<'a> {
    /// By slot.
    buffers: Vec<Option<CpuView<'a>>>,
    /// By the number of the operation that makes each.
    locals: Vec<Vec<f32>>,
    lengths: &'a [usize],
    is_cancelled: &'a dyn Fn() -> bool,
}

impl State<'_> {
    fn execute(&mut self, operation: &Operation) -> Result<(), Cause> {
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
        let mut result = zeros(grid.rows() * grid.width())?;
        match op {
            Op::Gemm(op) => gemm::gemm(self, op, &mut result),
            Op::Attention(op) => attention::attention(self, op, &mut result),
            _ => rows::rows(self, op, grid.sizes, &mut result),
        }?;

        if let Place::Local(number) = output.place {
            check_range(Element::F32, &result)?;
            self.locals[number] = result;
        } else {
            check_range(output.element, &result)?;
            let buffer = output.place.slot().and_then(|at| self.buffers[at].as_mut());
            let bytes = buffer.and_then(CpuView::bytes_mut).expect(CHECKED);
            let bytes = &mut bytes[output.bytes(self.lengths)];
            grid.store(output.element, &result, bytes);
        }
        Ok(())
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
        self.buffers[slot].as_ref().expect(CHECKED).bytes()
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
