//! A phone for the DSP library to run on, where there is none.
