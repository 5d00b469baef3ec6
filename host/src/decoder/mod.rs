//! Runs decoder programs on either engine.
