//! Lowers a program of operations to dispatches.
//!
//! What does not depend on a run's lengths is done once. `fuse` turns operations into steps that each
//! suit a kernel, `strips` finds the steps that must take their rows a strip at a time, and `locals`
//! shares scratch among the values between steps. For each run, `emit` writes down the dispatches.

mod attention;
mod emit;
mod fuse;
mod locals;
mod step;
mod strips;

use std::ops::Range;

use heterovdiff_layout::program::{Binding, Cause, Error, OwnedProgram, Program, limits};

use self::emit::Emitter;
use self::step::{Lives, Step};
use crate::{Kernels, Plan};

/// A [program](heterovdiff_layout::program), fused for these kernels and ready to be planned.
///
/// | Buffer | Holds |
/// |---|---|
/// | [`SLOT`](Self::SLOT), with a [`number`](crate::BufferNeed::number) | The buffer of that slot, used in place |
///
/// ```
/// use adreno_kernels::{DotProduct, Kernels, Lowered, Profile};
/// use heterovdiff_layout::program::*;
///
/// let hidden = Tensor::new(1, Element::F32, Shape::rows(Size::variable(0, 256), 64));
/// let mut builder = Builder::new();
/// let normalised = builder.local(Norm::rms(hidden, 1e-6));
/// let update = builder.local(Gemm::new(normalised, Matrix::new(0, 64, 64)));
/// builder.write(Op::Add(hidden, update), hidden);
///
/// let kernels = Kernels::new(Profile::Adreno, DotProduct::Khronos);
/// let plan = Lowered::new(builder.program()?, &kernels).plan(&[100])?;
/// assert!(plan.dispatches().iter().map(|one| one.kernel).eq(["quantise", "gemm"]));
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Lowered {
    program: OwnedProgram,
    kernels: Kernels,
    steps: Vec<Step>,
    lives: Lives,
    stripped: Vec<strips::Stripped>,
    /// The scratch buffer of each local.
    homes: Vec<usize>,
    /// Whether each slot is written, up to the last that is used.
    written: Vec<bool>,
}

impl Lowered {
    /// The name of the caller's buffers in a plan.
    pub const SLOT: &str = "slot";

    /// Fuses `program`, and keeps a copy of it.
    #[must_use]
    pub fn new(program: Program<'_>, kernels: &Kernels) -> Self {
        let steps = fuse::steps(program);
        let lives = Lives::of(&steps);
        let stripped = strips::find(&steps, &lives, kernels);
        let mut written = Vec::new();
        for access in program.operations().flat_map(|one| one.accesses(&[])) {
            written.resize(written.len().max(access.slot + 1), false);
            written[access.slot] |= access.written;
        }
        Self {
            program: program.into(),
            kernels: *kernels,
            homes: locals::homes(&steps, &lives, &stripped),
            steps,
            lives,
            stripped,
            written,
        }
    }

    /// The program.
    #[must_use]
    pub fn program(&self) -> Program<'_> {
        self.program.program()
    }

    /// Plans a run at these lengths.
    ///
    /// # Errors
    /// If a length is out of range, or a scratch buffer would pass the profile's limit.
    pub fn plan(&self, lengths: &[usize]) -> Result<Plan, Error> {
        let ample = |slot| Some(Binding::new(slot as u64, 0, usize::MAX, true));
        self.program().check_run(&ample, lengths)?;
        self.plan_checked(lengths)
    }

    /// The plans at the largest and at the smallest lengths. Between them they have every OpenCL
    /// program that a run can need. They are for building and sizing, and need not be valid runs.
    ///
    /// # Errors
    /// If a scratch buffer would pass the profile's limit.
    pub fn extremes(&self) -> Result<[Plan; 2], Error> {
        let ones = [1; limits::LENGTHS];
        Ok([self.plan_checked(&[])?, self.plan_checked(&ones)?])
    }

    /// What the [status](crate::Role::Status) of a finished `plan` says.
    ///
    /// # Errors
    /// Names the first operation that met a value which is too large or not finite.
    pub fn outcome(&self, plan: &Plan, status: u32) -> Result<(), Error> {
        let Some((dispatch, overflowed)) = plan.fault(status) else {
            return Ok(());
        };
        let cause = if overflowed {
            Cause::Overflow
        } else {
            Cause::NotFinite
        };
        Err(self.program().error(dispatch.operation.unwrap_or(0), cause))
    }

    /// Slots and ranges of their bytes that cover all which a run at these valid lengths writes. Of a
    /// cache they cover only the new tokens.
    #[must_use]
    pub fn writes(&self, lengths: &[usize]) -> Vec<(usize, Range<usize>)> {
        Emitter::new(self, lengths).writes()
    }

    pub(crate) fn plan_checked(&self, lengths: &[usize]) -> Result<Plan, Error> {
        let builder = Emitter::new(self, lengths).all();
        if let Some((need, limit, operation)) = builder.oversized() {
            let cause = Cause::Short {
                what: "room in one GPU buffer",
                needed: need.bytes,
                found: limit,
            };
            return Err(self.program().error(operation.unwrap_or(0), cause));
        }
        Ok(builder.into_plan())
    }
}
