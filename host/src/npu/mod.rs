//! The Hexagon NPU.
