//! The names of the files. They come from the flags and a number, never from a prompt.

use std::{
    collections::HashMap,
    path::{self, Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use heterovdiff::{decoding, wan::Clip};
use heterovdiff_files::refuse_dash;
use heterovdiff_video::{Format, Spec, VideoWriter, check_writable, frame_name, is_frame};

use super::Request;
use crate::cli::{
    output,
    overwrite::{self, ModelFiles, identity},
};

pub struct Outputs<'a> {
    request: &'a Request,
    format: Format,
    count: usize,
    pub spec: Spec,
}

impl<'a> Outputs<'a> {
    pub fn new(request: &'a Request, clip: Clip, count: usize) -> Result<Self> {
        Ok(Self {
            request,
            format: Format::of(&request.output)?,
            count,
            spec: decoding::spec(clip, request.fps),
        })
    }

    pub fn video(&self, video: usize) -> PathBuf {
        match self.format {
            Format::PngFolder if self.count > 1 => {
                self.request.output.join(format!("{:04}/", video + 1))
            }
            _ => self.numbered(&self.request.output, video),
        }
    }

    pub fn latent(&self, video: usize) -> Option<PathBuf> {
        Some(self.numbered(self.request.save_latent.as_ref()?, video))
    }

    pub fn preview(&self, video: usize) -> PathBuf {
        self.video(video).with_extension("preview.mp4")
    }

    fn numbered(&self, path: &Path, video: usize) -> PathBuf {
        match self.count {
            1 => path.into(),
            _ => output::numbered(path, video),
        }
    }

    /// The first video and its latent, as they were named when the list had only one prompt, or
    /// more than one.
    pub fn renamed(&self) -> Option<(PathBuf, Option<PathBuf>)> {
        let count = match (self.count, self.format) {
            // The numbered folders are inside this one.
            (1, Format::PngFolder) => return None,
            (1, _) => 2,
            _ => 1,
        };
        let other = Self { count, ..*self };
        Some((other.video(0), other.latent(0)))
    }

    /// Whether there is a video at `path`. A folder may still lack frames before its last.
    pub fn exists(&self, path: &Path) -> bool {
        match self.format {
            Format::PngFolder => path.join(frame_name(self.spec.frames - 1)).is_file(),
            _ => path.is_file(),
        }
    }

    /// The folder that holds the videos.
    pub fn folder(&self) -> Result<PathBuf> {
        let first = path::absolute(self.video(0))?;
        Ok(first.parent().unwrap_or(&first).into())
    }

    /// Finds out, before any work, that each file can be written and replaces no other, and claims
    /// them all, so that a video and its latent are of one run.
    pub fn check(&self, videos: &[usize], model_files: &[PathBuf]) -> Result<()> {
        let request = self.request;
        self.check_latent_is_outside()?;
        let inputs = [
            &request.embeds,
            &request.recipe,
            &request.noise,
            &request.prompts.prompts,
            &request.preview,
            &request.decoding.taehv,
        ];
        let inputs = inputs
            .into_iter()
            .flatten()
            .chain(model_files)
            .filter(|path| !path.is_dir())
            .map(|path| (identity(path), "an input"));
        let mut taken: HashMap<_, _> = inputs.collect();
        let mut parts = model_files.to_vec();
        parts.extend(
            [&request.preview, &request.decoding.taehv]
                .into_iter()
                .flatten()
                .cloned(),
        );
        let parts = ModelFiles::new(&parts);
        let mut claim = |path: &Path, role| match taken.insert(identity(path), role) {
            Some(other) => bail!("{} cannot be both {other} and {role}", path.display()),
            None => parts.spare(path).and_then(|()| overwrite::claim(path)),
        };
        for (path, role) in [
            (&request.report, "the report"),
            (&request.trace, "the trace"),
        ] {
            if let Some(path) = path {
                self.check_is_no_frame(path, role)?;
                check_writable(path)?;
                claim(path, role)?;
            }
        }
        if let Some(latent) = &request.save_latent {
            refuse_dash(latent).context("--save-latent")?;
        }
        if self.format == Format::PngFolder && self.count > 1 {
            // Against a run of one prompt, whose frames would go beside these folders.
            overwrite::claim(&request.output)?;
        }
        for &video in videos {
            let path = self.video(video);
            // A new name beside the first is as writable as that; an old one may be anything.
            if video == videos[0] || path.exists() {
                drop(VideoWriter::create(&path, self.spec)?);
            }
            claim(&path, "a video")?;
            let preview = request.preview.as_ref().map(|_| self.preview(video));
            for (path, role) in [(self.latent(video), "a latent"), (preview, "a preview")] {
                let Some(path) = path else { continue };
                if video == videos[0] || path.exists() {
                    check_writable(&path)?;
                }
                claim(&path, role)?;
            }
        }
        Ok(())
    }

    /// Any frame's name, since a folder with one too many no longer reads as a video.
    fn check_is_no_frame(&self, path: &Path, role: &str) -> Result<()> {
        let real = identity(path);
        let is_frame_of = |video| {
            let inside = real.strip_prefix(identity(&self.video(video)));
            inside.is_ok_and(|inside| inside.iter().next().is_some_and(is_frame))
        };
        ensure!(
            self.format != Format::PngFolder || !(0..self.count).any(is_frame_of),
            "{} cannot be both a frame and {role}",
            path.display()
        );
        Ok(())
    }

    /// The latent is saved first, and a folder that holds it could then not be replaced.
    fn check_latent_is_outside(&self) -> Result<()> {
        let (folder, Some(latent)) = (self.video(0), self.latent(0)) else {
            return Ok(());
        };
        ensure!(
            self.format != Format::PngFolder || !identity(&latent).starts_with(identity(&folder)),
            "{} is for the frames alone: save the latent beside it",
            folder.display()
        );
        Ok(())
    }
}
