//! The matrix unit, in FP16.

use core::marker::PhantomData;

use bytemuck::{Pod, Zeroable};

use crate::{Vector, count, units};

/// No operand may cross a multiple of this many bytes.
pub(crate) const PAGE: usize = 1 << 20;
/// The most tiles that one instruction multiplies.
pub(crate) const DEEPEST: usize = 32;
/// Asks a conversion to keep negative results.
pub(crate) const SIGNED: u32 = 2;

/// 32 x 32 FP16 values. Each vector holds two rows, interleaved: element `[r][c]` is halfword
/// `2 c + r % 2` of vector `r / 2`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C, align(2048))]
pub struct Tile(pub [Vector; 16]);

impl Tile {
    /// Bytes in a tile.
    pub const BYTES: usize = 2048;

    /// The halfword that holds element `[row][column]`.
    pub const fn index(row: usize, column: usize) -> usize {
        row / 2 * 64 + 2 * column + row % 2
    }
}

/// What a store does to each column: `scale * shape(sum + input bias) + output bias`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C, align(256))]
pub struct Bias {
    /// A word for each column: the FP16 scale in its low half, the output bias in its high half.
    pub low: Vector,
    /// A word for each column, with the FP16 input bias in its high half. Bits 3:0, 7:4 and 15:11
    /// extend the significands of scale, output bias and input bias. Bits 9:8 choose the shape
    /// (none, `min(x, 0)`, `max(x, 0)`, `|x|`), and bit 10 negates it.
    pub high: Vector,
}

impl Bias {
    /// Stores sums unchanged.
    pub const IDENTITY: Self = Self {
        low: Vector::from_lanes([0x3C00u32; 32]),
        high: Vector::zero(),
    };
}

/// The matrix unit, on the thread that holds its lock. Every operand must be in VTCM.
///
/// Work is queued: until [`Hmx::wait`], only HMX itself may read a result or overwrite an operand.
pub struct Hmx {
    last_store: *const Tile,
    thread: PhantomData<*mut ()>,
}

impl Hmx {
    /// Clears the accumulators. Without the lock this is an exception on silicon and a panic in
    /// the instruction model.
    #[inline]
    #[allow(clippy::new_without_default)]
    pub fn new() -> Self {
        // SAFETY: it changes only the accumulators.
        unsafe { units::hmx_clear() };
        Self {
            last_store: core::ptr::null(),
            thread: PhantomData,
        }
    }

    /// Chooses the scales and biases of the stores that follow.
    #[inline(always)]
    pub fn bias(&mut self, bias: &Bias) {
        // SAFETY: the reference is valid.
        unsafe { units::hmx_bias(bias) }
    }

    /// Adds `activations[i] x weights[i]`, for every `i`, to the accumulator.
    #[inline(always)]
    pub fn accumulate(&mut self, mut activations: &[Tile], mut weights: &[Tile]) {
        assert!(activations.len() == weights.len());
        while !weights.is_empty() {
            count::hmx_split();
            let depth = weights.len().min(DEEPEST);
            let depth = depth.min(room(activations)).min(room(weights));
            // SAFETY: both slices hold `depth` tiles.
            unsafe { multiply(activations.as_ptr(), weights.as_ptr(), depth) };
            (activations, weights) = (&activations[depth..], &weights[depth..]);
        }
    }

    /// For each tile of `results`: [`Hmx::accumulate`] on the next `weights.len()` activations,
    /// then [`Hmx::store`]. On short products, separate calls take as long as HMX does.
    #[inline(never)]
    pub fn products(&mut self, mut activations: &[Tile], weights: &[Tile], results: &mut [Tile]) {
        let depth = weights.len();
        assert!(depth > 0 && results.len().checked_mul(depth) == Some(activations.len()));
        let weights_are_one_load = depth <= DEEPEST.min(room(weights));
        let mut results = results.iter_mut();
        loop {
            if weights_are_one_load {
                count::hmx_split();
                let run = results.len().min(room(activations) / depth);
                let mut next = activations.as_ptr();
                for result in results.by_ref().take(run) {
                    // SAFETY: `activations` holds `depth` tiles for each result that is left.
                    unsafe { multiply(next, weights.as_ptr(), depth) };
                    self.store(result);
                    next = next.wrapping_add(depth);
                }
                activations = &activations[run * depth..];
            }
            let Some(result) = results.next() else { return };
            self.accumulate(&activations[..depth], weights);
            self.store(result);
            activations = &activations[depth..];
        }
    }

    /// Converts the accumulator into `tile` and clears it. Values saturate silently at 65504.
    #[inline(always)]
    pub fn store(&mut self, tile: &mut Tile) {
        let tile = &raw mut *tile;
        // SAFETY: the tile is valid and not shared.
        unsafe {
            units::hmx_convert(SIGNED);
            units::hmx_store(tile, 0);
        }
        self.last_store = tile;
    }

    /// Returns when every store so far can be read by HVX, by DMA and by other threads.
    #[inline]
    pub fn wait(&mut self) {
        let last = core::mem::take(&mut self.last_store);
        if !last.is_null() {
            // SAFETY: HMX wrote there, so it is VTCM, which stays mapped while the lock is held.
            unsafe { units::hmx_wait(last) };
        }
    }
}

/// Tiles from the first of `tiles` up to the next page.
#[inline(always)]
fn room(tiles: &[Tile]) -> usize {
    (PAGE - tiles.as_ptr().addr() % PAGE) / Tile::BYTES
}

/// One instruction.
///
/// # Safety
/// Both operands must hold `depth` tiles.
#[inline(always)]
unsafe fn multiply(activations: *const Tile, weights: *const Tile, depth: usize) {
    let range = (depth * Tile::BYTES - 1) as u32;
    // SAFETY: the caller vouches for both.
    unsafe { units::hmx_multiply(activations, range, weights, range) }
}

impl Drop for Hmx {
    #[inline]
    fn drop(&mut self) {
        self.wait();
    }
}
