//! Rust that was written for release 490fede. If it stops compiling or passing, users' programs
//! do too: mend the library, not these files. `cargo xtask test compat` adds C and the flags.

#[macro_use]
mod macros;

mod api;
mod planted;
mod programs;
