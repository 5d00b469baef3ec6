//! Chooses where buffers lie. It holds no memory itself.

use alloc::vec::Vec;
use core::ops::Range;

use crate::decoder::Buffer;

/// A first-fit allocator over as many banks as it takes.
pub(super) struct BankAllocator {
    bank_bytes: usize,
    banks: Vec<Bank>,
}

struct Bank {
    /// In order of offset.
    taken: Vec<Range<usize>>,
    capacity: usize,
    peak: usize,
}

impl Bank {
    fn take(&mut self, len: usize) -> Option<usize> {
        let mut start = 0;
        let mut index = 0;
        while let Some(next) = self
            .taken
            .get(index)
            .filter(|next| next.start - start < len)
        {
            start = next.end;
            index += 1;
        }
        (len <= self.capacity - start).then(|| {
            self.taken.insert(index, start..start + len);
            self.peak = self.peak.max(start + len);
            start
        })
    }
}

impl BankAllocator {
    pub fn new(bank_bytes: usize) -> Self {
        let banks = Vec::new();
        Self { bank_bytes, banks }
    }

    /// A buffer too large for a bank gets a longer one, which the planner may then reject.
    pub fn take(&mut self, len: usize) -> Buffer {
        let mut bank = 0;
        loop {
            if bank == self.banks.len() {
                self.banks.push(Bank {
                    taken: Vec::new(),
                    capacity: len.max(self.bank_bytes),
                    peak: 0,
                });
            }
            if let Some(offset) = self.banks[bank].take(len) {
                return Buffer { bank, offset, len };
            }
            bank += 1;
        }
    }

    pub fn release(&mut self, buffer: Buffer) {
        (self.banks[buffer.bank].taken).retain(|taken| taken.start != buffer.offset);
    }

    /// The bytes that each bank must have.
    pub fn peaks(&self) -> Vec<usize> {
        self.banks.iter().map(|bank| bank.peak).collect()
    }
}
