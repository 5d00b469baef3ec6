//! What `--sparsity` means to the benchmarks of both engines.

use anyhow::{Result, ensure};

use crate::cli::costs::HEADLINE_GRID;

/// The tokens in a frame of 832x480.
pub const FRAME_TOKENS: usize = HEADLINE_GRID[1] * HEADLINE_GRID[2];

/// The share of cubes to skip, or `None` for dense attention.
pub fn skipped_share(flag: f64) -> Result<Option<f64>> {
    ensure!(
        (0.0..1.0).contains(&flag),
        "--sparsity must be at least 0 and under 1"
    );
    Ok((flag > 0.0).then_some(flag))
}

/// The frames, rows and columns of `tokens`, if they are whole frames of 832x480.
pub fn grid_of_frames(tokens: usize) -> Option<[usize; 3]> {
    let [_, rows, columns] = HEADLINE_GRID;
    let is_whole = tokens.is_multiple_of(FRAME_TOKENS);
    is_whole.then_some([tokens / FRAME_TOKENS, rows, columns])
}
