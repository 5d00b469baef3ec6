//! Keeps the latent of a video that was denoised but not finished.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use heterovdiff::wan::{self, Clip};

use super::outputs::Outputs;

/// A smaller clip is made again in less time than its latent takes to reach the disk.
const LEAST_TOKENS: usize = 64;

/// Where a latent waits while it is decoded, in case a driver aborts or the system kills the process
/// for its memory. `--save-latent` leaves no need for that.
pub fn safekeeping(outputs: &Outputs<'_>, video: usize, clip: Clip) -> Option<PathBuf> {
    let is_needed = outputs.latent(video).is_none() && clip.tokens() >= LEAST_TOKENS;
    let output = outputs.video(video);
    let name = Path::new(output.file_name()?).with_added_extension("undecoded.safetensors");
    is_needed.then(|| output.with_file_name(name))
}

/// Ends the [`safekeeping`], once the video or the latent has its own name.
pub fn release(outputs: &Outputs<'_>, video: usize, clip: Clip) {
    if let Some(path) = safekeeping(outputs, video, clip) {
        let _ = fs::remove_file(path);
    }
}

/// Saves it where `--save-latent` says, or else beside the video or in the temporary folder, where
/// it replaces no file. Returns what to tell the user.
pub fn keep_latent(
    outputs: &Outputs<'_>,
    video: usize,
    clip: Clip,
    save: impl Fn(&Path) -> wan::Result<()>,
) -> String {
    let output = outputs.video(video);
    let stem = output.file_stem().unwrap_or("video".as_ref());
    let save = |path: PathBuf| save(&path).map(|()| path);
    let saved = match outputs.latent(video).map(save) {
        Some(Ok(path)) => Ok(path),
        _ => save(unused_name(output.with_file_name(stem)))
            .or_else(|_| save(unused_name(env::temp_dir().join(stem)))),
    };
    match saved {
        Ok(path) => {
            release(outputs, video, clip);
            format!(
                "the latent is kept in {}: give it to `heterovdiff decode --latent`",
                path.display()
            )
        }
        Err(cause) => format!("the latent could not be kept: {cause}"),
    }
}

fn unused_name(base: PathBuf) -> PathBuf {
    let numbered = (2..).map(|number| format!("{number}.latent.safetensors"));
    let endings = ["latent.safetensors".to_owned()]
        .into_iter()
        .chain(numbered);
    let mut names = endings.map(|ending| base.with_added_extension(ending));
    names.find(|path| !path.exists()).unwrap_or_default()
}
