//! The instruction model on raw registers and addresses, to run a silicon build's own instructions.

#[cfg(not(target_arch = "hexagon"))]
pub use crate::model::channel_major::*;
use crate::model::qfloat::{Qf16, Qf32, Qf32Pair};
pub use crate::model::units::note_clean;
pub use crate::units::*;
use crate::{Pair, Pred, Vector};

/// A vector register, then the hidden state that a qfloat result has beside it.
pub type Register = [Vector; 2];

/// An instruction. It takes its source registers in assembly order, a pair as `lo` then `hi`, and
/// returns one register or a pair. A predicate is a vector of bytes that are 0 or 255.
pub type Operation = fn(&mut &[Register]) -> [Register; 2];

/// The instructions that QEMU lacks, by their names in [`crate::hvx`].
pub const OPERATIONS: &[(&str, Operation)] = crate::hvx::UNEMULATED;

pub(crate) trait Operand {
    fn take(registers: &mut &[Register]) -> Self;
    fn registers(self) -> [Register; 2];
}

fn next(registers: &mut &[Register]) -> Register {
    *registers.split_off_first().expect("an operand is missing")
}

fn plain(vector: Vector) -> Register {
    [vector, Vector::zero()]
}

macro_rules! operands {
    ($($type:ty: |$from:ident| $take:expr, |$value:ident| $registers:expr;)*) => {$(
        impl Operand for $type {
            fn take($from: &mut &[Register]) -> Self {
                $take
            }

            fn registers(self) -> [Register; 2] {
                let $value = self;
                $registers
            }
        }
    )*};
}

operands! {
    Vector: |from| next(from)[0], |v| [plain(v); 2];
    Pred: |from| Pred(next(from)[0]), |q| [plain(q.0); 2];
    Pair: |from| Pair { lo: next(from)[0], hi: next(from)[0] }, |w| [plain(w.lo), plain(w.hi)];
    i32: |from| next(from)[0].lanes()[0], |r| [plain(Vector::from_lanes([r; 32])); 2];
    i64: |from| next(from)[0].lanes()[0], |p| [plain(Vector::from_lanes([p; 16])); 2];
    Qf16: |from| Qf16(next(from)), |v| [v.0; 2];
    Qf32: |from| Qf32(next(from)), |v| [v.0; 2];
    Qf32Pair: |from| Qf32Pair([Qf32(next(from)), Qf32(next(from))]), |w| w.0.map(|v| v.0);
}
