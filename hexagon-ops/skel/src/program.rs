//! Runs a program from shared memory, through the window, until it ends or the host cancels it.

#![allow(unsafe_code)]

use core::cell::{Cell, RefCell};
use core::mem::offset_of;
use core::ops::Range;
use core::ptr::NonNull;

use heapless::Vec;
use heterovdiff_layout::REGION_ALIGN;
use heterovdiff_layout::message::{Mailbox, Run, Span};
use heterovdiff_layout::program::{Binding, Cause, Precision, Program, Record, limits};
use hexagon_ops::program::{Buffers, Prepared, plan_bytes};
use hexagon_ops::{Npu, Operation, Workers};

use crate::Failure;
use crate::progress::Timed;
use crate::sharing::{GiveWay, Patience};
use crate::window::{Mapper, Window};

/// A phase lasts tens of microseconds, so a long kernel still beats many times a second.
const PHASES_PER_HEARTBEAT: u32 = 1024;

const CANCELLED: Failure = Failure::Refused("the run was cancelled");

/// The length of [`Run::work`] for a program, with a plan of [`plan_bytes`].
#[must_use]
pub fn work_bytes(program: Program<'_>, scratch_bytes: usize) -> usize {
    let parts = [
        program.as_bytes().len() + program.len(),
        plan_bytes(program),
    ];
    let before_scratch: usize = parts.map(whole_pages).iter().sum();
    before_scratch.saturating_add(scratch_bytes).max(1)
}

fn whole_pages(bytes: usize) -> usize {
    bytes.next_multiple_of(REGION_ALIGN)
}

/// Keeps the heartbeat of a run that waits for VTCM and HMX, and fails if the host has cancelled it.
pub(crate) fn beat_while_waiting(
    run: &Run,
    window: &mut Window,
    mapper: &mut dyn Mapper,
) -> Result<(), Failure> {
    let mailbox = whole(window, mapper, "mailbox", run.mailbox)?.cast::<Mailbox>();
    let mapper = RefCell::new(mapper);
    Host { mailbox, mapper }.go_on().inspect_err(|_| {
        // SAFETY: the mailbox is still mapped, and the report is the DSP's to write.
        unsafe { &mut (*mailbox.as_ptr()).report }.set_stop(0, Cause::Cancelled);
    })
}

fn whole(
    window: &mut Window,
    mapper: &mut dyn Mapper,
    name: &'static str,
    span: Span,
) -> Result<NonNull<[u8]>, Failure> {
    let bytes = span.bytes as usize;
    let start = window.locate(mapper, span, 0..bytes);
    let start = start.map_err(|_| Failure::Buffer(name, "cannot be mapped"))?;
    Ok(NonNull::slice_from_raw_parts(start, bytes))
}

/// `run` has passed [`Request::parse`](heterovdiff_layout::message::Request::parse), and the window
/// has begun it.
pub(crate) fn run(
    run: &Run,
    lengths: &[u32],
    precision: Precision,
    (window, mapper): (&mut Window, &mut dyn Mapper),
    vtcm: &mut [u8],
    workers: &Timed<'_, '_>,
) -> Result<(), Failure> {
    let mailbox = whole(window, mapper, "mailbox", run.mailbox)?.cast::<Mailbox>();
    let mut work = whole(window, mapper, "work", run.work)?;
    window.keep();
    // SAFETY: the window keeps both, and `parse` found them whole, aligned and in different regions.
    // The host writes neither the slots nor the work during a run.
    let (slots, work) = unsafe { (&(*mailbox.as_ptr()).slots, work.as_mut()) };
    let slots = &slots[..run.slots as usize];
    let is_sound = |span: &Span| {
        let is_own = span.region == run.mailbox.region || span.region == run.work.region;
        span.bytes == 0 || (span.is_mappable() && !is_own)
    };
    if !slots.iter().all(is_sound) {
        return Err(Failure::Refused(
            "a slot's buffer ends past 2 GiB, or is the run's own",
        ));
    }

    let host = Host {
        mailbox,
        mapper: RefCell::new(mapper),
    };
    let mut buffers = Slots {
        slots,
        window,
        host: &host,
        give_way: workers.give_way,
        withheld: None,
    };
    let workers = Beating {
        workers,
        host: &host,
        phases: Cell::new(0),
    };
    let lengths: Vec<_, { limits::LENGTHS }> = lengths.iter().map(|&one| one as usize).collect();
    let npu = Npu::new(vtcm, &workers).bypassing_cache();
    let npu = &mut npu.with_precision(precision);
    let outcome = execute(
        npu,
        work,
        run.program_bytes as usize,
        &mut buffers,
        &lengths,
    );
    let outcome = buffers.withheld.map_or(outcome, Err);
    // SAFETY: the mailbox is still mapped, and the report is the DSP's to write.
    let report = unsafe { &mut (*mailbox.as_ptr()).report };
    report.mappings = buffers.window.mappings;
    let counts = npu.score_blocks();
    report.score_blocks = [counts.made, counts.retried, counts.integer];
    if let Err(Failure::Program(error)) = outcome {
        report.set_stop(error.operation, error.cause);
    }
    outcome
}

fn execute(
    npu: &mut Npu<'_>,
    work: &mut [u8],
    program_bytes: usize,
    buffers: &mut dyn Buffers,
    lengths: &[usize],
) -> Result<(), Failure> {
    let count = program_bytes / size_of::<Record>();
    let (head, rest) = split(work, program_bytes.saturating_add(count))?;
    let (records, labels) = head.split_at(program_bytes);
    let program = Program::parse(records)?;
    let (plan, scratch) = split(rest, plan_bytes(program))?;
    let prepared = Prepared::new(program, plan)?.with_labels(labels);
    Ok(prepared.run(npu, buffers, lengths, scratch)?)
}

/// The first `bytes`, and what follows from the next page on. So no cache line has both the plan,
/// which this thread stores, and the scratch, which DMA reaches past the cache.
fn split(work: &mut [u8], bytes: usize) -> Result<(&mut [u8], &mut [u8]), Failure> {
    let short = Failure::Buffer("work", "is too short");
    let (head, rest) = work.split_at_mut_checked(bytes).ok_or(short)?;
    let padding = (whole_pages(bytes) - bytes).min(rest.len());
    Ok((head, &mut rest[padding..]))
}

/// The way to the host while it waits for the reply.
struct Host<'a> {
    mailbox: NonNull<Mailbox>,
    mapper: RefCell<&'a mut dyn Mapper>,
}

impl Host<'_> {
    /// Beats, and fails if the host wants the run stopped.
    fn go_on(&self) -> Result<(), Failure> {
        (!self.beat()).then_some(()).ok_or(CANCELLED)
    }

    /// Shows that the run is alive. Returns whether the host wants it stopped.
    fn beat(&self) -> bool {
        let mailbox = self.mailbox.as_ptr();
        let signals =
            NonNull::slice_from_raw_parts(self.mailbox.cast(), offset_of!(Mailbox, slots));
        // SAFETY: the mailbox is mapped throughout the run, and no reference to either word exists.
        unsafe {
            let heartbeat = &raw mut (*mailbox).report.heartbeat;
            heartbeat.write_volatile(heartbeat.read_volatile().wrapping_add(1));
            // The cache would hide each side's word from the other. If this fails, the run merely
            // cannot be cancelled.
            let _ = self.mapper.borrow_mut().clean(Some(signals));
            (&raw const (*mailbox).cancel).read_volatile() != 0
        }
    }
}

struct Slots<'a, 'host> {
    slots: &'a [Span],
    window: &'a mut Window,
    host: &'a Host<'host>,
    give_way: GiveWay,
    /// Why VTCM and HMX did not come back, which no [`Cause`] can say.
    withheld: Option<Failure>,
}

// SAFETY: the window's addresses last until its `release`. Slots of different regions share no
// byte, with each other or with the work.
unsafe impl Buffers for Slots<'_, '_> {
    fn binding(&self, slot: usize) -> Option<Binding> {
        let span = self.slots.get(slot)?;
        let (start, bytes) = (span.offset as usize, span.bytes as usize);
        Some(Binding::new(span.region as u64, start, bytes, true))
    }

    fn locate(&mut self, slot: usize, bytes: Range<usize>) -> Result<NonNull<u8>, Cause> {
        let is_inside = |span: &&Span| bytes.start <= bytes.end && bytes.end <= span.bytes as usize;
        let span = self.slots.get(slot).filter(is_inside);
        let span = span.ok_or(Cause::Invalid("operand", "must lie inside its buffer"))?;
        let mapper = &mut **self.host.mapper.borrow_mut();
        self.window.locate(mapper, *span, bytes)
    }

    fn release(&mut self) -> Result<(), Cause> {
        self.window.release();
        // The heartbeat restarts the host's time limit, so each wait may be a whole one.
        let attempt = |_| self.host.go_on().and_then(|()| (self.give_way)());
        Patience::default().repeat(attempt).map_err(|failure| {
            self.withheld = Some(failure).filter(|failure| *failure != CANCELLED);
            Cause::Cancelled
        })
    }
}

/// Workers that keep the heartbeat going inside a kernel.
struct Beating<'a, 'host> {
    workers: &'a dyn Workers,
    host: &'a Host<'host>,
    phases: Cell<u32>,
}

impl Workers for Beating<'_, '_> {
    fn run(&self, jobs: usize, job: &(dyn Fn(usize) + Sync), lead: &mut dyn FnMut()) {
        self.phases
            .update(|phases| (phases + 1) % PHASES_PER_HEARTBEAT);
        if self.phases.get() == 0 {
            self.host.beat();
        }
        self.workers.run(jobs, job, lead);
    }

    fn mark(&self, operation: Option<Operation>) {
        self.workers.mark(operation);
    }
}
