//! Programs in FP64, the bound of each operation, and the cases that every engine must pass.
//!
//! An engine is anything that runs a program on bytes. Here the reference is held to itself:
//!
//! ```
//! use heterovdiff_reference::program::{Engine, conformance, interpret};
//!
//! for case in conformance(Engine::Cpu).filter(|case| case.name().starts_with("RoPE")) {
//!     let found = case.check(Engine::Cpu, interpret).expect(case.name());
//!     assert!(found.error <= found.bound);
//! }
//! ```

mod bound;
mod case;
mod cases;
mod draft;
mod groups;
mod interpreter;
mod judge;
#[doc(hidden)]
pub mod random;
mod values;

pub use bound::{Engine, Measure, bound};
pub use case::Case;
pub use cases::{FEW_KEYS, MANY_KEYS, conformance, conformance_where};
#[doc(hidden)]
pub use draft::{Draft, Form, Layout};
pub use interpreter::interpret;
pub use judge::{Fault, Measured};
