//! Programs: lists of operations on tensors, which every device runs and which know no model.
//!
//! A [`Builder`] collects operations. Their tensors lie in the caller's buffers, which are named by
//! slot and bound at each run, or are *locals*: results that only later operations read, and that
//! the device lays out as it likes.
//!
//! ```
//! use heterovdiff_layout::program::*;
//!
//! // hidden += linear(rms_norm(hidden)), for up to 256 tokens.
//! let (weights, state, tokens) = (0, 1, Size::variable(0, 256));
//! let hidden = Tensor::new(state, Element::F32, Shape::rows(tokens, 64));
//! let mut records = [Record::EMPTY; 3];
//! let mut builder = Builder::in_place(&mut records);
//! let normalised = builder.local(Norm::rms(hidden, 1e-6));
//! let update = builder.local(Gemm::new(normalised, Matrix::new(weights, 64, 64)));
//! builder.write(Op::Add(hidden, update), hidden);
//!
//! let program = builder.program()?;
//! assert_eq!(program.buffer_bytes(state), 256 * 64 * 4);
//! # Ok::<(), Error>(())
//! ```

// Sizes come from outside, and the DSP's `usize` has 32 bits, so no operation here may overflow.
#![deny(clippy::arithmetic_side_effects)]

mod binding;
mod builder;
mod check;
mod error;
mod groups;
mod operation;
mod precision;
mod record;
mod retries;
mod tensor;

pub use binding::{Binding, Use};
pub use builder::Builder;
pub use check::limits;
pub use error::{Cause, Error};
pub use groups::{Groups, Pool, Select, Unpool};
pub use operation::{
    Access, Activate, Activation, Attention, Gemm, Kind, Norm, NormKind, Op, Operation, Pairing,
    Rope,
};
pub use precision::Precision;
pub use record::{Record, TensorRecord, code};
pub use retries::ScoreBlocks;
pub use tensor::{Element, Matrix, Place, Shape, Size, Tensor};

/// A checked list of operations. Every device accepts every `Program`.
#[derive(Clone, Copy, Debug)]
pub struct Program<'a> {
    /// Whole [`Record`]s, with any alignment.
    bytes: &'a [u8],
}

/// A copy of a [`Program`], which needs no second check.
#[cfg(feature = "alloc")]
#[derive(Clone, Debug)]
pub struct OwnedProgram(alloc::boxed::Box<[u8]>);

#[cfg(feature = "alloc")]
impl OwnedProgram {
    /// The program.
    #[must_use]
    pub fn program(&self) -> Program<'_> {
        Program { bytes: &self.0 }
    }
}

#[cfg(feature = "alloc")]
impl From<Program<'_>> for OwnedProgram {
    fn from(program: Program<'_>) -> Self {
        Self(program.bytes.into())
    }
}

impl<'a> Program<'a> {
    /// Reads [`Record`]s, and checks all that does not depend on a run's buffers and lengths.
    ///
    /// # Errors
    /// Names the first operation that is malformed, aliased or too large.
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Error> {
        let program = Self { bytes };
        for (number, bytes) in bytes.chunks(size_of::<Record>()).enumerate() {
            let operation = Record::read(bytes).and_then(|record| record.decode());
            let operation = operation.map_err(|cause| Error::new(number, None, cause))?;
            check::operation(&program, number, &operation)
                .map_err(|cause| Error::new(number, Some(operation.op.kind()), cause))?;
        }
        Ok(program)
    }

    /// What [`Program::parse`] reads.
    #[must_use]
    pub const fn as_bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// The number of operations.
    #[must_use]
    pub const fn len(&self) -> usize {
        self.bytes.len().div_ceil(size_of::<Record>())
    }

    /// Whether there is no operation.
    #[must_use]
    pub const fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// The operation of this number, counted from 0.
    #[must_use]
    pub fn get(&self, number: usize) -> Option<Operation> {
        let bytes = self.bytes.chunks(size_of::<Record>()).nth(number)?;
        Record::read(bytes).and_then(|record| record.decode()).ok()
    }

    /// The operations, in order.
    pub fn operations(&self) -> impl DoubleEndedIterator<Item = Operation> + use<'a> {
        let program = *self;
        (0..self.len()).filter_map(move |number| program.get(number))
    }

    /// The size of a buffer that serves `slot` at any lengths; 0 if the slot is unused.
    #[must_use]
    pub fn buffer_bytes(&self, slot: usize) -> usize {
        let accesses = self.operations().flat_map(|one| one.accesses(&[]));
        let ends = accesses.filter(|access| access.slot == slot);
        ends.map(|access| access.bytes.end).max().unwrap_or(0)
    }

    /// Blames `cause` on the operation of this number.
    #[must_use]
    pub fn error(&self, number: usize, cause: Cause) -> Error {
        Error::new(number, self.get(number).map(|one| one.op.kind()), cause)
    }
}
