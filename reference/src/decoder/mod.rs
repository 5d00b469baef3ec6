//! A decoder program over a whole clip in FP64, with no cache, band or arena.

mod case;

use alloc::vec;
use alloc::vec::Vec;

use heterovdiff_layout::decoder::{Activation, Conv, ConvWeights, Frames, Op, Program};

pub use self::case::Case;
use crate::ops::{dot, silu};

/// `[y][x][channel]`.
#[derive(Clone)]
struct Frame {
    height: usize,
    width: usize,
    channels: usize,
    values: Vec<f64>,
}

impl Frame {
    fn new([height, width, channels]: [usize; 3], value: impl Fn([usize; 3]) -> f64) -> Self {
        let indices = 0..height * width * channels;
        let place = |i| [i / channels / width, i / channels % width, i % channels];
        Self {
            height,
            width,
            channels,
            values: indices.map(place).map(value).collect(),
        }
    }

    fn pixel(&self, y: usize, x: usize) -> &[f64] {
        &self.values[(y * self.width + x) * self.channels..][..self.channels]
    }
}

/// The video `[3][frames][height][width]` of `latent`, which is `[channels]` by `shape`.
#[must_use]
pub fn decode(
    program: &Program,
    weights: &[ConvWeights],
    shape: [usize; 3],
    latent: &[f32],
) -> Vec<f64> {
    let [frames, height, width] = shape;
    let input = (0..frames).map(|frame| {
        Frame::new([height, width, program.channels()], |[y, x, channel]| {
            let channels = latent[(frame * height + y) * width + x..].iter();
            let pixel: Vec<f32> = channels.step_by(frames * height * width).copied().collect();
            program.input().apply(&pixel, channel).into()
        })
    });
    let mut values: Vec<Vec<Frame>> = vec![input.collect()];
    for (op, weights) in program.ops().iter().zip(weights) {
        values.push(match op {
            Op::Conv(conv) => convolve_clip(conv, weights, &values),
            Op::Attention(sources) => (0..values[sources[0]].len())
                .map(|frame| attend(sources.map(|source| &values[source][frame])))
                .collect(),
        });
    }
    let pictures = &values[program.ops().len()][program.skipped_frames()..];
    let planes = (0..3).flat_map(|channel| pictures.iter().map(move |p| &p.values[channel..]));
    let samples = planes.flat_map(|plane| plane.iter().step_by(3));
    samples.map(|sample| sample.clamp(-1.0, 1.0)).collect()
}

fn convolve_clip(conv: &Conv, weights: &ConvWeights, values: &[Vec<Frame>]) -> Vec<Frame> {
    let bypassed = usize::from(conv.frames == Frames::DoubledAfterFirst);
    let (first, rest) = values[conv.source].split_at(bypassed);
    let inputs: Vec<Frame> = rest.iter().map(|f| prepare(conv, weights, f)).collect();
    let mut results = first.to_vec();
    for (time, input) in inputs.iter().enumerate() {
        for part in 0..conv.frames.parts() {
            let shape = [input.height, input.width, conv.kernel.outputs];
            results.push(Frame::new(shape, |[y, x, output]| {
                let column = part * conv.kernel.outputs + output;
                let added = |value: usize| values[value][time].pixel(y, x)[output];
                let sum = taps_sum(conv, weights, &inputs[..=time], [y, x], column)
                    + f64::from(weights.bias[column])
                    + conv.residual.map_or(0.0, added);
                if conv.relu { sum.max(0.0) } else { sum }
            }));
        }
    }
    results
}

fn prepare(conv: &Conv, weights: &ConvWeights, source: &Frame) -> Frame {
    let scale = 1 + usize::from(conv.upsample);
    let shape = [source.height * scale, source.width * scale, source.channels];
    Frame::new(shape, |[y, x, channel]| {
        let pixel = source.pixel(y / scale, x / scale);
        if conv.activation == Activation::None {
            return pixel[channel];
        }
        let length = libm::sqrt(dot(pixel, pixel)).max(1e-12);
        let gain = f64::from(weights.gain[channel]) * libm::sqrt(pixel.len() as f64);
        let normed = pixel[channel] / length * gain;
        match conv.activation {
            Activation::NormSilu => silu(normed),
            _ => normed,
        }
    })
}

/// The products for one output of the last of `frames`.
fn taps_sum(
    conv: &Conv,
    weights: &ConvWeights,
    frames: &[Frame],
    [y, x]: [usize; 2],
    column: usize,
) -> f64 {
    let (kernel, side) = (conv.kernel, conv.kernel.side);
    let tap_sum = |tap: usize| {
        let frame = &frames[(frames.len() + tap / (side * side)).checked_sub(kernel.time)?];
        let y = (y + tap / side % side).checked_sub(side / 2)?;
        let x = (x + tap % side).checked_sub(side / 2)?;
        let row = &weights.matrix[(column * kernel.taps() + tap) * kernel.inputs..];
        (y < frame.height && x < frame.width).then(|| dot(frame.pixel(y, x), row))
    };
    (0..kernel.taps()).filter_map(tap_sum).sum()
}

fn attend([query, key, value]: [&Frame; 3]) -> Frame {
    let channels = query.channels;
    let mut result = query.clone();
    for pixel in result.values.chunks_mut(channels) {
        let score = |key| dot(pixel, key) / libm::sqrt(channels as f64);
        let scores: Vec<f64> = key.values.chunks(channels).map(score).collect();
        let peak = scores.iter().copied().fold(f64::MIN, f64::max);
        let shares: Vec<f64> = scores.iter().map(|s| libm::exp(s - peak)).collect();
        let total: f64 = shares.iter().sum();
        for (channel, out) in pixel.iter_mut().enumerate() {
            let column = value.values[channel..].iter().step_by(channels);
            *out = column.zip(&shares).map(|(v, s)| v * s).sum::<f64>() / total;
        }
    }
    result
}
