//! The DSP itself: QuRT and HAP under the dispatcher, and FastRPC's entry above it.

#![allow(unsafe_code)]

mod compute;
#[cfg(feature = "qemu")]
mod emulated;
mod entry;
mod futex;
mod imports;
mod mapper;
mod power;
mod threads;

use core::arch::asm;
use core::ptr::{self, NonNull};

use heterovdiff_layout::message::{Counters, Map};

use self::imports::{granted, import};
use self::mapper::Hap;
use self::power::Power;
use self::threads::ThreadPool;
use crate::sharing::Patience;
use crate::{Crash, Failure, Mapper, Platform, Resources, Task};

/// The one value of this type lies in `entry`.
struct Dsp {
    pool: Option<ThreadPool>,
    /// Absent while the session is released.
    power: Option<Power>,
}

impl Dsp {
    const STOPPED: Self = Self {
        pool: None,
        power: None,
    };

    fn stop(&mut self) {
        self.release();
        self.pool = None;
    }
}

/// The chip's Hexagon version, such as 79. A chip that does not tell is taken to be the build's.
pub(crate) fn chip_version() -> u32 {
    let mut word = 0;
    // SAFETY: the word is a live local.
    if import!(qurt_sysenv_get_arch_version).is_ok_and(|ask| unsafe { ask(&raw mut word) } == 0) {
        return (word >> 4 & 0xF) * 10 + (word & 0xF);
    }
    cfg_select! {
        target_feature = "hvxv79" => 79,
        target_feature = "hvxv75" => 75,
        _ => 73,
    }
}

// SAFETY: `HAP_mmap_get` pins the mapping until `HAP_mmap_put`. The host states its true length, and
// leaves it alone during a call.
unsafe impl Platform for Dsp {
    fn start(&mut self, most_threads: u32) -> Result<Resources, Failure> {
        self.stop();
        import!(HAP_mmap)?;
        import!(HAP_munmap)?;
        import!(HAP_mmap_get)?;
        import!(HAP_mmap_put)?;
        self.clean_caches()?;
        // SAFETY: only this value holds a thread pool, and it has just dropped any.
        let pool = unsafe { ThreadPool::start(most_threads)? };
        let (threads, mut vtcm_bytes) = (self.pool.insert(pool).count(), 0);
        // What is withheld should fail the start, not the first block.
        Patience::default()
            .repeat(|_| self.lead(&mut |vtcm, _| vtcm_bytes = vtcm.len() as u32))
            .inspect_err(|_| self.stop())?;
        Ok(Resources {
            threads,
            vtcm_bytes,
            refused_votes: self.power.as_ref().map_or(0, |power| power.refused),
        })
    }

    fn map(&mut self, map: Map) -> Result<NonNull<u8>, Failure> {
        let (get, mut address) = (import!(HAP_mmap_get)?, ptr::null_mut());
        // SAFETY: the address is a live local, and the physical address is optional.
        granted("a mapping", unsafe {
            get(map.region, &raw mut address, ptr::null_mut())
        })?;
        NonNull::new(address.cast()).ok_or(Failure::Withheld("a mapping", 0))
    }

    fn unmap(&mut self, region: i32) {
        if let Ok(put) = import!(HAP_mmap_put) {
            // SAFETY: the dispatcher has forgotten the address.
            unsafe { put(region) };
        }
    }

    fn clean_caches(&mut self) -> Result<(), Failure> {
        Hap.clean(None)
    }

    fn lead(&mut self, task: &mut Task<'_>) -> Result<(), Failure> {
        let pool = self.pool.as_mut().ok_or(Failure::Withheld("threads", 0))?;
        if self.power.is_none() {
            self.power = Some(Power::vote()?);
        }
        pool.lead(task)
    }

    fn release(&mut self) {
        compute::release();
        self.power = None;
    }

    fn give_way() -> Result<(), Failure> {
        compute::give_way()
    }

    fn crashed(&self) -> Option<Crash> {
        self.pool.as_ref().and_then(|_| threads::crashed())
    }

    fn counters() -> Counters {
        let (low, high): (u32, u32);
        // SAFETY: this reads the user's cycle counter into the two named registers.
        unsafe { asm!("r1:0 = c15:14", out("r0") low, out("r1") high, options(nomem, nostack)) };
        Counters {
            cycles: u64::from(high) << 32 | u64::from(low),
            // SAFETY: the call takes no pointer.
            microseconds: import!(HAP_perf_get_time_us).map_or(0, |now| unsafe { now() }),
        }
    }
}
