//! What the emulated DSP has, and how it misbehaves.

use heterovdiff_guest::wire::{Settings, fault};

/// The comma-separated words of `HETEROVDIFF_QEMU_DSP`, which `docs/testing.md` lists.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Config {
    pub(crate) settings: Settings,
    pub(crate) refuses_open: bool,
    /// Faults that are there from the start.
    pub(crate) faults: u64,
    /// Faults that wait for the first block or program, so that they strike in the middle of a job.
    pub(crate) block_faults: u64,
    pub(crate) garbles_blocks: bool,
}

impl Config {
    /// A V79's resources, changed by the variable. The error is a word that means nothing.
    pub(crate) fn from_environment() -> Result<Self, String> {
        let mut config = Self {
            settings: Settings {
                threads: 6,
                vtcm_bytes: 8 << 20,
                map_bytes: u32::MAX,
                version: 79,
                first_stay: 0,
                lacking: [0; _],
            },
            refuses_open: false,
            faults: 0,
            block_faults: 0,
            garbles_blocks: false,
        };
        let words = std::env::var("HETEROVDIFF_QEMU_DSP").unwrap_or_default();
        for word in words.split_terminator(',') {
            config.apply(word).ok_or(word)?;
        }
        Ok(config)
    }

    fn apply(&mut self, word: &str) -> Option<()> {
        let (name, value) = word.split_once('=').unwrap_or((word, ""));
        let number = value.parse::<u8>().ok().map(u32::from);
        match name {
            "threads" => self.settings.threads = number?,
            "vtcm" => self.settings.vtcm_bytes = number? << 20,
            "map" => self.settings.map_bytes = value.parse::<u32>().ok()?.saturating_mul(1 << 20),
            "chip" => self.settings.version = number?,
            "stay" => self.settings.first_stay = number?,
            "lacks" => {
                let lacking = &mut self.settings.lacking;
                let start = lacking.iter().rposition(|&byte| byte != 0);
                let room = lacking.get_mut(start.map_or(0, |last| last + 2)..)?;
                room.get_mut(..value.len())?
                    .copy_from_slice(value.as_bytes());
            }
            "rival" => self.faults |= fault::RIVAL,
            "idle-rival" => self.block_faults |= fault::IDLE_RIVAL,
            "late-rival" => self.block_faults |= fault::RIVAL,
            "late-busy-vtcm" => self.block_faults |= fault::BUSY_VTCM,
            "odd-codes" => self.faults |= fault::ODD_CODES,
            "tally" => self.faults |= fault::TALLY,
            "refuse-open" => self.refuses_open = true,
            "no-vtcm" => self.faults |= fault::NO_VTCM,
            "busy-vtcm" => self.faults |= fault::BUSY_VTCM,
            "no-hmx-power" => self.faults |= fault::NO_HMX_POWER,
            "no-clock-votes" => self.faults |= fault::NO_CLOCK_VOTES,
            "no-thread" => self.faults |= fault::NO_THREAD,
            "one-mapping" => self.faults |= fault::ONE_MAPPING,
            "round-before-scale" => self.faults |= fault::ROUND_BEFORE_SCALE,
            "round-before-bias" => self.faults |= fault::ROUND_BEFORE_BIAS,
            "one-bias-set" => self.faults |= fault::ONE_BIAS_SET,
            "zero-hmx" => self.faults |= fault::ZERO_HMX,
            "die" => self.block_faults |= fault::DIE,
            "hang" => self.block_faults |= fault::HANG,
            "panic-worker" => self.block_faults |= fault::PANIC_WORKER,
            "panic-lead" => self.block_faults |= fault::PANIC_LEAD,
            "garble" => self.garbles_blocks = true,
            _ => return None,
        }
        Some(())
    }
}
