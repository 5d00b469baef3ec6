//! How the GPU sees shared regions: in place wherever the driver can share them, else as copies.

#![allow(unsafe_code)]

use std::collections::{HashMap, HashSet};
use std::mem;
use std::ops::Range;
use std::os::fd::AsRawFd;

use adreno_kernels::launcher::{Buffer, Launcher, Pages};

use super::Session;
use crate::Result;
use crate::buffer::Memory;
use crate::engine::Slot;
use crate::memory::{Access, Imports, Kind, Region};
use crate::program::limits;

const COPIES: &str = "the GPU needs its own copies of weights or other buffers";
const OTHER_BYTES: &str = "the GPU sees other bytes in a DMA-BUF than the CPU";

impl Session {
    /// The device's view of a region that kernels only read, such as weights. Programs use the same
    /// view. Do not keep it longer than the region, or past a write to it.
    pub fn share(&mut self, region: &Region) -> Result<Buffer> {
        let mut slot = Slot {
            memory: &Memory::Allocated(region.clone()),
            is_written: false,
            hold: Some(region.hold(Access::Read)?),
        };
        self.show(&mut slot, region)
    }

    /// The device's view of `region`, which is the memory of `slot`.
    pub(super) fn show(&mut self, slot: &mut Slot<'_>, region: &Region) -> Result<Buffer> {
        self.launcher.check_not_frozen()?;
        let (launcher, notify) = (&mut self.launcher, &*self.notify);
        self.views.show_one(launcher, slot, region, notify)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        // Its kernels may yet run on the pages that they were shown.
        if self.launcher.check_not_frozen().is_err() {
            self.launcher.drop_when_idle(mem::take(&mut self.views.all));
        }
    }
}

/// A view of each region that the GPU has used.
#[derive(Default)]
pub(super) struct Views {
    pub(super) all: Imports<View>,
    /// The reasons for copies that have been announced.
    announced: HashSet<String>,
    /// Bytes of the copies that last from run to run, such as those of weights.
    pub(super) copied_bytes: usize,
    /// Once one DMA-BUF has failed its checksum none is shared, since one of zeros passes any.
    pub(super) distrusts_dma_bufs: bool,
}

#[derive(Default)]
pub(super) struct View {
    buffer: Option<Buffer>,
    /// Whether a kernel has found the right bytes in the DMA-BUF. Zeros prove nothing: any new pages hold them.
    pub(super) is_proven: bool,
    /// Whether `buffer` is a copy, and not the pages themselves.
    is_copy: bool,
    /// Whether kernels may write the pages through `buffer`.
    is_writable: bool,
    /// The [`Slot::version`] whose bytes the GPU sees, if that is known.
    version: Option<u64>,
}

impl Views {
    /// Each slot's buffer for the GPU, with all that the CPU has written. `notify` hears of each
    /// reason for a copy before the first is made.
    pub(super) fn show(
        &mut self,
        launcher: &mut Launcher,
        slots: &mut [Option<Slot<'_>>],
        notify: &dyn Fn(&str),
    ) -> Result<Vec<Option<Buffer>>> {
        let distrusted = self.distrusts_dma_bufs;
        // OpenCL leaves two buffers on the same pages undefined, so slots that share pages share a buffer.
        let mut by_address = HashMap::<_, Buffer>::new();
        let mut show_once = |slot: &mut Slot<'_>| -> Result<Buffer> {
            let region = match slot.memory {
                Memory::OpenCl(buffer) => return Ok(buffer.clone()),
                memory => memory.region()?,
            };
            if let Some(shown) = by_address.get(&region.as_ptr()) {
                return Ok(shown.clone());
            }
            let buffer = self.show_one(launcher, slot, region, notify)?;
            by_address.insert(region.as_ptr(), buffer.clone());
            Ok(buffer)
        };
        let buffers = slots
            .iter_mut()
            .map(|slot| slot.as_mut().map(&mut show_once).transpose());
        let buffers = buffers.collect::<Result<_>>()?;
        if self.distrusts_dma_bufs != distrusted {
            drop((buffers, by_address));
            return self.show(launcher, slots, notify);
        }
        Ok(buffers)
    }

    fn show_one(
        &mut self,
        launcher: &mut Launcher,
        slot: &mut Slot<'_>,
        region: &Region,
        notify: &dyn Fn(&str),
    ) -> Result<Buffer> {
        let (old, version) = (mem::take(self.of(region)?), slot.version());
        let is_distrusted = self.distrusts_dma_bufs && region.kind() == Kind::DmaBuf;
        let bytes = shown_bytes(launcher, region);
        let is_current = version.is_some() && old.version == version;
        let mut is_proven = old.is_proven;
        let can_serve = is_current && !is_distrusted && (old.is_writable || !slot.is_written);
        let mut is_writable = old.is_writable;
        let (buffer, is_copy) = match old.buffer {
            Some(copy) if old.is_copy => {
                if !is_current {
                    launcher.write(&copy, &slot.on_cpu()?.bytes()[..bytes])?;
                }
                (copy, true)
            }
            Some(shared) if can_serve => (shared, false),
            // OpenCL promises to see the CPU's writes only from before an import, so it is made anew.
            outdated => {
                drop(outdated);
                is_writable = slot.is_written;
                match self.import(launcher, slot, region, &mut is_proven)? {
                    Ok(shared) => (shared, false),
                    Err(reason) => {
                        let notice = format!("{COPIES}: {reason}");
                        if self.announced.insert(reason) {
                            notify(&notice);
                        }
                        let copy = launcher.upload(&slot.on_cpu()?.bytes()[..bytes])?;
                        self.copied_bytes += version.map_or(0, |_| bytes);
                        (copy, true)
                    }
                }
            }
        };
        *self.of(region)? = View {
            buffer: Some(buffer.clone()),
            is_proven,
            is_copy,
            is_writable,
            version,
        };
        Ok(buffer)
    }

    /// The region in place, or why it cannot be. A DMA-BUF is used only once a kernel has found the right
    /// bytes in it, since a wrong cache policy or descriptor would otherwise show only as a wrong result.
    fn import(
        &mut self,
        launcher: &mut Launcher,
        slot: &mut Slot<'_>,
        region: &Region,
        is_proven: &mut bool,
    ) -> Result<Result<Buffer, String>> {
        let is_dma_buf = region.kind() == Kind::DmaBuf;
        if is_dma_buf && self.distrusts_dma_bufs {
            return Ok(Err(OTHER_BYTES.into()));
        }
        let bytes = shown_bytes(launcher, region);
        let pages = Pages {
            address: region.as_ptr(),
            bytes,
            capacity: region.capacity(),
            dma_buf: region.fd().filter(|_| is_dma_buf).map(|fd| fd.as_raw_fd()),
            writable: slot.is_written,
        };
        // SAFETY: `Imports` keeps the pages mapped for as long as their view. The run's guard keeps the
        // CPU away until `take_back`, and once the CPU has written them this buffer is not used again.
        let buffer = match unsafe { launcher.import(pages) } {
            Ok(buffer) => buffer,
            Err(refusal) => return Ok(Err(refusal.to_string())),
        };
        if is_dma_buf && !*is_proven {
            let on_cpu = slot.on_cpu()?;
            let expected = &on_cpu.bytes()[..bytes];
            if !launcher.sees(&buffer, expected)? {
                self.distrusts_dma_bufs = true;
                return Ok(Err(OTHER_BYTES.into()));
            }
            *is_proven = expected.iter().any(|&byte| byte != 0);
        }
        Ok(Ok(buffer))
    }

    /// Lets the CPU see the bytes of the slot that a run may have `written`.
    pub(super) fn take_back(
        &mut self,
        launcher: &Launcher,
        slot: &mut Slot<'_>,
        written: impl Iterator<Item = Range<usize>>,
    ) -> Result<()> {
        let Ok(region) = slot.memory.region() else {
            return Ok(());
        };
        let view = self.of(region)?;
        let buffer = view.buffer.as_ref().expect("the slot was shown");
        if view.is_copy {
            let mut on_cpu = slot.on_cpu()?;
            let bytes = on_cpu.bytes_mut().expect("the slot is written");
            for range in written {
                launcher.read_at(buffer, range.start, &mut bytes[range])?;
            }
        } else {
            launcher.synchronise(buffer)?;
        }
        view.version = slot.version().map(|before| before + 1);
        Ok(())
    }

    pub(super) fn of(&mut self, region: &Region) -> Result<&mut View> {
        self.all.get_or_import(region, |_| Ok(View::default()))
    }
}

/// As much of `region` as a program can reach and one of the device's buffers can hold.
fn shown_bytes(launcher: &Launcher, region: &Region) -> usize {
    let most = launcher.device().buffer_bytes.min(limits::END);
    region.bytes().min(most)
}
