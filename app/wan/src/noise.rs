//! PyTorch's CPU normal sampler, so that a seed gives the video it gives upstream.

use std::f32::consts::TAU;

use rand_mt::Mt;

/// PyTorch draws 16 uniform numbers, then pairs each of the first eight with the one eight later
/// in a Box-Muller transform. `len` is a multiple of 16, as every latent's is. `draw` counts the
/// tensors of that length which the generator has made before.
pub(crate) fn standard_normal(seed: u64, draw: usize, len: usize) -> Vec<f32> {
    const UNIT: u32 = 1 << f32::MANTISSA_DIGITS;
    let mut twister = Mt::new(seed as u32);
    (0..draw * len).for_each(|_| _ = twister.next_u32());
    let uniform = |_| (twister.next_u32() % UNIT) as f32 / UNIT as f32;
    let mut values: Vec<f32> = (0..len).map(uniform).collect();
    for group in values.chunks_exact_mut(16) {
        let (firsts, seconds) = group.split_at_mut(8);
        for (first, second) in firsts.iter_mut().zip(seconds) {
            let radius = (-2.0 * (1.0 - *first).ln()).sqrt();
            let (sin, cos) = (TAU * *second).sin_cos();
            (*first, *second) = (radius * cos, radius * sin);
        }
    }
    values
}
