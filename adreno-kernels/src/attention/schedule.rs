//! Attention's dispatches.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use super::form::{BLOCK, Form};
use crate::gemm::{Operand, Product};
use crate::plan::{Builder, Call, Slot};
use crate::rows::{BRIEF_PANELS, BRIEF_VALUES, PanelSlots, Panels, Transform, summary_bytes};
use crate::source::Source;
use crate::strided::Strided;
use crate::tensor::View;
use crate::traffic::WAVE;
use crate::{Attention, Element, Epilogue, Kernels, Mixing, Traffic};

const QUERIES: PanelSlots = BRIEF_PANELS;
const KEYS: PanelSlots = PanelSlots::new("key panels", "key scales");
const KEY_SUMMARY: Slot = Slot::scratch("key summary");
const VALUES: Slot = BRIEF_VALUES;
const VALUE_SUMMARY: Slot = Slot::scratch("value summary");
const SCORES: Slot = Slot::scratch("scores");
const PROBABILITIES: Slot = Slot::scratch("probabilities");
const PEAKS: Slot = Slot::scratch("block peaks");
/// The most queries whose scores the split form keeps at a time.
const STRIP: usize = 768;

/// What is added to the scores of one batch.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Mask {
    /// With a channel for each key.
    pub values: Strided,
    /// The largest value that hides a key.
    pub hides: f32,
}

impl Mask {
    /// The mask of [`Attention::mask`].
    pub fn of_rows(view: View) -> Self {
        Self {
            values: Strided::of_rows(view, 1),
            hides: -1e30,
        }
    }
}

/// Room in `slots` for each head's INT8 keys.
pub(crate) const fn key_panels(
    slots: PanelSlots,
    heads: usize,
    keys: usize,
    head_dim: usize,
) -> Panels {
    slots.sized(heads, keys, BLOCK, head_dim)
}

impl Builder {
    /// Removing the keys' mean shifts all of a query's scores alike, and frees the INT8 range.
    pub fn quantise_keys(&mut self, k: View, panels: Panels) {
        let mean = Transform::Centre(self.summarise(k, KEY_SUMMARY));
        self.quantise_transformed(k, mean, None, Element::F32, panels);
    }
}

/// One attention being planned.
pub(crate) struct Attending<'a> {
    attention: &'a Attention,
    form: Form,
    queries: Panels,
    pub keys: Panels,
}

impl<'a> Attending<'a> {
    pub fn new(attention: &'a Attention, kernels: &Kernels) -> Self {
        let form = Form::new(attention, kernels);
        Self {
            attention,
            form,
            queries: QUERIES.sized(
                attention.heads,
                attention.queries,
                form.variant.queries,
                attention.head_dim,
            ),
            keys: key_panels(KEYS, attention.kv_heads, attention.keys, attention.head_dim),
        }
    }

    /// All that follows [`Builder::quantise_keys`] into [`keys`](Self::keys). The output may replace `q`.
    pub fn attend(
        &self,
        builder: &mut Builder,
        q: View,
        v: View,
        mask: Option<Mask>,
        output: View,
    ) {
        if self.attention.mixing == Mixing::Int8 {
            builder.summarise(v, VALUE_SUMMARY);
            builder.transpose_values(v, VALUE_SUMMARY, self.keys.padded_rows, VALUES);
        }
        builder.quantise(q, self.queries);
        if !self.form.variant.split {
            return self.fused(builder, v, mask, output);
        }
        // With very many keys, fewer queries' scores fit a buffer.
        let (tile, all) = (self.form.variant.queries, self.queries.padded_rows);
        let tile_bytes = tile * self.keys.padded_rows * size_of::<f32>();
        let strip = STRIP.min((builder.kernels.profile.buffer_bytes() / tile_bytes).max(1) * tile);
        for head in 0..self.attention.heads {
            for first in (0..all).step_by(strip) {
                self.strip(builder, head, first..all.min(first + strip), mask, output);
            }
        }
    }

    fn fused(&self, builder: &mut Builder, v: View, mask: Option<Mask>, output: View) {
        let Attention {
            queries,
            keys,
            heads,
            head_dim,
            causal,
            mixing,
            ..
        } = *self.attention;
        let (variant, parts) = (self.form.variant, self.parts());
        let per_head = self.queries.padded_rows / variant.queries * parts;
        let (values, value_place, value_bytes) = match mixing {
            Mixing::Int8 => ((VALUES, self.keys.values().1), [0, 0], 1),
            Mixing::Float => (
                (v.slot, v.end()),
                [v.tensor.offset / 4, v.tensor.stride / 4],
                v.tensor.element.bytes(),
            ),
        };
        let sharing = per_head.min(WAVE);
        let traffic = Traffic::common(keys * (head_dim + 8), heads * per_head, sharing)
            + Traffic::common(
                keys * variant.channels() * value_bytes,
                heads * per_head,
                sharing.div_ceil(parts),
            )
            + Traffic::streamed(
                parts
                    * (self.queries.values().1
                        + heads
                            * mask.map_or(0, |mask| queries * keys * mask.values.element.bytes()))
                    + output.bytes(),
            );
        let pairs: usize = if causal {
            (0..queries).map(|later| keys.saturating_sub(later)).sum()
        } else {
            queries * keys
        };

        let call = self
            .call(builder, "attend", heads * per_head)
            .optional(Some(self.queries.values()))
            .optional(Some(self.keys.values()));
        let call = self
            .score_arguments(call, mask)
            .optional(Some(values))
            .words(value_place);
        self.output_arguments(call, output)
            .done(4 * pairs as u64 * (heads * head_dim) as u64, traffic);
    }

    /// The three kernels, for these `rows` of the queries of `head`.
    fn strip(
        &self,
        builder: &mut Builder,
        head: usize,
        rows: Range<usize>,
        mask: Option<Mask>,
        output: View,
    ) {
        let Attention {
            heads,
            kv_heads,
            head_dim,
            ..
        } = *self.attention;
        let (variant, keys) = (self.form.variant, self.keys.padded_rows);
        let (first, queries) = (rows.start, rows.len());
        let (tiles, place) = (queries / variant.queries, [head, first / variant.queries]);
        let scores = View::dense(SCORES, Element::F32, keys, queries);
        let (probabilities, peaks) = (keys * queries, keys / BLOCK * queries * size_of::<f32>());

        let (slot, end) = self.queries.values();
        let operand = Operand {
            slot,
            tiles: (head * self.queries.padded_rows + first) * head_dim,
            scales: 0,
            inputs: head_dim,
            end,
        };
        builder.gemm(&Product {
            segment: head / (heads / kv_heads),
            epilogue: Epilogue::Sums,
            ..Product::new(self.keys, operand, scores)
        });

        let call = self
            .call(builder, "softmax", tiles * keys / BLOCK)
            .words(place)
            .buffer(SCORES, scores.end())
            .words([queries / 4]);
        self.score_arguments(call, mask)
            .buffer(PROBABILITIES, probabilities)
            .buffer(PEAKS, peaks)
            .done(0, Traffic::streamed(scores.bytes() + probabilities + peaks));

        let (parts, groups) = (self.parts(), tiles * self.parts());
        let traffic = Traffic::common(keys * variant.channels(), groups, WAVE.div_ceil(parts))
            + Traffic::streamed(
                parts * (probabilities + peaks)
                    + queries * head_dim * output.tensor.element.bytes(),
            );
        let call = self
            .call(builder, "multiply_values", groups)
            .words(place)
            .buffer(PROBABILITIES, probabilities)
            .buffer(PEAKS, peaks)
            .buffer(VALUES, self.keys.values().1);
        self.output_arguments(call, output)
            .done(2 * (probabilities * head_dim) as u64, traffic);
    }

    /// Work-groups that share a head's output channels.
    const fn parts(&self) -> usize {
        self.attention.head_dim / self.form.variant.channels()
    }

    /// A dispatch with its `SIZE_PARAMETERS`.
    fn call<'b>(&self, builder: &'b mut Builder, kernel: &'static str, groups: usize) -> Call<'b> {
        let Attention {
            queries,
            keys,
            heads,
            kv_heads,
            ..
        } = *self.attention;
        builder
            .call_in(Source::Attention(self.form), kernel, groups)
            .words([queries, keys, heads, kv_heads])
    }

    fn score_arguments<'b>(&self, call: Call<'b>, mask: Option<Mask>) -> Call<'b> {
        call.optional(Some(self.queries.scales()))
            .optional(Some(self.keys.scales()))
            .float(self.attention.scale * LOG2_E)
            .float((self.attention.last_key_count as f32).log2())
            .optional(mask.map(|mask| (mask.values.slot, mask.values.end())))
            .words(mask.map_or([0; 5], |Mask { values, .. }| {
                let [_, query, head, key] = values.broadcasting();
                [values.element_code(), values.offset, query, head, key]
            }))
            .float(mask.map_or(0.0, |mask| mask.hides))
    }

    fn output_arguments<'b>(&self, call: Call<'b>, output: View) -> Call<'b> {
        let summary = (
            VALUE_SUMMARY,
            summary_bytes(self.keys.segments * self.keys.width),
        );
        call.optional((self.attention.mixing == Mixing::Int8).then_some(summary))
            .tensor(output)
    }
}
