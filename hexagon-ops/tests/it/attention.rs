//! FlashAttention against FP64.
