//! Preparing, running and cancelling a program.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use heterovdiff_device::{self as device, fork::Bound};
use hexagon_ops_c::{Failure, Message, Operation, Status};

use crate::buffer::InRun;
use crate::edge::{Call, close, export, invalid, peek};
use crate::{Device, DeviceBuffer};

/// A program that is ready to run on one device. It owns a copy of the program, and its scratch.
pub struct Prepared(Arc<PreparedState>);

/// A run holds its own reference, so that a close right after a cancel frees nothing under it.
struct PreparedState {
    prepared: Mutex<device::Prepared>,
    /// Cancels so far. A run stops when the count is no longer what it began with.
    cancels: AtomicUsize,
}

/// Checks a program of `count` operations, fuses what the device can, and takes the scratch for its
/// largest lengths. Gives `HVD_REFUSED` for a malformed one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hvd_device_prepare(
    device: *const Device,
    operations: *const Operation,
    count: usize,
    prepared: *mut *mut Prepared,
    message: *mut Message,
) -> Status {
    let work = |call: Call| {
        call.open("prepared", prepared, || {
            let device = &call.handle("device", device)?.device;
            let program = call.loans().program(operations, count)?;
            Ok(Bound::new(Prepared(Arc::new(PreparedState {
                prepared: device.prepare(program)?.into(),
                cancels: AtomicUsize::new(0),
            }))))
        })
    };
    // SAFETY: the crate's contract.
    unsafe { export(message, work) }
}

/// Runs the program in place on `buffers`, by slot, with the `lengths` that `HVD_LENGTH` names. The
/// results are complete when it returns. No buffer may be null or mapped; any will do for an unused
/// slot. It first waits for other threads' runs, where either writes a buffer that both use.
///
/// Gives `HVD_REFUSED`, before it writes anything, if the buffers or the lengths do not suit. After
/// `HVD_OVERFLOW`, `HVD_NOT_FINITE` or `HVD_CANCELLED` the outputs may be partly written, and the
/// program can run again. Each of those messages gives the operation's number and the cause.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hvd_device_run(
    prepared: *mut Prepared,
    buffers: *const *mut DeviceBuffer,
    buffer_count: usize,
    lengths: *const usize,
    length_count: usize,
    message: *mut Message,
) -> Status {
    let work = |call: Call| {
        let shared = Arc::clone(&call.handle("prepared", prepared)?.0);
        let cancels = || shared.cancels.load(Ordering::Relaxed);
        let (at_start, mut loans) = (cancels(), call.loans());
        // A copy, since the caller's own could lie in memory that the program writes.
        let lengths = loans.array("lengths", lengths, length_count)?.to_vec();
        let mut held = Vec::new();
        for &buffer in loans.array("buffers", buffers, buffer_count)? {
            let mapped = || invalid(format!("the buffer of slot {} is still mapped", held.len()));
            held.push(InRun::new(call.handle("a slot's buffer", buffer)?).ok_or_else(mapped)?);
        }
        let buffers: Vec<_> = held.iter().map(InRun::buffer).collect();
        let mut prepared = shared.prepared.lock().map_err(|_| Failure::Panic)?;
        Ok(prepared.run_until(&buffers, &lengths, &|| cancels() != at_start)?)
    };
    // SAFETY: the crate's contract.
    unsafe { export(message, work) }
}

/// Asks the runs of this program that have begun to end soon with `HVD_CANCELLED`, and returns at
/// once. Call it from another thread. Later runs are not affected. Null is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hvd_prepared_cancel(prepared: *mut Prepared) {
    // SAFETY: the crate's contract.
    if let Some(Prepared(shared)) = unsafe { peek(prepared) } {
        shared.cancels.fetch_add(1, Ordering::Relaxed);
    }
}

/// Null is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hvd_prepared_close(prepared: *mut Prepared) {
    // SAFETY: the crate's contract.
    unsafe { close(prepared) }
}
