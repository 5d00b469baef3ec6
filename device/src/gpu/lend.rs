//! A region that stays with the GPU through many runs, such as a hidden state through its blocks.

use super::{Gpu, Session};
use crate::buffer::Memory;
use crate::engine::Slot;
use crate::memory::{Access, Region};
use crate::{Buffer, Result};

impl Gpu {
    /// Gives `work` the GPU's view of `region`, whose first `bytes` its runs may write. The CPU sees
    /// them only afterwards, so a device that needs a copy moves them once each way, not at each run.
    #[doc(hidden)]
    pub fn lend(
        &self,
        region: &Region,
        bytes: usize,
        work: impl FnOnce(&Buffer) -> Result<()>,
    ) -> Result<()> {
        let mut slot = Slot {
            memory: &Memory::Imported(region.clone()),
            is_written: true,
            hold: Some(region.hold(Access::Write)?),
        };
        let shown = self.session().show(&mut slot, region)?;
        let outcome = Buffer::new(Memory::OpenCl(shown)).and_then(|buffer| work(&buffer));

        let Session {
            launcher, views, ..
        } = &mut *self.lock();
        let taken = (launcher.check_not_frozen().map_err(Into::into))
            .and_then(|()| views.take_back(launcher, &mut slot, std::iter::once(0..bytes)));
        match launcher.check_not_frozen() {
            // The view cannot serve again, and would hold its pages or a copy through a decode.
            Ok(()) => views.all.remove(region),
            // A kernel may yet write the pages.
            Err(_) => region.abandon(),
        }
        outcome.and(taken)
    }
}
