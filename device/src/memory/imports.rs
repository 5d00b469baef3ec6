//! A driver's views of regions, made once each.

use std::sync::{Arc, Weak};

use super::region::{Backing, Region, Shared};

/// Remembers a driver's view `T` of each region, such as a `cl_mem` or a DSP mapping. The pages
/// outlive their view, and a view is dropped once its region has no handle left.
pub struct Imports<T> {
    entries: Vec<Entry<T>>,
}

/// Fields drop in this order: the view before its pages.
struct Entry<T> {
    view: T,
    region: Weak<Shared>,
    _pages: Arc<dyn Backing>,
}

impl<T> Default for Imports<T> {
    fn default() -> Self {
        let entries = Vec::new();
        Self { entries }
    }
}

impl<T> Imports<T> {
    /// The view of `region`, made by `import` the first time. A view must not hold a [`Region`],
    /// or it would never be dropped.
    ///
    /// # Errors
    /// That of `import`.
    pub fn get_or_import<E>(
        &mut self,
        region: &Region,
        import: impl FnOnce(&Region) -> Result<T, E>,
    ) -> Result<&mut T, E> {
        self.prune();
        let index = match self.position(region) {
            Some(index) => index,
            None => {
                self.entries.push(Entry {
                    view: import(region)?,
                    region: Arc::downgrade(&region.0),
                    _pages: Arc::clone(&region.0.backing),
                });
                self.entries.len() - 1
            }
        };
        Ok(&mut self.entries[index].view)
    }

    /// The view of `region`, if it has been imported.
    #[must_use]
    pub fn get(&self, region: &Region) -> Option<&T> {
        Some(&self.entries[self.position(region)?].view)
    }

    /// Drops the view of each region that has no handle left.
    #[doc(hidden)]
    pub fn prune(&mut self) {
        self.entries.retain(|entry| entry.region.strong_count() > 0);
    }

    /// Drops the view of `region`, if it has one.
    #[cfg(any(feature = "gpu", feature = "npu"))]
    pub(crate) fn remove(&mut self, region: &Region) {
        if let Some(index) = self.position(region) {
            self.entries.remove(index);
        }
    }

    fn position(&self, region: &Region) -> Option<usize> {
        let wanted = Arc::as_ptr(&region.0);
        self.entries
            .iter()
            .position(|entry| entry.region.as_ptr() == wanted)
    }
}
