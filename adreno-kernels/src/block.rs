//! One transformer block: Wan's program, lowered with the choices that only a block has.

use heterovdiff_layout::program::{self, Builder, Shape};
use heterovdiff_layout::wan::{BlockProgram, Part, Stage, slot};
use heterovdiff_layout::{BlockLayout, BlockVector, Context, Expert, PassInputs, Projection};

use crate::lower::Hint;
use crate::plan::require;
use crate::{Element, Kernels, Lowered, Mixing, Plan, PlanError};

/// The names of a [`Block`]'s buffers, by [`slot`].
const BUFFERS: [&str; 5] = ["weights", "hidden", "modulation", "rope", "context"];

/// Where the quantisation scale of a projection's input comes from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Scales {
    /// Each token's own, as in [`Gemm`](crate::Gemm). It needs no calibration.
    #[default]
    PerToken,
    /// The block's calibrated [`BlockVector::StaticScales`]. Larger values saturate, unless they are a
    /// token's outliers. A token for which the scale is over 8 times too coarse takes its own.
    Static,
}

/// One block of a pass, in place on the hidden state.
///
/// | Buffer | Holds |
/// |---|---|
/// | `weights` | The block's region. Read in place |
/// | `hidden` | `[tokens][dim]`, in FP16 unless [`hidden`](Self::hidden) says otherwise |
/// | `modulation`, `rope`, `context` | FP32, as in [`PassInputs`] |
///
/// The update of the hidden state is within 4% of FP32 with unquantised weights, in relative L2. Scratch
/// is about 6 bytes for each value of the hidden state, and a strip of the feed-forward layer.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Block {
    /// The region's layout.
    pub layout: BlockLayout,
    /// Rows of the hidden state.
    pub tokens: usize,
    /// Whose adapters apply.
    pub expert: Expert,
    /// Rows of the context.
    pub context_rows: usize,
    /// How many keys the context's last row stands for.
    pub last_row_count: u32,
    /// The scales of the projections' inputs.
    pub scales: Scales,
    /// Self-attention's arithmetic. Cross-attention always takes [`Mixing::Float`], since the padding key
    /// can outweigh the whole prompt.
    pub mixing: Mixing,
    /// The hidden state's type. Choose FP32 if its values may pass 65,504.
    pub hidden: Element,
}

impl Block {
    /// A block of `pass`, with per-token scales, INT8 self-attention and an FP16 hidden state.
    #[must_use]
    pub fn new(layout: &BlockLayout, pass: &PassInputs<'_>) -> Self {
        Self {
            layout: *layout,
            tokens: pass.tokens,
            expert: pass.expert,
            context_rows: pass.context.rows.len() / layout.shape().dim(),
            last_row_count: pass.context.last_row_count,
            scales: Scales::default(),
            mixing: Mixing::default(),
            hidden: Element::F16,
        }
    }

    /// The dispatches of the whole block, with the context's projections.
    ///
    /// # Errors
    /// If a count is out of range, or a buffer would pass the profile's limit.
    pub fn plan(&self, kernels: &Kernels) -> Result<Plan, PlanError> {
        require(
            (1..=PassInputs::MAX_TOKENS).contains(&self.tokens),
            "a pass must have 1 to 262144 tokens",
        )?;
        require(
            (1..=Context::MAX_ROWS).contains(&self.context_rows) && self.last_row_count > 0,
            "a context must have 1 to 512 rows, each used at least once",
        )?;
        let block = BlockProgram {
            layout: &self.layout,
            expert: self.expert,
            tokens: self.tokens,
            context_rows: self.context_rows,
            last_row_count: self.last_row_count,
            sparsity: None,
            hidden: match self.hidden {
                Element::F16 => program::Element::F16,
                Element::F32 => program::Element::F32,
            },
        };
        Lowered::block(&block, Part::Whole, self.scales, self.mixing, kernels).plan_named(&BUFFERS)
    }

    /// The [`stage`](crate::Dispatch::stage) of a projection's GEMM, with its adapter and epilogue.
    #[must_use]
    pub const fn stage_of(projection: Projection) -> &'static str {
        match projection {
            Projection::SelfQ => "self-attention's query projection",
            Projection::SelfK => "self-attention's key projection",
            Projection::SelfV => "self-attention's value projection",
            Projection::SelfOut => "self-attention's residual",
            Projection::CrossQ => "cross-attention's query projection",
            Projection::CrossK => "cross-attention's key projection",
            Projection::CrossV => "cross-attention's value projection",
            Projection::CrossOut => "cross-attention's residual",
            Projection::FfnUp => "the feed-forward layer's first projection",
            Projection::FfnDown => "the feed-forward layer's residual",
        }
    }

    /// The stage of self-attention, from FP16 queries, keys and values to its output.
    pub const SELF_ATTENTION: &str = "self-attention";
    /// With a sparsity, the stage of the means of queries and keys, and of the choice of cubes.
    #[doc(hidden)]
    pub const SELECTION: &str = "self-attention's selection";
    /// Likewise, that of attention among the means, the gate's projection and the gated sum.
    #[doc(hidden)]
    pub const COARSE: &str = "self-attention's coarse part";
    /// The stage of cross-attention.
    pub const CROSS_ATTENTION: &str = "cross-attention";
    /// The stage of the norms, the rotation and the quantisation of the projections' inputs.
    pub const ROWS: &str = "a norm or quantisation";
}

impl Lowered {
    /// `part` of `block`, whose counts must be those of a valid pass. `scales` and `mixing` are as in
    /// [`Block`].
    #[doc(hidden)]
    #[must_use]
    pub fn block(
        block: &BlockProgram<'_>,
        part: Part,
        scales: Scales,
        mixing: Mixing,
        kernels: &Kernels,
    ) -> Self {
        let calibrated = |projection| {
            let all = block.layout.vector(BlockVector::StaticScales);
            let scale =
                program::Tensor::new(slot::WEIGHTS, program::Element::F32, Shape::vector(1));
            scale.at(all.start + projection as usize * size_of::<f32>())
        };
        let attention = |stage, mixing| Hint {
            stage,
            scale: None,
            mixing: Some(mixing),
        };
        let mut builder = Builder::new();
        let hints = block.describe(part, &mut builder).map(|stage| match stage {
            Stage::SelfAttention => attention(Block::SELF_ATTENTION, mixing),
            Stage::Selection => attention(Block::SELECTION, Mixing::Float),
            // The gate's GEMM reads the panels that the query projection's hint has scaled.
            Stage::Coarse => attention(Block::COARSE, Mixing::Float),
            Stage::CrossAttention => attention(Block::CROSS_ATTENTION, Mixing::Float),
            Stage::Norm(projection) | Stage::Projection(projection) => Hint {
                stage: Block::stage_of(projection),
                scale: (scales == Scales::Static).then(|| calibrated(projection)),
                mixing: None,
            },
        });
        // A plan may have a larger hidden state than a program, and checks its own limits.
        Self::with_hints(builder.unchecked(), hints.into(), kernels)
    }
}
