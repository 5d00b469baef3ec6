//! One GEMM, from tiles in memory to tiles or a residual in memory.

use core::ops::Range;

use hvx_hmx_sys::Tile;

use super::column::{HEADROOM, LEAST_POWER, Scaling};
use super::epilogue::{Finish, Output};
use super::linear::Linear;
use super::panel::Panel;
use super::plan::Extent;
use super::stream::{GemmStream, LeftOperand};
use crate::arena::Arena;
use crate::npu::Threads;
use crate::parameter::largest_power;
use crate::pipeline::{grid_mut, pieces};
use crate::tiled::{SIDE, Tiled, TiledMut};
use crate::{Error, Npu, Operation};

/// `linear` applied to the first `rows` rows of `input`. The others must be finite.
pub(crate) struct Product<'a> {
    pub(crate) rows: usize,
    pub(crate) input: Tiled<'a>,
    pub(crate) linear: Linear<'a>,
}

impl Product<'_> {
    /// `low_rank` has room for the input times an adapter's first factor.
    pub(crate) fn run(
        self,
        npu: &mut Npu<'_>,
        op: Operation,
        output: Output<'_>,
        low_rank: &mut [Tile],
    ) -> Result<(), Error> {
        let Self {
            rows,
            input,
            mut linear,
        } = self;
        let operand = LeftOperand {
            rows,
            input,
            low_rank: None,
        };
        npu.scope(op, |npu| {
            let Some([down, up]) = &mut linear.adapter else {
                return multiply(npu, operand, &linear, output);
            };
            // Only the factors' product has a natural size, so bring the first one's to about 1.
            up.gain = balance(largest_power(npu, down.scales)?);
            down.gain = 1.0 / up.gain;
            let tiles = grid_mut(low_rank, input.row_tiles(), up.input_tiles());
            let mut tiles = TiledMut::new(tiles, 1);
            let first = Output::tiles(tiles.reborrow(), Finish::Check);
            multiply(npu, operand, &Linear::from(*down), first)?;
            let low_rank = Some(tiles.as_tiled());
            multiply(
                npu,
                LeftOperand {
                    low_rank,
                    ..operand
                },
                &linear,
                output,
            )
        })
    }
}

/// A power of two near the size of a product with a matrix whose largest scale has this power.
fn balance(power: f32) -> f32 {
    match power {
        0.0 => 1.0,
        power => power.clamp(LEAST_POWER, 1.0 / LEAST_POWER) * HEADROOM,
    }
}

/// Multiplies by `linear`, of whose adapter only `up` is read.
fn multiply(
    npu: &mut Npu<'_>,
    operand: LeftOperand<'_>,
    linear: &Linear<'_>,
    mut output: Output<'_>,
) -> Result<(), Error> {
    let extent = Extent::of(linear, output.side());
    let room = npu.parts().1.remaining();
    let load: &Loader<'_> = &|threads, vtcm, columns, scaling| {
        let part = linear.outputs_in(columns.start * SIDE..columns.end * SIDE);
        Panel::load(threads, vtcm, &part, scaling)
    };
    // A norm needs whole rows. If VTCM cannot hold the whole matrix, it runs afterwards.
    if output
        .norm_bytes()
        .is_some_and(|bytes| extent.whole_bytes() + bytes <= room)
    {
        return sweep(npu, extent, operand, output, load);
    }
    let bare = output.reborrow().without_norm();
    stream_either(npu, operand, linear, bare, load)?;
    output.normalise(npu, operand.rows)
}

/// Streams the weights if the rows fit VTCM, and otherwise the rows.
fn stream_either(
    npu: &mut Npu<'_>,
    operand: LeftOperand<'_>,
    linear: &Linear<'_>,
    mut output: Output<'_>,
    load: &Loader<'_>,
) -> Result<(), Error> {
    let extent = Extent::of(linear, output.side());
    let (threads, mut vtcm) = npu.parts();
    let room = vtcm.remaining().saturating_sub(output.gate_bytes());
    let Some(per_stage) = extent.streamed_columns(operand.input.row_tiles(), room) else {
        return sweep(npu, extent, operand, output, load);
    };
    let stream = GemmStream {
        threads: &threads,
        operand,
        epilogue: output.stage(&threads, &mut vtcm)?,
        per_stage,
    };
    stream.weights(vtcm, linear, &mut output)
}

/// Brings some column tiles of the weights into VTCM.
type Loader<'a> = dyn for<'v> Fn(&Threads<'_>, &mut Arena<'v>, Range<usize>, Scaling<'_>) -> Result<Panel<'v>, Error>
    + 'a;

/// Streams the operand past each panel.
pub(super) fn sweep(
    npu: &mut Npu<'_>,
    extent: Extent,
    operand: LeftOperand<'_>,
    mut output: Output<'_>,
    load: &Loader<'_>,
) -> Result<(), Error> {
    let (threads, mut vtcm) = npu.parts();
    let epilogue = output.stage(&threads, &mut vtcm)?;
    vtcm.require(extent.least_bytes())?;
    let (room, height) = (vtcm.remaining(), operand.input.row_tiles());
    let plan = match output.norm_bytes() {
        Some(_) => extent.plan_of(1, room, height),
        None => extent.plan(room, height),
    };
    for columns in pieces(extent.columns, plan.columns) {
        let mut vtcm = vtcm.lend();
        let panel = &load(
            &threads,
            &mut vtcm,
            columns.clone(),
            epilogue.scaling(columns.clone()),
        )?;
        let stream = GemmStream {
            threads: &threads,
            operand,
            epilogue,
            per_stage: plan.rows,
        };
        stream.rows(vtcm, panel, columns, &mut output)?;
    }
    Ok(())
}
