//! Which of HMX's modes the NPU's kernels use.

/// The narrowest arithmetic that the NPU may use. A kernel keeps FP16 wherever integers would be
/// slower, or would miss the precision's bounds. The other engines ignore it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Precision {
    /// FP16 everywhere, as in the paper.
    F16,
    /// 16-bit integer activations in GEMMs and convolutions, within the bounds of FP16.
    #[default]
    Int16,
    /// 8-bit activations in GEMMs, and integer scores in attention, within the GPU's bounds.
    Int8,
}
