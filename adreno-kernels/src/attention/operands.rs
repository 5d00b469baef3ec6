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
const RUNS: Slot = Slot::scratch("column runs");
const SUMMARY: Slot = Slot::scratch("column summary");
const SURVEY_ROWS: usize = 128;

/// The rows of the summary, as the kernels number them.
#[derive(Clone, Copy)]
enum Row {
    KeyMean,
    KeyGain,
    QueryGain,
    ValueMean,
    ValueReach,
}

pub(crate) fn program() -> Program {
    rows::base("attention-operands", BLOCK * size_of::<f32>())
        .define("SURVEY_ROWS", SURVEY_ROWS)
        .fragment(include_str!("../cl/attention_operands.cl"))
}

/// A problem's operands in INT8.
pub(super) struct Quantised {
    pub queries: Panels,
    pub keys: Panels,
    /// They are transposed, and take as much room as the keys.
    pub values: Panels,
    /// The quads in a row of the summary, if the channels were evened out.
    summary_quads: Option<usize>,
}

impl Quantised {
    /// Plans the rounding. Only if `is_centred` may one row affect another's.
    pub fn plan(builder: &mut Builder, problem: &Problem, is_centred: bool) -> Self {
        let Problem { q, k, v, .. } = *problem;
        let [queries, keys, values] =
            [(BRIEF_PANELS, q), (KEYS, k), (VALUES, v)].map(|(slots, rows)| {
                let head_dim = problem.attention.head_dim;
                slots.sized(rows.width / head_dim, rows.rows, BLOCK, head_dim)
            });
        let quantised = Self {
            queries,
            keys,
            values,
            summary_quads: is_centred.then_some(k.width / 4),
        };
        if is_centred {
            quantised.summarise(builder, problem);
        }
        quantised.heads(builder, q, queries, None, Row::QueryGain);
        quantised.heads(builder, k, keys, Some(Row::KeyMean), Row::KeyGain);

        let call = quantised.rounding(builder, "quantise_values", v, values);
        call.words([is_centred.into()])
            .float(problem.last_key_bonus())
            .optional(Some(values.values()))
            .optional(Some(values.scales()))
            .words([problem.lists()])
            .optional(Some(problem.redone()))
            .done(0, rounding_traffic(v, values));
        quantised
    }

    /// The summary, and where its rows of the values' means and reaches start.
    pub fn value_summary<'a>(&self, call: Call<'a>) -> Call<'a> {
        let rows = [Row::ValueMean, Row::ValueReach].map(|row| self.start_of(Some(row)));
        call.optional(self.summary()).words(rows)
    }

    fn summary(&self) -> Option<(Slot, usize)> {
        let bytes = |quads| (Row::ValueReach as usize + 1) * quads * size_of::<[f32; 4]>();
        self.summary_quads.map(|quads| (SUMMARY, bytes(quads)))
    }

    fn start_of(&self, row: Option<Row>) -> usize {
        let start = row.zip(self.summary_quads);
        start.map_or(Call::NONE, |(row, quads)| row as usize * quads)
    }

    fn summarise(&self, builder: &mut Builder, &Problem { q, k, v, .. }: &Problem) {
        let mut end = 0;
        let [_, keys_at, values_at] = [q, k, v].map(|source| {
            let (quads, runs) = (source.width / 4, source.rows.div_ceil(SURVEY_ROWS));
            let start = end;
            end += 3 * runs * quads;
            let groups = (runs * quads).div_ceil(BLOCK);
            builder
                .call_in(Source::AttentionOperands, "survey", groups)
                .words([source.rows, quads])
                .tensor(source)
                .buffer(RUNS, 16 * end)
                .words([start])
                .done(0, Traffic::streamed(source.bytes() + 16 * (end - start)));
            start
        });
        let (quads, words) = (k.width / 4, self.keys.width / 4);
        builder
            .call_in(
                Source::AttentionOperands,
                "summarise",
                quads.div_ceil(BLOCK),
            )
            .words([q.rows, k.rows, quads, words, q.width / k.width])
            .buffer(RUNS, 16 * end)
            .words([keys_at, values_at])
            .optional(self.summary())
            .done(0, Traffic::streamed(16 * end));
    }

    fn heads(
        &self,
        builder: &mut Builder,
        source: View,
        panels: Panels,
        mean: Option<Row>,
        gain: Row,
    ) {
        self.rounding(builder, "quantise_heads", source, panels)
            .words([panels.segments / self.keys.segments])
            .words([self.start_of(mean), self.start_of(Some(gain))])
            .optional(Some(panels.values()))
            .optional(Some(panels.scales()))
            .done(0, rounding_traffic(source, panels));
    }

    /// A dispatch with a work-group for each block of each head, and the arguments that both kernels start with.
    fn rounding<'a>(
        &self,
        builder: &'a mut Builder,
        kernel: &'static str,
        source: View,
        panels: Panels,
    ) -> Call<'a> {
        let groups = panels.segments * panels.padded_rows / BLOCK;
        builder
            .call_in(Source::AttentionOperands, kernel, groups)
            .words([source.rows, panels.segments, panels.width / 4])
            .tensor(source)
            .optional(self.summary())
    }
}

fn rounding_traffic(source: View, panels: Panels) -> Traffic {
    Traffic::streamed(source.bytes() + panels.values().1 + panels.scales().1)
}
