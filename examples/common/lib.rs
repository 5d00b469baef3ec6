//! What the examples share: a Hugging Face model folder, and its weights on a device.

mod folder;
#[cfg(doctest)]
mod manual;
mod weights;

pub use folder::{Folder, save};
use heterovdiff_device::program::{Precision, ScoreBlocks};
use heterovdiff_device::{Backend, Device, Options};
use rayon::prelude::*;
pub use weights::Weights;

/// Opens a device, and says which it is.
pub fn open(backend: Backend, npu_precision: Precision) -> heterovdiff_device::Result<Device> {
    let mut options = Options::default();
    options.npu_precision = npu_precision;
    let device = Device::open_with(backend, &options)?;
    eprintln!("{}", device.describe());
    if let Some(note) = device.npu_precision_note() {
        eprintln!("warning: {note}");
    }
    Ok(device)
}

/// How often an NPU's attention was retried.
pub fn retries(device: &Device) -> Option<String> {
    let ScoreBlocks { made, retried, .. } = device.score_blocks();
    (made > 0).then(|| format!("score blocks retried: {retried} of {made}"))
}

/// A linear layer in float on the CPU: the rows of `input` times `weights`, `[outputs][inputs]`.
pub fn linear(input: &[f32], weights: &[f32], inputs: usize) -> Vec<f32> {
    /// Rows that share one pass over the weights.
    const BAND: usize = 32;
    let outputs = weights.len() / inputs;
    let mut result = vec![0.0; input.len() / inputs * outputs];
    let bands = result.par_chunks_mut(BAND * outputs);
    (bands.zip(input.par_chunks(BAND * inputs))).for_each(|(result, input)| {
        for (output, weights) in weights.chunks(inputs).enumerate() {
            for (row, input) in input.chunks(inputs).enumerate() {
                result[row * outputs + output] = dot(input, weights);
            }
        }
    });
    result
}

/// The dot product, in 16 accumulators so that the compiler can vectorise it.
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<16>(), b.as_chunks::<16>());
    let mut accumulators = [0.0; 16];
    for (a, b) in a.iter().zip(b) {
        for lane in 0..16 {
            accumulators[lane] += a[lane] * b[lane];
        }
    }
    let rest = a_rest.iter().zip(b_rest).map(|(a, b)| a * b);
    rest.chain(accumulators).sum()
}
