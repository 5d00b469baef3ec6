//! Ctrl-C and SIGTERM as a request to stop.

use std::sync::{
    Arc, LazyLock,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use heterovdiff::host::{Monitor, stream::Observer};
use signal_hook::{
    consts::{SIGINT, SIGTERM},
    flag,
};

static INTERRUPTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// From now on the first signal only sets [`is_interrupted`], and a second ends the process.
pub fn catch() -> anyhow::Result<()> {
    static IS_CAUGHT: AtomicBool = AtomicBool::new(false);
    if IS_CAUGHT.swap(true, Relaxed) {
        return Ok(());
    }
    for signal in [SIGINT, SIGTERM] {
        flag::register_conditional_default(signal, Arc::clone(&INTERRUPTED))?;
        flag::register(signal, Arc::clone(&INTERRUPTED))?;
    }
    Ok(())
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
