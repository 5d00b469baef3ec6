//! The FastRPC path, `selftest`, `doctor` and `bench npu`.
