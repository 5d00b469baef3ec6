//! The Hetero-Tensor baseline: both engines compute a slice of every GEMM's columns, and meet after
//! each. The NPU also runs attention, and any selection. The norms and the residual additions are the CPU's.

use std::{ops::Range, panic, thread};

use adreno_kernels::{Element, Gemm};
use anyhow::Context;
use half::{f16, slice::HalfFloatSliceExt, vec::HalfFloatVecExt};
use heterovdiff_device::Device;
use heterovdiff_layout::program::{self, Attention, Builder, Pool, Select, Tensor};
use heterovdiff_layout::{
    BlockVector, BlockWeights, Expert, MatrixLayout, PassInputs, Projection, tile, wan::Sparsity,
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

    fn attend_sparsely(&self, qkv: [&[f32]; 3], sparsity: Sparsity) -> Result<Vec<f32>> {
        let (block, Sparsity { groups, chosen }) = (self.weights.layout().shape(), sparsity);
        let shape = program::Shape::rows(qkv[0].len() / block.dim(), block.head_dim as usize);
        let shape = shape.with_heads(block.heads as usize);
        let [q, k, v, output] =
            [0, 1, 2, 3].map(|slot| Tensor::new(slot, program::Element::F32, shape));
        let mut builder = Builder::new();
        let [mean_q, mean_k] = [q, k].map(|rows| builder.local(Pool::new(rows, groups)));
        let lists = builder.local(Select::new(mean_q, mean_k, chosen));
        builder.write(Attention::new(q, k, v).with_lists(groups, lists), output);

        let device = Device::from(self.npu.0.clone());
        let [q, k, v, output] = [(); 4].map(|()| device.allocate(size_of_val(qkv[0])));
        let buffers = [&q?, &k?, &v?, &output?];
        for (buffer, rows) in buffers.iter().zip(qkv) {
            buffer.write()?.floats_mut().copy_from_slice(rows);
        }
        device.prepare(builder.program()?)?.run(&buffers, &[])?;
        Ok(buffers[3].read()?.floats().to_vec())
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

    fn linear(
        &mut self,
        x: &[f32],
        matrix: MatrixLayout,
        bias: BlockVector,
        adapter: Option<[MatrixLayout; 2]>,
    ) -> Vec<f32> {
        let (splitter, region, block) = (self.splitter, self.region, self.block);
        self.attempt(x.len() / matrix.inputs * matrix.outputs, || {
            let mut y = splitter.product(region, matrix, x)?;
            let mut add = |terms: &[f32]| {
                y.iter_mut()
                    .zip(terms.iter().cycle())
                    .for_each(|(y, term)| *y += term)
            };
            add(block.vector(bias));
            if let Some([down, up]) = adapter {
                add(&splitter.product(region, up, &splitter.product(region, down, x)?)?);
            }
            Ok(y)
        })
    }
}

impl Offload for SplitBlock<'_> {
    fn project(&mut self, projection: Projection, x: &[f32]) -> Vec<f32> {
        let (layout, bias) = (self.block.layout(), BlockVector::Bias(projection));
        let adapter = layout.adapter(self.expert, projection);
        self.linear(x, layout.matrix(projection), bias, adapter)
    }

    fn project_gate(&mut self, x: &[f32]) -> Vec<f32> {
        let gate = self
            .block
            .layout()
            .gate()
            .expect("the block's program has it");
        self.linear(x, gate, BlockVector::GateBias, None)
    }

    fn attend_sparsely(&mut self, qkv: [&[f32]; 3], sparsity: Sparsity) -> Vec<f32> {
        let splitter = self.splitter;
        self.attempt(qkv[0].len(), || splitter.attend_sparsely(qkv, sparsity))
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
        self.run_sparse_blocks(blocks, pass, None, hidden, monitor)
    }

    fn run_sparse_blocks(
        &mut self,
        blocks: Range<usize>,
        pass: &PassInputs<'_>,
        sparsity: Option<Sparsity>,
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
            let vectors = vectors.with_sparsity(sparsity);
            let outcome = vectors.run_offloaded(pass, hidden.floats_mut(), &mut operations);
            operations.outcome?;
            outcome.map_err(Error::caller)?;
            monitor.block_done(index);
        }
        Ok(())
    }
}
