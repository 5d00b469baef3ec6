//! Plans `cl/attention_float.cl`: attention in FP32.

use super::BLOCK;
use super::problem::Problem;
use super::sparse::Indexed;
use crate::plan::Builder;
use crate::source::Source;
use crate::traffic::WAVE;
use crate::{Program, Traffic};

const QUERIES: usize = 64;
const LANES: usize = 4 * QUERIES;

pub(crate) fn program(is_sparse: bool) -> Program {
    // The keys or values, the probabilities, the peaks, and the queries' numbers.
    let local_quads = BLOCK * (8 + 1) + BLOCK * (QUERIES / 4 + 1) + LANES + QUERIES / 4;
    Program::new(
        ["attention-float", "attention-float-sparse"][usize::from(is_sparse)],
        LANES,
        local_quads * size_of::<[f32; 4]>(),
    )
    .define("LANES", LANES)
    .define("QUERIES", QUERIES)
    .sparse_if(is_sparse)
    .fragment(include_str!("../cl/attention_common.cl"))
    .fragment(include_str!("../cl/attention_tiled.cl"))
    .fragment(include_str!("../cl/attention_float.cl"))
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Queries {
    All,
    /// Those that the INT8 kernel's guard has listed.
    Redone,
}

pub(super) fn plan(
    builder: &mut Builder,
    problem: &Problem,
    indexed: Option<&Indexed>,
    queries: Queries,
) {
    let Problem {
        q, k, v, output, ..
    } = *problem;
    let (parts, tiles) = (problem.parts(), problem.tiles(indexed, QUERIES));
    let (groups, is_listed) = (problem.lists() * tiles, queries == Queries::Redone);
    let source = Source::FloatAttention {
        is_sparse: indexed.is_some(),
    };
    let mut call = problem.call(builder, source, "attend_float", groups);
    if let Some(indexed) = indexed {
        call = indexed.arguments(call, QUERIES);
    }
    let call = call
        .words([problem.attention.head_dim / 4, parts])
        .words([
            problem.attention.causal.into(),
            problem.mask.is_some().into(),
        ])
        .float(problem.last_key_bonus())
        .tensor(q)
        .tensor(k)
        .tensor(v)
        .words([is_listed.into()])
        .optional(is_listed.then(|| problem.redone()))
        .tensor(output);
    if is_listed {
        return call.done_if_needed(problem.operations(indexed));
    }
    let streamed = (k.bytes() + v.bytes() / parts) / problem.attention.kv_heads;
    let traffic = problem.key_traffic(streamed, groups, tiles.min(WAVE))
        + Traffic::streamed(parts * q.bytes() + problem.mask_bytes() + output.bytes());
    call.done(problem.operations(indexed), traffic);
}
