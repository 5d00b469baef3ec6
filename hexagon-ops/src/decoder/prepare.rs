//! Value to operand: upsampling, the norm over each pixel's channels, SiLU, and zeros past the width.

use bytemuck::{cast_slice, cast_slice_mut};
use heterovdiff_layout::decoder::{Activation, Prepare};
use hvx_hmx_sys::Tile;

use super::gather::{Pairs, Place, copy_lanes, gather};
use super::norm::Norm;
use super::{StepInputs, cast};
use crate::activation::silu;
use crate::map::Map;
use crate::parameter::Parameter;
use crate::tiled::SIDE;
use crate::{Error, Grid, GridMut, Npu};

pub(super) fn run(
    npu: &mut Npu<'_>,
    call: &StepInputs<'_, '_>,
    work: &Prepare,
    target: &mut [Tile],
) -> Result<(), Error> {
    let (threads, mut vtcm) = npu.parts();
    let (columns, depth) = (call.columns(), work.channels.div_ceil(SIDE));
    let gain = match work.activation {
        Activation::None => &[],
        _ => cast(&call.weights[work.gain_bytes()])?,
    };
    let norm = Norm {
        gain: Parameter::Plain(gain).stage(&threads, &mut vtcm)?,
        share: 1.0 / work.channels as f32,
        fault: threads.fault(),
    };
    let finish = |column: &mut [Pairs]| {
        if work.activation != Activation::None {
            norm.apply(column);
        }
        if work.activation == Activation::NormSilu {
            silu::activate(cast_slice_mut(column));
        }
    };
    // The first columns have one pixel more than the others, unless the width is whole tiles.
    let (least_lanes, longer) = (call.width / columns, call.width % columns);
    let lanes = |index: usize| least_lanes + usize::from(index < longer);
    let source = call.tiles(work.source)?;
    if !work.upsample {
        let (from, to) = (Grid::dense(source, depth), GridMut::dense(target, depth));
        return Map::new(from, to, [1; 2]).run(&threads, vtcm, |unit, from, to| {
            let column = cast_slice_mut(to.into_row(0));
            copy_lanes(cast_slice(from.row(0)), column, lanes(unit % columns));
            finish(column);
        });
    }

    let (row, source_columns) = (columns * depth, (call.width / 2).div_ceil(SIDE));
    let source = Grid::dense(source, source_columns * depth);
    // Every second row of the target shows consecutive rows of the source.
    for start in 0..call.rows.min(2) {
        let (first, count) = (work.source_row(start), (call.rows - start).div_ceil(2));
        let from = source.row_range(first..first + count);
        let to = GridMut::new(&mut target[start * row..], count, row, 2 * row)?;
        Map::new(from, to, [1; 2]).run(&threads, vtcm.lend(), |_, from, to| {
            let (from, row): (&[Pairs], _) =
                (cast_slice(from.row(0)), cast_slice_mut(to.into_row(0)));
            for (index, column) in row.chunks_mut(depth).enumerate() {
                if columns == 2 * source_columns {
                    // Each pixel keeps its lane.
                    copy_lanes(&from[index / 2 * depth..], column, lanes(index));
                } else {
                    gather(from, column, |lane| {
                        let x = lane * columns + index;
                        (x < call.width).then(|| Place::of(x / 2, source_columns, depth))
                    });
                }
                finish(column);
            }
        })?;
    }
    Ok(())
}
