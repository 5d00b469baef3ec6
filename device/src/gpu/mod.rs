//! The GPU, through OpenCL.
//!
//! [`Gpu::open`] finds a device and picks its kernels.

mod first_use;
mod foreign;
mod lend;
mod options;
mod program;
mod views;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use adreno_kernels::Kernels;
use adreno_kernels::decoder::Tiling;
use adreno_kernels::launcher::{self, Device, Launcher, Trial};
pub use adreno_kernels::{Lowered, Mixing, Scales, launcher::cancellable};
pub use options::{FoundGpu, Options};

use crate::{Engine, Error, Result};

/// Every OpenCL device, the preferred first.
///
/// # Errors
/// [`Error::Unavailable`] in place of an empty list.
pub fn devices() -> Result<Vec<Device>> {
    first_use::before_listing()?;
    Ok(Device::all()?)
}

/// An open device with its chosen kernels. Clones share it, and use it one at a time.
#[derive(Clone)]
pub struct Gpu {
    device: Device,
    kernels: Kernels,
    session: Arc<Mutex<Session>>,
}

/// The device, for one user at a time.
#[doc(hidden)]
pub struct Session {
    pub launcher: Launcher,
    pub kernels: Kernels,
    /// What the tuner tried at this start.
    pub trials: Vec<Trial>,
    tiling: Option<Tiling>,
    has_checked_sparse: bool,
    views: views::Views,
    pub(crate) notify: options::Notify,
}

impl Session {
    /// The decoder's tiling. The first call for a device checks and times them all, since phones' compilers
    /// are known to build wrong kernels without a word.
    pub fn decoder_tiling(&mut self) -> Result<Tiling> {
        if let Some(tiling) = self.tiling {
            return Ok(tiling);
        }
        let tuned = self.launcher.tune_decoder(&self.kernels);
        self.launcher.check_not_frozen()?;
        let (tiling, trials) = tuned?;
        note_dropped(&trials, &self.notify);
        self.trials.extend(trials);
        Ok(*self.tiling.insert(tiling))
    }

    /// For the same reason, the first call checks a sparse block, whose kernels the tuner has not built.
    pub fn check_sparse_kernels(&mut self) -> Result<()> {
        if !self.has_checked_sparse {
            self.launcher.check_sparse_block(&self.kernels)?;
            self.has_checked_sparse = true;
        }
        Ok(())
    }
}

fn note_dropped(trials: &[Trial], notify: &options::Notify) {
    for trial in trials {
        if let Err(reason) = &trial.outcome {
            notify(&format!(
                "the GPU's {} is dropped: {reason}",
                trial.candidate
            ));
        }
    }
}

impl Gpu {
    /// Opens a device. At the first start on a device, driver or release, this checks and times every
    /// kernel variant, which can take a minute.
    ///
    /// # Errors
    /// [`Error::Unavailable`] if there is no such device, and [`Error::Engine`] if it cannot run the
    /// kernels correctly.
    pub fn open(options: &Options) -> Result<Self> {
        Self::start(options.launcher()?, options)
    }

    fn start(mut launcher: Launcher, options: &Options) -> Result<Self> {
        let (device, notify) = (launcher.device().clone(), options.notify.clone());
        let profile = options.profile.unwrap_or_else(|| device.profile());
        if device.is_gpu && launcher.tuned(profile)?.is_none() {
            notify(&format!(
                "choosing kernels for the {}; the choice is kept for later runs",
                device.name
            ));
        }
        let tuning = launcher.tune(profile);
        // The tuner drops what fails, and so hides the cause.
        launcher.check_not_frozen()?;
        let tuning = tuning
            .map_err(|error| Error::engine(Engine::Gpu, format_args!("{error}, on {device}")))?;
        note_dropped(&tuning.trials, &notify);
        let (kernels, trials) = (tuning.kernels, tuning.trials);
        let session = Session {
            launcher,
            kernels,
            trials,
            tiling: None,
            has_checked_sparse: false,
            views: views::Views::default(),
            notify,
        };
        Ok(Self {
            device,
            kernels,
            session: Arc::new(Mutex::new(session)),
        })
    }

    /// The device and its driver.
    #[doc(hidden)]
    #[must_use]
    pub fn name(&self) -> String {
        self.device.to_string()
    }

    /// The device and the kernel variants, in one line for reports.
    #[must_use]
    pub fn describe(&self) -> String {
        format!("{}: {}", self.device, self.kernels)
    }

    /// Whether it is a real GPU, rather than OpenCL on the CPU.
    #[must_use]
    pub const fn is_hardware(&self) -> bool {
        self.device.is_gpu
    }

    /// Checks the GEMM, attention, a dense and a sparse block and a decoder against FP64. Gives each one's name and error.
    #[must_use]
    pub fn self_test(&self) -> Vec<(&'static str, Result<f64>)> {
        let (launcher, kernels) = (&mut self.session().launcher, &self.kernels);
        let checks = [
            ("GEMM", launcher.check_gemm(kernels)),
            ("attention", launcher.check_attention(kernels, Mixing::Int8)),
            ("block", launcher.check_block(kernels)),
            ("sparse block", launcher.check_sparse_block(kernels)),
            (
                "decoder",
                launcher.check_decoder(kernels).map(|(_, error)| error),
            ),
        ];
        checks
            .map(|(name, outcome)| (name, outcome.map_err(Error::from)))
            .into()
    }

    /// Bytes of shared regions that the device could not read in place, and so were copied.
    #[must_use]
    pub fn copied_bytes(&self) -> usize {
        self.lock().views.copied_bytes
    }

    /// The time of all its kernels so far, by device events.
    #[doc(hidden)]
    #[must_use]
    pub fn kernel_seconds(&self) -> f64 {
        self.lock().launcher.usage().busy.as_secs_f64()
    }

    /// Waits until no one else uses the device, and for any work that a cancel left on it.
    #[doc(hidden)]
    pub fn session(&self) -> MutexGuard<'_, Session> {
        let mut session = self.lock();
        session.launcher.resume();
        session
    }

    fn lock(&self) -> MutexGuard<'_, Session> {
        self.session.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl From<launcher::Error> for Error {
    fn from(error: launcher::Error) -> Self {
        match error {
            launcher::Error::NoDevice(reason) => Self::unavailable(Engine::Gpu, reason),
            launcher::Error::Cancelled => Self::Cancelled,
            launcher::Error::Program(error) => Self::Program(error),
            launcher::Error::Frozen => Self::engine(
                Engine::Gpu,
                format_args!("{error} ({})", crate::patience::GPU),
            ),
            error => Self::engine(Engine::Gpu, error),
        }
    }
}

impl From<adreno_kernels::PlanError> for Error {
    fn from(error: adreno_kernels::PlanError) -> Self {
        Self::engine(Engine::Gpu, error)
    }
}
