//! Settles where a job's decoder runs, and proves before the first step that it can.

use super::{Job, Result, engines::Engines, error::invalid};
use crate::{
    decoding::VideoDecoder,
    host::{self, Engine, Monitor},
};

/// The engines that are ready to decode.
#[derive(Debug, PartialEq)]
pub(super) struct Decoders {
    /// The default first.
    pub(super) ready: Vec<Engine>,
    /// Why the engine that would have been the default is not.
    pub(super) displaced: Option<String>,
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
            make_ready(engines, engine, decoder, monitor)
        })
    }

    /// The first `most` of `candidates` that pass `trial`. If none does, the first one's error.
    fn first(
        candidates: &[Engine],
        most: usize,
        mut trial: impl FnMut(Engine) -> Result<()>,
    ) -> Result<Self> {
        let (mut ready, mut displaced) = (Vec::new(), None);
        for &engine in candidates {
            if ready.len() == most {
                break;
            }
            match trial(engine) {
                Ok(()) => ready.push(engine),
                Err(error) if engine == candidates[0] => displaced = Some(error),
                Err(_) => {}
            }
        }
        match displaced {
            Some(error) if ready.is_empty() => Err(error),
            _ => Ok(Self {
                ready,
                displaced: displaced.map(|error| error.to_string()),
            }),
        }
    }
}

fn make_ready(
    engines: &mut Engines,
    engine: Engine,
    decoder: &VideoDecoder,
    monitor: &dyn Monitor,
) -> Result<()> {
    engines.open(engine, monitor)?;
    decoder.check(engine)?;
    if engine == Engine::Cpu {
        return Ok(());
    }
    let allocator = engines.allocator();
    let Some(backend) = engines.open(engine, monitor)?.executor.decoder() else {
        return Err(invalid(format!(
            "the {engine} cannot decode from another process"
        )));
    };
    let (weights, plan) = (decoder.load(&*allocator)?, decoder.plan(engine)?);
    // Only the driver knows what it will map, and whether it builds the kernels rightly.
    let cause = match backend.open(weights, &plan) {
        Ok(_) => return Ok(()),
        Err(host::Error::Engine { message, .. }) => message,
        Err(cause) => cause.to_string(),
    };
    Err(invalid(format!(
        "the {engine} cannot decode this clip in {} MiB ({cause}): set a lower memory limit, or \
         decode on another engine",
        plan.memory().div_ceil(1 << 20)
    )))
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
        let outcome = |ready: &[Engine], displaced: Option<&str>, tried: &[Engine]| {
            let (ready, displaced) = (ready.to_vec(), displaced.map(String::from));
            (Decoders { ready, displaced }, tried.to_vec())
        };
        let both = [Npu, Gpu];
        assert_eq!(first(1, &[]).unwrap(), outcome(&[Npu], None, &[Npu]));
        assert_eq!(first(2, &[]).unwrap(), outcome(&both, None, &both));
        assert_eq!(first(2, &[Gpu]).unwrap(), outcome(&[Npu], None, &both));
        assert_eq!(
            first(1, &[Npu]).unwrap(),
            outcome(&[Gpu], Some("no NPU"), &both)
        );
        assert_eq!(first(2, &both).unwrap_err().to_string(), "no NPU");
    }
}
