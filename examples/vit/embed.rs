//! Makes a picture into tokens, in float on the CPU.

use anyhow::Result;
use heterovdiff_examples::{Folder, linear};
use image::Rgb32FImage;

use super::model::Config;

/// The class token, then a token for each whole patch, row by row.
pub fn embed(folder: &Folder, config: &Config, picture: &Rgb32FImage) -> Result<Vec<f32>> {
    let (width, patch) = (config.hidden_size, config.patch_size);
    let [columns, rows] = patch_counts(config, picture);
    let trained_side = config.image_size / patch;
    let trained_tokens = trained_side.saturating_pow(2).saturating_add(1);
    let tensor = |name, shape: &[usize]| folder.tensor(&format!("embeddings.{name}"), shape);
    let kernel = [width, 3, patch, patch];
    let weights = tensor("patch_embeddings.projection.weight", &kernel)?;
    let bias = tensor("patch_embeddings.projection.bias", &[width])?;
    let positions = tensor("position_embeddings", &[1, trained_tokens, width])?;
    let (class_position, positions) = positions.split_at(width);

    let mut tokens = tensor("cls_token", &[1, 1, width])?;
    add(&mut tokens, class_position, 1.0);
    for (row, column) in grid(rows, columns) {
        let mut pixels = Vec::new();
        for colour in 0..3 {
            pixels.extend(grid(patch, patch).map(|(y, x)| {
                picture[((column * patch + x) as u32, (row * patch + y) as u32)][colour]
            }));
        }
        let mut token = linear(&pixels, &weights, pixels.len());
        add(&mut token, &bias, 1.0);
        // The trained positions are stretched over this picture's patches.
        for (y, y_weight) in cubic_taps(row, rows, trained_side) {
            for (x, x_weight) in cubic_taps(column, columns, trained_side) {
                let position = &positions[(y * trained_side + x) * width..];
                add(&mut token, position, y_weight * x_weight);
            }
        }
        tokens.extend(token);
    }
    Ok(tokens)
}

/// The patches across and down.
pub fn patch_counts(config: &Config, picture: &Rgb32FImage) -> [usize; 2] {
    [picture.width(), picture.height()].map(|side| side as usize / config.patch_size)
}

fn grid(rows: usize, columns: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..rows * columns).map(move |at| (at / columns, at % columns))
}

fn add(sum: &mut [f32], term: &[f32], weight: f32) {
    for (sum, term) in sum.iter_mut().zip(term) {
        *sum += weight * term;
    }
}

/// The four of `sources` points, with their weights, that give point `at` of `count` in PyTorch's
/// bicubic interpolation.
fn cubic_taps(at: usize, count: usize, sources: usize) -> [(usize, f32); 4] {
    const A: f32 = -0.75;
    let centre = (at as f32 + 0.5) * (sources as f32 / count as f32) - 0.5;
    [-1.0, 0.0, 1.0, 2.0].map(|step| {
        let source = centre.floor() + step;
        let weight = match (source - centre).abs() {
            near @ ..=1.0 => ((A + 2.0) * near - (A + 3.0)) * near * near + 1.0,
            far => A * (((far - 5.0) * far + 8.0) * far - 4.0),
        };
        ((source.max(0.0) as usize).min(sources - 1), weight)
    })
}
