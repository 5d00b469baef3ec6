//! Memory that the CPU, the GPU and the NPU all see.

mod arena;
mod imports;
mod lock;
mod mapping;
mod region;

pub use arena::Arena;
pub use imports::Imports;
pub(crate) use lock::{Access, Busy};
pub use mapping::Memfd;
pub use region::{Allocator, Backing, DeviceGuard, Kind, ReadGuard, Region, WriteGuard};
pub(crate) use region::{CpuView, Hold};
