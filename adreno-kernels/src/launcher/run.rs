//! Carries out a plan.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, mem, ptr};

use opencl3::{command_queue as queue, event, kernel, types::CL_NON_BLOCKING};

use super::build::Key;
use super::error::{During, Error, Result, ensure};
use super::handle::Handle;
use super::pace::{Pace, TARGET};
use super::{Buffer, Launcher, cancellable};
use crate::{Argument, BufferNeed, Dispatch, Plan, Role};

/// Dispatches that take about equally long: the program, the kernel, and roughly its work-groups and
/// the operations of each.
pub(super) type Kind = (String, &'static str, u64, u64);

/// Keeps the top four bits, so that a cache which grows by a key does not bring a new kind.
const fn roughly(count: u64) -> u64 {
    let dropped = (u64::BITS - count.leading_zeros()).saturating_sub(4);
    count >> dropped << dropped
}

/// How long a run took, by the device's clock. All is zero on a queue without profiling.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Timing {
    /// The time of each of [`Plan::dispatches`].
    pub dispatches: Vec<Duration>,
    /// From the start of the first dispatch to the end of the last, gaps included.
    pub span: Duration,
}

/// What a launcher's runs have cost, by the device's clock. Zero on a queue without profiling.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Usage {
    /// The time of all dispatches.
    pub busy: Duration,
    /// The longest that one enqueued slice held the device.
    pub longest_slice: Duration,
}

/// How a run ended, if the driver did its part.
pub(super) enum Ending {
    Finished { timing: Timing, status: u32 },
    Cancelled { dispatch: usize },
}

/// A slice that is enqueued.
struct Slice {
    event: Arc<Handle>,
    dispatch: usize,
    groups: usize,
    expected: Duration,
}

struct Run<'a> {
    launcher: &'a mut Launcher,
    plan: &'a Plan,
    programs: Vec<Key>,
    buffers: Vec<Buffer>,
    pending: VecDeque<Slice>,
    timing: Timing,
    first_start: Option<u64>,
    is_idle: bool,
}

impl Launcher {
    /// Runs `plan` to its end. `buffers` names its inputs and outputs. Scratch that it does not name
    /// comes from a pool that all of this launcher's plans share.
    ///
    /// # Errors
    /// [`Error::Invalid`] if a buffer is missing, short, foreign or overlaps an output;
    /// [`Error::NotFinite`]; or the compiler's or the driver's. The queue is idle in every case.
    pub fn run(&mut self, plan: &Plan, buffers: &[(&str, &Buffer)]) -> Result<Timing> {
        self.run_until(plan, buffers, &|| false)
    }

    /// [`run`](Self::run), which asks `cancelled` before every slice of a dispatch.
    ///
    /// # Errors
    /// Also [`Error::Cancelled`].
    pub fn run_until(
        &mut self,
        plan: &Plan,
        buffers: &[(&str, &Buffer)],
        cancelled: &dyn Fn() -> bool,
    ) -> Result<Timing> {
        let buffers = self.bind(plan, buffers)?;
        let Ending::Finished { timing, status } = self.carry_out(plan, buffers, cancelled)? else {
            return Err(Error::Cancelled);
        };
        match plan.fault(status) {
            Some((&Dispatch { stage, .. }, _)) => Err(Error::NotFinite { stage }),
            None => Ok(timing),
        }
    }

    /// Runs `plan` on one buffer for each of its own, which must have passed `check_fit`.
    pub(super) fn carry_out(
        &mut self,
        plan: &Plan,
        buffers: Vec<Buffer>,
        cancelled: &dyn Fn() -> bool,
    ) -> Result<Ending> {
        self.check_not_frozen()?;
        let programs = self.prepare_with(plan, Some(&buffers))?;
        let timing = Timing {
            dispatches: vec![Duration::ZERO; plan.dispatches().len()],
            ..Timing::default()
        };
        let run = Run {
            launcher: self,
            plan,
            programs,
            buffers,
            pending: VecDeque::new(),
            timing,
            first_start: None,
            is_idle: false,
        };
        cancellable(cancelled, move || run.all(cancelled))
    }

    /// What the runs so far have cost.
    #[must_use]
    pub const fn usage(&self) -> Usage {
        self.usage
    }

    /// Bytes of the scratch pool.
    #[must_use]
    pub fn scratch_bytes(&self) -> usize {
        self.scratch.iter().map(Buffer::bytes).sum()
    }

    /// Frees the scratch pool.
    pub fn release_scratch(&mut self) {
        self.scratch.clear();
    }

    /// One buffer for each of the plan's.
    fn bind(&mut self, plan: &Plan, named: &[(&str, &Buffer)]) -> Result<Vec<Buffer>> {
        let needs = plan.buffers();
        let mut bound = vec![None; needs.len()];
        for (position, &(name, buffer)) in named.iter().enumerate() {
            let index = needs.iter().position(|need| need.name == name);
            let index =
                index.ok_or_else(|| Error::Invalid(format!("the plan has no buffer `{name}`")))?;
            self.check_fit(&needs[index], buffer, format_args!("`{name}`"))?;
            if needs[index].role != Role::Input {
                let overlaps = |(other, (_, theirs)): (usize, &(&str, &Buffer))| {
                    other != position && buffer.overlaps(theirs)
                };
                ensure(
                    !named.iter().enumerate().any(overlaps),
                    format_args!("`{name}` overlaps another buffer"),
                )?;
            }
            bound[index] = Some(buffer.clone());
        }
        self.pooled(needs, bound)
    }

    /// Whether `buffer`, which messages call `name`, can serve `need`.
    pub(super) fn check_fit(
        &self,
        need: &BufferNeed,
        buffer: &Buffer,
        name: fmt::Arguments<'_>,
    ) -> Result<()> {
        let found = buffer.bytes();
        ensure(
            buffer.context == self.context.raw().addr(),
            format_args!("{name} belongs to another context"),
        )?;
        ensure(
            found >= need.bytes,
            format_args!("{name} has {found} bytes where {} are needed", need.bytes),
        )?;
        ensure(
            need.role == Role::Input || !buffer.read_only,
            format_args!("{name} is read-only"),
        )
    }

    /// Fills the gaps in `bound` from the pool.
    pub(super) fn pooled(
        &mut self,
        needs: &[BufferNeed],
        mut bound: Vec<Option<Buffer>>,
    ) -> Result<Vec<Buffer>> {
        // The largest need takes the pool's first buffer, and so on, so that the pool stays near the
        // size of the largest plan.
        let mut unbound: Vec<usize> = (0..needs.len())
            .filter(|&index| bound[index].is_none())
            .collect();
        unbound.sort_by_key(|&index| std::cmp::Reverse(needs[index].bytes));
        for (rank, index) in unbound.into_iter().enumerate() {
            let need = needs[index];
            ensure(
                matches!(need.role, Role::Scratch | Role::Status),
                format_args!("the buffer `{}` is missing", need.name),
            )?;
            if self
                .scratch
                .get(rank)
                .is_none_or(|pooled| pooled.bytes() < need.bytes)
            {
                // Freed first, so that the two never exist together.
                if rank < self.scratch.len() {
                    self.scratch.remove(rank);
                }
                let buffer = self.buffer(need.bytes)?;
                self.scratch.insert(rank, buffer);
            }
            bound[index] = Some(self.scratch[rank].clone());
        }
        Ok(bound.into_iter().flatten().collect())
    }
}

impl Run<'_> {
    fn all(mut self, cancelled: &dyn Fn() -> bool) -> Result<Ending> {
        let status = self
            .plan
            .buffers()
            .iter()
            .position(|need| need.role == Role::Status);
        let status = self.buffers[status.expect("every dispatch has the status")].clone();
        self.clear(&status)?;
        for (index, dispatch) in self.plan.dispatches().iter().enumerate() {
            let mut first = 0;
            while first < dispatch.groups {
                if cancelled() {
                    return Ok(Ending::Cancelled { dispatch: index });
                }
                first += self.slice(index, first)?;
            }
        }
        self.retire_all()?;
        let mut found = [0_u32];
        self.launcher.read(&status, &mut found)?;
        self.is_idle = true;
        Ok(Ending::Finished {
            timing: mem::take(&mut self.timing),
            status: found[0],
        })
    }

    /// It does not block, so that a run's first wait is one that has a limit.
    fn clear(&self, status: &Buffer) -> Result<()> {
        static CLEAR: u32 = u32::MAX;
        // SAFETY: the source lasts for ever, and the driver checks the buffer's bounds.
        let event = unsafe {
            queue::enqueue_write_buffer(
                self.launcher.queue.raw(),
                status.raw(),
                CL_NON_BLOCKING,
                0,
                size_of_val(&CLEAR),
                (&raw const CLEAR).cast(),
                0,
                ptr::null(),
            )
        };
        Launcher::event(event, "write a buffer").map(drop)
    }

    fn pace(&mut self, index: usize) -> &mut Pace {
        let dispatch = &self.plan.dispatches()[index];
        let kind = (
            self.plan.programs()[dispatch.program].name.clone(),
            dispatch.kernel,
            roughly(dispatch.groups as u64),
            roughly(dispatch.operations / dispatch.groups as u64),
        );
        self.launcher
            .paces
            .entry(kind)
            .or_insert_with(|| Pace::guess(dispatch))
    }

    /// Enqueues the next slice of a dispatch. Returns its work-groups.
    fn slice(&mut self, index: usize, first: usize) -> Result<usize> {
        let dispatches = self.plan.dispatches();
        let dispatch = &dispatches[index];
        let pace = match dispatch.conditional_operations {
            0 => *self.pace(index),
            _ => self
                .pace(index - 1)
                .of_redoing(&dispatches[index - 1], dispatch),
        };
        let groups = pace.slice(dispatch.groups - first, self.launcher.device.compute_units);
        let unsure = pace.is_unsure(groups);
        // The device always has the next slice, but no more, so that a cancellation is prompt.
        let backlog = |pending: &VecDeque<Slice>| {
            pending
                .iter()
                .skip(1)
                .map(|slice| slice.expected)
                .sum::<Duration>()
        };
        if unsure {
            self.retire_all()?;
        }
        while backlog(&self.pending) > TARGET / 2 {
            self.retire(1, None)?;
        }

        let started = Instant::now();
        let event = self.enqueue(dispatch, first, groups)?.into();
        self.pending.push_back(Slice {
            event,
            dispatch: index,
            groups,
            expected: pace.expected(groups),
        });
        // A watchdog times whole batches.
        queue::flush(self.launcher.queue.raw()).during("flush the queue")?;
        if unsure {
            self.retire(1, Some(started))?;
        }
        Ok(groups)
    }

    fn enqueue(&self, dispatch: &Dispatch, first: usize, groups: usize) -> Result<Handle> {
        let program = &self.plan.programs()[dispatch.program];
        let key @ (_, reads_images) = &self.programs[dispatch.program];
        let raw = self.launcher.programs[key].kernels[dispatch.kernel]
            .handle
            .raw();
        let first = Argument::Word(first as u32);
        for (argument, index) in [&first].into_iter().chain(&dispatch.arguments).zip(0..) {
            let bytes: &[u8] = match *argument {
                Argument::Buffer(buffer) => {
                    let buffer = &self.buffers[buffer];
                    let is_image = *reads_images && dispatch.images.contains(&(index as usize - 1));
                    let image = is_image.then(|| self.launcher.image(buffer)).flatten();
                    let memory = image.map_or(buffer.raw(), Handle::raw);
                    &memory.expose_provenance().to_ne_bytes()
                }
                Argument::Word(word) => &word.to_ne_bytes(),
                Argument::Float(value) => &value.to_ne_bytes(),
            };
            let mut aligned = 0_u64;
            bytemuck::bytes_of_mut(&mut aligned)[..bytes.len()].copy_from_slice(bytes);
            // SAFETY: the driver copies the value, which is of the type that the plan's kernel takes.
            unsafe { kernel::set_kernel_arg(raw, index, bytes.len(), (&raw const aligned).cast()) }
                .during("set a kernel's argument")?;
        }
        let (lanes, items) = (program.lanes, groups * program.lanes);
        // SAFETY: only this crate makes plans, and `bind` checked each buffer against what the kernels
        // touch. The event is new.
        unsafe {
            let event = queue::enqueue_nd_range_kernel(
                self.launcher.queue.raw(),
                raw,
                1,
                ptr::null(),
                &items,
                &lanes,
                0,
                ptr::null(),
            );
            Ok(Handle::new(
                event.during("enqueue a kernel")?,
                Handle::EVENT,
            ))
        }
    }

    /// By halves, so that there are few waits and most of the learning overlaps the device's work.
    fn retire_all(&mut self) -> Result<()> {
        while !self.pending.is_empty() {
            self.retire(self.pending.len().div_ceil(2), None)?;
        }
        Ok(())
    }

    /// Waits for the oldest `count` slices, and learns from their times. Without profiling, only a
    /// slice that `started` on an idle queue has a time.
    fn retire(&mut self, count: usize, started: Option<Instant>) -> Result<()> {
        let slices = Vec::from_iter(self.pending.drain(..count));
        let events = slices.iter().map(|slice| Arc::clone(&slice.event));
        self.launcher.wait_for(events.collect(), "run a kernel")?;
        let time = started.map(|started| started.elapsed());
        slices.iter().try_for_each(|slice| self.learn(slice, time))
    }

    fn learn(&mut self, slice: &Slice, mut time: Option<Duration>) -> Result<()> {
        if self.launcher.profiling {
            let clock = |name| {
                event::get_event_profiling_info(slice.event.raw(), name)
                    .map(u64::from)
                    .during("time a kernel")
            };
            let (start, end) = (
                clock(event::CL_PROFILING_COMMAND_START)?,
                clock(event::CL_PROFILING_COMMAND_END)?,
            );
            let since = |start| Duration::from_nanos(end.saturating_sub(start));
            self.timing.dispatches[slice.dispatch] += since(start);
            let usage = &mut self.launcher.usage;
            usage.busy += since(start);
            usage.longest_slice = usage.longest_slice.max(since(start));
            self.timing.span = since(*self.first_start.get_or_insert(start));
            time = Some(since(start));
        }
        if let Some(time) = time {
            self.pace(slice.dispatch).record(slice.groups, time);
        }
        Ok(())
    }
}

impl Drop for Run<'_> {
    /// No kernel may still touch the caller's memory after an error.
    fn drop(&mut self) {
        if !self.is_idle
            && self.launcher.finish().is_err()
            && self.launcher.check_not_frozen().is_err()
        {
            // A driver may wait for the device before it frees what a kernel uses.
            let used = (mem::take(&mut self.buffers), mem::take(&mut self.pending));
            self.launcher.drop_when_idle(used);
        }
    }
}
