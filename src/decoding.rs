//! Latent to frames on any engine, within a memory limit; and previews, which are video files.

use std::path::Path;

#[doc(inline)]
pub use heterovdiff_pipeline::decoding::{FPS, Options, VideoDecoder};
use heterovdiff_video::{Spec, VideoWriter};

use crate::host::{Error, Monitor, Result};
use crate::wan::{Clip, decoder::Decoder};

/// The video of `clip`.
#[doc(hidden)]
#[must_use]
pub fn spec(clip: Clip, fps: u32) -> Spec {
    Spec {
        width: clip.width(),
        height: clip.height(),
        frames: clip.frames(),
        fps,
    }
}

/// A quick look at a latent, by TAEHV on the CPU.
#[derive(Debug)]
pub struct Preview(VideoDecoder, Clip);

impl Preview {
    /// Opens TAEHV for clips of this size, in at most `memory` bytes if that is given.
    ///
    /// # Errors
    /// If the file is not a sound decoder for Wan2.1, or needs more memory.
    pub fn open(taehv: impl AsRef<Path>, clip: Clip, memory: Option<u64>) -> Result<Self> {
        let decoder = Decoder::open(taehv).map_err(Error::caller)?;
        let decoder = VideoDecoder::of(decoder, clip, memory);
        decoder.rehearse(None).map(|()| Self(decoder, clip))
    }

    /// Writes the video of `latent`.
    ///
    /// # Errors
    /// If the latent is not finite, the file cannot be written, or `monitor` cancels.
    pub fn write(
        &self,
        latent: &[f32],
        path: &Path,
        fps: u32,
        monitor: &dyn Monitor,
    ) -> Result<()> {
        let video = VideoWriter::create(path, spec(self.1, fps)).map_err(Error::caller)?;
        self.write_to(video, latent, monitor)
    }

    /// TAEHV.
    #[doc(hidden)]
    #[must_use]
    pub fn decoder(&self) -> &VideoDecoder {
        &self.0
    }

    /// Like [`write`](Self::write), to a video that the caller has started.
    #[doc(hidden)]
    pub fn write_to(
        &self,
        mut video: VideoWriter,
        latent: &[f32],
        monitor: &dyn Monitor,
    ) -> Result<()> {
        let mut push = |frame: &[f32]| video.push(frame).map_err(Error::caller);
        self.0
            .decode(None, latent, monitor, &mut push, &mut |_| {})?;
        video.finish().map_err(Error::caller)
    }
}
