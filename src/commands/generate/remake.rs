//! `--recipe`: makes a video again from what its file says.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use heterovdiff::{Placement, host::Engine, wan::Seed};

use super::{Args, args::Cut};
use crate::cli::{
    engines::DecodeOn,
    output::ends_in,
    recipe::{Prompt, Recipe, Start, Stored},
};

pub struct Original {
    path: PathBuf,
    pub recipe: Recipe,
}

impl Original {
    pub fn read(path: &Path) -> Result<Self> {
        let name = path.display();
        let recipe = match Stored::read(path)? {
            Some(Stored::Video(recipe)) => *recipe,
            Some(Stored::Joined(_)) => bail!("{name} holds several videos: name one's own file"),
            Some(Stored::Prompts(_)) => bail!("{name} holds encoded prompts: give it to --embeds"),
            Some(Stored::Stamp { .. }) => bail!("{name} has no recipe: Y4M has no room for one"),
            None => bail!("{name} has no recipe"),
        };
        let path = path.into();
        Ok(Self { path, recipe })
    }

    /// Sets the flags that it was made with.
    pub fn fill(&self, args: &mut Args) -> Result<()> {
        let (recipe, name, request) = (&self.recipe, self.path.display(), &mut args.request);
        let text = |prompt: &Prompt| prompt.text().map(String::from);
        request.prompts.negative_prompt = recipe.negative_prompt.as_ref().and_then(text);
        if request.embeds.is_none() {
            let mut prompts = [&recipe.prompt].into_iter().chain(&recipe.negative_prompt);
            ensure!(
                prompts.all(|prompt| prompt.text().is_some()),
                "{name} was made from embeddings that had no text: give them with --embeds"
            );
            request.prompts.prompt.extend(text(&recipe.prompt));
        }
        match recipe.start {
            Start::Seed(seed) => request.seed = Seed::Fixed(seed),
            Start::Noise(_) => ensure!(
                request.noise.is_some(),
                "{name} was made from a file of noise: give it with --noise"
            ),
        }
        request.seed = recipe.sampling.seed.map_or(request.seed, Seed::Fixed);
        [request.frames, request.width, request.height] =
            [recipe.frames, recipe.width, recipe.height].map(Some);
        request.steps = (&recipe.sampling).into();
        if let Some(decoding) = recipe.decoding {
            request.fps = decoding.fps;
            request.decoding.memory = request.decoding.memory.or(decoding.memory);
        }
        let on_npu = recipe.decoding.filter(|used| used.engine == Engine::Npu);
        if recipe.engines.contains_key(&Engine::Npu) {
            request.engines.npu.precision = recipe.npu_precision;
        } else if let Some(decoding) = on_npu {
            request.engines.npu.precision = decoding.npu_precision;
        }
        request.engines.gpu.static_scales = recipe.static_scales;
        request.engines.gpu.float_blocks = recipe.float_blocks.iter().copied().collect();
        self.fill_engines(args);
        self.fill_loras(args)
    }

    /// Engines that the user has chosen come first, since the original's may be out of reach.
    fn fill_engines(&self, args: &mut Args) {
        let (recipe, request) = (&self.recipe, &mut args.request);
        if request.schedule != Placement::Pipeline || request.cut.0.is_some() {
            return;
        }
        (request.schedule, request.cut) = match Vec::from_iter(recipe.engines.keys())[..] {
            [Engine::Cpu] => (Placement::Fp32, Cut(None)),
            [Engine::Npu] => (Placement::Npu, Cut(None)),
            [Engine::Gpu] => (Placement::Gpu, Cut(None)),
            _ => (Placement::Pipeline, Cut(Some(recipe.cut))),
        };
        if let (DecodeOn::Auto, Some(decoding)) = (request.decode_on, recipe.decoding) {
            request.decode_on = decoding.engine.into();
        }
    }

    fn fill_loras(&self, args: &mut Args) -> Result<()> {
        let flags = &mut args.model.parts.lora;
        let is_artifact = self.recipe.is_artifact;
        // An artifact in place of its checkpoint is refused as another model.
        if !flags.is_empty() || (!is_artifact && ends_in(&args.model.model, "hvd")) {
            return Ok(());
        }
        for lora in (self.recipe.loras.iter()).filter(|lora| lora.added || !is_artifact) {
            let (file, strength) = (Path::new(&lora.name), lora.strength);
            // The recipe may be a stranger's, so it leads to no other folder and no download.
            ensure!(
                file.file_name() == Some(file.as_os_str()) && file.exists(),
                "{} was made with the LoRA {file:?}, which is not in this folder: give each of its \
                 LoRAs, as in --lora PATH:{strength}",
                self.path.display()
            );
            flags.push(format!("{}:{strength}", lora.name).into());
        }
        Ok(())
    }

    /// Whether an engine decoded it with 8 bits in every layer, whatever `convert` would now choose.
    pub fn had_plain_int8_decoder(&self) -> bool {
        (self.recipe.decoding).is_some_and(|used| used.engine != Engine::Cpu && !used.refined)
    }

    /// Refuses to make another video than the original.
    pub fn check(&self, asked: &Recipe) -> Result<()> {
        let Some(what) = self.comparable(asked).difference(&self.recipe) else {
            return Ok(());
        };
        bail!(
            "{} was made with another {what}; `heterovdiff inspect` prints its recipe",
            self.path.display()
        )
    }

    /// A warning if only the request was the same.
    pub fn doubt(&self, made: &Recipe) -> Option<String> {
        (self.comparable(made) != self.recipe).then(|| {
            format!(
                "{} was made on other engines, at another precision, in other bands or by another \
                 release, so the new video may round differently",
                self.path.display()
            )
        })
    }

    /// `recipe` without what a latent leaves open, if the original is one.
    fn comparable(&self, recipe: &Recipe) -> Recipe {
        recipe.decoded(self.recipe.decoding.and(recipe.decoding))
    }
}
