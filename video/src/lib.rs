//! Streams frames to MP4, Y4M, PNG or safetensors files, whole or not at all.
