//! Noise and latents in safetensors files.

mod saved;

use std::path::Path;

pub use self::saved::{LatentScale, SavedLatent};
use crate::error::{check_finite, check_len};
use crate::files::{Output, Tensors, tensor_header};
use crate::{Clip, Error, Result};

/// Reads the tensor `name`, `[16, frames, rows, columns]` with or without a batch axis of 1.
///
/// # Errors
/// If it is missing, is no clip's latent, or holds a value that is not finite.
pub fn read_latent(path: impl AsRef<Path>, name: &str) -> Result<(Clip, Vec<f32>)> {
    read_from(&Tensors::open(path.as_ref())?, name)
}

fn clip_of(shape: &[usize]) -> Result<Clip> {
    match *shape {
        [1, c, f, h, w] | [c, f, h, w] => Clip::of_latent([c, f, h, w]),
        _ => Err(Error::invalid("it must be [1, 16, frames, rows, columns]")),
    }
}

fn read_from(tensors: &Tensors, name: &str) -> Result<(Clip, Vec<f32>)> {
    let shape = tensors.shape(name)?;
    let clip = clip_of(shape).map_err(|why| {
        let (file, shape) = (tensors.label(), &shape[..shape.len().min(8)]);
        Error::invalid(format!("{file}: {name} has shape {shape:?}: {why}"))
    })?;
    Ok((clip, tensors.read(name, shape)?))
}

/// Writes `latent` as the F32 tensor `name`, `[1, 16, frames, rows, columns]`, by rename.
///
/// # Errors
/// If it does not fit `clip`, is not finite, or cannot be written.
pub fn write_latent(path: impl AsRef<Path>, name: &str, clip: Clip, latent: &[f32]) -> Result<()> {
    write_latent_with_recipe(path.as_ref(), name, clip, latent, None)
}

/// Like [`write_latent`], with a text in the file's metadata.
#[doc(hidden)]
pub fn write_latent_with_recipe(
    path: &Path,
    name: &str,
    clip: Clip,
    latent: &[f32],
    recipe: Option<&str>,
) -> Result<()> {
    check_len("latent", clip.latent_len(), latent.len())?;
    check_finite("the latent", latent)?;
    let shape = [&[1], &clip.latent_shape()[..]].concat();
    let mut output = Output::create(path)?;
    output.write(&tensor_header(&[(name.to_owned(), shape)], recipe))?;
    output.write(bytemuck::cast_slice(latent))?;
    output.finish()
}
