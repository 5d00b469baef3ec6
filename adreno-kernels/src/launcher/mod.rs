//! Runs plans through OpenCL, which is loaded at run time.
//!
//! ```
//! use adreno_kernels::launcher::{Device, Launcher};
//! use adreno_kernels::{Attention, Element};
//!
//! let mut launcher = Launcher::new(Device::find("")?)?;
//! let kernels = launcher.likely_kernels();
//! let plan = Attention::new(3, 5, 1, 64, Element::F32).plan(&kernels)?;
//! let (q, kv) = (launcher.upload(&[0.5_f32; 3 * 64])?, launcher.upload(&[2.0_f32; 5 * 64])?);
//! let output = launcher.buffer(q.bytes())?;
//! launcher.run(&plan, &[("q", &q), ("k", &kv), ("v", &kv), ("output", &output)])?;
//! assert_eq!(launcher.download::<f32>(&output)?, [2.0; 3 * 64]);
//! # Ok::<(), adreno_kernels::launcher::Error>(())
//! ```

#![allow(unsafe_code, reason = "this is the FFI layer")]

mod buffer;
mod build;
mod cache;
mod check;
mod contest;
mod device;
mod error;
mod handle;
mod image;
mod import;
mod pace;
mod program;
mod run;
mod slices;
mod tune;
mod wait;

use std::{collections::HashMap, ffi::c_void, path::PathBuf, ptr};

use opencl3::{command_queue as queue, context::context};

pub use buffer::Buffer;
pub(crate) use contest::Candidate;
pub use contest::Trial;
pub use device::Device;
pub use error::{Error, Result};
pub use import::Pages;
pub use run::{Timing, Usage};
pub use tune::Tuning;
#[doc(hidden)]
pub use wait::cancellable;

use crate::Kernels;
use error::{During, ensure};
use handle::Handle;

// `cl_qcom_priority_hint`. At low priority the GPU still draws the screen between our slices.
const CL_CONTEXT_PRIORITY_HINT_QCOM: isize = 0x40C9;
const CL_PRIORITY_HINT_LOW_QCOM: isize = 0x40CC;

/// A queue, the programs built for it, a pool of scratch and the measured pace of its dispatches.
pub struct Launcher {
    device: Device,
    programs: HashMap<build::Key, build::Built>,
    paces: HashMap<run::Kind, pace::Pace>,
    scratch: Vec<Buffer>,
    pub(crate) cache: cache::Cache,
    profiling: bool,
    usage: Usage,
    waiter: Option<wait::Waiter>,
    queue: Handle,
    context: Handle,
}

impl Launcher {
    /// Makes a context and a queue of its own on `device`.
    ///
    /// # Errors
    /// If the driver refuses.
    pub fn new(device: Device) -> Result<Self> {
        let hints = [CL_CONTEXT_PRIORITY_HINT_QCOM, CL_PRIORITY_HINT_LOW_QCOM, 0];
        let properties = if device.has("cl_qcom_priority_hint") {
            hints.as_ptr()
        } else {
            ptr::null()
        };
        let context = context::create_context(&[device.raw()], properties, None, ptr::null_mut())
            .during("create a context")?;
        // SAFETY: the context was just created for this device, and the queue for both.
        unsafe {
            let context = Handle::new(context, Handle::CONTEXT);
            #[allow(deprecated, reason = "its successor is not in OpenCL 1.2")]
            let queue = queue::create_command_queue(
                context.raw(),
                device.raw(),
                queue::CL_QUEUE_PROFILING_ENABLE,
            );
            Self::on_queue(Handle::new(queue.during("create a queue")?, Handle::QUEUE).raw())
        }
    }

    /// Works on the caller's in-order `cl_command_queue`, with its context and device, and holds
    /// references of its own to them. Profiling is not needed.
    ///
    /// # Safety
    /// `queue` must be a valid queue of the OpenCL library that [`Device::all`] would load.
    ///
    /// # Errors
    /// If it is null or out of order, or the driver refuses.
    pub unsafe fn on_queue(queue: *mut c_void) -> Result<Self> {
        ensure(!queue.is_null(), "the queue is null")?;
        device::name_android_libraries();
        let info = |name| queue::get_command_queue_info(queue, name).during("describe the queue");
        let object = |name| {
            info(name).map(|value| ptr::with_exposed_provenance_mut(value.to_ptr() as usize))
        };
        let properties = info(queue::CL_QUEUE_PROPERTIES)?.to_ulong();
        ensure(
            properties & queue::CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE == 0,
            "the queue must run in order",
        )?;
        let (device, context) = (
            Device::query(object(queue::CL_QUEUE_DEVICE)?)?,
            object(queue::CL_QUEUE_CONTEXT)?,
        );
        // SAFETY: the caller vouches for the queue, which keeps its context alive. Each new reference is
        // handed on.
        let (context, queue) = unsafe {
            context::retain_context(context).during("retain the context")?;
            let context = Handle::new(context, Handle::CONTEXT);
            queue::retain_command_queue(queue).during("retain the queue")?;
            (context, Handle::new(queue, Handle::QUEUE))
        };
        Ok(Self {
            device,
            programs: HashMap::new(),
            paces: HashMap::new(),
            scratch: Vec::new(),
            usage: Usage::default(),
            cache: cache::Cache::default(),
            profiling: properties & queue::CL_QUEUE_PROFILING_ENABLE != 0,
            waiter: None,
            queue,
            context,
        })
    }

    /// Keeps binaries and the tuner's choice in `folder`, by device, driver and source. A folder that
    /// cannot be written, or a damaged entry, only costs time.
    #[must_use]
    pub fn with_cache(mut self, folder: impl Into<PathBuf>) -> Self {
        self.cache = cache::Cache::new(folder.into(), &self.device);
        self
    }

    /// The device.
    #[must_use]
    pub const fn device(&self) -> &Device {
        &self.device
    }

    /// The `cl_command_queue`.
    #[must_use]
    pub const fn raw_queue(&self) -> *mut c_void {
        self.queue.raw()
    }

    /// Kernels that should suit the device, neither checked nor timed. See [`tune`](Self::tune).
    #[must_use]
    pub fn likely_kernels(&self) -> Kernels {
        let (profile, dot) = (self.device.profile(), self.device.dot_products()[0]);
        if self.device.is_gpu {
            Kernels::new(profile, dot)
        } else {
            Kernels {
                profile,
                ..Kernels::for_cpu()
            }
        }
    }
}
