//! Plans the operations on groups of tokens in `cl/group_operations.cl`.

use heterovdiff_layout::program::{Groups, limits};

use crate::plan::{Builder, Call};
use crate::rows::BRIEF_VALUES;
use crate::source::Source;
use crate::strided::{self, Strided};
use crate::traffic::WAVE;
use crate::{Program, Traffic};

const LANES: usize = 64;
/// The queries that share one read of a key in a selection.
const ROWS: usize = 8;

pub(crate) fn program() -> Program {
    let staged_queries = ROWS * limits::HEAD_SIZE * size_of::<f32>();
    strided::base("group-operations", LANES, staged_queries)
        .define("ROWS", ROWS)
        .define("WIDEST_HEAD", limits::HEAD_SIZE)
        .with_groups()
        .fragment(include_str!("cl/group_operations.cl"))
}

impl Program {
    /// Adds the definitions of groups, and of the indices that their lists become.
    fn with_groups(self) -> Self {
        self.fragment(include_str!("cl/groups.cl"))
            .fragment(include_str!("cl/attention_lists.cl"))
    }

    /// Defines `SPARSE`, and adds what an attention kernel then needs.
    pub(crate) fn sparse_if(self, is_sparse: bool) -> Self {
        let program = self.define("SPARSE", u8::from(is_sparse));
        if is_sparse {
            program.with_groups()
        } else {
            program
        }
    }
}

impl Call<'_> {
    /// `GROUPS_PARAMETERS`.
    pub fn groups(self, groups: &Groups) -> Self {
        let mut words = [0; limits::GROUP_RUNS];
        for (word, (count, size)) in words.iter_mut().zip(groups.runs()) {
            *word = 512 * count.min(limits::TOKENS) + size;
        }
        self.words(words)
    }
}

impl Builder {
    pub fn pool(&mut self, input: Strided, groups: &Groups, output: Strided) {
        self.each_group("pool", input.sizes, groups)
            .operand(Some(input))
            .operand(Some(output))
            .done(0, Traffic::streamed(input.bytes() + output.bytes()));
    }

    /// The `operands` are the input, the gate and the pooled rows. The output may replace the input.
    pub fn unpool(&mut self, operands: [Strided; 3], groups: &Groups, output: Strided) {
        let bytes = operands.iter().chain([&output]).map(Strided::bytes).sum();
        let call = self.each_group("unpool", output.sizes, groups);
        (operands.into_iter().chain([output]))
            .fold(call, |call, tensor| call.operand(Some(tensor)))
            .done(0, Traffic::streamed(bytes));
    }

    pub fn select(&mut self, q: Strided, k: Strided, count: usize, output: Strided) {
        let ([batches, all, heads, channels], [_, keys, kv_heads, _]) = (q.sizes, k.sizes);
        let query_bytes = batches * heads * keys * size_of::<u32>();
        let strip = (self.kernels.profile.strip_bytes() / query_bytes).max(1);
        for first in (0..all).step_by(strip) {
            let queries = strip.min(all - first);
            let (rows, tiles) = (batches * heads * queries, queries.div_ceil(ROWS));
            let (sizes, ranks) = ([first, queries, keys, heads], queries * query_bytes);
            let groups = batches * heads * tiles * keys.div_ceil(LANES);
            let traffic = Traffic::common(k.bytes() * heads / kv_heads, tiles, WAVE)
                + Traffic::streamed(q.bytes() / all * queries + ranks);
            self.call_in(Source::Groups, "score_keys", groups)
                .words(sizes)
                .words([heads / kv_heads, channels])
                .operand(Some(q))
                .operand(Some(k))
                .buffer(BRIEF_VALUES, ranks)
                .done(2 * (rows * keys) as u64 * channels as u64, traffic);
            self.call_in(Source::Groups, "flag_best", rows)
                .words(sizes)
                .words([count])
                .buffer(BRIEF_VALUES, ranks)
                .operand(Some(output))
                .done(0, Traffic::streamed(ranks + output.bytes() / all * queries));
        }
    }

    /// A dispatch with its `PLACE_PARAMETERS`.
    fn each_group(&mut self, kernel: &'static str, sizes: [usize; 4], groups: &Groups) -> Call<'_> {
        let [batches, tokens, heads, channels] = sizes;
        let count = batches * groups.count(tokens) * heads * channels.div_ceil(4);
        self.call_in(Source::Groups, kernel, count.div_ceil(LANES))
            .groups(groups)
            .words([count, tokens, groups.count(tokens), heads, channels])
    }
}
