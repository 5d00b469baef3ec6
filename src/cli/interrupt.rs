//! Ctrl-C, SIGTERM and a lost terminal as a request to stop, and no partial file after any signal.

use std::{
    ffi::c_int,
    fs,
    sync::{
        Arc, LazyLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
};

use heterovdiff::host::{Monitor, stream::Observer};
use signal_hook::{consts::signal::*, flag, iterator::Signals, low_level};

/// Signals that cannot be caught, that mean a crash, or that do not end a process.
const LEFT_ALONE: [c_int; 15] = [
    SIGKILL, SIGSTOP, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP, SIGCHLD, SIGCONT, SIGTSTP,
    SIGTTIN, SIGTTOU, SIGURG, SIGWINCH,
];
/// Android has its own uses for the real-time signals.
const LAST_SIGNAL: c_int = if cfg!(target_os = "android") { 31 } else { 64 };
const STACK_BYTES: usize = 256 << 10;

static INTERRUPTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);
/// Whether the next signal ends the process at once.
static IS_FATAL: LazyLock<Arc<AtomicBool>> = LazyLock::new(|| Arc::new(true.into()));
/// A lost terminal often sends two hang-ups, so the second means no more than the first.
static HANG_UP_IS_FATAL: LazyLock<Arc<AtomicBool>> = LazyLock::new(|| Arc::new(true.into()));

/// Installs the handlers. Until [`catch`] each signal still ends the process, once its partial files
/// are gone. This must come before any OpenCL driver loads: LLVM's own handler ends the process
/// unless it finds an older one to pass on to.
pub fn install() -> anyhow::Result<()> {
    // A write beyond `ulimit -f` then fails like one to a full disk.
    flag::register(SIGXFSZ, Arc::default())?;
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let [is_ignored, is_caught] = ["SigIgn:", "SigCgt:"].map(|key| {
        let mask = status.lines().find_map(|line| line.strip_prefix(key));
        let mask = mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok());
        move |signal: c_int| mask.is_none_or(|mask| mask >> (signal - 1) & 1 == 1)
    });
    let mut requests = vec![SIGINT, SIGTERM];
    // `nohup` ignores it.
    requests.extend(Some(SIGHUP).filter(|&signal| !is_ignored(signal)));

    // A handler may not remove files, so a thread does.
    let signals = Signals::new([0; 0])?;
    let handle = signals.handle();
    let thread = thread::Builder::new().name("signals".into());
    let watcher = thread.stack_size(STACK_BYTES).spawn(|| watch(signals));
    for &signal in &requests {
        flag::register(signal, Arc::clone(&INTERRUPTED))?;
        if watcher.is_ok() {
            handle.add_signal(signal)?;
        } else if signal == SIGHUP {
            flag::register_conditional_default(signal, Arc::clone(&HANG_UP_IS_FATAL))?;
        } else {
            flag::register_conditional_default(signal, Arc::clone(&IS_FATAL))?;
            flag::register(signal, Arc::clone(&IS_FATAL))?;
        }
    }
    for signal in (1..=LAST_SIGNAL).filter(|signal| !LEFT_ALONE.contains(signal)) {
        if watcher.is_ok() && !is_ignored(signal) && !is_caught(signal) {
            // The C library keeps a few for itself.
            let _ = handle.add_signal(signal);
        }
    }
    Ok(())
}

fn watch(mut signals: Signals) {
    for signal in &mut signals {
        let is_fatal = match signal {
            SIGINT | SIGTERM => IS_FATAL.swap(true, Relaxed),
            SIGHUP => HANG_UP_IS_FATAL.load(Relaxed),
            _ => true,
        };
        if is_fatal {
            heterovdiff_files::discard_partials();
            // It knows only the common signals.
            let _ = low_level::emulate_default_handler(signal);
            low_level::exit(128 + signal);
        }
    }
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
