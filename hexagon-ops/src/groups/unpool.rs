//! Adds to each token its group's row, times a gate. DMA in, HVX and DMA out overlap.

use core::iter::zip;
use core::ops::Range;

use hvx_hmx_sys::{Qf32Pair, Tile, Vector, hot, hvx};

use super::{Cut, Sequence};
use crate::jobs::jobs;
use crate::lanes::{self, HALF_ONE};
use crate::pipeline::{grid_mut, pieces, stages_of};
use crate::tiled::SIDE;
use crate::{Error, Grid, GridMut, Npu};

/// Of each operand in a phase: enough to hide a barrier.
const MOST_TILES: usize = 512;

/// Some rows of tiles of one head.
#[derive(Clone, Default)]
struct Piece {
    head: usize,
    token_tiles: Range<usize>,
    /// Those that hold their groups. There is at most one more of these.
    group_tiles: Range<usize>,
}

/// Works in place on `sums`. All three are `[head][row tile][channel tile]`, and a head is `width`
/// tiles wide.
pub(crate) fn unpool(
    npu: &mut Npu<'_>,
    sequence: Sequence<'_>,
    [gates, pooled]: [&[Tile]; 2],
    width: usize,
    sums: &mut [Tile],
) -> Result<(), Error> {
    let (threads, mut vtcm) = npu.parts();
    let heads = sums.len() / width / sequence.tiles();
    let row_bytes = width * size_of::<Tile>();
    vtcm.require(9 * row_bytes)?;
    let rows = ((vtcm.remaining() / row_bytes - 2) / 7).min(MOST_TILES / width);
    let mut sum_ring = vtcm.take_each::<Tile, 3>(rows * width)?;
    let mut gate_ring = vtcm.take_each::<Tile, 2>(rows * width)?;
    let mut pooled_ring = vtcm.take_each::<Tile, 2>((rows + 1) * width)?;

    let all = (0..heads).flat_map(|head| {
        pieces(sequence.tiles(), rows).map(move |token_tiles| {
            let groups = sequence.groups_in(&token_tiles);
            Piece {
                head,
                token_tiles,
                group_tiles: groups.start / SIDE..groups.end.div_ceil(SIDE),
            }
        })
    });
    let place = |head: usize, rows: &Range<usize>, all: &[Tile]| {
        let first = head * (all.len() / heads);
        first + rows.start * width..first + rows.end * width
    };
    for [load, add, store] in stages_of(all, Piece::default()) {
        let [arriving, arrived, finished] = &mut sum_ring;
        let ([next_gates, own_gates], [next_pooled, own_pooled]) =
            (&mut gate_ring, &mut pooled_ring);
        let each = zip(arrived.chunks_mut(width), own_gates.chunks(width));
        let (own_pooled, fault) = (&**own_pooled, threads.fault());
        let work = jobs(
            zip(add.token_tiles.clone(), each),
            |(tile, (sums, gates))| {
                let pooled = (own_pooled, add.group_tiles.start * SIDE);
                fault.check_halves(add_groups(sequence.cut(tile), pooled, gates, sums));
            },
        );
        let places = [&load, &store].map(|piece| place(piece.head, &piece.token_tiles, gates));
        let gates = &gates[places[0].clone()];
        let pooled = &pooled[place(load.head, &load.group_tiles, pooled)];
        let [source, destination] = sums.get_disjoint_mut(places).expect("pieces share no tile");
        threads.phase(work, |lead| {
            for (from, to) in [
                (&*source, arriving),
                (gates, next_gates),
                (pooled, next_pooled),
            ] {
                lead.copy(Grid::from(from), grid_mut(to, 1, from.len()));
            }
            lead.copy(
                Grid::from(&finished[..destination.len()]),
                GridMut::from(destination),
            );
        });
        sum_ring.rotate_right(1);
        gate_ring.rotate_right(1);
        pooled_ring.rotate_right(1);
    }
    Ok(())
}

/// One row of tiles. `pooled` starts at `first_group`. Returns the sums' largest magnitudes.
fn add_groups(
    cut: Cut,
    (pooled, first_group): (&[Tile], usize),
    gates: &[Tile],
    sums: &mut [Tile],
) -> Vector {
    let (width, mut peak) = (sums.len(), lanes::opaque_zero());
    for (group, tokens) in cut.parts() {
        let group = group - first_group;
        // A vector holds two tokens. Where only one is the group's, the other gains zero.
        let whole = tokens.start.div_ceil(2)..tokens.end / 2;
        let parts = [
            (tokens.start / 2..whole.start, 0xFFFF_0000),
            (whole.end..tokens.end.div_ceil(2), 0xFFFF),
            (whole, u32::MAX),
        ];
        let tiles = zip(&pooled[group / SIDE * width..], zip(gates, &mut *sums));
        for (Tile(pooled), (Tile(gates), Tile(sums))) in tiles {
            let pair = pooled[group % SIDE / 2];
            let row = match group % 2 {
                0 => lanes::twice(pair),
                _ => hvx::vh_vshuffo_vhvh(pair, pair),
            };
            for (pairs, halves) in parts.iter().filter(|(pairs, _)| !pairs.is_empty()) {
                let row = hvx::v_vand_vv(row, Vector::splat_w(*halves));
                peak = add_gated_row(row, &gates[pairs.clone()], &mut sums[pairs.clone()], peak);
            }
        }
    }
    peak
}

#[inline(never)]
fn add_gated_row(row: Vector, gates: &[Vector], sums: &mut [Vector], mut peak: Vector) -> Vector {
    for (&gate, sum) in hot!(64, zip(gates, sums)) {
        let gated = hvx::wqf32_vmpy_vhfvhf(gate, row);
        let wide = hvx::wqf32_vmpy_vhfvhf(*sum, Vector::splat_h(HALF_ONE));
        *sum = hvx::vhf_equals_wqf32(Qf32Pair::new(
            hvx::vqf32_vadd_vqf32vqf32(gated.lo(), wide.lo()),
            hvx::vqf32_vadd_vqf32vqf32(gated.hi(), wide.hi()),
        ));
        peak = lanes::half_peak_of(peak, *sum);
    }
    peak
}
