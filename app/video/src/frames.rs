//! A folder of PNG frames.

use std::{
    ffi::OsStr,
    fs, io,
    path::{Path, PathBuf},
};

use heterovdiff_files::{StagedFolder, open_regular};

use crate::{Sink, Spec, pictures, recipe::damaged};

/// The file of a frame in a folder of them.
#[doc(hidden)]
pub fn frame_name(index: usize) -> String {
    format!("frame-{index:05}.png")
}

/// Whether a file of this name in a folder of frames counts as one.
#[doc(hidden)]
pub fn is_frame(name: &OsStr) -> bool {
    let number = (name.to_str()).and_then(|name| name.strip_prefix("frame-")?.strip_suffix(".png"));
    number.is_some_and(|number| number.parse::<u32>().is_ok())
}

/// The frames of the video in `folder`, in order.
fn whole_video(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut count = 0;
    for entry in fs::read_dir(folder)? {
        count += usize::from(is_frame(&entry?.file_name()));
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
    let copy = StagedFolder::create(to, is_frame)?;
    for (index, frame) in frames.iter().enumerate() {
        copy.add(&frame_name(index), open_regular(frame)?)?;
    }
    copy.commit()
}

pub(crate) struct PngFolder {
    frames: StagedFolder,
    spec: Spec,
    recipe: Option<String>,
}

impl PngFolder {
    pub(crate) fn new(path: &Path, spec: Spec, recipe: Option<&str>) -> io::Result<Self> {
        Ok(Self {
            frames: StagedFolder::create(path, is_frame)?,
            spec,
            recipe: recipe.map(Into::into),
        })
    }
}

impl Sink for PngFolder {
    fn push(&mut self, index: usize, frame: Vec<u8>) -> io::Result<()> {
        let Spec { width, height, .. } = self.spec;
        let bytes = pictures::encode(width, height, &frame, self.recipe.as_deref())?;
        self.frames.add(&frame_name(index), &bytes[..])
    }

    fn finish(self: Box<Self>) -> io::Result<()> {
        self.frames.commit()
    }
}
