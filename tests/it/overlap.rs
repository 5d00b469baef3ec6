//! The CPU's work for one video goes on while the engines run another.

use std::sync::{Condvar, Mutex};
use std::thread;
use std::time::Duration;

use heterovdiff::decoding::{Options, VideoDecoder};
use heterovdiff::host::stream::{Observer, Record};
use heterovdiff::host::{Engine, Result, Unwatched};
use heterovdiff::wan::{Clip, Embeddings, decoder::CpuEngine};
use heterovdiff::{Denoised, Job, Placement, Videos};
use heterovdiff_layout::decoder::{Decoding, Format};
use heterovdiff_reference::{Rng, decoder::Case};

use crate::support::*;

const COUNT: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Event {
    Noise,
    Block,
    Decoded,
    Written,
    Reported,
}

/// Each side waits for an event of the other, so a stream ends only if they overlap.
struct Script {
    overlaps: bool,
    clip: Clip,
    width: usize,
    events: Mutex<Vec<(Event, usize)>>,
    changed: Condvar,
    /// Every latent and frame.
    results: Mutex<Vec<f32>>,
}

impl Script {
    fn note(&self, event: Event, video: usize) {
        self.events.lock().unwrap().push((event, video));
        self.changed.notify_all();
    }

    fn wait_for(&self, event: Event, video: usize) {
        let is_due = self.overlaps && video < COUNT;
        let is_missing = |events: &mut Vec<_>| is_due && !events.contains(&(event, video));
        // The limit only ends a hang.
        let (events, limit) = (self.events.lock().unwrap(), Duration::from_secs(120));
        let outcome = self.changed.wait_timeout_while(events, limit, is_missing);
        assert!(!outcome.unwrap().1.timed_out(), "no {event:?} of {video}");
    }
}

impl Videos for Script {
    fn count(&self) -> usize {
        COUNT
    }

    fn prompt(&self, video: usize) -> Result<Embeddings> {
        let row = (0..self.width).map(|at| ((at * (video + 2)) % 7) as f32 - 3.0);
        Ok(Embeddings::new(self.width, row.collect()).unwrap())
    }

    fn noise(&self, video: usize) -> Result<Vec<f32>> {
        self.note(Event::Noise, video);
        Ok(self.clip.noise(video as u64))
    }

    fn finish(&self, video: usize, denoised: Denoised<'_>) -> Result<()> {
        self.wait_for(Event::Noise, video + 1);
        let (engines_thread, mut results) = (thread::current().id(), self.results.lock().unwrap());
        let results = &mut *results;
        results.extend(denoised.latent());
        let keep = |frame: &[f32]| {
            assert_eq!(thread::current().id() != engines_thread, self.overlaps);
            results.extend(frame);
            Ok(())
        };
        match self.overlaps {
            true => denoised.decode_in_background(keep)?,
            false => denoised.decode(keep)?,
        }
        self.note(Event::Decoded, video);
        Ok(())
    }

    fn works_in_background(&self) -> bool {
        self.overlaps
    }

    fn complete(&self, video: usize) -> Result<()> {
        self.wait_for(Event::Block, video + 1);
        self.note(Event::Written, video);
        Ok(())
    }
}

impl Observer for Script {
    fn block_done(&self, _: Engine, video: usize, _: usize) {
        self.note(Event::Block, video);
    }

    fn video_done(&self, record: &Record) {
        self.note(Event::Reported, record.videos.last().unwrap().video);
    }
}

#[test]
fn one_engine_goes_on_while_the_next_video_is_prepared_and_the_last_is_written() {
    let (model, clip) = (Golden::small().model(), Clip::new(1, 16, 16).unwrap());
    let decoder = VideoDecoder::new(&model, clip, &Default::default());
    let decoder = decoder.unwrap().with_queues();
    let mut job = Job::new(clip, own_schedule(&model));
    (job.placement, job.decoder, job.decode_on) =
        (Placement::Fp32, Some(&decoder), Some(Engine::Npu));
    let width = model.text_dim();
    let mut pipeline = pipeline(model);
    let [in_turn, overlapped] = [false, true].map(|overlaps| Script {
        overlaps,
        clip,
        width,
        events: Mutex::default(),
        changed: Condvar::new(),
        results: Mutex::default(),
    });
    let stop = pipeline.run(&job, &in_turn, &Unwatched).unwrap().stop;
    let stop = stop.or(pipeline.run(&job, &overlapped, &overlapped).unwrap().stop);
    assert!(stop.is_none(), "{stop:?}");
    assert!(*in_turn.results.lock().unwrap() == *overlapped.results.lock().unwrap());

    let mut events = overlapped.events.into_inner().unwrap();
    let noises = events.iter().filter(|(event, _)| *event == Event::Noise);
    assert_eq!(noises.count(), COUNT, "what was prepared is used");
    // A video is reported only when it is whole, and before the next one's frames can pile up.
    let ending = [Event::Decoded, Event::Written, Event::Reported];
    events.retain(|(event, _)| ending.contains(event));
    let expected = (0..COUNT).flat_map(|video| ending.map(|event| (event, video)));
    assert_eq!(events, Vec::from_iter(expected));
}

/// One video, which notes the memory that its frames may wait in.
struct Room(Embeddings, Clip, Mutex<usize>);

impl Videos for Room {
    fn count(&self) -> usize {
        1
    }

    fn prompt(&self, _: usize) -> Result<Embeddings> {
        Ok(self.0.clone())
    }

    fn noise(&self, _: usize) -> Result<Vec<f32>> {
        Ok(self.1.noise(0))
    }

    fn finish(&self, _: usize, denoised: Denoised<'_>) -> Result<()> {
        *self.2.lock().unwrap() = denoised.queue_bytes();
        Ok(())
    }
}

#[test]
fn queues_take_memory_only_if_asked_for_and_only_what_the_plan_leaves() {
    let (model, clip) = (Golden::small().model(), Clip::new(1, 16, 16).unwrap());
    let decoder = |memory| {
        let mut options = Options::default();
        options.memory = memory;
        VideoDecoder::new(&model, clip, &options).unwrap()
    };
    let planned = decoder(None).plan(Engine::Npu).unwrap().memory();
    let cases = [
        (decoder(None), 0),
        (decoder(None).with_queues(), 3 * 16 * 16),
        (decoder(Some(planned + 100)).with_queues(), 100),
    ];
    let prompt = Embeddings::new(model.text_dim(), vec![1.0; model.text_dim()]).unwrap();
    let mut job = Job::new(clip, own_schedule(&model));
    (job.placement, job.decode_on) = (Placement::Fp32, Some(Engine::Npu));
    let (room, mut pipeline) = (Room(prompt, clip, Mutex::new(1)), pipeline(model));
    for (decoder, bytes) in &cases {
        job.decoder = Some(decoder);
        let stop = pipeline.run(&job, &room, &Unwatched).unwrap().stop;
        assert!(stop.is_none(), "{stop:?}");
        assert_eq!(*room.2.lock().unwrap(), *bytes);
    }
}

#[test]
fn bands_that_are_joined_apart_from_their_engine_give_the_same_frames() {
    let case = Case::new(Case::wan_program(4), [2, 3, 1]);
    let plan = case.plan(Format::Float, 10);
    assert_eq!(plan.bands(), 3);
    let latent = Rng::new(0).gaussians(case.program.channels() * 6, 0.0, 1.0);
    let mut engines = [(); 2].map(|()| CpuEngine::new(&plan, case.weights.clone()).unwrap());
    let [mut whole, mut apart] = [(); 2].map(|()| Decoding::new(&plan, &latent).unwrap());
    let ((feed, assembly), mut frames) = (apart.parts(), 0);
    while let Some(progress) = whole.advance(&mut engines[0]).unwrap() {
        let band = feed.advance(&mut engines[1]).unwrap();
        assert!(band.and_then(|band| assembly.add(&band).unwrap()) == progress.frame);
        frames += usize::from(progress.frame.is_some());
    }
    assert!(feed.is_finished() && frames == 5);
}

#[test]
fn a_write_that_fails_behind_the_engine_stops_the_job_and_keeps_the_latent() {
    let folder = Folder::new();
    let mut generate = Golden::small().command("generate --frames 5 --width 32 --height 32");
    generate.flags("--sigmas 1 --schedule fp32 --prompts prompts.txt -o v.safetensors");
    folder.write("prompts.txt", "a\nb\nc");
    // Only the last frame passes this limit, so the failure shows after the decode.
    let mut generate = limited("ulimit -f 119", generate.current_dir(&folder));
    generate.refuses(&["video 1 of 3", "v-0001.safetensors", "too large", "kept"]);
    let mut left = names(&folder);
    // The engine may have got that far.
    left.retain(|name| name != "v-0002.latent.safetensors");
    assert_eq!(left, ["prompts.txt", "v-0001.latent.safetensors"]);
}

#[test]
fn bench_generate_times_the_kernels_of_whole_videos() {
    let bench = |flags| {
        let mut command = Golden::small().command("bench generate --videos 2 --json");
        command.flags("-- --frames 1 --width 32 --height 32 --sigmas 1");
        command.flags(flags);
        command
    };
    let result = bench("-q").prints_json();
    let (kernels, report) = (result["kernels"].number(), &result["report"]);
    assert!(0.0 < kernels && 2.0 * kernels < report["seconds"].number());
    assert_eq!(report["videos"].items().len(), 2);
    bench("--fps 0").refuses(&["frames a second", "`generate` failed"]);
}
