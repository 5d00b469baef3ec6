//! Buffers that are the host's own pages.

use std::{ffi::c_void, ptr};

use opencl3::types::CL_NON_BLOCKING;
use opencl3::{command_queue as queue, memory as cl};

use super::error::{Error, Result, ensure};
use super::{Buffer, Launcher};

// Qualcomm's extensions. The DMA-BUF type is in no Khronos header.
const CL_MEM_EXT_HOST_PTR_QCOM: u64 = 1 << 29;
const CL_DEVICE_EXT_MEM_PADDING_IN_BYTES_QCOM: u32 = 0x40A0;
const CL_DEVICE_PAGE_SIZE_QCOM: u32 = 0x40A1;
const CL_MEM_HOST_WRITEBACK_QCOM: u32 = 0x40A5;
const CL_MEM_HOST_IOCOHERENT_QCOM: u32 = 0x40A9;
const ALLOCATION_TYPES: [(&str, u32); 2] = [
    ("cl_qcom_dmabuf_host_ptr", 0x411D),
    ("cl_qcom_ion_host_ptr", 0x40A8),
];

/// `cl_mem_dmabuf_host_ptr`, and `cl_mem_ion_host_ptr` alike.
#[repr(C)]
struct ExtendedPointer {
    allocation_type: u32,
    host_cache_policy: u32,
    descriptor: i32,
    address: *mut c_void,
}

static_assertions::const_assert_eq!(std::mem::offset_of!(ExtendedPointer, descriptor), 8);
static_assertions::const_assert_eq!(size_of::<ExtendedPointer>(), 8 + 2 * size_of::<usize>());

/// Mapped, cached host memory.
#[derive(Clone, Copy, Debug)]
pub struct Pages {
    /// The first byte, on a page boundary.
    pub address: *mut u8,
    /// Bytes that kernels may use.
    pub bytes: usize,
    /// Bytes mapped. Some drivers read past `bytes`.
    pub capacity: usize,
    /// The descriptor of a DMA-BUF whose offset 0 is `address`.
    pub dma_buf: Option<i32>,
    /// Whether kernels may write.
    pub writable: bool,
}

impl Launcher {
    /// A buffer that is `pages`, with no copy: through Qualcomm's extended host pointer on an Adreno,
    /// and a plain one on other devices that work in the host's memory.
    ///
    /// # Safety
    /// The pages must stay mapped while the buffer or a clone lives, and once the CPU writes them the
    /// buffer must not be used again. If they are writable, it may read them only after
    /// [`synchronise`](Self::synchronise).
    ///
    /// # Errors
    /// Says why the device cannot share them.
    pub unsafe fn import(&self, pages: Pages) -> Result<Buffer> {
        let device = &self.device;
        let access = if pages.writable {
            cl::CL_MEM_READ_WRITE
        } else {
            cl::CL_MEM_READ_ONLY
        };
        let flags = access | cl::CL_MEM_USE_HOST_PTR;
        let page = device
            .is_adreno()
            .then(|| device.size(CL_DEVICE_PAGE_SIZE_QCOM))
            .flatten()
            .unwrap_or(4096);
        ensure(
            !pages.address.is_null() && pages.address.addr().is_multiple_of(page.max(1)),
            format_args!("the memory does not start on a page of {page} bytes"),
        )?;
        if !device.is_adreno() {
            ensure(device.unified_memory, "the device has memory of its own")?;
            // SAFETY: the caller keeps the pages mapped.
            return unsafe { self.create(flags, pages.bytes, pages.address.cast()) };
        }

        // Adreno accepts a plain host pointer too, but copies it.
        let refusal = |reason: &str| Error::Invalid(reason.into());
        let descriptor = pages
            .dma_buf
            .ok_or_else(|| refusal("an Adreno shares only DMA-BUFs, and this memory is not one"))?;
        let listed = ALLOCATION_TYPES
            .into_iter()
            .find(|(extension, _)| device.has(extension));
        let (_, allocation_type) =
            listed.ok_or_else(|| refusal("the driver cannot import a DMA-BUF"))?;
        let padding = device
            .size(CL_DEVICE_EXT_MEM_PADDING_IN_BYTES_QCOM)
            .unwrap_or(0);
        ensure(
            pages.capacity.saturating_sub(pages.bytes) >= padding,
            format_args!("the driver wants {padding} spare bytes after the memory"),
        )?;
        let coherent = device.has("cl_qcom_ext_host_ptr_iocoherent");
        let mut pointer = ExtendedPointer {
            allocation_type,
            host_cache_policy: if coherent {
                CL_MEM_HOST_IOCOHERENT_QCOM
            } else {
                CL_MEM_HOST_WRITEBACK_QCOM
            },
            descriptor,
            address: pages.address.cast(),
        };
        // SAFETY: the driver reads the struct during the call, and the caller keeps the pages mapped.
        unsafe {
            self.create(
                flags | CL_MEM_EXT_HOST_PTR_QCOM,
                pages.bytes,
                (&raw mut pointer).cast(),
            )
        }
    }

    /// Makes what kernels wrote to an imported buffer visible to the CPU.
    ///
    /// # Errors
    /// If the device is lost.
    pub fn synchronise(&self, buffer: &Buffer) -> Result<()> {
        let (queue, memory, mut mapped) = (self.queue.raw(), buffer.raw(), ptr::null_mut());
        self.check_not_frozen()?;
        // SAFETY: the map's pointer goes only to the unmap.
        unsafe {
            let map = queue::enqueue_map_buffer(
                queue,
                memory,
                CL_NON_BLOCKING,
                cl::CL_MAP_READ,
                0,
                buffer.bytes(),
                &mut mapped,
                0,
                ptr::null(),
            );
            self.complete(map, "map a buffer")?;
            let unmap = queue::enqueue_unmap_mem_object(queue, memory, mapped, 0, ptr::null());
            self.complete(unmap, "unmap a buffer")
        }
    }

    /// Whether kernels see exactly `bytes` in `buffer`, by a checksum of its whole words.
    ///
    /// # Errors
    /// If the buffer is shorter, or the device is lost.
    pub fn sees(&mut self, buffer: &Buffer, bytes: &[u8]) -> Result<bool> {
        let plan = crate::probe::checksum(bytes.len() / 4)?;
        let parts = self.buffer(plan.buffer_bytes("parts"))?;
        self.run(&plan, &[("words", buffer), ("parts", &parts)])?;
        let found = self
            .download(&parts)?
            .into_iter()
            .fold(0, u32::wrapping_add);
        let words = bytes
            .as_chunks()
            .0
            .iter()
            .map(|word| u32::from_le_bytes(*word));
        let terms = words
            .zip((1..).step_by(2))
            .map(|(word, weight)| word.wrapping_mul(weight));
        Ok(found == terms.fold(0, u32::wrapping_add))
    }
}
