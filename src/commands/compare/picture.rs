//! The side-by-side picture: evenly spaced frames, a row for each path.

use std::fmt;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use heterovdiff::wan::Clip;
use heterovdiff_video::write_png;

use crate::cli::{output::ends_in, overwrite::check_output};

const MAX_COLUMNS: usize = 5;

pub struct Picture {
    file: PathBuf,
    paths: Vec<&'static str>,
    /// Red, green and blue.
    planes: [Vec<f32>; 3],
}

fn columns(clip: Clip) -> usize {
    clip.frames().min(MAX_COLUMNS)
}

impl Picture {
    pub fn new(file: PathBuf, inputs: &[PathBuf]) -> Result<Self> {
        ensure!(ends_in(&file, "png"), "{} must end in .png", file.display());
        check_output(&file, inputs)?;
        Ok(Self {
            file,
            paths: Vec::new(),
            planes: Default::default(),
        })
    }

    /// `video` is `[frame][3][height][width]`.
    pub fn add_row(&mut self, path: &'static str, clip: Clip, video: &[f32]) {
        let (width, height) = (clip.width(), clip.height());
        let spacing = (clip.frames() - 1) / (MAX_COLUMNS - 1);
        for (channel, plane) in self.planes.iter_mut().enumerate() {
            for y in 0..height {
                for frame in (0..columns(clip)).map(|column| column * spacing) {
                    plane.extend(&video[((frame * 3 + channel) * height + y) * width..][..width]);
                }
            }
        }
        self.paths.push(path);
    }

    pub fn write(&self, clip: Clip) -> Result<()> {
        let width = columns(clip) * clip.width();
        let height = self.paths.len() * clip.height();
        Ok(write_png(&self.file, width, height, &self.planes.concat())?)
    }
}

impl fmt::Display for Picture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} shows, from the top: {}",
            self.file.display(),
            self.paths.join(", ")
        )
    }
}
