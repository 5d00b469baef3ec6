//! Memory behind a cache that holds only NaN, for kernels whose DMA bypasses it.
//!
//! A kernel that loads an operand without DMA gets NaN here. One that stores without DMA is stopped
//! when DMA reaches that line, or else its store is missing from the result.

#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ptr::NonNull;

use bytemuck::{Pod, cast_slice_mut};
use hvx_hmx_sys::model::CachedRegion;

pub struct Behind<'a, T> {
    region: CachedRegion,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

impl<'a, T: Pod> Behind<'a, T> {
    pub fn new(memory: &'a mut [T]) -> Self {
        let (len, bytes) = (memory.len(), cast_slice_mut::<T, u8>(memory));
        let saved = bytes.to_vec();
        bytes.fill(0xFF);
        let shared = NonNull::from(bytes).cast();
        // SAFETY: the memory is borrowed for as long as the region exists.
        let region = unsafe { CachedRegion::new(shared, saved.len()) };
        // SAFETY: as above.
        unsafe { shared.as_ptr().copy_from(saved.as_ptr(), saved.len()) };
        Self {
            region,
            len,
            borrow: PhantomData,
        }
    }

    pub fn view(&mut self) -> &mut [T] {
        // SAFETY: the view is as long and as aligned as the memory, and `self` owns it.
        unsafe { NonNull::slice_from_raw_parts(self.region.view().cast(), self.len).as_mut() }
    }
}
