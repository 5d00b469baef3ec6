//! Wrappers for [`crate::WRAPPED_IMPORTS`].

use core::arch::asm;
use core::ffi::{c_int, c_long, c_void};
use core::sync::atomic::{AtomicPtr, AtomicUsize, Ordering::SeqCst};

use hvx_hmx_sys::model::{self, Completion};
use hvx_hmx_sys::raw::note_clean;
use spin::mutex::SpinMutex;

use crate::Frame;

type Main = unsafe extern "C" fn(*mut c_void);

static VTCM_START: AtomicPtr<u8> = AtomicPtr::new(core::ptr::null_mut());
static VTCM_BYTES: AtomicUsize = AtomicUsize::new(0);
/// The function of the thread that is being started, until that thread takes it.
static STARTING: SpinMutex<Option<Main>> = SpinMutex::new(None);

unsafe extern "C" {
    fn HAP_mmap(
        fixed: *mut c_void,
        len: c_int,
        protection: c_int,
        flags: c_int,
        region: c_int,
        offset: c_long,
    ) -> *mut c_void;
    fn compute_resource_attr_get_vtcm_ptr_v2(
        attributes: *mut c_void,
        start: &mut *mut u8,
        bytes: &mut usize,
    ) -> c_int;
    safe fn compute_resource_hmx_lock(id: u32) -> c_int;
    safe fn compute_resource_hmx_unlock(id: u32) -> c_int;
    fn qurt_thread_create(
        id: *mut u32,
        attributes: *mut c_void,
        main: Main,
        argument: *mut c_void,
    ) -> c_int;
}

#[unsafe(no_mangle)]
unsafe extern "C" fn opcode_HAP_mmap(
    fixed: *mut c_void,
    len: c_int,
    protection: c_int,
    flags: c_int,
    region: c_int,
    offset: c_long,
) -> *mut c_void {
    // SAFETY: the arguments are the library's own.
    let address = unsafe { HAP_mmap(fixed, len, protection, flags, region, offset) };
    note_clean(address.addr()..address.addr().saturating_add(len as usize));
    address
}

#[unsafe(no_mangle)]
unsafe extern "C" fn opcode_compute_resource_attr_get_vtcm_ptr_v2(
    attributes: *mut c_void,
    start: &mut *mut u8,
    bytes: &mut usize,
) -> c_int {
    // SAFETY: the arguments are the library's own.
    let status = unsafe { compute_resource_attr_get_vtcm_ptr_v2(attributes, start, bytes) };
    VTCM_START.store(*start, SeqCst);
    VTCM_BYTES.store(*bytes, SeqCst);
    status
}

#[unsafe(no_mangle)]
extern "C" fn opcode_compute_resource_hmx_lock(id: u32) -> c_int {
    let status = compute_resource_hmx_lock(id);
    if status == 0 {
        // Silicon waits for HMX with a plain load, which the instruction model never sees.
        let mut settings = model::settings();
        settings.completion = Completion::Immediate;
        model::set_settings(settings);
        // SAFETY: the guest keeps VTCM until HMX is unlocked.
        unsafe { model::lock_hmx(VTCM_START.load(SeqCst), VTCM_BYTES.load(SeqCst)) };
        // A request begins with a clean cache. DMA may bypass it for the host's memory, and no other.
        heterovdiff_guest::each_mapping(note_clean);
    }
    status
}

#[unsafe(no_mangle)]
extern "C" fn opcode_compute_resource_hmx_unlock(id: u32) -> c_int {
    model::unlock_hmx();
    compute_resource_hmx_unlock(id)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn opcode_qurt_thread_create(
    id: *mut u32,
    attributes: *mut c_void,
    main: Main,
    argument: *mut c_void,
) -> c_int {
    *STARTING.lock() = Some(main);
    // SAFETY: the other arguments are the library's own.
    let status = unsafe { qurt_thread_create(id, attributes, run_with_frame, argument) };
    while status == 0 && STARTING.lock().is_some() {}
    status
}

unsafe extern "C" fn run_with_frame(argument: *mut c_void) {
    let main = STARTING.lock().take().expect("a thread is being started");
    let mut frame: Frame = bytemuck::zeroed();
    // SAFETY: the library is built without small data, so `gp` is free. The frame outlives `main`.
    unsafe {
        asm!("gp = {}", in(reg) &raw mut frame);
        main(argument);
        asm!("gp = {}", in(reg) 0);
    }
}
