//! The convolutions of TAEHV (`taew2_1`), a small decoder that approximates Wan's VAE.

use alloc::format;
use alloc::string::{String, ToString};
use alloc::vec::Vec;

use crate::decoder::{Conv, Frames};

/// Each stage's first layer, and what it does to the frames.
const STAGES: [(usize, Frames); 3] = [
    (3, Frames::Same),
    (9, Frames::Doubled),
    (15, Frames::Doubled),
];
const MEMORY_BLOCKS: usize = 3;

/// One convolution of TAEHV.
pub struct TaehvLayer {
    /// What follows `decoder.` in its tensors' names.
    pub name: String,
    /// The operation.
    pub conv: Conv,
    /// The outputs of its stored weights, of which it may use only the last.
    pub stored_outputs: usize,
    /// Whether it has a bias.
    pub has_bias: bool,
}

impl TaehvLayer {
    /// The frames at a clip's start that are dropped.
    pub const SKIPPED_FRAMES: usize = 3;
    /// The soft limit on the latent.
    pub const INPUT_LIMIT: f32 = 3.0;

    /// All of them, in order, for a latent of so many `channels`. `outputs_of` gives a layer's stored
    /// outputs by its name.
    ///
    /// # Errors
    /// The first of `outputs_of`.
    pub fn all<E>(
        channels: usize,
        outputs_of: impl Fn(&str) -> Result<usize, E>,
    ) -> Result<Vec<Self>, E> {
        let mut graph = Graph {
            outputs_of: &outputs_of,
            layers: Vec::new(),
            width: channels,
        };
        graph.push("1".into(), [1, 3], |conv| conv.relu = true)?;
        for (first, frames) in STAGES {
            for block in first..first + MEMORY_BLOCKS {
                graph.memory_block(block)?;
            }
            graph.enlarge(first + MEMORY_BLOCKS, frames)?;
        }
        graph.push("22".into(), [1, 3], |_| {})?;
        Ok(graph.layers)
    }
}

struct Graph<'a, E> {
    outputs_of: &'a dyn Fn(&str) -> Result<usize, E>,
    layers: Vec<TaehvLayer>,
    /// Channels of the newest value.
    width: usize,
}

impl<E> Graph<'_, E> {
    /// Adds a layer on the newest value, as `adjust` leaves it.
    fn push(
        &mut self,
        name: String,
        extent: [usize; 2],
        adjust: impl FnOnce(&mut Conv),
    ) -> Result<&mut TaehvLayer, E> {
        let stored_outputs = (self.outputs_of)(&name)?;
        let mut conv = Conv::new(self.layers.len(), extent, self.width, stored_outputs);
        adjust(&mut conv);
        self.width = conv.kernel.outputs;
        Ok(self.layers.push_mut(TaehvLayer {
            name,
            conv,
            stored_outputs,
            has_bias: true,
        }))
    }

    fn memory_block(&mut self, index: usize) -> Result<(), E> {
        let input = self.layers.len();
        for (name, time, residual) in [(0, 2, None), (2, 1, None), (4, 1, Some(input))] {
            self.push(format!("{index}.conv.{name}"), [time, 3], |conv| {
                conv.relu = true;
                conv.residual = residual;
            })?;
        }
        Ok(())
    }

    /// Layer `index` doubles the sides. The 1x1 convolution after it commutes with that, so it runs
    /// first, on a quarter of the pixels.
    fn enlarge(&mut self, index: usize, frames: Frames) -> Result<(), E> {
        let grow = self.push(format!("{}.conv", index + 1), [1, 1], |conv| {
            conv.kernel.outputs = conv.kernel.inputs;
            conv.frames = frames;
        })?;
        grow.has_bias = false;
        let narrow = self.push((index + 2).to_string(), [1, 3], |conv| {
            conv.upsample = true;
            conv.relu = index == STAGES[2].0 + MEMORY_BLOCKS;
        })?;
        narrow.has_bias = false;
        Ok(())
    }
}
