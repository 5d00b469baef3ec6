//! `--resume`: finds the videos that exist already as they are now asked for.

use std::{collections::BTreeMap, path::Path};

use heterovdiff::{Placement, Setup};
use serde_json::Value;

use super::{Files, earlier::EarlierReport, recipes::Recipes, report};
use crate::cli::recipe::{Recipe, Stamp, Stored};

/// What `--resume` found.
#[derive(Default)]
pub struct Found {
    /// The report's entry for each video to skip.
    pub finished: BTreeMap<usize, Value>,
    /// How many of those nothing but their name speaks for.
    pub by_name: usize,
    /// How many files hold something else, and will be replaced.
    pub stale: usize,
    /// Whether the first video is finished under [its other name](super::Outputs::renamed).
    pub is_renamed: bool,
}

enum Verdict {
    Missing,
    Stale,
    Finished(Value),
    Unknown,
}

struct Judge<'a> {
    files: &'a Files<'a>,
    recipes: &'a Recipes,
    setup: &'a Setup,
    earlier: EarlierReport,
}

pub fn find(files: &Files<'_>, recipes: &Recipes, setup: &Setup) -> Found {
    let (outputs, mut found) = (&files.outputs, Found::default());
    if !files.request.resume {
        return found;
    }
    let judge = Judge {
        files,
        recipes,
        setup,
        earlier: EarlierReport::read(files.request.report.as_deref()),
    };
    for video in 0..files.prompts.count() {
        let path = outputs.video(video);
        let mut verdict = judge.verdict(video, &path, outputs.latent(video).as_deref());
        if let (0, Verdict::Missing | Verdict::Stale) = (video, &verdict)
            && let Some((path, latent)) = outputs.renamed()
            && let same @ Verdict::Finished(_) = judge.verdict(video, &path, latent.as_deref())
        {
            (verdict, found.is_renamed) = (same, true);
        }
        found.stale += usize::from(matches!(verdict, Verdict::Stale));
        found.by_name += usize::from(matches!(verdict, Verdict::Unknown));
        let mut entry = match verdict {
            Verdict::Missing | Verdict::Stale => continue,
            Verdict::Finished(entry) => entry,
            Verdict::Unknown => Value::Null,
        };
        entry["number"] = (video + 1).into();
        entry["output"] = path.to_string_lossy().into();
        entry["skipped"] = true.into();
        found.finished.insert(video, entry);
    }
    found
}

impl Judge<'_> {
    fn verdict(&self, video: usize, path: &Path, latent: Option<&Path>) -> Verdict {
        if !self.files.outputs.exists(path) {
            return Verdict::Missing;
        }
        let asked = self.recipes.asked(self.files, video);
        // A run that was stopped between the two files leaves another video's latent.
        if let Some(Ok(Some(Stored::Video(saved)))) = latent.map(Stored::read)
            && saved.difference(&asked).is_some()
        {
            return Verdict::Stale;
        }
        let asked = asked.decoded(self.recipes.decoding);
        let stamp = match Stored::read(path) {
            Ok(Some(Stored::Video(recipe))) => Stamp::of(&recipe),
            Ok(Some(Stored::Stamp { stamp })) => stamp,
            Ok(None) => return self.by_report(video, path, &asked),
            Ok(Some(_)) | Err(_) => return Verdict::Stale,
        };
        if !self.accepts(&stamp, &asked) {
            return Verdict::Stale;
        }
        // Only the earlier entry has the video's times.
        let is_own = |entry: &&Value| entry["stamp"] == stamp.to_string();
        let earlier = self.earlier.entry(path).filter(is_own).cloned();
        Verdict::Finished(earlier.unwrap_or_else(|| report::entry(self.files, video, &stamp)))
    }

    fn by_report(&self, video: usize, path: &Path, asked: &Recipe) -> Verdict {
        let Some(entry) = self.earlier.entry(path) else {
            return match self.earlier.left_unfinished(video) {
                true => Verdict::Stale,
                false => Verdict::Unknown,
            };
        };
        if self.earlier.contradicts(entry, asked) {
            return Verdict::Stale;
        }
        match EarlierReport::stamp(entry, asked) {
            Some(stamp) if self.accepts(&stamp, asked) => Verdict::Finished(entry.clone()),
            Some(_) => Verdict::Stale,
            None => Verdict::Unknown,
        }
    }

    /// Where the flags leave the engines open, any that they allow will do.
    fn accepts(&self, stamp: &Stamp, asked: &Recipe) -> bool {
        let request = self.files.request;
        let allows = |placement| match (placement, stamp.cut) {
            (Placement::Fp32, cut) => cut.is_none(),
            (_, None) => false,
            (Placement::Npu, Some(cut)) => cut == 0,
            (Placement::Gpu, Some(cut)) => cut == asked.blocks,
            (_, Some(cut)) => request.cut.0.is_none_or(|asked| asked == cut),
        };
        let decoder = request.decode_on.engine();
        stamp.request == Stamp::of(asked).request
            && (allows(request.schedule) || allows(self.setup.placement))
            && (decoder.is_none() || decoder == stamp.decoded_on)
    }
}
