//! The one thread that calls FastRPC for a session.
//!
//! FastRPC has no timeout, so the thread that wants an answer watches the clock instead. It also
//! keeps a DSP thread for each thread that calls it, so this one lasts as long as the session.

use std::sync::mpsc::{self, Sender};
use std::time::Duration;
use std::{io, thread};

use super::library::Library;

type Job = Box<dyn FnOnce(&Library) + Send>;

pub(super) struct Caller(Sender<Job>);

impl Caller {
    pub(super) fn start(library: Library) -> io::Result<Self> {
        let (sender, jobs) = mpsc::channel::<Job>();
        let serve = move || jobs.into_iter().for_each(|job| job(&library));
        thread::Builder::new().name("fastrpc".into()).spawn(serve)?;
        Ok(Self(sender))
    }

    /// What `call` returns, unless it takes longer than `patience`.
    pub(super) fn call<T: Send + 'static>(
        &self,
        patience: Duration,
        call: impl FnOnce(&Library) -> T + Send + 'static,
    ) -> Option<T> {
        let (sender, answer) = mpsc::channel();
        self.0
            .send(Box::new(move |library| drop(sender.send(call(library)))))
            .ok()?;
        answer.recv_timeout(patience).ok()
    }
}
