//! The umT5 encoder. Its weights stay in their files and are read a few rows at a time.

use heterovdiff_layout::Context;
use serde_json::json;

use super::prompts::{check_count, check_length};
use super::tokenizer::Tokenizer;
use crate::checkpoint::{Part, check_inventory, count_layers};
use crate::config::Named;
use crate::digest::Digest;
use crate::error::check_finite;
use crate::files::{Blob, Tensors};
use crate::math::{self, Attention, streamed_linear_in_groups};
use crate::{Embeddings, Error, Model, Result};

const TOKEN_TABLE: &str = "shared.weight";
const FINAL_NORM: &str = "encoder.final_layer_norm";
const ATTENTION_NORM: &str = "0.layer_norm";
const POSITION_BIAS: &str = "0.SelfAttention.relative_attention_bias";
const QKV: [&str; 3] = [
    "0.SelfAttention.q",
    "0.SelfAttention.k",
    "0.SelfAttention.v",
];
const ATTENTION_OUT: &str = "0.SelfAttention.o";
const FFN_NORM: &str = "1.layer_norm";
const FFN_GATE: &str = "1.DenseReluDense.wi_0";
const FFN_UP: &str = "1.DenseReluDense.wi_1";
const FFN_DOWN: &str = "1.DenseReluDense.wo";
const BUCKETS: usize = 32;
/// The least distance in each bucket of one direction, up to umT5's horizon of 128.
const BUCKET_STARTS: [usize; BUCKETS / 2] = [0, 1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 23, 32, 46, 64, 91];
/// Prompts share one reading of the weights up to this many tokens: 400 MB of scratch for umT5-xxl.
const BATCH_TOKENS: usize = 4096;
const MAX_LAYERS: usize = 256;

/// A model's tokenizer and text encoder.
pub struct TextEncoder {
    tokenizer: Tokenizer,
    tokenizer_file: Blob,
    tensors: Tensors,
    sizes: Sizes,
}

struct Sizes {
    vocabulary: usize,
    width: usize,
    layers: usize,
    heads: usize,
    head_dim: usize,
    ffn: usize,
    eps: f32,
}

impl Model {
    /// Opens the text encoder named in [`Sources`](crate::Sources), or else the checkpoint's.
    ///
    /// # Errors
    /// If there is none, or it is not a umT5 encoder of this model's text width.
    pub fn text_encoder(&self) -> Result<TextEncoder> {
        let (part, tokenizer_file) = self.companions.text_encoder()?;
        let sizes = Sizes::read(&part)?;
        let label = part.tensors.label();
        self.check_text_width(&format!("the text encoder {label} is"), sizes.width)?;
        check_inventory(&part.tensors, &sizes.tensors(), "a umT5 encoder")?;
        let tokenizer = Tokenizer::read(&tokenizer_file)?;
        if tokenizer.vocabulary_size() > sizes.vocabulary {
            bail!(
                "the tokenizer has {} tokens, but the text encoder {label} knows {}",
                tokenizer.vocabulary_size(),
                sizes.vocabulary
            );
        }
        Ok(TextEncoder {
            tokenizer,
            tokenizer_file,
            tensors: part.tensors,
            sizes,
        })
    }

    /// Opens the text encoder and [encodes](TextEncoder::encode) `prompts`.
    ///
    /// # Errors
    /// Those of both steps.
    pub fn encode(&self, prompts: &[impl AsRef<str>]) -> Result<Vec<Embeddings>> {
        self.text_encoder()?.encode(prompts, |_| {})
    }
}

impl TextEncoder {
    /// The ids that the encoder reads: up to 511 of the cleaned prompt's, then the end marker.
    ///
    /// # Errors
    /// If the prompt passes [`MAX_PROMPT_BYTES`](crate::MAX_PROMPT_BYTES).
    pub fn tokens(&self, prompt: &str) -> Result<Vec<u32>> {
        check_length("the prompt", prompt)?;
        self.tokenizer.tokens(prompt)
    }

    /// Of the tokenizer, and of samples of each tensor, since umT5-xxl has 22 GB.
    #[doc(hidden)]
    pub fn digest(&self) -> Result<Digest> {
        let weights = Digest::of_tensors(&self.tensors, Digest::of_samples)?;
        let tokenizer = Digest::of_blob(&self.tokenizer_file)?;
        Ok(Digest::joined([weights, tokenizer]))
    }

    /// How many tokens at the end of `prompt` the model has no room for.
    ///
    /// # Errors
    /// As for [`TextEncoder::tokens`].
    pub fn dropped_tokens(&self, prompt: &str) -> Result<usize> {
        check_length("the prompt", prompt)?;
        let tokens = self.tokenizer.all_tokens(prompt)?.len();
        Ok(tokens.saturating_sub(Context::MAX_ROWS - 1))
    }

    /// Encodes each prompt, to the same bits whatever the others are. `progress` hears the share of
    /// the work that is done, from 0 to 1.
    ///
    /// # Errors
    /// If the prompts pass a limit, a file is damaged, or a value is not finite.
    pub fn encode(
        &self,
        prompts: &[impl AsRef<str>],
        mut progress: impl FnMut(f32),
    ) -> Result<Vec<Embeddings>> {
        check_count(prompts.len())?;
        let tokens = prompts.iter().map(|prompt| self.tokens(prompt.as_ref()));
        let tokens = tokens.collect::<Result<Vec<_>>>()?;
        let mut encoded = Vec::with_capacity(tokens.len());
        while encoded.len() < tokens.len() {
            let done = encoded.len();
            let batch = first_batch(&tokens[done..]);
            encoded.extend(self.encode_batch(batch, |share| {
                progress((done as f32 + share * batch.len() as f32) / tokens.len() as f32);
            })?);
        }
        Ok(encoded)
    }

    fn encode_batch(
        &self,
        batch: &[Vec<u32>],
        mut progress: impl FnMut(f32),
    ) -> Result<Vec<Embeddings>> {
        let Sizes { width, layers, .. } = self.sizes;
        let mut x = Vec::new();
        for id in batch.iter().flatten().map(|&id| id as usize) {
            if id >= self.sizes.vocabulary {
                bail!("the text encoder has no token {id}");
            }
            x.extend(self.tensors.read_rows(TOKEN_TABLE, id..id + 1)?);
        }
        for layer in 0..layers {
            let update = self.self_attention(layer, &x, batch)?;
            math::add(&mut x, &update);
            let update = self.feed_forward(layer, &x, batch)?;
            math::add(&mut x, &update);
            check_finite(format_args!("the output of text encoder layer {layer}"), &x)?;
            progress((layer + 1) as f32 / layers as f32);
        }
        let x = self.normed(FINAL_NORM, &x)?;
        let prompts = per_prompt(&x, batch, width);
        prompts
            .map(|rows| Embeddings::new(width, rows.to_vec()))
            .collect()
    }

    fn self_attention(&self, layer: usize, x: &[f32], batch: &[Vec<u32>]) -> Result<Vec<f32>> {
        let (heads, head_dim) = (self.sizes.heads, self.sizes.head_dim);
        let normed = self.normed(&in_layer(layer, ATTENTION_NORM), x)?;
        let [q, k, v] = QKV.map(|name| self.linear(batch, layer, name, &normed));
        let (q, k, v) = (q?, k?, v?);
        let table = format!("{}.weight", in_layer(layer, POSITION_BIAS));
        let table = self.tensors.read(&table, &[BUCKETS, heads])?;
        let add_bias = |head: usize, query: usize, scores: &mut [f32]| {
            for (key, score) in scores.iter_mut().enumerate() {
                *score += table[bucket(query, key) * heads + head];
            }
        };
        let shape = Attention {
            heads,
            key_heads: heads,
            head_dim,
            scale: 1.0,
        };
        let [q, k, v] = [&q, &k, &v].map(|all| per_prompt(all, batch, heads * head_dim));
        let prompts = q.zip(k).zip(v);
        let outputs = prompts.flat_map(|((q, k), v)| math::attend(shape, [q, k, v], add_bias));
        self.linear(batch, layer, ATTENTION_OUT, &outputs.collect::<Vec<_>>())
    }

    fn feed_forward(&self, layer: usize, x: &[f32], batch: &[Vec<u32>]) -> Result<Vec<f32>> {
        let normed = self.normed(&in_layer(layer, FFN_NORM), x)?;
        let mut inner = self.linear(batch, layer, FFN_GATE, &normed)?;
        math::map_in_place(&mut inner, math::gelu);
        let up = self.linear(batch, layer, FFN_UP, &normed)?;
        inner.iter_mut().zip(up).for_each(|(gate, up)| *gate *= up);
        self.linear(batch, layer, FFN_DOWN, &inner)
    }

    fn linear(&self, batch: &[Vec<u32>], layer: usize, name: &str, x: &[f32]) -> Result<Vec<f32>> {
        let groups: Vec<usize> = batch.iter().map(Vec::len).collect();
        streamed_linear_in_groups(&self.tensors, &in_layer(layer, name), x, &groups)
    }

    fn normed(&self, norm: &str, x: &[f32]) -> Result<Vec<f32>> {
        let name = format!("{norm}.weight");
        let gain = self.tensors.read(&name, &[self.sizes.width])?;
        let mut x = x.to_vec();
        math::rms_norm(&mut x, &gain, self.sizes.eps);
        Ok(x)
    }
}

impl Sizes {
    /// The tensors show every size, so the config is needed only to rule out a relative.
    fn read(part: &Part) -> Result<Self> {
        let (settings, tensors) = (part.settings(), &part.tensors);
        let why = "Wan2.1 uses umT5";
        settings.require("feed_forward_proj", &json!("gated-gelu"), why)?;
        settings.require("relative_attention_max_distance", &json!(128), why)?;
        if !tensors.contains(TOKEN_TABLE) {
            bail!("{} is not a umT5 encoder", tensors.label());
        }
        let first = |name| tensors.extent(&format!("{}.weight", in_layer(0, name)));
        let [vocabulary, width] = tensors.extent(TOKEN_TABLE)?;
        let [_, heads] = first(POSITION_BIAS)?;
        let layers = settings.size(&["num_layers"])?;
        let layers = layers.unwrap_or_else(|| count_layers(tensors, "encoder.block."));
        if layers > MAX_LAYERS {
            let message =
                format!("a text encoder may have up to {MAX_LAYERS} layers, not {layers}");
            return Err(Error::unsupported(message));
        }
        Ok(Self {
            vocabulary,
            width,
            layers,
            heads,
            head_dim: first(QKV[0])?[0] / heads,
            ffn: first(FFN_GATE)?[0],
            eps: settings.number(&["layer_norm_epsilon"])?.unwrap_or(1e-6) as f32,
        })
    }

    fn tensors(&self) -> Vec<Named> {
        let (width, inner, ffn) = (self.width, self.heads * self.head_dim, self.ffn);
        let mut all = vec![
            (TOKEN_TABLE.to_owned(), vec![self.vocabulary, width]),
            (format!("{FINAL_NORM}.weight"), vec![width]),
        ];
        for layer in 0..self.layers {
            let others = [
                (ATTENTION_NORM, vec![width]),
                (POSITION_BIAS, vec![BUCKETS, self.heads]),
                (ATTENTION_OUT, vec![width, inner]),
                (FFN_NORM, vec![width]),
                (FFN_GATE, vec![ffn, width]),
                (FFN_UP, vec![ffn, width]),
                (FFN_DOWN, vec![width, ffn]),
            ];
            let qkv = QKV.map(|name| (name, vec![inner, width]));
            for (name, shape) in qkv.into_iter().chain(others) {
                all.push((format!("{}.weight", in_layer(layer, name)), shape));
            }
        }
        all
    }
}

fn in_layer(layer: usize, name: &str) -> String {
    format!("encoder.block.{layer}.layer.{name}")
}

fn bucket(query: usize, key: usize) -> usize {
    let of_distance = BUCKET_STARTS.partition_point(|&start| start <= query.abs_diff(key)) - 1;
    of_distance + if key > query { BUCKETS / 2 } else { 0 }
}

fn first_batch(prompts: &[Vec<u32>]) -> &[Vec<u32>] {
    let mut total = 0;
    let fits = |tokens: &&Vec<u32>| {
        total += tokens.len();
        total <= BATCH_TOKENS
    };
    &prompts[..prompts.iter().take_while(fits).count()]
}

/// Splits a batch's rows among its prompts.
fn per_prompt<'a>(
    mut rows: &'a [f32],
    batch: &'a [Vec<u32>],
    width: usize,
) -> impl Iterator<Item = &'a [f32]> {
    batch
        .iter()
        .filter_map(move |tokens| rows.split_off(..tokens.len() * width))
}
