//! The rules for one run's buffers and lengths. They are the same for every device.

use super::{Access, Cause, Error, Op, Operation, Program, Size, limits};

/// What [`Program::check_run`] needs to know of a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Binding {
    /// Tells apart memories that share no byte, such as descriptors; 0 for plain addresses.
    pub memory: u64,
    /// Its first byte in that memory.
    pub start: usize,
    /// Its length.
    pub bytes: usize,
    /// Whether a program may write it.
    pub writable: bool,
}

impl Binding {
    /// A buffer of `bytes` from byte `start` of `memory`.
    #[must_use]
    pub const fn new(memory: u64, start: usize, bytes: usize, writable: bool) -> Self {
        Self {
            memory,
            start,
            bytes,
            writable,
        }
    }

    fn overlaps(&self, other: &Self) -> bool {
        let end = |one: &Self| one.start.saturating_add(one.bytes);
        self.memory == other.memory && self.start.max(other.start) < end(self).min(end(other))
    }
}

impl Program<'_> {
    /// Checks a run before any of it happens. `buffers` gives a slot's binding, if it has one.
    ///
    /// A buffer that is written must share no byte with that of another slot which the program
    /// uses. So all that can alias is in one slot, where [`Program::parse`] has seen it.
    ///
    /// # Errors
    /// Names the first operation for which a length is out of range, or a buffer is missing, short,
    /// misaligned, read-only or shared.
    pub fn check_run(
        &self,
        buffers: &dyn Fn(usize) -> Option<Binding>,
        lengths: &[usize],
    ) -> Result<(), Error> {
        let mut uses = [Use::Never; limits::SLOTS];
        for (number, operation) in self.operations().enumerate() {
            check_lengths(&operation, lengths)
                .and_then(|()| check_buffers(&operation, buffers, lengths, &mut uses))
                .map_err(|cause| self.error(number, cause))?;
        }
        let Some((slot, other)) = find_shared(buffers, &uses) else {
            return Ok(());
        };
        let writes = |one: Operation| one.output.place.slot() == Some(slot);
        let number = self.operations().position(writes).unwrap_or(0);
        Err(self.error(number, Cause::SharedBuffer { slot, other }))
    }

    /// What the program does with each slot, up to the last that it uses.
    #[doc(hidden)]
    pub fn slot_uses(&self) -> impl Iterator<Item = Use> + use<> {
        let mut uses = [Use::Never; limits::SLOTS];
        for access in self.operations().flat_map(|one| one.accesses(&[])) {
            uses[access.slot].note(&access);
        }
        let last = uses.iter().rposition(|one| *one != Use::Never);
        uses.into_iter()
            .take(last.map_or(0, |last| last.saturating_add(1)))
    }
}

/// The most that a program does with a slot.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Use {
    Never,
    Read,
    Written,
}

impl Use {
    fn note(&mut self, access: &Access) {
        let now = if access.written {
            Self::Written
        } else {
            Self::Read
        };
        *self = now.max(*self);
    }
}

/// A written slot, and another that shares its bytes.
fn find_shared(
    buffers: &dyn Fn(usize) -> Option<Binding>,
    uses: &[Use; limits::SLOTS],
) -> Option<(usize, usize)> {
    let slots = |least: Use| {
        let used = (0..limits::SLOTS).filter(move |&slot| uses[slot] >= least);
        used.filter_map(|slot| Some((slot, buffers(slot)?)))
    };
    slots(Use::Written).find_map(|(slot, written)| {
        let shared = slots(Use::Read).find(|(other, one)| *other != slot && one.overlaps(&written));
        shared.map(|(other, _)| (slot, other))
    })
}

fn check_lengths(operation: &Operation, lengths: &[usize]) -> Result<(), Cause> {
    let Operation { op, output } = operation;
    let check = |size: Size| {
        let Some(length) = size.length() else {
            return Ok(());
        };
        match (lengths.get(length).copied(), size.most()) {
            (Some(found), most) if (1..=most).contains(&found) => Ok(()),
            (found, most) => Err(Cause::Length {
                length,
                most,
                found,
            }),
        }
    };
    for shape in op.inputs().map(|(_, x)| x.shape).chain([output.shape]) {
        check(shape.tokens).and(check(shape.channels))?;
    }
    match op {
        Op::Attention(op) => check(op.last_key_count),
        Op::Append(input) => Cause::unless(
            input.shape.tokens.at(lengths) <= output.shape.tokens.at(lengths),
            "cache",
            "must count the new tokens among its own",
        ),
        _ => Ok(()),
    }
}

/// Also notes in `uses` what the operation does with each slot.
fn check_buffers(
    operation: &Operation,
    buffers: &dyn Fn(usize) -> Option<Binding>,
    lengths: &[usize],
    uses: &mut [Use; limits::SLOTS],
) -> Result<(), Cause> {
    for access in operation.accesses(lengths) {
        let (name, slot, needed) = (access.name, access.slot, access.bytes.end);
        let buffer = match buffers(slot) {
            Some(buffer) if needed <= buffer.bytes => buffer,
            other => {
                return Err(Cause::Outside {
                    name,
                    slot,
                    needed,
                    found: other.map(|buffer| buffer.bytes),
                });
            }
        };
        Cause::unless(
            buffer.start.is_multiple_of(access.align),
            name,
            "must be in a buffer that is aligned to the element, or to 2048 for a cache",
        )?;
        let is_allowed = buffer.writable || !access.written;
        Cause::unless(is_allowed, name, "must be in a writable buffer")?;
        uses[slot].note(&access);
    }
    Ok(())
}
