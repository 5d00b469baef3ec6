//! Which device to open, and how.

use std::io::{self, Write};
use std::{env, path::PathBuf, sync::Arc, time::Duration};

use adreno_kernels::Profile;
use adreno_kernels::launcher::{Device, Launcher};

use crate::{Engine, Error, Result, patience};

pub(crate) type Notify = Arc<dyn Fn(&str) + Send + Sync>;

/// Which device to open, and how. The default reads the environment.
#[derive(Clone)]
#[non_exhaustive]
pub struct Options {
    /// A part of the device's name, or `none` for no device. By default `HETEROVDIFF_GPU`; without
    /// either, the largest GPU, or else OpenCL on the CPU.
    pub device: Option<String>,
    /// The limits of the kernel variants, if not those that suit the device.
    pub profile: Option<Profile>,
    /// The folder for binaries and the choice of variants. By default `gpu` in `HETEROVDIFF_CACHE`, or
    /// `heterovdiff/gpu` in `XDG_CACHE_HOME` or `~/.cache`. An Android app must set it.
    pub cache: Option<PathBuf>,
    /// Hears of dropped variants, and of any copy of weights before it is made. By default it prints
    /// to standard error.
    pub notify: Arc<dyn Fn(&str) + Send + Sync>,
}

impl Default for Options {
    fn default() -> Self {
        let folder = |name, below| {
            env::var_os(name)
                .filter(|path| !path.is_empty())
                .map(|path| PathBuf::from(path).join(below))
        };
        Self {
            device: env::var("HETEROVDIFF_GPU").ok(),
            profile: None,
            cache: folder("HETEROVDIFF_CACHE", "gpu")
                .or_else(|| folder("XDG_CACHE_HOME", "heterovdiff/gpu"))
                .or_else(|| folder("HOME", ".cache/heterovdiff/gpu")),
            notify: Arc::new(|message| drop(writeln!(io::stderr(), "note: {message}"))),
        }
    }
}

/// The OpenCL device that [`GpuOptions::find`](Options::find) found.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FoundGpu {
    /// Its name, as the driver gives it.
    pub name: String,
    /// False for OpenCL on a CPU, such as PoCL.
    pub is_gpu: bool,
}

impl Options {
    /// The device that opening would choose. It builds and tunes no kernel.
    ///
    /// # Errors
    /// [`Error::Unavailable`] if there is no such device.
    pub fn find(&self) -> Result<FoundGpu> {
        let Device { name, is_gpu, .. } = self.chosen()?;
        Ok(FoundGpu { name, is_gpu })
    }

    fn chosen(&self) -> Result<Device> {
        let name = self.device.as_deref().unwrap_or_default();
        if name == "none" {
            return Err(Error::unavailable(
                Engine::Gpu,
                "the OpenCL device is set to `none`",
            ));
        }
        super::first_use::before_listing()?;
        Ok(Device::find(name)?)
    }

    /// A launcher on the device, with nothing built or chosen yet.
    #[doc(hidden)]
    pub fn launcher(&self) -> Result<Launcher> {
        let device = self.chosen()?;
        // On the CPU a slice may first compile its kernel, or be one huge work-group.
        let (usual, grace) = if device.is_gpu { (120, 2) } else { (3600, 60) };
        let (patience, grace) = (
            patience::of(patience::GPU, usual)?,
            Duration::from_secs(grace),
        );
        let launcher = Launcher::new(device)?.with_patience(patience, grace);
        let no_thread = |cause| Error::engine(Engine::Gpu, Error::system("start a thread", cause));
        Ok(self.with_cache(launcher.map_err(no_thread)?))
    }

    pub(super) fn with_cache(&self, launcher: Launcher) -> Launcher {
        match &self.cache {
            Some(folder) => launcher.with_cache(folder),
            None => launcher,
        }
    }
}
