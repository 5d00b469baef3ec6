//! Runs plans through OpenCL.
