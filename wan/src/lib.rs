//! Wan2.1 checkpoints, the HeteroVDiff artifact, prompt encoding and the FP32 path.
