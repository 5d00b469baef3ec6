//! Settles which engines a job uses, and for what.

use std::{collections::BTreeMap, fs};

use super::{Error, Job, Placement, Result, engines::Engines, error::invalid};
use crate::{
    host::{self, Engine, Monitor, plan::Rates, stream::Schedule},
    wan::Model,
};

/// The engines that a job will use.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Setup {
    /// The job's placement, or [`Placement::Npu`] in place of one that needs a missing or broken GPU.
    pub placement: Placement,
    /// Each engine's device and kernels.
    pub engines: BTreeMap<Engine, String>,
    /// Why the job runs without the GPU that it asked for.
    pub no_gpu: Option<String>,
    /// Whether the NPU's blocks run on the instruction model or QEMU.
    pub emulates_npu: bool,
    /// Where the decoder may go, the default first.
    pub(super) decoders: Vec<Engine>,
    cut: Option<usize>,
}

impl Setup {
    pub(super) fn new(
        model: &Model,
        engines: &mut Engines,
        job: &Job<'_>,
        monitor: &dyn Monitor,
    ) -> Result<Self> {
        let is_loaded = engines.options.weights.is_some();
        check_memory(model, job, is_loaded)?;
        check_decoder(job)?;
        let mut setup = Self {
            placement: job.placement,
            engines: BTreeMap::new(),
            no_gpu: None,
            emulates_npu: false,
            decoders: Vec::new(),
            cut: job.cut,
        };
        if setup.block_engines().contains(&Engine::Npu) {
            // Before the weights are loaded, so that a missing NPU is refused at once.
            engines.session()?;
        }
        if setup.block_engines().contains(&Engine::Gpu) {
            match engines.open(Engine::Gpu, monitor) {
                Err(Error::Host(
                    error @ (host::Error::Unavailable { .. } | host::Error::Engine { .. }),
                )) => {
                    (setup.placement, setup.no_gpu) = (Placement::Npu, Some(error.to_string()));
                }
                opened => opened.map(drop)?,
            }
        }
        for &engine in setup.block_engines() {
            let is_hardware = engines.open(engine, monitor)?.is_hardware;
            setup.emulates_npu |= engine == Engine::Npu && !is_hardware;
        }
        setup.decoders = setup.choose_decoders(engines, job, monitor)?;
        if let Some(decoder) = job.decoder.filter(|_| setup.decoders != [Engine::Cpu]) {
            decoder.load(&*engines.allocator())?;
        }
        for &engine in setup.block_engines().iter().chain(&setup.decoders) {
            let description = engines.open(engine, monitor)?.executor.describe();
            setup.engines.insert(engine, description);
        }
        Ok(setup)
    }

    fn block_engines(&self) -> &'static [Engine] {
        match self.placement {
            Placement::Pipeline | Placement::DataParallel | Placement::HeteroTensor => {
                &[Engine::Npu, Engine::Gpu]
            }
            Placement::Npu => &[Engine::Npu],
            Placement::Gpu => &[Engine::Gpu],
            Placement::Fp32 => &[Engine::Cpu],
        }
    }

    fn choose_decoders(
        &self,
        engines: &mut Engines,
        job: &Job<'_>,
        monitor: &dyn Monitor,
    ) -> Result<Vec<Engine>> {
        let Some(decoder) = job.decoder else {
            return Ok(vec![self.block_engines()[0]]);
        };
        if let Some(engine) = job.decode_on {
            let executor = &mut engines.open(engine, monitor)?.executor;
            if engine != Engine::Cpu && executor.decoder().is_none() {
                return Err(invalid(format!(
                    "the {engine} cannot decode from another process"
                )));
            }
            return Ok(vec![engine]);
        }
        let mut choices = self.block_engines().to_vec();
        choices.retain(|&engine| engines.get(engine).is_some_and(|opened| opened.is_hardware));
        if choices.is_empty() {
            choices.push(Engine::Cpu);
        }
        decoder.check(choices[0])?;
        choices.retain(|&engine| decoder.check(engine).is_ok());
        if self.is_fixed() {
            choices.truncate(1);
        }
        Ok(choices)
    }

    pub(super) fn uses(&self, engine: Engine) -> bool {
        self.engines.contains_key(&engine)
    }

    fn is_fixed(&self) -> bool {
        self.placement != Placement::Pipeline || self.cut.is_some()
    }

    pub(super) fn only(&self, engine: Engine) -> Schedule {
        let decode_on = self.decoders[0];
        Schedule::Only { engine, decode_on }
    }

    /// Rates that say nothing but where the decoder may go. The stream corrects them as it runs.
    pub(super) fn even_rates(&self, blocks: usize) -> Rates {
        let mut rates = Rates::new(blocks, 1.0, 1.0, 1.0);
        [rates.gpu.decode, rates.npu.decode] =
            [Engine::Gpu, Engine::Npu].map(|engine| self.decoders.contains(&engine).then_some(1.0));
        rates
    }

    /// The stream's schedule, unless it takes measuring.
    pub(super) fn schedule(&self) -> Option<Schedule> {
        let decode_on = self.decoders[0];
        match self.placement {
            Placement::Pipeline => self.cut.map(|cut| Schedule::Pipeline { cut, decode_on }),
            Placement::DataParallel => Some(Schedule::DataParallel { decode_on }),
            _ => Some(self.only(self.block_engines()[0])),
        }
    }
}

/// Refuses, before anything is loaded, a decoder that fits on no engine that it may use.
fn check_decoder(job: &Job<'_>) -> Result<()> {
    let Some(decoder) = job.decoder else {
        return Ok(());
    };
    Ok(match job.decode_on {
        Some(engine) => decoder.check(engine),
        None => decoder
            .check(Engine::Npu)
            .or_else(|_| decoder.check(Engine::Cpu)),
    }?)
}

/// Shared pages are only taken when first written, so the system would not refuse a job that is
/// too large: it would kill it part of the way through.
fn check_memory(model: &Model, job: &Job<'_>, is_loaded: bool) -> Result<()> {
    /// The hidden state, and self-attention's keys and values.
    const LEAST_HIDDEN_STATES: usize = 2;
    let weights = match is_loaded || job.placement == Placement::Fp32 {
        true => 0,
        false => model.layout().bytes() * model.blocks(),
    };
    let needed = weights + LEAST_HIDDEN_STATES * job.extent(model).hidden * size_of::<f32>();
    match available_bytes() {
        Some(available) if available < needed => Err(invalid(format!(
            "{} needs at least {} MiB and only {} MiB are available: ask for fewer frames or a \
             smaller size",
            job.clip,
            needed >> 20,
            available >> 20
        ))),
        _ => Ok(()),
    }
}

fn available_bytes() -> Option<usize> {
    let memory = fs::read_to_string("/proc/meminfo").ok()?;
    let kibibytes = |key| {
        let line = memory.lines().find_map(|line| line.strip_prefix(key))?;
        line.trim_end_matches("kB").trim().parse::<usize>().ok()
    };
    Some((kibibytes("MemAvailable:")? + kibibytes("SwapFree:")?) << 10)
}
