//! Plans `cl/attention_operands.cl`: rounding queries, keys and values to INT8.

use super::BLOCK;
use super::problem::Problem;
use crate::plan::{Builder, Call, Slot};
use crate::rows::{self, BRIEF_PANELS, BRIEF_VALUES, PanelSlots, Panels};
use crate::source::Source;
use crate::tensor::View;
use crate::{Program, Traffic};

const KEYS: PanelSlots = PanelSlots::new("key panels", "key scales");
const VALUES: PanelSlots = PanelSlots {
    values: BRIEF_VALUES,
    scales: Slot::scratch("value scales"),
};
/// The surveys are done with before the values are stored.
const RUNS: Slot = BRIEF_VALUES;
const SUMMARY: Slot = Slot::scratch("column summary");
const SURVEY_ROWS: usize = 192;
const QUAD_BYTES: usize = size_of::<[f32; 4]>();

pub(crate) fn program() -> Program {
    rows::base("attention-operands", BLOCK * size_of::<f32>())
        .define("SURVEY_ROWS", SURVEY_ROWS)
        .fragment(include_str!("../cl/attention_operands.cl"))
}

/// The rows of the summary, in the order in which `summarise` stores them.
#[derive(Clone, Copy)]
enum Row {
    KeyMean,
    KeyGain,
    QueryGain,
    ValueMean,
    ValueReach,
}

/// What evens out the channels: a row of each kind, as wide as the keys.
#[derive(Clone, Copy)]
pub(super) struct Summary {
    quads: usize,
    /// Where the heads in hand start in a row.
    pub first_quad: usize,
}

impl Summary {
    pub fn plan(builder: &mut Builder, problem: &Problem) -> Self {
        let Problem { q, k, v, .. } = *problem;
        let mut end = 0;
        let [_, keys_at, values_at] = [q, k, v].map(|source| {
            let (quads, runs) = (source.width / 4, source.rows.div_ceil(SURVEY_ROWS));
            let (start, len) = (end, 4 * runs * quads);
            end += len;
            let groups = (runs * quads).div_ceil(BLOCK);
            builder
                .call_in(Source::AttentionOperands, "survey", groups)
                .words([source.rows, quads])
                .tensor(source)
                .buffer(RUNS, end * QUAD_BYTES)
                .words([start])
                .done(0, Traffic::streamed(source.bytes() + len * QUAD_BYTES));
            start
        });
        let (quads, words) = (k.width / 4, problem.attention.head_dim / 4);
        let summary = Self {
            quads,
            first_quad: 0,
        };
        builder
            .call_in(
                Source::AttentionOperands,
                "summarise",
                quads.div_ceil(BLOCK),
            )
            .words([q.rows, k.rows, quads, words, q.width / k.width])
            .buffer(RUNS, end * QUAD_BYTES)
            .words([keys_at, values_at])
            .optional(Some(summary.buffer()))
            .done(0, Traffic::streamed(end * QUAD_BYTES));
        summary
    }

    const fn buffer(self) -> (Slot, usize) {
        (
            SUMMARY,
            (Row::ValueReach as usize + 1) * self.quads * QUAD_BYTES,
        )
    }
}

/// A problem's operands in INT8.
pub(super) struct Quantised {
    pub queries: Panels,
    pub keys: Panels,
    /// They are transposed, and take as much room as the keys.
    pub values: Panels,
    summary: Option<Summary>,
}

impl Quantised {
    /// Plans the rounding. Without a `summary`, no row affects another's.
    pub fn plan(builder: &mut Builder, problem: &Problem, summary: Option<Summary>) -> Self {
        let (Problem { q, k, v, .. }, head_dim) = (*problem, problem.attention.head_dim);
        let room = |slots: PanelSlots, source: View| {
            slots.sized(source.width / head_dim, source.rows, BLOCK, head_dim)
        };
        let (queries, keys, values) = (room(BRIEF_PANELS, q), room(KEYS, k), room(VALUES, v));
        let quantised = Self {
            queries,
            keys,
            values,
            summary,
        };
        for (source, panels, rows) in [
            (q, queries, [None, Some(Row::QueryGain)]),
            (k, keys, [Some(Row::KeyMean), Some(Row::KeyGain)]),
        ] {
            let call = rounding(builder, "quantise_heads", source, panels);
            quantised
                .summary_rows(call, rows)
                .words([panels.segments / keys.segments])
                .done(0, rounding_traffic(source, panels));
        }
        quantised
            .value_summary(rounding(builder, "quantise_values", v, values))
            .float(problem.last_key_bonus())
            .words([problem.lists()])
            .optional(Some(problem.redone()))
            .done(0, rounding_traffic(v, values));
        quantised
    }

    /// The summary, and where the values' means and reaches start.
    pub fn value_summary<'a>(&self, call: Call<'a>) -> Call<'a> {
        self.summary_rows(call, [Some(Row::ValueMean), Some(Row::ValueReach)])
    }

    fn summary_rows<'a>(&self, call: Call<'a>, rows: [Option<Row>; 2]) -> Call<'a> {
        let start = |(row, it): (Row, Summary)| row as usize * it.quads + it.first_quad;
        call.optional(self.summary.map(Summary::buffer))
            .words(rows.map(|row| row.zip(self.summary).map_or(Call::NONE, start)))
    }
}

/// A dispatch with a work-group for each block of each head, and the arguments that both kernels start with.
fn rounding<'a>(
    builder: &'a mut Builder,
    kernel: &'static str,
    source: View,
    panels: Panels,
) -> Call<'a> {
    let groups = panels.segments * panels.padded_rows / BLOCK;
    builder
        .call_in(Source::AttentionOperands, kernel, groups)
        .words([source.rows, panels.segments, panels.width / 4])
        .optional(Some(panels.values()))
        .optional(Some(panels.scales()))
        .tensor(source)
}

fn rounding_traffic(source: View, panels: Panels) -> Traffic {
    Traffic::streamed(source.bytes() + panels.values().1 + panels.scales().1)
}
