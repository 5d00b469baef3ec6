//! What the names of columns and keys mean, and how a row's fields make one video.

use super::rows::listed;
use super::{PromptRow, Seed, is_blank};

/// What a column or a key holds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Field {
    Prompt,
    Negative,
    Seed,
    /// One that changes the video in another tool, or a near miss of the three above.
    Setting,
    Other,
}

/// Those of FastVideo, musubi-tuner, Diffusers, ComfyUI and Wan's own script.
const SETTINGS: &str = "width height size resolution aspectratio frames numframes framenum \
    framecount videolength duration fps steps numsteps numinferencesteps infersteps samplesteps \
    guidance cfg cfgscale sampleguidescale sampler samplername samplesolver scheduler image \
    imagepath inputimage params parameters settings options config kwargs";
const PARTS_OF_SETTINGS: [&str; 7] = [
    "prompt", "caption", "seed", "negativ", "guidance", "shift", "lora",
];

impl Field {
    /// Whatever its case, and however its words are joined.
    pub(super) fn named(name: &str) -> Self {
        let is_kept = |c: &char| !c.is_whitespace() && !"_-.#*\"\u{200b}".contains(*c);
        let name = String::from_iter(name.chars().filter(is_kept).take(64)).to_lowercase();
        match name.as_str() {
            "prompt" | "prompts" | "caption" | "prompten" | "positiveprompt" => Self::Prompt,
            "negativeprompt" | "negative" | "neg" | "negprompt" | "nprompt" => Self::Negative,
            "seed" | "noiseseed" | "randomseed" => Self::Seed,
            name if SETTINGS.split(' ').any(|setting| setting == name) => Self::Setting,
            name if PARTS_OF_SETTINGS.iter().any(|part| name.contains(part)) => Self::Setting,
            _ => Self::Other,
        }
    }

    pub(super) fn is_read(self) -> bool {
        !matches!(self, Self::Setting | Self::Other)
    }
}

/// Refuses names that leave open where a row's prompt, seed or negative prompt is. `noun` is what
/// the format calls one.
pub(super) fn check_names(names: &[&str], noun: &str) -> Result<(), String> {
    let mut read: Vec<&str> = Vec::new();
    for name in names.iter().filter(|name| Field::named(name).is_read()) {
        let name = name.trim();
        if read.iter().any(|other| other.eq_ignore_ascii_case(name)) {
            return Err(format!(
                "the {noun} {} is repeated",
                listed([name].into_iter())
            ));
        }
        read.push(name);
    }
    if read.iter().any(|name| Field::named(name) == Field::Prompt) {
        return Ok(());
    }
    let found = names.iter().copied().filter(|name| !is_blank(name));
    Err(match listed(found) {
        found if found.is_empty() => format!("there is no {noun} `prompt` or `caption`"),
        found => format!("there is no {noun} `prompt` or `caption`, only {found}"),
    })
}

/// A row's values so far, each with the name that gave it.
#[derive(Default)]
pub(super) struct Draft<'a> {
    prompt: Option<(&'a str, String)>,
    negative: Option<(&'a str, String)>,
    seed: Option<(&'a str, Seed)>,
}

impl<'a> Draft<'a> {
    pub(super) fn set_prompt(&mut self, name: &'a str, text: &str) -> Result<(), String> {
        match is_blank(text) {
            true => Ok(()),
            false => set(&mut self.prompt, name, text.trim().into()),
        }
    }

    pub(super) fn set_negative(&mut self, name: &'a str, text: &str) -> Result<(), String> {
        set(&mut self.negative, name, text.trim().into())
    }

    pub(super) fn set_seed(&mut self, name: &'a str, seed: Seed) -> Result<(), String> {
        set(&mut self.seed, name, seed)
    }

    pub(super) fn finish(self) -> Result<PromptRow, String> {
        let (_, text) =
            (self.prompt).ok_or("the prompt is empty; fill it in, or remove the row")?;
        Ok(PromptRow {
            text,
            seed: self.seed.map(|(_, seed)| seed),
            negative: self.negative.map(|(_, text)| text),
        })
    }
}

/// Two names for one thing must agree.
fn set<'a, T: PartialEq>(
    slot: &mut Option<(&'a str, T)>,
    name: &'a str,
    value: T,
) -> Result<(), String> {
    match slot.replace((name, value)).zip(slot.as_ref()) {
        Some(((first, earlier), (_, later))) if earlier != *later => {
            let [first, name] = [first, name].map(|name| listed([name].into_iter()));
            Err(format!("{first} and {name} differ; keep one of them"))
        }
        _ => Ok(()),
    }
}
