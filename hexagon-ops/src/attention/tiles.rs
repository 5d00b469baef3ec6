//! Attention on tensors that are already tiled.

use hvx_hmx_sys::{Tile, Vector, hvx};

use super::heads::Heads;
use super::plan::Footprint;
use super::softmax::{QUERY_OF_LANE, Softmax};
use super::stream::{Mask, Stream};
use crate::arena::Arena;
use crate::jobs::jobs;
use crate::npu::Team;
use crate::pipeline::pieces;
use crate::{Error, Grid, Npu};

/// Replaces `queries` by their attention to `keys` and `values`, inside the caller's scope.
///
/// Each tensor is `[head][row tile][channel tile]` in ordinary memory, and every tile of `values`
/// is transposed. Padding rows may hold any finite values.
pub(crate) fn tiled(
    npu: &mut Npu<'_>,
    heads: &Heads,
    queries: &mut [Tile],
    keys: &[Tile],
    values: &[Tile],
) -> Result<(), Error> {
    masked(npu, heads, queries, keys, values, None)
}

/// As [`tiled`]. `mask` is `[query tile][key tile]`, finite, with every tile transposed.
pub(super) fn masked(
    npu: &mut Npu<'_>,
    heads: &Heads,
    queries: &mut [Tile],
    keys: &[Tile],
    values: &[Tile],
    mask: Option<Grid<'_, Tile>>,
) -> Result<(), Error> {
    heads.validate()?;
    let (query_tiles, key_tiles) = heads.tiles();
    Error::check_len("query tiles", query_tiles, queries.len())?;
    Error::check_len("key tiles", key_tiles, keys.len())?;
    Error::check_len("value tiles", key_tiles, values.len())?;

    let (team, mut vtcm) = npu.parts();
    let footprint = Footprint::of(heads, mask.is_some());
    vtcm.require(footprint.least_aligned())?;
    let plan = footprint.plan(vtcm.remaining(), heads.query_tiles());
    let mask = match mask {
        Some(tiles) => Some(Mask {
            tiles,
            gain: diagonal(&team, &mut vtcm, 1.0 / heads.scale())?,
        }),
        None => None,
    };
    let softmax = Softmax::new(heads, team.fault(), mask.is_some());

    let (width, height) = (heads.width(), heads.key_tiles());
    for (head, queries) in queries.chunks_mut(heads.query_tiles() * width).enumerate() {
        let first = head / (heads.count / heads.kv_count) * height;
        let [keys, values] =
            [keys, values].map(|tiles| Grid::dense(tiles, width).row_range(first..first + height));
        for batch in pieces(heads.query_tiles(), plan.batch) {
            let rows = &mut queries[batch.start * width..batch.end * width];
            let (team, softmax) = (&team, &softmax);
            let stream = Stream {
                team,
                heads,
                softmax,
                plan,
                batch,
                keys,
                values,
                mask,
            };
            stream.run(vtcm.lend(), rows)?;
        }
    }
    Ok(())
}

/// One tile with `value` along its diagonal.
fn diagonal<'v>(team: &Team<'_>, vtcm: &mut Arena<'v>, value: f32) -> Result<&'v [Tile], Error> {
    let tiles = vtcm.take::<Tile>(1)?;
    let fill = jobs(tiles.iter_mut(), |Tile(pairs)| {
        for (pair, even) in pairs.iter_mut().zip((0..).step_by(2)) {
            let rows = Vector::splat_w((even + 1) << 16 | even);
            let diagonal = hvx::q_vcmp_eq_vhvh(rows, QUERY_OF_LANE);
            *pair = hvx::v_vand_qv(diagonal, Vector::splat_hf(value));
        }
    });
    team.phase(fill, |_| ());
    Ok(tiles)
}
