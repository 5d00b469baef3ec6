//! One GEMM, from tiles in memory to tiles or a residual in memory.

use core::ops::Range;

use hvx_hmx_sys::Tile;

use super::column::{HEADROOM, LEAST_POWER, Scaling};
use super::epilogue::{Finish, Output};
use super::integer::{self, Bits};
use super::linear::Linear;
use super::panel::Panel;
use super::plan::Extent;
use super::stream::{GemmStream, LeftOperand};
use crate::arena::Arena;
use crate::npu::Threads;
use crate::parameter::largest_power;
use crate::pipeline::{grid_mut, pieces};
use crate::row_set::Marks;
use crate::tiled::{SIDE, Tiled, TiledMut};
use crate::{Error, Npu, Operation};

/// `linear` applied to the first `rows` rows of `input`. The others must be finite.
pub(crate) struct Product<'a> {
    pub(crate) rows: usize,
    /// Of the whole layer, if these are one band. They decide on the arithmetic.
    pub(crate) layer_rows: usize,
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
            layer_rows,
            input,
            mut linear,
        } = self;
        let operand = LeftOperand::new(rows, input);
        let tries = Bits::to_try(npu.precision(), &linear, &output, layer_rows);
        npu.scope(op, |npu| {
            let Some([down, up]) = &mut linear.adapter else {
                return multiply(npu, tries, operand, &linear, output);
            };
            // Only the factors' product has a natural size, so bring the first one's to about 1.
            up.gain = balance(largest_power(npu, down.scales)?);
            down.gain = 1.0 / up.gain;
            let tiles = grid_mut(low_rank, input.row_tiles(), up.input_tiles());
            let mut tiles = TiledMut::new(tiles, 1);
            let first = Output::tiles(tiles.reborrow(), Finish::Check);
            // So few columns take as long as reading the rows does, even in FP16.
            multiply(npu, &[], operand, &Linear::from(*down), first)?;
            let low_rank = Some(tiles.as_tiled());
            multiply(
                npu,
                tries,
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

/// Multiplies by `linear`, of whose adapter only `up` is read. Each row tile is made with the first
/// of `tries` whose guard it passes, or else in FP16.
fn multiply(
    npu: &mut Npu<'_>,
    tries: &[Bits],
    operand: LeftOperand<'_>,
    linear: &Linear<'_>,
    mut output: Output<'_>,
) -> Result<(), Error> {
    if tries.is_empty() {
        return multiply_in(npu, None, operand, linear, output);
    }
    'parts: for mut tiles in operand.tiles.parts() {
        let marks: [Marks; 2] = Default::default();
        for (&bits, marks) in tries.iter().zip(&marks) {
            tiles = tiles.on_trial(marks);
            let on_trial = LeftOperand { tiles, ..operand };
            multiply_in(npu, Some(bits), on_trial, linear, output.reborrow())?;
            let Some(rejected) = tiles.rejected() else {
                continue 'parts;
            };
            tiles = rejected;
        }
        let rest = LeftOperand { tiles, ..operand };
        multiply_in(npu, None, rest, linear, output.reborrow())?;
    }
    Ok(())
}

/// In integers of so many `bits`, or in FP16.
fn multiply_in(
    npu: &mut Npu<'_>,
    bits: Option<Bits>,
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
    let is_fused = output.norm_bytes().is_some_and(|bytes| match bits {
        Some(_) => integer::whole_bytes(linear, output.side()) + bytes <= room,
        None => extent.whole_bytes() + bytes <= room,
    });
    let to = match is_fused {
        true => output.reborrow(),
        false => output.reborrow().without_norm(),
    };
    match bits {
        Some(bits) => integer::sweep(npu, bits, operand, linear, to)?,
        None if is_fused => sweep(npu, extent, operand, to, load)?,
        None => stream_either(npu, operand, linear, to, load)?,
    }
    if is_fused {
        return Ok(());
    }
    output.normalise(npu, operand.rows, operand.tiles)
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
    let height = operand.input.row_tiles();
    let per_stage = extent.streamed_columns(height, room);
    let Some(per_stage) = per_stage.filter(|_| operand.tiles.is_all(height)) else {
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
    let (room, height) = (vtcm.remaining(), operand.tiles.len());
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
