//! Refuses work that the machine has no memory for. Pages are only taken when first written, so the
//! system would not refuse it: it would kill it part of the way through.

use std::{fmt::Display, fs};

use crate::host::{Error, Result};

/// Demands `needed` bytes for `work`. `remedy` says how to need less.
pub(crate) fn require(work: impl Display, needed: u64, remedy: &str) -> Result<()> {
    match available_bytes() {
        Some(available) if available < needed => Err(Error::Invalid(format!(
            "{work} needs at least {} MiB and only {} MiB are available: {remedy}",
            needed.div_ceil(1 << 20),
            available >> 20
        ))),
        _ => Ok(()),
    }
}

fn available_bytes() -> Option<u64> {
    let memory = fs::read_to_string("/proc/meminfo").ok()?;
    let kibibytes = |key| {
        let line = memory.lines().find_map(|line| line.strip_prefix(key))?;
        line.trim_end_matches("kB").trim().parse::<u64>().ok()
    };
    Some((kibibytes("MemAvailable:")? + kibibytes("SwapFree:")?) << 10)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_mebibyte_is_granted_and_a_pebibyte_refused() {
        super::require("this", 1 << 20, "").unwrap();
        let refusal = super::require("this", 1 << 50, "ask for less").unwrap_err();
        let message = refusal.to_string();
        assert!(message.starts_with("this needs at least 1073741824 MiB and only "));
        assert!(message.ends_with("are available: ask for less"));
    }
}
