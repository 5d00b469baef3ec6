//! The one thread that calls FastRPC for a session.
//!
//! FastRPC has no timeout, so the thread that wants an answer watches the clock instead. It also
//! keeps a DSP thread for each thread that calls it, so this one lasts as long as the session.

use std::io;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::library::Library;
use crate::npu::link::Watch;

/// How often a waiting thread calls its [`Watch`].
const POLL: Duration = Duration::from_millis(5);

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
        self.call_watched(patience, &mut || false, call)
    }

    /// What `call` returns, unless `watch` sees no progress for longer than `patience`.
    pub(super) fn call_watched<T: Send + 'static>(
        &self,
        patience: Duration,
        watch: Watch<'_>,
        call: impl FnOnce(&Library) -> T + Send + 'static,
    ) -> Option<T> {
        let (sender, answer) = mpsc::channel();
        let (jobs, _) = self.running.as_ref()?;
        jobs.send(Box::new(move |library| drop(sender.send(call(library)))))
            .ok()?;
        wait(&answer, patience, watch)
    }
}

fn wait<T>(answer: &Receiver<T>, patience: Duration, watch: Watch<'_>) -> Option<T> {
    // Polls are counted, since the clock would also count the time of a suspended process.
    let mut silence = Duration::ZERO;
    loop {
        match answer.recv_timeout(POLL) {
            Err(RecvTimeoutError::Timeout) if watch() => silence = Duration::ZERO,
            Err(RecvTimeoutError::Timeout) if silence < patience => silence += POLL,
            // `watch` may have taken long, and the answer come meanwhile.
            outcome => return outcome.ok().or_else(|| answer.try_recv().ok()),
        }
    }
}

#[test]
fn patience_runs_out_only_without_progress() {
    let (sender, answer) = mpsc::channel();
    assert_eq!(wait(&answer, Duration::ZERO, &mut || false), None);
    let mut looks = 0;
    let mut progress = || {
        looks += 1;
        looks < 4 || sender.send(looks).is_ok()
    };
    assert_eq!(wait(&answer, Duration::ZERO, &mut progress), Some(4));
}
