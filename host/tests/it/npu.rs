//! The NPU executor.
