//! Settles where a decoder runs, and proves before the first sampling step that it can.

use crate::host::{self, Engine, Executor, Monitor, decoder::Backend};
use crate::{Job, Result, engines::Engines, error::invalid};

/// The engines that decode.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Decoders {
    /// Those that passed their trial, the default first.
    pub(crate) ready: Vec<Engine>,
    /// Those that had none, and may take over a decode that fails.
    pub(crate) spare: Vec<Engine>,
    /// Why another engine is in neither list.
    pub(crate) moved: Option<String>,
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
    /// blocks, or else the CPU. The rest of those stand by.
    pub(crate) fn new(
        engines: &mut Engines,
        job: &Job<'_>,
        block_engines: &[Engine],
        most: usize,
        monitor: &dyn Monitor,
    ) -> Result<Self> {
        let Some(decoder) = job.decoder else {
            return Self::choose(block_engines, 1, |_| Ok(()));
        };
        let mut candidates = block_engines.to_vec();
        candidates.retain(|&engine| engines.get(engine).is_some_and(|opened| opened.is_hardware));
        candidates.push(Engine::Cpu);
        candidates.dedup();
        let tried = (job.decode_on).map_or(candidates.clone(), |engine| vec![engine]);
        let mut decoders = Self::choose(&tried, most, |engine| {
            engines.open(engine, monitor)?;
            if engine != Engine::Cpu {
                decoder.check(engine)?;
                decoder.load(&*engines.allocator())?;
            }
            let executor = &mut *engines.open(engine, monitor)?.executor;
            // Each engine that runs blocks may be at work on a video of its own.
            let _blocks = (block_engines.contains(&engine))
                .then(|| {
                    executor.reserve_sparse(job.clip.tokens(), job.sparsity(), block_engines.len())
                })
                .transpose()?;
            Ok(decoder.rehearse(backend(executor)?)?)
        })?;
        if let Some(named) = job.decode_on.filter(|&engine| engine != Engine::Cpu) {
            decoders.spare = candidates;
            decoders.spare.retain(|&engine| engine != named);
        }
        decoders
            .spare
            .retain(|&engine| decoder.plan(engine).is_ok());
        for &engine in &decoders.spare {
            engines.open(engine, monitor)?;
        }
        Ok(decoders)
    }

    /// The first `most` of `candidates` that pass `trial`. The CPU is tried only if none has.
    fn choose(
        candidates: &[Engine],
        most: usize,
        mut trial: impl FnMut(Engine) -> Result<()>,
    ) -> Result<Self> {
        let (mut chosen, mut errors) = (Self::default(), Vec::new());
        for &engine in candidates {
            if chosen.ready.len() >= if engine == Engine::Cpu { 1 } else { most } {
                chosen.spare.push(engine);
                continue;
            }
            match trial(engine) {
                Ok(()) => chosen.ready.push(engine),
                Err(error) if error.is_cancelled() => return Err(error),
                Err(error) => errors.push(error),
            }
        }
        let mut reasons: Vec<_> = errors.iter().map(ToString::to_string).collect();
        reasons.dedup();
        let Some(engine) = chosen.ready.first() else {
            return Err(match reasons.len() {
                1 => errors.remove(0),
                _ => invalid(reasons.join("; ")),
            });
        };
        if !reasons.is_empty() {
            chosen.moved = Some(format!("{}; decoding on the {engine}", reasons.join("; ")));
        }
        Ok(chosen)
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
    use super::Engine::{Cpu, Gpu, Npu};
    use super::*;

    fn first(most: usize, broken: &[Engine]) -> Result<Decoders> {
        let mut tried = Vec::new();
        let decoders = Decoders::choose(&[Npu, Gpu, Cpu], most, |engine| {
            tried.push(engine);
            match broken.contains(&engine) {
                true => Err(invalid(format!("no {engine}"))),
                false => Ok(()),
            }
        })?;
        assert_eq!([&tried[..], &decoders.spare].concat(), [Npu, Gpu, Cpu]);
        Ok(decoders)
    }

    #[test]
    fn an_engine_that_cannot_decode_gives_way_to_the_next() {
        let outcome = |ready: &[Engine], spare: &[Engine], moved: Option<&str>| Decoders {
            ready: ready.to_vec(),
            spare: spare.to_vec(),
            moved: moved.map(String::from),
        };
        let both = [Npu, Gpu];
        assert_eq!(first(1, &[]).unwrap(), outcome(&[Npu], &[Gpu, Cpu], None));
        assert_eq!(first(2, &[]).unwrap(), outcome(&both, &[Cpu], None));
        assert_eq!(
            first(2, &[Gpu]).unwrap(),
            outcome(&[Npu], &[Cpu], Some("no GPU; decoding on the NPU"))
        );
        assert_eq!(
            first(1, &[Npu]).unwrap(),
            outcome(&[Gpu], &[Cpu], Some("no NPU; decoding on the GPU"))
        );
        assert_eq!(
            first(2, &both).unwrap(),
            outcome(&[Cpu], &[], Some("no NPU; no GPU; decoding on the CPU"))
        );
        let refusal = first(2, &[Npu, Gpu, Cpu]).unwrap_err();
        assert_eq!(refusal.to_string(), "no NPU; no GPU; no CPU");
    }
}
