//! Why a request failed, and whether to make it again.

use std::fmt::Display;
use std::thread;
use std::time::{Duration, Instant};

use super::console::notice;
use super::settings::DEFAULT_TIMEOUT;

/// With the default time-out, the pauses between so many add up to 16 s.
const MAX_FAILURES: u32 = 7;
/// The Hub counts requests in windows of five minutes.
const MAX_WAIT: Duration = Duration::from_secs(310);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    /// Asking again would change nothing.
    Lasting,
    /// The Hub says that it has no such thing.
    Absent,
    /// No connection could be made.
    Unreachable,
    /// The time-out passed.
    Silent,
    /// The server asks for a pause of this length.
    Busy(Duration),
    Passing,
}

pub(super) struct Failure {
    pub(super) kind: Kind,
    /// The cause, and any advice.
    pub(super) why: String,
}

impl Kind {
    pub(super) fn because(self, why: impl Display) -> Failure {
        let why = why.to_string();
        Failure { kind: self, why }
    }
}

/// How much failure to bear since the last progress.
#[derive(Clone, Copy)]
pub(super) struct Retries {
    first_pause: Duration,
    max_wait: Duration,
    max_failures: u32,
    max_silences: u32,
    deadline: Option<Instant>,
    bears_unreachable: bool,
    failures: u32,
    silences: u32,
}

impl Retries {
    pub(super) fn for_file(timeout: Duration) -> Self {
        Self {
            first_pause: timeout.min(DEFAULT_TIMEOUT) / 40,
            max_wait: MAX_WAIT,
            max_failures: MAX_FAILURES,
            max_silences: 2,
            deadline: None,
            bears_unreachable: true,
            failures: 0,
            silences: 0,
        }
    }

    /// Gives up sooner, above all where the cache can stand in. With no network, that is at once.
    /// Copies of the result share its deadline.
    pub(super) fn for_listing(timeout: Duration, is_cached: bool) -> Self {
        let retries = Self {
            deadline: is_cached.then(|| Instant::now() + timeout.max(DEFAULT_TIMEOUT)),
            max_silences: if timeout > DEFAULT_TIMEOUT { 1 } else { 2 },
            bears_unreachable: false,
            ..Self::for_file(timeout)
        };
        if is_cached { retries.few() } else { retries }
    }

    /// For an answer that we can do without.
    pub(super) fn few(mut self) -> Self {
        (self.max_failures, self.max_wait) = (3, DEFAULT_TIMEOUT);
        self
    }

    pub(super) fn time_left(&self) -> Duration {
        let until = |deadline: Instant| deadline.saturating_duration_since(Instant::now());
        self.deadline.map_or(Duration::MAX, until)
    }

    pub(super) fn note_progress(&mut self) {
        (self.failures, self.silences) = (0, 0);
    }

    /// Waits until the next try is due, or hands the failure back.
    pub(super) fn pause_after(&mut self, failure: Failure) -> Result<(), Failure> {
        let pause = self.next_pause(failure.kind);
        let Some(pause) = pause.filter(|&pause| pause < self.time_left()) else {
            return Err(failure);
        };
        if matches!(failure.kind, Kind::Busy(_)) && pause > DEFAULT_TIMEOUT / 2 {
            notice(format!("the Hub is busy; waiting {} s", pause.as_secs()));
        }
        thread::sleep(pause);
        Ok(())
    }

    fn next_pause(&mut self, kind: Kind) -> Option<Duration> {
        let backoff = self.first_pause * (1 << self.failures);
        self.failures += 1;
        self.silences += u32::from(kind == Kind::Silent);
        match kind {
            _ if self.failures >= self.max_failures || self.silences >= self.max_silences => None,
            Kind::Lasting | Kind::Absent => None,
            Kind::Unreachable => self.bears_unreachable.then_some(backoff),
            Kind::Busy(wait) => (wait <= self.max_wait).then_some(wait.max(backoff)),
            Kind::Silent | Kind::Passing => Some(backoff),
        }
    }

    /// For a request that makes no progress until it succeeds.
    pub(super) fn run<T>(mut self, request: impl Fn() -> Result<T, Failure>) -> Result<T, Failure> {
        loop {
            match request() {
                Ok(answer) => return Ok(answer),
                Err(failure) => self.pause_after(failure)?,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pauses(mut retries: Retries, kind: Kind) -> Vec<f32> {
        let pauses = std::iter::from_fn(|| retries.next_pause(kind));
        pauses.map(|pause| pause.as_secs_f32()).collect()
    }

    #[test]
    fn pauses_double_and_a_cache_is_not_kept_waiting() {
        let file = Retries::for_file(DEFAULT_TIMEOUT);
        let listing = |is_cached| Retries::for_listing(DEFAULT_TIMEOUT, is_cached);
        let minute = Kind::Busy(Duration::from_secs(60));
        assert_eq!(pauses(file, Kind::Unreachable), [0.25, 0.5, 1., 2., 4., 8.]);
        assert_eq!(pauses(file, Kind::Silent), [0.25]);
        assert_eq!(pauses(listing(false), minute), [60.; 6]);
        assert_eq!(pauses(listing(true), Kind::Passing), [0.25, 0.5]);
        assert!(pauses(listing(true), minute).is_empty());
        assert!(pauses(listing(true), Kind::Unreachable).is_empty());
    }
}
