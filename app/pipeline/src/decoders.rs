//! Settles where a decoder runs, and proves before the first sampling step that it can.

use crate::host::{self, Engine, Executor, Monitor, decoder::Backend};
use crate::{Job, Result, engines::Engines, error::invalid};

/// The engines that are ready to decode.
#[doc(hidden)]
#[derive(Debug, PartialEq)]
pub struct Decoders {
    /// The default first.
    pub ready: Vec<Engine>,
    /// Why another engine is not among them.
    pub moved: Option<String>,
}

/// Refuses, before anything is loaded, a decoder that fits on no engine that it may use.
pub(crate) fn check(job: &Job<'_>, block_engines: &[Engine]) -> Result<()> {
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
    pub(crate) fn new(
        engines: &mut Engines,
        job: &Job<'_>,
        block_engines: &[Engine],
        most: usize,
        monitor: &dyn Monitor,
    ) -> Result<Self> {
        let Some(decoder) = job.decoder else {
            return Self::choose(None, block_engines.to_vec(), 1, |_| Ok(()));
        };
        let mut candidates = block_engines.to_vec();
        candidates.retain(|&engine| engines.get(engine).is_some_and(|opened| opened.is_hardware));
        Self::choose(job.decode_on, candidates, most, |engine| {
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

    /// The engine that is `named`; or else the first `most` of `candidates` that pass `trial`; or,
    /// if there are no candidates, the CPU. Takes no more candidates than it needs.
    pub fn choose(
        named: Option<Engine>,
        candidates: impl IntoIterator<Item = Engine>,
        most: usize,
        mut trial: impl FnMut(Engine) -> Result<()>,
    ) -> Result<Self> {
        let mut others = candidates.into_iter().fuse();
        let mut next = named.or_else(|| others.next()).or(Some(Engine::Cpu));
        let (mut ready, mut errors) = (Vec::new(), Vec::new());
        while let Some(engine) = next {
            trial(engine).map_or_else(|error| errors.push(error), |()| ready.push(engine));
            let wants_more = named.is_none() && ready.len() < most;
            next = wants_more.then(|| others.next()).flatten();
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
pub(crate) fn backend(executor: &mut dyn Executor) -> host::Result<Option<&mut dyn Backend>> {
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
        let decoders = Decoders::choose(None, [Npu, Gpu], most, |engine| {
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
