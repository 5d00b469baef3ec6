//! The video decoder.
