//! A decoder as a list of operations.

use alloc::vec;
use alloc::vec::Vec;

use crate::decoder::step::is_channel_count;
use crate::decoder::{Activation, DecodeError, Kernel};

/// Keeps the weight region under 4 GiB, unless convolutions are refined.
const MAX_OPS: usize = 256;
/// The most times that a program may double the frames, and the most that it may double the sides.
const MAX_DOUBLINGS: usize = 4;

/// What the CPU does to each pixel of the latent before the first operation.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Input {
    /// `matrix * x + bias`.
    Affine {
        /// Row-major `[channels][channels]`.
        matrix: Vec<f32>,
        /// One for each channel.
        bias: Vec<f32>,
    },
    /// `limit * tanh(x / limit)`.
    SoftClamp {
        /// The bound that results approach.
        limit: f32,
    },
    /// [`SoftClamp`](Self::SoftClamp) of `scale * x + bias`.
    ScaledSoftClamp {
        /// One for each channel.
        scale: Vec<f32>,
        /// One for each channel.
        bias: Vec<f32>,
        /// The bound that results approach.
        limit: f32,
    },
}

impl Input {
    /// Channel `channel` of the transformed `pixel`.
    #[must_use]
    pub fn apply(&self, pixel: &[f32], channel: usize) -> f32 {
        match self {
            Self::Affine { matrix, bias } => {
                let row = &matrix[channel * pixel.len()..];
                bias[channel] + row.iter().zip(pixel).map(|(w, x)| w * x).sum::<f32>()
            }
            Self::SoftClamp { limit } => limit * libm::tanhf(pixel[channel] / limit),
            Self::ScaledSoftClamp { scale, bias, limit } => {
                limit * libm::tanhf((scale[channel] * pixel[channel] + bias[channel]) / limit)
            }
        }
    }

    fn is_valid(&self, channels: usize) -> bool {
        match self {
            Self::Affine { matrix, bias } => {
                matrix.len() == channels * channels
                    && bias.len() == channels
                    && matrix.iter().chain(bias).all(|value| value.is_finite())
            }
            Self::SoftClamp { limit } => limit.is_normal(),
            Self::ScaledSoftClamp { scale, bias, limit } => {
                [scale.len(), bias.len()] == [channels; 2]
                    && scale.iter().chain(bias).all(|value| value.is_finite())
                    && limit.is_normal()
            }
        }
    }
}

/// How many frames a convolution makes of each that it is given.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Frames {
    /// One.
    Same,
    /// Two, each with its own matrix and bias.
    Doubled,
    /// Two, but the clip's first frame passes unchanged and never enters the history.
    DoubledAfterFirst,
}

impl Frames {
    /// The number of matrices.
    #[must_use]
    pub const fn parts(self) -> usize {
        match self {
            Self::Same => 1,
            Self::Doubled | Self::DoubledAfterFirst => 2,
        }
    }
}

/// A causal convolution, with what comes before and after it, in the order of the fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Conv {
    /// The value that it reads.
    pub source: usize,
    /// What happens to each pixel of it.
    pub activation: Activation,
    /// Whether each pixel then becomes 2x2.
    pub upsample: bool,
    /// The extent. Space is padded with zeros, and so is the time before the clip.
    pub kernel: Kernel,
    /// How many frames result.
    pub frames: Frames,
    /// A value to add.
    pub residual: Option<usize>,
    /// Whether negative results become zero.
    pub relu: bool,
}

impl Conv {
    /// A convolution of `source` with nothing before or after it.
    #[must_use]
    pub const fn new(
        source: usize,
        [time, side]: [usize; 2],
        inputs: usize,
        outputs: usize,
    ) -> Self {
        Self {
            source,
            activation: Activation::None,
            upsample: false,
            kernel: Kernel {
                time,
                side,
                inputs,
                outputs,
            },
            frames: Frames::Same,
            residual: None,
            relu: false,
        }
    }
}

/// One operation. Value 0 is the input, and operation `i` makes value `i + 1`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    /// A convolution.
    Conv(Conv),
    /// One head of attention within each frame, on these query, key and value.
    Attention([usize; 3]),
}

impl Op {
    /// The values that it reads.
    pub(in crate::decoder) fn sources(&self) -> impl Iterator<Item = usize> + use<> {
        match *self {
            Self::Conv(conv) => [Some(conv.source), conv.residual, None],
            Self::Attention(sources) => sources.map(Some),
        }
        .into_iter()
        .flatten()
    }

    /// Whether it changes the size or the number of frames.
    pub(in crate::decoder) fn resizes(&self) -> bool {
        matches!(self, Self::Conv(conv) if conv.upsample || conv.frames != Frames::Same)
    }
}

/// What the operations imply about a value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(in crate::decoder) struct Value {
    pub channels: usize,
    /// How often the sides have doubled.
    pub doublings: usize,
    /// How often the frames have doubled.
    pub rate: usize,
    /// The last operation that reads it.
    pub last_use: Option<usize>,
}

/// A decoder that is known to be well formed. Its last value, clamped to `[-1, 1]`, is RGB.
#[derive(Clone, Debug, PartialEq)]
pub struct Program {
    input: Input,
    ops: Vec<Op>,
    skipped_frames: usize,
    pub(super) refined: Vec<usize>,
    pub(in crate::decoder) values: Vec<Value>,
}

impl Program {
    /// Checks a decoder of latents with `channels` that drops its first `skipped_frames` frames.
    ///
    /// # Errors
    /// Names the rule that the operations break.
    pub fn new(
        channels: usize,
        input: Input,
        ops: Vec<Op>,
        skipped_frames: usize,
    ) -> Result<Self, DecodeError> {
        require(ops.len() <= MAX_OPS, "it may have at most 256 operations")?;
        require(
            is_channel_count(channels) && input.is_valid(channels),
            "the input transform must be finite and fit the latent's channels",
        )?;
        require(
            ops.first().is_some_and(|op| !op.resizes()),
            "it must begin with an operation at the latent's size",
        )?;
        let mut values = vec![Value {
            channels,
            ..Value::default()
        }];
        let mut oldest_readable = 0;
        for (index, op) in ops.iter().enumerate() {
            // Nothing reaches across a change of size, so each size can be scheduled by itself.
            if op.resizes() {
                oldest_readable = index;
            }
            for source in op.sources() {
                require(
                    (oldest_readable..=index).contains(&source),
                    "an operation may read only earlier values, and none across a change of size",
                )?;
                values[source].last_use = Some(index);
            }
            values.push(result_of(op, &values)?);
            oldest_readable += usize::from(op.resizes());
        }
        require(
            values[..ops.len()]
                .iter()
                .all(|value| value.last_use.is_some()),
            "every value must be used",
        )?;
        let last = values[ops.len()];
        require(last.channels == 3, "it must end in three channels")?;
        require(
            last.doublings.max(last.rate) <= MAX_DOUBLINGS,
            "it may enlarge space and time at most 16 times",
        )?;
        let program = Self {
            input,
            ops,
            skipped_frames,
            refined: Vec::new(),
            values,
        };
        require(
            skipped_frames < program.frames_of(program.ops.len(), 1),
            "one latent frame must give a picture",
        )?;
        Ok(program)
    }

    /// Channels of the latent.
    #[must_use]
    pub fn channels(&self) -> usize {
        self.values[0].channels
    }

    /// What happens to the latent first.
    #[must_use]
    pub const fn input(&self) -> &Input {
        &self.input
    }

    /// The operations in order.
    #[must_use]
    pub fn ops(&self) -> &[Op] {
        &self.ops
    }

    /// Frames dropped from the start of the result.
    #[must_use]
    pub const fn skipped_frames(&self) -> usize {
        self.skipped_frames
    }

    /// `[frames, height, width]` of the video from a latent of that shape, which is not empty.
    #[must_use]
    pub fn video_shape(&self, [frames, height, width]: [usize; 3]) -> [usize; 3] {
        let last = self.ops.len();
        let doublings = self.values[last].doublings;
        let frames = self.frames_of(last, frames) - self.skipped_frames;
        [frames, height << doublings, width << doublings]
    }

    /// The number of frames that `value` has over a clip.
    pub(in crate::decoder) fn frames_of(&self, value: usize, latent_frames: usize) -> usize {
        (self.ops[..value].iter()).fold(latent_frames, |frames, op| match op {
            Op::Conv(conv) => {
                conv.frames.parts() * frames - usize::from(conv.frames == Frames::DoubledAfterFirst)
            }
            Op::Attention(_) => frames,
        })
    }

    /// The first operation that can run in bands: the first enlargement after all attention.
    pub(in crate::decoder) fn first_banded(&self) -> Option<usize> {
        let whole = self
            .ops
            .iter()
            .rposition(|op| matches!(op, Op::Attention(_)));
        (whole.unwrap_or(0)..self.ops.len()).find(|&index| self.ops[index].resizes())
    }
}

fn result_of(op: &Op, values: &[Value]) -> Result<Value, DecodeError> {
    let conv = match op {
        Op::Conv(conv) => conv,
        Op::Attention(sources) => {
            let [query, key, value] = sources.map(|source| values[source]);
            require(
                query.channels == key.channels && key.channels == value.channels,
                "attention's query, key and value must be equally wide",
            )?;
            return Ok(Value {
                last_use: None,
                ..query
            });
        }
    };
    let (source, kernel) = (values[conv.source], conv.kernel);
    require(
        kernel.is_valid(),
        "a kernel must span 1 to 3 frames, 1 or 3 pixels and at most 512 channels",
    )?;
    require(
        kernel.inputs == source.channels,
        "a convolution must have as many inputs as its source has channels",
    )?;
    require(
        (conv.residual)
            .is_none_or(|added| !op.resizes() && values[added].channels == kernel.outputs),
        "a residual must have the shape of the result",
    )?;
    require(
        conv.frames != Frames::DoubledAfterFirst
            || (!conv.upsample && kernel.inputs == kernel.outputs),
        "a convolution that the first frame bypasses must keep its shape",
    )?;
    Ok(Value {
        channels: kernel.outputs,
        doublings: source.doublings + usize::from(conv.upsample),
        rate: source.rate + conv.frames.parts() - 1,
        last_use: None,
    })
}

pub(in crate::decoder) fn require(holds: bool, rule: &'static str) -> Result<(), DecodeError> {
    holds.then_some(()).ok_or(DecodeError::Program(rule))
}
