//! The mean of each group, as a product on HMX: `shares x tokens`, where a token's *share* is one
//! over its group's size in that group's row, and zero in the others.
//!
//! A piece is 32 groups and some columns of tiles. Four stages overlap:
//!
//! ```text
//! DMA  tokens in       HVX  make the shares
//! HMX  product
//! HVX  transpose, if the tokens were transposed
//! DMA  means out
//! ```

use core::iter::zip;
use core::ops::Range;

use half::f16;
use heterovdiff_layout::program::limits;
use hvx_hmx_sys::{Bias, Tile, Vector, hot, hvx};

use super::Sequence;
use crate::jobs::{Jobs, jobs};
use crate::pipeline::{grid, grid_mut, pieces, stages_of};
use crate::tiled::{SIDE, TiledMut, transpose};
use crate::{Error, GridMut, Npu};

/// The most tiles that 32 groups reach into.
const DEEPEST: usize = limits::GROUP_SIZE + 1;
/// Each is a copy in and perhaps one out, and a phase's queue has room for so many.
const MOST_COLUMNS: usize = crate::lead::DESCRIPTORS / 2;

#[derive(Clone, Default)]
struct Piece {
    group_tile: usize,
    token_tiles: Range<usize>,
    /// Channel tiles, counted through the heads.
    columns: Range<usize>,
}

/// `input` is `[head][token tile][channel tile]`, with each tile transposed if it `is_transposed`.
/// `means` is `[head][group tile][channel tile]`, and a head is `width` tiles wide.
pub(crate) fn pool(
    npu: &mut Npu<'_>,
    sequence: Sequence<'_>,
    (input, is_transposed): (&[Tile], bool),
    width: usize,
    means: &mut [Tile],
) -> Result<(), Error> {
    let (threads, mut vtcm) = npu.parts();
    let heads = input.len() / width / sequence.tiles();
    let group_tiles = means.len() / width / heads;
    let mut means = TiledMut::new(GridMut::dense(means, width), heads);

    let deepest = DEEPEST.min(sequence.tiles());
    let mut shares = vtcm.take_each::<Tile, 2>(deepest)?;
    let mut results = vtcm.take_each::<Tile, 3>(MOST_COLUMNS)?;
    let bias = vtcm.take::<Bias>(1)?;
    vtcm.require(2 * deepest * size_of::<Tile>())?;
    let room = vtcm.remaining() / (2 * size_of::<Tile>());
    let mut tokens = vtcm.take_each::<Tile, 2>(room)?;
    threads.phase(jobs(bias.iter_mut(), |bias| *bias = Bias::IDENTITY), |_| ());

    let all = (0..group_tiles).flat_map(|group_tile| {
        let [first, last] = [0, SIDE - 1].map(|at| sequence.tokens_of(group_tile * SIDE + at));
        let token_tiles = first.start / SIDE..last.end.div_ceil(SIDE);
        let most = MOST_COLUMNS.min(room / token_tiles.len());
        pieces(heads * width, most).map(move |columns| Piece {
            group_tile,
            token_tiles: token_tiles.clone(),
            columns,
        })
    });
    for [load, multiply, turn, store] in stages_of(all, Piece::default()) {
        let ([next_shares, ready], [arriving, arrived]) = (&mut shares, &mut tokens);
        let [products, turning, finished] = &mut results;
        let fresh = &mut next_shares[..load.token_tiles.len()];
        let making = jobs(core::iter::once(fresh), |tiles| {
            make_shares(sequence, &load, tiles);
            if !is_transposed {
                transpose(tiles);
            }
        });
        let turning = &mut turning[..turn.columns.len() * usize::from(is_transposed)];
        let work = making.and(jobs(turning.chunks_mut(4), transpose));
        threads.phase(work, |lead| {
            let depth = load.token_tiles.len();
            for (column, to) in zip(load.columns.clone(), arriving.chunks_mut(depth.max(1))) {
                let head = &input[column / width * sequence.tiles() * width..];
                let channel = column % width..column % width + 1;
                let from =
                    grid(head, sequence.tiles(), width).part(load.token_tiles.clone(), channel);
                lead.copy(from, grid_mut(to, depth, 1));
            }
            let from = grid(finished, 1, store.columns.len());
            (means.reborrow()).store(lead, store.group_tile, store.columns.start, from);

            let shares = &ready[..multiply.token_tiles.len()];
            let products = &mut products[..multiply.columns.len()];
            for (tokens, product) in zip(arrived.chunks(shares.len().max(1)), products) {
                lead.bias(&bias[0]);
                match is_transposed {
                    true => lead.accumulate(tokens, shares),
                    false => lead.accumulate(shares, tokens),
                }
                lead.store(product);
            }
        });
        shares.rotate_right(1);
        tokens.rotate_right(1);
        results.rotate_right(1);
    }
    Ok(())
}

/// A token a row, and a group a column.
fn make_shares(sequence: Sequence<'_>, piece: &Piece, tiles: &mut [Tile]) {
    let mut lanes = [[0_u32; SIDE]; 3];
    for group in 0..SIDE {
        let tokens = sequence.tokens_of(piece.group_tile * SIDE + group);
        let start = tokens.start - piece.token_tiles.start * SIDE;
        let share = f16::from_f32(1.0 / tokens.len().max(1) as f32).to_bits();
        for (lanes, value) in zip(&mut lanes, [start as u16, tokens.len() as u16, share]) {
            lanes[group] = u32::from(value) * 0x1_0001;
        }
    }
    fill_shares(
        &lanes.map(Vector::from_lanes),
        bytemuck::cast_slice_mut(tiles),
    );
}

#[inline(never)]
fn fill_shares(&[starts, sizes, shares]: &[Vector; 3], pairs: &mut [Vector]) {
    // Each token's place in each group. Before the group it wraps around, and so is too large too.
    let mut places = hvx::vh_vsub_vhvh(hvx::v_vsplat_r(1 << 16), starts);
    for pair in hot!(64, pairs) {
        *pair = hvx::v_vand_qv(hvx::q_vcmp_gt_vuhvuh(sizes, places), shares);
        places = hvx::vh_vadd_vhvh(places, Vector::splat_h(2));
    }
}
