//! Fits an attention variant to a problem, and writes its program.

use super::problem::Problem;
use super::variant::Reading;
use super::{BLOCK, part_channels};
use crate::{AttentionVariant, DotProduct, Kernels, Program};

/// Everything that the INT8 kernels' source depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Form {
    pub variant: AttentionVariant,
    dot: DotProduct,
    head_dim: usize,
    causal: bool,
    masked: bool,
    sparse: bool,
    /// Whether all keys help to even out the channels, which lets a hidden one reach the result.
    pub is_centred: bool,
}

impl Form {
    /// The chosen variant, narrowed to divide the head and cut down to the profile's local memory.
    pub fn new(problem: &Problem, kernels: &Kernels) -> Self {
        let (attention, mut variant) = (&problem.attention, kernels.attention);
        // The GEMM that makes the split form's scores cannot skip keys.
        variant.split &= problem.sparse.is_none();
        variant.lane_channels = part_channels(attention.head_dim) / 16;
        variant.pv_channels = variant.pv_channels.min(variant.lane_channels);
        // A lane's registers hold no wider query.
        if variant.reading == Reading::Broadcast && attention.head_dim > 128 {
            variant.reading = Reading::Staged;
        }
        let mut form = Self {
            variant,
            dot: kernels.dot,
            head_dim: attention.head_dim,
            causal: attention.causal,
            masked: attention.mask.is_some(),
            sparse: problem.sparse.is_some(),
            is_centred: (problem.sparse)
                .map_or(!attention.causal && attention.mask.is_none(), |lists| {
                    lists.is_centred
                }),
        };
        let limit = kernels.profile.local_bytes();
        if form.local_bytes() > limit {
            form.variant.reading = Reading::Direct;
        }
        while form.local_bytes() > limit && form.variant.queries > 32 {
            form.variant.queries /= 2;
        }
        form
    }

    const fn local_bytes(&self) -> usize {
        let variant = self.variant;
        let (queries, keys) = (variant.queries * self.head_dim, BLOCK * self.head_dim);
        let values = BLOCK * variant.channels();
        let operands = match variant.reading {
            _ if variant.split => values,
            Reading::Staged => queries + keys + values,
            Reading::Broadcast => keys + values,
            Reading::Direct | Reading::Image => queries,
        };
        // Each lane publishes its peaks and its weights.
        operands + variant.lanes() * 2 * size_of::<[u32; 4]>()
    }

    pub fn program(&self) -> Program {
        let variant = self.variant;
        let mut name = format!("attention{}-{variant}", self.head_dim);
        name.extend(self.causal.then_some("-causal"));
        name.extend(self.masked.then_some("-masked"));
        name.extend(self.sparse.then_some("-sparse"));
        name.extend((self.sparse && self.is_centred).then_some("-centred"));
        let arrangement = match variant.reading {
            Reading::Broadcast => include_str!("../cl/attention_broadcast.cl"),
            _ => include_str!("../cl/attention_tiled.cl"),
        };
        let kernels = if variant.split {
            include_str!("../cl/attention_split.cl")
        } else {
            include_str!("../cl/attention_fused.cl")
        };
        let is_staged = matches!(variant.reading, Reading::Staged | Reading::Broadcast);
        // With two tiles in a pass, NVIDIA's compiler spills if the dense form's PV product unrolls further.
        let would_spill =
            self.dot == DotProduct::NvidiaPtx && variant.pv_channels == 8 && !self.sparse;
        let pv_unroll = if would_spill { 8 } else { variant.unroll };
        Program::new(name, variant.lanes(), self.local_bytes())
            .with_products(self.dot)
            .define("LANES", variant.lanes())
            .define("HEAD_WORDS", self.head_dim / 4)
            .define("QUERIES", variant.queries)
            .define("CHANNEL_QUADS", variant.lane_channels / 4)
            .define("PV_QUADS", variant.pv_channels / 4)
            .define("STAGED", u8::from(is_staged))
            .define("IMAGE", u8::from(variant.reading == Reading::Image))
            .define("CAUSAL", u8::from(self.causal))
            .define("MASKED", u8::from(self.masked))
            .define("CENTRED", u8::from(self.is_centred))
            .sparse_if(self.sparse)
            .fragment(include_str!("../cl/attention_common.cl"))
            .fragment(include_str!("../cl/panels.cl"))
            .fragment(include_str!("../cl/attention_access.cl"))
            .fragment(arrangement)
            .fragment(include_str!("../cl/softmax.cl"))
            .fragment(kernels)
            .unrolled(variant.unroll)
            .unrolled_at("PV_UNROLL", pv_unroll)
    }
}
