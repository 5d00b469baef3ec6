//! The Hetero-Tensor baseline: both engines compute a slice of every GEMM's columns, and meet after
//! each. The NPU also runs attention. The norms and the residual additions are the CPU's.

use std::{ops::Range, panic, thread};

use adreno_kernels::{Element, Gemm};
use anyhow::Context;
use half::{f16, slice::HalfFloatSliceExt, vec::HalfFloatVecExt};
use heterovdiff_layout::{
    BlockVector, BlockWeights, Expert, MatrixLayout, PassInputs, Projection, tile,
};
use heterovdiff_pipeline::{
    ExecutorWrapper, Pipeline,
    host::{
        Engine, Error, Executor, Monitor, Region, Result, Weights, decoder::Backend, gpu::Gpu,
        npu::Npu,
    },
    wan::{Fp32Block, Offload},
};
use heterovdiff_reference::attention::Shape;

struct Splitter {
    gpu: Gpu,
    npu: Npu,
    weights: Weights,
    /// The GPU's share of the columns.
    share: f64,
}

/// Makes the later NPU-only jobs of `pipeline` give `share` of each GEMM's columns to the GPU.
pub fn split_gemms(pipeline: &mut Pipeline, share: f64) -> anyhow::Result<()> {
    let opened = pipeline.engines().zip(pipeline.weights().cloned());
    let ((gpu, npu), weights) = opened.context("splitting GEMMs needs both engines open")?;
    pipeline.wrap_executors(Some(Box::new(Splitter {
        gpu,
        npu,
        weights,
        share,
    })));
    Ok(())
}

impl ExecutorWrapper for Splitter {
    fn wrap<'a>(&'a self, npu: &'a mut dyn Executor) -> Box<dyn Executor + 'a> {
        Box::new(TensorExecutor(self, npu))
    }
}

impl Splitter {
    fn product(&self, region: &Region, matrix: MatrixLayout, x: &[f32]) -> Result<Vec<f32>> {
        let (x, tiles) = (Vec::<f16>::from_f32_slice(x), matrix.outputs / tile::SIDE);
        let split = ((tiles as f64 * self.share).round() as usize)
            .max(1)
            .min(tiles - 1)
            * tile::SIDE;
        let (left, right) = thread::scope(|scope| -> Result<_> {
            let on_gpu = || self.on_gpu(region, matrix, split, &x);
            let left = thread::Builder::new().spawn_scoped(scope, on_gpu);
            let left = left.map_err(|cause| Error::system("start a thread", cause))?;
            let right = self
                .npu
                .gemm_columns(&x, region, matrix, split..matrix.outputs);
            let left = left.join().unwrap_or_else(|e| panic::resume_unwind(e));
            Ok((left?.to_f32_vec(), right?.to_f32_vec()))
        })?;
        let rows = right.chunks(matrix.outputs - split).enumerate();
        let halves = rows.flat_map(|(row, right)| [&left[row * split..][..split], right]);
        Ok(halves.collect::<Vec<_>>().concat())
    }

    /// The first `columns` of the product.
    fn on_gpu(
        &self,
        region: &Region,
        matrix: MatrixLayout,
        columns: usize,
        x: &[f16],
    ) -> Result<Vec<f16>> {
        if columns == 0 {
            return Ok(Vec::new());
        }
        let mut gemm = Gemm::new(x.len() / matrix.inputs, matrix, Element::F16);
        (gemm.columns, gemm.output.stride) = (0..columns, columns);
        let mut session = self.gpu.session();
        let (plan, weights) = (gemm.plan(&session.kernels)?, session.share(region)?);
        let launcher = &mut session.launcher;
        let mut product = vec![f16::ZERO; gemm.rows * columns];
        let input = launcher.upload(x)?;
        let output = launcher.buffer(size_of_val(&product[..]))?;
        launcher.run(
            &plan,
            &[
                ("input", &input),
                ("weights", &weights),
                ("output", &output),
            ],
        )?;
        launcher.read(&output, &mut product)?;
        Ok(product)
    }

    fn attend(&self, [q, k, v]: [&[f32]; 3], last_key_count: u32) -> Result<Vec<f32>> {
        let block = self.weights.layout().shape();
        let written_out = |rows: &[f32]| {
            let padding = rows[rows.len() - block.dim()..].repeat(last_key_count as usize - 1);
            Vec::<f16>::from_f32_slice(&[rows, &padding].concat())
        };
        let q = Vec::<f16>::from_f32_slice(q);
        let k = written_out(k);
        let v = written_out(v);
        let [queries, keys] = [&q, &k].map(|rows| rows.len() / block.dim());
        let shape = Shape::new(queries, keys, block.heads as usize, block.head_dim as usize);
        Ok(self.npu.attention(shape, [&q, &k, &v])?.to_f32_vec())
    }
}

/// One block's heavy operations. After a failure they give zeros, and the failure is kept.
struct SplitBlock<'a> {
    splitter: &'a Splitter,
    region: &'a Region,
    block: BlockWeights<'a>,
    expert: Expert,
    outcome: Result<()>,
}

impl SplitBlock<'_> {
    fn attempt(&mut self, len: usize, work: impl FnOnce() -> Result<Vec<f32>>) -> Vec<f32> {
        if self.outcome.is_ok() {
            match work() {
                Ok(values) => return values,
                Err(error) => self.outcome = Err(error),
            }
        }
        vec![0.0; len]
    }
}

impl Offload for SplitBlock<'_> {
    fn project(&mut self, projection: Projection, x: &[f32]) -> Vec<f32> {
        let (splitter, region) = (self.splitter, self.region);
        let (block, expert) = (self.block, self.expert);
        let matrix = block.layout().matrix(projection);
        self.attempt(x.len() / matrix.inputs * matrix.outputs, || {
            let mut y = splitter.product(region, matrix, x)?;
            let mut add = |terms: &[f32]| {
                y.iter_mut()
                    .zip(terms.iter().cycle())
                    .for_each(|(y, term)| *y += term)
            };
            add(block.vector(BlockVector::Bias(projection)));
            if let Some([down, up]) = block.layout().adapter(expert, projection) {
                add(&splitter.product(region, up, &splitter.product(region, down, x)?)?);
            }
            Ok(y)
        })
    }

    fn attend(&mut self, qkv: [&[f32]; 3], last_key_count: u32) -> Vec<f32> {
        let splitter = self.splitter;
        self.attempt(qkv[0].len(), || splitter.attend(qkv, last_key_count))
    }
}

/// Stands in for the NPU's executor, whose decoder it keeps.
struct TensorExecutor<'a>(&'a Splitter, &'a mut dyn Executor);

impl Executor for TensorExecutor<'_> {
    fn engine(&self) -> Engine {
        Engine::Npu
    }

    fn describe(&self) -> String {
        format!(
            "{}, with {:.0}% of each GEMM on the GPU",
            self.1.describe(),
            100.0 * self.0.share
        )
    }

    fn decoder(&mut self) -> Option<&mut dyn Backend> {
        self.1.decoder()
    }

    fn run_blocks(
        &mut self,
        blocks: Range<usize>,
        pass: &PassInputs<'_>,
        hidden: &Region,
        monitor: &dyn Monitor,
    ) -> Result<()> {
        let (splitter, weights) = (self.0, &self.0.weights);
        weights.check_call(&blocks, pass, hidden)?;
        let mut hidden = hidden.write()?;
        for index in blocks {
            monitor.check()?;
            let region = &weights.blocks()[index];
            let bytes = region.read()?;
            let block = BlockWeights::new(weights.layout(), &bytes)?;
            let mut operations = SplitBlock {
                splitter,
                region,
                block,
                expert: pass.expert,
                outcome: Ok(()),
            };
            let vectors = Fp32Block::vectors_of(block).map_err(Error::caller)?;
            let outcome = vectors.run_offloaded(pass, hidden.floats_mut(), &mut operations);
            operations.outcome?;
            outcome.map_err(Error::caller)?;
            monitor.block_done(index);
        }
        Ok(())
    }
}
