//! Llama as one program, which serves the prompt and each decoded token alike.

use anyhow::Result;
use heterovdiff_device::program::*;
use heterovdiff_device::{Buffer, Device, Prepared};
use heterovdiff_examples::{Folder, Weights};

use super::config::Config;

// The slots of a run's buffers. The weights come after these.
const HIDDEN: usize = 0;
const ROPE_TABLE: usize = 1;
const CACHE: usize = 2;

// A run's lengths.
const NEW_TOKENS: usize = 0;
const ALL_TOKENS: usize = 1;

/// The layers, on a device, with the keys and values of all tokens so far.
pub struct Llama {
    pub prepared: Prepared,
    pub buffers: Vec<Buffer>,
    frequencies: Vec<f32>,
    width: usize,
    cached_tokens: usize,
}

impl Llama {
    /// Ready for up to `chunk` tokens in a run, and `capacity` in all.
    pub fn load(
        folder: &Folder,
        config: &Config,
        device: &Device,
        chunk: usize,
        capacity: usize,
    ) -> Result<Self> {
        let frequencies = config.rope_frequencies()?;
        let (width, inner) = (config.hidden_size, config.intermediate_size);
        let (heads, key_heads) = (config.num_attention_heads, config.key_heads());
        let (head_size, eps) = (config.head_size(), config.rms_norm_eps);
        let new_tokens = Size::variable(NEW_TOKENS, chunk);
        let all_tokens = Size::variable(ALL_TOKENS, capacity);

        // The residual stream is F32: in trained models a few of its values are huge.
        let hidden = Tensor::new(HIDDEN, Element::F32, Shape::rows(new_tokens, width));
        let table = Tensor::new(ROPE_TABLE, Element::F32, Shape::rows(new_tokens, head_size));
        let cache_shape = Shape::rows(all_tokens, head_size).with_heads(key_heads);
        let mut cache_end = 0;

        let mut weights = Weights::new(folder, device, CACHE + 1);
        let mut program = Builder::new();
        for layer in 0..config.num_hidden_layers {
            let name = |part| format!("model.layers.{layer}.{part}");
            let [keys, values] =
                Tensor::cache(CACHE, cache_end, device.cache_element(), cache_shape);
            cache_end = values.bytes(&[]).end;

            // hidden += attention(norm(hidden))
            let gain = weights.vector(&name("input_layernorm.weight"), width)?;
            let x = program.local(Norm::rms(hidden, eps).with_gain(gain));
            let mut project = |part, heads| -> Result<Gemm> {
                let gemm = weights.linear(&name(part), x, heads * head_size)?;
                Ok(gemm.with_heads(heads))
            };
            let q = program.local(project("self_attn.q_proj", heads)?);
            let q = program.local(Rope::new(q, table, Pairing::SplitHalf));
            let k = program.local(project("self_attn.k_proj", key_heads)?);
            let k = program.local(Rope::new(k, table, Pairing::SplitHalf));
            program.write(Op::Append(k), keys);
            let v = program.local(project("self_attn.v_proj", key_heads)?);
            program.write(Op::Append(v), values);
            let x = program.local(Attention::new(q, keys, values).with_causal(true));
            let out = weights.linear(&name("self_attn.o_proj"), x, width)?;
            let update = program.local_as(Element::F32, out);
            program.write(Op::Add(hidden, update), hidden);

            // hidden += down(silu(gate(x)) * up(x)), where x = norm(hidden)
            let gain = weights.vector(&name("post_attention_layernorm.weight"), width)?;
            let x = program.local(Norm::rms(hidden, eps).with_gain(gain));
            let gate = program.local(weights.linear(&name("mlp.gate_proj"), x, inner)?);
            let up = program.local(weights.linear(&name("mlp.up_proj"), x, inner)?);
            let x = program.local(Activate::new(Activation::Silu, gate).times(up));
            let down = weights.linear(&name("mlp.down_proj"), x, width)?;
            let update = program.local_as(Element::F32, down);
            program.write(Op::Add(hidden, update), hidden);
        }
        let gain = weights.vector("model.norm.weight", width)?;
        program.write(Norm::rms(hidden, eps).with_gain(gain), hidden);

        let program = program.program()?;
        Ok(Self {
            prepared: device.prepare(program)?,
            buffers: weights.into_buffers(program)?,
            frequencies,
            width,
            cached_tokens: 0,
        })
    }

    /// Takes the embeddings of the next tokens through all layers, in one run.
    pub fn forward(&mut self, embeddings: &[f32]) -> Result<Vec<f32>> {
        let lengths = self.set_inputs(embeddings)?;
        let buffers: Vec<&Buffer> = self.buffers.iter().collect();
        self.prepared.run(&buffers, &lengths)?;
        self.cached_tokens = lengths[ALL_TOKENS];
        Ok(self.buffers[HIDDEN].read()?.floats()[..embeddings.len()].to_vec())
    }

    /// Writes the next tokens and their RoPE table. Returns the run's lengths.
    pub fn set_inputs(&self, embeddings: &[f32]) -> Result<[usize; 2]> {
        let (first, new_tokens) = (self.cached_tokens, embeddings.len() / self.width);
        let all_tokens = first + new_tokens;
        let mut table = Vec::new();
        for position in first..all_tokens {
            let angles = self.frequencies.iter().map(|one| position as f32 * one);
            table.extend(angles.clone().map(f32::cos).chain(angles.map(f32::sin)));
        }
        self.buffers[ROPE_TABLE].write()?.floats_mut()[..table.len()].copy_from_slice(&table);
        self.buffers[HIDDEN].write()?.floats_mut()[..embeddings.len()].copy_from_slice(embeddings);
        Ok([new_tokens, all_tokens])
    }
}
