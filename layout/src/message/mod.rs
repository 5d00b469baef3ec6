//! Messages between the host and the DSP.
