//! What to try when an engine has failed and none could take over.

use anyhow::anyhow;
use heterovdiff::host::{self, Engine, stream::Failure};
use heterovdiff::{Error, Placement};

use super::args::Request;

/// `error`, with the earlier `failures` of the same video, and the flag that avoids them all.
pub fn advise(request: &Request, error: Error, failures: &[Failure]) -> anyhow::Error {
    use host::Error::{Busy, Engine as Failed, NotFinite, Unavailable};
    let (cause, in_decoder) = match &error {
        Error::Stopped { cause, step, .. } => (cause, Some(step.is_none())),
        Error::Host(cause) => (cause, None),
        _ => return error.into(),
    };
    let (Failed { engine, .. }
    | Busy { engine, .. }
    | NotFinite { engine, .. }
    | Unavailable { engine, .. }) = *cause
    else {
        return error.into();
    };
    let is_missing = matches!(cause, Unavailable { .. });
    let in_decoder = in_decoder.unwrap_or(request.decode_on.engine() == Some(engine));
    let advice = match (engine, request.schedule) {
        (Engine::Cpu, _) => return error.into(),
        _ if in_decoder => "the CPU may yet decode it, with --decode-on cpu",
        (Engine::Npu, schedule) if schedule == Placement::Npu || is_missing => {
            "try --schedule gpu, or --schedule fp32 on the CPU"
        }
        (Engine::Gpu, Placement::Gpu) => "try --schedule npu, or --schedule fp32 on the CPU",
        _ => "try --schedule fp32, which runs on the CPU with FP32's range",
    };
    let video = failures.last().map(|last| last.video);
    let is_earlier = |failure: &&Failure| {
        let was_retried = failure.successor == Some(failure.engine);
        failure.engine != engine
            && !was_retried
            && (failure.is_lost || Some(failure.video) == video)
    };
    let earlier = failures.iter().filter(is_earlier);
    let earlier = String::from_iter(earlier.map(|one| format!("; before that, {}", one.message)));
    anyhow!("{error}{earlier}; {advice}")
}
