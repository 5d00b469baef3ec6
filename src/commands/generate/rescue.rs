//! Keeps the latent of a video that was denoised but not finished.

use std::{
    env,
    path::{Path, PathBuf},
};

use heterovdiff::wan;

use super::outputs::Outputs;

/// Saves it where `--save-latent` says, or else beside the video or in the temporary folder, where
/// it replaces no file. Returns what to tell the user.
pub fn keep_latent(
    outputs: &Outputs<'_>,
    video: usize,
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
        Ok(path) => format!(
            "the latent is kept in {}: give it to `heterovdiff decode --latent`",
            path.display()
        ),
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
