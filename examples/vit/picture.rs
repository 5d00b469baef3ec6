//! Reads a picture as `preprocessor_config.json` says.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use image::imageops::{self, FilterType};
use image::{ImageDecoder, ImageReader, Rgb32FImage, RgbImage};
use serde::Deserialize;

/// The most pixels after resizing, which a very narrow picture would multiply.
const MOST_PIXELS: u64 = 1 << 26;

/// `preprocessor_config.json`.
#[derive(Deserialize)]
pub struct Preprocessor {
    do_resize: bool,
    size: Size,
    /// One of Pillow's filters.
    resample: u32,
    do_center_crop: bool,
    crop_size: Sides,
    do_rescale: bool,
    rescale_factor: f32,
    do_normalize: bool,
    image_mean: [f32; 3],
    image_std: [f32; 3],
}

#[derive(Deserialize)]
#[serde(untagged, deny_unknown_fields)]
enum Size {
    Shortest { shortest_edge: u32 },
    Exact(Sides),
}

#[derive(Clone, Copy, Deserialize)]
struct Sides {
    width: u32,
    height: u32,
}

impl Preprocessor {
    /// Makes it scale the shorter side to `side`, and keep the square in the middle.
    pub fn set_square(&mut self, side: u32) {
        (self.do_resize, self.do_center_crop) = (true, true);
        self.size = Size::Shortest {
            shortest_edge: side,
        };
        (self.crop_size.width, self.crop_size.height) = (side, side);
    }

    /// The normalised pixels of a PNG or JPEG file.
    pub fn read(&self, path: &Path) -> Result<Rgb32FImage> {
        let mut picture =
            decode(path).with_context(|| format!("cannot read {}", path.display()))?;
        if self.do_resize {
            picture = self.resize(&picture)?;
        }
        if self.do_center_crop {
            let Sides { width, height } = self.crop_size;
            let left = picture.width().checked_sub(width);
            let top = picture.height().checked_sub(height);
            let (left, top) = left
                .zip(top)
                .context("the picture is smaller than crop_size")?;
            picture = imageops::crop_imm(&picture, left / 2, top / 2, width, height).to_image();
        }
        let normalise = |(index, &byte): (usize, &u8)| {
            let mut value = f32::from(byte);
            if self.do_rescale {
                value *= self.rescale_factor;
            }
            if self.do_normalize {
                value = (value - self.image_mean[index % 3]) / self.image_std[index % 3];
            }
            value
        };
        let values = picture.iter().enumerate().map(normalise).collect();
        Ok(Rgb32FImage::from_vec(picture.width(), picture.height(), values).expect("same size"))
    }

    fn resize(&self, picture: &RgbImage) -> Result<RgbImage> {
        let sides = [picture.width(), picture.height()].map(u64::from);
        let [width, height] = match self.size {
            Size::Exact(Sides { width, height }) => [width, height].map(u64::from),
            Size::Shortest { shortest_edge } => {
                sides.map(|side| side * u64::from(shortest_edge) / sides[0].min(sides[1]))
            }
        };
        ensure!(
            (1..=MOST_PIXELS).contains(&width.saturating_mul(height)),
            "the picture cannot be resized to {width}x{height}"
        );
        let filter = match self.resample {
            1 => FilterType::Lanczos3,
            2 => FilterType::Triangle,
            3 => FilterType::CatmullRom,
            other => bail!("resample {other} is not implemented, only 1, 2 and 3"),
        };
        let (width, height) = (width as u32, height as u32);
        Ok(imageops::resize(picture, width, height, filter))
    }
}

/// Upright, as a camera's note says.
fn decode(path: &Path) -> Result<RgbImage> {
    let reader = || ImageReader::open(path)?.with_guessed_format();
    let orientation = reader()?.into_decoder()?.orientation()?;
    let mut picture = reader()?.decode()?;
    picture.apply_orientation(orientation);
    Ok(picture.into_rgb8())
}
