//! The one thread that calls FastRPC for a session.
//!
//! FastRPC has no timeout, so the thread that wants an answer watches the clock instead. It also
//! keeps a DSP thread for each thread that calls it, so this one lasts as long as the session.

use std::io;
use std::sync::mpsc::{self, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::library::Library;

type Job = Box<dyn FnOnce(&Library) + Send>;

pub(super) struct Caller {
    running: Option<(Sender<Job>, JoinHandle<()>)>,
}

impl Caller {
    pub(super) fn start(library: Library) -> io::Result<Self> {
        let (sender, jobs) = mpsc::channel::<Job>();
        let serve = move || jobs.into_iter().for_each(|job| job(&library));
        let thread = thread::Builder::new().name("fastrpc".into()).spawn(serve)?;
        let running = Some((sender, thread));
        Ok(Self { running })
    }

    /// Waits for the thread's end, at which FastRPC does some work of its own. It must be idle.
    pub(super) fn finish(&mut self) {
        if let Some((sender, thread)) = self.running.take() {
            drop(sender);
            let _ = thread.join();
        }
    }

    /// What `call` returns, unless it takes longer than `patience`.
    pub(super) fn call<T: Send + 'static>(
        &self,
        patience: Duration,
        call: impl FnOnce(&Library) -> T + Send + 'static,
    ) -> Option<T> {
        let (sender, answer) = mpsc::channel();
        let (jobs, _) = self.running.as_ref()?;
        jobs.send(Box::new(move |library| drop(sender.send(call(library)))))
            .ok()?;
        answer.recv_timeout(patience).ok()
    }
}
