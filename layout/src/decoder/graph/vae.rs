//! The operations of a causal video VAE like Wan's, from its sizes alone.

use alloc::vec;
use alloc::vec::Vec;

use crate::decoder::{Activation, Conv, DecodeError, Frames, Input, Op, Program};

/// The sizes of a causal video VAE's decoder.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VaeShape {
    /// Channels of the latent.
    pub channels: usize,
    /// Channels of each stage, smallest frames first. Each but the last ends by doubling the sides.
    pub widths: Vec<usize>,
    /// Residual blocks in a stage.
    pub blocks: usize,
    /// Whether each stage but the last doubles the frames too.
    pub doubles_time: Vec<bool>,
}

/// A convolution of a residual block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ResidualPart {
    /// The first, with its norm.
    First,
    /// The second, with its norm.
    Second,
    /// The one that gives the input the output's width.
    Shortcut,
}

/// Which layer of the VAE an operation is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VaeLayer {
    /// The first convolution.
    In,
    /// Part of the residual block before (0) or after (1) the attention.
    Middle(usize, ResidualPart),
    /// The attention's norm with its query (0), key (1) or value (2) projection.
    Qkv(usize),
    /// The attention itself.
    Attention,
    /// Its output projection.
    Projection,
    /// Part of this stage's residual block of this index.
    Residual(usize, usize, ResidualPart),
    /// The convolution that doubles this stage's frames.
    TimeUp(usize),
    /// The convolution that doubles this stage's sides.
    SpaceUp(usize),
    /// The last norm and convolution.
    Out,
}

impl VaeShape {
    /// Wan2.1's VAE, whose `base_dim` is 96.
    #[must_use]
    pub fn wan(base_dim: usize) -> Self {
        Self {
            channels: 16,
            widths: [4, 4, 2, 1].map(|multiple| multiple * base_dim).into(),
            blocks: 3,
            doubles_time: vec![true, true, false],
        }
    }

    /// The program, and the layer that each of its operations is.
    ///
    /// # Errors
    /// If the sizes are beyond what the kernels run.
    pub fn program(&self, input: Input) -> Result<(Program, Vec<VaeLayer>), DecodeError> {
        if self.widths.len() != self.doubles_time.len() + 1
            || self.blocks.max(self.widths.len()) > 64
        {
            return Err(DecodeError::Program(
                "the VAE's stages must be few and consistent",
            ));
        }
        let mut graph = Graph {
            width: self.channels,
            ..Graph::default()
        };
        graph.push(graph.conv([3, 3], self.widths[0]), VaeLayer::In);
        graph.residual(self.widths[0], |part| VaeLayer::Middle(0, part));
        graph.attention();
        graph.residual(self.widths[0], |part| VaeLayer::Middle(1, part));
        for (stage, &width) in self.widths.iter().enumerate() {
            for block in 0..self.blocks {
                graph.residual(width, |part| VaeLayer::Residual(stage, block, part));
            }
            if let Some(&doubles_time) = self.doubles_time.get(stage) {
                graph.enlarge(stage, doubles_time);
            }
        }
        graph.push(graph.activated_conv(3), VaeLayer::Out);
        Ok((
            Program::new(self.channels, input, graph.ops, 0)?,
            graph.layers,
        ))
    }
}

#[derive(Default)]
struct Graph {
    ops: Vec<Op>,
    layers: Vec<VaeLayer>,
    /// Channels of the newest value.
    width: usize,
}

impl Graph {
    /// A convolution of the newest value.
    fn conv(&self, extent: [usize; 2], outputs: usize) -> Conv {
        Conv::new(self.ops.len(), extent, self.width, outputs)
    }

    fn activated_conv(&self, outputs: usize) -> Conv {
        Conv {
            activation: Activation::NormSilu,
            ..self.conv([3, 3], outputs)
        }
    }

    /// Returns the new value.
    fn push(&mut self, conv: Conv, layer: VaeLayer) -> usize {
        self.width = conv.kernel.outputs;
        self.ops.push(Op::Conv(conv));
        self.layers.push(layer);
        self.ops.len()
    }

    fn residual(&mut self, width: usize, layer: impl Fn(ResidualPart) -> VaeLayer) {
        let (first, shortcut) = (self.activated_conv(width), self.conv([1, 1], width));
        let added = if self.width == width {
            first.source
        } else {
            self.push(shortcut, layer(ResidualPart::Shortcut))
        };
        self.push(first, layer(ResidualPart::First));
        let mut second = self.activated_conv(width);
        second.residual = Some(added);
        self.push(second, layer(ResidualPart::Second));
    }

    fn attention(&mut self) {
        let mut normed = self.conv([1, 1], self.width);
        normed.activation = Activation::Norm;
        let sources = [0, 1, 2].map(|index| self.push(normed, VaeLayer::Qkv(index)));
        self.ops.push(Op::Attention(sources));
        self.layers.push(VaeLayer::Attention);
        let mut projection = self.conv([1, 1], self.width);
        projection.residual = Some(normed.source);
        self.push(projection, VaeLayer::Projection);
    }

    fn enlarge(&mut self, stage: usize, doubles_time: bool) {
        if doubles_time {
            let mut time = self.conv([3, 1], self.width);
            time.frames = Frames::DoubledAfterFirst;
            self.push(time, VaeLayer::TimeUp(stage));
        }
        let mut space = self.conv([1, 3], self.width / 2);
        space.upsample = true;
        self.push(space, VaeLayer::SpaceUp(stage));
    }
}
