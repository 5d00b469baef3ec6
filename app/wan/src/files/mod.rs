//! Reading and writing files, with no knowledge of the model in them.

mod blob;
mod foreign;
mod hub;
mod json;
mod location;
mod output;
mod tensors;
mod watch;

pub(crate) use blob::Blob;
#[cfg(feature = "hub")]
use foreign::refuse_by_name;
pub(crate) use foreign::{FOREIGN_ENDINGS, refuse_foreign};
pub(crate) use heterovdiff_files::tensor_header;
pub(crate) use json::Settings;
pub(crate) use location::Location;
pub(crate) use output::Output;
pub(crate) use tensors::{Tensor, Tensors, Update};

pub(crate) fn decode_text(label: &str, bytes: &[u8]) -> crate::Result<String> {
    heterovdiff_files::decode_text(label, bytes).map_err(crate::Error::invalid)
}
