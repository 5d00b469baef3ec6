//! What is to be written, and in which format.

use std::{io, path::Path};

use crate::colour::{self, Matrix};
use crate::{Result, refuse, writing};

/// The size and rate of a video.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Spec {
    /// Pixels in a row.
    pub width: usize,
    /// Rows in a frame.
    pub height: usize,
    /// Frames in all.
    pub frames: usize,
    /// Frames a second.
    pub fps: u32,
}

impl Spec {
    pub(crate) fn pixels(&self) -> usize {
        self.width * self.height
    }
}

/// An output format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// H.264 in MP4, 4:2:0, tagged BT.709.
    Mp4,
    /// Uncompressed YUV4MPEG2, 4:2:0, BT.601 as its readers assume.
    Y4m,
    /// A folder of `frame-00000.png`, 8-bit RGB.
    PngFolder,
    /// The F32 tensor `video`, `[1, 3, frames, height, width]`.
    Safetensors,
}

impl Format {
    /// The format that `path`'s ending picks. No ending, or a final slash, is a folder of PNGs.
    ///
    /// # Errors
    /// For any other ending, and for `-`.
    pub fn of(path: &Path) -> Result<Self> {
        let is_folder = path.as_os_str().as_encoded_bytes().ends_with(b"/");
        let ending = path.extension().filter(|_| !is_folder).unwrap_or_default();
        writing(path, || heterovdiff_files::refuse_dash(path))?;
        writing(path, || match ending.to_ascii_lowercase().to_str() {
            Some("mp4") => Ok(Self::Mp4),
            Some("y4m") => Ok(Self::Y4m),
            Some("safetensors") => Ok(Self::Safetensors),
            Some("") => Ok(Self::PngFolder),
            _ => refuse("the name must end in .mp4, .y4m or .safetensors, or in / for PNG frames"),
        })
    }

    /// A frame in the form from which this format is written.
    pub(crate) fn pack(self, frame: &[f32], spec: Spec) -> Vec<u8> {
        match self {
            Self::Mp4 => Matrix::BT709.yuv420(frame, spec),
            // The header cannot name a matrix, and readers assume this one.
            Self::Y4m => Matrix::BT601.yuv420(frame, spec),
            Self::PngFolder => colour::rgb8(frame),
            Self::Safetensors => {
                let values = frame.iter().map(|v| v.clamp(-1.0, 1.0).to_le_bytes());
                Vec::from_iter(values).into_flattened()
            }
        }
    }

    /// The bytes that [`pack`](Self::pack) gives.
    pub(crate) fn packed_len(self, spec: Spec) -> usize {
        match self {
            Self::Mp4 | Self::Y4m => 3 * spec.pixels() / 2,
            Self::PngFolder => 3 * spec.pixels(),
            Self::Safetensors => 3 * spec.pixels() * size_of::<f32>(),
        }
    }

    pub(crate) fn check(self, spec: Spec) -> io::Result<()> {
        let (short, long) = (spec.width.min(spec.height), spec.width.max(spec.height));
        let is_even = short.is_multiple_of(2) && long.is_multiple_of(2);
        if short == 0 || long > 16_384 || !(1..=100_000).contains(&spec.frames) {
            refuse("a video must have 1 to 100000 frames, with sides of 1 to 16384 pixels")
        } else if !(1..=240).contains(&spec.fps) {
            refuse("the rate must be 1 to 240 frames a second")
        } else if matches!(self, Self::Mp4 | Self::Y4m) && !is_even {
            refuse("4:2:0 video needs an even width and height")
        } else if self == Self::Mp4 && (!(16..=2160).contains(&short) || long > 3840) {
            refuse("MP4 frames must lie between 16x16 and 3840x2160; use .y4m")
        } else {
            Ok(())
        }
    }
}
