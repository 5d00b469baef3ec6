//! TAEHV (`taew2_1`), a small decoder that approximates the VAE. Its widths come from its tensors.

use std::path::Path;

use heterovdiff_layout::decoder::{Conv, Frames, Input, Op, Program};

use super::layer::{Axes, Layer, outputs_of};
use super::scale::Statistics;
use super::unusable;
use crate::clip::LATENT_CHANNELS;
use crate::files::Tensors;
use crate::{LatentScale, Result};

/// Each stage's first layer, and what it does to the frames.
const STAGES: [(usize, Frames); 3] = [
    (3, Frames::Same),
    (9, Frames::Doubled),
    (15, Frames::Doubled),
];
const MEMORY_BLOCKS: usize = 3;
const SKIPPED_FRAMES: usize = 3;
const FIRST_WEIGHT: &str = "decoder.1.weight";

pub(super) fn is_meant(tensors: &Tensors) -> bool {
    tensors.contains(FIRST_WEIGHT)
}

/// The scale that the network takes its latent in, and what to tell the user of that.
///
/// LightX2V's `lighttaew2_1` has the same tensors as `taew2_1`, and was trained on the VAE's scale.
/// So the name decides: the file's, or else its folder's.
pub(super) fn scale(tensors: &Tensors) -> Result<(LatentScale, Option<String>)> {
    let label = tensors.label();
    for name in Path::new(label).iter().rev().take(2) {
        let name = name.to_string_lossy().to_lowercase();
        let name = name.replace(['-', '_', ' '], "");
        if name.contains("lighttae") {
            let warning = format!(
                "{label} is lighttaew2_1 by its name, so the latent gets the VAE's mean and \
                 deviation first"
            );
            return Ok((LatentScale::Vae, Some(warning)));
        }
        if name.contains("taew2") || name.contains("taehv") {
            return Ok((LatentScale::Sampler, None));
        }
    }
    // ComfyUI tells them apart by this alone, and so misreads a `taew2_1` that was saved again.
    let values: usize = tensors.shape(FIRST_WEIGHT)?.iter().product();
    let is_wide = tensors.raw(FIRST_WEIGHT)?.len() > 2 * values as u64;
    let warning = format!(
        "{label} is taken for taew2_1, but is not FP16 as that is published; if it is lighttaew2_1, \
         which takes the latent in another scale, put that in its name"
    );
    Ok((LatentScale::Sampler, is_wide.then_some(warning)))
}

pub(super) fn read(
    tensors: &Tensors,
    scale: LatentScale,
    statistics: Statistics,
) -> Result<(Program, Vec<Option<Layer>>)> {
    let mut graph = Graph {
        tensors,
        ops: Vec::new(),
        layers: Vec::new(),
        width: LATENT_CHANNELS,
    };
    graph.push("1", [1, 3], |conv| conv.relu = true)?;
    for (first, frames) in STAGES {
        for block in first..first + MEMORY_BLOCKS {
            graph.memory_block(block)?;
        }
        graph.enlarge(first + MEMORY_BLOCKS, frames)?;
    }
    graph.push("22", [1, 3], |_| {})?.stretched = true;
    let limit = 3.0;
    let input = match scale {
        LatentScale::Sampler => Input::SoftClamp { limit },
        LatentScale::Vae => Input::ScaledSoftClamp {
            scale: statistics.deviation.into(),
            bias: statistics.mean.into(),
            limit,
        },
    };
    let program = Program::new(LATENT_CHANNELS, input, graph.ops, SKIPPED_FRAMES);
    Ok((program.map_err(unusable(tensors.label()))?, graph.layers))
}

struct Graph<'a> {
    tensors: &'a Tensors,
    ops: Vec<Op>,
    layers: Vec<Option<Layer>>,
    /// Channels of the newest value.
    width: usize,
}

impl Graph<'_> {
    /// Adds `decoder.NAME` on the newest value, as `adjust` leaves it.
    fn push(
        &mut self,
        name: &str,
        extent: [usize; 2],
        adjust: impl FnOnce(&mut Conv),
    ) -> Result<&mut Layer> {
        let name = format!("decoder.{name}");
        let stored = outputs_of(self.tensors, &name)?;
        let mut conv = Conv::new(self.ops.len(), extent, self.width, stored);
        adjust(&mut conv);
        self.width = conv.kernel.outputs;
        self.ops.push(Op::Conv(conv));
        let mut layer = Layer::new(name, Axes::Plane, &conv);
        layer.unused[0] = stored.saturating_sub(conv.frames.parts().saturating_mul(self.width));
        Ok(self.layers.push_mut(None).insert(layer))
    }

    fn memory_block(&mut self, index: usize) -> Result<()> {
        let input = self.ops.len();
        for (name, time, residual) in [(0, 2, None), (2, 1, None), (4, 1, Some(input))] {
            self.push(&format!("{index}.conv.{name}"), [time, 3], |conv| {
                conv.relu = true;
                conv.residual = residual;
            })?;
        }
        Ok(())
    }

    /// Layer `index` doubles the sides. The 1x1 convolution after it commutes with that, so it runs
    /// first, on a quarter of the pixels.
    fn enlarge(&mut self, index: usize, frames: Frames) -> Result<()> {
        let grow = self.push(&format!("{}.conv", index + 1), [1, 1], |conv| {
            conv.kernel.outputs = conv.kernel.inputs;
            conv.frames = frames;
        })?;
        grow.has_bias = false;
        let narrow = self.push(&(index + 2).to_string(), [1, 3], |conv| {
            conv.upsample = true;
            conv.relu = index == STAGES[2].0 + MEMORY_BLOCKS;
        })?;
        narrow.has_bias = false;
        Ok(())
    }
}
