//! VTCM and HMX, which the resource manager grants together and asks back for other clients.
//!
//! A context in *cache mode* can hand them over and take them back at the same address, so it does
//! that between kernels. Without that mode the context is given up, between requests only.
//!
//! Everything here but [`release`] is for the lead thread.

use core::ffi::{c_int, c_void};
use core::ptr::{self, NonNull};
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::SeqCst;

use hexagon_sdk_sys::compute_res_attr_t;
use spin::mutex::SpinMutex;

use super::imports::{granted, import};
use super::threads;
use crate::Failure;

/// How long one attempt waits for another client.
const WAIT_MICROSECONDS: u32 = 1_000_000;

/// Enough for every kernel, if another process keeps some.
const LEAST_VTCM: u32 = 4 << 20;

/// Only a client of higher priority can ask, so a holder steps back by this much, as llama.cpp does.
const DEFERENCE: u16 = 10;

static CONTEXT: SpinMutex<Option<Context>> = SpinMutex::new(None);
/// Whether another client has asked since they were last taken.
static IS_WANTED: AtomicBool = AtomicBool::new(false);

/// A claim to one page of VTCM, and to HMX. Dropping it gives both up.
struct Context {
    id: u32,
    vtcm: NonNull<[u8]>,
    is_cached: bool,
    /// Whether it makes do with [`LEAST_VTCM`].
    is_partial: bool,
    state: State,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    HandedOver,
    Held,
    /// Held, with HMX locked to the lead.
    Locked,
}

// SAFETY: VTCM and the id belong to the process, not to a thread.
unsafe impl Send for Context {}

/// Takes VTCM and HMX, unless they are held, and locks HMX, which must have power. VTCM may have
/// another address and size than before.
pub(super) fn lock() -> Result<NonNull<[u8]>, Failure> {
    let mut slot = CONTEXT.lock();
    // The rest of VTCM may be free by now. It was waited for in vain once, so it is not again.
    let (for_whole, for_least) = match slot.take_if(|context| context.is_partial).map(drop) {
        Some(()) => (0, WAIT_MICROSECONDS),
        None => (WAIT_MICROSECONDS, 0),
    };
    let whole = match &mut *slot {
        Some(context) => context.take(for_whole),
        None => Context::new(all_vtcm()?, for_whole).map(|new| *slot = Some(new)),
    };
    match whole {
        Err(Failure::Busy) if all_vtcm()? > LEAST_VTCM => {
            slot.insert(Context::new(LEAST_VTCM, for_least)?).is_partial = true;
        }
        other => other?,
    }
    slot.as_mut().ok_or(Failure::Busy)?.lock()
}

/// Unlocks HMX, if it is locked.
pub(super) fn unlock() {
    CONTEXT.lock().iter_mut().for_each(Context::unlock);
}

/// Between requests: lets a client that has asked have VTCM and HMX.
pub(super) fn hand_over_if_wanted() {
    if IS_WANTED.load(SeqCst) {
        let mut slot = CONTEXT.lock();
        slot.take_if(|context| !context.is_cached);
        slot.iter_mut().for_each(Context::hand_over);
    }
}

/// Between kernels: the same, and then waits to have them back as they were.
pub(super) fn give_way() -> Result<(), Failure> {
    let mut slot = CONTEXT.lock();
    let Some(context) = slot.as_mut().filter(|context| context.is_cached) else {
        return Ok(());
    };
    if context.state == State::Locked && !IS_WANTED.load(SeqCst) {
        return Ok(());
    }
    context.unlock();
    context.hand_over();
    context.take(WAIT_MICROSECONDS)?;
    context.lock().map(drop)
}

/// Gives up the context. No request may be running.
pub(super) fn release() {
    *CONTEXT.lock() = None;
}

/// Runs on a thread of the resource manager, which it must not block.
extern "C" fn on_wanted(_id: u32, _state: *mut c_void) -> c_int {
    IS_WANTED.store(true, SeqCst);
    threads::wake_lead();
    0
}

fn all_vtcm() -> Result<u32, Failure> {
    let (query, mut all, none) = (import!(compute_resource_query_VTCM)?, 0, ptr::null_mut());
    // SAFETY: the total is a live local, and the other results are optional.
    granted("VTCM", unsafe {
        query(0, &raw mut all, none, none.cast(), none)
    })?;
    match all {
        0 => Err(Failure::Withheld("VTCM, of which it reports none", 0)),
        _ => Ok(all),
    }
}

impl Context {
    /// One that is held.
    fn new(mut bytes: u32, wait: u32) -> Result<Self, Failure> {
        import!(compute_resource_release)?;
        import!(compute_resource_hmx_unlock)?;
        let locate = import!(compute_resource_attr_get_vtcm_ptr_v2)?;
        let mut attributes = compute_res_attr_t::default();
        let is_cached = describe(&mut attributes, bytes)?;
        IS_WANTED.store(false, SeqCst);
        // SAFETY: the attributes are a live local.
        let id = unsafe { import!(compute_resource_acquire)?(&raw mut attributes, wait) };
        if id == 0 {
            return Err(Failure::Busy);
        }
        let mut context = Self {
            id,
            vtcm: NonNull::from(&[][..]),
            is_cached,
            is_partial: false,
            state: State::HandedOver,
        };
        context.take(wait)?;
        let mut start = ptr::null_mut();
        // SAFETY: every pointer is to a live local of the documented type.
        granted("VTCM's address", unsafe {
            locate(&raw mut attributes, &raw mut start, &raw mut bytes)
        })?;
        let start = NonNull::new(start.cast()).ok_or(Failure::Withheld("VTCM's address", 0))?;
        context.vtcm = NonNull::slice_from_raw_parts(start, bytes as usize);
        Ok(context)
    }

    fn take(&mut self, wait: u32) -> Result<(), Failure> {
        if self.state != State::HandedOver {
            return Ok(());
        }
        if self.is_cached {
            // Not afterwards, when another client may have asked already.
            IS_WANTED.store(false, SeqCst);
            // SAFETY: the call takes no pointer.
            if unsafe { import!(compute_resource_acquire_cached)?(self.id, wait) } != 0 {
                return Err(Failure::Busy);
            }
        }
        self.state = State::Held;
        if let Ok(update) = import!(compute_resource_update_priority) {
            let priority = (threads::own_priority()? + DEFERENCE).min(threads::LOWEST_PRIORITY);
            // SAFETY: the call takes no pointer.
            unsafe { update(self.id, priority) };
        }
        Ok(())
    }

    fn hand_over(&mut self) {
        if self.is_cached
            && self.state == State::Held
            && let Ok(release) = import!(compute_resource_release_cached)
        {
            self.state = State::HandedOver;
            // SAFETY: no kernel is running, and none starts before `take`.
            unsafe { release(self.id) };
        }
    }

    fn lock(&mut self) -> Result<NonNull<[u8]>, Failure> {
        // SAFETY: the call takes no pointer.
        granted("the HMX lock", unsafe {
            import!(compute_resource_hmx_lock)?(self.id)
        })?;
        self.state = State::Locked;
        Ok(self.vtcm)
    }

    fn unlock(&mut self) {
        if self.state == State::Locked
            && let Ok(unlock) = import!(compute_resource_hmx_unlock)
        {
            self.state = State::Held;
            // SAFETY: the call takes no pointer.
            unsafe { unlock(self.id) };
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        self.hand_over();
        if let Ok(release) = import!(compute_resource_release) {
            // SAFETY: the id is ours, and no kernel is running.
            unsafe { release(self.id) };
        }
    }
}

/// Asks for HMX and one page of `bytes`, with what the DSP has of a callback and of cache mode.
/// Returns whether it has that mode.
fn describe(attributes: &mut compute_res_attr_t, bytes: u32) -> Result<bool, Failure> {
    let set_cache_mode = import!(compute_resource_acquire_cached)
        .and(import!(compute_resource_release_cached))
        .and(import!(compute_resource_attr_set_cache_mode));
    // SAFETY: the attributes are borrowed, and the callback uses no state of its own.
    unsafe {
        granted("VTCM", import!(compute_resource_attr_init)?(attributes))?;
        let set_vtcm = import!(compute_resource_attr_set_vtcm_param_v2)?;
        granted("VTCM", set_vtcm(attributes, bytes, bytes, bytes))?;
        let set_hmx = import!(compute_resource_attr_set_hmx_param)?;
        granted("HMX", set_hmx(attributes, 1))?;
        if let Ok(set_callback) = import!(compute_resource_attr_set_release_callback) {
            set_callback(attributes, Some(on_wanted), ptr::null_mut());
        }
        Ok(set_cache_mode.is_ok_and(|set| set(attributes, 1) == 0))
    }
}
