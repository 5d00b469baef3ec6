//! The `.hvd` artifact, which `docs/artifact.md` specifies.

mod describe;
mod format;
mod read;
mod write;

pub use describe::Description;
pub(crate) use read::Artifact;
pub use write::ConvertOptions;
