//! Feeds a plan to an engine and assembles the frames.

use alloc::vec;
use alloc::vec::Vec;
use core::ops::{Range, RangeInclusive};

use super::assembly::{Assembly, Band, Pixels};
use super::unroll::Action;
use crate::decoder::{Buffer, DecodeError, EngineError, MAX_BATCH, Plan, Step};

/// A batch ends once it has this many operations, so that a caller can cancel between batches.
const BATCH_OPERATIONS: u64 = 200_000_000_000;

/// Runs steps on an arena with a plan's banks, and on its program's weights.
pub trait Engine {
    /// Copies `bytes` into `target`.
    ///
    /// # Errors
    /// If the device fails.
    fn write(&mut self, target: Buffer, bytes: &[u8]) -> Result<(), EngineError>;

    /// Runs at most [`MAX_BATCH`] steps, in order.
    ///
    /// # Errors
    /// If the device fails or a value overflows.
    fn run(&mut self, steps: &[Step]) -> Result<(), EngineError>;

    /// The bytes of `source`, as all earlier steps leave them.
    ///
    /// # Errors
    /// If the device fails.
    fn read(&mut self, source: Buffer) -> Result<&[u8], EngineError>;

    /// Shows `look` what [`read`](Self::read) gives, with no copy if the engine shares its memory.
    #[doc(hidden)]
    fn show(&mut self, source: Buffer, look: &mut dyn FnMut(&[u8])) -> Result<(), EngineError> {
        self.read(source).map(look)
    }

    /// The operations that it does in a moment, if it knows. A fast engine then idles less often.
    #[doc(hidden)]
    fn operations_at_once(&self) -> u64 {
        0
    }
}

/// What a call of [`Decoding::advance`] achieved.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress<'a> {
    /// The share of the work that is done, from 0 to 1.
    pub done: f64,
    /// The video's next frame if it is complete: RGB as `[3][height][width]`, from -1 to 1.
    pub frame: Option<&'a [f32]>,
}

/// A decode under way. To cancel, drop it.
#[derive(Debug)]
pub struct Decoding<'a> {
    feed: Feed<'a>,
    assembly: Assembly<'a>,
}

/// The part of a decode that drives the engine.
#[derive(Debug)]
pub struct Feed<'a> {
    plan: &'a Plan,
    latent: &'a [f32],
    actions: &'a [Action],
    latent_frame: usize,
    operations_done: u64,
    operations: u64,
}

/// A frame, some of its rows, and their bytes as the engine stores them.
type Emitted<'e> = (usize, Range<usize>, &'e [u8]);

impl<'a> Decoding<'a> {
    /// Starts on `latent`, which is `[channels][frames][height][width]`.
    ///
    /// # Errors
    /// If the latent is not of the planned shape or not finite.
    pub fn new(plan: &'a Plan, latent: &'a [f32]) -> Result<Self, DecodeError> {
        if latent.len() != plan.program.channels() * plan.latent.iter().product::<usize>() {
            return Err(DecodeError::Latent(
                "it must have the decoder's channels and the planned size",
            ));
        }
        if !latent.iter().all(|value| value.is_finite()) {
            return Err(DecodeError::Latent("it holds a NaN or an infinity"));
        }
        let feed = Feed {
            plan,
            latent,
            actions: &plan.actions,
            latent_frame: 0,
            operations_done: 0,
            operations: plan.operations(),
        };
        let assembly = Assembly::new(plan);
        Ok(Self { feed, assembly })
    }

    /// Its two parts, which may work on different threads.
    #[doc(hidden)]
    pub fn parts(&mut self) -> (&mut Feed<'a>, &mut Assembly<'a>) {
        (&mut self.feed, &mut self.assembly)
    }

    /// Does the next short piece of work, or returns `None` after the last frame.
    ///
    /// # Errors
    /// If the engine fails or a value overflows; the error says where.
    pub fn advance(
        &mut self,
        engine: &mut dyn Engine,
    ) -> Result<Option<Progress<'_>>, DecodeError> {
        let (feed, assembly) = self.parts();
        if feed.is_finished() {
            return Ok(None);
        }
        let plan = feed.plan;
        let complete = feed.act(engine, |emitted| {
            unpack(plan, &emitted, &mut assembly.frame, emitted.1.start)?;
            Ok(assembly.gather(emitted.0, &emitted.1))
        })?;
        Ok(Some(Progress {
            done: feed.done(),
            frame: (complete == Some(true)).then_some(&assembly.frame),
        }))
    }

    /// Runs to the end and returns the whole video as `[3][frames][height][width]`.
    ///
    /// # Errors
    /// As for [`Decoding::advance`].
    pub fn collect(mut self, engine: &mut dyn Engine) -> Result<Vec<f32>, DecodeError> {
        let mut planes = [const { Vec::new() }; 3];
        while let Some(progress) = self.advance(engine)? {
            if let Some(frame) = progress.frame {
                for (plane, pixels) in planes.iter_mut().zip(frame.chunks(frame.len() / 3)) {
                    plane.extend_from_slice(pixels);
                }
            }
        }
        Ok(planes.concat())
    }
}

impl Feed<'_> {
    /// Whether every band has been given.
    #[must_use]
    pub fn is_finished(&self) -> bool {
        self.actions.is_empty()
    }

    /// The share of the work that is done, from 0 to 1.
    #[must_use]
    pub fn done(&self) -> f64 {
        self.operations_done as f64 / self.operations as f64
    }

    /// Does the next short piece of work, which may give a band.
    ///
    /// # Errors
    /// As for [`Decoding::advance`].
    pub fn advance(&mut self, engine: &mut dyn Engine) -> Result<Option<Band>, DecodeError> {
        let plan = self.plan;
        self.act(engine, |emitted| {
            let values = 3 * emitted.1.len() * plan.video_shape()[2];
            let pixels = if emitted.2.len() <= values * size_of::<f32>() {
                Pixels::Stored(emitted.2.into())
            } else {
                let mut planes = vec![0.0; values];
                unpack(plan, &emitted, &mut planes, 0)?;
                Pixels::Planes(planes)
            };
            let (frame, rows, _) = emitted;
            Ok(Band {
                frame,
                rows,
                pixels,
            })
        })
    }

    /// Returns what `convert` makes of a band, if the next action gives one.
    fn act<T>(
        &mut self,
        engine: &mut dyn Engine,
        mut convert: impl FnMut(Emitted<'_>) -> Result<T, DecodeError>,
    ) -> Result<Option<T>, DecodeError> {
        let (mut taken, mut converted) = (1, None);
        match self.actions.first() {
            None => return Ok(None),
            Some(Action::Begin(latent_frame)) => self.latent_frame = *latent_frame,
            Some(Action::Load(target)) => self.load(engine, *target)?,
            Some(Action::Run(_)) => taken = self.run_batch(engine)?,
            Some(Action::Emit {
                frame,
                rows,
                source,
            }) => {
                let shown = engine.show(*source, &mut |bytes| {
                    converted = Some(convert((*frame, rows.clone(), bytes)));
                });
                shown.map_err(|cause| self.failure(None, cause))?;
            }
        }
        let converted = converted.transpose()?;
        self.actions = &self.actions[taken..];
        Ok(converted)
    }

    fn failure(&self, ops: Option<RangeInclusive<usize>>, cause: EngineError) -> DecodeError {
        DecodeError::Engine {
            latent_frame: self.latent_frame,
            ops,
            cause,
        }
    }

    fn load(&self, engine: &mut dyn Engine, target: Buffer) -> Result<(), DecodeError> {
        let (program, format) = (&self.plan.program, self.plan.format());
        let [frames, height, width] = self.plan.latent;
        let mut bytes = vec![0; target.len];
        let mut pixel = vec![0.0; program.channels()];
        for (y, row) in bytes.chunks_mut(target.len / height).enumerate() {
            for x in 0..width {
                let first = (self.latent_frame * height + y) * width + x;
                let channels = self.latent[first..].iter().step_by(frames * height * width);
                pixel
                    .iter_mut()
                    .zip(channels)
                    .for_each(|(to, from)| *to = *from);
                for channel in 0..pixel.len() {
                    let value = program.input().apply(&pixel, channel);
                    if !is_below(value, format.largest()) {
                        return Err(DecodeError::Latent(
                            "its values are too large for this engine",
                        ));
                    }
                    format.set(row, [width, pixel.len()], x, channel, value);
                }
            }
        }
        engine
            .write(target, &bytes)
            .map_err(|cause| self.failure(None, cause))
    }

    /// Returns the number of steps run.
    fn run_batch(&mut self, engine: &mut dyn Engine) -> Result<usize, DecodeError> {
        let (mut steps, mut operations) = (Vec::new(), 0);
        let enough = engine.operations_at_once().max(BATCH_OPERATIONS);
        for action in self.actions.iter().take(MAX_BATCH) {
            match action {
                Action::Run(step) if operations < enough => {
                    operations += step.operations();
                    steps.push(*step);
                }
                _ => break,
            }
        }
        if let Some(Action::Run(next)) = self.actions.get(steps.len()) {
            steps.pop_if(|last| last.feeds(next));
        }
        let ops = steps[0].op..=steps[steps.len() - 1].op;
        engine
            .run(&steps)
            .map_err(|cause| self.failure(Some(ops), cause))?;
        self.operations_done = self.operations_done.saturating_add(operations);
        Ok(steps.len())
    }
}

/// Converts rows from the engine's format into three `planes`, from row `first` of each on.
pub(super) fn unpack(
    plan: &Plan,
    (frame, rows, bytes): &Emitted<'_>,
    planes: &mut [f32],
    first: usize,
) -> Result<(), DecodeError> {
    let (format, width, plane) = (plan.format(), plan.video_shape()[2], planes.len() / 3);
    for (y, row) in (first..first + rows.len()).zip(bytes.chunks(format.value_row(width, 3))) {
        for channel in 0..3 {
            let pixels = &mut planes[channel * plane + y * width..][..width];
            format.get_rgb(row, channel, pixels);
            // No early exit, so that the loop is vectorised.
            let mut is_sound = true;
            for pixel in pixels {
                is_sound &= is_below(*pixel, format.largest());
                *pixel = pixel.clamp(-1.0, 1.0);
            }
            if !is_sound {
                return Err(DecodeError::NotFinite { frame: *frame });
            }
        }
    }
    Ok(())
}

/// False for NaN, and for the largest value too, which is what a saturating engine leaves.
fn is_below(value: f32, largest: f32) -> bool {
    value.abs() < largest
}
