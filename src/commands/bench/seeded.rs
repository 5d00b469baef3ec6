//! Seeded checkpoints of any size in DCM's layout, written a tensor at a time. The tests include
//! this file too.

use std::{borrow::Cow, fs, io, path::Path};

use heterovdiff_reference::Rng;
use safetensors::{Dtype, View};
use serde_json::json;

pub struct Sizes {
    pub blocks: usize,
    pub heads: usize,
    pub head_dim: usize,
    pub ffn: usize,
    pub rank: usize,
    pub text_dim: usize,
    pub freq_dim: usize,
    pub vae_dim: usize,
    pub vae_resnets: usize,
}

/// DCM-Wan2.1's: 6.5 GB.
pub const REAL: Sizes = Sizes {
    blocks: 30,
    heads: 12,
    head_dim: 128,
    ffn: 8960,
    rank: 128,
    text_dim: 4096,
    freq_dim: 256,
    vae_dim: 96,
    vae_resnets: 3,
};

/// A tensor whose values are made when it is written. They take only 8 values, so that they compress.
struct Seeded {
    seed: u64,
    shape: Vec<usize>,
    mean: f32,
    spread: f32,
}

impl View for Seeded {
    fn dtype(&self) -> Dtype {
        Dtype::F32
    }

    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn data(&self) -> Cow<'_, [u8]> {
        // A long tensor repeats with a prime period, which is quick in a test build.
        const PERIOD: usize = 100_003;
        let mut rng = Rng::new(self.seed);
        let value = |_| self.mean + self.spread * (rng.below(8) as f32 - 3.5) / 2.0;
        let period: Vec<f32> = (0..PERIOD.min(self.data_len() / 4)).map(value).collect();
        let mut bytes =
            bytemuck::cast_slice::<_, u8>(&period).repeat(self.data_len().div_ceil(4 * PERIOD));
        bytes.truncate(self.data_len());
        bytes.into()
    }

    fn data_len(&self) -> usize {
        4 * self.shape.iter().product::<usize>()
    }
}

#[derive(Default)]
struct Network(Vec<(String, Seeded)>);

impl Network {
    fn add(&mut self, name: String, shape: &[usize], mean: f32, spread: f32) {
        let (seed, shape) = (self.0.len() as u64, shape.to_vec());
        self.0.push((
            name,
            Seeded {
                seed,
                shape,
                mean,
                spread,
            },
        ));
    }

    fn matrix(&mut self, name: String, shape: &[usize]) {
        let inputs: usize = shape[1..].iter().product();
        self.add(name, shape, 0.0, (inputs as f32).sqrt().recip());
    }

    fn layer(&mut self, name: &str, shape: &[usize]) {
        self.matrix(format!("{name}.weight"), shape);
        self.add(format!("{name}.bias"), &shape[..1], 0.0, 0.125);
    }

    fn gain(&mut self, name: String, shape: &[usize]) {
        self.add(name, shape, 1.0, 0.125);
    }

    fn resnet(&mut self, name: &str, inputs: usize, outputs: usize) {
        for (index, inputs) in [(1, inputs), (2, outputs)] {
            self.gain(format!("{name}.norm{index}.gamma"), &[inputs, 1, 1, 1]);
            self.layer(&format!("{name}.conv{index}"), &[outputs, inputs, 3, 3, 3]);
        }
        if inputs != outputs {
            self.layer(
                &format!("{name}.conv_shortcut"),
                &[outputs, inputs, 1, 1, 1],
            );
        }
    }

    fn write(self, folder: &Path) -> io::Result<usize> {
        fs::create_dir_all(folder)?;
        let count = self.0.len();
        let file = folder.join("diffusion_pytorch_model.safetensors");
        safetensors::serialize_to_file(self.0, None, &file).map_err(io::Error::other)?;
        Ok(count)
    }
}

impl Sizes {
    /// Returns how many tensors the denoiser has.
    pub fn write_to(&self, folder: &Path) -> io::Result<usize> {
        self.vae().write(&folder.join("vae"))?;
        let tensors = self.denoiser().write(&folder.join("transformer"))?;
        let config =
            json!({"num_attention_heads": self.heads, "attention_head_dim": self.head_dim});
        fs::write(folder.join("transformer/config.json"), config.to_string())?;
        Ok(tensors)
    }

    fn denoiser(&self) -> Network {
        let (mut net, dim) = (Network::default(), self.heads * self.head_dim);
        net.layer("patch_embedding", &[dim, 16, 1, 2, 2]);
        net.add("scale_shift_table".into(), &[1, 2, dim], 0.0, 0.125);
        for expert in ["", "_lora"] {
            let embedder = format!("condition_embedder{expert}");
            for (kind, inputs) in [("time", self.freq_dim), ("text", self.text_dim)] {
                net.layer(
                    &format!("{embedder}.{kind}_embedder.linear_1"),
                    &[dim, inputs],
                );
                net.layer(&format!("{embedder}.{kind}_embedder.linear_2"), &[dim, dim]);
            }
            net.layer(&format!("{embedder}.time_proj"), &[6 * dim, dim]);
            net.layer(&format!("proj_out{expert}"), &[64, dim]);
        }
        for block in (0..self.blocks).map(|index| format!("blocks.{index}")) {
            net.add(
                format!("{block}.scale_shift_table"),
                &[1, 6, dim],
                0.0,
                0.125,
            );
            for attention in ["attn1", "attn2"].map(|name| format!("{block}.{name}")) {
                for layer in ["to_q", "to_k", "to_v", "to_out.0"] {
                    net.layer(&format!("{attention}.{layer}.base_layer"), &[dim, dim]);
                    let factor = |name| format!("{attention}.{layer}.lora_{name}.lora1.weight");
                    net.matrix(factor("A"), &[self.rank, dim]);
                    net.add(factor("B"), &[dim, self.rank], 0.0, 0.125);
                }
                net.gain(format!("{attention}.norm_q.weight"), &[dim]);
                net.gain(format!("{attention}.norm_k.weight"), &[dim]);
            }
            net.gain(format!("{block}.norm2.weight"), &[dim]);
            net.add(format!("{block}.norm2.bias"), &[dim], 0.0, 0.125);
            net.layer(&format!("{block}.ffn.net.0.proj"), &[self.ffn, dim]);
            net.layer(&format!("{block}.ffn.net.2"), &[dim, self.ffn]);
        }
        net
    }

    fn vae(&self) -> Network {
        let (mut net, base) = (Network::default(), self.vae_dim);
        let mut width = 4 * base;
        net.layer("post_quant_conv", &[16, 16, 1, 1, 1]);
        net.layer("decoder.conv_in", &[width, 16, 3, 3, 3]);
        net.resnet("decoder.mid_block.resnets.0", width, width);
        net.resnet("decoder.mid_block.resnets.1", width, width);
        net.gain(
            "decoder.mid_block.attentions.0.norm.gamma".into(),
            &[width, 1, 1],
        );
        net.layer(
            "decoder.mid_block.attentions.0.to_qkv",
            &[3 * width, width, 1, 1],
        );
        net.layer("decoder.mid_block.attentions.0.proj", &[width, width, 1, 1]);
        for (level, outputs) in [4, 4, 2, 1]
            .map(|factor| factor * base)
            .into_iter()
            .enumerate()
        {
            let block = format!("decoder.up_blocks.{level}");
            for index in 0..self.vae_resnets {
                net.resnet(&format!("{block}.resnets.{index}"), width, outputs);
                width = outputs;
            }
            if level < 2 {
                net.layer(
                    &format!("{block}.upsamplers.0.time_conv"),
                    &[2 * width, width, 3, 1, 1],
                );
            }
            if level < 3 {
                net.layer(
                    &format!("{block}.upsamplers.0.resample.1"),
                    &[width / 2, width, 3, 3],
                );
                width /= 2;
            }
        }
        net.gain("decoder.norm_out.gamma".into(), &[width, 1, 1, 1]);
        net.layer("decoder.conv_out", &[3, width, 3, 3, 3]);
        net
    }
}
