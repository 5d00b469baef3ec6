//! VTCM and HMX, which the resource manager grants together.

use core::ptr::{self, NonNull};

use hexagon_sdk_sys::compute_res_attr_t;

use super::imports::{granted, import};
use crate::Failure;

/// How long another process may keep VTCM before start-up fails.
const PATIENCE_MICROSECONDS: u32 = 1_000_000;

/// Enough for every kernel, if another process holds some.
const LEAST_VTCM: u32 = 4 << 20;

/// One page of VTCM, and the right to lock HMX. Dropping it gives both back.
pub(super) struct Compute {
    pub(super) id: u32,
    pub(super) vtcm: NonNull<[u8]>,
}

// SAFETY: VTCM and the id belong to the process, not to a thread.
unsafe impl Send for Compute {}

impl Compute {
    pub(super) fn acquire() -> Result<Self, Failure> {
        import!(compute_resource_release)?;
        import!(compute_resource_hmx_unlock)?;
        let (query, mut all, none) = (import!(compute_resource_query_VTCM)?, 0, ptr::null_mut());
        // SAFETY: the total is a live local, and the other results are optional.
        granted("VTCM", unsafe {
            query(0, &raw mut all, none, none.cast(), none)
        })?;
        match all {
            0 => Err(Failure::Withheld("VTCM, of which it reports none", 0)),
            1..=LEAST_VTCM => Self::with_vtcm(all),
            _ => Self::with_vtcm(all).or_else(|_| Self::with_vtcm(LEAST_VTCM)),
        }
    }

    fn with_vtcm(mut bytes: u32) -> Result<Self, Failure> {
        let mut attributes = compute_res_attr_t::default();
        let (attributes, mut start) = (&raw mut attributes, ptr::null_mut());
        // SAFETY: every pointer is to a live local of the documented type.
        unsafe {
            granted("VTCM", import!(compute_resource_attr_init)?(attributes))?;
            let set_vtcm = import!(compute_resource_attr_set_vtcm_param_v2)?;
            granted("VTCM", set_vtcm(attributes, bytes, bytes, bytes))?;
            granted(
                "HMX",
                import!(compute_resource_attr_set_hmx_param)?(attributes, 1),
            )?;
            let locate = import!(compute_resource_attr_get_vtcm_ptr_v2)?;
            let id = import!(compute_resource_acquire)?(attributes, PATIENCE_MICROSECONDS);
            if id == 0 {
                return Err(Failure::Withheld(
                    "VTCM and HMX, which another process may hold",
                    0,
                ));
            }
            let mut compute = Self {
                id,
                vtcm: NonNull::from(&[][..]),
            };
            granted(
                "VTCM's address",
                locate(attributes, &raw mut start, &raw mut bytes),
            )?;
            let start = NonNull::new(start.cast()).ok_or(Failure::Withheld("VTCM's address", 0))?;
            compute.vtcm = NonNull::slice_from_raw_parts(start, bytes as usize);
            Ok(compute)
        }
    }
}

impl Drop for Compute {
    fn drop(&mut self) {
        if let Ok(release) = import!(compute_resource_release) {
            // SAFETY: the id is ours, and the threads that used it have ended.
            unsafe { release(self.id) };
        }
    }
}

/// Gives HMX to the calling thread. It must have power.
pub(super) fn lock_hmx(id: u32) -> Result<(), Failure> {
    // SAFETY: the call takes no pointer.
    granted("the HMX lock", unsafe {
        import!(compute_resource_hmx_lock)?(id)
    })
}

/// Takes HMX from the calling thread.
pub(super) fn unlock_hmx(id: u32) {
    if let Ok(unlock) = import!(compute_resource_hmx_unlock) {
        // SAFETY: the call takes no pointer.
        unsafe { unlock(id) };
    }
}
