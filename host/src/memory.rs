//! Memory that the CPU, the GPU and the NPU all see.

#[doc(inline)]
pub use heterovdiff_device::memory::{
    Allocator, Arena, Backing, DeviceGuard, Imports, Kind, Memfd, ReadGuard, Region, WriteGuard,
};
