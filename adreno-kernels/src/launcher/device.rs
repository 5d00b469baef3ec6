//! Finds OpenCL and its devices.

use std::fmt;
use std::hash::Hash;
use std::sync::{Mutex, Once};

use opencl3::device as cl;
use opencl3::error_codes::DLOPEN_RUNTIME_LOAD_FAILED;
use opencl3::platform::platform::get_platform_ids;
use opencl3::types::cl_device_id;

use super::error::{During, Error, Result};
use crate::{DotProduct, Profile};

/// Where opencl3 looks before it tries `libOpenCL.so.1`.
const LIBRARY_VARIABLE: &str = "OPENCL_DYLIB_PATH";
const ANDROID_LIBRARIES: &str = "libOpenCL.so;libOpenCL-pixel.so;/vendor/lib64/libOpenCL.so;\
                                 /system/vendor/lib64/libOpenCL.so;/system/lib64/libOpenCL.so";

/// `CL_DEVICE_INTEGER_DOT_PRODUCT_ACCELERATION_PROPERTIES_4x8BIT_PACKED_KHR`.
const CL_DEVICE_PACKED_DOT_PRODUCT_ACCELERATION: u32 = 0x1075;
/// The Adrenos for which Mesa has a signed-by-unsigned instruction, and no signed-by-signed one.
const MIXED_PRODUCT_ONLY: [&str; 2] = ["Adreno(TM) 730", "Adreno(TM) 740"];

/// An OpenCL device, and what it offers.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Device {
    /// The device's name.
    pub name: String,
    /// The versions of OpenCL and of the driver.
    pub driver: String,
    /// Whether it is a GPU, rather than an implementation on the CPU.
    pub is_gpu: bool,
    /// Compute units.
    pub compute_units: usize,
    /// Local memory of a work-group.
    pub local_bytes: usize,
    /// The largest buffer.
    pub buffer_bytes: usize,
    /// Whether it works in the host's memory.
    pub unified_memory: bool,
    /// The most texels of an image over a buffer; 0 if it has no images.
    pub(super) image_texels: usize,
    extensions: String,
    /// A `cl_device_id`, which is valid on every thread for the life of the process.
    id: usize,
}

impl Device {
    /// Every device: GPUs first, then the larger first.
    ///
    /// The library is the first that loads of `OPENCL_DYLIB_PATH`, a list separated by `;`, and
    /// `libOpenCL.so.1`. On Android that variable is set to the vendors' usual paths if it is unset.
    ///
    /// # Errors
    /// [`Error::NoDevice`] in place of an empty list.
    pub fn all() -> Result<Vec<Self>> {
        // PoCL lists no device to a thread that asks while another is starting it.
        static LISTING: Mutex<()> = Mutex::new(());
        let _turn = LISTING.lock();
        name_android_libraries();
        let platforms = match get_platform_ids() {
            Err(DLOPEN_RUNTIME_LOAD_FAILED) => {
                let names = std::env::var(LIBRARY_VARIABLE).unwrap_or_default();
                return Err(no_library(&names, cfg!(target_os = "android")));
            }
            platforms => platforms.unwrap_or_default(),
        };
        // One broken driver must not hide the others.
        let mut devices: Vec<Self> = platforms
            .into_iter()
            .flat_map(|platform| {
                cl::get_device_ids(platform, cl::CL_DEVICE_TYPE_ALL).unwrap_or_default()
            })
            .filter_map(|id| Self::query(id).ok())
            .collect();
        if devices.is_empty() {
            return Err(Error::NoDevice(
                "OpenCL lists no device; install a driver".into(),
            ));
        }
        devices.sort_by_key(|device| std::cmp::Reverse((device.is_gpu, device.compute_units)));
        Ok(devices)
    }

    /// The first of [`all`](Self::all) whose name contains `part`, in any case. An empty `part` gives
    /// the best device.
    ///
    /// # Errors
    /// [`Error::NoDevice`].
    pub fn find(part: &str) -> Result<Self> {
        let devices = Self::all()?;
        let named = |device: &&Self| device.name.to_lowercase().contains(&part.to_lowercase());
        devices.iter().find(named).cloned().ok_or_else(|| {
            let names: Vec<&str> = devices.iter().map(|device| &*device.name).collect();
            Error::NoDevice(format!(
                "no OpenCL device is named {part:?}; there is: {}",
                names.join(", ")
            ))
        })
    }

    pub(super) fn query(id: cl_device_id) -> Result<Self> {
        let info = |name| cl::get_device_info(id, name).during("describe a device");
        let text = |name| info(name).map(|value| String::from(value).trim().to_owned());
        let size =
            |name| info(name).map(|value| usize::try_from(value.to_ulong()).unwrap_or(usize::MAX));
        Ok(Self {
            name: text(cl::CL_DEVICE_NAME)?,
            driver: format!(
                "{}, driver {}",
                text(cl::CL_DEVICE_VERSION)?,
                text(cl::CL_DRIVER_VERSION)?
            ),
            is_gpu: info(cl::CL_DEVICE_TYPE)?.to_ulong()
                & (cl::CL_DEVICE_TYPE_GPU | cl::CL_DEVICE_TYPE_CPU)
                == cl::CL_DEVICE_TYPE_GPU,
            compute_units: info(cl::CL_DEVICE_MAX_COMPUTE_UNITS)?.to_uint().max(1) as usize,
            local_bytes: size(cl::CL_DEVICE_LOCAL_MEM_SIZE)?,
            buffer_bytes: size(cl::CL_DEVICE_MAX_MEM_ALLOC_SIZE)?,
            unified_memory: info(cl::CL_DEVICE_HOST_UNIFIED_MEMORY)
                .is_ok_and(|value| value.to_uint() != 0),
            image_texels: info(cl::CL_DEVICE_IMAGE_SUPPORT)
                .is_ok_and(|value| value.to_uint() != 0)
                .then(|| info(cl::CL_DEVICE_IMAGE_MAX_BUFFER_SIZE).ok())
                .flatten()
                .map_or(0, |texels| texels.to_size()),
            extensions: text(cl::CL_DEVICE_EXTENSIONS)?,
            id: id.expose_provenance(),
        })
    }

    /// The `cl_device_id`.
    #[must_use]
    pub fn raw(&self) -> *mut std::ffi::c_void {
        std::ptr::with_exposed_provenance_mut(self.id)
    }

    /// Whether the driver lists `extension`.
    #[must_use]
    pub fn has(&self, extension: &str) -> bool {
        self.extensions
            .split_whitespace()
            .any(|listed| listed == extension)
    }

    pub(super) fn is_adreno(&self) -> bool {
        // Some drivers give only the vendor as the name.
        self.name.contains("Adreno")
            || self.name.contains("QUALCOMM")
            || self.extensions.contains("cl_qcom_")
    }

    /// The limits that suit it.
    #[must_use]
    pub fn profile(&self) -> Profile {
        let roomy = !self.is_adreno() && self.local_bytes >= Profile::Desktop.local_bytes();
        if roomy {
            Profile::Desktop
        } else {
            Profile::Adreno
        }
    }

    /// The dot products that it claims, the preferred first. The last is [`DotProduct::Plain`].
    #[must_use]
    pub fn dot_products(&self) -> Vec<DotProduct> {
        let claimed = |dot: &DotProduct| match dot {
            DotProduct::Khronos | DotProduct::KhronosUnsaturated => {
                self.has("cl_khr_integer_dot_product")
            }
            DotProduct::Qualcomm => self.has("cl_qcom_dot_product8"),
            DotProduct::NvidiaPtx => self.has("cl_nv_device_attribute_query"),
            DotProduct::Plain => true,
        };
        let mut dots = Vec::from_iter(DotProduct::ALL.iter().copied().filter(claimed));
        if self.has("cl_qcom_dot_product8") && self.lacks_signed_product() {
            dots.sort_by_key(|&dot| dot != DotProduct::Qualcomm);
        }
        dots
    }

    /// Whether it takes many instructions to multiply signed bytes by signed ones. The driver's word counts
    /// if it calls any product accelerated, and otherwise the name.
    fn lacks_signed_product(&self) -> bool {
        let answer = cl::get_device_data(self.raw(), CL_DEVICE_PACKED_DOT_PRODUCT_ACCELERATION)
            .unwrap_or_default();
        // Signed, unsigned and mixed, then the same with saturation.
        let is_fast = Vec::from_iter(answer.chunks(4).map(|flag| flag != [0; 4]));
        match is_fast[..] {
            [signed, _, _, saturating, _, _] if is_fast.contains(&true) => !signed && !saturating,
            _ => MIXED_PRODUCT_ONLY
                .iter()
                .any(|model| self.to_string().contains(model)),
        }
    }

    /// All that a binary or the tuner's choice may depend on.
    pub(super) fn identity(&self) -> impl Hash {
        let limits = [self.compute_units, self.local_bytes, self.image_texels];
        (&self.name, &self.driver, &self.extensions, limits)
    }

    /// The answer to a `size_t` query of an extension.
    pub(super) fn size(&self, name: u32) -> Option<usize> {
        Some(usize::from_ne_bytes(
            cl::get_device_data(self.raw(), name)
                .ok()?
                .try_into()
                .ok()?,
        ))
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.name, self.driver)
    }
}

/// opencl3 drops the loader's reason, so this asks again for the first library that it tried among `names`.
fn no_library(names: &str, is_android: bool) -> Error {
    let first = names.split(';').find(|name| !name.is_empty());
    // SAFETY: opencl3 has just tried the same, and nothing of the library is used.
    let error = unsafe { libloading::Library::new(first.unwrap_or("libOpenCL.so.1")) }.err();
    let reason = error.as_ref().and_then(std::error::Error::source);
    let reason = reason
        .map(|reason| format!(" ({reason})"))
        .unwrap_or_default();
    let remedy = if is_android {
        r#"an app's manifest needs <uses-native-library android:name="libOpenCL.so" android:required="false" />,"#
    } else {
        "install a driver"
    };
    Error::NoDevice(format!(
        "the OpenCL library does not load{reason}; {remedy} or set {LIBRARY_VARIABLE}"
    ))
}

/// opencl3 knows only the desktop name of the library, and takes others from the environment alone.
pub(super) fn name_android_libraries() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        if cfg!(target_os = "android") && std::env::var_os(LIBRARY_VARIABLE).is_none() {
            // SAFETY: Rust's own readers take the environment's lock. A C thread that reads it at this
            // moment is not excluded, which is why `docs/gpu.md` asks apps to set the variable at start.
            unsafe { std::env::set_var(LIBRARY_VARIABLE, ANDROID_LIBRARIES) };
        }
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_library_is_reported_with_the_loaders_reason() {
        let message = |is_android| no_library("libabsent.so;other", is_android).to_string();
        for part in ["libabsent.so: cannot open", "install a driver"] {
            assert!(message(false).contains(part), "{}", message(false));
        }
        assert!(message(true).contains("<uses-native-library"));
    }
}
