//! A launch plan: programs, buffers and dispatches, as plain data.

use std::fmt::Display;
use std::sync::LazyLock;

use crate::source::Source;
use crate::tensor::View;
use crate::{Kernels, Program, Traffic};

/// Marks the stages of a program: see `report` in `common.cl`.
const IN_PROGRAM: usize = 1 << 31;

/// Why work cannot be planned.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct PlanError(String);

pub(crate) fn require(holds: bool, rule: impl Display) -> Result<(), PlanError> {
    if holds {
        Ok(())
    } else {
        Err(PlanError(rule.to_string()))
    }
}

impl From<heterovdiff_layout::LayoutError> for PlanError {
    fn from(error: heterovdiff_layout::LayoutError) -> Self {
        Self(error.to_string())
    }
}

/// Who fills a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// The caller's, only read.
    Input,
    /// The caller's, written and perhaps read. It must not overlap another buffer.
    Output,
    /// Working memory, whose contents before and after do not matter.
    Scratch,
    /// One `u32`. Set it to `u32::MAX` first. If it is less afterwards, it is the index of the first
    /// dispatch that met a value which is not finite or which FP16 cannot hold. In the plan of a
    /// program, [`Lowered::outcome`](crate::Lowered::outcome) reads it.
    Status,
}

/// A buffer that a plan uses. It must start on a multiple of 16 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BufferNeed {
    /// The name that the planned operation documents.
    pub name: &'static str,
    /// Tells apart buffers of one name, which only the plan of a program has.
    pub number: usize,
    /// Who fills it.
    pub role: Role,
    /// The least size.
    pub bytes: usize,
}

/// A kernel argument.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Argument {
    /// An index into [`Plan::buffers`].
    Buffer(usize),
    /// A `uint`.
    Word(u32),
    /// A `float`.
    Float(f32),
}

/// One kernel over a one-dimensional range of work-groups of [`Program::lanes`] lanes.
///
/// Argument 0 is a `uint`, the first work-group. To bound its duration, a dispatch may be enqueued as
/// several runs of work-groups that differ in that argument alone.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Dispatch {
    /// The part of the work that it belongs to, such as `self-attention`.
    pub stage: &'static str,
    /// In the plan of a program, the number of an operation that it helps to carry out.
    pub operation: Option<usize>,
    /// An index into [`Plan::programs`].
    pub program: usize,
    /// The kernel's name.
    pub kernel: &'static str,
    /// Work-groups.
    pub groups: usize,
    /// Arguments 1 and on.
    pub arguments: Vec<Argument>,
    /// The indices into `arguments` of the buffers that may be read through images. In a program built with
    /// `-DUSE_IMAGES`, each is an `image1d_buffer_t` of `CL_RGBA` and `CL_UNSIGNED_INT32` over its buffer.
    /// Without that option they are buffers like the rest, and the results are the same.
    pub images: Vec<usize>,
    /// The matrix products' useful operations, a multiply-add counted as two.
    pub operations: u64,
    /// The most FP32 operations that it does beyond those, where the data need them. Its time in one run
    /// then says nothing of its time in the next.
    pub conditional_operations: u64,
    /// Modelled DRAM bytes.
    pub traffic: Traffic,
}

/// Work as dispatches to run in order. Every index in it fits 31 bits.
#[derive(Clone, Debug, PartialEq)]
pub struct Plan {
    programs: Vec<Program>,
    buffers: Vec<BufferNeed>,
    dispatches: Vec<Dispatch>,
}

impl Plan {
    /// The programs to build, the busiest first: Adreno's compiler does best on early ones.
    #[must_use]
    pub fn programs(&self) -> &[Program] {
        &self.programs
    }

    /// The buffers to supply.
    #[must_use]
    pub fn buffers(&self) -> &[BufferNeed] {
        &self.buffers
    }

    /// The dispatches, in order.
    #[must_use]
    pub fn dispatches(&self) -> &[Dispatch] {
        &self.dispatches
    }

    /// The least size of the buffer `name`; 0 if there is none.
    #[must_use]
    pub fn buffer_bytes(&self, name: &str) -> usize {
        let need = self.buffers.iter().find(|need| need.name == name);
        need.map_or(0, |need| need.bytes)
    }

    /// The useful operations of all dispatches.
    #[must_use]
    pub fn operations(&self) -> u64 {
        self.dispatches
            .iter()
            .map(|dispatch| dispatch.operations)
            .sum()
    }

    /// Bytes of all scratch buffers.
    #[must_use]
    pub fn scratch_bytes(&self) -> usize {
        let scratch = self
            .buffers
            .iter()
            .filter(|need| need.role == Role::Scratch);
        scratch.map(|need| need.bytes).sum()
    }

    /// Modelled DRAM bytes of all dispatches.
    #[must_use]
    pub fn traffic(&self) -> Traffic {
        self.dispatches
            .iter()
            .map(|dispatch| dispatch.traffic)
            .sum()
    }

    /// The dispatch that lowered the status to `status`, and whether a program's value overflowed FP16.
    pub(crate) fn fault(&self, status: u32) -> Option<(&Dispatch, bool)> {
        let status = status as usize;
        let (index, overflowed) = match status.checked_sub(IN_PROGRAM) {
            Some(code) => (code / 2, code % 2 == 1),
            None => (status, false),
        };
        Some((self.dispatches.get(index)?, overflowed))
    }

    /// The first operation that uses the buffer of this index.
    pub(crate) fn first_user(&self, buffer: usize) -> Option<usize> {
        let uses = |one: &&Dispatch| one.arguments.contains(&Argument::Buffer(buffer));
        self.dispatches.iter().find(uses)?.operation
    }

    fn sort_programs(&mut self) {
        let work = |program| -> u64 {
            let own = self
                .dispatches
                .iter()
                .filter(|dispatch| dispatch.program == program);
            own.map(|dispatch| dispatch.operations).sum()
        };
        let mut order: Vec<usize> = (0..self.programs.len()).collect();
        order.sort_by_cached_key(|&program| std::cmp::Reverse(work(program)));
        self.programs = order
            .iter()
            .map(|&old| self.programs[old].clone())
            .collect();
        for dispatch in &mut self.dispatches {
            dispatch.program = order
                .iter()
                .take_while(|&&old| old != dispatch.program)
                .count();
        }
    }
}

/// A buffer's name and role. Its size is the most that any dispatch asks of it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Slot {
    pub name: &'static str,
    number: usize,
    role: Role,
}

impl Slot {
    const STATUS: Self = Self::new("status", Role::Status);

    const fn new(name: &'static str, role: Role) -> Self {
        Self {
            name,
            number: 0,
            role,
        }
    }

    pub const fn input(name: &'static str) -> Self {
        Self::new(name, Role::Input)
    }

    pub const fn output(name: &'static str) -> Self {
        Self::new(name, Role::Output)
    }

    pub const fn scratch(name: &'static str) -> Self {
        Self::new(name, Role::Scratch)
    }

    pub const fn numbered(self, number: usize) -> Self {
        Self { number, ..self }
    }
}

/// Collects a plan.
pub(crate) struct Builder {
    pub kernels: Kernels,
    /// Labels the dispatches that follow.
    pub stage: &'static str,
    /// Likewise, in the plan of a program.
    pub operation: Option<usize>,
    /// The sources written so far, each with its index among the programs.
    sources: Vec<(Source, usize)>,
    plan: Plan,
}

impl Builder {
    pub const fn new(kernels: &Kernels, stage: &'static str) -> Self {
        let plan = Plan {
            programs: Vec::new(),
            buffers: Vec::new(),
            dispatches: Vec::new(),
        };
        Self {
            kernels: *kernels,
            stage,
            operation: None,
            sources: Vec::new(),
            plan,
        }
    }

    /// Starts a dispatch of a kernel whose parameters begin with `DISPATCH`.
    pub fn call(&mut self, program: &Program, kernel: &'static str, groups: usize) -> Call<'_> {
        let program = self.include(program);
        self.start(program, kernel, groups)
    }

    /// [`call`](Self::call), which writes each source once, so that long plans are quick to make.
    pub fn call_in(&mut self, source: Source, kernel: &'static str, groups: usize) -> Call<'_> {
        let known = self.sources.iter().find(|(known, _)| *known == source);
        let program = known.map(|&(_, program)| program).unwrap_or_else(|| {
            let program = self.include(&source.program(&self.kernels));
            self.sources.push((source, program));
            program
        });
        self.start(program, kernel, groups)
    }

    fn include(&mut self, program: &Program) -> usize {
        let programs = &mut self.plan.programs;
        let known = programs.iter().position(|known| known.name == program.name);
        known.unwrap_or_else(|| {
            programs.push(program.clone());
            programs.len() - 1
        })
    }

    fn start(&mut self, program: usize, kernel: &'static str, groups: usize) -> Call<'_> {
        let dispatch = Dispatch {
            stage: self.stage,
            operation: self.operation,
            program,
            kernel,
            groups,
            arguments: Vec::with_capacity(40),
            images: Vec::new(),
            operations: 0,
            conditional_operations: 0,
            traffic: Traffic::default(),
        };
        let index = self.plan.dispatches.len();
        let stage = self.operation.map_or(index, |_| IN_PROGRAM + 2 * index);
        Call {
            plan: &mut self.plan,
            dispatch,
        }
        .words([stage])
        .buffer(Slot::STATUS, size_of::<u32>())
    }

    /// The first buffer that passes its limit, that limit, and the operation that first uses it.
    pub fn oversized(&self) -> Option<(BufferNeed, usize, Option<usize>)> {
        let limit = |need: &BufferNeed| match need.role {
            Role::Scratch => self.kernels.profile.buffer_bytes(),
            _ => i32::MAX as usize,
        };
        let mut needs = self.plan.buffers.iter().enumerate();
        let (index, need) = needs.find(|(_, need)| need.bytes > limit(need))?;
        Some((*need, limit(need), self.plan.first_user(index)))
    }

    /// Gives each buffer a name of its own in place of its number. Those called `slot` take `names`.
    pub fn name_buffers(&mut self, slot: &str, names: &[&'static str]) {
        // A block has under 64 buffers, since its locals share them.
        static BY_INDEX: LazyLock<[String; 256]> =
            LazyLock::new(|| std::array::from_fn(|index| format!("scratch {index}")));
        for (need, by_index) in self.plan.buffers.iter_mut().zip(&*BY_INDEX) {
            let number = std::mem::take(&mut need.number);
            if need.name == slot {
                need.name = names[number];
            } else if number > 0 {
                need.name = by_index;
            }
        }
    }

    /// Holds the plan to its profile's limits.
    pub fn finish(self) -> Result<Plan, PlanError> {
        let profile = self.kernels.profile;
        if let Some((BufferNeed { name, bytes, .. }, limit, _)) = self.oversized() {
            let (needed, allowed) = (bytes.div_ceil(1 << 20), limit >> 20);
            return Err(PlanError(format!(
                "the GPU buffer `{name}` would take {needed} MiB, and the {profile} profile allows {allowed}"
            )));
        }
        for Program {
            name, local_bytes, ..
        } in &self.plan.programs
        {
            require(
                *local_bytes <= profile.local_bytes(),
                format_args!("{name} needs more local memory than the {profile} profile allows"),
            )?;
        }
        Ok(self.into_plan())
    }

    pub fn into_plan(mut self) -> Plan {
        self.plan.sort_programs();
        self.plan
    }
}

/// A dispatch whose arguments are being listed.
#[must_use = "a call joins the plan in `done`"]
pub(crate) struct Call<'a> {
    plan: &'a mut Plan,
    dispatch: Dispatch,
}

impl Call<'_> {
    /// `NONE` of `common.cl`.
    pub const NONE: usize = u32::MAX as usize;

    /// A word that does not fit belongs to a buffer that `Builder::finish` will refuse.
    pub fn words<const N: usize>(mut self, words: [usize; N]) -> Self {
        self.dispatch
            .arguments
            .extend(words.map(|word| Argument::Word(word as u32)));
        self
    }

    pub fn float(mut self, value: f32) -> Self {
        self.dispatch.arguments.push(Argument::Float(value));
        self
    }

    /// A buffer of which the kernel touches at most the first `bytes`.
    pub fn buffer(mut self, Slot { name, number, role }: Slot, bytes: usize) -> Self {
        let buffers = &mut self.plan.buffers;
        let index = buffers
            .iter()
            .position(|need| need.number == number && need.name == name)
            .unwrap_or_else(|| {
                buffers.push(BufferNeed {
                    name,
                    number,
                    role,
                    bytes,
                });
                buffers.len() - 1
            });
        buffers[index].bytes = buffers[index].bytes.max(bytes);
        self.dispatch.arguments.push(Argument::Buffer(index));
        self
    }

    /// A buffer that the dispatch only reads. In an image variant its parameter is `TEXELS`.
    pub fn texels_if(mut self, is_image: bool, slot: Slot, bytes: usize) -> Self {
        let position = self.dispatch.arguments.len();
        self.dispatch.images.extend(is_image.then_some(position));
        self.buffer(slot, bytes)
    }

    /// A buffer that the kernel may not need. A null argument crashes Adreno's driver, so a small
    /// buffer stands in.
    pub fn optional(self, buffer: Option<(Slot, usize)>) -> Self {
        let (slot, bytes) = buffer.unwrap_or((Slot::scratch("unused"), 16));
        self.buffer(slot, bytes)
    }

    /// The buffer, its element type, and the offset and stride in quads.
    pub fn tensor(self, view: View) -> Self {
        let tensor = view.tensor;
        self.buffer(view.slot, view.end()).words([
            tensor.element as usize,
            tensor.offset / 4,
            tensor.stride / 4,
        ])
    }

    /// For a dispatch that has nothing to do on ordinary data.
    pub fn done_if_needed(mut self, most_operations: u64) {
        self.dispatch.conditional_operations = most_operations;
        self.done(0, Traffic::default());
    }

    pub fn done(mut self, operations: u64, traffic: Traffic) {
        (self.dispatch.operations, self.dispatch.traffic) = (operations, traffic);
        self.plan.dispatches.push(self.dispatch);
    }
}
