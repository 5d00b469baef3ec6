//! The DSP's instructions against their models, to show where a model is wrong.

use anyhow::Result;
use heterovdiff::host::npu::{Backend, Npu, Probed};
use hexagon_ops::hvx_hmx_sys::model::Settings;

use super::npu::Product;
use super::report::{Outcome, Report, Verdict};

pub fn check(npu: &Npu, report: &mut Report) {
    // A phone has the last word, and the checks against FP64 say whether a difference matters.
    // QEMU's integer instructions must match.
    let (otherwise, rounds) = match npu.backend() {
        Backend::Model => return,
        Backend::FastRpc => (Verdict::Differs, 1024),
        _ => (Verdict::Failed, 16),
    };
    let verdict = |agrees| if agrees { Verdict::Passed } else { otherwise };
    report.run("HVX instructions", || {
        let probed = npu.probe_instructions(rounds)?;
        let real = probed.iter().filter(|one| one.is_real).count();
        let differing = probed.iter().filter(|one| one.mismatches > 0);
        let list = |Probed {
                        name, mismatches, ..
                    }: &Probed| format!("; {name} differs on {mismatches}");
        let list: String = differing.map(list).collect();
        let detail = format!(
            "{real} of {} ran beside their models, on {rounds} inputs each{list}",
            probed.len()
        );
        Ok(Outcome::new(verdict(list.is_empty()), detail))
    });
    report.run("HMX instructions", || {
        let (differing, all, settings) = nearest_rounding(npu)?;
        let Settings { qfloat, hmx, .. } = settings;
        let detail = format!(
            "{differing} of {all} products differ from the nearest model ({qfloat:?}, {hmx:?})"
        );
        Ok(Outcome::new(verdict(differing == 0), detail))
    });
}

/// How many results of a product differ under the model's best rounding, of how many, and which.
fn nearest_rounding(npu: &Npu) -> Result<(usize, usize, Settings)> {
    let product = Product::new();
    let found = product.run(npu)?;
    let mut nearest = (usize::MAX, found.len(), Settings::DEFAULT);
    for settings in Settings::roundings() {
        let modelled = product.run(&settings.apply(|| Npu::open_model(1, npu.vtcm_bytes()))?)?;
        let differing = found
            .iter()
            .zip(modelled)
            .filter(|(real, model)| *real != model)
            .count();
        if differing < nearest.0 {
            nearest = (differing, found.len(), settings);
        }
    }
    Ok(nearest)
}
