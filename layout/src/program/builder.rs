//! Collects operations into a program.

#[cfg(feature = "alloc")]
use alloc::vec::Vec;

use super::{Cause, Element, Error, Op, Operation, Place, Program, Record, Tensor};

/// Collects operations. Nothing is checked before [`Builder::program`].
pub struct Builder<'a> {
    records: Records<'a>,
    /// Operations given, which may be more than there is room for.
    count: usize,
}

enum Records<'a> {
    #[cfg(feature = "alloc")]
    Owned(Vec<Record>),
    Borrowed(&'a mut [Record]),
}

impl Records<'_> {
    fn as_slice(&self) -> &[Record] {
        match self {
            #[cfg(feature = "alloc")]
            Self::Owned(records) => records,
            Self::Borrowed(records) => records,
        }
    }
}

#[cfg(feature = "alloc")]
impl Default for Builder<'static> {
    fn default() -> Self {
        Self::new()
    }
}

#[cfg(feature = "alloc")]
impl Builder<'static> {
    /// An empty program, which grows as needed.
    #[must_use]
    pub const fn new() -> Self {
        let records = Records::Owned(Vec::new());
        Self { records, count: 0 }
    }
}

impl<'a> Builder<'a> {
    /// An empty program in the caller's memory, with a record for each operation.
    #[must_use]
    pub const fn in_place(records: &'a mut [Record]) -> Self {
        let records = Records::Borrowed(records);
        Self { records, count: 0 }
    }

    /// Adds an operation whose result stays inside the device, in at least FP16.
    pub fn local(&mut self, op: impl Into<Op>) -> Tensor {
        self.local_as(Element::F16, op)
    }

    /// Adds an operation whose result stays inside the device, in at least `element`.
    pub fn local_as(&mut self, element: Element, op: impl Into<Op>) -> Tensor {
        let op = op.into();
        let output = Tensor::placed(Place::Local(self.count), element, op.shape());
        self.write(op, output);
        output
    }

    /// Adds an operation whose result goes to one of the caller's buffers.
    pub fn write(&mut self, op: impl Into<Op>, output: Tensor) {
        let op = op.into();
        let record = Record::encode(&Operation { op, output });
        match &mut self.records {
            #[cfg(feature = "alloc")]
            Records::Owned(records) => records.push(record),
            Records::Borrowed(records) => {
                if let Some(free) = records.get_mut(self.count) {
                    *free = record;
                }
            }
        }
        self.count = self.count.saturating_add(1);
    }

    pub(crate) const fn count(&self) -> usize {
        self.count
    }

    /// The operations so far, checked.
    ///
    /// # Errors
    /// As [`Program::parse`], or if there were too few records.
    pub fn program(&self) -> Result<Program<'_>, Error> {
        let records = self.records.as_slice();
        let full = Cause::Invalid("builder", "has no record left");
        let used = records.get(..self.count);
        let used = used.ok_or(Error::new(records.len(), None, full))?;
        Program::parse(bytemuck::cast_slice(used))
    }

    /// The operations so far, for a caller who knows them to be valid but for their size, and has
    /// limits of its own.
    #[doc(hidden)]
    #[must_use]
    pub fn unchecked(&self) -> Program<'_> {
        let records = self.records.as_slice();
        let bytes = bytemuck::cast_slice(records.get(..self.count).unwrap_or(records));
        Program { bytes }
    }
}
