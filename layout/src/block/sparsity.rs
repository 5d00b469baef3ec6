//! FastWan's video sparse attention (arXiv:2505.13389): its cubes of tokens, and how many of them a
//! query sees.
//!
//! A *grid* counts a video's tokens in time, height and width. It is cut into cubes of 4x4x4, which
//! are smaller at its far edges. In *cube order* the tokens of a cube are adjacent, and so are the
//! cubes of one size. So the cubes are [`Groups`] with no padding between them.

use core::array::from_fn;
use core::cmp::Reverse;
use core::ops::Range;

use crate::program::Groups;

const CUBE_SIDE: usize = 4;

/// What self-attention skips in one pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sparsity {
    /// The cubes, of tokens in [`cube_order`].
    pub groups: Groups,
    /// How many cubes of keys each cube of queries sees, in each head.
    pub chosen: usize,
}

impl Sparsity {
    /// What FastWan was trained to skip.
    pub const FASTWAN: f64 = 0.8;

    /// Skips this `share` of the cubes of `grid`, rounded as FastVideo does.
    #[must_use]
    pub fn new(grid: [usize; 3], share: f64) -> Self {
        let runs = parts(grid).map(|part| (part.cubes(), part.cube_tokens()));
        let cubes: usize = parts(grid).map(|part| part.cubes()).sum();
        let seen = (1.0 - share) * cubes as f64;
        // `core` has no ceiling.
        let rounded_up = seen as usize + usize::from(((seen as usize) as f64) < seen);
        Self {
            groups: Groups::in_runs(runs),
            chosen: rounded_up.min(cubes).max(1),
        }
    }
}

/// The frame, row and column of each token of `grid`, in cube order.
pub fn cube_order(grid: [usize; 3]) -> impl Iterator<Item = [usize; 3]> {
    parts(grid).flat_map(|part| {
        let (Part(spans), sides) = (part.clone(), part.sides());
        places(part.counts()).flat_map(move |cube| {
            let corner: [_; 3] = from_fn(|axis| spans[axis].start + cube[axis] * CUBE_SIDE);
            places(sides).map(move |within| from_fn(|axis| corner[axis] + within[axis]))
        })
    })
}

/// A box of the grid in which all cubes have one shape.
#[derive(Clone)]
struct Part([Range<usize>; 3]);

impl Part {
    fn sides(&self) -> [usize; 3] {
        self.0.each_ref().map(|span| span.len().min(CUBE_SIDE))
    }

    fn counts(&self) -> [usize; 3] {
        self.0.each_ref().map(|span| span.len().div_ceil(CUBE_SIDE))
    }

    fn cubes(&self) -> usize {
        self.counts().iter().product()
    }

    fn cube_tokens(&self) -> usize {
        self.sides().iter().product()
    }
}

/// Each axis has whole sides and a rest, which makes up to eight parts.
fn parts(grid: [usize; 3]) -> impl Iterator<Item = Part> {
    let mut parts: [_; 8] = from_fn(|rests: usize| {
        Part(from_fn(|axis| {
            let whole = grid[axis] / CUBE_SIDE * CUBE_SIDE;
            match rests >> axis & 1 {
                0 => 0..whole,
                _ => whole..grid[axis],
            }
        }))
    });
    // Sizes with more factors of two come first, so that fewer cubes straddle an engine's tiles.
    parts.sort_unstable_by_key(|part| {
        let evenness = part.cube_tokens().trailing_zeros();
        (Reverse(evenness), part.0.each_ref().map(|span| span.start))
    });
    parts.into_iter().filter(|part| part.cubes() > 0)
}

fn places([frames, rows, columns]: [usize; 3]) -> impl Iterator<Item = [usize; 3]> {
    (0..frames * rows * columns)
        .map(move |at| [at / columns / rows, at / columns % rows, at % columns])
}
