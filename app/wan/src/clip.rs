//! The size of a video, of its latent and of its token grid.

use heterovdiff_layout::PassInputs;
use heterovdiff_layout::wan::{Sparsity, cube_order};

use crate::{Error, Result, noise};

pub(crate) const LATENT_CHANNELS: usize = 16;
/// Latent values in one token: 2x2 of each channel.
pub(crate) const PATCH_VALUES: usize = 4 * LATENT_CHANNELS;
const PIXELS_PER_TOKEN: usize = 16;
const PIXELS_PER_LATENT: usize = 8;
const FRAMES_PER_LATENT: usize = 4;

/// A size that the model can generate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Clip {
    frames: usize,
    width: usize,
    height: usize,
    /// Only inside the sampler, for sparse attention. Otherwise tokens go row by row.
    is_in_cube_order: bool,
}

impl Clip {
    /// The most frames: the model has 1,024 RoPE positions.
    pub const MAX_FRAMES: usize = 4093;
    /// The greatest width or height.
    pub const MAX_SIDE: usize = 4096;

    /// Checks a size.
    ///
    /// # Errors
    /// Names the nearest sizes that the model can do.
    pub fn new(frames: usize, width: usize, height: usize) -> Result<Self> {
        let side = AllowedSizes {
            first: PIXELS_PER_TOKEN,
            spacing: PIXELS_PER_TOKEN,
            last: Self::MAX_SIDE,
            rule: "a multiple of 16",
        };
        let length = AllowedSizes {
            first: 1,
            spacing: FRAMES_PER_LATENT,
            last: Self::MAX_FRAMES,
            rule: "4n+1",
        };
        let faults = [
            length.fault("frame count", frames),
            side.fault("width", width),
            side.fault("height", height),
        ];
        let faults: Vec<String> = faults.into_iter().flatten().collect();
        if !faults.is_empty() {
            return Err(Error::invalid(faults.join("; ")));
        }
        let clip = Self {
            frames,
            width,
            height,
            is_in_cube_order: false,
        };
        clip.check_tokens()?;
        Ok(clip)
    }

    /// The clip whose latent has `shape`: `[16, frames, rows, columns]`.
    ///
    /// # Errors
    /// If no clip has such a latent.
    pub fn of_latent(shape: [usize; 4]) -> Result<Self> {
        let [LATENT_CHANNELS, frames @ 1..=usize::MAX, rows, columns] = shape else {
            bail!("a latent must be [16, frames, rows, columns], not {shape:?}");
        };
        let later_frames = (frames - 1).saturating_mul(FRAMES_PER_LATENT);
        let [width, height] = [columns, rows].map(|side| side.saturating_mul(PIXELS_PER_LATENT));
        Self::new(later_frames.saturating_add(1), width, height)
    }

    fn check_tokens(self) -> Result<()> {
        let limit = PassInputs::MAX_TOKENS;
        if self.tokens() <= limit {
            return Ok(());
        }
        let [_, rows, columns] = self.grid();
        let most = (limit / (rows * columns) - 1) * FRAMES_PER_LATENT + 1;
        bail!(
            "{self} is {} tokens and the limit is {limit}: the nearest frame count at this size is {most}",
            self.tokens()
        )
    }

    /// Pictures in the video.
    #[must_use]
    pub const fn frames(self) -> usize {
        self.frames
    }

    /// Width in pixels.
    #[must_use]
    pub const fn width(self) -> usize {
        self.width
    }

    /// Height in pixels.
    #[must_use]
    pub const fn height(self) -> usize {
        self.height
    }

    /// Rows of the hidden state.
    #[must_use]
    pub const fn tokens(self) -> usize {
        self.latent_len() / PATCH_VALUES
    }

    /// Channels, frames, rows and columns of the latent.
    #[must_use]
    pub const fn latent_shape(self) -> [usize; 4] {
        [
            LATENT_CHANNELS,
            self.frames / FRAMES_PER_LATENT + 1,
            self.height / PIXELS_PER_LATENT,
            self.width / PIXELS_PER_LATENT,
        ]
    }

    /// Values in the latent.
    #[must_use]
    pub const fn latent_len(self) -> usize {
        let [channels, frames, rows, columns] = self.latent_shape();
        channels * frames * rows * columns
    }

    /// The first latent: `torch.randn` from a CPU generator with this seed. Like PyTorch, it uses
    /// the seed's low 32 bits.
    #[must_use]
    pub fn noise(self, seed: u64) -> Vec<f32> {
        noise::standard_normal(seed, 0, self.latent_len())
    }

    /// What skipping this `share` of its attention comes to. At 0 attention is dense.
    #[doc(hidden)]
    #[must_use]
    pub fn sparsity(self, share: f64) -> Option<Sparsity> {
        (share > 0.0).then(|| Sparsity::new(self.grid(), share))
    }

    /// With its tokens in the order that this `share` of sparsity needs.
    pub(crate) fn ordered_for(self, share: f64) -> Self {
        Self {
            is_in_cube_order: self.sparsity(share).is_some(),
            ..self
        }
    }

    /// Frames, rows and columns of tokens.
    pub(crate) const fn grid(self) -> [usize; 3] {
        let [_, frames, rows, columns] = self.latent_shape();
        [frames, rows / 2, columns / 2]
    }

    /// Each token's frame, row and column, in order.
    pub(crate) fn positions(self) -> Vec<[usize; 3]> {
        let grid @ [_, rows, columns] = self.grid();
        let by_rows = |i| [i / (rows * columns), i / columns % rows, i % columns];
        match self.is_in_cube_order {
            true => cube_order(grid).collect(),
            false => (0..self.tokens()).map(by_rows).collect(),
        }
    }
}

impl std::fmt::Display for Clip {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (width, height, frames) = (self.width, self.height, self.frames);
        write!(f, "{width}x{height} with {frames} frames")
    }
}

/// The evenly spaced values that one dimension may take.
struct AllowedSizes {
    first: usize,
    spacing: usize,
    last: usize,
    rule: &'static str,
}

impl AllowedSizes {
    fn fault(&self, what: &str, value: usize) -> Option<String> {
        let inside = value.clamp(self.first, self.last);
        let below = inside - (inside - self.first) % self.spacing;
        let nearest = if inside != value {
            format!("is {inside}")
        } else if below != value {
            format!("are {below} and {}", below + self.spacing)
        } else {
            return None;
        };
        let Self { rule, last, .. } = self;
        Some(format!(
            "the {what} must be {rule} up to {last}, not {value}: the nearest {nearest}"
        ))
    }
}
