//! Attention within a frame, by the crate's [`Attention`].

use heterovdiff_layout::decoder::{Attend, Buffer, Step};
use heterovdiff_layout::program;

use super::bank;
use crate::attention::{HEAD_UNIT, PADDED, Problem};
use crate::plan::Builder;
use crate::strided::{Combine, Strided};
use crate::{Attention, Element, Mixing};

pub(super) fn plan(builder: &mut Builder, step: &Step, work: &Attend) {
    builder.stage = "decoder attention";
    // A frame's rows are the batches here, since each may end with room to spare.
    let pixels = |slot, offset, row, channels| Strided {
        slot,
        element: program::Element::F16,
        offset,
        sizes: [step.rows, step.width, 1, channels],
        strides: [row, channels, channels, 1],
    };
    let [channels, head_dim] = [4, HEAD_UNIT].map(|unit| work.channels.next_multiple_of(unit));
    let stored = |buffer: Buffer| {
        let [offset, len] = [buffer.offset, buffer.len].map(|bytes| bytes / Element::F16.bytes());
        pixels(bank(buffer), offset, len / step.rows, channels)
    };
    let (sources, target) = (work.sources.map(stored), stored(step.target));
    if channels == head_dim {
        return attend(builder, work, sources, target);
    }
    let [padded @ .., result] = PADDED.map(|slot| pixels(slot, 0, step.width * head_dim, head_dim));
    for (from, to) in sources.into_iter().zip(padded) {
        builder.pad(from, channels, 0, to);
    }
    attend(builder, work, padded, result);
    builder.combine(Combine::Copy, result, None, target);
}

fn attend(builder: &mut Builder, work: &Attend, sources: [Strided; 3], target: Strided) {
    let [q, k, v] = sources.map(|pixels| pixels.rows(pixels.width()));
    let mut attention = Attention::new(q.rows, q.rows, 1, q.width, Element::F16);
    attention.scale = (work.channels as f32).sqrt().recip();
    // Half a percent of the decoder's work, so precision costs little here.
    attention.mixing = Mixing::Float;
    builder.attend(&Problem {
        sparse: None,
        attention,
        channels: work.channels,
        q,
        k,
        v,
        mask: None,
        output: target.rows(q.width),
    });
}
