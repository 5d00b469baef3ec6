//! The library's settings as command-line flags. Only the crate that defines a type may implement
//! clap's traits for it, which is why these are here and not with the command.

use std::path::PathBuf;

use clap::{ArgMatches, Args, Command, FromArgMatches, Id, ValueEnum, builder::PossibleValue};

use crate::{Placement, decoding::Options};

impl ValueEnum for Placement {
    fn value_variants<'a>() -> &'a [Self] {
        use Placement::*;
        &[Pipeline, Npu, Gpu, DataParallel, Fp32]
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        let (name, help) = match self {
            Self::Pipeline => (
                "pipeline",
                "The GPU runs each video's first blocks and the NPU the rest",
            ),
            Self::Npu => ("npu", "The NPU runs every block"),
            Self::Gpu => ("gpu", "The GPU runs every block"),
            Self::DataParallel => ("dp", "Each engine takes whole videos"),
            Self::Fp32 => ("fp32", "The CPU runs every block in FP32"),
        };
        Some(PossibleValue::new(name).help(help))
    }
}

/// Which decoder to use, and in how much memory.
#[derive(Args)]
#[group(id = "decoding")]
struct Flags {
    /// The most memory for the decoder, such as 800M or 2G; less means more bands and more time
    /// [default: 1.25G, and more for clips beyond 49 frames of 832x480]
    #[arg(long, value_name = "LIMIT", value_parser = parse_bytes)]
    memory: Option<u64>,
    /// Decode with TAEHV (taew2_1.safetensors): a 24th of the work, and a softer picture
    #[arg(long, value_name = "FILE")]
    taehv: Option<PathBuf>,
}

impl Args for Options {
    fn group_id() -> Option<Id> {
        Flags::group_id()
    }

    fn augment_args(command: Command) -> Command {
        Flags::augment_args(command)
    }

    fn augment_args_for_update(command: Command) -> Command {
        Flags::augment_args_for_update(command)
    }
}

impl FromArgMatches for Options {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        Flags::from_arg_matches(matches).map(|Flags { memory, taehv }| Self { memory, taehv })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        let given = Self::from_arg_matches(matches)?;
        self.memory = given.memory.or(self.memory);
        self.taehv = given.taehv.or(self.taehv.take());
        Ok(())
    }
}

fn parse_bytes(text: &str) -> Result<u64, &'static str> {
    const HOW: &str = "give a size with a unit, such as 800M or 1.5G (powers of 1024)";
    let text = text.trim().to_ascii_lowercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).ok_or(HOW)?);
    let power = match unit {
        "b" => 0,
        "k" | "kb" | "kib" => 1,
        "m" | "mb" | "mib" => 2,
        "g" | "gb" | "gib" => 3,
        "t" | "tb" | "tib" => 4,
        _ => return Err(HOW),
    };
    let bytes = number.trim().parse::<f64>().map_err(|_| HOW)? * 1024_f64.powi(power);
    (bytes >= 1.0).then_some(bytes as u64).ok_or(HOW)
}

#[cfg(test)]
mod tests {
    use super::parse_bytes;

    #[test]
    fn sizes_need_a_unit() {
        assert_eq!(parse_bytes("1.25G"), Ok(1280 << 20));
        assert_eq!(parse_bytes(" 800 MiB"), Ok(800 << 20));
        for text in [
            "",
            "800",
            "0M",
            "-1G",
            "G",
            "nanG",
            "1e3M",
            "2 bananas",
            "1é",
        ] {
            assert!(parse_bytes(text).is_err(), "{text}");
        }
    }
}
