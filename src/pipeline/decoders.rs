//! Settles where a job's decoder runs, and proves before the first step that it can.

use super::{Job, Result, engines::Engines, error::invalid};
use crate::host::{self, Engine, Executor, Monitor, decoder::Backend};

/// The engines that are ready to decode.
#[derive(Debug, PartialEq)]
pub(super) struct Decoders {
    /// The default first.
    pub(super) ready: Vec<Engine>,
    /// Why another engine is not among them.
    pub(super) moved: Option<String>,
}

/// Refuses, before anything is loaded, a decoder that fits on no engine that it may use.
pub(super) fn check(job: &Job<'_>, block_engines: &[Engine]) -> Result<()> {
    let Some(decoder) = job.decoder else {
        return Ok(());
    };
    let mut candidates = match job.decode_on {
        Some(engine) => vec![engine],
        None => [block_engines, &[Engine::Cpu]].concat(),
    };
    candidates.dedup();
    let refusal = |&engine| Some(decoder.check(engine).err()?.to_string());
    let refusals: Option<Vec<_>> = candidates.iter().map(refusal).collect();
    refusals.map_or(Ok(()), |refusals| Err(invalid(refusals.join("; "))))
}

impl Decoders {
    /// Readies the engine that the job names, or else up to `most` of the real ones that run its
    /// blocks, or else the CPU.
    pub(super) fn new(
        engines: &mut Engines,
        job: &Job<'_>,
        block_engines: &[Engine],
        most: usize,
        monitor: &dyn Monitor,
    ) -> Result<Self> {
        let Some(decoder) = job.decoder else {
            return Self::first(block_engines, 1, |_| Ok(()));
        };
        let mut candidates = block_engines.to_vec();
        candidates.retain(|&engine| engines.get(engine).is_some_and(|opened| opened.is_hardware));
        if job.decode_on.is_some() || candidates.is_empty() {
            candidates = vec![job.decode_on.unwrap_or(Engine::Cpu)];
        }
        Self::first(&candidates, most, |engine| {
            engines.open(engine, monitor)?;
            if engine != Engine::Cpu {
                decoder.check(engine)?;
                decoder.load(&*engines.allocator())?;
            }
            let executor = &mut *engines.open(engine, monitor)?.executor;
            // Each engine that runs blocks may be at work on a video of its own.
            let _blocks = (block_engines.contains(&engine))
                .then(|| executor.reserve(job.clip.tokens(), block_engines.len()))
                .transpose()?;
            Ok(decoder.rehearse(backend(executor)?)?)
        })
    }

    /// The first `most` of `candidates` that pass `trial`.
    fn first(
        candidates: &[Engine],
        most: usize,
        mut trial: impl FnMut(Engine) -> Result<()>,
    ) -> Result<Self> {
        let (mut ready, mut errors) = (Vec::new(), Vec::new());
        for &engine in candidates {
            if ready.len() < most {
                trial(engine).map_or_else(|error| errors.push(error), |()| ready.push(engine));
            }
        }
        let mut reasons: Vec<_> = errors.iter().map(ToString::to_string).collect();
        reasons.dedup();
        let Some(&engine) = ready.first() else {
            return Err(match reasons.len() {
                1 => errors.remove(0),
                _ => invalid(reasons.join("; ")),
            });
        };
        let moved = reasons.pop();
        let moved = moved.map(|reason| format!("{reason}; decoding on the {engine}"));
        Ok(Self { ready, moved })
    }
}

/// The decoder kernels of `executor`, which are none for the CPU.
pub(super) fn backend(executor: &mut dyn Executor) -> host::Result<Option<&mut dyn Backend>> {
    match (executor.engine(), executor.decoder()) {
        (engine @ (Engine::Gpu | Engine::Npu), None) => Err(host::Error::Invalid(format!(
            "the {engine} cannot decode from another process"
        ))),
        (_, backend) => Ok(backend),
    }
}

#[cfg(test)]
mod tests {
    use super::Engine::{Gpu, Npu};
    use super::*;

    fn first(most: usize, broken: &[Engine]) -> Result<(Decoders, Vec<Engine>)> {
        let mut tried = Vec::new();
        let decoders = Decoders::first(&[Npu, Gpu], most, |engine| {
            tried.push(engine);
            match broken.contains(&engine) {
                true => Err(invalid(format!("no {engine}"))),
                false => Ok(()),
            }
        });
        Ok((decoders?, tried))
    }

    #[test]
    fn an_engine_that_cannot_decode_gives_way_to_the_next() {
        let outcome = |ready: &[Engine], moved: Option<&str>, tried: &[Engine]| {
            let (ready, moved) = (ready.to_vec(), moved.map(String::from));
            (Decoders { ready, moved }, tried.to_vec())
        };
        let both = [Npu, Gpu];
        assert_eq!(first(1, &[]).unwrap(), outcome(&[Npu], None, &[Npu]));
        assert_eq!(first(2, &[]).unwrap(), outcome(&both, None, &both));
        assert_eq!(
            first(2, &[Gpu]).unwrap(),
            outcome(&[Npu], Some("no GPU; decoding on the NPU"), &both)
        );
        assert_eq!(
            first(1, &[Npu]).unwrap(),
            outcome(&[Gpu], Some("no NPU; decoding on the GPU"), &both)
        );
        assert_eq!(first(2, &both).unwrap_err().to_string(), "no NPU; no GPU");
    }
}
