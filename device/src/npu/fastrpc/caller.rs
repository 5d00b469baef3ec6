//! The one thread that calls FastRPC for a session.
//!
//! FastRPC has no timeout, so the thread that wants an answer watches the clock instead. It also
//! keeps a DSP thread for each thread that calls it, so this one lasts as long as the session.
//! That also makes it the one to notice that the session is idle.

use std::io;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::library::Library;
use crate::npu::link::Watch;

/// How often a waiting thread calls its [`Watch`].
const POLL: Duration = Duration::from_millis(5);

type Job<L = Library> = Box<dyn FnOnce(&L) + Send>;

enum Order<L = Library> {
    Now(Job<L>),
    /// Replaces the job that runs once no order has come for a while.
    WhenIdle(Option<Job<L>>),
}

pub(super) struct Caller {
    running: Option<(Sender<Order>, JoinHandle<()>)>,
}

impl Caller {
    pub(super) fn start(library: Library, idle: Duration) -> io::Result<Self> {
        let (sender, orders) = mpsc::channel();
        let serve = move || serve(&library, &orders, idle);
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

    /// Has `job`, in place of any earlier one, run once the thread has been idle for its time.
    pub(super) fn when_idle(&self, job: Option<Job>) {
        if let Some((orders, _)) = &self.running {
            let _ = orders.send(Order::WhenIdle(job));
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
        let (orders, _) = self.running.as_ref()?;
        let job: Job = Box::new(move |library| drop(sender.send(call(library))));
        orders.send(Order::Now(job)).ok()?;
        wait(&answer, patience, watch)
    }
}

fn serve<L>(library: &L, orders: &Receiver<Order<L>>, idle: Duration) {
    let mut pending: Option<Job<L>> = None;
    loop {
        let order = match pending {
            None => orders.recv().map_err(RecvTimeoutError::from),
            Some(_) if idle.is_zero() => Err(RecvTimeoutError::Timeout),
            Some(_) => orders.recv_timeout(idle),
        };
        match order {
            Ok(Order::Now(job)) => job(library),
            Ok(Order::WhenIdle(job)) => pending = job,
            Err(RecvTimeoutError::Timeout) => {
                pending.take().into_iter().for_each(|job| job(library))
            }
            Err(RecvTimeoutError::Disconnected) => return,
        }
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

#[test]
fn only_the_last_idle_job_runs_and_only_after_the_orders_that_wait() {
    let ((sender, orders), (log, done)) = (mpsc::channel(), mpsc::channel());
    let job = |name| -> Job<Sender<_>> { Box::new(move |log| log.send(name).unwrap()) };
    for order in [
        Order::WhenIdle(Some(job("replaced"))),
        Order::WhenIdle(Some(job("idle"))),
        Order::Now(job("call")),
    ] {
        sender.send(order).unwrap();
    }
    let thread = thread::spawn(move || serve(&log, &orders, Duration::from_millis(1)));
    assert_eq!(Vec::from_iter(done.iter().take(2)), ["call", "idle"]);
    drop(sender);
    thread.join().unwrap();
    assert_eq!(done.iter().count(), 0);
}
