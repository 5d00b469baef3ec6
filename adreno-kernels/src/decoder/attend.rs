//! Attention within a frame, by the crate's [`Attention`].

use heterovdiff_layout::decoder::{Attend, Buffer, Step};

use super::{LANES, bank, pixel_program};
use crate::attention::{Attending, HEAD_UNIT, PADDED};
use crate::plan::{Builder, Call, Slot};
use crate::tensor::View;
use crate::{Attention, Element, Mixing, Tensor, Traffic};

/// Pixels of FP16 channels, in rows that may have room to spare.
#[derive(Clone, Copy)]
struct Pixels {
    slot: Slot,
    offset: usize,
    row_bytes: usize,
    channels: usize,
}

impl Pixels {
    fn view(self, step: &Step) -> View {
        let mut tensor = Tensor::dense(Element::F16, self.channels);
        tensor.offset = self.offset / Element::F16.bytes();
        tensor.view(self.slot, step.rows * step.width, self.channels)
    }

    fn pass<'a>(self, call: Call<'a>, step: &Step) -> Call<'a> {
        let call = call.buffer(self.slot, self.offset + step.rows * self.row_bytes);
        call.words([self.offset / 8, self.row_bytes / 8, self.channels / 4])
    }
}

pub(super) fn plan(builder: &mut Builder, step: &Step, work: &Attend) {
    builder.stage = "decoder attention";
    let head_dim = work.channels.next_multiple_of(HEAD_UNIT);
    let stored = |buffer: Buffer| Pixels {
        slot: bank(buffer),
        offset: buffer.offset,
        row_bytes: buffer.len / step.rows,
        channels: work.channels.next_multiple_of(4),
    };
    let (sources, target) = (work.sources.map(stored), stored(step.target));
    if target.channels == head_dim {
        return attend(builder, step, work, sources, target);
    }
    let padded = PADDED.map(|slot| Pixels {
        slot,
        offset: 0,
        row_bytes: step.width * head_dim * Element::F16.bytes(),
        channels: head_dim,
    });
    for (from, to) in sources.into_iter().zip(padded) {
        restride(builder, step, from, to);
    }
    attend(builder, step, work, padded, padded[0]);
    restride(builder, step, padded[0], target);
}

fn attend(builder: &mut Builder, step: &Step, work: &Attend, sources: [Pixels; 3], target: Pixels) {
    let [q, k, v] = sources.map(|pixels| pixels.view(step));
    let mut attention = Attention::new(q.rows, q.rows, 1, q.width, Element::F16);
    attention.scale = (work.channels as f32).sqrt().recip();
    // Half a percent of the decoder's work, so precision costs little here.
    attention.mixing = Mixing::Float;
    let attending = Attending::new(&attention, &builder.kernels);
    attending.take_keys(builder, k);
    attending.take_values(builder, v);
    attending.attend(builder, q, v, None, target.view(step));
}

fn restride(builder: &mut Builder, step: &Step, from: Pixels, to: Pixels) {
    let quads = step.rows * step.width * to.channels / 4;
    let call = builder.call(&pixel_program(), "restride", quads.div_ceil(LANES));
    let call = from.pass(call.words([step.rows, step.width]), step);
    let traffic = Traffic::streamed(step.rows * (from.row_bytes + to.row_bytes));
    to.pass(call, step).done(0, traffic);
}
