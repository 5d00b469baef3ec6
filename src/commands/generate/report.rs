//! `--report` and `--json`.

use std::{
    path::Path,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use anyhow::Result;
use heterovdiff::{
    Job, Setup,
    host::{
        plan::Rates,
        stream::{Record, VideoRecord},
    },
};
use heterovdiff_video::write_atomically;
use serde_json::{Value, json};

use super::{Files, Request, recipes::Recipes, resume::Found};
use crate::cli::recipe::{Prompt, Recipe, Stamp};

/// Rises when a key changes its meaning or goes.
const VERSION: u32 = 1;
/// The file is written again once one entry in this many is new. All the writes together then come
/// to about this many times the last, however long the stream.
const REWRITE_RATIO: usize = 8;

pub struct Reporter<'a> {
    files: &'a Files<'a>,
    recipes: &'a Recipes,
    setup: &'a Setup,
    /// The keys that are known before the work.
    heading: Value,
    found: Found,
    /// How many of this run's videos the file lists.
    written: AtomicUsize,
}

impl<'a> Reporter<'a> {
    pub fn new(
        (files, recipes, setup): (&'a Files<'a>, &'a Recipes, &'a Setup),
        job: &Job<'_>,
        blocks: usize,
        weight_bytes: usize,
        found: Found,
    ) -> Self {
        let heading = json!({
            "version": VERSION,
            "output": files.request.output.to_string_lossy(),
            "count": files.prompts.count(),
            "frames": job.clip.frames(),
            "width": job.clip.width(),
            "height": job.clip.height(),
            "sampler": job.schedule.sampler,
            "steps": job.schedule.steps.len(),
            "guidance": job.schedule.guidance,
            "sparsity": job.schedule.sparsity,
            "blocks": blocks,
            "schedule": setup.placement,
            "npu_precision": setup.npu_precision.map(|used| used.to_string()),
            "no_gpu": setup.no_gpu,
            "no_npu": setup.no_npu,
            "weight_bytes": weight_bytes,
            "engines": setup.engines.iter().map(|(engine, device)| json!({ "engine": engine, "device": device })).collect::<Value>(),
        });
        Self {
            files,
            recipes,
            setup,
            heading,
            found,
            written: AtomicUsize::new(0),
        }
    }

    /// Keeps the file nearly current, in case the process is killed. Before the first video it
    /// replaces the earlier run's, whose entries are about to become untrue.
    pub fn update(&self, record: &Record) {
        let made = record.videos.len();
        let new = made - self.written.load(Relaxed);
        let is_due = made == 0
            || new * REWRITE_RATIO >= made + self.found.finished.len() + self.found.outdated.len();
        if let Some(path) = self.files.request.report.as_ref().filter(|_| is_due) {
            let mut report = self.report(record, None, None);
            if !self.files.request.carried.is_wanted() {
                // After a kill, nothing would show which of those files had been replaced.
                report["outdated"] = json!([]);
            }
            // The last write reports any failure.
            let _ = write_report(path, &report);
            self.written.store(made, Relaxed);
        }
    }

    /// The report of the stream so far.
    pub fn report(&self, record: &Record, rates: Option<Rates>, error: Option<String>) -> Value {
        let mut videos = self.found.finished.clone();
        videos.extend(record.videos.iter().map(|made| self.entry(made)));
        let outdated = self.found.outdated.iter();
        let outdated = outdated.filter(|(video, _)| !videos.contains_key(video));
        let mut report = self.heading.clone();
        report["outdated"] = outdated.map(|(_, entry)| entry.clone()).collect();
        for engine in report["engines"].as_array_mut().into_iter().flatten() {
            let busy = serde_json::from_value(engine["engine"].clone());
            let busy = busy.map_or(0.0, |engine| record.busy_seconds(engine));
            engine["busy"] = busy.into();
            engine["idle"] = (record.seconds() - busy).max(0.0).into();
        }
        let failures = record.failures.iter().map(|failure| {
            let number = self.files.videos[failure.video] + 1;
            json!({ "engine": failure.engine, "number": number, "time": failure.time, "message": failure.message })
        });
        for (key, value) in [
            ("videos", videos.into_values().collect()),
            ("seconds", json!(record.seconds())),
            ("period", json!(record.period())),
            (
                "videos_per_hour",
                json!(record.period().map(|period| 3600.0 / period)),
            ),
            ("rates", json!(rates)),
            ("failures", failures.collect()),
            ("error", json!(error)),
        ] {
            report[key] = value;
        }
        report
    }

    fn entry(&self, made: &VideoRecord) -> (usize, Value) {
        let video = self.files.videos[made.video];
        let recipe = self.recipes.asked(self.files, video);
        let recipe = recipe.denoised(self.setup, made.cut());
        let recipe = recipe.decoded(self.recipes.decoding.on(made.decoded_on()));
        let mut entry = entry(self.files, video, &recipe, &Stamp::of(&recipe));
        entry["asked"] = asked_engines(self.files.request);
        entry["latency"] = made.latency().into();
        entry["stages"] = json!(made.spans);
        (video, entry)
    }
}

/// The flags that choose the engines. After a hand-over, others have made the video.
pub fn asked_engines(request: &Request) -> Value {
    json!({ "schedule": request.schedule, "cut": request.cut.0, "decode_on": request.decode_on.engine() })
}

/// All of a video's entry but its times.
pub fn entry(files: &Files<'_>, video: usize, asked: &Recipe, stamp: &Stamp) -> Value {
    json!({
        "number": video + 1,
        "output": files.outputs.video(video).to_string_lossy(),
        "prompt": asked.prompt.text(),
        "negative_prompt": asked.negative_prompt.as_ref().and_then(Prompt::text),
        "seed": asked.start.seed().or(asked.sampling.seed),
        "cut": stamp.cut.unwrap_or(0),
        "decode_on": stamp.decoded_on,
        "stamp": stamp,
        "skipped": false,
    })
}

pub fn write_report(path: &Path, report: &Value) -> Result<()> {
    Ok(write_atomically(path, format!("{report:#}\n").as_bytes())?)
}
