//! FlashAttention.
