//! What a program can do.

use core::ops::Range;

use super::{Element, Groups, Matrix, Pool, Select, Shape, Size, Tensor, Unpool};

// The operands that have rules of their own, by their names in messages.
pub(super) const KEYS: &str = "keys";
pub(super) const VALUES: &str = "values";
pub(super) const MASK: &str = "mask";

/// One entry of a program.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Operation {
    /// What is computed.
    pub op: Op,
    /// Where the result goes.
    pub output: Tensor,
}

/// A computation with its operands.
///
/// Those from [`Op::Norm`] on are *row operations*. Their operands broadcast: each size is the
/// output's or 1. Their output may be the very tensor that an operand is.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
#[allow(clippy::large_enum_variant, reason = "there may be no allocator")]
pub enum Op {
    /// A linear layer.
    Gemm(Gemm),
    /// FlashAttention.
    Attention(Attention),
    /// Makes these keys or values the last tokens of the output, at the run's lengths.
    ///
    /// In half of a [cache](Tensor::cache) the earlier tokens stay, and any later ones are lost. In
    /// a plain buffer every other byte stays, heads have any size, and values round as in
    /// [`Op::Copy`].
    Append(Tensor),
    /// The mean of each group of tokens.
    Pool(Pool),
    /// Adds to each token its group's row, times a gate.
    Unpool(Unpool),
    /// Flags the keys that each query scores highest.
    Select(Select),
    /// Layer norm or RMS norm.
    Norm(Norm),
    /// Rotary position embedding.
    Rope(Rope),
    /// An activation function, plain or gated.
    Activate(Activate),
    /// The sum of each two values.
    Add(Tensor, Tensor),
    /// The product of each two values.
    Multiply(Tensor, Tensor),
    /// Two to the power of each value, which must be under 16. The input passes through FP16.
    Exp2(Tensor),
    /// Each value, in the output's type and order.
    Copy(Tensor),
}

macro_rules! kinds {
    ($($kind:ident: $name:literal,)*) => {
        /// An [`Op`] without its operands.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Kind {
            $(#[doc = concat!("[`Op::", stringify!($kind), "`].")] $kind,)*
        }

        impl Kind {
            /// Every kind.
            pub const ALL: &[Self] = &[$(Self::$kind),*];

            /// Its name in messages.
            #[must_use]
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$kind => $name,)*
                }
            }
        }

        impl Op {
            /// Which operation it is.
            #[must_use]
            pub const fn kind(&self) -> Kind {
                match self {
                    $(Self::$kind(..) => Kind::$kind,)*
                }
            }
        }
    };
}

kinds! {
    Gemm: "GEMM",
    Attention: "attention",
    Append: "append",
    Pool: "pool",
    Unpool: "unpool",
    Select: "select",
    Norm: "norm",
    Rope: "RoPE",
    Activate: "activation",
    Add: "add",
    Multiply: "multiply",
    Exp2: "exp2",
    Copy: "copy",
}

macro_rules! into_op {
    ($($kind:ident),*) => {$(
        impl From<$kind> for Op {
            fn from(op: $kind) -> Self {
                Self::$kind(op)
            }
        }
    )*};
}

into_op!(Gemm, Attention, Pool, Unpool, Select, Norm, Rope, Activate);

/// `input x weights + bias + (input x down) x up`, for each row.
///
/// The input passes through FP16. Only an `F16` result is limited to 65,504.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Gemm {
    /// Rows of `weights.inputs` values, in any number of heads.
    pub input: Tensor,
    /// The layer's matrix.
    pub weights: Matrix,
    /// One row of `weights.outputs` adjacent `F32` values, in a buffer.
    pub bias: Option<Tensor>,
    /// The factors `[down, up]` of a low-rank adapter. Its strength is part of `up`'s scales.
    pub adapter: Option<[Matrix; 2]>,
    /// The heads that a row of the result is cut into.
    pub heads: usize,
}

impl Gemm {
    /// With no bias and no adapter, and one head in the result.
    #[must_use]
    pub const fn new(input: Tensor, weights: Matrix) -> Self {
        Self {
            input,
            weights,
            bias: None,
            adapter: None,
            heads: 1,
        }
    }

    /// Sets [`bias`](Self::bias).
    #[must_use]
    pub const fn with_bias(mut self, bias: Tensor) -> Self {
        self.bias = Some(bias);
        self
    }

    /// Sets [`adapter`](Self::adapter).
    #[must_use]
    pub const fn with_adapter(mut self, down: Matrix, up: Matrix) -> Self {
        self.adapter = Some([down, up]);
        self
    }

    /// Sets [`heads`](Self::heads), for a local result. Any other result has its own.
    #[must_use]
    pub const fn with_heads(mut self, heads: usize) -> Self {
        self.heads = heads;
        self
    }
}

/// `softmax(scale * Q K^T + mask) V`, for each batch and head. The result has the queries' shape.
///
/// With fewer key heads than query heads, each serves a run of adjacent query heads. A query that
/// sees no key gives zeros. All operands pass through FP16.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Attention {
    /// The queries.
    pub queries: Tensor,
    /// The keys, which may be cached.
    pub keys: Tensor,
    /// The values, in the keys' shape. They may be cached.
    pub values: Tensor,
    /// Added to the scaled scores. It has the queries' shape, but a channel for each key, and
    /// broadcasts over batches, queries and heads. [`Attention::HIDDEN`] and less hide a key.
    pub mask: Option<Tensor>,
    /// From 2^-12 to 2^8. The default is one over the square root of the head size.
    pub scale: Option<f32>,
    /// Whether the last query sees every key, and each earlier one a key fewer.
    pub causal: bool,
    /// How many equal keys and values the last one stands for.
    pub last_key_count: Size,
    /// In the block-sparse form, the groups and their lists: see [`Attention::with_lists`].
    pub lists: Option<(Groups, Tensor)>,
}

impl Attention {
    /// The largest value of a mask that hides a key. So -10,000 and minus infinity do too.
    pub const HIDDEN: f32 = -8192.0;

    /// Every query sees every key.
    #[must_use]
    pub const fn new(queries: Tensor, keys: Tensor, values: Tensor) -> Self {
        Self {
            queries,
            keys,
            values,
            mask: None,
            scale: None,
            causal: false,
            last_key_count: Size::ONE,
            lists: None,
        }
    }

    /// Sets [`mask`](Self::mask).
    #[must_use]
    pub const fn with_mask(mut self, mask: Tensor) -> Self {
        self.mask = Some(mask);
        self
    }

    /// Sets [`scale`](Self::scale).
    #[must_use]
    pub const fn with_scale(mut self, scale: f32) -> Self {
        self.scale = Some(scale);
        self
    }

    /// Sets [`causal`](Self::causal).
    #[must_use]
    pub const fn with_causal(mut self, causal: bool) -> Self {
        self.causal = causal;
        self
    }

    /// Sets [`last_key_count`](Self::last_key_count).
    #[must_use]
    pub fn with_last_key_count(mut self, count: impl Into<Size>) -> Self {
        self.last_key_count = count.into();
        self
    }

    /// The block-sparse form. `groups` cuts both the queries and the keys, and in each head a group
    /// of queries sees only the groups of keys on its list.
    ///
    /// A list is a row of flags, so `lists` has a token for each group of queries and a channel for
    /// each group of keys, at their largest counts. A flag of 1 or more lists a group, and one of 0
    /// or less skips it. The lists broadcast over batches, groups of queries and heads. This form
    /// has no mask, is not causal, and counts its last key once.
    #[must_use]
    pub const fn with_lists(mut self, groups: Groups, lists: Tensor) -> Self {
        self.lists = Some((groups, lists));
        self
    }
}

/// What a [`Norm`] makes of a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum NormKind {
    /// A mean of 0 and a variance of 1.
    Layer,
    /// A mean square of 1.
    Rms,
}

/// `normalise(input) * gain + bias`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Norm {
    /// Which norm.
    pub kind: NormKind,
    /// In the output's shape.
    pub input: Tensor,
    /// Added to the variance or the mean square: from 1e-30 to 1.
    pub eps: f32,
    /// Whether each head is normalised alone, and not the whole row.
    pub per_head: bool,
    /// Multiplies the normalised values.
    pub gain: Option<Tensor>,
    /// Added last.
    pub bias: Option<Tensor>,
    /// Whether the factor is one plus the gain, as in a diffusion transformer's modulation.
    pub modulated: bool,
}

impl Norm {
    /// A layer norm of whole rows, with no gain or bias.
    #[must_use]
    pub const fn layer(input: Tensor, eps: f32) -> Self {
        Self {
            kind: NormKind::Layer,
            input,
            eps,
            per_head: false,
            gain: None,
            bias: None,
            modulated: false,
        }
    }

    /// An RMS norm of whole rows, with no gain or bias.
    #[must_use]
    pub const fn rms(input: Tensor, eps: f32) -> Self {
        Self {
            kind: NormKind::Rms,
            ..Self::layer(input, eps)
        }
    }

    /// Sets [`per_head`](Self::per_head).
    #[must_use]
    pub const fn with_per_head(mut self, per_head: bool) -> Self {
        self.per_head = per_head;
        self
    }

    /// Sets [`gain`](Self::gain).
    #[must_use]
    pub const fn with_gain(mut self, gain: Tensor) -> Self {
        (self.gain, self.modulated) = (Some(gain), false);
        self
    }

    /// Sets [`bias`](Self::bias), which is a modulation's shift.
    #[must_use]
    pub const fn with_bias(mut self, bias: Tensor) -> Self {
        self.bias = Some(bias);
        self
    }

    /// Multiplies by `1 + scale`, in place of a gain.
    #[must_use]
    pub const fn with_modulation(mut self, scale: Tensor) -> Self {
        (self.gain, self.modulated) = (Some(scale), true);
        self
    }
}

/// Which two channels of a head [`Rope`] rotates together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pairing {
    /// Channels `2i` and `2i + 1`, as in Wan and GPT-J.
    Adjacent,
    /// Channel `i` of each half of the head, as in Llama on Hugging Face.
    SplitHalf,
}

/// Makes each pair `(a, b)` into `(a cos - b sin, a sin + b cos)`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Rope {
    /// In the output's shape, with an even number of channels.
    pub input: Tensor,
    /// As many channels, paired in the same way: each pair is a cosine and a sine.
    pub table: Tensor,
    /// The pairs.
    pub pairing: Pairing,
}

impl Rope {
    /// Rotates `input` by the angles of `table`.
    #[must_use]
    pub const fn new(input: Tensor, table: Tensor, pairing: Pairing) -> Self {
        Self {
            input,
            table,
            pairing,
        }
    }
}

/// An activation function.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Activation {
    /// GELU by the error function, PyTorch's default.
    Gelu,
    /// GELU in its tanh form.
    GeluTanh,
    /// `x` times its logistic function.
    Silu,
    /// The larger of `x` and 0.
    Relu,
}

impl Activation {
    /// Every function.
    pub const ALL: &[Self] = &[Self::Gelu, Self::GeluTanh, Self::Silu, Self::Relu];
}

/// `function(input)`, or the gated `function(input) * factor`. The input passes through FP16.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Activate {
    /// The function.
    pub function: Activation,
    /// Its argument: the gate projection, in a gated form.
    pub input: Tensor,
    /// The up projection of a gated form.
    pub factor: Option<Tensor>,
}

impl Activate {
    /// The plain form.
    #[must_use]
    pub const fn new(function: Activation, input: Tensor) -> Self {
        Self {
            function,
            input,
            factor: None,
        }
    }

    /// The gated form: GEGLU, SwiGLU or ReGLU.
    #[must_use]
    pub const fn times(mut self, factor: Tensor) -> Self {
        self.factor = Some(factor);
        self
    }
}

impl Op {
    /// The tensors that it reads, each with its name in messages.
    pub fn inputs(&self) -> impl Iterator<Item = (&'static str, Tensor)> + use<> {
        fn padded<const N: usize>(some: [Option<Tensor>; N]) -> [Option<Tensor>; 5] {
            core::array::from_fn(|at| some.get(at).copied().flatten())
        }
        let (names, tensors): (&[_], _) = match *self {
            Self::Gemm(op) => (&["input", "bias"], padded([Some(op.input), op.bias])),
            Self::Attention(op) => {
                let lists = op.lists.map(|(_, lists)| lists);
                let [queries, keys, values] = [op.queries, op.keys, op.values].map(Some);
                let names = &["queries", KEYS, VALUES, MASK, "lists"];
                (names, [queries, keys, values, op.mask, lists])
            }
            Self::Unpool(op) => (
                &["input", "gate", "pooled rows"],
                padded([op.input, op.gate, op.pooled].map(Some)),
            ),
            Self::Select(op) => (&["queries", KEYS], padded([op.queries, op.keys].map(Some))),
            Self::Norm(op) => (
                &["input", "gain", "bias"],
                padded([Some(op.input), op.gain, op.bias]),
            ),
            Self::Rope(op) => (&["input", "table"], padded([op.input, op.table].map(Some))),
            Self::Activate(op) => (&["input", "factor"], padded([Some(op.input), op.factor])),
            Self::Add(a, b) | Self::Multiply(a, b) => {
                (&["first input", "second input"], padded([a, b].map(Some)))
            }
            Self::Pool(Pool { input: x, .. }) | Self::Append(x) | Self::Exp2(x) | Self::Copy(x) => {
                (&["input"], padded([Some(x)]))
            }
        };
        let named = names.iter().zip(tensors);
        named.filter_map(|(&name, tensor)| Some((name, tensor?)))
    }

    /// The matrices that it reads, each with its name in messages.
    pub fn matrices(&self) -> impl Iterator<Item = (&'static str, Matrix)> + use<> {
        let (weights, adapter) = match self {
            Self::Gemm(op) => (Some(("weights", op.weights)), op.adapter),
            _ => (None, None),
        };
        let factors = adapter.map(|[down, up]| [("down factor", down), ("up factor", up)]);
        weights.into_iter().chain(factors.into_iter().flatten())
    }

    /// Whether it is a row operation.
    #[must_use]
    pub const fn is_row_operation(&self) -> bool {
        use Kind::{Append, Attention, Gemm, Pool, Select, Unpool};
        !matches!(
            self.kind(),
            Gemm | Attention | Append | Pool | Unpool | Select
        )
    }

    /// The shape of a local result.
    pub(super) fn shape(&self) -> Shape {
        match self {
            Self::Gemm(op) => Shape {
                heads: op.heads,
                channels: op.weights.outputs.checked_div(op.heads).unwrap_or(0).into(),
                ..op.input.shape
            },
            Self::Attention(op) => op.queries.shape,
            Self::Pool(op) => Shape {
                tokens: op.groups.count(op.input.shape.tokens.most()).into(),
                ..op.input.shape
            },
            Self::Unpool(op) => op.input.shape,
            Self::Select(op) => Shape {
                channels: op.keys.shape.tokens.most().into(),
                ..op.queries.shape
            },
            _ => self.inputs().fold(Shape::vector(1), |all, (_, one)| {
                let either = |a, b| if a == Size::ONE { b } else { a };
                Shape {
                    batches: all.batches.max(one.shape.batches),
                    tokens: either(all.tokens, one.shape.tokens),
                    heads: all.heads.max(one.shape.heads),
                    channels: either(all.channels, one.shape.channels),
                }
            }),
        }
    }
}

/// The bytes of one of the caller's buffers that an operand or a result spans.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Access {
    /// The operand's name in messages.
    pub name: &'static str,
    /// The buffer's slot.
    pub slot: usize,
    /// From its first byte to its last.
    pub bytes: Range<usize>,
    /// What the address of its first byte must be a multiple of.
    pub align: usize,
    /// Whether it is the result.
    pub written: bool,
}

impl Access {
    /// Whether the two share a byte.
    #[must_use]
    pub fn overlaps(&self, other: &Self) -> bool {
        self.slot == other.slot
            && self.bytes.start < other.bytes.end
            && other.bytes.start < self.bytes.end
    }

    pub(super) fn of(name: &'static str, tensor: &Tensor, lengths: &[usize]) -> Option<Self> {
        Some(Self {
            name,
            slot: tensor.place.slot()?,
            bytes: tensor.bytes(lengths),
            align: if tensor.place.is_cache() {
                Tensor::CACHE_ALIGN
            } else {
                tensor.element.bytes()
            },
            written: false,
        })
    }
}

impl Operation {
    /// What it touches of the caller's buffers at these lengths, as [`Size::at`] gives the sizes.
    pub fn accesses<'l>(&self, lengths: &'l [usize]) -> impl Iterator<Item = Access> + use<'l> {
        let inputs = self.op.inputs();
        let matrices = self.op.matrices().map(|(name, matrix)| Access {
            name,
            slot: matrix.slot,
            bytes: matrix.bytes(),
            align: Element::F32.bytes(),
            written: false,
        });
        let output = Access::of("output", &self.output, lengths).map(|access| Access {
            written: true,
            ..access
        });
        let inputs = inputs.filter_map(|(name, tensor)| Access::of(name, &tensor, lengths));
        inputs.chain(matrices).chain(output)
    }
}
