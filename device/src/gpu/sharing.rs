//! Shows shared regions to the device: in place if it can, and as a copy if it must.

#![allow(unsafe_code)]

use std::os::fd::AsRawFd;

use adreno_kernels::launcher::{self, Buffer, Launcher, Pages};

use super::Session;
use crate::Result;
use crate::memory::{Kind, Region};

pub(super) fn pages(region: &Region, bytes: usize, writable: bool) -> Pages {
    let dma_buf = region
        .fd()
        .filter(|_| region.kind() == Kind::DmaBuf)
        .map(|fd| fd.as_raw_fd());
    Pages {
        address: region.as_ptr(),
        bytes,
        capacity: region.capacity(),
        dma_buf,
        writable,
    }
}

/// The region in place, or why it cannot be. A DMA-BUF is used only if a kernel finds the right bytes in
/// it, since a wrong cache policy or descriptor would otherwise show only as a bad video.
fn import_checked(launcher: &mut Launcher, region: &Region) -> Result<launcher::Result<Buffer>> {
    // SAFETY: callers drop the buffer before the pages, and before anything writes them again.
    let buffer = match unsafe { launcher.import(pages(region, region.bytes(), false)) } {
        Ok(buffer) => buffer,
        refusal => return Ok(refusal),
    };
    if region.kind() == Kind::DmaBuf && !launcher.sees(&buffer, &region.read()?)? {
        return Ok(Err(launcher::Error::WrongAnswer(
            "the GPU sees other bytes in the DMA-BUF than the CPU".into(),
        )));
    }
    Ok(Ok(buffer))
}

impl Session {
    /// The device's view of a region that is no longer written, such as weights. It is made once. Do
    /// not keep it longer than the region.
    pub fn share(&mut self, region: &Region) -> Result<Buffer> {
        let view = self.views.get_or_import(region, |region| {
            import_checked(&mut self.launcher, region)?.or_else(|reason| -> Result<Buffer> {
                if self.copied_bytes == 0 {
                    (self.notify)(&format!(
                        "the GPU needs its own copy of the weights it runs: {reason}"
                    ));
                }
                let copy = self.launcher.upload(&region.read()?)?;
                self.copied_bytes += region.bytes();
                Ok(copy)
            })
        })?;
        Ok(view.clone())
    }

    /// Lets `work` read and write the first `bytes` of `region` on the device. The CPU then sees them.
    pub fn borrow<T>(
        &mut self,
        region: &Region,
        bytes: usize,
        work: impl FnOnce(&mut Self, &Buffer) -> Result<T>,
    ) -> Result<T> {
        if region.kind() == Kind::DmaBuf && !self.dma_buf_proven {
            self.dma_buf_proven = import_checked(&mut self.launcher, region)?.is_ok();
        }
        let trusted = region.kind() != Kind::DmaBuf || self.dma_buf_proven;
        let pages = pages(region, bytes.min(region.bytes()), true);
        let lent = region.lend();
        // SAFETY: the guard keeps the CPU away, and the buffer is dropped before it. It is imported anew
        // each time, since OpenCL promises to see the CPU's writes only from before its creation.
        let imported = trusted.then(|| unsafe { self.launcher.import(pages) });
        if let Some(Ok(buffer)) = imported {
            let result = work(self, &buffer)?;
            self.launcher.synchronise(&buffer)?;
            return Ok(result);
        }
        drop(lent);
        let mut guard = region.write()?;
        let copy = self.launcher.upload(&guard[..bytes])?;
        let result = work(self, &copy)?;
        self.launcher.read(&copy, &mut guard[..bytes])?;
        Ok(result)
    }
}
