//! Each linear layer and attention call of SmolLM2 and dinov2 on the GPU, against FP32. dinov2's
//! attention is also made sparse as FastWan's is, on both engines.
//!
//! The example's own program runs on the CPU, which hands over the operands of each such operation.
//! Some of their rows, rounded to FP16, then go through that operation alone on both devices. So no
//! layer inherits an error from the one before.

#[allow(dead_code, reason = "the example uses the rest")]
#[path = "../../llama"]
mod llama {
    pub mod config;
    pub mod model;
}
#[allow(dead_code, reason = "the example uses the rest")]
#[path = "../../vit"]
mod vit {
    pub mod embed;
    pub mod model;
    pub mod picture;
}

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Error, Result};
use half::f16;
use heterovdiff_device::gpu::{Gpu, Options};
use heterovdiff_device::program::*;
use heterovdiff_device::{Backend, Buffer, Bytes, Device, run_on_slices};
use heterovdiff_examples::Folder;
use heterovdiff_reference::bounds;
use heterovdiff_reference::metrics::{relative_l1, relative_l2};
use tokenizers::Tokenizer;

use crate::support::{expected_file, hold};

/// Relative L2, against FP32 on the same INT8 weights.
const LINEAR: f64 = 0.04;
/// The share of the chosen groups that are not FP32's.
const SWAPPED: f64 = 0.01;
/// The rows of a linear layer, and the queries of attention that is not causal. The GPU takes its
/// tiled kernels from 17 on.
const SAMPLED_ROWS: usize = 64;

/// Rows of FP16 values.
#[derive(Clone)]
struct Rows {
    values: Vec<f32>,
    shape: Shape,
}

impl Rows {
    fn rounded(values: &[f32], mut shape: Shape) -> Self {
        shape.tokens = shape.tokens.most().into();
        let values = values.iter().map(|&one| f16::from_f32(one).to_f32());
        let values = values.collect();
        Self { values, shape }
    }

    fn count(&self) -> usize {
        self.shape.tokens.most()
    }

    fn pick(&self, rows: impl Iterator<Item = usize>) -> Self {
        let (width, mut shape) = (self.shape.width(), self.shape);
        let rows = Vec::from_iter(rows.map(|row| &self.values[row * width..][..width]));
        shape.tokens = rows.len().into();
        let values = rows.concat();
        Self { values, shape }
    }

    /// Evenly spaced, from the first, where the outliers are largest, to the last.
    fn sample(&self) -> Self {
        self.pick((0..SAMPLED_ROWS).map(|at| at * (self.count() - 1) / (SAMPLED_ROWS - 1)))
    }
}

/// Runs operations alone, and keeps their errors.
struct Probe<'a> {
    cpu: Device,
    gpu: Gpu,
    npu: Device,
    /// The model's buffers, for its weights.
    buffers: &'a [Buffer],
    /// Causal attention is also decoded at each token whose count is a multiple of this.
    decode_step: usize,
    /// For each kind of call, the errors with their operations' numbers.
    errors: BTreeMap<&'static str, Vec<(f64, usize)>>,
}

impl Probe<'_> {
    /// The results on the GPU and on the CPU of what `op` makes of `inputs`.
    fn run<const N: usize>(
        &self,
        inputs: [&Rows; N],
        op: impl Fn([Tensor; N]) -> Op,
        shape: Shape,
    ) -> Result<[Vec<f32>; 2]> {
        let devices = [&self.gpu.clone().into(), &self.cpu];
        self.run_on(devices, inputs, |_, tensors| op(tensors), shape)
    }

    /// Likewise on any `devices`. `op` may add the operations that lead to it.
    fn run_on<const N: usize, const D: usize>(
        &self,
        devices: [&Device; D],
        inputs: [&Rows; N],
        op: impl Fn(&mut Builder<'_>, [Tensor; N]) -> Op,
        shape: Shape,
    ) -> Result<[Vec<f32>; D]> {
        let mut own = Vec::new();
        let tensors = inputs.map(|Rows { values, shape }| {
            let buffer = self.cpu.allocate(2 * values.len()).unwrap();
            let halves = Vec::from_iter(values.iter().copied().map(f16::from_f32));
            (buffer.write().unwrap()).copy_from_slice(bytemuck::cast_slice(&halves));
            own.push(buffer);
            Tensor::new(self.buffers.len() + own.len() - 1, Element::F16, *shape)
        });
        let output = Tensor::new(self.buffers.len() + N, Element::F32, shape);
        let mut builder = Builder::new();
        let op = op(&mut builder, tensors);
        builder.write(op, output);
        let run = |device: &Device| -> Result<Vec<f32>> {
            let result = device.allocate(output.bytes(&[]).end)?;
            let buffers = Vec::from_iter(self.buffers.iter().chain(&own).chain([&result]));
            device.prepare(builder.program()?)?.run(&buffers, &[])?;
            Ok(result.read()?.floats().to_vec())
        };
        let results = devices.into_iter().map(run).collect::<Result<Vec<_>>>()?;
        Ok(results.try_into().expect("one for each device"))
    }

    fn note(&mut self, kind: &'static str, error: f64, number: usize) {
        self.errors.entry(kind).or_default().push((error, number));
    }

    fn linear(&mut self, number: usize, gemm: Gemm, input: &Rows) -> Result<()> {
        let op = |[input]: [Tensor; 1]| {
            let mut gemm = gemm.with_heads(1);
            gemm.input = input;
            gemm.into()
        };
        let shape = Shape::rows(input.count(), gemm.weights.outputs);
        let [found, exact] = self.run([input], op, shape)?;
        self.note("linear layers", relative_l2(&found, &exact), number);
        Ok(())
    }

    fn attention(&mut self, number: usize, causal: bool, [q, k, v]: [Rows; 3]) -> Result<()> {
        let op = |[q, k, v]: [Tensor; 3]| Attention::new(q, k, v).with_causal(causal).into();
        let some = if causal { q.clone() } else { q.sample() };
        let [found, exact] = self.run([&some, &k, &v], op, some.shape)?;
        self.note("attention calls", relative_l1(&found, &exact), number);

        if !causal {
            return self.sparse(number, [&q, &k, &v]);
        }
        let counts = (self.decode_step..=q.count()).step_by(self.decode_step);
        for count in counts {
            let (q, k, v) = (q.pick(count - 1..count), k.pick(0..count), v.pick(0..count));
            let [found, exact] = self.run([&q, &k, &v], op, q.shape)?;
            self.note("decodes in a program", relative_l1(&found, &exact), number);
            let found = self.decode_by_plan([&q, &k, &v])?;
            self.note("decodes by a plan", relative_l1(&found, &exact), number);
        }
        Ok(())
    }

    /// Each engine chooses a fifth of the groups, and then attends by the CPU's choice.
    fn sparse(&mut self, number: usize, [q, k, v]: [&Rows; 3]) -> Result<()> {
        let groups = Groups::in_runs([(14, 64), (5, 32), (14, 16), (1, 8)]);
        let (all, heads) = (groups.count(q.count()), q.shape.heads);
        let (chosen, shape) = (all.div_ceil(5), Shape::rows(all, all).with_heads(heads));
        let select = |builder: &mut Builder<'_>, both: [Tensor; 2]| {
            let [q, k] = both.map(|rows| builder.local(Pool::new(rows, groups)));
            Select::new(q, k, chosen).into()
        };
        let devices = [&self.gpu.clone().into(), &self.npu, &self.cpu];
        let [gpu_lists, npu_lists, lists] = self.run_on(devices, [q, k], select, shape)?;
        let attend = |_: &mut Builder<'_>, [q, k, v, lists]: [Tensor; 4]| {
            Attention::new(q, k, v).with_lists(groups, lists).into()
        };
        let inputs = [q, k, v, &Rows::rounded(&lists, shape)];
        let [gpu, npu, exact] = self.run_on(devices, inputs, attend, q.shape)?;
        // A swap changes two flags.
        let swapped = |found: &[f32]| relative_l1(found, &lists) / 2.0;
        self.note("GPU sparse calls", relative_l1(&gpu, &exact), number);
        self.note("NPU sparse calls", relative_l1(&npu, &exact), number);
        self.note(
            "selections",
            swapped(&gpu_lists).max(swapped(&npu_lists)),
            number,
        );
        Ok(())
    }

    /// As `hvd_gpu_attention` does it.
    fn decode_by_plan(&self, [q, k, v]: [&Rows; 3]) -> Result<Vec<f32>> {
        use adreno_kernels::{Attention, Element};
        let (heads, head_dim) = (q.shape.heads, q.shape.channels.most());
        let attention = Attention::new(1, k.count(), heads, head_dim, Element::F16);
        let mut attention = attention.grouped(k.shape.heads);
        attention.causal = true;
        let session = &mut *self.gpu.session();
        let inputs = [&q.values[..], &k.values, &v.values, &[]];
        Ok((session.launcher).attend(&session.kernels, &attention, inputs)?)
    }
}

/// Runs `program` at its largest sizes, and holds its calls to their bounds. Returns how many there
/// were of each kind, in the order of their names.
fn hold_layers(
    model: &str,
    program: Program<'_>,
    buffers: &[Buffer],
    decode_step: usize,
) -> Result<Vec<usize>> {
    let mut options = Options::default();
    options.cache = Some(Path::new(env!("CARGO_TARGET_TMPDIR")).join("gpu"));
    let mut probe = Probe {
        cpu: Device::open(Backend::Cpu)?,
        gpu: Gpu::open(&options)?,
        npu: Device::open(Backend::Model)?,
        buffers,
        decode_step,
        errors: BTreeMap::new(),
    };
    // Copies, since the probe's runs read the weights meanwhile.
    let words = |buffer: &Buffer| Ok(buffer.read()?.floats().to_vec());
    let mut copies = buffers.iter().map(words).collect::<Result<Vec<_>>>()?;
    let slices = copies.iter_mut().map(|copy| bytemuck::cast_slice_mut(copy));
    let slices = slices.map(Bytes::Written).collect();
    run_on_slices(program, slices, &mut |number, op, operands| {
        let shapes = Vec::from_iter(op.inputs().map(|(_, tensor)| tensor.shape));
        let rows = |at: usize| Rows::rounded(&operands[at], shapes[at]);
        let outcome = match op {
            Op::Gemm(gemm) => probe.linear(number, *gemm, &rows(0).sample()),
            Op::Attention(it) => probe.attention(number, it.causal, [0, 1, 2].map(rows)),
            _ => unreachable!(),
        };
        outcome.unwrap();
        None
    })?;

    let mut worst = Vec::new();
    for (kind, errors) in &mut probe.errors {
        errors.sort_by(|a, b| a.0.total_cmp(&b.0));
        let (count, (error, number)) = (errors.len(), errors[errors.len() - 1]);
        let median = errors[count / 2].0;
        println!("{model}, {count} {kind}: median {median:.4}, worst {error:.4} at {number}");
        worst.push((*kind, error));
    }
    for (kind, error) in worst {
        let bound = match kind {
            "linear layers" => LINEAR,
            "NPU sparse calls" => bounds::ATTENTION_NPU,
            "selections" => SWAPPED,
            _ => bounds::ATTENTION,
        };
        hold(&format!("{model}, {kind}"), error, bound);
    }
    let blocks = probe.npu.score_blocks();
    if blocks.made > 0 {
        println!("{model}, sparse score blocks: {blocks:?}");
    }
    Ok(probe.errors.values().map(Vec::len).collect())
}

fn hold_smollm2(decode_step: usize) -> Result<()> {
    let folder = Folder::open(&crate::llama::MODEL, "llama", crate::llama::REPOSITORY)?;
    let config = llama::config::Config::read(&folder)?;
    let tokenizer = Tokenizer::from_file(folder.file("tokenizer.json"));
    let text = fs::read_to_string(expected_file("text.txt"))?;
    let tokens = tokenizer.and_then(|tokenizer| tokenizer.encode(text.trim(), true));
    let tokens = tokens.map_err(Error::from_boxed)?;
    let (width, count) = (config.hidden_size, tokens.len());
    let table = folder.tensor("model.embed_tokens.weight", &[config.vocab_size, width])?;
    let row = |&token: &u32| &table[token as usize * width..][..width];
    let embeddings = Vec::from_iter(tokens.get_ids().iter().map(row)).concat();

    let cpu = Device::open(Backend::Cpu)?;
    let llama = llama::model::Llama::load(&folder, &config, &cpu, count, count)?;
    llama.set_inputs(&embeddings)?;
    let calls = hold_layers(
        "SmolLM2",
        llama.prepared.program(),
        &llama.buffers,
        decode_step,
    )?;
    let decodes = 30 * 256 / decode_step;
    assert_eq!(calls, [30, decodes, decodes, 210]);
    Ok(())
}

#[test]
fn every_layer_of_smollm2_is_within_its_bound() -> Result<()> {
    hold_smollm2(32)
}

#[test]
#[ignore = "decodes each token in each layer, which takes a minute"]
fn each_decode_of_smollm2_is_within_its_bound() -> Result<()> {
    hold_smollm2(1)
}

#[test]
fn every_layer_of_dinov2_is_within_its_bound() -> Result<()> {
    let folder = Folder::open(&crate::vit::MODEL, "dinov2", "facebook/dinov2-small")?;
    let config = vit::model::Config::read(&folder)?;
    let mut preprocessor: vit::picture::Preprocessor = folder.json("preprocessor_config.json")?;
    preprocessor.set_square(518);
    let picture = preprocessor.read(&expected_file("picture.png"))?;
    let tokens = vit::embed::embed(&folder, &config, &picture)?;

    let cpu = Device::open(Backend::Cpu)?;
    let (prepared, buffers) = vit::model::load(&folder, &config, &cpu, &tokens)?;
    let calls = hold_layers("dinov2", prepared.program(), &buffers, usize::MAX)?;
    assert_eq!(calls, [12, 12, 12, 72, 12]);
    Ok(())
}
