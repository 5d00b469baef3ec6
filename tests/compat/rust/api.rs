//! Every released item still has its path, its signature and its traits. `macros.rs` turns each
//! line of the list into code, and compiling that is the test.

#![allow(unused, deprecated, unsafe_code, unsafe_op_in_unsafe_fn)]
#![allow(clippy::all, clippy::undocumented_unsafe_blocks)]

use std::fmt::{Debug, Display};
use std::hash::Hash;
use std::ops::{Range, RangeInclusive};
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::path::{Path, PathBuf};
use std::{sync::Arc, time::Duration};

use bytemuck::{Pod, Zeroable};
use half::f16;
use {adreno_kernels as adreno, heterovdiff_c as host_c, heterovdiff_host as host};
use {heterovdiff_layout as layout, heterovdiff_reference as reference, heterovdiff_skel as skel};
use {heterovdiff_video as video, heterovdiff_wan as wan, hexagon_ops as ops};
use {hexagon_ops_c as ops_c, hexagon_sdk_sys as sdk, hvx_hmx_sys as sys};

/// All five auto traits.
trait Auto: Send + Sync + Unpin + UnwindSafe + RefUnwindSafe {}
impl<T: Send + Sync + Unpin + UnwindSafe + RefUnwindSafe> Auto for T {}

/// A user's type, which implements each released trait with only the methods that it required.
struct Outsider;

include!("../released/rust.txt");
