//! Plain FP64 oracles and conformance cases for HeteroVDiff's kernels.

#![no_std]
