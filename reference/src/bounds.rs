//! Every error bound that the documentation states.

/// exp2's relative error for each FP16 input from -14 to 15.
pub const EXP2: f64 = 0.002;
/// Dequantisation's relative error for each INT8 value.
pub const DEQUANT: f64 = 0.002;

/// A GEMM's relative L2 on the NPU.
pub const GEMM_NPU: f64 = 0.002;
/// A GEMM's relative L2 on the GPU, which quantises each row to INT8.
pub const GEMM_GPU: f64 = 0.02;
/// An activation's relative L2 on the NPU and the GPU, where its input passes through FP16.
pub const ACTIVATION: f64 = 0.002;
/// The relative L2 of a pool or an unpool on the NPU and the GPU, where they pass through FP16.
pub const POOLING: f64 = 0.002;
/// How far a key that the NPU or the GPU does not select may score above one that it does, relative
/// to the largest size among that query's scores.
pub const SELECTION: f64 = 0.002;
/// The relative error of an operation that works in FP32, before its result is rounded to 16 bits.
pub const FP32_OPERATION: f64 = 1e-5;

/// Attention's relative L1 on the GPU.
pub const ATTENTION: f64 = 0.03;
/// Attention's relative L1 on the NPU, for every kind of input.
pub const ATTENTION_NPU: f64 = 0.01;
/// Attention's relative L1 in the NPU's `int8`, with scores up to about 130. The GPU keeps [`ATTENTION`] there too.
pub const ATTENTION_LARGE_SCORES_GPU: f64 = 0.05;
/// Attention's relative L1 on the NPU, with scores up to about 130.
pub const ATTENTION_LARGE_SCORES_NPU: f64 = ATTENTION_NPU;

/// Relative L2 of a block's update on the NPU, against unquantised weights.
pub const BLOCK_UPDATE_NPU: f64 = 0.02;
/// Relative L2 of a block's update on the GPU, against unquantised weights.
pub const BLOCK_UPDATE_GPU: f64 = 0.04;

/// Relative L2 of each tensor of the FP32 path, against upstream.
pub const FP32: f64 = 1e-4;
/// Relative L2 of the final latent from the NPU alone.
pub const LATENT_NPU: f64 = 0.015;
/// Relative L2 of the final latent from the GPU alone, or from the pipeline at any cut.
pub const LATENT_GPU: f64 = 0.025;
/// Relative L2 of the final latent from the pipeline, with the paper's share of blocks on the GPU.
pub const LATENT_PAPER_CUT: f64 = 0.02;

/// The least PSNR of the decoder on the NPU, in decibels.
pub const DECODER_NPU_DB: f64 = 40.0;
/// The least PSNR of the decoder on the GPU, in decibels.
pub const DECODER_GPU_DB: f64 = 38.0;
/// The least PSNR of a tiled decode against an untiled one, in decibels.
pub const DECODER_TILED_DB: f64 = 50.0;
