//! The decoder on each engine.
