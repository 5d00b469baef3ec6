//! Lowers a program of operations to dispatches.
//!
//! What does not depend on a run's lengths is done once. `fuse` turns operations into tasks that each
//! suit a kernel, `strips` finds the tasks that must take their rows a strip at a time, and `locals`
//! shares scratch among the values between tasks. `emit` writes down the dispatches, whenever a run has
//! other lengths than the last.

mod attention;
mod emit;
mod fuse;
mod locals;
mod strips;
mod task;

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use heterovdiff_layout::program::{
    Binding, Cause, Error, OwnedProgram, Program, Tensor, Use, limits,
};

use self::emit::Emitter;
use self::task::{Lives, Task};
use crate::{Kernels, Mixing, Plan, PlanError};

/// Choices for one operation that a program cannot express.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Hint {
    /// The [`stage`](crate::Dispatch::stage) of its GEMM or attention.
    pub stage: &'static str,
    /// One FP32 value: the scale of every row, if it is here that a GEMM's input is quantised.
    pub scale: Option<Tensor>,
    /// Attention takes the tiled kernel with this arithmetic, however few its queries.
    pub mixing: Option<Mixing>,
}

/// A plan, and the lengths that it was made for.
type Kept = (Vec<usize>, Arc<Plan>);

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
    /// By operation, or empty.
    hints: Vec<Hint>,
    tasks: Vec<Task>,
    lives: Lives,
    stripped: Vec<strips::Stripped>,
    /// The scratch buffer of each local.
    homes: Vec<usize>,
    uses: Vec<Use>,
    /// Serves again until the lengths change.
    last_plan: Arc<Mutex<Option<Kept>>>,
}

impl Lowered {
    /// The name of the caller's buffers in a plan.
    pub const SLOT: &str = "slot";

    /// Fuses `program`, and keeps a copy of it.
    #[must_use]
    pub fn new(program: Program<'_>, kernels: &Kernels) -> Self {
        Self::with_hints(program, Vec::new(), kernels)
    }

    pub(crate) fn with_hints(program: Program<'_>, hints: Vec<Hint>, kernels: &Kernels) -> Self {
        let tasks = fuse::tasks(program);
        let lives = Lives::of(&tasks);
        let stripped = strips::find(&tasks, &lives, kernels);
        Self {
            program: program.into(),
            kernels: *kernels,
            homes: locals::homes(&tasks, &lives, &stripped),
            hints,
            tasks,
            lives,
            stripped,
            uses: program.slot_uses().collect(),
            last_plan: Arc::default(),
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
        self.plan_checked(lengths).map(Arc::unwrap_or_clone)
    }

    /// The plans at the largest and at the smallest lengths. Between them they have every OpenCL
    /// program that a run can need. They are for building and sizing, and need not be valid runs.
    ///
    /// # Errors
    /// If a scratch buffer would pass the profile's limit.
    pub fn extremes(&self) -> Result<[Plan; 2], Error> {
        let smallest = self.plan_checked(&[1; limits::LENGTHS]);
        // The largest is made last and so kept: it is every run's plan if all sizes are fixed.
        Ok([self.plan_checked(&[])?, smallest?].map(Arc::unwrap_or_clone))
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

    /// Slots and ranges of their bytes that cover all which a run at these valid lengths writes. Of an
    /// append's output they span only the new tokens.
    #[must_use]
    pub fn writes(&self, lengths: &[usize]) -> Vec<(usize, Range<usize>)> {
        Emitter::new(self, lengths).writes()
    }

    /// The plan of a program of fixed sizes, in the form of the crate's other plans: the buffer of each
    /// slot has one of `names`, the status is a dispatch's index, and no dispatch names an operation.
    pub(crate) fn plan_named(&self, names: &[&'static str]) -> Result<Plan, PlanError> {
        let mut builder = Emitter::new(self, &[]).without_operations().all();
        builder.name_buffers(Self::SLOT, names);
        builder.finish()
    }

    /// The plan at lengths that have passed [`Program::check_run`].
    pub(crate) fn plan_checked(&self, lengths: &[usize]) -> Result<Arc<Plan>, Error> {
        let mut last = self
            .last_plan
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        if let Some((_, plan)) = last.as_ref().filter(|(own, _)| own == lengths) {
            return Ok(plan.clone());
        }
        let builder = Emitter::new(self, lengths).all();
        if let Some((need, limit, operation)) = builder.oversized() {
            return Err(self.too_large(operation, need.bytes, limit));
        }
        let plan = Arc::new(builder.into_plan());
        *last = Some((lengths.into(), plan.clone()));
        Ok(plan)
    }

    /// The error of an operation that needs more of one buffer than the device has.
    pub(crate) fn too_large(&self, operation: Option<usize>, needed: usize, found: usize) -> Error {
        let cause = Cause::Short {
            what: "room in one GPU buffer",
            needed,
            found,
        };
        self.program().error(operation.unwrap_or(0), cause)
    }
}
