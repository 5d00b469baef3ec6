//! Runs programs on the caller's VTCM, threads and memory.

use core::ffi::c_void;
use core::ops::Range;
use core::ptr::NonNull;

use heterovdiff_layout::program::{Binding, Cause, Program, Use, limits};
use hexagon_ops::program::{self, Buffers, Prepared};
use static_assertions::assert_eq_size;

use crate::buffers::{Buffer, Growing, Loans, Needs};
use crate::npu::Npu;
use crate::operation::Operation;
use crate::status::{Failure, Message, Status, report};

/// One run of a program. Nothing is kept between runs but what the program writes in `buffers`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ProgramArgs {
    /// `sizeof(hvd_program_args)`.
    pub size: usize,
    /// The program.
    pub operations: *const Operation,
    /// How many `operations` there are.
    pub operation_count: usize,
    /// By slot. Each is aligned to its tensors' elements, to 4 bytes if it has a matrix, and to 2,048
    /// if it has a cache. One that is written shares no byte with another. Unused ones may be zero.
    pub buffers: *const Buffer,
    /// How many `buffers` there are.
    pub buffer_count: usize,
    /// The counts that `HVD_LENGTH` names.
    pub lengths: *const usize,
    /// How many `lengths` there are.
    pub length_count: usize,
    /// Room to plan in, with any alignment. See `hvd_program_plan_bytes`.
    pub plan: Buffer,
    /// See `hvd_program_needs`.
    pub scratch: Buffer,
    /// Null, or asked before each kernel on the calling thread. Non-zero gives `HVD_CANCELLED`.
    pub should_cancel: Option<unsafe extern "C" fn(user: *mut c_void) -> i32>,
    /// Passed to `should_cancel`.
    pub user: *mut c_void,
}

assert_eq_size!(ProgramArgs, [usize; 13]);

impl Growing for ProgramArgs {}

impl ProgramArgs {
    fn prepare<'a>(&self, loans: &mut Loans) -> Result<(Program<'a>, Prepared<'a>), Failure> {
        let program = loans.program(self.operations, self.operation_count)?;
        let plan = loans.write("plan", self.plan, program::plan_bytes(program))?;
        let prepared = Prepared::new(program, plan).map_err(Failure::Program)?;
        Ok((program, prepared))
    }
}

/// The caller's buffers, clear of all else in the call. The run compares them with each other.
struct Slots<'a> {
    args: &'a ProgramArgs,
    buffers: &'a [Buffer],
    is_written: [bool; limits::SLOTS],
}

impl Slots<'_> {
    fn admit(&mut self, program: Program<'_>, loans: &Loans) -> Result<(), Failure> {
        for ((slot, used), &buffer) in program.slot_uses().enumerate().zip(self.buffers) {
            self.is_written[slot] = used == Use::Written;
            // The run refuses a missing or empty buffer, with the operation's number.
            if used != Use::Never {
                loans.check("a slot's buffer", buffer, used == Use::Written)?;
            }
        }
        Ok(())
    }
}

// SAFETY: the crate's contract covers each buffer for the whole call, and `admit` found that no other
// argument reaches the bytes of those in use. Bindings are plain addresses, so overlaps show.
unsafe impl Buffers for Slots<'_> {
    fn binding(&self, slot: usize) -> Option<Binding> {
        let (Buffer { data, bytes }, written) = (self.buffers.get(slot)?, self.is_written[slot]);
        Some(Binding::new(0, data.addr(), *bytes, written))
    }

    fn locate(&mut self, slot: usize, bytes: Range<usize>) -> Result<NonNull<u8>, Cause> {
        let start = self.buffers[slot].data.wrapping_byte_add(bytes.start);
        NonNull::new(start.cast()).ok_or(Cause::Invalid("buffer", "is null"))
    }

    fn release(&mut self) -> Result<(), Cause> {
        // SAFETY: the callback takes its own `user`.
        let ask = |ask: unsafe extern "C" fn(_) -> i32| unsafe { ask(self.args.user) };
        match self.args.should_cancel.map_or(0, ask) {
            0 => Ok(()),
            _ => Err(Cause::Cancelled),
        }
    }
}

/// Checks a program, and gives the `bytes` of its plan: a few words for each operation.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hvd_program_plan_bytes(
    operations: *const Operation,
    count: usize,
    bytes: *mut usize,
    message: *mut Message,
) -> Status {
    let work = |mut loans: Loans| {
        let needed = program::plan_bytes(loans.program(operations, count)?);
        loans.answer("bytes", bytes, needed)
    };
    // SAFETY: the crate's contract.
    unsafe { report(message, || work(Loans::new())) }
}

/// Says how much memory serves `hvd_program_run` at any lengths. It uses only `operations` and `plan`.
/// The VTCM that it gives is enough for every program, and many run in less.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hvd_program_needs(
    args: *const ProgramArgs,
    needs: *mut Needs,
    message: *mut Message,
) -> Status {
    let work = |mut loans: Loans| {
        let (_, prepared) = loans.growing("args", args)?.prepare(&mut loans)?;
        let answer = Needs::new(prepared.scratch_bytes(), program::VTCM_BYTES);
        loans.answer("needs", needs, answer)
    };
    // SAFETY: the crate's contract.
    unsafe { report(message, || work(Loans::new())) }
}

/// Checks a program, fuses what it can, and runs it in place on its buffers.
///
/// Gives `HVD_REFUSED` before it writes any of them. After `HVD_OVERFLOW`, `HVD_NOT_FINITE`,
/// `HVD_CANCELLED` or too little VTCM the outputs may be partly written. Each of those messages gives
/// the operation's number and the cause.
///
/// A host emulates this, even on a phone.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hvd_program_run(
    npu: *const Npu,
    args: *const ProgramArgs,
    message: *mut Message,
) -> Status {
    let work = |mut loans: Loans| {
        let args = loans.growing("args", args)?;
        let (program, prepared) = args.prepare(&mut loans)?;
        let lengths = loans.array("lengths", args.lengths, args.length_count)?;
        let scratch = loans.write("scratch", args.scratch, prepared.scratch_bytes())?;
        let buffer_count = args.buffer_count.min(limits::SLOTS);
        let mut slots = Slots {
            args: &args,
            buffers: loans.array("buffers", args.buffers, buffer_count)?,
            is_written: [false; limits::SLOTS],
        };
        loans.with_npu(npu, |loans, npu| {
            slots.admit(program, loans)?;
            let outcome = prepared.run(npu, &mut slots, lengths, scratch);
            outcome.map_err(Failure::Program)
        })
    };
    // SAFETY: the crate's contract.
    unsafe { report(message, || work(Loans::new())) }
}
