//! The GPU against FP32, on the demo with outliers planted in it.
//!
//! A channel is made loud, and the weights that read it are zeroed or made as much quieter, so that
//! the video does not depend on the outlier's size. Both sides run the same edited INT8 weights.

use std::collections::BTreeMap;

use half::bf16;
use heterovdiff_reference::metrics::psnr;
use safetensors::{Dtype, SafeTensors, tensor::TensorView};

use crate::checkpoints::converted;
use crate::support::*;

/// A scene that is far from a tie, which any rounding could tip: INT8 weights alone keep it at 58 dB.
const SCENE: [&str; 3] = ["--prompt", "a red ball moving left", "--seed=40"];
const LEAST_DB: f64 = 35.0;
const LOUD: f32 = 1000.0;
const BLOCKS: usize = 3;
const WIDTH: usize = 256;

/// Where an outlier is. The attentions are `attn1`, among the tokens, and `attn2`, to the context.
#[derive(Clone, Copy, Debug)]
enum Site {
    SelfNorm,
    CrossNorm,
    FeedForwardNorm,
    Gelu,
    /// Of every block.
    Context,
    /// And so in the attention's output, which is the next GEMM's input.
    Values(&'static str),
    Keys(&'static str),
    Queries(&'static str),
}

const SITES: [Site; 11] = [
    Site::SelfNorm,
    Site::CrossNorm,
    Site::FeedForwardNorm,
    Site::Gelu,
    Site::Context,
    Site::Values("attn1"),
    Site::Values("attn2"),
    Site::Keys("attn1"),
    Site::Keys("attn2"),
    Site::Queries("attn1"),
    Site::Queries("attn2"),
];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    /// A bias of 1,000.
    Constant,
    /// 1,000 times what the channel held.
    Varying,
}

const KINDS: [Kind; 2] = [Kind::Constant, Kind::Varying];

/// The shape and values of each tensor, by name.
struct Denoiser(BTreeMap<String, (Vec<usize>, Vec<f32>)>);

impl Denoiser {
    const FILE: &str = "diffusion_pytorch_model.safetensors";

    fn read() -> Self {
        let bytes = read(&in_repository("demo/DCM_WAN/transformer").join(Self::FILE));
        let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
        let widened = tensors.into_iter().map(|(name, view)| {
            let values = elements(view.data()).map(bf16::to_f32).collect();
            (name, (view.shape().to_vec(), values))
        });
        Self(widened.collect())
    }

    fn values(&mut self, name: &str) -> &mut [f32] {
        &mut self.0.get_mut(name).expect(name).1
    }

    /// Each tensor of `layer` and of its adapter, but for the factor `except`, with its rows' length.
    fn parts(&mut self, layer: &str, except: &str) -> Vec<(&str, &mut [f32], usize)> {
        let own = (self.0.iter_mut())
            .filter(|(name, _)| name.starts_with(&format!("{layer}.")) && !name.contains(except));
        let parts = own.map(|(name, (shape, values))| {
            (&name[..], &mut values[..], shape[1..].iter().product())
        });
        let parts = Vec::from_iter(parts);
        assert!(!parts.is_empty(), "{layer}");
        parts
    }

    /// Makes an `output` of `layer` `factor` times what it was, plus `term`.
    fn set_output(&mut self, layer: &str, output: usize, [factor, term]: [f32; 2]) {
        for (name, values, row) in self.parts(layer, "lora_A") {
            let term = if name.ends_with("bias") { term } else { 0.0 };
            let row = values[output * row..][..row].iter_mut();
            row.for_each(|value| *value = *value * factor + term);
        }
    }

    fn ignore_input(&mut self, layer: &str, input: usize) {
        let parts = self.parts(layer, "lora_B").into_iter();
        for (_, values, row) in parts.filter(|(name, ..)| name.ends_with("weight")) {
            values.chunks_mut(row).for_each(|row| row[input] = 0.0);
        }
    }

    fn plant(&mut self, site: Site, kind: Kind, block: usize, channel: usize) {
        let name = |part: &str| format!("blocks.{block}.{part}");
        let loud = match kind {
            Kind::Constant => [0.0, LOUD],
            Kind::Varying => [LOUD, 0.0],
        };
        // The table has a shift and then a scale for each of its norms.
        let mut modulate = |shift: usize| {
            let row = shift + usize::from(kind == Kind::Varying);
            self.values(&name("scale_shift_table"))[row * WIDTH + channel] = LOUD;
        };
        let readers = match site {
            Site::SelfNorm => {
                modulate(0);
                ["attn1.to_q", "attn1.to_k", "attn1.to_v"].map(name).into()
            }
            Site::FeedForwardNorm => {
                modulate(3);
                vec![name("ffn.net.0.proj")]
            }
            Site::CrossNorm => {
                self.set_output(&name("norm2"), channel, loud);
                vec![name("attn2.to_q")]
            }
            Site::Gelu => {
                self.set_output(&name("ffn.net.0.proj"), channel, loud);
                vec![name("ffn.net.2")]
            }
            Site::Context => {
                for expert in ["condition_embedder", "condition_embedder_lora"] {
                    self.set_output(&format!("{expert}.text_embedder.linear_2"), channel, loud);
                }
                let both = |block| ["k", "v"].map(|of| format!("blocks.{block}.attn2.to_{of}"));
                (0..BLOCKS).flat_map(both).collect()
            }
            Site::Values(attention) => {
                self.set_output(&name(&format!("{attention}.to_v")), channel, loud);
                vec![name(&format!("{attention}.to_out.0"))]
            }
            Site::Keys(attention) => {
                return self.unbalance(&name(attention), ["k", "q"], kind, channel);
            }
            Site::Queries(attention) => {
                return self.unbalance(&name(attention), ["q", "k"], kind, channel);
            }
        };
        for reader in readers {
            self.ignore_input(&reader, channel);
        }
    }

    /// Keys and queries pass through an RMS norm, so only its gain can make them loud. RoPE then
    /// mixes each pair of channels.
    fn unbalance(&mut self, attention: &str, [loud, quiet]: [&str; 2], kind: Kind, channel: usize) {
        let gains = |of| format!("{attention}.norm_{of}.weight");
        for channel in [channel, channel ^ 1] {
            if kind == Kind::Constant {
                self.set_output(&format!("{attention}.to_{loud}"), channel, [0.0, 1.0]);
                self.values(&gains(loud))[channel] = LOUD;
                self.values(&gains(quiet))[channel] = 0.0;
            } else {
                self.values(&gains(loud))[channel] *= LOUD;
                self.values(&gains(quiet))[channel] /= LOUD;
            }
        }
    }

    /// Only norms read the residual stream, so the function stays the same.
    fn scale_residual_stream(&mut self, factor: f32) {
        let last = ["attn1.to_out.0", "attn2.to_out.0", "ffn.net.2"];
        let writers = (0..BLOCKS).flat_map(|block| last.map(|it| format!("blocks.{block}.{it}")));
        for layer in writers.chain(["patch_embedding".into()]) {
            let parts = self.parts(&layer, "lora_A").into_iter();
            (parts.flat_map(|(_, values, _)| values)).for_each(|value| *value *= factor);
        }
    }

    /// The PSNR of the GPU's video against FP32's. The CPU decodes both.
    fn decibels(&self) -> f64 {
        let (demo, folder) = (in_repository("demo/DCM_WAN"), Folder::new());
        let views = self.0.iter().map(|(name, (shape, values))| {
            let view = TensorView::new(Dtype::F32, shape.clone(), bytemuck::cast_slice(values));
            (name, view.unwrap())
        });
        folder.write(Self::FILE, safetensors::serialize(views, None).unwrap());
        folder.write("config.json", read(&demo.join("transformer/config.json")));
        let artifact = folder.write("loud.hvd", converted(&[&folder, &"--vae", &demo]));
        let [found, expected] = ["gpu", "fp32"].map(|schedule| {
            let mut generate = heterovdiff("generate --frames=17 --width=128 --height=128");
            generate.flag("--model", &artifact);
            generate.flag("--text-encoder", &demo);
            generate.args(SCENE).arg("--decode-on=cpu");
            let [_, video] = generate.flag("--schedule", schedule).generates();
            video
        });
        psnr(&found, &expected)
    }
}

/// A channel of its own for each site, which differs from block to block.
fn channel(site: usize, block: usize) -> usize {
    (3 + 22 * site + 90 * block) % WIDTH
}

#[test]
fn the_gpu_keeps_35_db_with_every_outlier_at_once() {
    let mut denoiser = Denoiser::read();
    for (block, kind) in (1..).zip(KINDS) {
        for (number, site) in SITES.into_iter().enumerate() {
            denoiser.plant(site, kind, block, channel(number, block));
        }
    }
    denoiser.scale_residual_stream(LOUD);
    let decibels = denoiser.decibels();
    println!("every outlier at once: {decibels:.1} dB");
    assert!(decibels >= LEAST_DB, "{decibels} dB");
}

#[test]
#[ignore = "makes 138 videos, which takes minutes"]
fn the_gpu_keeps_35_db_with_each_outlier_alone() {
    let mut least = f64::INFINITY;
    let mut measure = |what: String, edit: &dyn Fn(&mut Denoiser)| {
        let mut denoiser = Denoiser::read();
        edit(&mut denoiser);
        let decibels = denoiser.decibels();
        println!("{what}: {decibels:.1} dB");
        least = least.min(decibels);
    };
    for factor in [1.0, LOUD, 1e5] {
        let what = format!("the residual stream times {factor}");
        measure(what, &|denoiser| denoiser.scale_residual_stream(factor));
    }
    for block in 0..BLOCKS {
        for (number, site) in SITES.into_iter().enumerate() {
            for kind in KINDS {
                measure(format!("{site:?}, {kind:?}, block {block}"), &|denoiser| {
                    denoiser.plant(site, kind, block, channel(number, block));
                });
            }
        }
    }
    println!("the least: {least:.1} dB");
    assert!(least >= LEAST_DB);
}
