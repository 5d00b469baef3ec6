//! The GPU's work that is not a program, against FP64.

use heterovdiff::host::gpu::Gpu;

use super::report::{Outcome, Report};

pub fn check(gpu: &Gpu, report: &mut Report) {
    for (name, outcome) in gpu.self_test() {
        report.run(name, || {
            let error = outcome?;
            Ok(Outcome::measured(
                true,
                error,
                format!("relative error {error:.2e}"),
            ))
        });
    }
}
