//! Cuts dispatches into slices that a watchdog will not kill.

use std::time::Duration;

use crate::{Dispatch, Traffic};

/// What a slice aims for, which leaves room under 50 ms for a device that slows as it warms.
pub(super) const TARGET: Duration = Duration::from_millis(36);
/// Until something is measured, a device is taken to reach this share of an Adreno 830's rates.
const CAUTION: f64 = 0.03;
/// A slice is at most this many times the last measured, in case that was too short to time well.
const GROWTH: usize = 16;
/// FP32 is taken to need so many times INT8's time. An Adreno 830's peaks are 3.1 apart.
const FLOAT_SLOWDOWN: f64 = 5.0;
/// A slice that usually finds nothing to do is expected to take this share of its worst time. Expecting more
/// would leave the device idle between such slices, and expecting none would make a cancellation late.
const USUAL_SHARE: f64 = 1.0 / 16.0;

/// How long one kind of dispatch takes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Pace {
    /// What slices are sized by.
    seconds_per_group: f64,
    /// The share of that which they are expected to take.
    usual_share: f64,
    /// The work-groups of the measured slice.
    measured: Option<usize>,
}

impl Pace {
    pub fn guess(dispatch: &Dispatch) -> Self {
        let seconds = dispatch.operations as f64 / Traffic::ADRENO_OPERATIONS_PER_SECOND
            + dispatch.traffic.shared as f64 / Traffic::ADRENO_BYTES_PER_SECOND;
        Self {
            seconds_per_group: seconds / CAUTION / dispatch.groups as f64,
            usual_share: 1.0,
            measured: None,
        }
    }

    /// The worst pace of `redoing`, which repeats in FP32 what the data need of `before`, whose pace this is.
    /// Its own past times are no guide, since it usually finds nothing to do.
    pub fn of_redoing(&self, before: &Dispatch, redoing: &Dispatch) -> Self {
        let share = redoing.conditional_operations as f64 / before.operations as f64;
        let seconds = FLOAT_SLOWDOWN * share * self.seconds_per_group * before.groups as f64;
        Self {
            seconds_per_group: seconds / redoing.groups as f64,
            usual_share: USUAL_SHARE,
            measured: Some(redoing.groups),
        }
    }

    /// The work-groups of the next slice, so that the `left` ones take equal slices. A slice has at
    /// least one for each compute unit, since fewer would take as long.
    pub fn slice(&self, left: usize, compute_units: usize) -> usize {
        let fitting = (TARGET.as_secs_f64() / self.seconds_per_group) as usize;
        let most = fitting.min(self.measured.map_or(usize::MAX, |groups| GROWTH * groups));
        if left <= most {
            return left;
        }
        let rounds = left.div_ceil(compute_units);
        let slices = rounds.div_ceil((most / compute_units).max(1));
        left.min(rounds.div_ceil(slices) * compute_units)
    }

    /// Whether a slice of `groups` is unlike any measured, and should be before more are sized.
    pub fn is_unsure(&self, groups: usize) -> bool {
        self.measured.is_none_or(|measured| groups > 2 * measured)
    }

    pub fn expected(&self, groups: usize) -> Duration {
        Duration::from_secs_f64(self.usual_share * self.seconds_per_group * groups as f64)
    }

    pub fn record(&mut self, groups: usize, time: Duration) {
        *self = Self {
            seconds_per_group: time.as_secs_f64() / groups as f64,
            usual_share: 1.0,
            measured: Some(groups),
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Attention, DotProduct, Element, Kernels, Profile};

    /// The INT8 dispatch of real-size self-attention, and the one that redoes its queries.
    fn attending() -> [Dispatch; 2] {
        let kernels = Kernels::new(Profile::Desktop, DotProduct::Khronos);
        let plan = Attention::new(20_280, 20_280, 12, 128, Element::F16).plan(&kernels);
        plan.unwrap().dispatches().last_chunk().unwrap().clone()
    }

    /// Runs real-size self-attention on a made-up device of 12 units. Returns each slice's time.
    fn simulate(pace: &mut Option<Pace>, operations_per_second: f64) -> Vec<Duration> {
        let [dispatch, _] = &attending();
        let pace = pace.get_or_insert(Pace::guess(dispatch));
        let round =
            12.0 * dispatch.operations as f64 / dispatch.groups as f64 / operations_per_second;
        let (mut left, mut times) = (dispatch.groups, Vec::new());
        while left > 0 {
            let groups = pace.slice(left, 12);
            let time = Duration::from_secs_f64(round * groups.div_ceil(12) as f64);
            pace.record(groups, time);
            times.push(time);
            left -= groups;
        }
        times
    }

    #[test]
    fn slices_stay_under_50_ms_without_being_needlessly_short() {
        for rate in [0.3e12, 1e12, 8.78e12, 100e12] {
            let mut pace = None;
            let (first, second) = (simulate(&mut pace, rate), simulate(&mut pace, rate));
            let longest = first.iter().chain(&second).max().unwrap();
            assert!(*longest < Duration::from_millis(50), "{rate}: {longest:?}");
            let mean = second.iter().sum::<Duration>() / second.len() as u32;
            assert!(mean > TARGET / 3, "{rate}: {mean:?}");
        }
    }

    #[test]
    fn slices_stay_under_50_ms_if_every_query_is_redone() {
        let [before, redoing] = attending();
        for rate in [1e12, 8.78e12, 100e12] {
            let mut pace = None;
            simulate(&mut pace, rate);
            let pace = pace.unwrap().of_redoing(&before, &redoing);
            let share = pace.slice(redoing.groups, 12) as f64 / redoing.groups as f64;
            let seconds = share * redoing.conditional_operations as f64 / (rate / 4.0);
            assert!((0.01..0.05).contains(&seconds), "{rate}: {seconds}");
        }
    }

    #[test]
    fn slices_shrink_when_the_device_slows() {
        let mut pace = None;
        simulate(&mut pace, 4e12);
        assert!(
            simulate(&mut pace, 1e12)[1..]
                .iter()
                .all(|time| *time <= TARGET)
        );
    }
}
