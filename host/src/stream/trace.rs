//! A record as a timeline for Perfetto.

use serde_json::{Value, json};

use super::{Record, Stage};

const MICROSECONDS: f64 = 1e6;

impl Record {
    /// The stream in the Trace Event format, which `ui.perfetto.dev` opens: a track per engine, a
    /// slice per stage and a mark per failure.
    #[must_use]
    pub fn to_trace(&self) -> String {
        let track = |engine| engine as u32 + 1;
        let tracks = self.engines().into_iter().map(|engine| {
            let args = json!({ "name": engine.to_string() });
            json!({ "ph": "M", "name": "thread_name", "pid": 1, "tid": track(engine), "args": args })
        });
        let slices = self.spans().map(|(video, span)| {
            let name = match &span.stage {
                Stage::Blocks(blocks) => format!("video {video}: blocks {blocks:?}"),
                Stage::Decode => format!("video {video}: decode"),
            };
            // Whole microseconds, so that rounding cannot make neighbours overlap.
            let [start, end] = [span.start, span.end].map(|time| (time * MICROSECONDS) as u64);
            json!({
                "ph": "X", "name": name, "pid": 1, "tid": track(span.engine),
                "ts": start, "dur": end - start, "args": { "video": video },
            })
        });
        let marks = self.failures.iter().map(|failure| {
            json!({
                "ph": "i", "name": failure.message, "pid": 1, "tid": track(failure.engine),
                "ts": (failure.time * MICROSECONDS) as u64,
            })
        });
        let events: Vec<Value> = tracks.chain(slices).chain(marks).collect();
        json!({ "traceEvents": events }).to_string()
    }
}
