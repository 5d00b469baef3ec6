//! Has the DSP time the probes of its rates.

use heterovdiff_layout::message::{Counters, Measure, Request};
use hexagon_ops::probe::Trial;

use super::Npu;
use super::link::{failed, lock};
use crate::Result;
use crate::memory::Region;

impl Npu {
    /// What each of `trials` takes, by the DSP's counters.
    ///
    /// # Errors
    /// If one is too large, or its results are wrong.
    pub fn measure(&self, trials: &[Trial]) -> Result<Vec<Counters>> {
        let bytes = trials.iter().map(Trial::memory_bytes).fold(1, usize::max);
        let times = self.measure_on(&Region::new(&*self.0.allocator, "probes", bytes)?, trials);
        self.prune();
        times
    }

    fn measure_on(&self, memory: &Region, trials: &[Trial]) -> Result<Vec<Counters>> {
        let _guard = memory.lend();
        let (link, _exclusive) = (&self.0.link, lock(&self.0.exclusive));
        let memory = link.span(memory)?;
        let word = |count: usize| count.try_into().unwrap_or(u32::MAX);
        let time = |trial: &Trial| {
            let reply = link.call(&Request::Measure(Measure {
                probe: trial.probe as u32,
                rounds: word(trial.rounds),
                size: word(trial.size),
                threads: word(trial.threads),
                memory,
            }))?;
            match reply.mismatches {
                0 => Ok(reply.operations[0]),
                _ => Err(failed(format!(
                    "the probe {:?} gave wrong results; run `heterovdiff selftest`",
                    trial.probe
                ))),
            }
        };
        trials.iter().map(time).collect()
    }
}
