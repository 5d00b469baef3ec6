//! PNG pictures, and a folder of them.

use std::{
    ffi::OsString,
    fs, io,
    path::{Path, PathBuf},
};

use crate::{Result, Sink, Spec, StagedFile, colour, refuse, writing};

/// Writes one picture, planar RGB `[3][height][width]` in `[-1, 1]`, whole or not at all.
///
/// # Errors
/// If the size does not match, or the file cannot be written.
pub fn write_png(path: &Path, width: usize, height: usize, picture: &[f32]) -> Result<()> {
    writing(path, || save(path, width, height, picture))
}

fn save(path: &Path, width: usize, height: usize, picture: &[f32]) -> io::Result<()> {
    let side = |pixels| u32::try_from(pixels).map_err(io::Error::other);
    let mut bytes = Vec::new();
    let mut encoder = png::Encoder::new(&mut bytes, side(width)?, side(height)?);
    encoder.set_color(png::ColorType::Rgb);
    let mut writer = encoder.write_header()?;
    writer.write_image_data(&colour::rgb8(picture))?;
    writer.finish()?;
    StagedFile::write_whole(path, &bytes)
}

/// Frames gather in a hidden folder, which then takes the target's name.
pub(crate) struct PngFolder {
    staging: PathBuf,
    target: PathBuf,
    spec: Spec,
}

impl PngFolder {
    pub(crate) fn new(path: &Path, spec: Spec) -> io::Result<Self> {
        let (folder, target) = heterovdiff_files::resolve(path)?;
        old_frames(&target)?;
        // A fixed name, so that the next run clears what a killed one left.
        let mut name = OsString::from(".");
        name.push(target.file_name().unwrap_or_default());
        name.push(".partial");
        let staging = folder.join(name);
        remove_frames(&staging)?;
        fs::create_dir_all(&staging)?;
        Ok(Self {
            staging,
            target,
            spec,
        })
    }
}

/// The frames in `folder`. Anything else there is the user's, and must not be replaced.
fn old_frames(folder: &Path) -> io::Result<Vec<PathBuf>> {
    if !folder.exists() {
        return Ok(Vec::new());
    }
    let is_ours = |name: &str| {
        let number = name
            .strip_prefix("frame-")
            .and_then(|rest| rest.strip_suffix(".png"));
        number.is_some_and(|number| number.parse::<u32>().is_ok())
            || name.starts_with(".heterovdiff-")
    };
    fs::read_dir(folder)?
        .map(|entry| match entry? {
            entry if entry.file_name().to_str().is_some_and(is_ours) => Ok(entry.path()),
            _ => refuse("the folder holds other files; name a new one, or a file such as NAME.mp4"),
        })
        .collect()
}

fn remove_frames(folder: &Path) -> io::Result<()> {
    old_frames(folder)?.iter().try_for_each(fs::remove_file)
}

impl Sink for PngFolder {
    fn push(&mut self, index: usize, frame: &[f32]) -> io::Result<()> {
        let path = self.staging.join(format!("frame-{index:05}.png"));
        save(&path, self.spec.width, self.spec.height, frame)
    }

    fn finish(self: Box<Self>) -> io::Result<()> {
        use rustix::fs::{CWD, RenameFlags, renameat_with};

        if !old_frames(&self.target)?.is_empty() {
            // After an exchange the old frames are in the staging folder, which the drop removes.
            if renameat_with(CWD, &self.staging, CWD, &self.target, RenameFlags::EXCHANGE).is_ok() {
                return Ok(());
            }
            remove_frames(&self.target)?;
        }
        fs::rename(&self.staging, &self.target)
    }
}

impl Drop for PngFolder {
    fn drop(&mut self) {
        let _ = remove_frames(&self.staging).and_then(|()| fs::remove_dir(&self.staging));
    }
}
