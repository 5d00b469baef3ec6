// Made by bindgen from `include/`. Do not edit.

pub const CDSP_DOMAIN_ID: u32 = 3;
pub const FASTRPC_THREAD_PARAMS: u32 = 1;
pub const DSPRPC_CONTROL_UNSIGNED_MODULE: u32 = 2;
pub const FASTRPC_REMOTE_PROCESS_KILL: u32 = 6;
pub const DSPRPC_CONTROL_LATENCY: u32 = 1;
pub const DSPRPC_GET_DSP_INFO: u32 = 2;
pub const RPC_PM_QOS: u32 = 1;
pub const UNSIGNED_PD_SUPPORT: u32 = 1;
pub const ARCH_VER: u32 = 6;
pub const FASTRPC_MAP_FD: u32 = 2;
pub const FASTRPC_MAP_FD_DELAYED: u32 = 3;
pub const RPCMEM_HEAP_ID_SYSTEM: u32 = 25;
pub const RPCMEM_DEFAULT_FLAGS: u32 = 1;
pub const DSP_AEE_EOFFSET: u32 = 2147484672;
pub const AEE_ENOMEMORY: u32 = 2;
pub const AEE_EUNABLETOLOAD: u32 = 6;
pub const AEE_EBADSTATE: u32 = 13;
pub const AEE_EBADPARM: u32 = 14;
pub const AEE_EUNSUPPORTED: u32 = 20;
pub const AEE_EITEMBUSY: u32 = 32;
pub const AEE_ENOSUCHSYMBOL: u32 = 66;
pub const AEE_ECONNREFUSED: u32 = 114;
pub const AEE_ENOSUCH: u32 = 39;
pub const AEE_EINTERRUPTED: u32 = 46;
pub const AEE_ECONNRESET: u32 = 104;
pub const HAP_power_set_HVX: u32 = 2;
pub const HAP_power_set_apptype: u32 = 3;
pub const HAP_power_set_DCVS_v3: u32 = 12;
pub const HAP_power_set_HMX: u32 = 13;
pub const HAP_power_set_HMX_v2: u32 = 14;
pub const HAP_POWER_COMPUTE_CLIENT_CLASS: u32 = 4;
pub const HAP_DCVS_V2_POWER_SAVER_MODE: u32 = 4;
pub const HAP_DCVS_V2_PERFORMANCE_MODE: u32 = 16;
pub const HAP_DCVS_VCORNER_MAX: u32 = 255;
pub const HAP_DCVS_EXP_VCORNER_MAX: u32 = 65535;
pub const HAP_PROT_READ: u32 = 1;
pub const HAP_PROT_WRITE: u32 = 2;
pub const QURT_MEM_CACHE_FLUSH_INVALIDATE: u32 = 2;
pub const QURT_MEM_CACHE_FLUSH_INVALIDATE_ALL: u32 = 4;
pub const QURT_MEM_DCACHE: u32 = 1;
pub const QURT_THREAD_ATTR_BUS_PRIO_DEFAULT: u32 = 255;
pub const QURT_THREAD_ATTR_TIMETEST_ID_DEFAULT: i32 = -2;
pub type remote_handle64 = u64;
#[repr(C)]
#[derive(Copy, Clone)]
pub struct remote_buf {
    pub pv: *mut ::core::ffi::c_void,
    pub nLen: usize,
}
impl Default for remote_buf {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Copy, Clone)]
pub union remote_arg {
    pub buf: remote_buf,
    pub h64: remote_handle64,
}
impl Default for remote_arg {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Default, Copy, Clone)]
pub struct remote_rpc_thread_params {
    pub domain: ::core::ffi::c_int,
    pub prio: ::core::ffi::c_int,
    pub stack_size: ::core::ffi::c_int,
}
#[repr(C)]
#[derive(Default, Copy, Clone)]
pub struct remote_rpc_control_unsigned_module {
    pub domain: ::core::ffi::c_int,
    pub enable: ::core::ffi::c_int,
}
#[repr(C)]
#[derive(Default, Copy, Clone)]
pub struct remote_rpc_process_clean_params {
    pub domain: ::core::ffi::c_int,
}
#[repr(C)]
#[derive(Default, Copy, Clone)]
pub struct remote_rpc_control_latency {
    pub enable: u32,
    pub latency: u32,
}
#[repr(C)]
#[derive(Default, Copy, Clone)]
pub struct remote_dsp_capability {
    pub domain: u32,
    pub attribute_ID: u32,
    pub capability: u32,
}
pub type remote_session_control_fn = ::core::option::Option<
    unsafe extern "C" fn(
        request: u32,
        data: *mut ::core::ffi::c_void,
        len: u32,
    ) -> ::core::ffi::c_int,
>;
pub type remote_handle_control_fn = ::core::option::Option<
    unsafe extern "C" fn(
        request: u32,
        data: *mut ::core::ffi::c_void,
        len: u32,
    ) -> ::core::ffi::c_int,
>;
pub type remote_handle64_open_fn = ::core::option::Option<
    unsafe extern "C" fn(
        uri: *const ::core::ffi::c_char,
        handle: *mut remote_handle64,
    ) -> ::core::ffi::c_int,
>;
pub type remote_handle64_invoke_fn = ::core::option::Option<
    unsafe extern "C" fn(
        handle: remote_handle64,
        scalars: u32,
        args: *mut remote_arg,
    ) -> ::core::ffi::c_int,
>;
pub type remote_handle64_control_fn = ::core::option::Option<
    unsafe extern "C" fn(
        handle: remote_handle64,
        request: u32,
        data: *mut ::core::ffi::c_void,
        len: u32,
    ) -> ::core::ffi::c_int,
>;
pub type remote_handle64_close_fn =
    ::core::option::Option<unsafe extern "C" fn(handle: remote_handle64) -> ::core::ffi::c_int>;
pub type fastrpc_mmap_fn = ::core::option::Option<
    unsafe extern "C" fn(
        domain: ::core::ffi::c_int,
        fd: ::core::ffi::c_int,
        address: *mut ::core::ffi::c_void,
        offset: ::core::ffi::c_int,
        len: usize,
        flags: u32,
    ) -> ::core::ffi::c_int,
>;
pub type fastrpc_munmap_fn = ::core::option::Option<
    unsafe extern "C" fn(
        domain: ::core::ffi::c_int,
        fd: ::core::ffi::c_int,
        address: *mut ::core::ffi::c_void,
        len: usize,
    ) -> ::core::ffi::c_int,
>;
pub type rpcmem_init_fn = ::core::option::Option<unsafe extern "C" fn()>;
pub type rpcmem_alloc_fn = ::core::option::Option<
    unsafe extern "C" fn(
        heap: ::core::ffi::c_int,
        flags: u32,
        size: ::core::ffi::c_int,
    ) -> *mut ::core::ffi::c_void,
>;
pub type rpcmem_alloc2_fn = ::core::option::Option<
    unsafe extern "C" fn(
        heap: ::core::ffi::c_int,
        flags: u32,
        size: usize,
    ) -> *mut ::core::ffi::c_void,
>;
pub type rpcmem_to_fd_fn = ::core::option::Option<
    unsafe extern "C" fn(address: *mut ::core::ffi::c_void) -> ::core::ffi::c_int,
>;
pub type rpcmem_free_fn =
    ::core::option::Option<unsafe extern "C" fn(address: *mut ::core::ffi::c_void)>;
#[repr(C)]
#[derive(Default, Copy, Clone)]
pub struct HAP_core_params_t {
    pub target_corner: u8,
    pub min_corner: u8,
    pub max_corner: u8,
    pub reserved: [u32; 3usize],
}
#[repr(C)]
#[derive(Default, Copy, Clone)]
pub struct HAP_power_dcvs_v3_payload {
    pub set_dcvs_enable: u8,
    pub dcvs_enable: u8,
    pub dcvs_option: u8,
    pub set_latency: u8,
    pub latency: u32,
    pub set_core_params: u8,
    pub core_params: HAP_core_params_t,
    pub set_bus_params: u8,
    pub bus_params: HAP_core_params_t,
    pub reserved: [u32; 7usize],
    pub set_sleep_disable: u8,
    pub sleep_disable: u8,
}
#[repr(C)]
#[derive(Default, Copy, Clone)]
pub struct HAP_power_hvx_payload {
    pub power_up: u8,
}
#[repr(C)]
#[derive(Default, Copy, Clone)]
pub struct HAP_power_hmx_payload_v2 {
    pub set_power: u8,
    pub power_up: u8,
    pub set_clock: u8,
    pub pick_default: u8,
    pub target_corner: u16,
    pub min_corner: u16,
    pub max_corner: u16,
    pub perf_mode: u8,
    pub freq_mhz: u32,
    pub reserved: [u32; 4usize],
}
#[repr(C)]
#[derive(Copy, Clone)]
pub struct HAP_power_request_t {
    pub type_: u8,
    pub payload1: HAP_power_request_t__bindgen_ty_1,
}
#[repr(C)]
#[derive(Copy, Clone)]
pub union HAP_power_request_t__bindgen_ty_1 {
    pub apptype: u8,
    pub dcvs_v3: HAP_power_dcvs_v3_payload,
    pub hvx: HAP_power_hvx_payload,
    pub hmx: HAP_power_hvx_payload,
    pub hmx_v2: HAP_power_hmx_payload_v2,
    pub reserved: [u64; 14usize],
}
impl Default for HAP_power_request_t__bindgen_ty_1 {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
impl Default for HAP_power_request_t {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Default, Copy, Clone)]
pub struct compute_res_attr_t {
    pub reserved: [u64; 32usize],
}
pub type HAP_power_set_fn = ::core::option::Option<
    unsafe extern "C" fn(
        client: *mut ::core::ffi::c_void,
        request: *mut HAP_power_request_t,
    ) -> ::core::ffi::c_int,
>;
pub type HAP_power_destroy_client_fn = ::core::option::Option<
    unsafe extern "C" fn(client: *mut ::core::ffi::c_void) -> ::core::ffi::c_int,
>;
pub type sysmon_set_dcvs_v3_protected_bus_corners_fn = ::core::option::Option<
    unsafe extern "C" fn(request: *mut HAP_power_request_t, enable: u8) -> ::core::ffi::c_int,
>;
pub type HAP_mmap_fn = ::core::option::Option<
    unsafe extern "C" fn(
        address: *mut ::core::ffi::c_void,
        len: ::core::ffi::c_int,
        protection: ::core::ffi::c_int,
        flags: ::core::ffi::c_int,
        fd: ::core::ffi::c_int,
        offset: ::core::ffi::c_long,
    ) -> *mut ::core::ffi::c_void,
>;
pub type HAP_munmap_fn = ::core::option::Option<
    unsafe extern "C" fn(
        address: *mut ::core::ffi::c_void,
        len: ::core::ffi::c_int,
    ) -> ::core::ffi::c_int,
>;
pub type HAP_mmap_get_fn = ::core::option::Option<
    unsafe extern "C" fn(
        fd: ::core::ffi::c_int,
        address: *mut *mut ::core::ffi::c_void,
        physical: *mut u64,
    ) -> ::core::ffi::c_int,
>;
pub type HAP_mmap_put_fn =
    ::core::option::Option<unsafe extern "C" fn(fd: ::core::ffi::c_int) -> ::core::ffi::c_int>;
pub type HAP_perf_get_time_us_fn = ::core::option::Option<unsafe extern "C" fn() -> u64>;
pub type compute_resource_query_VTCM_fn = ::core::option::Option<
    unsafe extern "C" fn(
        application: u32,
        total: *mut u32,
        total_layout: *mut ::core::ffi::c_void,
        available: *mut u32,
        available_layout: *mut ::core::ffi::c_void,
    ) -> ::core::ffi::c_int,
>;
pub type compute_resource_attr_init_fn = ::core::option::Option<
    unsafe extern "C" fn(attr: *mut compute_res_attr_t) -> ::core::ffi::c_int,
>;
pub type compute_resource_attr_set_vtcm_param_v2_fn = ::core::option::Option<
    unsafe extern "C" fn(
        attr: *mut compute_res_attr_t,
        size: u32,
        least_page: u32,
        least_size: u32,
    ) -> ::core::ffi::c_int,
>;
pub type compute_resource_attr_set_hmx_param_fn = ::core::option::Option<
    unsafe extern "C" fn(attr: *mut compute_res_attr_t, enable: u8) -> ::core::ffi::c_int,
>;
pub type compute_resource_attr_set_cache_mode_fn = ::core::option::Option<
    unsafe extern "C" fn(attr: *mut compute_res_attr_t, enable: u8) -> ::core::ffi::c_int,
>;
pub type compute_resource_attr_set_release_callback_fn = ::core::option::Option<
    unsafe extern "C" fn(
        attr: *mut compute_res_attr_t,
        callback: ::core::option::Option<
            unsafe extern "C" fn(id: u32, state: *mut ::core::ffi::c_void) -> ::core::ffi::c_int,
        >,
        state: *mut ::core::ffi::c_void,
    ) -> ::core::ffi::c_int,
>;
pub type compute_resource_attr_get_vtcm_ptr_v2_fn = ::core::option::Option<
    unsafe extern "C" fn(
        attr: *mut compute_res_attr_t,
        address: *mut *mut ::core::ffi::c_void,
        size: *mut u32,
    ) -> ::core::ffi::c_int,
>;
pub type compute_resource_acquire_fn = ::core::option::Option<
    unsafe extern "C" fn(attr: *mut compute_res_attr_t, timeout_us: u32) -> u32,
>;
pub type compute_resource_release_fn =
    ::core::option::Option<unsafe extern "C" fn(id: u32) -> ::core::ffi::c_int>;
pub type compute_resource_acquire_cached_fn =
    ::core::option::Option<unsafe extern "C" fn(id: u32, timeout_us: u32) -> ::core::ffi::c_int>;
pub type compute_resource_release_cached_fn =
    ::core::option::Option<unsafe extern "C" fn(id: u32) -> ::core::ffi::c_int>;
pub type compute_resource_update_priority_fn =
    ::core::option::Option<unsafe extern "C" fn(id: u32, priority: u16) -> ::core::ffi::c_int>;
pub type compute_resource_hmx_lock_fn =
    ::core::option::Option<unsafe extern "C" fn(id: u32) -> ::core::ffi::c_int>;
pub type compute_resource_hmx_unlock_fn =
    ::core::option::Option<unsafe extern "C" fn(id: u32) -> ::core::ffi::c_int>;
pub type qurt_thread_t = u32;
#[repr(C)]
#[derive(Copy, Clone)]
pub struct qurt_thread_attr_t {
    pub name: [u8; 16usize],
    pub tcb_partition: u8,
    pub stid: u8,
    pub priority: u16,
    pub flags: u8,
    pub bus_priority: u8,
    pub timetest_id: u16,
    pub stack_size: u32,
    pub stack_addr: *mut ::core::ffi::c_void,
    pub detach_state: u16,
}
impl Default for qurt_thread_attr_t {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Default, Copy, Clone)]
pub struct qurt_sem_t {
    pub reserved: [u64; 2usize],
}
pub type qurt_thread_create_fn = ::core::option::Option<
    unsafe extern "C" fn(
        thread: *mut qurt_thread_t,
        attr: *mut qurt_thread_attr_t,
        entry: ::core::option::Option<unsafe extern "C" fn(arg1: *mut ::core::ffi::c_void)>,
        argument: *mut ::core::ffi::c_void,
    ) -> ::core::ffi::c_int,
>;
pub type qurt_thread_join_fn = ::core::option::Option<
    unsafe extern "C" fn(
        thread: qurt_thread_t,
        status: *mut ::core::ffi::c_int,
    ) -> ::core::ffi::c_int,
>;
pub type qurt_thread_exit_fn =
    ::core::option::Option<unsafe extern "C" fn(status: ::core::ffi::c_int)>;
pub type qurt_thread_get_id_fn = ::core::option::Option<unsafe extern "C" fn() -> qurt_thread_t>;
pub type qurt_thread_get_priority_fn =
    ::core::option::Option<unsafe extern "C" fn(thread: qurt_thread_t) -> ::core::ffi::c_int>;
pub type qurt_futex_wait_fn = ::core::option::Option<
    unsafe extern "C" fn(
        word: *mut ::core::ffi::c_void,
        expected: ::core::ffi::c_int,
    ) -> ::core::ffi::c_int,
>;
pub type qurt_futex_wake_fn = ::core::option::Option<
    unsafe extern "C" fn(
        word: *mut ::core::ffi::c_void,
        count: ::core::ffi::c_int,
    ) -> ::core::ffi::c_int,
>;
pub type qurt_sem_init_val_fn =
    ::core::option::Option<unsafe extern "C" fn(semaphore: *mut qurt_sem_t, count: u16)>;
pub type qurt_sem_destroy_fn =
    ::core::option::Option<unsafe extern "C" fn(semaphore: *mut qurt_sem_t)>;
pub type qurt_sem_add_fn = ::core::option::Option<
    unsafe extern "C" fn(semaphore: *mut qurt_sem_t, count: u32) -> ::core::ffi::c_int,
>;
pub type qurt_sem_down_fn =
    ::core::option::Option<unsafe extern "C" fn(semaphore: *mut qurt_sem_t) -> ::core::ffi::c_int>;
pub type qurt_sysenv_get_arch_version_fn =
    ::core::option::Option<unsafe extern "C" fn(version: *mut u32) -> ::core::ffi::c_int>;
pub type qurt_hvx_get_units_fn =
    ::core::option::Option<unsafe extern "C" fn() -> ::core::ffi::c_int>;
pub type qurt_mem_cache_clean_fn = ::core::option::Option<
    unsafe extern "C" fn(address: u32, size: u32, operation: u32, cache: u32) -> ::core::ffi::c_int,
>;
pub type memalign_fn = ::core::option::Option<
    unsafe extern "C" fn(alignment: u32, size: u32) -> *mut ::core::ffi::c_void,
>;
pub type free_fn = ::core::option::Option<unsafe extern "C" fn(address: *mut ::core::ffi::c_void)>;
