//! `--report` and `--trace`.

use std::{collections::BTreeMap, fs, path::Path};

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

use super::Files;

/// Rises when a key changes its meaning or goes.
const VERSION: u32 = 1;

pub struct Reporter<'a> {
    files: &'a Files<'a>,
    /// The keys that are known before the work.
    heading: Value,
    /// The videos that `--resume` skips, by number.
    earlier: BTreeMap<usize, Value>,
}

impl<'a> Reporter<'a> {
    pub fn new(
        files: &'a Files<'a>,
        job: &Job<'_>,
        blocks: usize,
        setup: &Setup,
        weight_bytes: usize,
    ) -> Self {
        let heading = json!({
            "version": VERSION,
            "frames": job.clip.frames(),
            "width": job.clip.width(),
            "height": job.clip.height(),
            "steps": job.schedule.steps.len(),
            "guidance": job.schedule.guidance,
            "blocks": blocks,
            "schedule": setup.placement,
            "no_gpu": setup.no_gpu,
            "no_npu": setup.no_npu,
            "weight_bytes": weight_bytes,
            "engines": setup.engines.iter().map(|(engine, device)| json!({ "engine": engine, "device": device })).collect::<Value>(),
        });
        Self {
            files,
            heading,
            earlier: earlier_videos(files),
        }
    }

    /// The report of the stream so far.
    pub fn report(&self, record: &Record, rates: Option<Rates>, error: Option<String>) -> Value {
        let mut videos = self.earlier.clone();
        videos.extend(record.videos.iter().map(|made| self.entry(made)));
        let mut report = self.heading.clone();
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
        let entry = json!({
            "number": video + 1,
            "output": self.files.outputs.video(video).to_string_lossy(),
            "prompt": self.files.prompts.text(video),
            "seed": self.files.noise.seed(video),
            "cut": made.cut(),
            "decode_on": made.decoded_on(),
            "latency": made.latency(),
            "stages": made.spans,
            "skipped": false,
        });
        (video, entry)
    }
}

/// Skipped videos keep what the last report said of them, since their cut reproduces them.
fn earlier_videos(files: &Files<'_>) -> BTreeMap<usize, Value> {
    let path = files
        .request
        .report
        .as_ref()
        .filter(|_| files.request.resume);
    let last = path.and_then(|path| serde_json::from_slice::<Value>(&fs::read(path).ok()?).ok());
    let entries = last
        .iter()
        .filter_map(|report| report["videos"].as_array())
        .flatten();
    let known: BTreeMap<_, _> = entries
        .filter_map(|e| Some((e["output"].as_str()?, e)))
        .collect();
    let skipped = (0..files.prompts.count()).filter(|v| files.videos.binary_search(v).is_err());
    let entry = |video| {
        let output = files.outputs.video(video).to_string_lossy().into_owned();
        let unknown = json!({ "number": video + 1, "output": output });
        let mut entry = known.get(&*output).map_or(unknown, |&entry| entry.clone());
        entry["skipped"] = true.into();
        (video, entry)
    };
    skipped.map(entry).collect()
}

pub fn write_report(path: &Path, report: &Value) -> Result<()> {
    Ok(write_atomically(path, format!("{report:#}\n").as_bytes())?)
}
