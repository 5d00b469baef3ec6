//! Typed Hexagon HVX, HMX and DMA instructions, on silicon or modelled.

#![no_std]
