//! The DSP itself: QuRT and HAP under the dispatcher, and FastRPC's entry above it.

#![allow(unsafe_code)]

mod compute;
#[cfg(feature = "qemu")]
mod emulated;
mod entry;
mod imports;
mod mapper;
mod power;
mod threads;

use core::arch::asm;
use core::ptr::{self, NonNull};

use heterovdiff_layout::message::{Counters, Map};

use self::compute::Compute;
use self::imports::{granted, import};
use self::mapper::Hap;
use self::power::Power;
use self::threads::ThreadPool;
use crate::{Crash, Failure, Mapper, Platform, Resources, Task};

/// The one value of this type lies in `entry`.
struct Dsp {
    /// The thread pool ends before its power does.
    running: Option<(ThreadPool, Power)>,
}

// SAFETY: `HAP_mmap_get` pins the mapping until `HAP_mmap_put`. The host states its true length, and
// leaves it alone during a call.
unsafe impl Platform for Dsp {
    fn start(&mut self, most_threads: u32) -> Result<Resources, Failure> {
        self.running = None;
        import!(HAP_mmap)?;
        import!(HAP_munmap)?;
        import!(HAP_mmap_get)?;
        import!(HAP_mmap_put)?;
        self.clean_caches()?;
        let power = Power::vote()?;
        let compute = Compute::acquire()?;
        let vtcm_bytes = compute.vtcm.len() as u32;
        // SAFETY: only this value holds a thread pool, and it has just dropped any.
        let mut pool = unsafe { ThreadPool::start(compute, most_threads)? };
        // A refused HMX lock should fail the start, not the first block.
        pool.lead(&mut |_, _| ())?;
        let resources = Resources {
            threads: pool.count(),
            vtcm_bytes,
            refused_votes: power.refused,
        };
        self.running = Some((pool, power));
        Ok(resources)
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
        let (pool, _) = self
            .running
            .as_mut()
            .ok_or(Failure::Withheld("threads", 0))?;
        pool.lead(task)
    }

    fn crashed(&self) -> Option<Crash> {
        self.running.as_ref().and_then(|_| threads::crashed())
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
