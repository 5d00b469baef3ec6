//! Times a probe of the NPU's rates.

use heterovdiff_layout::message::{Counters, Measure};
use hexagon_ops::probe::Trial;

use crate::Failure;
use crate::progress::Timed;
use crate::regions::RegionLoans;

pub(crate) fn run(
    measure: &Measure,
    mut loans: RegionLoans<'_>,
    vtcm: &mut [u8],
    workers: &Timed<'_, '_>,
) -> Result<(), Failure> {
    let probe = measure.probe();
    let trial = Trial {
        probe: probe.ok_or(Failure::Refused("this library lacks the probe"))?,
        rounds: measure.rounds as usize,
        size: measure.size as usize,
        threads: measure.threads as usize,
    };
    let memory = loans.write("probe's", measure.memory)?;
    let mut readings = [Counters::default(); 2];
    let clock = || readings = [readings[1], (workers.counters)()];
    let is_right = trial.run(vtcm, workers, memory, clock)?;
    workers.report(|reply| {
        reply.operations[0] = readings[1] - readings[0];
        reply.mismatches = (!is_right).into();
    });
    Ok(())
}
