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
use crate::resources::{self, Attributes, Callback, RESOURCES};
use crate::wire::{Settings, fault};

const MAX_THREADS: usize = 16;
const REFUSED: c_int = -1;
/// Lies at the far end of each stack that the library brings.
const CANARY: [u8; 256] = [0xC5; _];

static SETTINGS: Once<Settings> = Once::new();
static FAULTS: AtomicU32 = AtomicU32::new(0);
static THREADS: [Thread; MAX_THREADS] = [const { Thread::new() }; _];
static STATE: SpinMutex<State> = SpinMutex::new(State {
    blocks: Vec::new(),
    threads: Vec::new(),
});

struct State {
    /// The address and length of each block of the heap.
    blocks: Vec<(usize, usize), MAX_THREADS>,
    /// The id and the stack of each thread not yet joined.
    threads: Vec<(u32, usize), MAX_THREADS>,
}

pub fn boot(settings: Settings) {
    SETTINGS.call_once(|| settings);
    REGIONS.lock().limit = settings.map_bytes as usize;
}

pub fn settings() -> &'static Settings {
    SETTINGS.wait()
}

pub fn show_faults(faults: u64) {
    FAULTS.store(faults as u32, Ordering::SeqCst);
}

pub fn shows(fault: u64) -> bool {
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
        state.threads.is_empty() && state.blocks.is_empty() && !holds_region,
        "the closed library kept a thread, memory or a region"
    );
    RESOURCES.lock().check_all_returned();
}

/// # Safety
/// `compute_resource_attr_init` must have filled them, and nothing else may be using them.
unsafe fn fields<'a>(attributes: *mut compute_res_attr_t) -> &'a mut Attributes {
    // SAFETY: the caller vouches for it.
    unsafe { &mut *attributes.cast() }
}

/// # Safety
/// The semaphore must outlive the result.
unsafe fn count<'a>(semaphore: *mut qurt_sem_t) -> &'a AtomicU32 {
    // SAFETY: the caller vouches for it.
    unsafe { AtomicU32::from_ptr(semaphore.cast()) }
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
            $(if name == stringify!($name).as_bytes() && !settings().lacks(name) {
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

    question_fn: fn emulator_rounds_before_scale() -> bool {
        shows(fault::ROUND_BEFORE_SCALE)
    }

    question_fn: fn emulator_rounds_before_bias() -> bool {
        shows(fault::ROUND_BEFORE_BIAS)
    }

    question_fn: fn emulator_has_one_bias_set() -> bool {
        shows(fault::ONE_BIAS_SET)
    }

    question_fn: fn emulator_plants_panic() -> bool {
        let is_lead = || RESOURCES.lock().hmx_owner == Some(linux::thread_id());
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
        // SAFETY: see above.
        RESOURCES.lock().vote(unsafe { &*request })
    }

    HAP_power_destroy_client_fn: fn HAP_power_destroy_client(_: *mut c_void) -> c_int {
        RESOURCES.lock().destroy_client();
        0
    }

    sysmon_set_dcvs_v3_protected_bus_corners_fn:
    fn sysmon_set_dcvs_v3_protected_bus_corners(request: *mut HAP_power_request_t, enable: u8) -> c_int {
        if settings().version < 79 {
            return REFUSED;
        }
        // SAFETY: see above.
        unsafe {
            assert!(u32::from((*request).type_) == HAP_power_set_DCVS_v3, "the vote has no bus corners");
            (*request).payload1.dcvs_v3.reserved[6] = u32::from(enable) * resources::PROTECTED;
        }
        0
    }

    compute_resource_query_VTCM_fn:
    fn compute_resource_query_VTCM(_: u32, total: *mut u32, _: *mut c_void, _: *mut u32, _: *mut c_void) -> c_int {
        // SAFETY: see above.
        unsafe { *total = settings().vtcm_bytes };
        0
    }

    compute_resource_attr_init_fn: fn compute_resource_attr_init(attributes: *mut compute_res_attr_t) -> c_int {
        let blank = Attributes { bytes: 0, wants_hmx: false, is_cached: false, callback: None, address: 0 };
        // SAFETY: see above.
        unsafe { attributes.cast::<Attributes>().write(blank) };
        0
    }

    compute_resource_attr_set_vtcm_param_v2_fn:
    fn compute_resource_attr_set_vtcm_param_v2(attributes: *mut compute_res_attr_t, size: u32, _: u32, _: u32) -> c_int {
        // SAFETY: see above.
        unsafe { fields(attributes) }.bytes = size;
        0
    }

    compute_resource_attr_set_hmx_param_fn:
    fn compute_resource_attr_set_hmx_param(attributes: *mut compute_res_attr_t, enable: u8) -> c_int {
        // SAFETY: see above.
        unsafe { fields(attributes) }.wants_hmx = enable != 0;
        0
    }

    compute_resource_attr_set_cache_mode_fn:
    fn compute_resource_attr_set_cache_mode(attributes: *mut compute_res_attr_t, enable: u8) -> c_int {
        // SAFETY: see above.
        unsafe { fields(attributes) }.is_cached = enable != 0;
        0
    }

    compute_resource_attr_set_release_callback_fn:
    fn compute_resource_attr_set_release_callback(attributes: *mut compute_res_attr_t, callback: Option<Callback>, state: *mut c_void) -> c_int {
        // SAFETY: see above.
        unsafe { fields(attributes) }.callback = callback.map(|callback| (callback, state as usize));
        0
    }

    compute_resource_acquire_fn: fn compute_resource_acquire(attributes: *mut compute_res_attr_t, _: u32) -> u32 {
        // SAFETY: see above.
        RESOURCES.lock().acquire(unsafe { fields(attributes) })
    }

    compute_resource_attr_get_vtcm_ptr_v2_fn:
    fn compute_resource_attr_get_vtcm_ptr_v2(attributes: *mut compute_res_attr_t, address: *mut *mut c_void, size: *mut u32) -> c_int {
        // SAFETY: see above.
        unsafe { (*address, *size) = (fields(attributes).address as *mut c_void, fields(attributes).bytes) };
        0
    }

    compute_resource_release_fn: fn compute_resource_release(id: u32) -> c_int {
        RESOURCES.lock().release(id);
        0
    }

    compute_resource_acquire_cached_fn: fn compute_resource_acquire_cached(id: u32, _: u32) -> c_int {
        if RESOURCES.lock().acquire_cached(id) { 0 } else { REFUSED }
    }

    compute_resource_release_cached_fn: fn compute_resource_release_cached(id: u32) -> c_int {
        RESOURCES.lock().release_cached(id);
        0
    }

    compute_resource_update_priority_fn: fn compute_resource_update_priority(id: u32, priority: u16) -> c_int {
        RESOURCES.lock().update_priority(id, priority);
        0
    }

    compute_resource_hmx_lock_fn: fn compute_resource_hmx_lock(id: u32) -> c_int {
        RESOURCES.lock().lock_hmx(id);
        if shows(fault::RIVAL) {
            resources::rival_asks();
        }
        0
    }

    compute_resource_hmx_unlock_fn: fn compute_resource_hmx_unlock(_: u32) -> c_int {
        if shows(fault::DIE) {
            linux::exit_process(1);
        } else if shows(fault::HANG) {
            linux::hang();
        }
        let owner = RESOURCES.lock().hmx_owner.take();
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

    qurt_sem_init_val_fn: fn qurt_sem_init_val(semaphore: *mut qurt_sem_t, value: u16) {
        // SAFETY: see above.
        unsafe { count(semaphore) }.store(value.into(), Ordering::SeqCst);
    }

    qurt_sem_destroy_fn: fn qurt_sem_destroy(semaphore: *mut qurt_sem_t) {
        // SAFETY: see above.
        assert!(unsafe { count(semaphore) }.load(Ordering::SeqCst) == 0, "a wake-up was never taken");
    }

    qurt_sem_add_fn: fn qurt_sem_add(semaphore: *mut qurt_sem_t, more: u32) -> c_int {
        // SAFETY: see above.
        unsafe { count(semaphore) }.fetch_add(more, Ordering::SeqCst);
        linux::futex_wake(semaphore.cast(), more as usize);
        0
    }

    qurt_sem_down_fn: fn qurt_sem_down(semaphore: *mut qurt_sem_t) -> c_int {
        // SAFETY: see above.
        let count = unsafe { count(semaphore) };
        while count.try_update(Ordering::SeqCst, Ordering::SeqCst, |count| count.checked_sub(1)).is_err() {
            linux::futex_wait(count.as_ptr(), 0);
        }
        0
    }

    memalign_fn: fn memalign(alignment: u32, size: u32) -> *mut c_void {
        assert!(linux::PAGE.is_multiple_of(alignment as usize), "an alignment is bad");
        let Ok(start) = linux::map(size as usize, None) else { return core::ptr::null_mut() };
        STATE.lock().blocks.extend([(start as usize, size as usize)]);
        start.cast()
    }

    free_fn: fn free(address: *mut c_void) {
        let mut state = STATE.lock();
        assert!(state.threads.iter().all(|&(_, stack)| stack != address as usize), "a running thread's stack was freed");
        let index = state.blocks.iter().position(|&(start, _)| start == address as usize);
        let (_, bytes) = state.blocks.swap_remove(index.expect("only a block of the heap is freed"));
        // SAFETY: the library has given it back.
        unsafe { linux::unmap(address.cast(), bytes) };
    }

    qurt_sysenv_get_arch_version_fn: fn qurt_sysenv_get_arch_version(word: *mut u32) -> c_int {
        let version = settings().version;
        // SAFETY: see above. Phones put a revision above the digits.
        unsafe { *word = 0x8C00 + version / 10 * 16 + version % 10 };
        0
    }

    qurt_hvx_get_units_fn: fn qurt_hvx_get_units() -> c_int {
        (settings().threads << 8) as c_int
    }

    qurt_mem_cache_clean_fn: fn qurt_mem_cache_clean(_: u32, _: u32, operation: u32, _: u32) -> c_int {
        (operation == QURT_MEM_CACHE_FLUSH_INVALIDATE_ALL && shows(fault::ODD_CODES)).into()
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
        resources::PRIORITY.into()
    }
}
