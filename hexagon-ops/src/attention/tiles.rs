//! Attention on tensors that are already tiled.

use heterovdiff_layout::program::Precision;
use hvx_hmx_sys::{Tile, Vector, hvx};

use super::heads::Heads;
use super::integer;
use super::items::Item;
use super::plan::{Buffers, Footprint};
use super::queries::Queries;
use super::softmax::{QUERY_OF_LANE, Softmax};
use super::stream::KeyStream;
use crate::arena::Arena;
use crate::jobs::jobs;
use crate::npu::Threads;
use crate::tiled::SIDE;
use crate::{Error, Grid, Npu};

/// An additive mask in tiles, which are finite and transposed.
#[derive(Clone, Copy)]
pub(crate) struct MaskTiles<'a> {
    /// Rows of key tiles.
    pub(crate) tiles: Grid<'a, Tile>,
    /// Rows from one head to the next; 0 if the heads share the mask.
    pub(crate) head_step: usize,
    /// If not, a head has one row of tiles, in which every query is alike.
    pub(crate) per_query: bool,
}

impl<'a> MaskTiles<'a> {
    /// The key tiles for query tile `index` of the heads that share `key_head`.
    pub(super) fn row(&self, heads: &Heads, key_head: usize, index: usize) -> &'a [Tile] {
        let head = key_head * heads.group() + index / heads.query_tiles();
        let within = heads.query_tile(index) * usize::from(self.per_query);
        self.tiles.row(head * self.head_step + within)
    }
}

/// Replaces `queries` by their attention to the keys and values, inside the caller's scope.
///
/// Each tensor is `[head][row tile][channel tile]` in ordinary memory, and every tile of values is
/// transposed. Padding rows may hold any finite values. The keys and the values may each have room
/// for more rows, as a cache does: every head has an equal share of the tiles.
pub(crate) fn tiled(
    npu: &mut Npu<'_>,
    heads: &Heads,
    queries: &mut [Tile],
    keys_values: [&[Tile]; 2],
    mask: Option<MaskTiles<'_>>,
) -> Result<(), Error> {
    tiled_at(npu.precision(), npu, heads, queries, keys_values, mask)
}

/// As [`tiled`], at a `precision` that may be finer than the NPU's.
pub(crate) fn tiled_at(
    precision: Precision,
    npu: &mut Npu<'_>,
    heads: &Heads,
    queries: &mut [Tile],
    keys_values: [&[Tile]; 2],
    mask: Option<MaskTiles<'_>>,
) -> Result<(), Error> {
    heads.validate()?;
    let (query_tiles, key_tiles) = heads.tiles();
    Error::check_len("query tiles", query_tiles, queries.len())?;
    for tiles in keys_values {
        Error::check_len("key or value tiles", key_tiles, tiles.len().min(key_tiles))?;
    }
    // Heads can share a tile only if they can share the tile of the mask that is added to it.
    let is_uniform = mask.is_none_or(|mask| mask.head_step == 0 && !mask.per_query);
    let head_rows = heads.folded_rows().filter(|_| is_uniform).unwrap_or(SIDE);

    let tries_integers = integer::applies(precision, heads, mask.is_some());
    let (threads, vtcm) = npu.parts();
    let rows = (heads.group() * heads.query_tiles() * head_rows).div_ceil(SIDE);
    let softmax = Softmax::new(heads, threads.fault(), mask.is_some(), head_rows);
    let [keys, values] = keys_values.map(|tiles| (tiles, tiles.len() / heads.kv_count));
    let stream = KeyStream {
        threads: &threads,
        heads,
        softmax: &softmax,
        queries: Queries {
            per_key_head: query_tiles / heads.kv_count,
            width: heads.width(),
            head_rows,
        },
        keys,
        values,
        mask,
        gain: &[],
    };
    let in_halves = |mut vtcm: Arena<'_>, key_heads, queries: &mut [Tile]| {
        let footprint = Footprint::of(heads, mask.is_some());
        vtcm.require(footprint.least_aligned())?;
        let group = footprint.group(vtcm.remaining());
        let gain = diagonal(&threads, &mut vtcm, softmax.subtraction.gain)?;
        let buffers = Buffers::new(&mut vtcm, heads, mask.is_some(), group)?;
        let items = Item::all(heads, key_heads, rows, [group, 1]);
        KeyStream { gain, ..stream }.run(items, buffers, queries);
        Ok(())
    };
    match tries_integers {
        true => integer::run(&stream, vtcm, queries, in_halves),
        false => in_halves(vtcm, 0..heads.kv_count, queries),
    }
}

/// One tile with the FP16 `value` along its diagonal.
pub(super) fn diagonal<'v>(
    threads: &Threads<'_>,
    vtcm: &mut Arena<'v>,
    value: u16,
) -> Result<&'v [Tile], Error> {
    let tiles = vtcm.take::<Tile>(1)?;
    let fill = jobs(tiles.iter_mut(), |Tile(pairs)| {
        for (pair, even) in pairs.iter_mut().zip((0..).step_by(2)) {
            let rows = Vector::splat_w((even + 1) << 16 | even);
            let diagonal = hvx::q_vcmp_eq_vhvh(rows, QUERY_OF_LANE);
            *pair = hvx::v_vand_qv(diagonal, Vector::splat_h(value));
        }
    });
    threads.phase(fill, |_| ());
    Ok(tiles)
}
