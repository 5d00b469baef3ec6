//! Makes glibc's `malloc` frugal in a process whose memory is limited.

#![allow(unsafe_code)]

use std::ffi::c_int;

use rustix::process::{Resource, getrlimit};
use rustix::system::sysinfo;

/// From glibc's `malloc.h`.
const M_ARENA_MAX: c_int = -8;
const M_MMAP_THRESHOLD: c_int = -3;
/// Where the threshold starts. Left alone, it rises to the largest block that has been freed.
const MAPPED_FROM: c_int = 128 << 10;
/// More than the addresses that take no memory: mapped checkpoints, and the threads' reserves.
const UNTOUCHED: u64 = 64 << 30;

unsafe extern "C" {
    fn mallopt(parameter: c_int, value: c_int) -> c_int;
}

/// Makes the memory that a job takes predictable, so that its rehearsal holds. By default each
/// thread's heap reserves 64 MiB of addresses if it can, so that a job may pass under one
/// `ulimit -v` and abort under a higher one. And the products' aligned blocks leave holes in a
/// heap, which count against either limit. It costs page faults, so a limit that the machine's
/// memory could never reach is ignored.
pub fn economise_if_limited() {
    let machine = sysinfo();
    let memory = (machine.totalram + machine.totalswap) as u64 * u64::from(machine.mem_unit);
    let limits = [Resource::As, Resource::Data].map(|resource| getrlimit(resource).current);
    if (limits.into_iter().flatten()).any(|limit| limit < memory + UNTOUCHED) {
        // SAFETY: the calls take no pointer, and no other thread has started.
        unsafe {
            mallopt(M_ARENA_MAX, 1);
            mallopt(M_MMAP_THRESHOLD, MAPPED_FROM);
        }
    }
}
