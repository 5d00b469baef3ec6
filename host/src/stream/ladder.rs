//! Finds how much work to give the GPU by trying it.
//!
//! Under a power budget the engines slow each other, so their rates balance at a cut that may be
//! far slower than none. Only the period tells. The ladder's rungs are shares of the GPU's balanced
//! work, from none to all. The stream stays on the fastest, its home, and tries those beside it.
//! The more a trial loses, the longer until it is repeated, so that trials take a fixed share of
//! the time.

/// The rung of the balanced plan.
pub(super) const TOP: usize = 4;
/// The videos that a rung waits for each share of the period that it lost: one for 0.5%.
const WAIT_FOR_LOSS: f64 = 200.0;
const SHORTEST_WAIT: f64 = 3.0;
pub(super) const LONGEST_WAIT: f64 = 40.0;
/// Periods within this ratio may differ by noise alone.
const NOISE: f64 = 1.04;
/// Periods beyond this ratio, on one rung, come of a change in the phone.
const SURPRISE: f64 = 1.12;

#[derive(Clone, Copy)]
struct Known {
    period: f64,
    /// Videos since it was measured.
    age: f64,
}

pub(super) struct Ladder {
    pub(super) rung: usize,
    previous: usize,
    home: usize,
    known: [Option<Known>; TOP + 1],
}

impl Ladder {
    pub(super) fn new(rung: usize) -> Self {
        Self {
            rung,
            previous: rung,
            home: rung,
            known: [None; TOP + 1],
        }
    }

    /// The videos since the bottom rung was measured, if it was.
    pub(super) fn bottom_age(&self) -> Option<f64> {
        self.known[0].map(|known| known.age)
    }

    /// Takes the period on the current rung, and chooses that of the next of the `left` videos.
    pub(super) fn step(&mut self, period: f64, may_leave_top: bool, left: usize) {
        for known in self.known.iter_mut().flatten() {
            known.age += 1.0;
        }
        let previous = std::mem::replace(&mut self.previous, self.rung);
        // Heat that is saved shows only in the next period, so a trial below home lasts two.
        // So does heat that is stored, so a climb past the first rung lasts two unless it has lost.
        let may_win = self.known[self.home].is_some_and(|home| period < home.period * NOISE);
        if self.rung < previous.min(self.home) || self.rung > previous.max(1) && may_win {
            return;
        }
        let period = self.learn(period);
        let at_home = self.known[self.home].map_or(period, |known| known.period);
        if period <= at_home {
            self.home = self.rung;
        }
        let best = period.min(at_home);
        let is_due = |&rung: &usize| {
            let has_waited = |known: Known| {
                let wait = SHORTEST_WAIT + WAIT_FOR_LOSS * (known.period / best - 1.0);
                // Near the stream's end, too few videos are left to repay a trial.
                wait.min(LONGEST_WAIT) <= known.age.min(2.0 * left as f64)
            };
            (self.known.get(rung)).is_some_and(|known| known.is_none_or(has_waited))
        };
        // One rung gains about as much as noise hides, so only a clear loss ends a climb at the first.
        let onwards = (self.rung > previous && period < best * NOISE).then_some(self.rung + 1);
        let below = (self.home.checked_sub(1)).filter(|_| self.home < TOP || may_leave_top);
        let mut trials = [onwards, below, Some(self.home + 1)].into_iter().flatten();
        self.rung = trials.find(is_due).unwrap_or(self.home);
    }

    /// Returns the current rung's period, smoothed.
    fn learn(&mut self, period: f64) -> f64 {
        let before = self.known[self.rung].map_or(period, |known| known.period);
        let is_surprise = (period / before).max(before / period) > SURPRISE;
        // Beside a faster home the higher rungs would look worse, though they may now pay.
        if is_surprise && period < before && self.rung == self.home {
            self.known[self.home + 1..].fill(None);
        }
        let period = if is_surprise {
            period
        } else {
            period.midpoint(before)
        };
        self.known[self.rung] = Some(Known { period, age: 0.0 });
        period
    }
}
