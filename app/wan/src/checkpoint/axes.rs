//! Gives back the axes that some writers merge or drop. The values keep their order.

use super::names::PATCH_EMBEDDING;
use crate::files::Tensors;

/// `tensors` have their Diffusers names.
pub(super) fn restore_denoiser(tensors: &mut Tensors) {
    restore_convolutions(tensors);
    // rCM's is a linear layer.
    if let Ok(&[outputs, inputs]) = tensors.shape(PATCH_EMBEDDING) {
        tensors.reshape(PATCH_EMBEDDING, &[outputs, inputs / 4, 1, 2, 2]);
    }
    // llama.cpp drops a leading axis of one.
    for name in ending_in(tensors, "scale_shift_table") {
        if let Ok(&[rows, columns]) = tensors.shape(&name) {
            tensors.reshape(&name, &[1, rows, columns]);
        }
    }
}

/// stable-diffusion.cpp has only four axes, so it merges a 3-D convolution's outputs and inputs.
/// The bias shows how many outputs there are.
pub(super) fn restore_convolutions(tensors: &mut Tensors) {
    for bias in ending_in(tensors, ".bias") {
        let weight = bias.replace(".bias", ".weight");
        if let Ok(&[outputs @ 1..=usize::MAX]) = tensors.shape(&bias)
            && let Ok(&[merged, frames, rows, columns]) = tensors.shape(&weight)
            && merged > outputs
        {
            tensors.reshape(&weight, &[outputs, merged / outputs, frames, rows, columns]);
        }
    }
}

fn ending_in(tensors: &Tensors, ending: &str) -> Vec<String> {
    let names = tensors.names().filter(|name| name.ends_with(ending));
    names.map(str::to_owned).collect()
}
