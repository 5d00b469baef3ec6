//! Cuts a program into kernels. A GEMM takes with it what follows, while its products are in VTCM:
//!
//! ```text
//! GEMM -> activation, plain or gated
//! GEMM -> RMS norm [-> RoPE in adjacent pairs]
//! GEMM [-> times a vector] -> add to FP32 rows [-> norm]
//! ```
//!
//! Only a result that the next operation alone reads is never stored. The choice depends on the
//! program alone, so a run makes the one that the plan was made for.

use heterovdiff_layout::program::{
    Activate, Activation, Attention, Element, Gemm, Norm, NormKind, Op, Operation, Pairing, Tensor,
};

use super::gemm::{is_borrowed_whole, is_one_product};
use super::locals::Locals;
use super::stored::Stored;

/// The widest row of which the tuned norms fit 32 into 4 MiB of VTCM.
const WIDEST_NORM: usize = 8192;
/// The vector that multiplies a GEMM's products stays in VTCM, even beside the deepest weights.
const WIDEST_VECTOR: usize = 1 << 16;

#[allow(
    clippy::large_enum_variant,
    reason = "there is one at a time, and no allocator"
)]
pub(super) enum Kernel {
    Gemm(FusedGemm),
    Attention(Attention, Tensor),
    Append(Tensor, Tensor),
    /// A pool, an unpool or a select.
    Groups(Operation),
    /// From FP32 rows to tiles, with a gain and a bias that all tokens share.
    Norm(Norm, Tensor),
    Rows(Operation),
}

pub(super) struct FusedGemm {
    pub(super) gemm: Gemm,
    pub(super) epilogue: Epilogue,
    /// The result of the last operation, or the sum if a norm follows that.
    pub(super) output: Tensor,
}

#[allow(clippy::large_enum_variant, reason = "as for `Kernel`")]
pub(super) enum Epilogue {
    None,
    Activate(Activation),
    Gated {
        function: Activation,
        other: Tensor,
        activates_other: bool,
    },
    /// With RoPE's table.
    RmsNorm(Norm, Option<Tensor>),
    Residual {
        gate: Option<Tensor>,
        addend: Tensor,
        /// With its result.
        norm: Option<(Norm, Tensor)>,
    },
}

impl Kernel {
    /// The kernel that starts at operation `first`, and how many operations it does.
    pub(super) fn at(locals: Locals<'_>, first: usize) -> Option<(Self, usize)> {
        let operation = locals.program.get(first)?;
        let output = operation.output;
        let kernel = match operation.op {
            Op::Gemm(gemm) => {
                let mut chain = Chain {
                    locals,
                    last: first,
                    result: output,
                };
                let epilogue = chain.epilogue(&gemm);
                let fused = FusedGemm {
                    gemm,
                    epilogue,
                    output: chain.result,
                };
                return Some((Self::Gemm(fused), chain.last + 1 - first));
            }
            Op::Attention(op) => Self::Attention(op, output),
            Op::Append(input) => Self::Append(input, output),
            Op::Pool(_) | Op::Unpool(_) | Op::Select(_) => Self::Groups(operation),
            Op::Norm(op) if locals.normalises_rows(&op, &output) => Self::Norm(op, output),
            _ => Self::Rows(operation),
        };
        Some((kernel, 1))
    }
}

/// A GEMM and the operations that have joined it so far.
#[derive(Clone, Copy)]
struct Chain<'a> {
    locals: Locals<'a>,
    last: usize,
    result: Tensor,
}

impl Chain<'_> {
    fn epilogue(&mut self, gemm: &Gemm) -> Epilogue {
        // Slabs are summed in FP32 rows, so no whole product is ever in tiles.
        let in_tiles = is_one_product(gemm) && self.result.element == Element::F16;
        let mut attempt = |fuse: &dyn Fn(&mut Self) -> Option<Epilogue>| {
            let mut longer = *self;
            fuse(&mut longer).inspect(|_| *self = longer)
        };
        attempt(&|chain| chain.activation().filter(|_| in_tiles))
            .or_else(|| attempt(&|chain| chain.rms_norm().filter(|_| in_tiles)))
            .or_else(|| attempt(&|chain| chain.residual(gemm)))
            .unwrap_or(Epilogue::None)
    }

    /// Takes the next operation if it alone reads the result, keeps its shape and suits `accept`.
    fn take<T>(&mut self, accept: impl FnOnce(&Operation, &Tensor) -> Option<T>) -> Option<T> {
        let note = self.locals.note(&self.result)?;
        let is_next = note.reads == 1 && note.last_reader as usize == self.last + 1;
        let next = is_next.then(|| self.locals.program.get(self.last + 1))??;
        let taken =
            (next.output.shape == self.result.shape).then(|| accept(&next, &self.result))??;
        (self.last, self.result) = (self.last + 1, next.output);
        Some(taken)
    }

    fn activation(&mut self) -> Option<Epilogue> {
        let locals = self.locals;
        self.take(|next, products| {
            let Op::Activate(Activate {
                function,
                input,
                factor,
                ..
            }) = next.op
            else {
                return None;
            };
            let Some(factor) = factor else {
                return locals
                    .is_tiled(&next.output)
                    .then_some(Epilogue::Activate(function));
            };
            let other = other_of([input, factor], products);
            let gated = Epilogue::Gated {
                function,
                other,
                activates_other: other == input,
            };
            (locals.is_tiled(&next.output) && locals.is_tiled(&other)).then_some(gated)
        })
    }

    fn rms_norm(&mut self) -> Option<Epilogue> {
        let locals = self.locals;
        let norm = self.take(|next, products| match next.op {
            Op::Norm(op) if op.input == *products && op.kind == NormKind::Rms => {
                (op.bias.is_none() && locals.is_tuned(&op, &next.output)).then_some(op)
            }
            _ => None,
        })?;
        let table = self.take(|next, normalised| match next.op {
            Op::Rope(op) if op.input == *normalised && op.pairing == Pairing::Adjacent => {
                let (mut table, head) = (locals.stored(&op.table), op.input.shape.channels.most());
                let shared = table.view.strides[2] == 0;
                (table.sizes[1], table.sizes[2]) = (op.input.shape.tokens.most(), 1);
                let suits =
                    shared && table.is_float_matrix() && head >= 64 && head.is_power_of_two();
                (suits && locals.is_tiled(&next.output)).then_some(op.table)
            }
            _ => None,
        });
        Some(Epilogue::RmsNorm(norm, table))
    }

    fn residual(&mut self, gemm: &Gemm) -> Option<Epilogue> {
        let locals = self.locals;
        let gate = self.take(|next, products| match next.op {
            Op::Multiply(a, b) if products.shape.width() <= WIDEST_VECTOR => {
                Some(other_of([a, b], products)).filter(|gate| locals.is_parameter(gate, products))
            }
            _ => None,
        });
        let addend = self.take(|next, products| match next.op {
            Op::Add(a, b) => Some(other_of([a, b], products)).filter(|addend| {
                let is_matrix = |tensor| locals.stored(tensor).is_float_matrix();
                addend.shape == products.shape && is_matrix(addend) && is_matrix(&next.output)
            }),
            _ => None,
        })?;
        // The sum is written while the epilogue still reads all of these.
        let sum = self.result;
        let is_apart = |read: Tensor| {
            [sum, addend]
                .iter()
                .all(|x| *x != read && !x.overlaps(&read))
        };
        let is_safe = |read: Option<Tensor>| read.is_none_or(is_apart);
        let keeps_weights = Op::Gemm(*gemm)
            .matrices()
            .all(|(_, matrix)| !sum.overlaps_matrix(&matrix));
        let suits = gemm.weights.outputs.is_multiple_of(32) && is_borrowed_whole(gemm);
        if !(suits && keeps_weights && is_safe(gemm.bias) && is_safe(gate)) {
            return None;
        }
        let norm = locals
            .program
            .get(self.last + 1)
            .and_then(|next| match next.op {
                Op::Norm(op) if op.input == sum && locals.normalises_rows(&op, &next.output) => {
                    (is_safe(op.gain) && is_safe(op.bias)).then_some((op, next.output))
                }
                _ => None,
            });
        self.last += usize::from(norm.is_some());
        Some(Epilogue::Residual { gate, addend, norm })
    }
}

impl Locals<'_> {
    fn stored(&self, tensor: &Tensor) -> Stored {
        Stored::of(*self, tensor, &[])
    }

    /// Whether `vector` has an FP32 value for each column of `rows`, alike for all tokens.
    fn is_parameter(&self, vector: &Tensor, rows: &Tensor) -> bool {
        let row = |tensor: &Tensor| (tensor.shape.heads, tensor.shape.channels);
        row(vector) == row(rows) && self.stored(vector).is_float_vector()
    }

    /// Whether the norms of `crate::norm` can do it.
    fn is_tuned(&self, norm: &Norm, output: &Tensor) -> bool {
        let (width, mut parameters) = (output.shape.width(), norm.gain.iter().chain(&norm.bias));
        self.is_tiled(output)
            && (!norm.per_head || output.shape.heads == 1)
            && width.is_multiple_of(64)
            && width <= WIDEST_NORM
            && parameters.all(|vector| self.is_parameter(vector, output))
    }

    /// Whether it suits [`Kernel::Norm`].
    fn normalises_rows(&self, norm: &Norm, output: &Tensor) -> bool {
        self.is_tuned(norm, output)
            && output.shape.heads == 1
            && self.stored(&norm.input).is_float_matrix()
    }
}

/// The operand that is not `known`.
fn other_of([a, b]: [Tensor; 2], known: &Tensor) -> Tensor {
    if a == *known { b } else { a }
}
