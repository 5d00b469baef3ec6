//! The library's own threads. FastRPC's thread has a small stack and may change from call to call,
//! so it hands each task to the lead, which alone locks HMX, and sleeps until that is done.

use core::ffi::c_void;
use core::panic::PanicInfo;
use core::ptr::{self, NonNull};
use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicBool, AtomicU32};

use heapless::Vec;
use heterovdiff_layout::message::WORKER_STACK_BYTES;
use hexagon_sdk_sys::*;
use spin::mutex::SpinMutex;

use super::compute;
use super::futex::{self, Futex};
use super::imports::{granted, import};
use crate::pool::Signal;
use crate::{Crash, Failure, Pool, Task, Threads};

/// V81 has this many HVX contexts.
pub(super) const MAX_THREADS: usize = 8;
/// V73 has this many, and is reported not to export the function that counts them.
const LEAST_CONTEXTS: i32 = 4;
/// QuRT's priorities fall as their numbers rise.
pub(super) const LOWEST_PRIORITY: u16 = 254;

static POOL: Pool<Qurt> = Pool::new();
static ORDER: SpinMutex<Option<Order>> = SpinMutex::new(None);
static OUTCOME: SpinMutex<Result<(), Failure>> = SpinMutex::new(Ok(()));
static ORDERED: Signal<Qurt> = Signal::new();
static FINISHED: Signal<Qurt> = Signal::new();
/// Whether the lead is carrying out an order.
static BUSY: AtomicBool = AtomicBool::new(false);
static LEAD_ID: AtomicU32 = AtomicU32::new(0);

struct Order(NonNull<Task<'static>>);

// SAFETY: a task is `Send`, and its sender sleeps while the lead has it.
unsafe impl Send for Order {}

/// A thread's stack. It comes from the heap, since the loader may refuse so much zeroed data.
struct Stack(NonNull<c_void>);

// SAFETY: the heap belongs to the process, not to a thread.
unsafe impl Send for Stack {}

impl Stack {
    fn new() -> Result<Self, Failure> {
        import!(free)?;
        // SAFETY: the call takes no pointer.
        let start = unsafe { import!(memalign)?(128, WORKER_STACK_BYTES as u32) };
        let start = NonNull::new(start).ok_or(Failure::Withheld("memory for a stack", 0))?;
        Ok(Self(start))
    }
}

impl Drop for Stack {
    fn drop(&mut self) {
        if let Ok(free) = import!(free) {
            // SAFETY: its thread has been joined, or never started.
            unsafe { free(self.0.as_ptr()) };
        }
    }
}

/// The running threads. Dropping it ends them. At most one exists, since they share statics.
pub(super) struct ThreadPool {
    threads: Vec<(qurt_thread_t, Stack), MAX_THREADS>,
    _futex: Futex,
}

impl ThreadPool {
    /// Starts one thread for each HVX context, but no more than `most` unless that is 0.
    ///
    /// # Safety
    /// No other thread pool may exist.
    pub(super) unsafe fn start(most: u32) -> Result<Self, Failure> {
        import!(qurt_thread_exit)?;
        import!(qurt_thread_join)?;
        // SAFETY: the call takes no pointer.
        let units = import!(qurt_hvx_get_units).map_or(LEAST_CONTEXTS << 8, |ask| unsafe { ask() });
        let contexts = (units >> 8 & 0xFF) as usize;
        if contexts == 0 {
            return Err(Failure::Withheld("128-byte HVX", units));
        }
        let limit = if most == 0 {
            MAX_THREADS
        } else {
            MAX_THREADS.min(most as usize)
        };
        POOL.reopen();
        let mut pool = Self {
            threads: Vec::new(),
            // SAFETY: only a thread pool has one.
            _futex: unsafe { Futex::open()? },
        };
        for _ in 0..contexts.min(limit) {
            pool.spawn()?;
        }
        LEAD_ID.store(pool.threads[0].0, SeqCst);
        Ok(pool)
    }

    pub(super) fn count(&self) -> u32 {
        self.threads.len() as u32
    }

    /// Has the lead run `task` with HMX locked, which must have power. No thread may have panicked
    /// before.
    pub(super) fn lead(&mut self, task: &mut Task<'_>) -> Result<(), Failure> {
        // SAFETY: only the lifetime changes, and the lead is done with it when `FINISHED` advances.
        let task = unsafe { core::mem::transmute::<&mut Task<'_>, NonNull<Task<'static>>>(task) };
        let seen = FINISHED.get();
        *ORDER.lock() = Some(Order(task));
        ORDERED.advance();
        FINISHED.wait(seen, 0);
        *OUTCOME.lock()
    }

    /// Starts a thread at the caller's priority. The first is the lead.
    fn spawn(&mut self) -> Result<(), Failure> {
        let (index, stack) = (self.threads.len(), Stack::new()?);
        let mut attributes = qurt_thread_attr_t {
            priority: own_priority()?,
            bus_priority: QURT_THREAD_ATTR_BUS_PRIO_DEFAULT as u8,
            timetest_id: QURT_THREAD_ATTR_TIMETEST_ID_DEFAULT as u16,
            stack_size: WORKER_STACK_BYTES as u32,
            stack_addr: stack.0.as_ptr(),
            ..Default::default()
        };
        attributes.name[..11].copy_from_slice(b"heterovdiff");
        let argument = ptr::without_provenance_mut(index);
        let (create, mut thread) = (import!(qurt_thread_create)?, 0);
        // SAFETY: the pointers are to live locals, and the stack lasts until the thread is joined.
        granted("a thread", unsafe {
            create(
                &raw mut thread,
                &raw mut attributes,
                Some(worker_main),
                argument,
            )
        })?;
        self.threads.extend([(thread, stack)]);
        Ok(())
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        POOL.close();
        ORDERED.advance();
        if let Ok(join) = import!(qurt_thread_join) {
            for &(thread, _) in &self.threads {
                // SAFETY: the status is a live local.
                unsafe { join(thread, &mut 0) };
            }
        }
    }
}

/// The calling thread's.
pub(super) fn own_priority() -> Result<u16, Failure> {
    // SAFETY: these calls take no pointer.
    let priority = unsafe { import!(qurt_thread_get_priority)?(import!(qurt_thread_get_id)?()) };
    Ok(priority.clamp(1, LOWEST_PRIORITY.into()) as u16)
}

/// Has an idle lead look whether another client wants VTCM and HMX.
pub(super) fn wake_lead() {
    ORDERED.advance();
}

pub(super) fn crashed() -> Option<Crash> {
    POOL.crashed()
}

extern "C" fn worker_main(index: *mut c_void) {
    match index.addr() {
        0 => take_orders(),
        _ => POOL.serve(),
    }
    exit_thread()
}

fn take_orders() {
    loop {
        let seen = ORDERED.get();
        if POOL.is_closed() {
            return;
        }
        compute::hand_over_if_wanted();
        let Some(Order(mut task)) = ORDER.lock().take() else {
            ORDERED.wait(seen, 0);
            continue;
        };
        let vtcm = compute::lock();
        *OUTCOME.lock() = vtcm.map(drop);
        if let Ok(mut vtcm) = vtcm {
            BUSY.store(true, SeqCst);
            #[cfg(feature = "qemu")]
            super::emulated::lock_hmx(vtcm);
            // SAFETY: the order's sender sleeps, so the task and VTCM are this thread's alone. A
            // task that gives way uses VTCM again only once that is back.
            unsafe { task.as_mut()(vtcm.as_mut(), &POOL) };
            #[cfg(feature = "qemu")]
            hvx_hmx_sys::model::unlock_hmx();
        }
        finish_order();
    }
}

fn finish_order() {
    if BUSY.swap(false, SeqCst) {
        compute::unlock();
    }
    // A kernel that panicked may have left DMA running.
    if POOL.crashed().is_none() {
        compute::hand_over_if_wanted();
    }
    FINISHED.advance();
}

fn exit_thread() -> ! {
    if let Ok(exit) = import!(qurt_thread_exit) {
        // SAFETY: nothing refers to this thread's stack any more.
        unsafe { exit(0) };
    }
    core::intrinsics::abort()
}

pub(super) struct Qurt;

// SAFETY: nothing unwinds on the DSP.
unsafe impl Threads for Qurt {
    /// Some hundreds of microseconds, which outlasts any gap between two phases.
    const SPINS: u32 = if cfg!(feature = "qemu") { 0 } else { 2000 };

    fn relax() {
        // SAFETY: it only idles this hardware thread for that many cycles. `spin_loop` is empty here.
        unsafe { core::arch::asm!("pause(#255)", options(nomem, nostack)) };
    }

    fn sleep(word: &AtomicU32, expected: u32) {
        futex::wait(word, expected);
    }

    fn wake(word: &AtomicU32) {
        futex::wake(word);
    }

    fn shield(_: &Pool<Self>, work: impl FnOnce()) {
        #[cfg(feature = "qemu")]
        super::emulated::panic_if_planted();
        work();
    }

    fn abandon() -> ! {
        finish_order();
        exit_thread()
    }
}

/// Records the panic for the reply and ends the thread. It formats nothing, to need little stack.
#[panic_handler]
fn panic(info: &PanicInfo<'_>) -> ! {
    let (true, Ok(own_id)) = (BUSY.load(SeqCst), import!(qurt_thread_get_id)) else {
        // This is FastRPC's thread. A fault ends the process, and the host's call returns an error.
        core::intrinsics::abort()
    };
    let (file, line) = info
        .location()
        .map_or(("", 0), |place| (place.file(), place.line()));
    let digits = [1000, 100, 10, 1].map(|unit| b'0' + (line / unit % 10) as u8);
    let line = str::from_utf8(&digits)
        .unwrap_or("")
        .trim_start_matches('0');
    POOL.crash(&[file, ":", line, " ", info.message().as_str().unwrap_or("")]);
    // SAFETY: the call takes no pointer.
    if unsafe { own_id() } == LEAD_ID.load(SeqCst) {
        POOL.join_phase();
        Qurt::abandon();
    }
    POOL.finish_job();
    exit_thread()
}
