//! Steps as they travel to the DSP.

use super::{Activation, Attend, Buffer, Convolve, Kernel, Prepare, Step, Work};
use crate::LayoutError;

/// The most steps that an engine is given at once.
pub const MAX_BATCH: usize = 32;

/// A step as 32 words. Host and DSP compare build ids, so the order carries no version.
pub type Record = [u32; 32];

static_assertions::assert_eq_size!(Record, [u8; 128]);

const UNKNOWN: LayoutError = LayoutError::Shape("a decoder step must be of a known kind");

impl Activation {
    pub(super) fn from_word(word: usize) -> Option<Self> {
        [Self::None, Self::Norm, Self::NormSilu].get(word).copied()
    }
}

impl Step {
    /// The step's record. Every field of a planned step fits 32 bits.
    #[must_use]
    pub fn to_record(&self) -> Record {
        let mut record = [0; 32];
        let mut slots = record.iter_mut();
        let mut put = |words: &[usize]| {
            for (&word, slot) in words.iter().zip(&mut slots) {
                *slot = u32::try_from(word).unwrap_or(u32::MAX);
            }
        };
        // No buffer is empty, so an empty one stands for none.
        let words = |buffer: Option<Buffer>| buffer.map_or([0; 3], |b| [b.bank, b.offset, b.len]);
        put(&[self.op, self.rows, self.width]);
        put(&words(Some(self.target)));
        match self.work {
            Work::Prepare(work) => {
                put(&[0, work.channels, work.activation as usize, work.gain]);
                put(&[work.upsample.into(), work.odd_start.into()]);
                put(&words(Some(work.source)));
            }
            Work::Convolve(work) => {
                let kernel = work.kernel;
                put(&[1, kernel.time, kernel.side, kernel.inputs, kernel.outputs]);
                put(&[work.weights, work.part]);
                put(work.operands.map(words).as_flattened());
                put(&[work.operand_rows, work.row_above.into()]);
                put(&words(work.residual));
                put(&[work.relu.into()]);
            }
            Work::Attend(work) => {
                put(&[2, work.channels]);
                put(work.sources.map(Some).map(words).as_flattened());
            }
        }
        record
    }

    /// Reads a record. The step still needs [`Step::check`].
    ///
    /// # Errors
    /// If the record names no kernel or no activation.
    pub fn from_record(record: &Record) -> Result<Self, LayoutError> {
        let mut words = Words(record.iter());
        Ok(Self {
            op: words.next(),
            rows: words.next(),
            width: words.next(),
            target: words.buffer(),
            work: match words.next() {
                0 => Work::Prepare(Prepare {
                    channels: words.next(),
                    activation: Activation::from_word(words.next()).ok_or(UNKNOWN)?,
                    gain: words.next(),
                    upsample: words.next() != 0,
                    odd_start: words.next() != 0,
                    source: words.buffer(),
                }),
                1 => Work::Convolve(Convolve {
                    kernel: Kernel {
                        time: words.next(),
                        side: words.next(),
                        inputs: words.next(),
                        outputs: words.next(),
                    },
                    weights: words.next(),
                    part: words.next(),
                    operands: [(); 3].map(|()| words.optional_buffer()),
                    operand_rows: words.next(),
                    row_above: words.next() != 0,
                    residual: words.optional_buffer(),
                    relu: words.next() != 0,
                }),
                2 => Work::Attend(Attend {
                    channels: words.next(),
                    sources: [(); 3].map(|()| words.buffer()),
                }),
                _ => return Err(UNKNOWN),
            },
        })
    }
}

struct Words<'a>(core::slice::Iter<'a, u32>);

impl Words<'_> {
    fn next(&mut self) -> usize {
        self.0.next().map_or(0, |&word| word as usize)
    }

    fn buffer(&mut self) -> Buffer {
        Buffer {
            bank: self.next(),
            offset: self.next(),
            len: self.next(),
        }
    }

    fn optional_buffer(&mut self) -> Option<Buffer> {
        Some(self.buffer()).filter(|buffer| buffer.len > 0)
    }
}
