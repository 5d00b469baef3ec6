//! Power and clock votes. Locking HMX before it has power resets the DSP.

use core::ffi::c_void;

use hexagon_sdk_sys::*;

use super::chip_version;
use super::imports::{granted, import};
use crate::Failure;

/// The longest that the DSP may take to wake, in microseconds.
const WAKE_LATENCY: u32 = 40;
/// The latency that sets no limit.
const ANY_LATENCY: u32 = 65_535;

/// Its address names this library to the power manager.
static CLIENT: u8 = 0;

type Payload = HAP_power_request_t__bindgen_ty_1;

/// The votes, which are withdrawn on drop.
pub(super) struct Power {
    /// Bit `n` is set if the optional vote of type `n` was refused.
    pub(super) refused: u32,
}

impl Power {
    pub(super) fn vote() -> Result<Self, Failure> {
        let mut power = Self { refused: 0 };
        power.ask(HAP_power_set_apptype, |to| {
            to.apptype = HAP_POWER_COMPUTE_CLIENT_CLASS as u8
        })?;
        power.ask(HAP_power_set_DCVS_v3, |to| to.dcvs_v3 = top_clocks())?;
        let on = HAP_power_hvx_payload { power_up: 1 };
        power.ask(HAP_power_set_HVX, |to| to.hvx = on)?;
        granted("power for HMX", send(HAP_power_set_HMX, |to| to.hmx = on)?)?;
        // Every build sends this, since it may run on a later chip. HMX has its own clock only from
        // V75 on, so an earlier chip loses nothing by refusing.
        power.ask(HAP_power_set_HMX_v2, |to| to.hmx_v2 = top_hmx_clock())?;
        if chip_version() < 75 {
            power.refused &= !(1 << HAP_power_set_HMX_v2);
        }
        Ok(power)
    }

    /// A vote without which the DSP is only slower.
    fn ask(&mut self, kind: u32, fill: impl FnOnce(&mut Payload)) -> Result<(), Failure> {
        self.refused |= u32::from(send(kind, fill)? != 0) << kind;
        Ok(())
    }
}

impl Drop for Power {
    fn drop(&mut self) {
        // Not every image can destroy a client, so the votes are undone first, as MNN does.
        let off = HAP_power_hvx_payload { power_up: 0 };
        let hmx_off = HAP_power_hmx_payload_v2 {
            set_power: 1,
            power_up: 0,
            ..Default::default()
        };
        // A chip before V75 refuses this, as it did the clock vote.
        let _ = send(HAP_power_set_HMX_v2, |to| to.hmx_v2 = hmx_off);
        let _ = send(HAP_power_set_HMX, |to| to.hmx = off);
        let _ = send(HAP_power_set_HVX, |to| to.hvx = off);
        let _ = send(HAP_power_set_DCVS_v3, |to| to.dcvs_v3 = usual_clocks());
        if let Ok(destroy) = import!(HAP_power_destroy_client) {
            // SAFETY: the client is only a name.
            unsafe { destroy(client()) };
        }
    }
}

fn client() -> *mut c_void {
    (&raw const CLIENT).cast_mut().cast()
}

fn send(kind: u32, fill: impl FnOnce(&mut Payload)) -> Result<i32, Failure> {
    let mut request = HAP_power_request_t {
        type_: kind as u8,
        ..Default::default()
    };
    fill(&mut request.payload1);
    // From V79 on, the bus stays below its top corners unless the vote is marked.
    if kind == HAP_power_set_DCVS_v3
        && let Ok(mark) = import!(sysmon_set_dcvs_v3_protected_bus_corners)
    {
        // SAFETY: the request is whole. It is left as it was by a chip that has no such corners.
        unsafe { mark(&raw mut request, 1) };
    }
    // SAFETY: the request is whole and outlives the call.
    Ok(unsafe { import!(HAP_power_set)?(client(), &raw mut request) })
}

fn top_clocks() -> HAP_power_dcvs_v3_payload {
    let top = HAP_DCVS_VCORNER_MAX as u8;
    let corners = HAP_core_params_t {
        target_corner: top,
        min_corner: top,
        max_corner: top,
        ..Default::default()
    };
    HAP_power_dcvs_v3_payload {
        set_dcvs_enable: 1,
        dcvs_enable: 0,
        dcvs_option: HAP_DCVS_V2_PERFORMANCE_MODE as u8,
        set_latency: 1,
        latency: WAKE_LATENCY,
        set_core_params: 1,
        core_params: corners,
        set_bus_params: 1,
        bus_params: corners,
        set_sleep_disable: 1,
        sleep_disable: 1,
        ..Default::default()
    }
}

/// No corner, and the system's own scaling and sleep.
fn usual_clocks() -> HAP_power_dcvs_v3_payload {
    HAP_power_dcvs_v3_payload {
        dcvs_enable: 1,
        dcvs_option: HAP_DCVS_V2_POWER_SAVER_MODE as u8,
        latency: ANY_LATENCY,
        core_params: HAP_core_params_t::default(),
        bus_params: HAP_core_params_t::default(),
        sleep_disable: 0,
        ..top_clocks()
    }
}

fn top_hmx_clock() -> HAP_power_hmx_payload_v2 {
    let top = HAP_DCVS_EXP_VCORNER_MAX as u16;
    HAP_power_hmx_payload_v2 {
        set_clock: 1,
        target_corner: top,
        min_corner: top,
        max_corner: top,
        ..Default::default()
    }
}
