//! DINOv2's layers as one program.

use anyhow::{Result, ensure};
use heterovdiff_device::program::*;
use heterovdiff_device::{Buffer, Device, Prepared};
use heterovdiff_examples::{Folder, Weights};
use serde::Deserialize;

/// The slot of the tokens. The weights come after it.
const HIDDEN: usize = 0;

/// `config.json`.
#[derive(Deserialize)]
pub struct Config {
    pub hidden_size: usize,
    pub num_hidden_layers: usize,
    pub image_size: usize,
    pub patch_size: usize,
    num_attention_heads: usize,
    mlp_ratio: f64,
    layer_norm_eps: f32,
    hidden_act: String,
    #[serde(default)]
    use_swiglu_ffn: bool,
}

impl Config {
    /// Refuses what would give wrong features.
    pub fn read(folder: &Folder) -> Result<Self> {
        let config: Self = folder.json("config.json")?;
        let function = &config.hidden_act;
        ensure!(
            function == "gelu",
            "hidden_act {function:?} is not implemented, only \"gelu\""
        );
        ensure!(!config.use_swiglu_ffn, "use_swiglu_ffn is not implemented");
        ensure!(
            config.hidden_size > 0 && (1..=config.image_size).contains(&config.patch_size),
            "hidden_size must not be 0, and patch_size must be from 1 to image_size"
        );
        Ok(config)
    }
}

/// Takes embedded tokens through all layers and the last norm, in one run.
pub fn forward(
    folder: &Folder,
    config: &Config,
    device: &Device,
    tokens: &[f32],
) -> Result<Vec<f32>> {
    let (mut prepared, buffers) = load(folder, config, device, tokens)?;
    prepared.run(&Vec::from_iter(&buffers), &[])?;
    Ok(buffers[HIDDEN].read()?.floats().to_vec())
}

/// The program and its buffers, with the weights and `tokens` in them.
pub fn load(
    folder: &Folder,
    config: &Config,
    device: &Device,
    tokens: &[f32],
) -> Result<(Prepared, Vec<Buffer>)> {
    let (width, heads) = (config.hidden_size, config.num_attention_heads);
    let inner = (width as f64 * config.mlp_ratio) as usize;
    let shape = Shape::rows(tokens.len() / width, width);
    let hidden = Tensor::new(HIDDEN, Element::F32, shape);

    let norm = |weights: &mut Weights<'_>, name: &str| -> Result<Norm> {
        let gain = weights.vector(&format!("{name}.weight"), width)?;
        let bias = weights.vector(&format!("{name}.bias"), width)?;
        let norm = Norm::layer(hidden, config.layer_norm_eps);
        Ok(norm.with_gain(gain).with_bias(bias))
    };
    let add_scaled = |program: &mut Builder<'_>, gemm: Gemm, layer_scale: Tensor| {
        let update = program.local_as(Element::F32, gemm);
        let update = program.local_as(Element::F32, Op::Multiply(update, layer_scale));
        program.write(Op::Add(hidden, update), hidden);
    };

    let mut weights = Weights::new(folder, device, HIDDEN + 1);
    let mut program = Builder::new();
    for layer in 0..config.num_hidden_layers {
        let name = |part| format!("encoder.layer.{layer}.{part}");

        // hidden += scale * attention(norm(hidden))
        let x = program.local(norm(&mut weights, &name("norm1"))?);
        let mut project = |part| -> Result<Tensor> {
            Ok(program.local(weights.linear(&name(part), x, width)?.with_heads(heads)))
        };
        let q = project("attention.attention.query")?;
        let k = project("attention.attention.key")?;
        let v = project("attention.attention.value")?;
        let x = program.local(Attention::new(q, k, v));
        let out = weights.linear(&name("attention.output.dense"), x, width)?;
        let scale = weights.vector(&name("layer_scale1.lambda1"), width)?;
        add_scaled(&mut program, out, scale);

        // hidden += scale * fc2(gelu(fc1(norm(hidden))))
        let x = program.local(norm(&mut weights, &name("norm2"))?);
        let x = program.local(weights.linear(&name("mlp.fc1"), x, inner)?);
        let x = program.local(Activate::new(Activation::Gelu, x));
        let out = weights.linear(&name("mlp.fc2"), x, width)?;
        let scale = weights.vector(&name("layer_scale2.lambda1"), width)?;
        add_scaled(&mut program, out, scale);
    }
    program.write(norm(&mut weights, "layernorm")?, hidden);

    let program = program.program()?;
    let buffers = weights.into_buffers(program)?;
    buffers[HIDDEN]
        .write()?
        .floats_mut()
        .copy_from_slice(tokens);
    Ok((device.prepare(program)?, buffers))
}
