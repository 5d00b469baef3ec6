//! The caller's VTCM and threads.

use core::cell::Cell;
use core::ffi::c_void;
use core::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use hexagon_ops::{Error, Serial, Workers};
use spin::mutex::SpinMutex;
use static_assertions::{assert_eq_size, const_assert};

use crate::buffers::{Buffer, Growing, Loans};
use crate::precision;
use crate::status::{Failure, contain};

/// This much VTCM is enough for attention, for GEMM up to 16,384 inputs, and for all other calls.
pub const HVD_VTCM_ENOUGH: usize = 4_194_304;

const_assert!(HVD_VTCM_ENOUGH >= hexagon_ops::program::VTCM_BYTES);

/// One piece of a phase's HVX work.
pub type Job = unsafe extern "C" fn(phase: *mut c_void, index: usize);

/// A phase's HMX and DMA work.
pub type Lead = unsafe extern "C" fn(phase: *mut c_void);

/// Runs one phase on the caller's threads, and returns when all its writes are visible.
///
/// Call `job(phase, index)` once for each index below `jobs`, in any order, on any threads that
/// may use HVX. Meanwhile call `lead(phase)` once on the calling thread. A phase lasts tens of
/// microseconds, so a pool should spin for a while before it sleeps.
pub type RunPhase = Option<
    unsafe extern "C" fn(pool: *mut c_void, phase: *mut c_void, jobs: usize, job: Job, lead: Lead),
>;

/// What the kernels run on. They keep nothing between calls, and no call may use it twice at once.
///
/// On the DSP, power HVX and HMX first, and call attention, GEMM and programs on the thread that
/// holds the HMX lock. On a host, a phone included, every function that takes this struct emulates
/// the NPU on the CPU, and any memory serves as VTCM.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Npu {
    /// `sizeof(hvd_npu)`.
    pub size: usize,
    /// Any part of VTCM, with any alignment.
    pub vtcm: Buffer,
    /// Null runs everything on the calling thread.
    pub run_phase: RunPhase,
    /// Passed to `run_phase`.
    pub pool: *mut c_void,
}

assert_eq_size!(Npu, [usize; 5]);

/// An `hvd_npu` with more settings. Set `npu.size` to `sizeof(hvd_extended_npu)`, and pass `&npu`.
#[repr(C)]
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct ExtendedNpu {
    /// What every call takes.
    pub npu: Npu,
    /// Non-zero makes DMA bypass the DSP's cache, which is faster. In return, flush and invalidate
    /// a buffer or scratch that the DSP has stored to before a call gets it, and a result before the
    /// DSP loads it or stores to it. Store nothing else, `plan` included, in their 128-byte lines.
    /// Otherwise results are wrong, which a host cannot show. Nothing needs it between calls that all
    /// bypass; one that does not counts as the DSP's own loads and stores.
    pub bypass_cache: usize,
    /// Zero is FP16. Only `hvd_set_precision` may write anything else, which you may then copy for as
    /// long as you run on this chip.
    pub checked_precision: usize,
}

assert_eq_size!(ExtendedNpu, [usize; 7]);

impl Growing for ExtendedNpu {
    const FIRST_BYTES: usize = size_of::<Npu>();
}

impl Loans {
    /// Runs `kernel`, once all its other buffers are lent.
    pub(crate) fn launch(
        self,
        npu: *const Npu,
        kernel: impl FnOnce(&mut hexagon_ops::Npu<'_>) -> Result<(), Error>,
    ) -> Result<(), Failure> {
        self.with_npu(npu, |_, npu| Ok(kernel(npu)?))
    }

    /// Lends VTCM, and runs `work`, which may check more buffers against all that are lent.
    pub(crate) fn with_npu(
        mut self,
        npu: *const Npu,
        work: impl FnOnce(&Self, &mut hexagon_ops::Npu<'_>) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let ExtendedNpu {
            npu,
            bypass_cache,
            checked_precision,
        } = self.growing("npu", npu.cast())?;
        let precision = precision::of_checked(checked_precision)?;
        // Even empty VTCM must have an address, so that a null one is called that.
        let vtcm = self.write::<u8>("npu.vtcm", npu.vtcm, npu.vtcm.bytes.max(1))?;
        let pool = Pool {
            npu,
            failure: Cell::new(None),
        };
        #[cfg(any(feature = "qemu", not(target_arch = "hexagon")))]
        let _lock = ModelLock::new(vtcm);
        let mut kernels = hexagon_ops::Npu::new(vtcm, &pool).with_precision(precision);
        if bypass_cache != 0 {
            // The instruction model cannot see a C caller's upkeep.
            hvx_hmx_sys::model::declare_clean(0..usize::MAX);
            kernels = kernels.bypassing_cache();
        }
        let outcome = work(&self, &mut kernels);
        pool.failure.get().map_or(outcome, Err)
    }
}

/// The instruction model's HMX lock, which a C caller has no other way to take.
#[cfg(any(feature = "qemu", not(target_arch = "hexagon")))]
struct ModelLock;

#[cfg(any(feature = "qemu", not(target_arch = "hexagon")))]
impl ModelLock {
    fn new(vtcm: &mut [u8]) -> Self {
        // SAFETY: `with_npu` drops the lock before the loan of `vtcm` ends.
        unsafe { hvx_hmx_sys::model::lock_hmx(vtcm.as_mut_ptr(), vtcm.len()) };
        Self
    }
}

#[cfg(any(feature = "qemu", not(target_arch = "hexagon")))]
impl Drop for ModelLock {
    fn drop(&mut self) {
        hvx_hmx_sys::model::unlock_hmx();
    }
}

struct Pool {
    npu: Npu,
    /// After a failure, the kernel's other phases are skipped.
    failure: Cell<Option<Failure>>,
}

impl Workers for Pool {
    fn run(&self, jobs: usize, job: &(dyn Fn(usize) + Sync), lead: &mut dyn FnMut()) {
        let Some(run_phase) = self.npu.run_phase else {
            return Serial.run(jobs, job, lead);
        };
        if self.failure.get().is_some() {
            return;
        }
        let phase = Phase {
            job,
            lead: SpinMutex::new(Some(lead)),
            finished: AtomicUsize::new(0),
            panicked: AtomicBool::new(false),
        };
        let address = (&raw const phase).cast_mut().cast();
        // SAFETY: the callback is done with `phase` when it returns, as its type documents.
        unsafe { run_phase(self.npu.pool, address, jobs, run_job, run_lead) };
        if phase.panicked.into_inner() {
            self.failure.set(Some(Failure::Panic));
        } else if phase.finished.into_inner() != jobs + 1 || phase.lead.lock().is_some() {
            self.failure.set(Some(Failure::Pool));
        }
    }
}

struct Phase<'a> {
    job: &'a (dyn Fn(usize) + Sync),
    lead: SpinMutex<Option<&'a mut dyn FnMut()>>,
    finished: AtomicUsize,
    panicked: AtomicBool,
}

impl Phase<'_> {
    fn perform(&self, work: impl FnOnce()) {
        let outcome = contain(|| {
            work();
            Ok(())
        });
        if outcome.is_err() {
            self.panicked.store(true, Ordering::Relaxed);
        }
        self.finished.fetch_add(1, Ordering::Relaxed);
    }
}

unsafe extern "C" fn run_job(phase: *mut c_void, index: usize) {
    // SAFETY: the pool passes on what `Pool::run` gave it.
    let phase = unsafe { &*phase.cast::<Phase<'_>>() };
    phase.perform(|| (phase.job)(index));
}

unsafe extern "C" fn run_lead(phase: *mut c_void) {
    // SAFETY: as above, and on the thread that called `Pool::run`.
    let phase = unsafe { &*phase.cast::<Phase<'_>>() };
    let lead = phase.lead.lock().take();
    phase.perform(|| lead.map_or((), |lead| lead()));
}
