//! Waits for a device that may have frozen.
//!
//! OpenCL's waits have no limit. So a thread of ours makes them, while the one that wants the
//! answer watches the clock. The device has its next slice by then, so the detour does not idle it.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{mem, process, ptr};

use opencl3::{command_queue as queue, context::context, event};

use super::Launcher;
use super::error::{During, Error, Result};
use super::handle::Handle;

const POLL: Duration = Duration::from_millis(20);

type Call = Box<dyn FnOnce() + Send>;
type Cancelled = *const dyn Fn() -> bool;

thread_local! {
    /// That of the innermost [`cancellable`].
    static CANCELLED: Cell<Option<Cancelled>> = const { Cell::new(None) };
}

/// Runs `work`, during which `cancelled` ends this thread's wait for any device that seems frozen.
/// That reaches the waits of a decoder and of the tuner, which take no such argument.
pub fn cancellable<T>(cancelled: &dyn Fn() -> bool, work: impl FnOnce() -> T) -> T {
    struct Restore(Option<Cancelled>);
    impl Drop for Restore {
        fn drop(&mut self) {
            CANCELLED.set(self.0);
        }
    }
    let outer = Restore(CANCELLED.get());
    let either = || cancelled() || ask(outer.0);
    // SAFETY: this changes only the lifetime, and `outer` takes the pointer back before that ends.
    let either = unsafe { mem::transmute::<&dyn Fn() -> bool, Cancelled>(&either) };
    CANCELLED.set(Some(either));
    work()
}

fn ask(cancelled: Option<Cancelled>) -> bool {
    // SAFETY: it came from `CANCELLED`, in a call of `cancellable` that has not returned.
    cancelled.is_some_and(|cancelled| unsafe { (*cancelled)() })
}

/// The thread that waits, and its limits.
pub(super) struct Waiter {
    running: Mutex<Option<Running>>,
    patience: Duration,
    /// A wait that has lasted this long may be cancelled. A shorter one is only a slice at work.
    grace: Duration,
    is_frozen: AtomicBool,
    /// A wait was cancelled, so the queue may not be idle.
    is_stalled: AtomicBool,
}

struct Running {
    calls: Sender<Call>,
    thread: JoinHandle<()>,
    process: u32,
}

impl Waiter {
    fn send(&self, call: impl FnOnce() + Send + 'static) {
        let running = self.running.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(Running { calls, .. }) = &*running {
            let _ = calls.send(Box::new(call));
        }
    }

    fn call<T: Send + 'static>(&self, call: impl FnOnce() -> T + Send + 'static) -> Result<T> {
        let (answer, answers) = mpsc::sync_channel(1);
        self.send(move || _ = answer.send(call()));
        // Polls are counted, since the clock would also count the time of a suspended process.
        let mut waited = Duration::ZERO;
        loop {
            match answers.recv_timeout(POLL) {
                Ok(answer) => return Ok(answer),
                Err(RecvTimeoutError::Timeout) if waited < self.patience => waited += POLL,
                Err(_) => return Err(Error::Frozen),
            }
            if waited >= self.grace && !thread::panicking() && ask(CANCELLED.get()) {
                return answers.try_recv().map_err(|_| Error::Cancelled);
            }
        }
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        let running = self.running.get_mut();
        let running = running.unwrap_or_else(PoisonError::into_inner).take();
        // A forked child has no such thread.
        match running {
            Some(running) if running.process == process::id() => {
                drop(running.calls);
                let may_hang = *self.is_frozen.get_mut() || *self.is_stalled.get_mut();
                if may_hang {
                    thread::sleep(5 * POLL);
                }
                if !may_hang || running.thread.is_finished() {
                    let _ = running.thread.join();
                }
            }
            running => mem::forget(running),
        }
    }
}

impl Launcher {
    /// Gives up on the device for good when a wait for its kernels has lasted `patience`. A wait that
    /// has lasted `grace` may be [cancelled](cancellable), and the device is then refused until
    /// [`resume`](Self::resume). Either way its queue is not idle: imported pages must
    /// [stay mapped](Self::drop_when_idle), and the writable ones may still change.
    #[doc(hidden)]
    pub fn with_patience(mut self, patience: Duration, grace: Duration) -> std::io::Result<Self> {
        let (calls, called) = mpsc::channel::<Call>();
        let serve = move || called.into_iter().for_each(|call| call());
        let running = Running {
            calls,
            thread: thread::Builder::new().name("opencl".into()).spawn(serve)?,
            process: process::id(),
        };
        self.waiter = Some(Waiter {
            running: Mutex::new(Some(running)),
            patience,
            grace,
            is_frozen: false.into(),
            is_stalled: false.into(),
        });
        Ok(self)
    }

    /// Refuses a device that has been given up on, or whose last wait was cancelled.
    #[doc(hidden)]
    pub fn check_not_frozen(&self) -> Result<()> {
        match &self.waiter {
            Some(waiter) if waiter.is_frozen.load(Relaxed) => Err(Error::Frozen),
            Some(waiter) if waiter.is_stalled.load(Relaxed) => Err(Error::Cancelled),
            _ => Ok(()),
        }
    }

    /// Waits for the work that a cancelled wait left in the queue. If this wait fails too, the device
    /// stays refused.
    #[doc(hidden)]
    pub fn resume(&mut self) {
        if (self.waiter.as_mut()).is_some_and(|waiter| mem::take(waiter.is_stalled.get_mut())) {
            let _ = self.finish();
        }
    }

    /// Keeps `used` until the queue of a refused device is idle, which may be never.
    #[doc(hidden)]
    pub fn drop_when_idle(&self, used: impl Send + 'static) {
        let Some(waiter) = &self.waiter else { return };
        // SAFETY: both are valid, and the new references are handed on. They let the launcher go
        // first, since releasing the last would wait for the device.
        let (queue, context) = unsafe {
            let _ = queue::retain_command_queue(self.queue.raw());
            let _ = context::retain_context(self.context.raw());
            let queue = Handle::new(self.queue.raw(), Handle::QUEUE);
            (queue, Handle::new(self.context.raw(), Handle::CONTEXT))
        };
        waiter.send(move || {
            let _ = queue::finish(queue.raw());
            drop((used, queue, context));
        });
    }

    /// Waits for `events`.
    pub(super) fn wait_for(&self, events: Vec<Arc<Handle>>, action: &'static str) -> Result<()> {
        self.wait(action, move || {
            event::wait_for_events(&Vec::from_iter(events.iter().map(|one| one.raw())))
        })
    }

    /// Waits until the queue is idle.
    pub(super) fn finish(&self) -> Result<()> {
        let queue = self.queue.raw().expose_provenance();
        self.wait("finish the queue", move || {
            queue::finish(ptr::with_exposed_provenance_mut(queue))
        })
    }

    fn wait(
        &self,
        action: &'static str,
        call: impl FnOnce() -> Result<(), i32> + Send + 'static,
    ) -> Result<()> {
        self.check_not_frozen()?;
        let Some(waiter) = &self.waiter else {
            return call().during(action);
        };
        let answer = waiter.call(call).inspect_err(|error| {
            match error {
                Error::Cancelled => waiter.is_stalled.store(true, Relaxed),
                _ => waiter.is_frozen.store(true, Relaxed),
            }
            // The thread still uses the queue.
            self.drop_when_idle(());
        });
        answer?.during(action)
    }
}
