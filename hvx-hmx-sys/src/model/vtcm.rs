//! VTCM on a host.

use core::marker::PhantomData;
use core::ops::{Deref, DerefMut};
use std::vec::Vec;

use super::{lock_hmx, unlock_hmx};
use crate::hmx::PAGE;

/// Memory that the instruction model accepts as VTCM. Like the real one, it starts on a 1 MiB line
/// and holds whatever its last user left, which here is NaN.
pub struct Vtcm {
    memory: Vec<u8>,
    bytes: usize,
}

impl Vtcm {
    /// A V79 has 8 MiB.
    pub fn new(bytes: usize) -> Self {
        let mut vtcm = Self {
            memory: std::vec![0; bytes + PAGE],
            bytes,
        };
        vtcm.aligned().fill(0xFF);
        vtcm
    }

    /// Gives the calling thread HMX and this memory.
    pub fn lock(&mut self) -> Locked<'_> {
        let bytes = self.aligned();
        // SAFETY: the guard borrows the memory until it unlocks.
        unsafe { lock_hmx(bytes.as_mut_ptr(), bytes.len()) };
        Locked {
            bytes,
            thread: PhantomData,
        }
    }

    fn aligned(&mut self) -> &mut [u8] {
        let padding = self.memory.as_ptr().addr().wrapping_neg() % PAGE;
        &mut self.memory[padding..][..self.bytes]
    }
}

/// The bytes of a [`Vtcm`], and the HMX lock.
pub struct Locked<'a> {
    bytes: &'a mut [u8],
    thread: PhantomData<*mut ()>,
}

impl Deref for Locked<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.bytes
    }
}

impl DerefMut for Locked<'_> {
    fn deref_mut(&mut self) -> &mut [u8] {
        self.bytes
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        unlock_hmx();
    }
}
