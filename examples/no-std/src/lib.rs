//! One attention layer for a runtime that has its own buffers and threads, and no allocator.
//!
//! A fused projection writes queries, keys and values side by side. Attention then reads each of
//! them in place, through a stride.

#![no_std]

use hexagon_ops::attention::{self, Heads, Inputs};
use hexagon_ops::gemm::{self, Linear};
use hexagon_ops::half::f16;
use hexagon_ops::layout::QuantMatrix;
use hexagon_ops::{Error, Grid, GridMut, Npu, Serial};

/// Rows of the input.
pub const TOKENS: usize = 40;
/// Attention heads.
pub const HEADS: usize = 2;
/// Columns of the input and of the output.
pub const WIDTH: usize = HEADS * 64;

/// The layer's working memory. Keep it in a static: a DSP thread's stack is too small.
pub struct Workspace {
    projected: [f16; TOKENS * 3 * WIDTH],
    scratch: [u8; 72 << 10],
}

impl Workspace {
    /// Its contents do not matter. A kernel that finds it too small says what it needs.
    pub const EMPTY: Self = Self {
        projected: [f16::ZERO; TOKENS * 3 * WIDTH],
        scratch: [0; _],
    };
}

/// Projects `input` by `weights`, which has `3 * WIDTH` outputs, and attends.
///
/// Call it on a thread that holds the HMX lock and may use HVX. To use more threads, pass your own
/// [`hexagon_ops::Workers`] instead of [`Serial`].
///
/// # Errors
/// If `weights` has another size, `vtcm` is too small or a value overflows FP16.
pub fn attend(
    vtcm: &mut [u8],
    Workspace { projected, scratch }: &mut Workspace,
    weights: QuantMatrix<'_>,
    input: &[f32; TOKENS * WIDTH],
    output: &mut [f16; TOKENS * WIDTH],
) -> Result<(), Error> {
    let npu = &mut Npu::new(vtcm, &Serial);
    let (input, products) = (
        Grid::dense(input, WIDTH),
        GridMut::dense(projected, 3 * WIDTH),
    );
    gemm::row_major(npu, input, &Linear::new(weights)?, products, scratch)?;

    let third = |at: usize| Grid::new(&projected[at * WIDTH..], TOKENS, WIDTH, 3 * WIDTH);
    let inputs = Inputs::new(third(0)?, third(1)?, third(2)?);
    let heads = Heads::new(HEADS, WIDTH / HEADS, TOKENS, TOKENS);
    attention::forward(npu, &heads, inputs, GridMut::dense(output, WIDTH), scratch)
}

#[cfg(test)]
mod tests {
    use heterovdiff_reference::attention::{Problem, Shape};
    use heterovdiff_reference::{Rng, bounds, metrics, ops};
    use hexagon_ops::hvx_hmx_sys::model::Vtcm;
    use hexagon_ops::layout::tile;

    use super::*;

    #[test]
    fn the_layer_matches_fp64_on_the_instruction_model() {
        let mut rng = Rng::new(1);
        let mut quantised = [0; WIDTH * 3 * WIDTH];
        for (input, output) in (0..quantised.len()).map(|at| (at % WIDTH, at / WIDTH)) {
            quantised[tile::weight_offset(input, output, WIDTH)] = (rng.bits() as i8).max(-127);
        }
        let weights = QuantMatrix {
            inputs: WIDTH,
            outputs: 3 * WIDTH,
            tiles: &quantised,
            scales: &[0.001; 3 * WIDTH],
        };
        let input = core::array::from_fn(|_| rng.gaussian());
        let (mut workspace, mut output) = (Workspace::EMPTY, [f16::ZERO; TOKENS * WIDTH]);
        attend(
            &mut Vtcm::new(4 << 20).lock(),
            &mut workspace,
            weights,
            &input,
            &mut output,
        )
        .unwrap();

        let projected = ops::matmul(&input, &ops::dequantise(&weights), WIDTH);
        let third = |at| {
            projected
                .chunks(WIDTH)
                .skip(at)
                .step_by(3)
                .flatten()
                .copied()
                .collect()
        };
        let shape = Shape::new(TOKENS, TOKENS, HEADS, WIDTH / HEADS);
        let expected = Problem::<f64>::unmasked(shape, third(0), third(1), third(2)).expected();
        assert!(metrics::relative_l1(&output, &expected) <= bounds::ATTENTION);
    }
}
