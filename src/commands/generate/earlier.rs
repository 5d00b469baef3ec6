//! What an earlier run's report says of its videos, for those that carry no recipe.

use std::{collections::HashMap, ffi::OsString, fs::File, io::BufReader, path::Path};

use serde::Deserialize;
use serde_json::{Value, json};

use crate::cli::recipe::{Recipe, Stamp};

pub struct EarlierReport {
    heading: Value,
    /// By file name, so that it does not matter which folder the command is given in.
    entries: HashMap<OsString, Value>,
}

fn file_name(path: &Path) -> OsString {
    path.file_name().unwrap_or_default().into()
}

impl EarlierReport {
    /// One that is missing or unreadable says nothing. The outputs' check has ruled out a pipe.
    pub fn read(path: Option<&Path>) -> Self {
        let file = path.and_then(|path| File::open(path).ok());
        let report = file.and_then(|file| serde_json::from_reader(BufReader::new(file)).ok());
        let mut heading: Value = report.unwrap_or_default();
        let videos = heading.get_mut("videos").map(Value::take);
        let videos = Vec::<Value>::deserialize(videos.unwrap_or_default()).unwrap_or_default();
        let named = |entry: Value| Some((file_name(entry["output"].as_str()?.as_ref()), entry));
        Self {
            heading,
            entries: videos.into_iter().filter_map(named).collect(),
        }
    }

    pub fn entry(&self, output: &Path) -> Option<&Value> {
        self.entries.get(&file_name(output))
    }

    /// Whether its run was to make `video`. If there is no entry, the file is then anyone's guess.
    pub fn left_unfinished(&self, video: usize) -> bool {
        let count = self.heading["count"].as_u64();
        count.is_some_and(|count| (video as u64) < count)
    }

    /// Compares the little that the first release's reports hold.
    pub fn contradicts(&self, entry: &Value, asked: &Recipe) -> bool {
        let sizes = [
            ("frames", asked.frames),
            ("width", asked.width),
            ("height", asked.height),
            ("steps", asked.sampling.timesteps.len()),
        ];
        let guidance = f32::deserialize(&self.heading["guidance"]).ok();
        let texts = entry["prompt"].as_str().zip(asked.prompt.text());
        let seed = json!(asked.start.seed());
        sizes.iter().any(|&(key, size)| self.heading[key] != size)
            || guidance != Some(asked.sampling.guidance)
            || texts.is_some_and(|(reported, asked)| reported != asked)
            || entry.get("seed").is_some_and(|reported| *reported != seed)
    }

    /// The entry's own stamp. The first release wrote none, so then it is that of `asked`, on the
    /// reported engines. A video that was skipped by its name has neither.
    pub fn stamp(entry: &Value, asked: &Recipe) -> Option<Stamp> {
        if let Some(stamp) = entry["stamp"].as_str() {
            return stamp.parse().ok();
        }
        let cut = usize::deserialize(&entry["cut"]).ok()?;
        Some(Stamp {
            cut: (entry["stages"][0]["engine"] != "cpu").then_some(cut),
            decoded_on: Deserialize::deserialize(&entry["decode_on"]).ok()?,
            ..Stamp::of(asked)
        })
    }
}
