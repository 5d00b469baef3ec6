//! What the NPU's attention counts.

/// How the NPU's attention has made its scores. A retry costs time and no accuracy. A *score block*
/// is 32 queries against a chunk of keys.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ScoreBlocks {
    /// All of them.
    pub made: u64,
    /// Those that were retried.
    pub retried: u64,
    /// Those that were made from 8-bit queries and keys.
    pub integer: u64,
}
