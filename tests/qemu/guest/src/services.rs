//! QuRT's and HAP's functions. They are strict: what is reported to reset a phone's DSP, and what
//! would leak there, ends this one.

#![allow(non_snake_case)]

use core::ffi::{c_int, c_long, c_void};
use core::sync::atomic::{AtomicU32, Ordering};

use heapless::Vec;
use hexagon_sdk_sys::*;
use spin::Once;
use spin::mutex::SpinMutex;

use crate::linux::{self, Thread};
use crate::regions::REGIONS;
use crate::wire::{Settings, fault};

const MAX_THREADS: usize = 16;
const RESOURCE_ID: u32 = 0x51;
const REFUSED: c_int = -1;
/// Lies at the far end of each stack that the library brings.
const CANARY: [u8; 256] = [0xC5; _];

static SETTINGS: Once<Settings> = Once::new();
static FAULTS: AtomicU32 = AtomicU32::new(0);
static THREADS: [Thread; MAX_THREADS] = [const { Thread::new() }; _];
static STATE: SpinMutex<State> = SpinMutex::new(State {
    votes: 0,
    vtcm: None,
    hmx_owner: None,
    threads: Vec::new(),
});

struct State {
    /// Bit `n` is set once a vote of type `n` is granted.
    votes: u32,
    /// The address, while the library holds it.
    vtcm: Option<usize>,
    hmx_owner: Option<u32>,
    /// The id and the stack of each thread not yet joined.
    threads: Vec<(u32, usize), MAX_THREADS>,
}

pub fn boot(settings: Settings) {
    SETTINGS.call_once(|| settings);
    REGIONS.lock().limit = settings.map_bytes as usize;
}

pub fn show_faults(faults: u64) {
    FAULTS.store(faults as u32, Ordering::SeqCst);
}

fn shows(fault: u64) -> bool {
    u64::from(FAULTS.load(Ordering::SeqCst)) & fault != 0
}

pub fn check_stacks() {
    for &(_, stack) in &STATE.lock().threads {
        // SAFETY: `qurt_thread_create` wrote these bytes, and only an overflow writes them again.
        let lowest = unsafe { *(stack as *const [u8; CANARY.len()]) };
        assert!(lowest == CANARY, "a stack overflowed");
    }
}

pub fn check_all_returned() {
    let state = STATE.lock();
    let holds_region = REGIONS.lock().is_any_held();
    assert!(
        state.votes == 0 && state.vtcm.is_none() && state.threads.is_empty() && !holds_region,
        "the closed library kept a vote, VTCM, a thread or a region"
    );
}

/// Defines the functions, checks each against its binding, and lets the loader find them.
macro_rules! services {
    ($($type:ident: fn $name:ident($($argument:tt: $of:ty),*) $(-> $result:ty)? $body:block)*) => {
        $(
            #[unsafe(no_mangle)]
            unsafe extern "C" fn $name($($argument: $of),*) $(-> $result)? $body
            const _: $type = Some($name);
        )*

        pub fn find(name: &[u8]) -> Option<usize> {
            $(if name == stringify!($name).as_bytes() {
                return Some($name as *const () as usize);
            })*
            None
        }
    };
}

#[allow(non_camel_case_types)]
type question_fn = Option<unsafe extern "C" fn() -> bool>;

// In the blocks below, the library vouches for each pointer as QuRT and HAP document it.
services! {
    question_fn: fn emulator_zeroes_hmx() -> bool {
        shows(fault::ZERO_HMX)
    }

    question_fn: fn emulator_plants_panic() -> bool {
        let is_lead = || STATE.lock().hmx_owner == Some(linux::thread_id());
        shows(fault::PANIC_LEAD) && is_lead() || shows(fault::PANIC_WORKER) && !is_lead()
    }

    HAP_mmap_fn:
    fn HAP_mmap(fixed: *mut c_void, len: c_int, protection: c_int, flags: c_int, region: c_int, offset: c_long) -> *mut c_void {
        let is_usual = fixed.is_null() && flags == 0 && protection as u32 == HAP_PROT_READ | HAP_PROT_WRITE;
        assert!(is_usual && len > 0 && offset >= 0, "a mapping's arguments are bad");
        let address = REGIONS.lock().map_piece(region, offset as usize, len as usize, shows(fault::ONE_MAPPING));
        address.unwrap_or(usize::MAX) as *mut c_void
    }

    HAP_munmap_fn: fn HAP_munmap(address: *mut c_void, len: c_int) -> c_int {
        REGIONS.lock().unmap_piece(address as usize, len as usize);
        0
    }

    HAP_mmap_get_fn: fn HAP_mmap_get(region: c_int, address: *mut *mut c_void, _: *mut u64) -> c_int {
        let Some(start) = REGIONS.lock().get(region) else { return REFUSED };
        // SAFETY: see above.
        unsafe { *address = start as *mut c_void };
        0
    }

    HAP_mmap_put_fn: fn HAP_mmap_put(region: c_int) -> c_int {
        REGIONS.lock().put(region);
        0
    }

    HAP_perf_get_time_us_fn: fn HAP_perf_get_time_us() -> u64 {
        linux::microseconds()
    }

    HAP_power_set_fn: fn HAP_power_set(_: *mut c_void, request: *mut HAP_power_request_t) -> c_int {
        // SAFETY: see above. Every payload starts with a byte, which must not be 0 to have effect.
        let (kind, first) = unsafe { (u32::from((*request).type_), (*request).payload1.apptype) };
        let is_hmx = kind == HAP_power_set_HMX;
        if shows(if is_hmx { fault::NO_HMX_POWER } else { fault::NO_CLOCK_VOTES }) {
            return dsp_error(AEE_EUNSUPPORTED);
        }
        STATE.lock().votes |= u32::from(first != 0) << kind;
        0
    }

    HAP_power_destroy_client_fn: fn HAP_power_destroy_client(_: *mut c_void) -> c_int {
        let mut state = STATE.lock();
        assert!(state.hmx_owner.is_none(), "HMX lost power while it was locked");
        state.votes = 0;
        0
    }

    compute_resource_query_VTCM_fn:
    fn compute_resource_query_VTCM(_: u32, total: *mut u32, _: *mut c_void, _: *mut u32, _: *mut c_void) -> c_int {
        // SAFETY: see above.
        unsafe { *total = SETTINGS.wait().vtcm_bytes };
        0
    }

    compute_resource_attr_init_fn: fn compute_resource_attr_init(attributes: *mut compute_res_attr_t) -> c_int {
        // SAFETY: see above.
        unsafe { *attributes = compute_res_attr_t::default() };
        0
    }

    compute_resource_attr_set_vtcm_param_v2_fn:
    fn compute_resource_attr_set_vtcm_param_v2(attributes: *mut compute_res_attr_t, size: u32, _: u32, _: u32) -> c_int {
        // SAFETY: see above.
        unsafe { (*attributes).reserved[0] = size.into() };
        0
    }

    compute_resource_attr_set_hmx_param_fn:
    fn compute_resource_attr_set_hmx_param(attributes: *mut compute_res_attr_t, enable: u8) -> c_int {
        // SAFETY: see above.
        unsafe { (*attributes).reserved[1] = enable.into() };
        0
    }

    compute_resource_acquire_fn: fn compute_resource_acquire(attributes: *mut compute_res_attr_t, _: u32) -> u32 {
        // SAFETY: see above.
        let [bytes, wants_hmx, ..] = unsafe { (*attributes).reserved };
        let (mut state, all) = (STATE.lock(), SETTINGS.wait().vtcm_bytes as usize);
        assert!(wants_hmx == 1, "HMX was not asked for");
        if shows(fault::NO_VTCM) || state.vtcm.is_some() || bytes > (all >> u32::from(shows(fault::BUSY_VTCM))) as u64 {
            return 0;
        }
        let page = all.next_power_of_two();
        let start = (linux::map(2 * page, None).expect("VTCM can be mapped") as usize).next_multiple_of(page);
        // SAFETY: the pages are new. A phone's VTCM holds what its last user left; these are NaNs.
        unsafe { (start as *mut u8).write_bytes(0xFF, all) };
        state.vtcm = Some(start);
        RESOURCE_ID
    }

    compute_resource_attr_get_vtcm_ptr_v2_fn:
    fn compute_resource_attr_get_vtcm_ptr_v2(attributes: *mut compute_res_attr_t, address: *mut *mut c_void, size: *mut u32) -> c_int {
        let Some(start) = STATE.lock().vtcm else { return REFUSED };
        // SAFETY: see above.
        unsafe { (*address, *size) = (start as *mut c_void, (*attributes).reserved[0] as u32) };
        0
    }

    compute_resource_release_fn: fn compute_resource_release(id: u32) -> c_int {
        let mut state = STATE.lock();
        assert!(id == RESOURCE_ID && state.hmx_owner.is_none(), "HMX was released while locked");
        state.vtcm.take().map_or(REFUSED, |_| 0)
    }

    compute_resource_hmx_lock_fn: fn compute_resource_hmx_lock(id: u32) -> c_int {
        let mut state = STATE.lock();
        assert!(state.votes >> HAP_power_set_HMX & 1 == 1, "HMX was locked without power");
        if id != RESOURCE_ID || state.vtcm.is_none() || state.hmx_owner.is_some() {
            return REFUSED;
        }
        state.hmx_owner = Some(linux::thread_id());
        0
    }

    compute_resource_hmx_unlock_fn: fn compute_resource_hmx_unlock(_: u32) -> c_int {
        if shows(fault::DIE) {
            linux::exit_process(1);
        } else if shows(fault::HANG) {
            linux::hang();
        }
        let owner = STATE.lock().hmx_owner.take();
        assert!(owner == Some(linux::thread_id()), "HMX was unlocked by a thread that lacks it");
        0
    }

    qurt_futex_wait_fn: fn qurt_futex_wait(word: *mut c_void, expected: c_int) -> c_int {
        linux::futex_wait(word.cast(), expected as u32);
        0
    }

    qurt_futex_wake_fn: fn qurt_futex_wake(word: *mut c_void, count: c_int) -> c_int {
        linux::futex_wake(word.cast(), count as usize) as c_int
    }

    qurt_hvx_get_units_fn: fn qurt_hvx_get_units() -> c_int {
        (SETTINGS.wait().threads << 8) as c_int
    }

    qurt_mem_cache_clean_fn: fn qurt_mem_cache_clean(_: u32, _: u32, _: u32, _: u32) -> c_int {
        0
    }

    qurt_thread_create_fn: fn qurt_thread_create(
        id: *mut qurt_thread_t,
        attributes: *mut qurt_thread_attr_t,
        main: Option<unsafe extern "C" fn(*mut c_void)>,
        argument: *mut c_void
    ) -> c_int {
        let mut state = STATE.lock();
        let free = THREADS.iter().find(|thread| thread.id() == 0);
        let is_refused = state.threads.is_full() || shows(fault::NO_THREAD) && state.threads.len() == 2;
        let (Some(thread), Some(main), false) = (free, main, is_refused) else { return REFUSED };
        // SAFETY: see above. The stack is the new thread's, and `thread` is not running.
        unsafe {
            let qurt_thread_attr_t { stack_addr, stack_size, priority, .. } = *attributes;
            assert!(stack_addr.addr().is_multiple_of(8) && (1..255).contains(&priority), "a thread's attributes are bad");
            stack_addr.cast::<[u8; CANARY.len()]>().write(CANARY);
            let stack_end = stack_addr.cast::<u8>().add(stack_size as usize);
            let Some(started) = thread.spawn(stack_end, main, argument) else { return REFUSED };
            state.threads.extend([(started, stack_addr as usize)]);
            *id = started;
        }
        0
    }

    qurt_thread_join_fn: fn qurt_thread_join(id: qurt_thread_t, _: *mut c_int) -> c_int {
        THREADS.iter().filter(|thread| thread.id() == id).for_each(Thread::join);
        STATE.lock().threads.retain(|&(other, _)| other != id);
        0
    }

    qurt_thread_exit_fn: fn qurt_thread_exit(_: c_int) {
        linux::exit_thread()
    }

    qurt_thread_get_id_fn: fn qurt_thread_get_id() -> qurt_thread_t {
        linux::thread_id()
    }

    qurt_thread_get_priority_fn: fn qurt_thread_get_priority(_: qurt_thread_t) -> c_int {
        192
    }
}
