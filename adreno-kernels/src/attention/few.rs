//! Plans `cl/attention_few.cl`: attention for the few queries of a decoded token.

use std::f32::consts::LOG2_E;

use super::{Lists, Mask};
use crate::plan::{Builder, Slot};
use crate::source::Source;
use crate::strided::{self, Strided};
use crate::traffic::WAVE;
use crate::{Program, Traffic};

/// The most queries for which this is less work than quantising all the keys and values.
pub(crate) const MOST_QUERIES: usize = 16;
/// One for each quad of the widest head.
const LANES: usize = 128;
const ROWS: usize = 8;
/// The keys are cut into runs until there are about this many work-groups.
const ENOUGH_GROUPS: usize = 512;
const RECORDS: Slot = Slot::scratch("attention records");

pub(crate) fn program(is_sparse: bool) -> Program {
    let local_floats = 2 * LANES * 16 + (2 * LANES + LANES / 8) * ROWS;
    let name = ["attention-few", "attention-few-sparse"][usize::from(is_sparse)];
    strided::base(name, LANES, local_floats * size_of::<f32>())
        .sparse_if(is_sparse)
        .fragment(include_str!("../cl/attention_few.cl"))
}

/// One attention on tensors with any strides.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Problem {
    pub q: Strided,
    pub k: Strided,
    pub v: Strided,
    pub mask: Option<Mask>,
    pub sparse: Option<Lists>,
    /// It may replace `q`.
    pub output: Strided,
    pub scale: f32,
    pub causal: bool,
    pub last_key_count: usize,
}

impl Builder {
    pub fn attend_few(&mut self, problem: &Problem) {
        let Problem {
            q,
            k,
            v,
            mask,
            sparse,
            output,
            ..
        } = *problem;
        let (hides, mask) = (mask.map_or(0.0, |it| it.hides), mask.map(|it| it.values));
        let mask = mask.or(sparse.map(|lists| lists.flags));
        let source = Source::FewQueries {
            is_sparse: sparse.is_some(),
        };
        let ([batches, queries, heads, channels], [_, keys, kv_heads, _]) = (q.sizes, k.sizes);
        let (row_tiles, quads) = (
            (queries * heads / kv_heads).div_ceil(ROWS),
            channels.div_ceil(4),
        );
        let per_run = batches * kv_heads * row_tiles;
        let most_runs = ENOUGH_GROUPS.div_ceil(per_run);
        let run_keys = keys.div_ceil(most_runs).next_multiple_of(LANES);
        let runs = keys.div_ceil(run_keys);
        let record = (2 * quads + 1) * size_of::<[f32; 16]>();
        // Room for the most runs, so that the scratch does not grow with a cache.
        let (room, records) = (per_run * most_runs * record, per_run * runs * record);

        let sizes = [queries, heads, kv_heads, channels, runs];
        let traffic = Traffic::common(k.bytes() + v.bytes(), row_tiles, WAVE)
            + Traffic::streamed(q.bytes() + mask.map_or(0, |mask| mask.bytes()) + records);
        let dense = 4 * (batches * queries * q.width()) as u64 * keys as u64;
        let call = self
            .call_in(source, "attend_few", per_run * runs)
            .words(sizes)
            .words([keys, run_keys, problem.causal.into(), mask.is_some().into()])
            .float(problem.scale * LOG2_E)
            .float((problem.last_key_count as f32).log2())
            .float(hides)
            .operand(Some(q))
            .operand(Some(k))
            .operand(Some(v))
            .operand(mask);
        let (call, operations) = match sparse {
            Some(lists) => (call.groups(&lists.groups), lists.share_of(dense, keys)),
            None => (call, dense),
        };
        call.buffer(RECORDS, room).done(operations, traffic);

        let count = batches * queries * heads * quads;
        self.call_in(source, "merge", count.div_ceil(LANES))
            .words(sizes)
            .words([count])
            .buffer(RECORDS, room)
            .operand(Some(output))
            .done(0, Traffic::streamed(records + output.bytes()));
    }
}
