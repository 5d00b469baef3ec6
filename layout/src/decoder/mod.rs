//! The video decoder as data.
