//! Opens each engine when it is first needed, on the one copy of the weights.

use std::{os::unix::net::UnixStream, sync::Arc, thread};

use rustix::thread::{CpuSet, sched_setaffinity};

use super::{Result, error::invalid, fp32::Fp32Executor, tensor::Splitter};
use crate::{
    host::{
        self, Allocator, Arena, Engine, Executor, Memfd, Monitor, Unwatched, Weights,
        gpu::{self, Gpu, GpuExecutor, Scales},
        npu::{Backend, Npu},
        remote::{self, RemoteExecutor},
    },
    wan::Model,
};

/// How the engines are opened.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct Options {
    /// The NPU, or what stands in for it.
    pub npu: Backend,
    /// The OpenCL device.
    pub gpu: gpu::Options,
    /// Whether the GPU quantises with the scales that `calibrate` stored, not each token's own.
    pub static_scales: bool,
    /// Blocks of the stack in which the GPU keeps attention probabilities in floating point.
    pub float_blocks: Vec<usize>,
    /// Regions that the caller has filled with [`Model::fill_block`], to use in place.
    pub weights: Option<Weights>,
    /// A CPU core for the GPU and one for the NPU, for timing engines that the CPU emulates.
    pub cores: Option<[usize; 2]>,
}

impl Options {
    /// Runs the GPU for the owner at the other end of `socket`, until that hangs up. See
    /// [`Pipeline::use_gpu_process`](super::Pipeline::use_gpu_process).
    ///
    /// # Errors
    /// If the socket fails.
    pub fn serve_gpu(&self, socket: &UnixStream) -> Result<()> {
        let open = |weights: &Weights| self.gpu_executor(&Gpu::open(&self.gpu)?, weights);
        Ok(remote::serve(socket, open)?)
    }

    fn gpu_executor(&self, gpu: &Gpu, weights: &Weights) -> host::Result<GpuExecutor> {
        let executor = GpuExecutor::new(gpu, weights.clone());
        let executor = executor.with_float_blocks(self.float_blocks.iter().copied())?;
        match self.static_scales {
            true => executor.with_scales(Scales::Static),
            false => Ok(executor),
        }
    }

    pub(super) fn core(&self, engine: Engine) -> Option<usize> {
        self.cores?.get(engine as usize).copied()
    }
}

pub(super) struct Opened {
    pub(super) executor: Box<dyn Executor>,
    /// False where the CPU plays the engine, and so decodes faster as itself.
    pub(super) is_hardware: bool,
}

pub(super) struct Engines {
    model: Arc<Model>,
    pub(super) options: Options,
    session: Option<Npu>,
    pub(super) gpu: Option<Gpu>,
    pub(super) gpu_socket: Option<UnixStream>,
    pub(super) opened: Vec<Opened>,
}

impl Engines {
    pub(super) fn new(model: Arc<Model>, options: Options) -> Self {
        Self {
            model,
            options,
            session: None,
            gpu: None,
            gpu_socket: None,
            opened: Vec::new(),
        }
    }

    pub(super) fn get(&self, engine: Engine) -> Option<&Opened> {
        self.opened
            .iter()
            .find(|opened| opened.executor.engine() == engine)
    }

    pub(super) fn splitter(&mut self, share: f64) -> Result<Splitter> {
        let elsewhere = || invalid("splitting GEMMs needs the GPU in this process");
        Ok(Splitter {
            gpu: self.gpu.clone().ok_or_else(elsewhere)?,
            npu: self.session()?,
            weights: self.weights(&Unwatched)?,
            share,
        })
    }

    /// The NPU's heap if there is an NPU: the GPU can import its pages, but not the reverse.
    pub(super) fn allocator(&self) -> Arc<dyn Allocator> {
        self.session
            .as_ref()
            .map_or(Arc::new(Memfd), Npu::allocator)
    }

    pub(super) fn open(&mut self, engine: Engine, monitor: &dyn Monitor) -> Result<&mut Opened> {
        if self.get(engine).is_none() {
            let opened = match engine {
                Engine::Gpu => self.open_gpu(monitor)?,
                Engine::Npu => self.open_npu(monitor)?,
                Engine::Cpu => Opened {
                    executor: Box::new(Fp32Executor(Arc::clone(&self.model))),
                    is_hardware: true,
                },
            };
            self.opened.push(opened);
        }
        let opened = self
            .opened
            .iter_mut()
            .find(|opened| opened.executor.engine() == engine);
        Ok(opened.expect("it has been opened"))
    }

    fn open_npu(&mut self, monitor: &dyn Monitor) -> Result<Opened> {
        let npu = self.session()?;
        let executor = npu.executor(self.weights(monitor)?, Arena::new(npu.allocator()))?;
        Ok(Opened {
            executor: Box::new(executor),
            is_hardware: npu.backend() == Backend::FastRpc,
        })
    }

    fn open_gpu(&mut self, monitor: &dyn Monitor) -> Result<Opened> {
        if let Some(socket) = self.gpu_socket.take() {
            let remote = RemoteExecutor::new(socket, Engine::Gpu, &self.weights(monitor)?, monitor);
            return Ok(Opened {
                executor: Box::new(remote?),
                is_hardware: false,
            });
        }
        let options = &self.options.gpu;
        let gpu = on_core(self.options.core(Engine::Gpu), || Gpu::open(options))?;
        let weights = self.weights(monitor)?;
        Ok(Opened {
            executor: Box::new(self.options.gpu_executor(&gpu, &weights)?),
            is_hardware: self.gpu.insert(gpu).is_hardware(),
        })
    }

    pub(super) fn session(&mut self) -> Result<Npu> {
        if let Some(npu) = &self.session {
            return Ok(npu.clone());
        }
        let backend = self.options.npu;
        let npu = on_core(self.options.core(Engine::Npu), || Npu::open(backend))?;
        Ok(self.session.insert(npu).clone())
    }

    pub(super) fn weights(&mut self, monitor: &dyn Monitor) -> Result<Weights> {
        if let Some(weights) = &self.options.weights {
            return Ok(weights.clone());
        }
        // A job that needs the NPU reports its absence when it opens it.
        let _ = self.session();
        let model = &self.model;
        let fill = |block, region: &mut [u8]| -> Result<()> {
            monitor.check()?;
            Ok(model.fill_block(block, region)?)
        };
        let weights = Weights::load(&*self.allocator(), *model.layout(), model.blocks(), fill)?;
        Ok(self.options.weights.insert(weights).clone())
    }
}

/// Keeps the calling thread, and those that it starts, on `core`.
pub(super) fn pin(core: Option<usize>) -> host::Result<()> {
    let Some(core) = core else { return Ok(()) };
    let mut cores = CpuSet::new();
    if core < CpuSet::MAX_CPU {
        cores.set(core);
    }
    sched_setaffinity(None, &cores).map_err(|e| host::Error::system(format!("use core {core}"), e))
}

fn on_core<T: Send>(
    core: Option<usize>,
    open: impl FnOnce() -> host::Result<T> + Send,
) -> host::Result<T> {
    if core.is_none() {
        return open();
    }
    let opened = thread::scope(|scope| scope.spawn(|| pin(core).and_then(|()| open())).join());
    opened.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
