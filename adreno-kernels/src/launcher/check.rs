//! Known answers, from the FP64 oracles. The sizes leave a partial tile on every axis.

use heterovdiff_layout::wan::{BlockProgram, Part, Sparsity};
use heterovdiff_layout::{BlockLayout, BlockShape, BlockWeights, Expert, Projection};
use heterovdiff_reference::attention::{Case, Shape};
use heterovdiff_reference::block::FloatBlock;
use heterovdiff_reference::{Rng, SyntheticPass, bounds, metrics, ops};

use super::{Error, Launcher, Result};
use crate::{
    Attention, Block, Element, Epilogue, Gemm, Kernels, Lowered, Mixing, Plan, PlanError, Scales,
};

const HEAD_DIM: usize = 128;
/// More than any tile, so that every accumulator of every lane is compared.
const ROWS: usize = 133;
/// Likewise for the GEMM, whose tiles are taller.
const GEMM_ROWS: usize = 261;

/// A small block, in floats and as stored.
pub(super) struct Sample {
    layout: BlockLayout,
    floats: FloatBlock,
    region: Vec<u32>,
}

impl Sample {
    fn layout() -> Result<BlockLayout, PlanError> {
        let shape = BlockShape::new(1, HEAD_DIM as u32, 160).with_detail_rank(32);
        Ok(BlockLayout::new(shape)?)
    }

    fn pass(layout: &BlockLayout) -> SyntheticPass {
        SyntheticPass::new(layout.shape(), ROWS, 5, 4)
    }

    fn new() -> Result<Self, PlanError> {
        Self::of(Self::layout()?)
    }

    fn of(layout: BlockLayout) -> Result<Self, PlanError> {
        let (floats, mut region) = (
            FloatBlock::synthetic(&layout, 1),
            vec![0; layout.bytes() / 4],
        );
        floats.write(bytemuck::cast_slice_mut(&mut region))?;
        Ok(Self {
            layout,
            floats,
            region,
        })
    }

    fn bytes(&self) -> &[u8] {
        bytemuck::cast_slice(&self.region)
    }
}

/// The plan of [`Launcher::check_block`].
pub(super) fn block_plan(kernels: &Kernels) -> Result<Plan, PlanError> {
    let layout = Sample::layout()?;
    Block::new(&layout, &Sample::pass(&layout).inputs(Expert::Detail)).plan(kernels)
}

fn within(what: &str, error: f64, bound: f64) -> Result<f64> {
    if error <= bound {
        return Ok(error);
    }
    Err(Error::WrongAnswer(format!(
        "{what} is off by {error:.2e}, and the bound is {bound}"
    )))
}

impl Launcher {
    /// Checks that the GEMM's integer sums are exact and that its epilogue is right. Returns the
    /// epilogue's relative L2 against FP64.
    ///
    /// # Errors
    /// [`Error::WrongAnswer`], or those of [`run`](Self::run).
    pub fn check_gemm(&mut self, kernels: &Kernels) -> Result<f64> {
        let (sample, mut rng) = (Sample::new()?, Rng::new(2));
        let weights = BlockWeights::new(&sample.layout, sample.bytes()).map_err(PlanError::from)?;
        let gemm = Gemm::new(
            GEMM_ROWS,
            sample.layout.matrix(Projection::FfnUp),
            Element::F32,
        );

        // A 127 in each row makes its scale 1.
        let value = |index| {
            if index % HEAD_DIM == 0 {
                127
            } else {
                (rng.below(255) as i32 - 127) as i8
            }
        };
        let quantised: Vec<i8> = (0..GEMM_ROWS * HEAD_DIM).map(value).collect();
        let input: Vec<f32> = quantised.iter().map(|&value| value.into()).collect();
        let sums = self.multiply(
            kernels,
            &Gemm {
                epilogue: Epilogue::Sums,
                ..gemm.clone()
            },
            &input,
            sample.bytes(),
        )?;
        let sums = sums.iter().map(|sum| i64::from(sum.to_bits() as i32));
        if !sums.eq(ops::integer_matmul(
            &quantised,
            &weights.matrix(Projection::FfnUp),
        )) {
            return Err(Error::WrongAnswer(
                "the GEMM's integer sums are not exact".into(),
            ));
        }

        let input = rng.gaussians(GEMM_ROWS * HEAD_DIM, 0.0, 1.0);
        let output = self.multiply(
            kernels,
            &Gemm {
                epilogue: Epilogue::Gelu,
                ..gemm
            },
            &input,
            sample.bytes(),
        )?;
        let expected = ops::matmul(&input, sample.floats.matrix(Projection::FfnUp), HEAD_DIM);
        let expected: Vec<f64> = expected.into_iter().map(ops::gelu).collect();
        within(
            "the GEMM",
            metrics::relative_l2(&output, &expected),
            Gemm::ERROR_BOUND,
        )
    }

    /// Checks attention, and returns its relative L1 against FP64.
    ///
    /// # Errors
    /// [`Error::WrongAnswer`], or those of [`run`](Self::run).
    pub fn check_attention(&mut self, kernels: &Kernels, mixing: Mixing) -> Result<f64> {
        let (keys, case) = (150, Case::KeyOffset);
        let problem = case.problem(Shape::new(ROWS, keys, 2, HEAD_DIM), 3);
        let attention = Attention {
            mixing,
            ..Attention::new(ROWS, keys, 2, HEAD_DIM, Element::F16)
        };
        let output = self.attend(
            kernels,
            &attention,
            [&problem.q, &problem.k, &problem.v, &[]],
        )?;
        within(
            "attention",
            metrics::relative_l1(&output, &problem.expected()),
            case.gpu_bound(),
        )
    }

    /// Checks a block with adapters, and returns its update's relative L2 against FP64.
    ///
    /// # Errors
    /// [`Error::WrongAnswer`], or those of [`run`](Self::run).
    pub fn check_block(&mut self, kernels: &Kernels) -> Result<f64> {
        let sample = Sample::new()?;
        let pass = Sample::pass(&sample.layout);
        let inputs = pass.inputs(Expert::Detail);
        let hidden = self.upload_as(Element::F16, &pass.hidden)?;
        let buffers = [
            ("weights", &self.upload(&sample.region)?),
            ("hidden", &hidden),
            ("modulation", &self.upload(inputs.modulation)?),
            ("rope", &self.upload(inputs.rope)?),
            ("context", &self.upload(inputs.context.rows)?),
        ];
        self.run(&block_plan(kernels)?, &buffers)?;
        let (output, expected) = (
            self.download_as(Element::F16, &hidden)?,
            sample.floats.forward(&inputs, &pass.hidden),
        );
        within(
            "a block",
            metrics::update_error(&pass.hidden, &output, &expected),
            bounds::BLOCK_UPDATE_GPU,
        )
    }

    /// Likewise for FastWan's block, on cubes of eight shapes. Its kernels are built apart from the dense ones.
    #[doc(hidden)]
    pub fn check_sparse_block(&mut self, kernels: &Kernels) -> Result<f64> {
        const GRID: [usize; 3] = [5, 6, 7];
        let layout =
            BlockLayout::with_gate(*Sample::layout()?.shape(), true).map_err(PlanError::from)?;
        let (sample, sparsity) = (Sample::of(layout)?, Some(Sparsity::new(GRID, 0.4)));
        let pass = SyntheticPass::new(layout.shape(), GRID.iter().product(), 5, 4);
        let inputs = pass.inputs(Expert::Semantic);
        let block = BlockProgram::new(&layout, &inputs).with_sparsity(sparsity);
        let lowered = Lowered::block(&block, Part::Whole, Scales::PerToken, Mixing::Int8, kernels);
        let hidden = self.upload(&pass.hidden)?;
        let buffers = [
            &self.upload(&sample.region)?,
            &hidden,
            &self.upload(inputs.modulation)?,
            &self.upload(inputs.rope)?,
            &self.upload(inputs.context.rows)?,
        ];
        self.run_program(&lowered, &buffers.map(Some), &[], &|| false)?;
        let rows = Vec::from_iter(0..pass.tokens);
        let expected = (sample.floats).forward_sparse(&inputs, sparsity, &pass.hidden, &rows);
        let error = metrics::update_error(&pass.hidden, &self.download::<f32>(&hidden)?, &expected);
        within("a sparse block", error, bounds::BLOCK_UPDATE_GPU)
    }
}
