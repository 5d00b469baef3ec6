//! One transformer block.

use heterovdiff_layout::{BlockLayout, BlockVector, Context, Expert, PassInputs, Projection, tile};

use crate::attention::Attending;
use crate::gemm::{ACTIVATIONS, Operand, Product, WEIGHTS};
use crate::plan::{Builder, Slot, require};
use crate::rows::{Modulated, Panels, Transform, Vector};
use crate::tensor::View;
use crate::{Attention, Element, Epilogue, Kernels, Mixing, Plan, PlanError};

const HIDDEN: Slot = Slot::output("hidden");
const MODULATION: Slot = Slot::input("modulation");
/// Keys, values, queries and attention's output pass through this in turn.
const PROJECTED: Slot = Slot::scratch("projected");
/// Values that stay FP16, and the feed-forward layer's inner activations.
const KEPT: Slot = Slot::scratch("kept");

/// The first rows of the modulation table's two triples of shift, scale and gate.
const SELF_ROWS: usize = 0;
const FFN_ROWS: usize = 3;

/// Where the INT8 step of a projection's input comes from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Scales {
    /// Each token's peak over 127. It needs no calibration.
    #[default]
    PerToken,
    /// The block's calibrated [`BlockVector::StaticScales`]. Larger values saturate.
    Static,
}

/// One block of a pass, in place on an FP16 hidden state.
///
/// | Buffer | Holds |
/// |---|---|
/// | `weights` | The block's region. Read in place |
/// | `hidden` | FP16 `[tokens][dim]` |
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
    /// The steps of the projections' inputs.
    pub scales: Scales,
    /// Self-attention's route. Cross-attention always takes [`Mixing::Float`], since the padding key
    /// can outweigh the whole prompt.
    pub mixing: Mixing,
}

impl Block {
    /// A block of `pass`, with per-token scales and INT8 mixing.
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
        }
    }

    /// Plans it.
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
        let mut planner = Planner {
            block: self,
            builder: Builder::new(kernels, ""),
            hidden: View::dense(HIDDEN, Element::F16, self.tokens, self.layout.shape().dim()),
            eps: self.layout.shape().eps,
        };
        planner.self_attention();
        planner.cross_attention();
        planner.feed_forward();
        planner.builder.finish()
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
    /// The stage of cross-attention.
    pub const CROSS_ATTENTION: &str = "cross-attention";
    /// The stage of the norms, the rotation and the quantisation of the projections' inputs.
    pub const ROWS: &str = "a norm or quantisation";
}

struct Planner<'a> {
    block: &'a Block,
    builder: Builder,
    hidden: View,
    eps: f32,
}

impl Planner<'_> {
    fn self_attention(&mut self) {
        let (hidden, shape) = (self.hidden, self.block.layout.shape());
        let attention = Attention {
            mixing: self.block.mixing,
            ..self.attention(hidden.rows)
        };
        let attending = Attending::new(&attention, &self.builder.kernels);
        let rope = Some(View::dense(
            Slot::input("rope"),
            Element::F32,
            hidden.rows,
            shape.head_dim as usize,
        ));
        let projected = View {
            slot: PROJECTED,
            ..hidden
        };
        let values = if attention.mixing == Mixing::Float {
            View {
                slot: KEPT,
                ..hidden
            }
        } else {
            projected
        };

        let input = self.quantise(hidden, self.modulate(SELF_ROWS), Projection::SelfQ);
        self.project(Projection::SelfK, input, Epilogue::Store, None, projected);
        self.normalise(projected, BlockVector::SelfKGain, rope);
        attending.take_keys(self.stage(Block::SELF_ATTENTION), projected);
        self.project(Projection::SelfV, input, Epilogue::Store, None, values);
        attending.take_values(self.stage(Block::SELF_ATTENTION), values);
        self.project(Projection::SelfQ, input, Epilogue::Store, None, projected);
        self.normalise(projected, BlockVector::SelfQGain, rope);
        attending.attend(
            self.stage(Block::SELF_ATTENTION),
            projected,
            values,
            None,
            projected,
        );

        let mixed = self.quantise(projected, Transform::Plain, Projection::SelfOut);
        self.project(
            Projection::SelfOut,
            mixed,
            Epilogue::Add,
            Some(self.modulation(SELF_ROWS + 2)),
            hidden,
        );
    }

    fn cross_attention(&mut self) {
        let (hidden, rows) = (self.hidden, self.block.context_rows);
        let attention = Attention {
            mixing: Mixing::Float,
            last_key_count: self.block.last_row_count,
            ..self.attention(rows)
        };
        let attending = Attending::new(&attention, &self.builder.kernels);
        let projected = View {
            slot: PROJECTED,
            ..hidden
        };
        let (keys, values) = (
            View { rows, ..projected },
            View {
                slot: KEPT,
                rows,
                ..hidden
            },
        );

        let context = View::dense(Slot::input("context"), Element::F32, rows, hidden.width);
        let context = self.quantise(context, Transform::Plain, Projection::CrossK);
        self.project(Projection::CrossK, context, Epilogue::Store, None, keys);
        self.normalise(keys, BlockVector::CrossKGain, None);
        attending.take_keys(self.stage(Block::CROSS_ATTENTION), keys);
        self.project(Projection::CrossV, context, Epilogue::Store, None, values);

        let norm = Transform::Norm {
            centred: true,
            gain: Some(self.vector(BlockVector::CrossNormGain)),
            bias: Some(self.vector(BlockVector::CrossNormBias)),
            modulated: false,
            eps: self.eps,
        };
        let input = self.quantise(hidden, norm, Projection::CrossQ);
        self.project(Projection::CrossQ, input, Epilogue::Store, None, projected);
        self.normalise(projected, BlockVector::CrossQGain, None);
        attending.attend(
            self.stage(Block::CROSS_ATTENTION),
            projected,
            values,
            None,
            projected,
        );

        let mixed = self.quantise(projected, Transform::Plain, Projection::CrossOut);
        self.project(Projection::CrossOut, mixed, Epilogue::Add, None, hidden);
    }

    /// Runs in even strips of rows, since the inner activations are the widest tensor by far.
    fn feed_forward(&mut self) {
        let (tokens, ffn) = (self.hidden.rows, self.block.layout.shape().ffn as usize);
        let tile_rows = self.builder.kernels.gemm.tile[0];
        let most_tiles =
            self.builder.kernels.profile.strip_bytes() / (tile_rows * ffn * Element::F16.bytes());
        let strips = tokens.div_ceil(most_tiles * tile_rows);
        let strip_rows = tokens.div_ceil(strips).next_multiple_of(tile_rows);
        for first in (0..tokens).step_by(strip_rows) {
            let hidden = self.hidden.strip(first, strip_rows.min(tokens - first));
            let inner = View::dense(KEPT, Element::F16, hidden.rows, ffn);
            let input = self.quantise(hidden, self.modulate(FFN_ROWS), Projection::FfnUp);
            self.project(Projection::FfnUp, input, Epilogue::Gelu, None, inner);
            let input = self.quantise(inner, Transform::Plain, Projection::FfnDown);
            self.project(
                Projection::FfnDown,
                input,
                Epilogue::Add,
                Some(self.modulation(FFN_ROWS + 2)),
                hidden,
            );
        }
    }

    fn stage(&mut self, stage: &'static str) -> &mut Builder {
        self.builder.stage = stage;
        &mut self.builder
    }

    fn attention(&self, keys: usize) -> Attention {
        let shape = self.block.layout.shape();
        Attention::new(
            self.hidden.rows,
            keys,
            shape.heads as usize,
            shape.head_dim as usize,
            Element::F16,
        )
    }

    /// Quantises the input of `projection`, and of any others that share it.
    fn quantise(&mut self, source: View, transform: Transform, projection: Projection) -> Panels {
        let step = (self.block.scales == Scales::Static).then(|| {
            let all = self.vector(BlockVector::StaticScales);
            Vector {
                offset: all.offset + projection as usize * size_of::<f32>(),
                len: 1,
                ..all
            }
        });
        let panels = ACTIVATIONS.sized(1, source.rows, tile::SIDE, source.width);
        self.stage(Block::ROWS)
            .quantise(source, transform, step, panels);
        panels
    }

    fn normalise(&mut self, tensor: View, gain: BlockVector, rope: Option<View>) {
        let (gain, eps) = (self.vector(gain), self.eps);
        self.stage(Block::ROWS)
            .normalise(tensor, gain, eps, rope, tensor);
    }

    fn project(
        &mut self,
        projection: Projection,
        input: Panels,
        epilogue: Epilogue,
        gate: Option<Modulated>,
        output: View,
    ) {
        let (layout, whole) = (&self.block.layout, |matrix| Operand::new(matrix, 0));
        let product = Product {
            bias: Some(self.vector(BlockVector::Bias(projection))),
            adapter: layout
                .adapter(self.block.expert, projection)
                .map(|factors| factors.map(whole)),
            gate: gate.map(|gate| gate.pass),
            table_gate: gate.map(|gate| gate.table),
            epilogue,
            ..Product::new(input, whole(layout.matrix(projection)), output)
        };
        self.stage(Block::stage_of(projection)).gemm(&product);
    }

    fn vector(&self, vector: BlockVector) -> Vector {
        let bytes = self.block.layout.vector(vector);
        Vector {
            slot: WEIGHTS,
            offset: bytes.start,
            len: bytes.len() / size_of::<f32>(),
        }
    }

    fn modulation(&self, row: usize) -> Modulated {
        let (len, table) = (self.hidden.width, self.vector(BlockVector::Modulation));
        let offset = row * len * size_of::<f32>();
        Modulated {
            table: Vector {
                offset: table.offset + offset,
                len,
                ..table
            },
            pass: Vector {
                slot: MODULATION,
                offset,
                len,
            },
        }
    }

    fn modulate(&self, first_row: usize) -> Transform {
        Transform::Modulate {
            shift: self.modulation(first_row),
            scale: self.modulation(first_row + 1),
            eps: self.eps,
        }
    }
}
