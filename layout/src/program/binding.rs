//! The rules for one run's buffers and lengths. They are the same for every device.

use super::{Cause, Error, Op, Operation, Program, Size, limits};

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
    /// Checks a run before any of it happens. `buffers` gives the binding of each slot from 0 on,
    /// and `None` after the last.
    ///
    /// A buffer that is written must share no byte with another slot's. So all that can alias is
    /// in one slot, where [`Program::parse`] has seen it.
    ///
    /// # Errors
    /// Names the first operation for which a length is out of range, or a buffer is missing, short,
    /// misaligned, read-only or shared.
    pub fn check_run(
        &self,
        buffers: &dyn Fn(usize) -> Option<Binding>,
        lengths: &[usize],
    ) -> Result<(), Error> {
        let mut is_alone = [false; limits::SLOTS];
        self.operations()
            .enumerate()
            .try_for_each(|(number, operation)| {
                check_lengths(&operation, lengths)
                    .and_then(|()| check_buffers(&operation, buffers, lengths, &mut is_alone))
                    .map_err(|cause| self.error(number, cause))
            })
    }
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

/// `is_alone` remembers the written slots that have been compared with all others.
fn check_buffers(
    operation: &Operation,
    buffers: &dyn Fn(usize) -> Option<Binding>,
    lengths: &[usize],
    is_alone: &mut [bool; limits::SLOTS],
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
        if access.written && !core::mem::replace(&mut is_alone[slot], true) {
            Cause::unless(buffer.writable, name, "must be in a writable buffer")?;
            let mut all = (0..limits::SLOTS).map_while(buffers).enumerate();
            if let Some((other, _)) = all.find(|(at, one)| *at != slot && one.overlaps(&buffer)) {
                return Err(Cause::SharedBuffer { slot, other });
            }
        }
    }
    Ok(())
}
