//! The decoder kernels.
