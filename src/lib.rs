//! Joins the Wan model ([`wan`]) to the engines ([`host`]). The `heterovdiff` command and the C
//! interface are thin layers over this library, which does not print.
//!
//! ```
//! use std::sync::Arc;
//!
//! use heterovdiff::host::Unwatched;
//! use heterovdiff::wan::{Clip, Model, Sampling};
//! use heterovdiff::{Job, Options, Pipeline, Placement};
//!
//! # let checkpoint = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/golden/small/DCM_WAN");
//! let model = Arc::new(Model::open(checkpoint)?);
//! let prompt = model.encode(&["Two small boats drift over the lake."])?.remove(0);
//! let mut job = Job::new(Clip::new(5, 32, 32)?, model.schedule(&Sampling::default())?);
//! job.placement = Placement::Npu;
//!
//! let mut pipeline = Pipeline::new(model, &Options::default());
//! let latent = pipeline.denoise(&job, &prompt, &job.clip.noise(40), &Unwatched)?;
//! assert_eq!(latent.len(), job.clip.latent_len());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

pub mod decoding;
mod memory;
mod pipeline;

pub use heterovdiff_host as host;
pub use heterovdiff_wan as wan;
pub use pipeline::{
    Denoised, Error, Job, Options, Pipeline, Placement, Report, Result, Setup, Videos,
};
