//! The progress bar, and what is said as each video ends.

use std::{
    io::{self, Write},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    thread,
    time::Duration,
};

use heterovdiff::host::{
    Engine,
    stream::{Failure, Observer, Record},
};
use heterovdiff_pipeline::Warnings;
use indicatif::{ProgressBar, ProgressStyle};

use super::{Files, report::Reporter};
use crate::cli::interrupt::is_interrupted;

pub struct Progress<'a> {
    files: &'a Files<'a>,
    reporter: &'a Reporter<'a>,
    bar: ProgressBar,
    blocks: u64,
    /// How many blocks have as many operations as a decode.
    decode_blocks: u64,
    /// Of the video being decoded, in blocks.
    decoded: AtomicU64,
    warnings: Warnings,
}

impl<'a> Progress<'a> {
    /// Draws only on a terminal.
    pub fn new(
        files: &'a Files<'a>,
        reporter: &'a Reporter<'a>,
        blocks: usize,
        decode_blocks: u64,
    ) -> Self {
        let blocks = blocks as u64;
        let total = files.videos.len() as u64 * (blocks + decode_blocks);
        let bar = match files.request.quiet {
            true => ProgressBar::hidden(),
            false => ProgressBar::new(total).with_message("starting"),
        };
        let style = ProgressStyle::with_template(
            "{bar:20} {percent:>3}% {elapsed}, {eta} left  {wide_msg}",
        );
        bar.set_style(style.expect("the template is valid"));
        if !bar.is_hidden() {
            keep_ticking(&bar);
        }
        let decoded = AtomicU64::new(0);
        Self {
            files,
            reporter,
            bar,
            blocks,
            decode_blocks,
            decoded,
            warnings: Warnings::default(),
        }
    }

    fn show(&self, place: usize, doing: &str) {
        let (number, count) = (self.files.videos[place] + 1, self.files.prompts.count());
        self.bar
            .set_message(format!("video {number} of {count}: {doing}"));
    }
}

/// Keeps the clock moving during a long block. The bar's own ticker panics if it cannot start.
fn keep_ticking(bar: &ProgressBar) {
    let bar = bar.downgrade();
    let _ = thread::Builder::new().spawn(move || {
        while bar.upgrade().map(|bar| bar.tick()).is_some() {
            thread::sleep(Duration::from_millis(500));
        }
    });
}

impl Drop for Progress<'_> {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}

impl Observer for Progress<'_> {
    fn block_done(&self, engine: Engine, video: usize, block: usize) {
        self.show(
            video,
            &format!("block {} of {} on the {engine}", block + 1, self.blocks),
        );
        self.bar.inc(1);
    }

    fn decode_progress(&self, video: usize, share: f64) {
        self.show(video, "decoding");
        let done = (share * self.decode_blocks as f64) as u64;
        self.bar
            .inc(done.saturating_sub(self.decoded.swap(done, Relaxed)));
    }

    fn video_done(&self, record: &Record) {
        let request = self.files.request;
        self.decoded.store(0, Relaxed);
        self.reporter.update(record);
        if let Some(made) = record
            .videos
            .last()
            .filter(|_| !request.json && !request.quiet)
        {
            let path = self.files.outputs.video(self.files.videos[made.video]);
            let (cut, seconds) = (made.cut(), made.latency());
            let line = format!("{} (cut {cut}, {seconds:.1} s)", path.display());
            // A reader that has gone is no reason to lose the other videos.
            let _ = self.bar.suspend(|| writeln!(io::stdout(), "{line}"));
        }
    }

    fn engine_failed(&self, failure: &Failure) {
        if let Some(warning) = self.warnings.of_failure(failure) {
            self.bar.suspend(|| eprintln!("warning: {warning}"));
        }
    }

    fn is_cancelled(&self) -> bool {
        is_interrupted()
    }
}
