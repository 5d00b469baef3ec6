//! Ctrl-C, SIGTERM and a lost terminal as a request to stop.

use std::sync::{
    Arc, LazyLock,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use heterovdiff::host::{Monitor, stream::Observer};
use signal_hook::{
    consts::{SIGHUP, SIGINT, SIGTERM},
    flag,
};

static INTERRUPTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);
/// Whether the next signal ends the process at once.
static IS_FATAL: LazyLock<Arc<AtomicBool>> = LazyLock::new(|| Arc::new(true.into()));
/// A lost terminal often sends two hang-ups, so the second means no more than the first.
static HANG_UP_IS_FATAL: LazyLock<Arc<AtomicBool>> = LazyLock::new(|| Arc::new(true.into()));

/// Installs the handlers, which change nothing until [`catch`]. This must come before any OpenCL
/// driver loads: LLVM's own handler ends the process unless it finds an older one to pass on to.
pub fn install() -> anyhow::Result<()> {
    for signal in [SIGINT, SIGTERM] {
        flag::register_conditional_default(signal, Arc::clone(&IS_FATAL))?;
        flag::register(signal, Arc::clone(&INTERRUPTED))?;
        flag::register(signal, Arc::clone(&IS_FATAL))?;
    }
    if !hang_up_is_ignored() {
        flag::register_conditional_default(SIGHUP, Arc::clone(&HANG_UP_IS_FATAL))?;
        flag::register(SIGHUP, Arc::clone(&INTERRUPTED))?;
    }
    Ok(())
}

/// As under `nohup`.
fn hang_up_is_ignored() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let mask = mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok());
    mask.is_none_or(|mask| mask >> (SIGHUP - 1) & 1 == 1)
}

/// From now on the first signal only sets [`is_interrupted`], and a second ends the process.
pub fn catch() {
    IS_FATAL.store(is_interrupted(), Relaxed);
    HANG_UP_IS_FATAL.store(false, Relaxed);
}

/// Undoes [`catch`].
pub fn release() {
    IS_FATAL.store(true, Relaxed);
    HANG_UP_IS_FATAL.store(true, Relaxed);
}

/// Whether a signal has come.
pub fn is_interrupted() -> bool {
    INTERRUPTED.load(Relaxed)
}

/// Stops when the user asks, and hears nothing.
pub struct Interruptible;

impl Observer for Interruptible {
    fn is_cancelled(&self) -> bool {
        is_interrupted()
    }
}

impl Monitor for Interruptible {
    fn is_cancelled(&self) -> bool {
        is_interrupted()
    }
}
