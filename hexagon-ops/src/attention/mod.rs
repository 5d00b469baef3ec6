//! FlashAttention: `softmax(scale * Q K^T + mask) V`, in memory that is linear in the rows.
//!
//! HMX has a scale and a bias for each column, so everything is computed transposed, with a query
//! a column. HMX then scales the scores and subtracts each query's running peak before it rounds
//! them to FP16, and every statistic on HVX is lane-wise. For each chunk of up to 1,024 keys:
//!
//! ```text
//! HMX  scores      = scale * (K Q^T - reference)        FP16, near zero where it matters
//! HVX  weights     = 2^(scores - top of the chunk)      and their sum, in FP32
//! HMX  partial     = V^T weights / (a bound on the sum) the PV product: it cannot saturate
//! HVX  accumulator = accumulator * earlier + partial * latest    FP32, by powers of two
//! ```
//!
//! The *reference* is a query's peak so far, which starts from a sample of the keys. If a chunk's peak
//! turns out to be far from it, the scores have lost bits, and HMX retries them with the new peak.
//!
//! At [`Precision::Int8`], attention with no mask makes its scores from 8-bit queries and keys instead.

mod append;
mod heads;
mod integer;
mod items;
mod merge;
mod plan;
mod queries;
mod seed;
mod select;
mod softmax;
mod sparse;
mod stream;
mod subtraction;
mod tiles;

use half::f16;
use heterovdiff_layout::program::Precision;
use hvx_hmx_sys::{Tile, Vector, hvx};

pub(crate) use self::append::Append;
pub use self::heads::Heads;
use self::plan::Footprint;
pub(crate) use self::select::select;
pub(crate) use self::sparse::{Lists, sparse};
pub(crate) use self::tiles::{MaskTiles, tiled, tiled_at};
use crate::arena::{ALIGN, Arena};
use crate::convert;
use crate::fault::Fault;
use crate::tiled::transpose;
use crate::{Error, Grid, GridMut, Npu, Operation};

/// What [`forward`] reads. A row is a token, with its heads side by side.
#[derive(Clone, Copy)]
pub struct Inputs<'a> {
    queries: Grid<'a, f16>,
    keys: Grid<'a, f16>,
    values: Grid<'a, f16>,
    mask: Option<Grid<'a, f16>>,
}

impl<'a> Inputs<'a> {
    /// `queries` is `[queries][heads * head_dim]`, and the others `[keys][kv_heads * head_dim]`.
    #[must_use]
    pub const fn new(queries: Grid<'a, f16>, keys: Grid<'a, f16>, values: Grid<'a, f16>) -> Self {
        Self {
            queries,
            keys,
            values,
            mask: None,
        }
    }

    /// Adds `mask`, `[queries][keys]`, to the scaled scores of every head. Minus infinity hides a
    /// key, and so does any value that takes its score below -11,090.
    #[must_use]
    pub const fn with_mask(mut self, mask: Grid<'a, f16>) -> Self {
        self.mask = Some(mask);
        self
    }
}

/// Bytes of scratch for [`forward`]: a copy of each input, padded to whole tiles.
///
/// # Errors
/// If `heads` is not supported.
pub fn scratch_bytes(heads: &Heads, masked: bool) -> Result<usize, Error> {
    heads.validate()?;
    let (queries, keys) = heads.tiles();
    let mask = usize::from(masked) * heads.query_tiles() * heads.key_tiles();
    let tiles = [queries, keys, keys, mask].map(|tiles| tiles.saturating_mul(size_of::<Tile>()));
    let bytes = tiles.into_iter().fold(ALIGN, usize::saturating_add);
    Error::unless(
        isize::try_from(bytes).is_ok(),
        "the tensors must fit the address space",
    )?;
    Ok(bytes)
}

/// The least VTCM for [`forward`] at any precision, always under 4 MiB. With more, the keys are read less often.
///
/// # Errors
/// If `heads` is not supported.
pub fn vtcm_bytes(heads: &Heads, masked: bool) -> Result<usize, Error> {
    heads.validate()?;
    Ok(least_vtcm(Precision::Int8, heads, masked))
}

fn least_vtcm(precision: Precision, heads: &Heads, masked: bool) -> usize {
    let halves = Footprint::of(heads, masked).least();
    let integers = integer::applies(precision, heads, masked).then(|| integer::least_vtcm(heads));
    integers.unwrap_or(halves).max(convert::VTCM_BYTES)
}

/// Writes the attention of each query to `output`, `[queries][heads * head_dim]`.
///
/// | | |
/// |---|---|
/// | Layout | Row-major with any stride. Call once a head for tensors that keep their heads apart |
/// | Alignment | That of `f16`, and none for `scratch` |
/// | Scratch | [`scratch_bytes`], and [`vtcm_bytes`] of VTCM |
/// | Error | Relative L1 of at most 0.01 against FP64, for scores up to about 130. At [`Precision::Int8`], about 0.01 for normal keys and scores of unit size, and more as the keys' range grows beside what tells them apart |
///
/// A query that sees no key gives zeros. No bit of the result depends on the workers, on the size
/// of VTCM or on what the scratch held.
///
/// # Errors
/// If a size is refused or a buffer is short. [`Error::Overflow`] if a query, key or value is not
/// below 65,504 in size, or a query's largest score is beyond 11,090 either way; integer scores
/// have no such limit.
/// [`Error::NotFinite`] if the mask holds NaN or plus infinity.
pub fn forward(
    npu: &mut Npu<'_>,
    heads: &Heads,
    inputs: Inputs<'_>,
    mut output: GridMut<'_, f16>,
    scratch: &mut [u8],
) -> Result<(), Error> {
    let masked = inputs.mask.is_some();
    let (needed, found) = (scratch_bytes(heads, masked)?, scratch.len());
    check_sizes(heads, &inputs, output.as_grid())?;
    if found < needed {
        return Err(Error::Scratch { needed, found });
    }
    let least = least_vtcm(npu.precision(), heads, masked);
    npu.parts().1.require(least - ALIGN)?;

    let mut scratch = Arena::new(scratch);
    let (query_tiles, key_tiles) = heads.tiles();
    let queries = scratch.take::<Tile>(query_tiles)?;
    let [keys, values] = scratch.take_each::<Tile, 2>(key_tiles)?;
    npu.scope(Operation::Attention, |npu| {
        let check = |_: &mut [Tile], peak, fault: &Fault| fault.check_halves(peak);
        tile_heads(npu, heads, inputs.queries, queries, &check)?;
        tile_heads(npu, heads, inputs.keys, keys, &check)?;
        tile_heads(npu, heads, inputs.values, values, &|tiles, peak, fault| {
            fault.check_halves(peak);
            transpose(tiles);
        })?;
        let mut mask = None;
        if let Some(rows) = inputs.mask {
            let tiles = scratch.take(heads.query_tiles() * heads.key_tiles())?;
            let mut tiles = GridMut::dense(tiles, heads.key_tiles());
            convert::tile_with(npu, rows, tiles.reborrow(), |tiles, _, fault| {
                prepare_mask(tiles, fault)
            })?;
            mask = Some(MaskTiles {
                tiles: tiles.into(),
                head_step: 0,
                per_query: true,
            });
        }

        tiled(npu, heads, queries, [keys, values], mask)?;

        let by_head = output.reborrow().blocks(heads.queries, heads.head_dim);
        for ((_, _, rows), tiles) in by_head.zip(queries.chunks(query_tiles / heads.count)) {
            convert::untile(npu, Grid::dense(tiles, heads.width()), rows)?;
        }
        Ok(())
    })
}

fn check_sizes(heads: &Heads, inputs: &Inputs<'_>, output: Grid<'_, f16>) -> Result<(), Error> {
    let queries = (heads.queries, heads.count * heads.head_dim);
    let keys = (heads.keys, heads.kv_count * heads.head_dim);
    let mask = (heads.queries, heads.keys);
    for (grid, (rows, columns), [column, row]) in [
        (Some(inputs.queries), queries, ["query column", "query row"]),
        (Some(inputs.keys), keys, ["key column", "key row"]),
        (Some(inputs.values), keys, ["value column", "value row"]),
        (inputs.mask, mask, ["mask column", "mask row"]),
        (Some(output), queries, ["output column", "output row"]),
    ] {
        if let Some(grid) = grid {
            Error::check_len(row, columns, grid.columns())?;
            Error::check_len(column, rows, grid.rows())?;
        }
    }
    Ok(())
}

fn tile_heads(
    npu: &mut Npu<'_>,
    heads: &Heads,
    rows: Grid<'_, f16>,
    tiles: &mut [Tile],
    finish: &(dyn Fn(&mut [Tile], Vector, &Fault) + Sync),
) -> Result<(), Error> {
    let size = heads.head_dim;
    let by_head = tiles.chunks_mut(convert::tile_count(rows.rows(), size));
    for (head, tiles) in by_head.enumerate() {
        let rows = rows.column_range(head * size..(head + 1) * size);
        convert::tile_with(npu, rows, GridMut::dense(tiles, heads.width()), finish)?;
    }
    Ok(())
}

/// Makes minus infinity finite, since HMX multiplies the mask by zeros too.
fn prepare_mask(tiles: &mut [Tile], fault: &Fault) {
    let [least, minus_infinity, largest] =
        [f16::MIN, f16::NEG_INFINITY, f16::MAX].map(|value| Vector::splat_h(value.to_bits()));
    // As integers, only NaNs and plus infinity lie beyond these two.
    let (mut negative, mut positive) = (minus_infinity, largest);
    for values in bytemuck::cast_slice_mut::<_, Vector>(tiles) {
        negative = hvx::vuh_vmax_vuhvuh(negative, *values);
        positive = hvx::vh_vmax_vhvh(positive, *values);
        *values = hvx::vuh_vmin_vuhvuh(*values, least);
    }
    let beyond = hvx::v_vor_vv(
        hvx::v_vxor_vv(negative, minus_infinity),
        hvx::v_vxor_vv(positive, largest),
    );
    if crate::fault::any_bits(beyond) != 0 {
        fault.not_finite();
    }
    transpose(tiles);
}
