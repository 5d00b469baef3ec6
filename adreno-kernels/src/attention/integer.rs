//! Plans attention's INT8 kernels.

use std::ops::Range;

use super::BLOCK;
use super::form::Form;
use super::operands::Quantised;
use super::problem::Problem;
use super::sparse::Indexed;
use super::variant::Reading;
use crate::gemm::{Operand, Product};
use crate::plan::{Builder, Call, Slot};
use crate::source::Source;
use crate::tensor::View;
use crate::traffic::WAVE;
use crate::{Element, Epilogue, Traffic};

const SCORES: Slot = Slot::scratch("scores");
const PEAKS: Slot = Slot::scratch("block peaks");
/// The most queries whose scores the split form keeps at a time.
const STRIP: usize = 768;

pub(super) fn plan(
    builder: &mut Builder,
    problem: &Problem,
    form: Form,
    operands: &Quantised,
    indexed: Option<&Indexed>,
) {
    let attending = Attending {
        problem,
        form,
        operands,
    };
    if !form.variant.split {
        return attending.fused(builder, indexed);
    }
    // With very many keys, fewer queries' scores fit a buffer.
    let tile = form.variant.queries;
    let all = problem.q.rows.next_multiple_of(tile);
    let tile_bytes = tile * attending.operands.keys.padded_rows * size_of::<f32>();
    let strip = STRIP.min((builder.kernels.profile.buffer_bytes() / tile_bytes).max(1) * tile);
    for head in 0..problem.attention.heads {
        for first in (0..all).step_by(strip) {
            attending.strip(builder, head, first..all.min(first + strip));
        }
    }
}

struct Attending<'a> {
    problem: &'a Problem,
    form: Form,
    operands: &'a Quantised,
}

impl Attending<'_> {
    fn fused(&self, builder: &mut Builder, indexed: Option<&Indexed>) {
        let (problem, variant, parts) = (self.problem, self.form.variant, self.problem.parts());
        let Quantised {
            queries,
            keys,
            values,
            ..
        } = *self.operands;
        let per_head = problem.tiles(indexed, variant.queries) * parts;
        let (groups, sharing) = (queries.segments * per_head, per_head.min(WAVE));
        let traffic = problem.key_traffic(problem.k.rows * (keys.width + 16), groups, sharing)
            + problem.key_traffic(
                problem.k.rows * variant.channels(),
                groups,
                sharing.div_ceil(parts),
            )
            + Traffic::streamed(
                parts * queries.values().1 + problem.mask_bytes() + problem.output.bytes(),
            );

        let is_image = variant.reading == Reading::Image;
        let mut call = self.call(builder, "attend", groups);
        if let Some(indexed) = indexed {
            call = indexed.arguments(call, variant.queries);
        }
        let call = call
            .optional(Some(queries.values()))
            .texels_if(is_image, keys.slots.values, keys.values().1)
            .texels_if(is_image, values.slots.values, values.values().1);
        self.output_arguments(self.scale_arguments(call))
            .done(problem.operations(indexed), traffic);
    }

    /// The three kernels, for these `rows` of the queries of `head`.
    fn strip(&self, builder: &mut Builder, head: usize, rows: Range<usize>) {
        let (operands, variant) = (self.operands, self.form.variant);
        let (keys, head_dim) = (operands.keys.padded_rows, operands.keys.width);
        let (first, queries) = (rows.start, rows.len());
        let tiles = queries / variant.queries;
        let scores = View::dense(SCORES, Element::F32, keys, queries);
        let peaks = scores.bytes() / BLOCK;

        let (slot, end) = operands.queries.values();
        let operand = Operand {
            slot,
            tiles: (head * operands.queries.padded_rows + first) * head_dim,
            scales: 0,
            inputs: head_dim,
            end,
        };
        builder.gemm(&Product {
            segment: head / (operands.queries.segments / operands.keys.segments),
            epilogue: Epilogue::Sums,
            ..Product::new(operands.keys, operand, scores)
        });

        let place = [head, first / variant.queries];
        let call = self.call(builder, "softmax", tiles * keys / BLOCK);
        self.scale_arguments(strip_arguments(call, place, scores))
            .done(0, Traffic::streamed(2 * scores.bytes() + peaks));

        let (parts, output) = (self.problem.parts(), self.problem.output.tensor.element);
        let traffic = Traffic::common(
            keys * variant.channels(),
            tiles * parts,
            WAVE.div_ceil(parts),
        ) + Traffic::streamed(
            parts * (scores.bytes() + peaks) + queries * head_dim * output.bytes(),
        );
        let call = self.call(builder, "mix_values", tiles * parts);
        let call = strip_arguments(call, place, scores).optional(Some(operands.values.values()));
        self.output_arguments(call)
            .done(2 * (keys * queries * head_dim) as u64, traffic);
    }

    fn call<'b>(&self, builder: &'b mut Builder, kernel: &'static str, groups: usize) -> Call<'b> {
        let source = Source::Attention(self.form);
        self.problem.call(builder, source, kernel, groups)
    }

    fn scale_arguments<'b>(&self, call: Call<'b>) -> Call<'b> {
        call.optional(Some(self.operands.queries.scales()))
            .optional(Some(self.operands.keys.scales()))
            .optional(Some(self.operands.values.scales()))
    }

    fn output_arguments<'b>(&self, call: Call<'b>) -> Call<'b> {
        self.operands
            .value_summary(call.words([self.problem.channels]))
            .optional(Some(self.problem.redone()))
            .tensor(self.problem.output)
    }
}

/// The strip's head and first tile, its scores, and their blocks' peaks.
fn strip_arguments(call: Call<'_>, place: [usize; 2], scores: View) -> Call<'_> {
    call.words(place)
        .buffer(SCORES, scores.end())
        .words([scores.width / 4])
        .buffer(PEAKS, scores.bytes() / BLOCK)
}
