//! From planar RGB in [-1, 1] to bytes.

use crate::Spec;

fn unit(value: f32) -> f32 {
    value.clamp(-1.0, 1.0) * 0.5 + 0.5
}

fn pixel(frame: &[f32], index: usize) -> [f32; 3] {
    let plane = frame.len() / 3;
    [0, 1, 2].map(|channel| unit(frame[channel * plane + index]))
}

/// Interleaved 8-bit RGB.
pub(crate) fn rgb8(frame: &[f32]) -> Vec<u8> {
    (0..frame.len() / 3)
        .flat_map(|index| pixel(frame, index))
        .map(|value| (value * 255.0).round() as u8)
        .collect()
}

/// The shares of red and blue in luma.
#[derive(Clone, Copy)]
pub(crate) struct Matrix {
    red: f32,
    blue: f32,
}

impl Matrix {
    pub(crate) const BT601: Self = Self {
        red: 0.299,
        blue: 0.114,
    };
    pub(crate) const BT709: Self = Self {
        red: 0.2126,
        blue: 0.0722,
    };

    fn luma(self, [red, green, blue]: [f32; 3]) -> f32 {
        self.red * red + (1.0 - self.red - self.blue) * green + self.blue * blue
    }

    /// Limited-range Y, Cb and Cr planes. A chroma sample is the mean of its four pixels.
    pub(crate) fn yuv420(self, frame: &[f32], spec: Spec) -> [Vec<u8>; 3] {
        let luma = (0..spec.pixels())
            .map(|index| (16.0 + 219.0 * self.luma(pixel(frame, index))).round() as u8)
            .collect();
        let chroma = |difference: f32, share: f32| {
            (128.0 + 112.0 * difference / (1.0 - share)).round() as u8
        };
        let width = spec.width;
        let (blue, red) = (0..spec.height / 2)
            .flat_map(|row| (0..width / 2).map(move |column| 2 * (row * width + column)))
            .map(|corner| {
                let square = [0, 1, width, width + 1].map(|step| pixel(frame, corner + step));
                let mean = [0, 1, 2].map(|c| square.iter().map(|rgb| rgb[c] / 4.0).sum());
                let luma = self.luma(mean);
                (
                    chroma(mean[2] - luma, self.blue),
                    chroma(mean[0] - luma, self.red),
                )
            })
            .unzip();
        [luma, blue, red]
    }
}
