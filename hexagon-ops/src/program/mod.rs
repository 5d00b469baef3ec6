//! Runs [programs](heterovdiff_layout::program) on the caller's memory, VTCM and threads.
//!
//! [`Prepared::new`] decides which locals stay in tiles, fuses row operations into the GEMM before
//! them, cuts long feed-forward layers into bands of rows, and lets locals that are never alive
//! together share scratch. No bit of a result depends on the workers, on the size of VTCM or on what
//! the scratch held.
//!
//! ```
//! use hexagon_ops::hvx_hmx_sys::model::Vtcm;
//! use hexagon_ops::layout::program::{Builder, Element, Op, Record, Shape, Size, Tensor};
//! use hexagon_ops::program::{self, Buffer, Prepared};
//! use hexagon_ops::{Npu, Serial};
//!
//! // x = x * x, on up to 100 rows of two values.
//! let x = Tensor::new(0, Element::F32, Shape::rows(Size::variable(0, 100), 2));
//! let mut records = [Record::EMPTY; 1];
//! let mut builder = Builder::in_place(&mut records);
//! builder.write(Op::Multiply(x, x), x);
//! let program = builder.program()?;
//!
//! let mut plan = vec![0; program::plan_bytes(program)];
//! let prepared = Prepared::new(program, &mut plan)?;
//! let mut scratch = vec![0; prepared.scratch_bytes()];
//! let (mut vtcm, mut values) = (Vtcm::new(program::VTCM_BYTES), [1_f32, 2.0, 3.0, 4.0]);
//! let mut buffers = [Buffer::writable(bytemuck::cast_slice_mut(&mut values))];
//! prepared.run(&mut Npu::new(&mut vtcm.lock(), &Serial), &mut buffers, &[2], &mut scratch)?;
//! assert_eq!(values, [1.0, 4.0, 9.0, 16.0]);
//! # Ok::<(), hexagon_ops::layout::program::Error>(())
//! ```

mod attention;
mod bands;
mod fuse;
mod gemm;
mod groups;
mod locals;
mod memory;
mod rows;
mod scratch;
mod stored;

use heterovdiff_layout::program::{Cause, Error, Kind, Program};
use hvx_hmx_sys::Tile;

use self::bands::Bands;
use self::fuse::Kernel;
use self::locals::Locals;
pub(crate) use self::locals::Note;
use self::memory::Memory;
pub use self::memory::{Buffer, Buffers};
use self::stored::Places;
use crate::arena::{ALIGN, Arena};
use crate::pipeline::pieces;
use crate::{Npu, Operation};

/// VTCM that is enough for any program. More makes it faster.
pub const VTCM_BYTES: usize = 4 << 20;

/// Bytes of the plan that [`Prepared::new`] writes for `program`, with any alignment.
#[must_use]
pub const fn plan_bytes(program: Program<'_>) -> usize {
    program.len() * size_of::<Note>() + align_of::<Note>()
}

/// A program with its plan. It holds no state between runs.
#[derive(Clone, Copy)]
pub struct Prepared<'a> {
    locals: Locals<'a>,
    scratch_tiles: usize,
    labels: &'a [u8],
}

impl<'a> Prepared<'a> {
    /// Plans `program` for its largest lengths, in `plan`.
    ///
    /// # Errors
    /// Only if `plan` has less than [`plan_bytes`].
    pub fn new(program: Program<'a>, plan: &'a mut [u8]) -> Result<Self, Error> {
        let short = Cause::Short {
            what: "plan",
            needed: plan_bytes(program),
            found: plan.len(),
        };
        let notes = Arena::new(plan).take(program.len());
        let notes = notes.map_err(|_| program.error(0, short))?;
        Ok(Self::with_notes(program, notes))
    }

    /// There is a note for each operation at the least.
    pub(crate) fn with_notes(program: Program<'a>, notes: &'a mut [Note]) -> Self {
        locals::trace(program, notes);
        Self {
            scratch_tiles: scratch::place(program, notes),
            locals: Locals { program, notes },
            labels: &[],
        }
    }

    /// Gives each operation the code of the [`Operation`] that [`Workers::mark`](crate::Workers::mark)
    /// is told for a kernel that starts with it. With 0 or no label, the kernel's kind names it.
    #[doc(hidden)]
    #[must_use]
    pub const fn with_labels(self, labels: &'a [u8]) -> Self {
        Self { labels, ..self }
    }

    /// Bytes of scratch for a run at any lengths, with any alignment and contents.
    #[must_use]
    pub const fn scratch_bytes(&self) -> usize {
        let bytes = self.scratch_tiles.saturating_mul(size_of::<Tile>());
        bytes.saturating_add(ALIGN)
    }

    /// Runs the program on a buffer for each slot.
    ///
    /// # Errors
    /// What [`Program::check_run`] refuses, or short scratch, before anything is written. Then short
    /// VTCM, a value that overflows or is not finite, or what `buffers` reports. After those the
    /// outputs may be partly written.
    pub fn run(
        &self,
        npu: &mut Npu<'_>,
        buffers: &mut dyn Buffers,
        lengths: &[usize],
        scratch: &mut [u8],
    ) -> Result<(), Error> {
        let (locals, program) = (self.locals, self.locals.program);
        program.check_run(&|slot| buffers.binding(slot), lengths)?;
        let (needed, found) = (self.scratch_bytes(), scratch.len());
        if found < needed {
            return Err(program.error(0, crate::Error::Scratch { needed, found }.into()));
        }
        let mut scratch = Arena::new(scratch);
        scratch.align();
        let mut run = Run {
            npu,
            memory: Memory::new(buffers, scratch.rest()),
            places: Places {
                locals,
                lengths,
                band: None,
            },
            labels: self.labels,
            scope: Operation::Rows,
        };
        let mut first = 0;
        while let Some((kernel, count)) = Kernel::at(locals, first) {
            first = match Bands::at(locals, &kernel, first) {
                Some(bands) => run.bands(&bands).map(|()| bands.operations.end)?,
                None => run.kernel(&kernel, first).map(|()| first + count)?,
            };
        }
        Ok(())
    }
}

/// One run of a program.
struct Run<'a, 'v> {
    npu: &'a mut Npu<'v>,
    memory: Memory<'a>,
    places: Places<'a>,
    labels: &'a [u8],
    /// What the current kernel is timed as.
    scope: Operation,
}

impl Run<'_, '_> {
    /// `first` is the number of its first operation.
    fn kernel(&mut self, kernel: &Kernel, first: usize) -> Result<(), Error> {
        self.scope = Operation::labelled(self.labels, first).unwrap_or(match kernel {
            Kernel::Gemm(_) => Operation::Gemm,
            Kernel::Attention(..) => Operation::Attention,
            Kernel::Append(..) => Operation::Append,
            Kernel::Groups(one) if one.op.kind() == Kind::Select => Operation::Select,
            Kernel::Groups(_) => Operation::Pool,
            Kernel::Norm(..) | Kernel::Rows(_) => Operation::Rows,
        });
        let owner = self
            .places
            .band
            .as_ref()
            .map_or(first, |(bands, _)| bands.operations.start);
        let room = scratch::room(self.places.locals, kernel, owner);
        let outcome = match kernel {
            Kernel::Gemm(fused) => self.gemm(fused, room),
            Kernel::Attention(op, output) => self.attention(op, output, room),
            Kernel::Append(input, output) => self.append(input, output, room),
            Kernel::Groups(operation) => self.on_groups(operation, room),
            Kernel::Norm(op, output) => self.norm(op, output),
            Kernel::Rows(operation) => self.row_operation(operation),
        };
        outcome.map_err(|cause| self.places.locals.program.error(first, cause))
    }

    fn bands(&mut self, bands: &Bands) -> Result<(), Error> {
        for rows in pieces(bands.tokens.at(self.places.lengths), bands.rows) {
            self.places.band = Some((bands.clone(), rows));
            let mut first = bands.operations.start;
            while first < bands.operations.end
                && let Some((kernel, count)) = Kernel::at(self.places.locals, first)
            {
                self.kernel(&kernel, first)?;
                first += count;
            }
        }
        self.places.band = None;
        Ok(())
    }
}

impl From<crate::Error> for Cause {
    fn from(error: crate::Error) -> Self {
        let short = |what, needed, found| Self::Short {
            what,
            needed,
            found,
        };
        match error {
            crate::Error::Vtcm { needed, found } => short("VTCM", needed, found),
            crate::Error::Scratch { needed, found } => short("scratch", needed, found),
            crate::Error::Overflow(_) => Self::Overflow,
            crate::Error::NotFinite(_) => Self::NotFinite,
            crate::Error::Layout(_) => Self::Invalid("operands", "do not suit the kernel"),
        }
    }
}
