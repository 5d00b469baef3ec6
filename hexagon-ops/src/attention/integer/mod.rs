//! Attention with 8-bit queries and keys, for [`Precision::Int8`]. The PV product stays in FP16.
//!
//! HMX has no scale for each row, which is a key here. So a head's keys get one for each *channel*,
//! and the queries take those scales in before they are quantised themselves:
//!
//! ```text
//! k8 = 127 * (k - centre) / radius          centre and radius cover the channel of all keys
//! q8 = q * radius / the query's own scale
//! q . k = (q8 . k8) * that scale / 127 + q . centre
//! ```
//!
//! The last term is the same for all keys, so softmax ignores it. `q8 . k8` has a known bound, and
//! its top 16 bits lose less than quantising did. So the scores cannot wrap, and they need no
//! reference, seed or retry.
//!
//! A few keys far from the rest would leave the others too few levels. Such a head keeps FP16, as
//! [its ranges](ranges) decide.

mod plan;
mod quantise;
mod ranges;
mod softmax;
mod stream;

use core::ops::Range;

use heterovdiff_layout::program::Precision;
use hvx_hmx_sys::Tile;

pub(super) use self::plan::least_vtcm;
use self::plan::{Buffers, MEASURED_HEADS, footprint};
use self::stream::IntegerStream;
use super::heads::Heads;
use super::items::Item;
use super::stream::KeyStream;
use crate::Error;
use crate::arena::Arena;
use crate::pipeline::pieces;

/// Whether integer scores are tried. Keys that a query cannot see must not shape its result, as they
/// would through the ranges.
pub(super) fn applies(precision: Precision, heads: &Heads, masked: bool) -> bool {
    /// Quantising a row pays once it meets so many others.
    const MANY: usize = 1024;
    /// Among fewer keys, one outlier passes for the spread of them all.
    const FEWEST: usize = 64;
    let (fewer, more) = (heads.queries.min(heads.keys), heads.queries.max(heads.keys));
    let is_plain = !masked && !heads.causal && heads.last_key_count == 1;
    precision == Precision::Int8 && is_plain && fewer >= (more / 4).clamp(FEWEST, MANY)
}

/// Replaces `tiles`, the queries, by the result. `in_halves` does so for key heads that need FP16.
pub(super) fn run(
    stream: &KeyStream<'_>,
    mut vtcm: Arena<'_>,
    tiles: &mut [Tile],
    in_halves: impl Fn(Arena<'_>, Range<usize>, &mut [Tile]) -> Result<(), Error>,
) -> Result<(), Error> {
    let heads = stream.heads;
    let rows = heads.group() * heads.query_tiles();
    for batch in pieces(heads.kv_count, MEASURED_HEADS) {
        let mut vtcm = vtcm.lend();
        let ranges = vtcm.take(batch.len() * heads.width())?;
        vtcm.require(footprint(heads).least_aligned())?;
        let pairs = footprint(heads).group(vtcm.remaining());
        let suited = ranges::measure(stream, vtcm.lend(), batch.clone(), tiles, ranges)?;
        let mut first = batch.start;
        for run in suited[..batch.len()].chunk_by(bool::eq) {
            let key_heads = first..first + run.len();
            first = key_heads.end;
            if !run[0] {
                in_halves(vtcm.lend(), key_heads, tiles)?;
                continue;
            }
            let integers = IntegerStream {
                stream,
                ranges,
                first_head: batch.start,
            };
            let items = Item::all(heads, key_heads, rows, [pairs, 2]);
            integers.run(items, Buffers::new(&mut vtcm.lend(), heads, pairs)?, tiles);
        }
    }
    Ok(())
}
