//! The functions of the DSP's image. Each is imported weakly: a missing strong import would fail
//! the load with a code that names nothing.

use crate::Failure;

macro_rules! imports {
    ($($name:ident: $type:ident,)*) => {
        #[allow(non_upper_case_globals)]
        pub(super) mod weak {
            unsafe extern "C" {
                $(#[linkage = "extern_weak"] pub safe static $name: hexagon_sdk_sys::$type;)*
            }
        }
    };
}

imports! {
    HAP_mmap: HAP_mmap_fn,
    HAP_mmap_get: HAP_mmap_get_fn,
    HAP_mmap_put: HAP_mmap_put_fn,
    HAP_munmap: HAP_munmap_fn,
    HAP_perf_get_time_us: HAP_perf_get_time_us_fn,
    HAP_power_destroy_client: HAP_power_destroy_client_fn,
    HAP_power_set: HAP_power_set_fn,
    compute_resource_acquire: compute_resource_acquire_fn,
    compute_resource_acquire_cached: compute_resource_acquire_cached_fn,
    compute_resource_attr_get_vtcm_ptr_v2: compute_resource_attr_get_vtcm_ptr_v2_fn,
    compute_resource_attr_init: compute_resource_attr_init_fn,
    compute_resource_attr_set_cache_mode: compute_resource_attr_set_cache_mode_fn,
    compute_resource_attr_set_hmx_param: compute_resource_attr_set_hmx_param_fn,
    compute_resource_attr_set_release_callback: compute_resource_attr_set_release_callback_fn,
    compute_resource_attr_set_vtcm_param_v2: compute_resource_attr_set_vtcm_param_v2_fn,
    compute_resource_hmx_lock: compute_resource_hmx_lock_fn,
    compute_resource_hmx_unlock: compute_resource_hmx_unlock_fn,
    compute_resource_query_VTCM: compute_resource_query_VTCM_fn,
    compute_resource_release: compute_resource_release_fn,
    compute_resource_release_cached: compute_resource_release_cached_fn,
    compute_resource_update_priority: compute_resource_update_priority_fn,
    free: free_fn,
    memalign: memalign_fn,
    qurt_futex_wait: qurt_futex_wait_fn,
    qurt_futex_wake: qurt_futex_wake_fn,
    qurt_hvx_get_units: qurt_hvx_get_units_fn,
    qurt_mem_cache_clean: qurt_mem_cache_clean_fn,
    qurt_sem_add: qurt_sem_add_fn,
    qurt_sem_destroy: qurt_sem_destroy_fn,
    qurt_sem_down: qurt_sem_down_fn,
    qurt_sem_init_val: qurt_sem_init_val_fn,
    qurt_sysenv_get_arch_version: qurt_sysenv_get_arch_version_fn,
    qurt_thread_create: qurt_thread_create_fn,
    qurt_thread_exit: qurt_thread_exit_fn,
    qurt_thread_get_id: qurt_thread_get_id_fn,
    qurt_thread_get_priority: qurt_thread_get_priority_fn,
    qurt_thread_join: qurt_thread_join_fn,
    sysmon_set_dcvs_v3_protected_bus_corners: sysmon_set_dcvs_v3_protected_bus_corners_fn,
}

/// The named function, or a [`Failure`] that names it.
macro_rules! import {
    ($name:ident) => {
        $crate::qurt::imports::weak::$name.ok_or($crate::Failure::Missing(stringify!($name)))
    };
}
pub(super) use import;

/// Turns the status of a call that asked for `what` into a result.
pub(super) fn granted(what: &'static str, status: i32) -> Result<(), Failure> {
    match status {
        0 => Ok(()),
        code => Err(Failure::Withheld(what, code)),
    }
}
