//! Chooses the fewest bands that fit a memory limit.

use alloc::vec::Vec;

use super::arena::BankAllocator;
use super::unroll::{Action, Unroller};
use crate::decoder::{DecodeError, Format, MAX_SIDE, Program, Step};
use crate::message::Decode;

/// Thinner bands would be nearly all halo, and save next to nothing.
const THINNEST_BAND: usize = 8;
/// A DSP is reported to align large mappings, and so to fit more of them if they are this short.
const SHORT_BANK_BYTES: usize = 256 << 20;
const MAX_LATENT_FRAMES: usize = 4096;
/// The limit where the user gives none, for clips up to [`USUAL_LATENT`].
const USUAL_MEMORY: u64 = 1280 << 20;
/// Attention's scores and the products' packed operands, as so many of the widest values at the
/// latent's size. Sixteen threads were measured to keep twelve.
const CPU_SCRATCH_VALUES: u64 = 14;
/// 49 frames of 832x480.
const USUAL_LATENT: [usize; 3] = [13, 60, 104];

/// Every step that decodes a latent of one shape in one format. Making it allocates no frame.
#[derive(Clone, Debug)]
pub struct Plan {
    pub(super) program: Program,
    pub(super) latent: [usize; 3],
    pub(super) actions: Vec<Action>,
    format: Format,
    band_rows: usize,
    banks: Vec<usize>,
}

impl Plan {
    /// Plans a latent of `[frames, height, width]` in 1.25 GiB, up to 49 frames of 832x480. Larger
    /// frames get more in proportion, except in the NPU's format, since its address space is small.
    /// A longer clip keeps the bands, so only what is stored for each frame grows. A clip that needs
    /// more gets the least that will do.
    ///
    /// # Errors
    /// If the shape is empty or huge.
    pub fn new(program: &Program, latent: [usize; 3], format: Format) -> Result<Self, DecodeError> {
        checked_video_shape(program, latent)?;
        let [frames, height, width] = latent;
        let usual_pixels = (USUAL_LATENT[1] * USUAL_LATENT[2]) as u64;
        let memory = match format {
            Format::HalfTiles => USUAL_MEMORY,
            _ => USUAL_MEMORY * usual_pixels.max((height * width) as u64) / usual_pixels,
        };
        let start = [frames.min(USUAL_LATENT[0]), height, width];
        let plan = match Self::within(program, start, format, memory) {
            Err(DecodeError::Memory { needed, .. }) => Self::within(program, start, format, needed),
            other => other,
        }?;
        if start == latent {
            return Ok(plan);
        }
        Self::with_band_rows(program, latent, format, plan.band_rows)
    }

    /// Plans as few bands as keep [`memory`](Self::memory) within `limit` bytes. It tries every count
    /// up to 12, and then counts that grow by a third.
    ///
    /// # Errors
    /// If the shape is empty or huge, or nothing fits: that error says how much would.
    pub fn within(
        program: &Program,
        latent: [usize; 3],
        format: Format,
        limit: u64,
    ) -> Result<Self, DecodeError> {
        let height = checked_video_shape(program, latent)?[1];
        let mut needed = None::<u64>;
        for bands in band_counts(height.div_ceil(THINNEST_BAND)) {
            let plan = Self::build(program, latent, format, height.div_ceil(bands));
            if plan.fits_banks() {
                if plan.memory() <= limit {
                    return Ok(plan);
                }
                needed = Some(plan.memory().min(needed.unwrap_or(u64::MAX)));
            }
        }
        Err(needed.map_or(TOO_LARGE, |needed| DecodeError::Memory { needed, limit }))
    }

    /// Plans bands of `band_rows` rows of the video, whatever memory they take. The last band has
    /// the rows that are left.
    ///
    /// # Errors
    /// If the shape is empty or huge.
    pub fn with_band_rows(
        program: &Program,
        latent: [usize; 3],
        format: Format,
        band_rows: usize,
    ) -> Result<Self, DecodeError> {
        let height = checked_video_shape(program, latent)?[1];
        let plan = Self::build(program, latent, format, band_rows.clamp(1, height));
        plan.fits_banks().then_some(plan).ok_or(TOO_LARGE)
    }

    /// In short banks for the NPU, unless the DSP cannot be sent so many.
    fn build(program: &Program, latent: [usize; 3], format: Format, band_rows: usize) -> Self {
        let unroll = |bank_bytes| Self::unroll(program, latent, format, band_rows, bank_bytes);
        let short = (format == Format::HalfTiles).then(|| unroll(SHORT_BANK_BYTES));
        short
            .filter(|plan| plan.banks.len() <= Decode::MAX_BANKS)
            .unwrap_or_else(|| unroll(format.bank_bytes()))
    }

    fn unroll(
        program: &Program,
        latent: [usize; 3],
        format: Format,
        mut band_rows: usize,
        bank_bytes: usize,
    ) -> Self {
        let mut unroller = Unroller {
            program,
            format,
            latent,
            weight_starts: program.weight_starts(),
            arena: BankAllocator::new(bank_bytes),
            actions: Vec::new(),
        };
        let end = program.ops().len();
        let height = unroller.height(end);
        if let Some(split) = program.first_banded().filter(|_| band_rows < height) {
            let kept = unroller.take_clip(split);
            unroller.pass(0..split, 0..unroller.height(split), &kept);
            for top in (0..height).step_by(band_rows) {
                unroller.pass(split..end, top..height.min(top + band_rows), &kept);
            }
        } else {
            band_rows = height;
            unroller.pass(0..end, 0..height, &[]);
        }
        Self {
            program: program.clone(),
            latent,
            format,
            band_rows,
            banks: unroller.arena.peaks(),
            actions: unroller.actions,
        }
    }

    fn fits_banks(&self) -> bool {
        self.banks
            .iter()
            .all(|&bytes| bytes <= self.format.bank_bytes())
    }

    /// The format that the steps assume.
    #[must_use]
    pub const fn format(&self) -> Format {
        self.format
    }

    /// `[frames, height, width]` of the video.
    #[must_use]
    pub fn video_shape(&self) -> [usize; 3] {
        self.program.video_shape(self.latent)
    }

    /// The number of bands. With one, each frame is ready as soon as its latent frame is done.
    #[must_use]
    pub fn bands(&self) -> usize {
        self.video_shape()[1].div_ceil(self.band_rows)
    }

    /// The bytes that each bank of the arena needs. Their contents do not matter at the start.
    #[must_use]
    pub fn banks(&self) -> &[usize] {
        &self.banks
    }

    /// Peak bytes: the weights, the arena, the rows that wait for the last band, one frame, and for
    /// the CPU what its threads allocate.
    #[must_use]
    pub fn memory(&self) -> u64 {
        let [frames, height, width] = self.video_shape().map(|size| size as u64);
        let arena: u64 = self.banks.iter().map(|&bytes| bytes as u64).sum();
        let engine = match self.format {
            Format::Float => self.program.fp32_bytes() + self.cpu_scratch(),
            _ => self.program.weights_len() as u64,
        };
        engine + arena + 3 * width * (frames * self.waiting_rows() as u64 * 2 + height * 4)
    }

    fn cpu_scratch(&self) -> u64 {
        let channels = self.program.values.iter().map(|value| value.channels).max();
        let pixels = self.latent[1] as u64 * self.latent[2] as u64;
        CPU_SCRATCH_VALUES * 4 * channels.unwrap_or(0) as u64 * pixels
    }

    /// The steps in order.
    pub fn steps(&self) -> impl Iterator<Item = &Step> {
        self.actions.iter().filter_map(|action| match action {
            Action::Run(step) => Some(step),
            _ => None,
        })
    }

    /// Arithmetic operations in all the steps, halos included.
    #[must_use]
    pub fn operations(&self) -> u64 {
        self.steps()
            .map(Step::operations)
            .fold(0, u64::saturating_add)
    }

    /// The operations of the same decode in one band, which computes no halo twice.
    #[must_use]
    pub fn useful_operations(&self) -> u64 {
        Self::build(&self.program, self.latent, self.format, usize::MAX).operations()
    }

    /// The most rows in a band.
    #[doc(hidden)]
    #[must_use]
    pub const fn band_rows(&self) -> usize {
        self.band_rows
    }

    /// The rows above the last band.
    pub(super) fn waiting_rows(&self) -> usize {
        (self.bands() - 1) * self.band_rows
    }
}

/// From 1 to `most`. Beyond a dozen, trying every count would take too long.
fn band_counts(most: usize) -> impl Iterator<Item = usize> {
    let step = |bands: usize| if bands < 12 { 1 } else { bands / 3 };
    core::iter::successors(Some(1), move |&bands| {
        (bands < most).then(|| most.min(bands + step(bands)))
    })
}

const TOO_LARGE: DecodeError = DecodeError::Latent("its frames are too large for one buffer");

fn checked_video_shape(program: &Program, latent: [usize; 3]) -> Result<[usize; 3], DecodeError> {
    let [frames, height, width] = latent;
    if latent.contains(&0) || frames > MAX_LATENT_FRAMES {
        return Err(DecodeError::Latent(
            "it must have pixels, and at most 4096 frames",
        ));
    }
    let doublings = program.values[program.ops().len()].doublings;
    if height.max(width) > MAX_SIDE >> doublings {
        return Err(DecodeError::Latent(
            "a side of the video may be at most 16384 pixels",
        ));
    }
    Ok(program.video_shape(latent))
}
