//! Opening a device, and making its buffers and prepared programs.

use std::fmt;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use crate::engine::{Counts, Prepare};
use crate::fork::Bound;
use crate::program::{Element, Precision, Program, ScoreBlocks};
use crate::{Backend, Buffer, Error, Prepared, Result};

/// How to open a device. Each backend reads only what concerns it.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct Options {
    /// Which OpenCL device to open, and how.
    #[cfg(feature = "gpu")]
    pub gpu: crate::GpuOptions,
    /// The most bytes of buffers and scratch that the NPU maps at once, from 1 MiB to under 4 GiB.
    /// By default 3,000 MiB. A run may use more, which is then mapped in turn.
    pub npu_window_bytes: Option<usize>,
    /// The precision of the NPU's programs. With `F16`, opening runs no integer HMX instruction.
    pub npu_precision: Precision,
}

/// An open engine. Clones share it, and their runs take turns.
#[derive(Clone)]
pub struct Device {
    backend: Backend,
    pub(crate) engine: Bound<Arc<dyn Prepare>>,
}

impl Device {
    /// Opens `backend`, and never another in its place.
    ///
    /// FastRPC finds the DSP library through `DSP_LIBRARY_PATH` and `ADSP_LIBRARY_PATH`, so opening
    /// `fastrpc` or `qemu` puts the library's folder first in both. If C code on another thread may
    /// be using the environment, set them yourself beforehand, and they are left alone.
    ///
    /// # Errors
    /// [`Error::Unavailable`] if the machine or this build lacks it, else what went wrong.
    pub fn open(backend: Backend) -> Result<Self> {
        Self::open_with(backend, &Options::default())
    }

    /// [`open`](Self::open), with options.
    ///
    /// # Errors
    /// As for that.
    #[allow(unused_variables, reason = "not every engine has options")]
    pub fn open_with(backend: Backend, options: &Options) -> Result<Self> {
        match backend {
            #[cfg(feature = "npu")]
            Backend::FastRpc | Backend::Qemu | Backend::Model => {
                use crate::npu::{Npu, Windowed};
                let npu = Npu::open(backend, options.npu_precision)?;
                Windowed::new(npu, options.npu_window_bytes).map(Self::from)
            }
            #[cfg(feature = "gpu")]
            Backend::Gpu => crate::gpu::Gpu::open(&options.gpu).map(Self::from),
            #[cfg(feature = "cpu")]
            Backend::Cpu => Ok(Self::new(backend, crate::cpu::Cpu)),
            #[allow(unreachable_patterns, reason = "a build may lack any engine")]
            _ => {
                let engine = backend.engine();
                let feature = engine.to_string().to_lowercase();
                let reason = format!("this build lacks the feature `{feature}`");
                Err(Error::unavailable(engine, reason))
            }
        }
    }

    #[allow(dead_code, reason = "a build may lack every engine")]
    pub(crate) fn new(backend: Backend, engine: impl Prepare + 'static) -> Self {
        let engine = Bound::new(Arc::new(engine) as _);
        Self { backend, engine }
    }

    /// What runs its programs.
    #[must_use]
    pub const fn backend(&self) -> Backend {
        self.backend
    }

    /// The device, in one line for reports.
    #[must_use]
    pub fn describe(&self) -> String {
        self.engine.describe()
    }

    #[doc(hidden)]
    #[must_use]
    pub fn counts(&self) -> Counts {
        self.engine.counts()
    }

    /// How often attention has been retried on this NPU. Other engines count nothing.
    #[must_use]
    pub fn score_blocks(&self) -> ScoreBlocks {
        self.counts().score_blocks
    }

    /// A clone whose programs run at `precision` on an NPU. Programs that are prepared already keep
    /// theirs, and buffers serve both. Other engines ignore it.
    ///
    /// # Errors
    /// If the DSP has died or hangs.
    pub fn with_npu_precision(&self, precision: Precision) -> Result<Self> {
        let engine = self.engine.check("the device")?;
        let changed = engine.with_npu_precision(precision)?;
        Ok(changed.unwrap_or_else(|| self.clone()))
    }

    /// The precision that its programs really get, if it is an NPU. That is `F16`, whatever was
    /// asked, on a chip that fails the integer known answer.
    #[must_use]
    pub fn npu_precision(&self) -> Option<Precision> {
        self.engine.npu_precision()
    }

    /// What to tell the user if that is not the precision that was asked for.
    #[must_use]
    pub fn npu_precision_note(&self) -> Option<String> {
        self.engine.npu_precision_note()
    }

    /// The type in which a key-value cache loses nothing here: `F32` on the CPU, else `F16`.
    #[must_use]
    pub fn cache_element(&self) -> Element {
        self.engine.cache_element()
    }

    /// A buffer of `bytes` zeros.
    ///
    /// # Errors
    /// If `bytes` is zero, or the system refuses.
    pub fn allocate(&self, bytes: usize) -> Result<Buffer> {
        self.engine.check("the device")?.allocate(bytes)
    }

    /// A buffer that is the first `bytes` of a DMA-BUF or a memfd, with no copy. A real NPU takes
    /// only DMA-BUFs.
    ///
    /// Its guards do not reach the memory's other users. They must leave it alone during a run and
    /// while a guard lives, and must never shorten it.
    ///
    /// # Errors
    /// If it is neither, is too short, or cannot be mapped for reading and writing.
    pub fn import(&self, fd: OwnedFd, bytes: usize) -> Result<Buffer> {
        Buffer::import(fd, bytes)
    }

    /// Fuses what this engine can fuse, and takes the scratch that `program` needs at its largest
    /// lengths.
    ///
    /// # Errors
    /// If the device runs out of something.
    pub fn prepare(&self, program: Program<'_>) -> Result<Prepared> {
        let engine = self.engine.check("the device")?;
        Ok(Prepared::new(program, engine.prepare(program)?))
    }

    /// Gives up the NPU's VTCM, HMX and clocks now, and not only once it has been idle for a while.
    /// The next run takes them again; buffers and prepared programs stay as they are. It waits for
    /// a run that has begun, and does nothing on other engines.
    ///
    /// # Errors
    /// If the DSP has died or hangs.
    pub fn release_hardware(&self) -> Result<()> {
        self.engine.check("the device")?.release_hardware()
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({})", self.describe())
    }
}
