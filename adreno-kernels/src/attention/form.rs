//! Fits an attention variant to a problem, and writes its program.

use crate::{Attention, AttentionVariant, DotProduct, Element, Kernels, Mixing, Program};

/// Keys that share a scale of their probabilities.
pub(super) const BLOCK: usize = 64;

/// Everything that attention's source depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Form {
    pub variant: AttentionVariant,
    dot: DotProduct,
    head_dim: usize,
    causal: bool,
    masked: bool,
    float_values: Option<Element>,
}

impl Form {
    /// The chosen variant, narrowed to divide the head and cut down to the profile's local memory.
    pub fn new(attention: &Attention, kernels: &Kernels) -> Self {
        let mut form = Self {
            variant: kernels.attention,
            dot: kernels.dot,
            head_dim: attention.head_dim,
            causal: attention.causal,
            masked: attention.mask.is_some(),
            float_values: (attention.mixing == Mixing::Float).then_some(attention.v.element),
        };
        if !form.head_dim.is_multiple_of(form.variant.channels()) {
            (form.variant.lane_channels, form.variant.pv_channels) = (4, 4);
        }
        form.variant.split &= form.float_values.is_none();
        let limit = kernels.profile.local_bytes();
        form.variant.staged &= form.local_bytes() <= limit;
        while form.local_bytes() > limit && form.variant.queries > 32 {
            form.variant.queries /= 2;
        }
        form
    }

    fn local_bytes(&self) -> usize {
        let AttentionVariant {
            queries,
            staged,
            split,
            ..
        } = self.variant;
        let (peaks, values) = (
            queries * 16 * size_of::<f32>(),
            BLOCK * self.variant.channels(),
        );
        let (probabilities, values) = match self.float_values {
            Some(_) => (queries * BLOCK * size_of::<f32>(), 0),
            None => (queries * BLOCK, values),
        };
        let operands = match (split, staged) {
            (true, _) => values,
            (false, true) => (queries + BLOCK) * self.head_dim + values,
            (false, false) => queries * self.head_dim,
        };
        peaks + probabilities + operands
    }

    pub fn program(&self) -> Program {
        let variant = self.variant;
        let mut name = format!("attention{}-{variant}", self.head_dim);
        name.extend(self.causal.then_some("-causal"));
        name.extend(self.masked.then_some("-masked"));
        name.extend(
            self.float_values
                .map(|element| format!("-float{}", 8 * element.bytes())),
        );
        let kernels = if variant.split {
            include_str!("../cl/attention_split.cl")
        } else {
            include_str!("../cl/attention_fused.cl")
        };
        Program::new(name, variant.lanes(), self.local_bytes())
            .with_products(self.dot)
            .define("HEAD_DIM", self.head_dim)
            .define("QUERIES", variant.queries)
            .define("CHANNEL_QUADS", variant.lane_channels / 4)
            .define("PV_QUADS", variant.pv_channels / 4)
            .define("STAGED", u8::from(variant.staged))
            .define("CAUSAL", u8::from(self.causal))
            .define("MASKED", u8::from(self.masked))
            .define_some("FLOAT_VALUES", self.float_values.map(Element::name))
            .fragment(include_str!("../cl/softmax.cl"))
            .fragment(kernels)
            .unrolled(variant.unroll)
    }
}
