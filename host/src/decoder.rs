//! Runs a decoder's plan, from [`heterovdiff_layout::decoder`], on the NPU or the GPU.

#[doc(inline)]
pub use heterovdiff_device::decoder::{Backend, GpuDecoder, format, plan};

/// The decoder on the NPU, which is a [`Backend`]. `NpuDecoder::new(npu: &Npu, arena: Arena)` makes
/// one that decodes in `arena`, which is the denoiser's if there is one.
pub type NpuDecoder = heterovdiff_device::decoder::NpuDecoder<crate::npu::Npu>;
