//! Working memory that an engine's stages use in turn.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::{Allocator, Region};
use crate::Result;

/// Numbered scratch regions. An engine runs the denoiser and the decoder in turn, so both take
/// their scratch from one arena and the peak is the larger of the two, not the sum. Clones share
/// the regions; engines that run at the same time need an arena each.
#[derive(Clone)]
pub struct Arena {
    allocator: Arc<dyn Allocator>,
    slots: Arc<Mutex<Vec<Option<Region>>>>,
}

impl Arena {
    /// An empty arena.
    #[must_use]
    pub fn new(allocator: Arc<dyn Allocator>) -> Self {
        let slots = Arc::default();
        Self { allocator, slots }
    }

    /// Region number `slot`, with at least `bytes` bytes. It is replaced if it was smaller, and
    /// holds whatever its last user left. Take it for each stage rather than keeping it.
    ///
    /// # Errors
    /// If the allocator refuses.
    pub fn region(&self, slot: usize, bytes: usize) -> Result<Region> {
        let mut slots = self.slots();
        if slots.len() <= slot {
            slots.resize(slot + 1, None);
        }
        let region = match slots[slot].take().filter(|region| region.bytes() >= bytes) {
            Some(region) => region,
            None => Region::new(&*self.allocator, "arena", bytes)?,
        };
        Ok(slots[slot].insert(region).clone())
    }

    /// Where the regions come from, for buffers that must outlive a stage.
    #[must_use]
    pub fn allocator(&self) -> &dyn Allocator {
        &*self.allocator
    }

    /// Bytes held now.
    #[must_use]
    pub fn bytes(&self) -> usize {
        self.slots().iter().flatten().map(Region::bytes).sum()
    }

    /// Lets go of every region.
    #[doc(hidden)]
    pub fn clear(&self) {
        self.slots().clear();
    }

    fn slots(&self) -> MutexGuard<'_, Vec<Option<Region>>> {
        self.slots.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
