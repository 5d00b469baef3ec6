//! One launcher for all tests, so that each program is built once.

use std::env;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use adreno_kernels::launcher::{Buffer, Device, Launcher};
use adreno_kernels::{DotProduct, Kernels, Profile, Tensor};
use half::f16;
use heterovdiff_layout::BlockLayout;
use heterovdiff_reference::SyntheticPass;
use heterovdiff_reference::block::FloatBlock;
use opencl3::context::Context;
use quickcheck::{Gen, QuickCheck};

/// The likeliest kernels of an Adreno.
pub fn adreno() -> Kernels {
    Kernels::new(Profile::Adreno, DotProduct::Khronos)
}

/// The device that `HETEROVDIFF_GPU` names, or the best.
pub fn device() -> Device {
    Device::find(&env::var("HETEROVDIFF_GPU").unwrap_or_default()).unwrap()
}

/// A new context on [`device`].
pub fn context() -> Context {
    Context::from_device(&opencl3::device::Device::new(device().raw())).unwrap()
}

pub fn launcher() -> MutexGuard<'static, Launcher> {
    static SHARED: LazyLock<Mutex<Launcher>> =
        LazyLock::new(|| Mutex::new(Launcher::new(device()).unwrap()));
    SHARED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Seeded weights and the inputs of `pass`, with their names in a block's plan and in the order of
/// their slots.
pub fn block_buffers(
    launcher: &Launcher,
    layout: &BlockLayout,
    pass: &SyntheticPass,
) -> [(&'static str, Buffer); 5] {
    let mut weights = vec![0_u32; layout.bytes() / 4];
    let floats = FloatBlock::synthetic(layout, 1);
    floats
        .write(bytemuck::cast_slice_mut(&mut weights))
        .unwrap();
    let hidden = Vec::from_iter(pass.hidden.iter().copied().map(f16::from_f32));
    [
        ("weights", launcher.upload(&weights)),
        ("hidden", launcher.upload(&hidden)),
        ("modulation", launcher.upload(&pass.modulation)),
        ("rope", launcher.upload(&pass.rope)),
        ("context", launcher.upload(&pass.context)),
    ]
    .map(|(name, buffer)| (name, buffer.unwrap()))
}

pub fn property(cases: u64, holds: fn(u64) -> bool) {
    QuickCheck::new()
        .rng(Gen::from_size_and_seed(100, 1))
        .tests(cases)
        .quickcheck(holds);
}

/// `rows` of `width` values, moved to `offset` and `stride` among NaNs, which spoil any stray read.
pub fn spread(values: &[f32], width: usize, place: Tensor) -> Vec<f32> {
    let mut spread = vec![f32::NAN; place.offset + values.len() / width * place.stride];
    let targets = spread[place.offset..].chunks_mut(place.stride);
    for (row, target) in values.chunks(width).zip(targets) {
        target[..width].copy_from_slice(row);
    }
    spread
}

/// The rows at `place` in an output that started as zeros. Demands that nothing else was written.
pub fn gather(output: &[f32], width: usize, place: Tensor) -> Vec<f32> {
    let (before, rows) = output.split_at(place.offset);
    let rows = rows.chunks(place.stride);
    let mut between = rows.clone().flat_map(|row| &row[width..]).chain(before);
    let is_untouched = between.all(|value| value.to_bits() == 0);
    assert!(is_untouched, "a kernel wrote between the rows");
    rows.flat_map(|row| &row[..width]).copied().collect()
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
