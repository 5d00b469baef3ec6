//! Latent to video.

use crate::Result;
use crate::checkpoint::Part;

pub(crate) fn compile(_vae: &Part) -> Result<(Vec<u8>, Vec<u8>)> {
    Ok((Vec::new(), Vec::new()))
}
