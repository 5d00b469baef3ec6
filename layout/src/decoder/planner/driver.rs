//! Feeds a plan to an engine and assembles the frames.

use alloc::vec;
use alloc::vec::Vec;
use core::ops::{Range, RangeInclusive};

use super::unroll::Action;
use crate::decoder::{Buffer, DecodeError, EngineError, MAX_BATCH, Plan, Step};

/// A batch ends once it has this many operations, so that a caller can cancel between batches.
const BATCH_OPERATIONS: u64 = 200_000_000_000;
/// Rows that wait for the last band are kept as multiples of one over this.
const PIXEL_RANGE: f32 = i16::MAX as f32;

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
    plan: &'a Plan,
    latent: &'a [f32],
    actions: &'a [Action],
    latent_frame: usize,
    operations_done: u64,
    operations: u64,
    /// `[frame][3][row][x]` of the rows above the last band.
    waiting: Vec<i16>,
    frame: Vec<f32>,
}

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
        let [frames, height, width] = plan.video_shape();
        Ok(Self {
            plan,
            latent,
            actions: &plan.actions,
            latent_frame: 0,
            operations_done: 0,
            operations: plan.operations(),
            waiting: vec![0; frames * 3 * plan.waiting_rows() * width],
            frame: vec![0.0; 3 * height * width],
        })
    }

    /// Does the next short piece of work, or returns `None` after the last frame.
    ///
    /// # Errors
    /// If the engine fails or a value overflows; the error says where.
    pub fn advance(
        &mut self,
        engine: &mut dyn Engine,
    ) -> Result<Option<Progress<'_>>, DecodeError> {
        let Some(action) = self.actions.first() else {
            return Ok(None);
        };
        let (mut taken, mut complete) = (1, false);
        match action {
            Action::Begin(latent_frame) => self.latent_frame = *latent_frame,
            Action::Load(target) => self.load(engine, *target)?,
            Action::Run(_) => taken = self.run_batch(engine)?,
            Action::Emit {
                frame,
                rows,
                source,
            } => {
                let bytes = engine
                    .read(*source)
                    .map_err(|cause| self.failure(None, cause))?;
                self.unpack(bytes, *frame, rows)?;
                complete = self.gather(*frame, rows);
            }
        }
        self.actions = &self.actions[taken..];
        Ok(Some(Progress {
            done: self.operations_done as f64 / self.operations as f64,
            frame: complete.then_some(&self.frame),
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
        for action in self.actions.iter().take(MAX_BATCH) {
            match action {
                Action::Run(step) if operations < BATCH_OPERATIONS => {
                    operations += step.operations();
                    steps.push(*step);
                }
                _ => break,
            }
        }
        let ops = steps[0].op..=steps[steps.len() - 1].op;
        engine
            .run(&steps)
            .map_err(|cause| self.failure(Some(ops), cause))?;
        self.operations_done = self.operations_done.saturating_add(operations);
        Ok(steps.len())
    }

    /// Converts `rows` of a frame from the engine's format.
    fn unpack(
        &mut self,
        bytes: &[u8],
        frame: usize,
        rows: &Range<usize>,
    ) -> Result<(), DecodeError> {
        let format = self.plan.format();
        let [_, height, width] = self.plan.video_shape();
        for (y, row) in rows.clone().zip(bytes.chunks(format.value_row(width, 3))) {
            for x in 0..width {
                for channel in 0..3 {
                    let value = format.get(row, [width, 3], x, channel);
                    if !is_below(value, format.largest()) {
                        return Err(DecodeError::NotFinite { frame });
                    }
                    self.frame[(channel * height + y) * width + x] = value.clamp(-1.0, 1.0);
                }
            }
        }
        Ok(())
    }

    /// Puts `rows` aside, or if they are the last band, completes the frame with those put aside.
    fn gather(&mut self, frame: usize, rows: &Range<usize>) -> bool {
        let [_, height, width] = self.plan.video_shape();
        let waiting_len = self.plan.waiting_rows() * width;
        let is_last = rows.end == height;
        for (channel, plane) in self.frame.chunks_mut(height * width).enumerate() {
            let waiting = &mut self.waiting[(3 * frame + channel) * waiting_len..][..waiting_len];
            if is_last {
                for (pixel, &quantised) in plane.iter_mut().zip(&*waiting) {
                    *pixel = f32::from(quantised) / PIXEL_RANGE;
                }
            } else {
                let band = rows.start * width..rows.end * width;
                for (quantised, pixel) in waiting[band.clone()].iter_mut().zip(&plane[band]) {
                    *quantised = (pixel * PIXEL_RANGE + 0.5f32.copysign(*pixel)) as i16;
                }
            }
        }
        is_last
    }
}

/// False for NaN, and for the largest value too, which is what a saturating engine leaves.
fn is_below(value: f32, largest: f32) -> bool {
    value.abs() < largest
}
