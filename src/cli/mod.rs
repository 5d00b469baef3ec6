//! What the subcommands share.

#[allow(dead_code)]
pub mod costs;
pub mod engines;
#[cfg(target_env = "gnu")]
pub mod heap;
pub mod interrupt;
pub mod model;
pub mod output;
pub mod overwrite;
#[allow(dead_code)]
pub mod rates;
pub mod recipe;
pub mod study;
