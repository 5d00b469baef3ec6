//! The one check that memory which arrives as addresses may become Rust references.

#![allow(unsafe_code)]

use core::ops::Range;
use core::ptr::NonNull;

#[derive(Default)]
struct Loan {
    name: &'static str,
    memory: usize,
    bytes: Range<usize>,
    written: bool,
}

/// Up to `N` named loans, of which none overlaps one that is written. An error is the name of the
/// earlier loan that a new one would overlap.
pub struct Ledger<const N: usize> {
    loans: [Loan; N],
    count: usize,
}

impl<const N: usize> Default for Ledger<N> {
    fn default() -> Self {
        let loans = core::array::from_fn(|_| Loan::default());
        Self { loans, count: 0 }
    }
}

impl<const N: usize> Ledger<N> {
    /// Whether `bytes` could be lent. In `memory` 0 they are addresses, and in any other offsets.
    pub fn check(
        &self,
        memory: usize,
        bytes: &Range<usize>,
        written: bool,
    ) -> Result<(), &'static str> {
        let clash = self.loans[..self.count].iter().find(|other| {
            let overlaps = bytes.start.max(other.bytes.start) < bytes.end.min(other.bytes.end);
            other.memory == memory && overlaps && (written || other.written)
        });
        clash.map_or(Ok(()), |other| Err(other.name))
    }

    /// Checks a loan, and records it.
    pub(crate) fn enter(
        &mut self,
        name: &'static str,
        memory: usize,
        bytes: Range<usize>,
        written: bool,
    ) -> Result<(), &'static str> {
        self.check(memory, &bytes, written)?;
        self.loans[self.count] = Loan {
            name,
            memory,
            bytes,
            written,
        };
        self.count += 1;
        Ok(())
    }

    /// # Safety
    /// `slice` is aligned and valid for `'a`. Meanwhile only loans of this ledger may write it.
    pub unsafe fn read<'a, T>(
        &mut self,
        name: &'static str,
        slice: NonNull<[T]>,
    ) -> Result<&'a [T], &'static str> {
        self.enter(name, 0, addresses(slice), false)?;
        // SAFETY: the caller's promise, and no loan writes it.
        Ok(unsafe { slice.as_ref() })
    }

    /// # Safety
    /// As for [`Ledger::read`]. It is also writable, and only loans of this ledger may read it.
    pub unsafe fn write<'a, T>(
        &mut self,
        name: &'static str,
        mut slice: NonNull<[T]>,
    ) -> Result<&'a mut [T], &'static str> {
        self.enter(name, 0, addresses(slice), true)?;
        // SAFETY: the caller's promise, and no other loan reaches it.
        Ok(unsafe { slice.as_mut() })
    }
}

fn addresses<T>(slice: NonNull<[T]>) -> Range<usize> {
    let start = slice.addr().get();
    start..start + slice.len() * size_of::<T>()
}
