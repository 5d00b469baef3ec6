//! The kernels that need no scratch and no HMX.

use half::f16;
use hexagon_ops::{Error, Grid, GridMut, cast, convert, dequant, exp2};

use crate::buffers::{Buffer, HVD_F32, Loans, Matrix, Value, Weights};
use crate::npu::Npu;
use crate::status::{Failure, Message, Status, report};

/// The least VTCM that serves `hvd_exp2`, `hvd_cast`, `hvd_dequant` and the tile converters.
#[unsafe(no_mangle)]
pub extern "C" fn hvd_elementwise_vtcm_bytes() -> usize {
    let each = [
        exp2::VTCM_BYTES,
        cast::VTCM_BYTES,
        dequant::VTCM_BYTES,
        convert::VTCM_BYTES,
    ];
    each.into_iter().fold(0, usize::max)
}

/// Two to the power of each `HVD_F16` value, within 0.2% from -14 up to 16. It falls to zero at
/// -15, stays at 65,184 from 16 on, and is never NaN.
///
/// A host emulates this, even on a phone.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hvd_exp2(
    npu: *const Npu,
    input: *const Matrix,
    output: *const Matrix,
    message: *mut Message,
) -> Status {
    // SAFETY: the crate's contract.
    unsafe { report(message, || Loans::new().map(npu, input, output, exp2::exp2)) }
}

/// `HVD_F32` to `HVD_F16`, exactly as IEEE 754 rounds to nearest.
///
/// A host emulates this, even on a phone.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hvd_cast(
    npu: *const Npu,
    input: *const Matrix,
    output: *const Matrix,
    message: *mut Message,
) -> Status {
    // SAFETY: the crate's contract.
    unsafe {
        report(message, || {
            Loans::new().map(npu, input, output, cast::to_half)
        })
    }
}

/// INT8 weights to FP16 tiles, within 0.2% where the result is a normal number.
///
/// `tiles` is `[outputs / 32][inputs / 32]` tiles of 2,048 bytes, and aligned to that. Each has a
/// row for each input and a column for each output.
///
/// A host emulates this, even on a phone.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hvd_dequant(
    npu: *const Npu,
    weights: *const Weights,
    tiles: *const Buffer,
    message: *mut Message,
) -> Status {
    let work = |mut loans: Loans| {
        let weights = loans.weights("weights", loans.fixed("weights", weights)?)?;
        let tiles = loans.tiles(
            loans.fixed("tiles", tiles)?,
            weights.outputs,
            weights.inputs,
        )?;
        loans.launch(npu, |npu| dequant::to_tiles(npu, weights, tiles))
    };
    // SAFETY: the crate's contract.
    unsafe { report(message, || work(Loans::new())) }
}

/// Cuts a matrix of either type into the FP16 tiles that HMX reads, padded with zeros.
///
/// `tiles` is `[rows / 32][columns / 32]` tiles, both rounded up, and aligned to 2,048 bytes. In a
/// tile, value (m, k) is number `m / 2 * 64 + 2 * k + m % 2`.
///
/// A host emulates this, even on a phone.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hvd_to_tiles(
    npu: *const Npu,
    input: *const Matrix,
    tiles: *const Buffer,
    message: *mut Message,
) -> Status {
    let work = |mut loans: Loans| {
        let input = loans.fixed("input", input)?;
        let tiles = loans.tiles(loans.fixed("tiles", tiles)?, input.rows, input.columns)?;
        if input.element == HVD_F32 {
            let input = loans.input::<f32>("input", input)?;
            loans.launch(npu, |npu| convert::to_tiles(npu, input, tiles))
        } else {
            let input = loans.input::<f16>("input", input)?;
            loans.launch(npu, |npu| convert::to_tiles(npu, input, tiles))
        }
    };
    // SAFETY: the crate's contract.
    unsafe { report(message, || work(Loans::new())) }
}

/// The inverse of `hvd_to_tiles`.
///
/// A host emulates this, even on a phone.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hvd_from_tiles(
    npu: *const Npu,
    tiles: *const Buffer,
    output: *const Matrix,
    message: *mut Message,
) -> Status {
    let work = |mut loans: Loans| {
        let output = loans.fixed("output", output)?;
        let count = convert::tile_count(output.rows, output.columns);
        let tiles = loans.read("tiles", loans.fixed("tiles", tiles)?, count)?;
        let across = convert::tile_count(1, output.columns);
        let tiles = Grid::dense(tiles, across);
        if output.element == HVD_F32 {
            let output = loans.output::<f32>("output", output)?;
            loans.launch(npu, |npu| convert::from_tiles(npu, tiles, output))
        } else {
            let output = loans.output::<f16>("output", output)?;
            loans.launch(npu, |npu| convert::from_tiles(npu, tiles, output))
        }
    };
    // SAFETY: the crate's contract.
    unsafe { report(message, || work(Loans::new())) }
}

impl Loans {
    fn map<A: Value, B: Value>(
        mut self,
        npu: *const Npu,
        input: *const Matrix,
        output: *const Matrix,
        kernel: impl FnOnce(&mut hexagon_ops::Npu<'_>, Grid<'_, A>, GridMut<'_, B>) -> Result<(), Error>,
    ) -> Result<(), Failure> {
        let input = self.input("input", self.fixed("input", input)?)?;
        let output = self.output("output", self.fixed("output", output)?)?;
        self.launch(npu, |npu| kernel(npu, input, output))
    }
}
