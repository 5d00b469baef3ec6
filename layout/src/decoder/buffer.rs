//! Places in the decoder's arena.

use core::ops::Range;

use crate::LayoutError;

const OUTSIDE: LayoutError = LayoutError::Shape("a decoder buffer must lie in the arena");

/// Consecutive rows of one frame. The arena is a list of banks, each a separate allocation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Buffer {
    /// Which bank.
    pub bank: usize,
    /// The first byte, a multiple of 128.
    pub offset: usize,
    /// The number of bytes.
    pub len: usize,
}

impl Buffer {
    /// The buffer's bytes within its bank.
    #[must_use]
    pub const fn bytes(&self) -> Range<usize> {
        self.offset..self.offset.saturating_add(self.len)
    }

    /// Borrows this buffer for writing and the rest of the arena for reading.
    ///
    /// # Errors
    /// If the buffer is not within `banks`.
    pub fn split<'a, 'b>(
        &self,
        banks: &'a mut [&'b mut [u8]],
    ) -> Result<(&'a mut [u8], Sources<'a, 'b>), LayoutError> {
        let (earlier, rest) = banks.split_at_mut_checked(self.bank).ok_or(OUTSIDE)?;
        let (bank, later) = rest.split_first_mut().ok_or(OUTSIDE)?;
        let (head, rest) = bank.split_at_mut_checked(self.offset).ok_or(OUTSIDE)?;
        let (target, tail) = rest.split_at_mut_checked(self.len).ok_or(OUTSIDE)?;
        let sources = Sources {
            earlier,
            head,
            tail_offset: self.offset + self.len,
            tail,
            later,
        };
        Ok((target, sources))
    }
}

/// The arena without the buffer that a step writes.
#[derive(Clone, Copy, Debug)]
pub struct Sources<'a, 'b> {
    earlier: &'a [&'b mut [u8]],
    head: &'a [u8],
    tail_offset: usize,
    tail: &'a [u8],
    later: &'a [&'b mut [u8]],
}

impl<'a> Sources<'a, '_> {
    /// The bytes of `buffer`.
    ///
    /// # Errors
    /// If the buffer is not within the arena, or overlaps the one being written.
    pub fn get(&self, buffer: Buffer) -> Result<&'a [u8], LayoutError> {
        let bytes = buffer.bytes();
        match buffer.bank.checked_sub(self.earlier.len()) {
            None => self.earlier[buffer.bank].get(bytes),
            Some(0) if bytes.start < self.tail_offset => self.head.get(bytes),
            Some(0) => {
                self.tail[..].get(bytes.start - self.tail_offset..bytes.end - self.tail_offset)
            }
            Some(past) => self.later.get(past - 1).and_then(|bank| bank.get(bytes)),
        }
        .ok_or(OUTSIDE)
    }
}
