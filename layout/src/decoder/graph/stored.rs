//! A program as bytes: little-endian 32-bit words, laid out in `docs/decoder.md`.

use alloc::vec;
use alloc::vec::Vec;

use super::program::require;
use crate::decoder::{
    Activation, Conv, DecodeError, Frames, Input, Kernel, MAX_CHANNELS, Op, Program,
};

const MAGIC: u32 = u32::from_le_bytes(*b"HVDD");
/// The newest. It covers the order of the weight region too.
const VERSION: u32 = 2;
/// The input's first word. Only version 2 has the last.
const AFFINE: u32 = 0;
const SOFT_CLAMP: u32 = 1;
const SCALED_SOFT_CLAMP: u32 = 2;
/// An operation's first word. Only version 2 has the last.
const CONV: usize = 0;
const ATTENTION: usize = 1;
const REFINED_CONV: usize = 2;
const DAMAGED: &str = "its stored form is damaged";

impl Program {
    /// The oldest version that can hold it, so that earlier releases read all that they can.
    #[doc(hidden)]
    #[must_use]
    pub fn stored_version(&self) -> u32 {
        let is_scaled = matches!(self.input(), Input::ScaledSoftClamp { .. });
        if is_scaled || !self.refined.is_empty() {
            VERSION
        } else {
            1
        }
    }

    /// The stored form.
    #[must_use]
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut words = vec![MAGIC, self.stored_version()];
        words.extend([self.channels(), self.skipped_frames(), self.ops().len()].map(|n| n as u32));
        match self.input() {
            Input::Affine { matrix, bias } => {
                words.push(AFFINE);
                words.extend(matrix.iter().chain(bias).map(|value| value.to_bits()));
            }
            Input::SoftClamp { limit } => words.extend([SOFT_CLAMP, limit.to_bits()]),
            Input::ScaledSoftClamp { scale, bias, limit } => {
                words.extend([SCALED_SOFT_CLAMP, limit.to_bits()]);
                words.extend(scale.iter().chain(bias).map(|value| value.to_bits()));
            }
        }
        for (index, op) in self.ops().iter().enumerate() {
            let is_refined = self.refined.contains(&index);
            let fields = match *op {
                Op::Conv(conv) => vec![
                    if is_refined { REFINED_CONV } else { CONV },
                    conv.source,
                    conv.activation as usize,
                    conv.upsample.into(),
                    conv.kernel.time,
                    conv.kernel.side,
                    conv.kernel.inputs,
                    conv.kernel.outputs,
                    conv.frames as usize,
                    conv.residual.map_or(0, |value| value + 1),
                    conv.relu.into(),
                ],
                Op::Attention([query, key, value]) => vec![ATTENTION, query, key, value],
            };
            words.extend(fields.into_iter().map(|field| field as u32));
        }
        words.into_iter().flat_map(u32::to_le_bytes).collect()
    }

    /// Reads and checks the stored form.
    ///
    /// # Errors
    /// If the bytes are damaged, of another version, or not a well-formed program.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, DecodeError> {
        let mut reader = Reader(bytes);
        require(reader.word()? == MAGIC, DAMAGED)?;
        let version = reader.word()?;
        if !(1..=VERSION).contains(&version) {
            return Err(DecodeError::Version(version));
        }
        let (channels, skipped_frames, count) = (reader.size()?, reader.size()?, reader.size()?);
        require(channels <= MAX_CHANNELS, DAMAGED)?;
        let input = reader.input(channels)?;
        let (mut ops, mut kinds) = (Vec::new(), Vec::new());
        for _ in 0..count {
            let kind = reader.choice(&[CONV, ATTENTION, REFINED_CONV])?;
            ops.push(reader.op(kind)?);
            kinds.push(kind);
        }
        require(reader.0.is_empty(), DAMAGED)?;
        let program = Self::new(channels, input, ops, skipped_frames)?;
        let program = program.with_refined(|index| kinds[index] == REFINED_CONV);
        require(program.stored_version() <= version, DAMAGED)?;
        Ok(program)
    }
}

struct Reader<'a>(&'a [u8]);

impl Reader<'_> {
    fn word(&mut self) -> Result<u32, DecodeError> {
        let (word, rest) = (self.0.split_first_chunk()).ok_or(DecodeError::Program(DAMAGED))?;
        self.0 = rest;
        Ok(u32::from_le_bytes(*word))
    }

    fn size(&mut self) -> Result<usize, DecodeError> {
        Ok(self.word()? as usize)
    }

    fn choice<T: Copy>(&mut self, choices: &[T]) -> Result<T, DecodeError> {
        (choices.get(self.size()?).copied()).ok_or(DecodeError::Program(DAMAGED))
    }

    fn flag(&mut self) -> Result<bool, DecodeError> {
        self.choice(&[false, true])
    }

    fn floats(&mut self, count: usize) -> Result<Vec<f32>, DecodeError> {
        (0..count)
            .map(|_| self.word().map(f32::from_bits))
            .collect()
    }

    fn input(&mut self, channels: usize) -> Result<Input, DecodeError> {
        Ok(match self.word()? {
            AFFINE => Input::Affine {
                matrix: self.floats(channels * channels)?,
                bias: self.floats(channels)?,
            },
            SOFT_CLAMP => Input::SoftClamp {
                limit: f32::from_bits(self.word()?),
            },
            SCALED_SOFT_CLAMP => Input::ScaledSoftClamp {
                limit: f32::from_bits(self.word()?),
                scale: self.floats(channels)?,
                bias: self.floats(channels)?,
            },
            _ => return Err(DecodeError::Program(DAMAGED)),
        })
    }

    fn op(&mut self, kind: usize) -> Result<Op, DecodeError> {
        if kind == ATTENTION {
            return Ok(Op::Attention([self.size()?, self.size()?, self.size()?]));
        }
        Ok(Op::Conv(Conv {
            source: self.size()?,
            activation: Activation::from_word(self.size()?).ok_or(DecodeError::Program(DAMAGED))?,
            upsample: self.flag()?,
            kernel: Kernel {
                time: self.size()?,
                side: self.size()?,
                inputs: self.size()?,
                outputs: self.size()?,
            },
            frames: self.choice(&[Frames::Same, Frames::Doubled, Frames::DoubledAfterFirst])?,
            residual: self.size()?.checked_sub(1),
            relu: self.flag()?,
        }))
    }
}
