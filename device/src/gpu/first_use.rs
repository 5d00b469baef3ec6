//! What must hold before a process uses OpenCL, whose drivers would hang or abort.

use std::sync::{OnceLock, RwLock};
use std::{env, fs, io, thread};

use rustix::process::{Resource, getrlimit};

use crate::fork::{self, Owner};
use crate::{Engine, Error, Result};

/// The stack of a thread that C starts, under the usual `ulimit -s`.
const STACK_BYTES: usize = 8 << 20;
/// It takes that limit as its largest buffer, which OpenCL demands be this large.
const POCL_LEAST_DATA: u64 = 128 << 20;
/// By default it starts a thread for each core.
const POCL_THREADS: &str = "POCL_MAX_PTHREAD_COUNT";

/// Refuses a forked child of a process that has used OpenCL.
pub(super) fn claim() -> Result<()> {
    static OWNER: Owner = Owner::nobody();
    OWNER.claim();
    match OWNER.is_ancestor() {
        true => Err(Error::unavailable(Engine::Gpu, fork::refusal("OpenCL"))),
        false => Ok(()),
    }
}

/// Likewise, and refuses under limits at which PoCL would abort as it lists its devices.
pub(super) fn before_listing() -> Result<()> {
    static PASSED: OnceLock<()> = OnceLock::new();
    claim()?;
    if PASSED.get().is_none() && has_pocl() {
        let data = getrlimit(Resource::Data).current;
        if data.is_some_and(|bytes| bytes < POCL_LEAST_DATA) {
            let reason = format!("PoCL needs a `ulimit -d` of {} MiB", POCL_LEAST_DATA >> 20);
            return Err(Error::unavailable(Engine::Gpu, reason));
        }
        let named = env::var(POCL_THREADS).ok().and_then(|n| n.parse().ok());
        let count = named.unwrap_or_else(|| thread::available_parallelism().map_or(1, usize::from));
        try_threads(count).map_err(|cause| {
            let reason = format!("cannot start PoCL's {count} threads ({POCL_THREADS}): {cause}");
            Error::unavailable(Engine::Gpu, reason)
        })?;
    }
    PASSED.get_or_init(|| ());
    Ok(())
}

fn has_pocl() -> bool {
    let vendors = env::var_os("OCL_ICD_VENDORS").unwrap_or("/etc/OpenCL/vendors".into());
    let mut drivers = fs::read_dir(vendors).into_iter().flatten().flatten();
    drivers.any(|driver| driver.file_name() == "pocl.icd")
}

/// Has `count` more threads alive at once, and ends them.
fn try_threads(count: usize) -> io::Result<()> {
    let gate = RwLock::new(());
    thread::scope(|scope| {
        let closed = gate.write();
        let mut started = Vec::new();
        let outcome = (0..count).try_for_each(|_| {
            let thread = thread::Builder::new().stack_size(STACK_BYTES);
            started.push(thread.spawn_scoped(scope, || drop(gate.read()))?);
            Ok(())
        });
        drop(closed);
        // The scope's own wait would end before the threads do.
        started.into_iter().for_each(|thread| drop(thread.join()));
        outcome
    })
}
