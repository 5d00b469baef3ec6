//! The matrix unit, and its FP16 work.

mod chosen;
pub(crate) mod integer;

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
/// `2 c + r % 2` of vector `r / 2`. Integer activations and results are tiles too.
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
///
/// These are its fields for FP16. [`Convert`](crate::Convert) gives those for integers.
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
    /// Whether an integer product adds to a sum that is under way.
    is_summing: bool,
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
            is_summing: false,
            thread: PhantomData,
        }
    }

    /// Clears the accumulators for FP16 products, which must be done after integer ones.
    #[inline(always)]
    pub fn clear(&mut self) {
        // SAFETY: it changes only the accumulators.
        unsafe { units::hmx_clear() }
    }

    /// Chooses the scales and biases of the stores that follow.
    #[inline(always)]
    pub fn bias(&mut self, bias: &Bias) {
        // SAFETY: the reference is valid.
        unsafe { units::hmx_bias(bias) }
    }

    /// Adds `activations[i] x weights[i]`, for every `i`, to the accumulator.
    #[inline(always)]
    pub fn accumulate(&mut self, activations: &[Tile], weights: &[Tile]) {
        cut(activations, weights);
    }

    /// For each tile of `results`: [`Hmx::accumulate`] on the next `weights.len()` activations,
    /// then [`Hmx::store`]. On short products, separate calls take as long as HMX does.
    #[inline(never)]
    pub fn products(&mut self, activations: &[Tile], weights: &[Tile], results: &mut [Tile]) {
        self.runs(activations, weights, results.iter_mut(), || (), Self::store);
    }

    /// For each of `results`: `begin`, the product of the next activations, and `finish`.
    #[inline(always)]
    fn runs<W: Operand, R>(
        &mut self,
        mut activations: &[Tile],
        weights: &[W],
        mut results: impl ExactSizeIterator<Item = R>,
        begin: impl Fn(),
        finish: impl Fn(&mut Self, R),
    ) {
        let depth = weights.len();
        assert!(depth > 0 && results.len().checked_mul(depth) == Some(activations.len()));
        let weights_are_one_load = depth <= DEEPEST.min(room(weights));
        loop {
            if weights_are_one_load {
                count::hmx_split();
                let run = results.len().min(room(activations) / depth);
                let mut next = activations.as_ptr();
                for result in results.by_ref().take(run) {
                    begin();
                    // SAFETY: `activations` holds `depth` tiles for each result that is left.
                    unsafe { W::multiply(next, weights.as_ptr(), depth) };
                    finish(self, result);
                    next = next.wrapping_add(depth);
                }
                activations = &activations[run * depth..];
            }
            let Some(result) = results.next() else { return };
            begin();
            cut(&activations[..depth], weights);
            finish(self, result);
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

/// A tile of weights.
pub(crate) trait Operand: Sized {
    /// One instruction.
    ///
    /// # Safety
    /// Both operands must hold `depth` tiles.
    unsafe fn multiply(activations: *const Tile, weights: *const Self, depth: usize);
}

impl Operand for Tile {
    #[inline(always)]
    unsafe fn multiply(a: *const Tile, w: *const Self, depth: usize) {
        // SAFETY: the caller vouches for both.
        unsafe { units::hmx_multiply(a, range::<Tile>(depth), w, range::<Self>(depth)) }
    }
}

/// Multiplies by as few instructions as their depth and the pages allow.
#[inline(always)]
fn cut<W: Operand>(mut activations: &[Tile], mut weights: &[W]) {
    assert!(activations.len() == weights.len());
    while !weights.is_empty() {
        count::hmx_split();
        let depth = weights.len().min(DEEPEST);
        let depth = depth.min(room(activations)).min(room(weights));
        // SAFETY: both slices hold `depth` tiles.
        unsafe { W::multiply(activations.as_ptr(), weights.as_ptr(), depth) };
        (activations, weights) = (&activations[depth..], &weights[depth..]);
    }
}

/// Tiles from the first of `tiles` up to the next page.
#[inline(always)]
fn room<T>(tiles: &[T]) -> usize {
    (PAGE - tiles.as_ptr().addr() % PAGE) / size_of::<T>()
}

/// The offset of the last byte of `depth` tiles.
#[inline(always)]
pub(crate) fn range<T>(depth: usize) -> u32 {
    (depth * size_of::<T>() - 1) as u32
}

impl Drop for Hmx {
    #[inline]
    fn drop(&mut self) {
        self.wait();
    }
}
