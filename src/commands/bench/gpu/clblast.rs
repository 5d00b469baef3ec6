//! CLBlast's SGEMM, as a peer.

#![allow(unsafe_code, reason = "this is an FFI layer")]

use std::ffi::{c_int, c_void};
use std::time::{Duration, Instant};

use adreno_kernels::launcher::Launcher;
use anyhow::{Result, ensure};
use heterovdiff_reference::Rng;
use libloading::Library;

use super::measure::median;

const ROW_MAJOR: c_int = 101;
const AS_IS: c_int = 111;
const TRANSPOSED: c_int = 112;

type Memory = *mut c_void;
#[rustfmt::skip]
type Sgemm = unsafe extern "C" fn(
    c_int, c_int, c_int, usize, usize, usize,
    f32, Memory, usize, usize, Memory, usize, usize,
    f32, Memory, usize, usize, *mut *mut c_void, *mut *mut c_void,
) -> c_int;

pub struct Clblast {
    sgemm: Sgemm,
}

impl Clblast {
    /// The library, if it is installed.
    pub fn load() -> Option<Self> {
        // SAFETY: its initialisers need nothing of us, and `Sgemm` is the type in `clblast_c.h`.
        unsafe {
            let library = ["libclblast.so.1", "libclblast.so"]
                .into_iter()
                .find_map(|name| Library::new(name).ok())?;
            let sgemm = *library.get::<Sgemm>("CLBlastSgemm").ok()?;
            // It caches OpenCL objects in statics, so it stays loaded.
            std::mem::forget(library);
            Some(Self { sgemm })
        }
    }

    /// The time of `[rows][inputs]` times `[outputs][inputs]`. CLBlast gives an event only for the last
    /// of its kernels, so this is the host's clock around a batch of calls.
    pub fn time(
        &self,
        launcher: &Launcher,
        [rows, inputs, outputs]: [usize; 3],
        repeats: usize,
    ) -> Result<Duration> {
        const BATCH: u32 = 4;
        let pattern = Rng::new(4).gaussians(10_007, 0.0, 1.0);
        let random =
            |len: usize| launcher.upload(&pattern.repeat(len.div_ceil(pattern.len()))[..len]);
        let (a, b, c) = (
            random(rows * inputs)?,
            random(outputs * inputs)?,
            random(rows * outputs)?,
        );
        let batch = || {
            let started = Instant::now();
            for _ in 0..BATCH {
                // SAFETY: the three buffers are of the queue's context and hold the matrices described.
                #[rustfmt::skip]
                let status = unsafe {
                    (self.sgemm)(
                        ROW_MAJOR, AS_IS, TRANSPOSED, rows, outputs, inputs,
                        1.0, a.raw(), 0, inputs, b.raw(), 0, inputs,
                        0.0, c.raw(), 0, outputs, &mut launcher.raw_queue(), std::ptr::null_mut(),
                    )
                };
                ensure!(status == 0, "its SGEMM failed with status {status}");
            }
            launcher.read(&c, &mut [0_f32])?;
            Ok(started.elapsed() / BATCH)
        };
        batch()?;
        Ok(median(
            (0..repeats).map(|_| batch()).collect::<Result<_>>()?,
        ))
    }
}
