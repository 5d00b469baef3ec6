//! What the stream reads for each video, and the files that it writes.

use std::{
    collections::BTreeMap,
    path::Path,
    sync::{Mutex, MutexGuard, PoisonError},
};

use heterovdiff::{
    Denoised, Setup, Videos,
    decoding::Preview,
    host,
    wan::{self, Embeddings},
};
use heterovdiff_video::VideoWriter;

use super::{Files, encoded::Encoded, recipes::Recipes, remake::Original, rescue::Rescue};
use crate::cli::{interrupt::Interruptible, recipe::Recipe};

pub struct RequestedVideos<'a> {
    pub files: &'a Files<'a>,
    pub recipes: &'a Recipes,
    pub setup: &'a Setup,
    pub original: Option<Original>,
    pub encoded: Encoded<'a>,
    pub preview: Option<Preview>,
    pub unwritten: Mutex<BTreeMap<usize, Unwritten>>,
}

/// A video that has all its frames, some of which may still wait to be encoded.
pub struct Unwritten {
    writer: VideoWriter,
    doubt: Option<String>,
}

impl RequestedVideos<'_> {
    fn unwritten(&self) -> MutexGuard<'_, BTreeMap<usize, Unwritten>> {
        (self.unwritten.lock()).unwrap_or_else(PoisonError::into_inner)
    }

    /// That of the latent at `place` in the stream.
    pub fn recipe(&self, place: usize, cut: usize) -> Recipe {
        let asked = self.recipes.asked(self.files, self.files.videos[place]);
        asked.denoised(self.setup, cut)
    }

    pub fn save_latent(&self, path: &Path, latent: &[f32], recipe: &Recipe) -> wan::Result<()> {
        let recipe = self.files.request.carried.text(recipe);
        wan::write_latent_with_recipe(path, "latent", self.files.clip, latent, recipe.as_deref())
    }

    fn write_preview(&self, video: usize, latent: &[f32], recipe: &Recipe) -> host::Result<()> {
        let Some((preview, decoding)) = self.preview.as_ref().zip(self.recipes.preview) else {
            return Ok(());
        };
        let (outputs, carried) = (&self.files.outputs, &self.files.request.carried);
        let recipes = [recipe.decoded(decoding.on(host::Engine::Cpu))];
        let writer = carried.writer(&outputs.preview(video), outputs.spec, &recipes);
        preview.write_to(writer.map_err(host::Error::caller)?, latent, &Interruptible)
    }
}

impl Videos for RequestedVideos<'_> {
    fn count(&self) -> usize {
        self.files.videos.len()
    }

    fn prompt(&self, place: usize) -> host::Result<Embeddings> {
        self.encoded.read(place).map_err(host::Error::caller)
    }

    fn negative(&self, place: usize) -> host::Result<Option<Embeddings>> {
        self.encoded
            .read_negative(place)
            .map_err(host::Error::caller)
    }

    fn seed(&self, place: usize) -> u64 {
        self.files.noise.seeds.of(self.files.videos[place])
    }

    fn noise(&self, place: usize) -> host::Result<Vec<f32>> {
        let files = self.files;
        Ok(files.noise.of(files.videos[place], files.clip))
    }

    fn finish(&self, place: usize, denoised: Denoised<'_>) -> host::Result<()> {
        let (outputs, video) = (&self.files.outputs, self.files.videos[place]);
        let recipe = self.recipe(place, denoised.cut());
        let save = |path: &Path| self.save_latent(path, denoised.latent(), &recipe);
        if let Some(path) = outputs.latent(video) {
            save(&path).map_err(host::Error::caller)?;
        }
        Rescue::of(outputs, video).hold(self.files.clip, save);
        match self.write_preview(video, denoised.latent(), &recipe) {
            outcome @ (Ok(()) | Err(host::Error::Cancelled)) => outcome?,
            Err(error) => eprintln!("warning: there is no preview: {error}"),
        }
        let recipe = recipe.decoded(self.recipes.decoding.on(denoised.engine()));
        let doubt = self
            .original
            .as_ref()
            .and_then(|video| video.doubt(&recipe));
        let carried = &self.files.request.carried;
        let writer = carried.writer(&outputs.video(video), outputs.spec, &[recipe]);
        let writer = writer.map_err(host::Error::caller)?;
        let mut writer = writer.queued(denoised.queue_bytes());
        denoised.decode_in_background(|frame| writer.push(frame).map_err(host::Error::caller))?;
        self.unwritten().insert(place, Unwritten { writer, doubt });
        Ok(())
    }

    fn works_in_background(&self) -> bool {
        true
    }

    fn complete(&self, place: usize) -> host::Result<()> {
        let unwritten = self.unwritten().remove(&place);
        let Unwritten { writer, doubt } = unwritten.expect("the video was decoded");
        writer.finish().map_err(host::Error::caller)?;
        Rescue::of(&self.files.outputs, self.files.videos[place]).release();
        if let Some(doubt) = doubt {
            eprintln!("warning: {doubt}");
        }
        Ok(())
    }
}
