//! Keeps the latent of a video that was denoised but not finished.

use std::{
    env, fs,
    path::{self, Path, PathBuf},
};

use heterovdiff::wan::{self, Clip};

use super::outputs::Outputs;

/// A smaller clip is made again in less time than its latent takes to reach the disk.
const LEAST_TOKENS: usize = 64;

/// The places for one video's latent.
pub struct Rescue {
    output: PathBuf,
    /// `--save-latent`.
    asked: Option<PathBuf>,
    /// Where it waits while it is decoded, in case a driver aborts or the system kills the process.
    safekeeping: PathBuf,
}

impl Rescue {
    pub fn of(outputs: &Outputs<'_>, video: usize) -> Self {
        let mut output = outputs.video(video);
        if output.file_name().is_none() {
            output = path::absolute(&output).unwrap_or(output);
        }
        Self {
            safekeeping: output.with_added_extension("undecoded.safetensors"),
            asked: outputs.latent(video),
            output,
        }
    }

    /// Gives what a killed run left a name that no run replaces. Returns what to tell the user.
    pub fn recover(&self) -> Option<String> {
        self.promote().map(|path| advice(&path))
    }

    /// Before the decode. The video may yet be written where this cannot.
    pub fn hold(&self, clip: Clip, save: impl Fn(&Path) -> wan::Result<()>) {
        if self.asked.is_none() && clip.tokens() >= LEAST_TOKENS {
            let _ = save(&self.safekeeping);
        }
    }

    /// Once the video is whole.
    pub fn release(&self) {
        let _ = fs::remove_file(&self.safekeeping);
    }

    /// After a failure: keeps it where `--save-latent` says, or else beside the video or in the
    /// temporary folder, where it replaces no file. Returns what to tell the user.
    pub fn keep(&self, save: impl Fn(&Path) -> wan::Result<()>) -> String {
        let save = |path: PathBuf| save(&path).map(|()| path);
        let asked = self.asked.clone().and_then(|path| save(path).ok());
        // A full disk has no room for a second copy.
        let saved = asked.or_else(|| self.promote()).map(Ok).unwrap_or_else(|| {
            save(unused_name(self.output.with_file_name(self.stem())))
                .or_else(|_| save(unused_name(env::temp_dir().join(self.stem()))))
        });
        match saved {
            Ok(path) => advice(&path),
            Err(cause) => format!("the latent could not be kept: {cause}"),
        }
    }

    fn promote(&self) -> Option<PathBuf> {
        let path = unused_name(self.output.with_file_name(self.stem()));
        fs::rename(&self.safekeeping, &path).ok().map(|()| path)
    }

    fn stem(&self) -> &Path {
        self.output.file_stem().unwrap_or("video".as_ref()).as_ref()
    }
}

fn advice(path: &Path) -> String {
    let path = path.display();
    format!("the latent is kept in {path}: give it to `heterovdiff decode --latent`")
}

fn unused_name(base: PathBuf) -> PathBuf {
    let numbered = (2..).map(|number| format!("{number}.latent.safetensors"));
    let endings = ["latent.safetensors".to_owned()]
        .into_iter()
        .chain(numbered);
    let mut names = endings.map(|ending| base.with_added_extension(ending));
    names.find(|path| !path.exists()).unwrap_or_default()
}
