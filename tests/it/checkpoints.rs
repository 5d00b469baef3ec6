//! `convert`, `encode` and `inspect`.
