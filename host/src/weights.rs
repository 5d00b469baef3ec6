//! A model's blocks, one shared region each.

use std::{ops::Range, sync::Arc};

use heterovdiff_layout::{BlockLayout, PassInputs};

use crate::{Allocator, Error, Region, Result};

/// The one copy of a model's blocks that every engine reads. Clones share the pages.
#[derive(Clone, Debug)]
pub struct Weights {
    layout: BlockLayout,
    blocks: Arc<[Region]>,
}

impl Weights {
    /// Allocates `count` blocks and has `fill` write each one's [`BlockLayout::bytes`] bytes.
    ///
    /// # Errors
    /// The first error of the allocator or of `fill`.
    pub fn load<E: From<Error>>(
        allocator: &dyn Allocator,
        layout: BlockLayout,
        count: usize,
        mut fill: impl FnMut(usize, &mut [u8]) -> Result<(), E>,
    ) -> Result<Self, E> {
        let mut blocks = Vec::new();
        for block in 0..count {
            let region = Region::new(allocator, "weights", layout.bytes())?;
            fill(block, &mut region.write()?)?;
            blocks.push(region);
        }
        Ok(Self::from_regions(layout, blocks)?)
    }

    /// Uses regions that the caller has filled.
    ///
    /// # Errors
    /// Unless there is at least one, and each has [`BlockLayout::bytes`] bytes.
    pub fn from_regions(layout: BlockLayout, blocks: Vec<Region>) -> Result<Self> {
        let bytes = layout.bytes();
        Error::unless(
            !blocks.is_empty() && blocks.iter().all(|region| region.bytes() == bytes),
            format_args!("a model needs at least one block, each in a region of {bytes} bytes"),
        )?;
        let blocks = blocks.into();
        Ok(Self { layout, blocks })
    }

    /// The layout of every block.
    #[must_use]
    pub fn layout(&self) -> &BlockLayout {
        &self.layout
    }

    /// One region per block of the stack.
    #[must_use]
    pub fn blocks(&self) -> &[Region] {
        &self.blocks
    }

    /// Bytes of all blocks.
    #[must_use]
    pub fn bytes(&self) -> usize {
        self.layout.bytes() * self.blocks.len()
    }

    /// Checks the arguments of [`Executor::run_blocks`](crate::Executor::run_blocks), and returns
    /// the bytes of `hidden` that the pass uses.
    ///
    /// # Errors
    /// Names the first argument that does not fit.
    pub fn check_call(
        &self,
        blocks: &Range<usize>,
        pass: &PassInputs<'_>,
        hidden: &Region,
    ) -> Result<usize> {
        pass.validate(self.layout.shape())?;
        let (count, found) = (self.blocks.len(), hidden.bytes());
        let rule = format_args!("blocks {blocks:?} are not in a stack of {count}");
        Error::unless(self.blocks.get(blocks.clone()).is_some(), rule)?;
        let needed = pass.tokens * self.layout.shape().dim() * size_of::<f32>();
        let rule = format_args!("the hidden state has {found} bytes where {needed} are needed");
        Error::unless(found >= needed, rule)?;
        Ok(needed)
    }
}
