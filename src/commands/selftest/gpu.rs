//! The GPU's kernels against FP64.

use adreno_kernels::{Attention, Element};
use heterovdiff::host::gpu::Gpu;
use heterovdiff_reference::attention::Shape;
use heterovdiff_reference::metrics::relative_l1;

use super::report::{Outcome, Report};

pub fn check(gpu: &Gpu, keys: usize, report: &mut Report) {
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
    super::attention_cases(report, keys, |case, problem| {
        let Shape {
            queries,
            heads,
            head_dim,
            ..
        } = problem.shape;
        let attention = Attention::new(queries, keys, heads, head_dim, Element::F16);
        let session = &mut *gpu.session();
        let found = session.launcher.attend(
            &session.kernels,
            &attention,
            [&problem.q, &problem.k, &problem.v, &[]],
        )?;
        Ok(Outcome::within(
            "relative L1",
            relative_l1(&found, &problem.expected()),
            case.gpu_bound(),
        ))
    });
}
