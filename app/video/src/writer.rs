//! The checks that every format shares.

use std::path::{Path, PathBuf};

use crate::{
    Format, Result, Sink, Spec, StagedFile, frames::PngFolder, h264::Mp4, queue::Queue, recipe,
    refuse, tensor::Tensor, writing, y4m::Y4m,
};

/// A video being written. Dropping it before [`finish`](Self::finish) leaves nothing behind.
pub struct VideoWriter {
    path: PathBuf,
    format: Format,
    spec: Spec,
    written: usize,
    sink: Box<dyn Sink>,
}

impl VideoWriter {
    /// Starts a video in the [`Format`] that `path` picks, creating its folder if need be.
    /// Creating a writer and dropping it is a cheap way to check an output before long work.
    ///
    /// # Errors
    /// If the format cannot hold `spec`, or `path` cannot be written.
    pub fn create(path: &Path, spec: Spec) -> Result<Self> {
        Self::start(path, spec, None)
    }

    /// Like [`create`](Self::create), for a video that carries a text, which
    /// [`read_recipe`](crate::read_recipe) returns. It is an MP4's comment, an `iTXt` chunk `recipe`
    /// in each PNG, or the key `recipe` of a safetensors file's metadata. Y4M has room only
    /// for a word of up to 22 ASCII characters, and goes without any other text.
    ///
    /// # Errors
    /// As for [`create`](Self::create), and if the text is longer than 2 MiB.
    pub fn with_recipe(path: &Path, spec: Spec, recipe: &str) -> Result<Self> {
        Self::start(path, spec, Some(recipe))
    }

    fn start(path: &Path, spec: Spec, recipe: Option<&str>) -> Result<Self> {
        let format = Format::of(path)?;
        let sink = writing(path, || {
            format.check(spec)?;
            if recipe.is_some_and(|text| text.len() > recipe::MAX_BYTES) {
                return refuse("the recipe is longer than 2 MiB");
            }
            Ok::<Box<dyn Sink>, _>(match format {
                Format::Mp4 => Box::new(Mp4::new(StagedFile::create(path)?, spec, recipe)?),
                Format::Y4m => Box::new(Y4m::new(StagedFile::create(path)?, spec, recipe)?),
                Format::Safetensors => {
                    Box::new(Tensor::new(StagedFile::create(path)?, spec, recipe)?)
                }
                Format::PngFolder => Box::new(PngFolder::new(path, spec, recipe)?),
            })
        })?;
        Ok(Self {
            path: path.into(),
            format,
            spec,
            written: 0,
            sink,
        })
    }

    /// Leaves encoding and writing to a new thread, for which up to `bytes` of frames may wait. An
    /// error of that thread comes from a later call.
    #[doc(hidden)]
    #[must_use]
    pub fn queued(self, bytes: usize) -> Self {
        let frames = (bytes / self.format.packed_len(self.spec)).min(self.spec.frames);
        let sink = Queue::before(self.sink, frames);
        Self { sink, ..self }
    }

    /// Appends a frame: planar RGB, `[3][height][width]`. Values are clamped to `[-1, 1]`.
    ///
    /// # Errors
    /// If the frame has the wrong size, is one too many or is not finite, or the disk refuses.
    pub fn push(&mut self, frame: &[f32]) -> Result<()> {
        let (index, expected) = (self.written, 3 * self.spec.pixels());
        writing(&self.path, || {
            if index == self.spec.frames {
                refuse(format!("more than {index} frames were given"))
            } else if frame.len() != expected {
                let found = frame.len();
                refuse(format!("frame {index} has {found} values, not {expected}"))
            } else if !frame.iter().fold(true, |all, v| all & v.is_finite()) {
                // That has no early exit, so that it is vectorised.
                refuse(format!("a value in frame {index} is not finite"))
            } else {
                self.sink.push(index, self.format.pack(frame, self.spec))
            }
        })?;
        self.written += 1;
        Ok(())
    }

    /// Puts the video under its name, in place of what was there.
    ///
    /// # Errors
    /// If frames are missing, or the disk refuses.
    pub fn finish(self) -> Result<()> {
        let (written, frames) = (self.written, self.spec.frames);
        writing(&self.path, || {
            if written < frames {
                return refuse(format!("only {written} of {frames} frames were given"));
            }
            self.sink.finish()
        })
    }
}
