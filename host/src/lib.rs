//! Runs transformer block ranges across a GPU and an NPU from one copy of the weights.
