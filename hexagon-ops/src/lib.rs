//! FlashAttention, GEMM and their companions for Hexagon's HVX and HMX units.

#![no_std]
