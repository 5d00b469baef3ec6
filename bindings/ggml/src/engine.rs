//! Which devices are offered to ggml.

use std::sync::{Arc, OnceLock};
use std::{env, fs};

use heterovdiff_device::{Backend, Device, Options};

use crate::ffi::{Level, log};
use crate::{Error, Result};

const DEVICES: &str = "HETEROVDIFF_GGML_DEVICES";
const PRECISION: &str = "HETEROVDIFF_GGML_PRECISION";

/// A device that ggml can choose.
pub struct Engine {
    pub backend: Backend,
    pub description: String,
    options: Options,
    device: OnceLock<Result<Device, String>>,
}

impl Engine {
    /// Those that the environment names, or else the real NPU and GPU. Why one is missing is logged.
    pub fn offered() -> Result<Vec<Self>> {
        let mut options = Options::default();
        options.gpu.notify = Arc::new(|message| log(Level::Warning, message));
        if let Some(name) = setting(PRECISION) {
            options.npu_precision = name.parse().map_err(|why| Error::of(PRECISION, why))?;
        }
        let asked = setting(DEVICES);
        let (mut engines, mut missing) = (Vec::<Self>::new(), Vec::new());
        for name in asked.as_deref().unwrap_or("fastrpc,gpu").split(',') {
            let backend = name.trim().parse().map_err(|why| Error::of(DEVICES, why))?;
            if engines.iter().all(|engine| engine.backend != backend) {
                match Self::find(backend, &options, asked.is_some()) {
                    Ok(engine) => engines.push(engine),
                    Err(reason) => missing.push(reason),
                }
            }
        }
        let is_expected = asked.is_none() && !engines.is_empty();
        for reason in missing {
            log(
                if is_expected {
                    Level::Info
                } else {
                    Level::Warning
                },
                reason,
            );
        }
        Ok(engines)
    }

    fn find(backend: Backend, options: &Options, is_asked_for: bool) -> Result<Self> {
        let mut engine = Self {
            backend,
            description: String::new(),
            options: options.clone(),
            device: OnceLock::new(),
        };
        // Opening a GPU tunes its kernels, and most runs use only the NPU.
        engine.description = if backend == Backend::Gpu {
            let found = options.gpu.find()?;
            if !found.is_gpu && !is_asked_for {
                let rule = format!("it is no GPU, so only {DEVICES}=gpu offers it");
                return Err(Error::of(&found.name, rule));
            }
            found.name
        } else {
            engine.device()?.describe()
        };
        Ok(engine)
    }

    /// What llama.cpp's `--device` takes.
    pub fn name(&self) -> String {
        match self.backend {
            Backend::FastRpc => "HVD-NPU".into(),
            other => format!("HVD-{other}").to_uppercase(),
        }
    }

    /// Opens it on first use.
    pub fn device(&self) -> Result<&Device> {
        let opened = self.device.get_or_init(|| {
            let device = Device::open_with(self.backend, &self.options);
            let device = device.map_err(|error| error.to_string())?;
            if let Some(note) = device.npu_precision_note() {
                log(Level::Warning, note);
            }
            Ok(device)
        });
        opened.as_ref().map_err(|why| Error::Invalid(why.clone()))
    }
}

/// The bytes that are free, and all. Every engine works in the host's memory, and llama.cpp gives a
/// device only as many layers as fit.
pub fn memory() -> [usize; 2] {
    let table = fs::read_to_string("/proc/meminfo").unwrap_or_default();
    ["MemAvailable:", "MemTotal:"].map(|name| {
        let kibibytes = table
            .split_whitespace()
            .skip_while(|&word| word != name)
            .nth(1);
        kibibytes.and_then(|count| count.parse().ok()).unwrap_or(0) << 10
    })
}

fn setting(name: &str) -> Option<String> {
    let value = env::var_os(name).filter(|value| !value.is_empty())?;
    Some(value.to_string_lossy().into_owned())
}
