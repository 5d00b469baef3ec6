//! Two to a power, in FP16.
