//! The instruction model, set up for the kernels to run on.

use std::fmt::Debug;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use hexagon_ops::layout::program::Precision;
use hexagon_ops::{Npu, Workers};
use hvx_hmx_sys::model::{self, Settings, Vtcm};
use hvx_hmx_sys::{Tile, Vector};

#[derive(Clone, Copy, Debug)]
pub struct Fixture {
    /// Threads beside the caller's. With none, jobs run before the lead's work, last one first.
    pub workers: usize,
    pub vtcm: usize,
    pub settings: Settings,
    /// Whether DMA bypasses the cache. All memory must then be [`Behind`](crate::cache::Behind) one.
    pub bypasses: bool,
    pub precision: Precision,
}

impl Default for Fixture {
    fn default() -> Self {
        Self {
            workers: 0,
            vtcm: 8 << 20,
            settings: Settings::DEFAULT,
            bypasses: false,
            precision: Precision::default(),
        }
    }
}

impl Fixture {
    pub fn with_vtcm(vtcm: usize) -> Self {
        Self {
            vtcm,
            ..Self::default()
        }
    }

    pub fn bypassing() -> Self {
        Self {
            bypasses: true,
            ..Self::default()
        }
    }

    pub fn at(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// Each rounding that public sources leave open.
    pub fn each_rounding() -> impl Iterator<Item = Self> + Clone {
        Settings::roundings().into_iter().map(|settings| Self {
            settings,
            ..Self::default()
        })
    }

    /// Each number of workers with each size of VTCM, and each order of completion twice or more.
    pub fn each_machine() -> impl Iterator<Item = Self> {
        let sizes = [1, 4, 6, 8]
            .into_iter()
            .flat_map(|workers| [(workers, 4 << 20), (workers, 8 << 20)]);
        let orders = Settings::completions().into_iter().cycle();
        sizes.zip(orders).map(|((workers, vtcm), settings)| Self {
            workers,
            vtcm,
            settings,
            ..Self::default()
        })
    }

    pub fn run<T>(&self, kernel: impl FnOnce(&mut Npu<'_>) -> T) -> T {
        // An odd start shows that size queries allow for alignment.
        let mut vtcm = Vtcm::new(self.vtcm + 1);
        let mut vtcm = vtcm.lock();
        let mut npu = Npu::new(&mut vtcm[1..], self).with_precision(self.precision);
        if self.bypasses {
            npu = npu.bypassing_cache();
        }
        self.settings.apply(|| kernel(&mut npu))
    }

    /// Runs kernels that must succeed.
    #[track_caller]
    pub fn succeeds<E: Debug>(&self, kernels: impl FnOnce(&mut Npu<'_>) -> Result<(), E>) {
        self.run(kernels).unwrap();
    }
}

impl Workers for Fixture {
    fn run(&self, jobs: usize, job: &(dyn Fn(usize) + Sync), lead: &mut dyn FnMut()) {
        if self.workers == 0 {
            (0..jobs).rev().for_each(job);
            return lead();
        }
        let (next, settings) = (AtomicUsize::new(0), model::settings());
        let claim = || Some(next.fetch_add(1, Ordering::Relaxed)).filter(|&index| index < jobs);
        thread::scope(|scope| {
            for _ in 0..self.workers.min(jobs) {
                scope.spawn(|| settings.apply(|| std::iter::from_fn(claim).for_each(job)));
            }
            lead();
        });
    }
}

/// Scratch that is full of NaN.
pub fn dirty(bytes: usize) -> Vec<u8> {
    vec![0xFF; bytes]
}

/// Multiplies each of `values` by `factor`.
pub fn scale(values: &mut [f32], factor: f32) {
    values.iter_mut().for_each(|value| *value *= factor);
}

/// Tiles that are full of NaN.
pub fn tiles(count: usize) -> Vec<Tile> {
    vec![Tile([Vector::from_lanes([u8::MAX; 128]); 16]); count]
}
