//! exp2 against FP64.
