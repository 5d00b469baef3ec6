//! A folder of PNG frames.

use std::{
    ffi::OsString,
    fs,
    io::{self, Read},
    path::{Path, PathBuf},
};

use heterovdiff_files::open_regular;

use crate::{Sink, Spec, StagedFile, pictures, recipe::damaged, refuse};

fn frame_name(index: usize) -> String {
    format!("frame-{index:05}.png")
}

fn is_frame(name: &str) -> bool {
    let number = name
        .strip_prefix("frame-")
        .and_then(|rest| rest.strip_suffix(".png"));
    number.is_some_and(|number| number.parse::<u32>().is_ok())
}

/// The frames of the video in `folder`, in order.
fn whole_video(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut count = 0;
    for entry in fs::read_dir(folder)? {
        count += usize::from(entry?.file_name().to_str().is_some_and(is_frame));
    }
    let frames = (0..count.max(1)).map(|index| match folder.join(frame_name(index)) {
        frame if frame.exists() => Ok(frame),
        _ => damaged(format!("it has no {}", frame_name(index))),
    });
    frames.collect()
}

pub(crate) fn read_recipe(folder: &Path) -> io::Result<Option<String>> {
    let frames = whole_video(folder)?;
    let recipe = pictures::read_recipe(&frames[0])?;
    for frame in &frames[1..] {
        if pictures::read_recipe(frame)? != recipe {
            return damaged("its frames are of different videos");
        }
    }
    Ok(recipe)
}

pub(crate) fn copy(from: &Path, to: &Path) -> io::Result<()> {
    let frames = whole_video(from)?;
    let copy = StagedFrames::new(to)?;
    for (index, frame) in frames.iter().enumerate() {
        copy.add(index, open_regular(frame)?)?;
    }
    copy.commit()
}

pub(crate) struct PngFolder {
    frames: StagedFrames,
    spec: Spec,
    recipe: Option<String>,
}

impl PngFolder {
    pub(crate) fn new(path: &Path, spec: Spec, recipe: Option<&str>) -> io::Result<Self> {
        Ok(Self {
            frames: StagedFrames::new(path)?,
            spec,
            recipe: recipe.map(Into::into),
        })
    }
}

impl Sink for PngFolder {
    fn push(&mut self, index: usize, frame: &[f32]) -> io::Result<()> {
        let Spec { width, height, .. } = self.spec;
        let bytes = pictures::encode(width, height, frame, self.recipe.as_deref())?;
        self.frames.add(index, &bytes[..])
    }

    fn finish(self: Box<Self>) -> io::Result<()> {
        self.frames.commit()
    }
}

/// Frames gather in a hidden folder, which then takes the target's name.
struct StagedFrames {
    staging: PathBuf,
    target: PathBuf,
}

impl StagedFrames {
    fn new(path: &Path) -> io::Result<Self> {
        let (folder, target) = heterovdiff_files::resolve(path)?;
        old_frames(&target)?;
        // A fixed name, so that the next run clears what a killed one left.
        let mut name = OsString::from(".");
        name.push(target.file_name().unwrap_or_default());
        name.push(".partial");
        let staging = folder.join(name);
        remove_frames(&staging)?;
        fs::create_dir_all(&staging)?;
        Ok(Self { staging, target })
    }
}

/// The frames in `folder`. Anything else there is the user's, and must not be replaced.
fn old_frames(folder: &Path) -> io::Result<Vec<PathBuf>> {
    if !folder.exists() {
        return Ok(Vec::new());
    }
    let is_ours = |name: &str| is_frame(name) || name.starts_with(".heterovdiff-");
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

impl StagedFrames {
    fn add(&self, index: usize, mut png: impl Read) -> io::Result<()> {
        let mut file = StagedFile::create(&self.staging.join(frame_name(index)))?;
        io::copy(&mut png, &mut file)?;
        file.commit()
    }

    fn commit(self) -> io::Result<()> {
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

impl Drop for StagedFrames {
    fn drop(&mut self) {
        let _ = remove_frames(&self.staging).and_then(|()| fs::remove_dir(&self.staging));
    }
}
