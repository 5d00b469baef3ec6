//! What the subcommands share.

pub mod costs;
pub mod engines;
pub mod interrupt;
pub mod model;
pub mod output;
pub mod overwrite;
pub mod recipe;
pub mod study;
