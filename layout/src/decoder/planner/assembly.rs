//! Joins the bands of a decode into frames.

use alloc::vec;
use alloc::vec::Vec;
use core::ops::Range;

use super::driver::unpack;
use crate::decoder::{DecodeError, Plan};

/// Rows that wait for the last band are kept as multiples of one over this.
const PIXEL_RANGE: f32 = i16::MAX as f32;

/// Some rows of one frame.
#[derive(Debug)]
pub struct Band {
    pub(super) frame: usize,
    pub(super) rows: Range<usize>,
    pub(super) pixels: Pixels,
}

/// Whichever form is smaller, and so quicker for the engine's thread to make.
#[derive(Debug)]
pub(super) enum Pixels {
    /// In the engine's format.
    Stored(Vec<u8>),
    /// `[3][row][x]`.
    Planes(Vec<f32>),
}

/// The part of a decode that needs no engine.
#[derive(Debug)]
pub struct Assembly<'a> {
    plan: &'a Plan,
    /// `[frame][3][row][x]` of the rows above the last band.
    waiting: Vec<i16>,
    pub(super) frame: Vec<f32>,
}

impl<'a> Assembly<'a> {
    pub(super) fn new(plan: &'a Plan) -> Self {
        let [frames, height, width] = plan.video_shape();
        Self {
            plan,
            waiting: vec![0; frames * 3 * plan.waiting_rows() * width],
            frame: vec![0.0; 3 * height * width],
        }
    }

    /// Takes the decode's next band, and returns its frame if that is now complete.
    ///
    /// # Errors
    /// If a value has overflowed.
    pub fn add(&mut self, band: &Band) -> Result<Option<&[f32]>, DecodeError> {
        let ([_, height, width], rows) = (self.plan.video_shape(), &band.rows);
        match &band.pixels {
            Pixels::Stored(bytes) => {
                let emitted = (band.frame, rows.clone(), &bytes[..]);
                unpack(self.plan, &emitted, &mut self.frame, rows.start)?;
            }
            Pixels::Planes(pixels) => {
                let planes = self.frame.chunks_mut(height * width);
                for (plane, part) in planes.zip(pixels.chunks(rows.len() * width)) {
                    plane[rows.start * width..][..part.len()].copy_from_slice(part);
                }
            }
        }
        Ok(self.gather(band.frame, rows).then_some(&self.frame))
    }

    /// Puts `rows` aside, or if they are the last band, completes the frame with those put aside.
    pub(super) fn gather(&mut self, frame: usize, rows: &Range<usize>) -> bool {
        let [_, height, width] = self.plan.video_shape();
        let waiting_len = self.plan.waiting_rows() * width;
        let is_last = rows.end == height;
        for (channel, plane) in self.frame.chunks_mut(height * width).enumerate() {
            let waiting = &mut self.waiting[(3 * frame + channel) * waiting_len..][..waiting_len];
            if is_last {
                for (pixel, &quantised) in plane.iter_mut().zip(&*waiting) {
                    *pixel = f32::from(quantised) / PIXEL_RANGE;
                }
            } else {
                let band = rows.start * width..rows.end * width;
                for (quantised, pixel) in waiting[band.clone()].iter_mut().zip(&plane[band]) {
                    *quantised = quantise(*pixel);
                }
            }
        }
        is_last
    }
}

/// A pixel times [`PIXEL_RANGE`], with a half added away from zero and the fraction then cut. A cast
/// would do that too, but it saturates, which keeps a loop scalar on some processors.
fn quantise(pixel: f32) -> i16 {
    /// From here on, neighbouring FP32 values are 1 apart: adding it rounds to the nearest.
    const WHOLE: f32 = (1 << 23) as f32;
    let size = pixel.abs() * PIXEL_RANGE + 0.5;
    let nearest = size + WHOLE;
    let cut = (nearest.to_bits() - u32::from(nearest - WHOLE > size)) as i16;
    if pixel < 0.0 { -cut } else { cut }
}

#[cfg(test)]
mod tests {
    use super::{PIXEL_RANGE, quantise};

    #[test]
    fn a_pixel_is_quantised_as_a_cast_would() {
        for half in (-65_534..=65_534).map(|halves| halves as f32 / (2.0 * PIXEL_RANGE)) {
            for pixel in [half.next_down(), half, half.next_up()] {
                let cast = (pixel * PIXEL_RANGE + 0.5_f32.copysign(pixel)) as i16;
                assert_eq!(quantise(pixel), cast, "{pixel}");
            }
        }
    }
}
