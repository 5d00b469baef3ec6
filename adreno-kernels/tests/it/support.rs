//! One launcher for all tests, so that each program is built once.

use std::env;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use adreno_kernels::launcher::{Device, Launcher};
use adreno_kernels::{Kernels, Tensor};
use quickcheck::{Gen, QuickCheck, Testable};

/// The device that `HETEROVDIFF_GPU` names, or the best.
pub fn device() -> Device {
    Device::find(&env::var("HETEROVDIFF_GPU").unwrap_or_default()).unwrap()
}

pub fn launcher() -> MutexGuard<'static, Launcher> {
    static SHARED: LazyLock<Mutex<Launcher>> =
        LazyLock::new(|| Mutex::new(Launcher::new(device()).unwrap()));
    SHARED.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn property(cases: u64, holds: impl Testable) {
    QuickCheck::new()
        .rng(Gen::from_size_and_seed(100, 1))
        .tests(cases)
        .quickcheck(holds);
}

/// `rows` of `width` values, moved to `offset` and `stride` among NaNs, which spoil any stray read.
pub fn spread(values: &[f32], width: usize, place: Tensor) -> Vec<f32> {
    let mut spread = vec![f32::NAN; place.offset + values.len() / width * place.stride];
    for (row, target) in values
        .chunks(width)
        .zip(spread[place.offset..].chunks_mut(place.stride))
    {
        target[..width].copy_from_slice(row);
    }
    spread
}

/// The rows at `place` in an output that started as zeros. Demands that nothing else was written.
pub fn gather(output: &[f32], width: usize, place: Tensor) -> Vec<f32> {
    let (before, rows) = output.split_at(place.offset);
    let mut between = rows
        .chunks(place.stride)
        .flat_map(|row| &row[width..])
        .chain(before);
    assert!(
        between.all(|value| value.to_bits() == 0),
        "a kernel wrote between the rows"
    );
    rows.chunks(place.stride)
        .flat_map(|row| &row[..width])
        .copied()
        .collect()
}

/// `base` with each GEMM variant of its profile, then with each attention variant.
pub fn variants(base: Kernels) -> impl Iterator<Item = Kernels> {
    let gemms = base.profile.gemm_variants().map(move |gemm| {
        let mut kernels = base;
        kernels.gemm = gemm;
        kernels
    });
    gemms.chain(base.profile.attention_variants().map(move |attention| {
        let mut kernels = base;
        kernels.attention = attention;
        kernels
    }))
}
