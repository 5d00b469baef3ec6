//! How far each engine's result may be from FP64.

use alloc::vec;
use alloc::vec::Vec;
use core::fmt;

use heterovdiff_layout::program::{Access, Element, Kind, Operation, Place, Program};

use crate::bounds;

/// What runs a program, as far as its accuracy goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Engine {
    /// The Hexagon NPU, real or emulated.
    Npu,
    /// OpenCL.
    Gpu,
    /// FP32 on the host.
    Cpu,
    /// The NPU at [`Precision::Int8`](heterovdiff_layout::program::Precision::Int8), where GEMM and
    /// attention have the GPU's bounds.
    NpuInt8,
}

impl Engine {
    /// Every engine, at its default precision.
    pub const ALL: &[Self] = &[Self::Npu, Self::Gpu, Self::Cpu];
}

/// How a result's error is measured.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Measure {
    /// [`relative_l1`](crate::metrics::relative_l1), for attention.
    RelativeL1,
    /// [`relative_l2`](crate::metrics::relative_l2).
    RelativeL2,
    /// The largest relative error of any one value.
    Worst,
    /// How many values are not the nearest of their type.
    Misrounded,
    /// How far a key that was not selected scores above one that was, at worst. It is relative to the
    /// largest size among that query's scores.
    Inversion,
}

impl fmt::Display for Measure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::RelativeL1 => "relative L1",
            Self::RelativeL2 => "relative L2",
            Self::Worst => "worst error",
            Self::Misrounded => "misrounded values",
            Self::Inversion => "worst inversion",
        })
    }
}

/// The relative error of one operation with a result of type `element`, on exact operands of
/// ordinary sizes: L1 for attention, [an inversion](Measure::Inversion) for a selection, and L2 for
/// the rest. `None` if the kind is not known here.
#[must_use]
pub fn bound(engine: Engine, kind: Kind, element: Element) -> Option<f64> {
    let own = match (kind, engine) {
        (_, Engine::Cpu) => bounds::FP32_OPERATION,
        (Kind::Gemm, Engine::Npu) => bounds::GEMM_NPU,
        (Kind::Gemm, Engine::Gpu | Engine::NpuInt8) => bounds::GEMM_GPU,
        (Kind::Attention, Engine::Npu) => bounds::ATTENTION_NPU,
        (Kind::Attention, Engine::Gpu | Engine::NpuInt8) => bounds::ATTENTION,
        (Kind::Append, _) => rounding(engine, Element::F16),
        (Kind::Pool | Kind::Unpool, _) => bounds::POOLING,
        (Kind::Select, _) => bounds::SELECTION,
        (Kind::Activate, _) => bounds::ACTIVATION,
        (Kind::Exp2, _) => bounds::EXP2,
        (Kind::Norm | Kind::Rope | Kind::Add | Kind::Multiply | Kind::Copy, _) => {
            bounds::FP32_OPERATION
        }
        _ => return None,
    };
    let has_rounded = engine != Engine::Cpu && element == Element::F16 && passes_through_half(kind);
    let more = if has_rounded || kind == Kind::Select {
        Element::F32
    } else {
        element
    };
    Some(own + rounding(engine, more))
}

/// The kind whose bound and range it has: an append to a plain buffer is a copy.
pub(super) const fn arithmetic(operation: &Operation) -> Kind {
    match (operation.op.kind(), operation.output.place) {
        (Kind::Append, Place::Buffer(_)) => Kind::Copy,
        (kind, _) => kind,
    }
}

/// Whether the NPU and the GPU may round the main operands to FP16.
pub(super) const fn passes_through_half(kind: Kind) -> bool {
    use Kind::{Activate, Append, Attention, Exp2, Gemm, Pool, Select, Unpool};
    matches!(
        kind,
        Gemm | Attention | Append | Pool | Unpool | Select | Activate | Exp2
    )
}

/// Half a unit in the last place. How the NPU's float unit rounds is not public, so it gets a whole.
fn rounding(engine: Engine, element: Element) -> f64 {
    match (element, engine) {
        (Element::F16, Engine::Npu | Engine::NpuInt8) => 1.0 / 1024.0,
        (Element::F16, _) => 1.0 / 2048.0,
        (Element::BF16, _) => 1.0 / 256.0,
        _ => 0.0,
    }
}

/// The bound on the result of operation `last`. The errors of the operations that lead to it are
/// independent, so their squares add.
pub(super) fn chain(engine: Engine, program: Program<'_>, last: usize) -> f64 {
    let operations: Vec<_> = program.operations().take(last + 1).collect();
    let mut leads = vec![false; last + 1];
    leads[last] = true;
    let mut squares = 0.0;
    for (number, operation) in operations.iter().enumerate().rev() {
        if !leads[number] {
            continue;
        }
        for (earlier, maker) in operations[..number].iter().enumerate() {
            leads[earlier] |= reads(operation, maker);
        }
        let is_widened = engine == Engine::Cpu && matches!(operation.output.place, Place::Local(_));
        let element = if is_widened {
            Element::F32
        } else {
            operation.output.element
        };
        let own = bound(engine, arithmetic(operation), element).unwrap_or(f64::NAN);
        squares += own * own;
    }
    libm::sqrt(squares)
}

fn reads(reader: &Operation, maker: &Operation) -> bool {
    let is_read = |made: Access| {
        let mut all = reader.accesses(&[]);
        made.written && all.any(|read| !read.written && read.overlaps(&made))
    };
    reader.op.inputs().any(|(_, input)| input == maker.output) || maker.accesses(&[]).any(is_read)
}
