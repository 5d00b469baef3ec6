//! Plans the kernels of `cl/rows.cl`.

use crate::plan::{Builder, Call, Slot};
use crate::source::Source;
use crate::tensor::View;
use crate::{Element, Program, Traffic};

const LANES: usize = 64;
const GROUP_ROWS: usize = 8;
const SURVEY_ROWS: usize = 128;
const RUNS: Slot = Slot::scratch("column runs");

pub(crate) fn program() -> Program {
    Program::new("rows", LANES, 4 * LANES * size_of::<f32>())
        .define("SURVEY_ROWS", SURVEY_ROWS)
        .fragment(include_str!("cl/rows.cl"))
}

/// FP32 values at a byte offset of a buffer. The offset is a multiple of 16, except for one value.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Vector {
    pub slot: Slot,
    pub offset: usize,
    pub len: usize,
}

impl Vector {
    pub const fn end(self) -> usize {
        self.offset + self.len * size_of::<f32>()
    }

    /// The offset in quads, or `NONE`.
    pub fn start(vector: Option<Self>) -> usize {
        vector.map_or(Call::NONE, |vector| vector.offset / 16)
    }

    /// The buffer that all of `vectors` lie in, and how much of it they need.
    pub fn buffer<const N: usize>(vectors: [Option<Self>; N]) -> Option<(Slot, usize)> {
        let last = vectors
            .into_iter()
            .flatten()
            .max_by_key(|vector| vector.end())?;
        Some((last.slot, last.end()))
    }
}

impl Call<'_> {
    /// A vector's buffer and its start.
    pub fn vector(self, vector: Option<Vector>) -> Self {
        self.optional(Vector::buffer([vector]))
            .words([Vector::start(vector)])
    }
}

/// A row of the block's modulation table and the row of the pass's that is added to it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Modulated {
    pub table: Vector,
    pub pass: Vector,
}

/// What happens to a row before it is quantised.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Transform {
    Plain,
    Centre(Vector),
    /// A layer norm if `centred`, or else an RMS norm. If `modulated`, the factor is one plus the gain.
    Norm {
        centred: bool,
        gain: Option<Vector>,
        bias: Option<Vector>,
        modulated: bool,
        eps: f32,
    },
    Modulate {
        scale: Modulated,
        shift: Modulated,
        eps: f32,
    },
}

/// The two buffers of a quantised matrix.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PanelSlots {
    pub levels: Slot,
    pub steps: Slot,
}

impl PanelSlots {
    pub const fn new(levels: &'static str, steps: &'static str) -> Self {
        Self {
            levels: Slot::scratch(levels),
            steps: Slot::scratch(steps),
        }
    }

    pub const fn numbered(self, number: usize) -> Self {
        Self {
            levels: self.levels.numbered(number),
            steps: self.steps.numbered(number),
        }
    }

    /// Room for `segments` matrices of `rows` by `width`, each padded to a multiple of `multiple` rows.
    pub const fn sized(
        self,
        segments: usize,
        rows: usize,
        multiple: usize,
        width: usize,
    ) -> Panels {
        Panels {
            slots: self,
            segments,
            padded_rows: rows.next_multiple_of(multiple),
            width,
        }
    }
}

/// INT8 matrices in panels, with a step and a sum for each row.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Panels {
    pub slots: PanelSlots,
    pub segments: usize,
    pub padded_rows: usize,
    pub width: usize,
}

impl Panels {
    pub const fn levels(&self) -> (Slot, usize) {
        (
            self.slots.levels,
            self.segments * self.padded_rows * self.width,
        )
    }

    pub const fn steps(&self) -> (Slot, usize) {
        (self.slots.steps, self.segments * self.padded_rows * 8)
    }
}

impl Builder {
    /// Quantises `source` into `panels`, with a step for each row or the given one.
    pub fn quantise(
        &mut self,
        source: View,
        transform: Transform,
        step: Option<Vector>,
        panels: Panels,
    ) {
        self.quantise_within(Element::F32, source, transform, step, panels);
    }

    /// [`quantise`](Self::quantise), which is a fault unless `range` can hold the transformed values.
    pub fn quantise_within(
        &mut self,
        range: Element,
        source: View,
        transform: Transform,
        step: Option<Vector>,
        panels: Panels,
    ) {
        let (kind, [gain, bias], [pass_gain, pass_bias], modulated, eps) = match transform {
            Transform::Plain => (0, [None; 2], [None; 2], false, 1.0),
            Transform::Centre(mean) => (1, [None, Some(mean)], [None; 2], false, 1.0),
            Transform::Norm {
                centred,
                gain,
                bias,
                modulated,
                eps,
            } => (
                2 + usize::from(centred),
                [gain, bias],
                [None; 2],
                modulated,
                eps,
            ),
            Transform::Modulate { scale, shift, eps } => (
                3,
                [Some(scale.table), Some(shift.table)],
                [Some(scale.pass), Some(shift.pass)],
                true,
                eps,
            ),
        };
        // Rows wider than the hidden state may leave the cache between passes.
        let reads = if panels.width > 2048 && step.is_none() {
            2
        } else {
            1
        };
        let traffic =
            Traffic::streamed(reads * source.bytes() + panels.levels().1 + panels.steps().1);
        self.call_in(
            Source::Rows,
            "quantise",
            panels.segments * panels.padded_rows / GROUP_ROWS,
        )
        .words([
            source.rows,
            panels.padded_rows,
            panels.segments,
            panels.width / 4,
        ])
        .tensor(source)
        .words([kind])
        .optional(Vector::buffer([gain, step]))
        .words([Vector::start(gain)])
        .vector(bias)
        .optional(Vector::buffer([pass_gain, pass_bias]))
        .words([pass_gain, pass_bias].map(Vector::start))
        .float(f32::from(modulated || gain.is_none()))
        .float(eps)
        .words([
            step.map_or(Call::NONE, |step| step.offset / size_of::<f32>()),
            range as usize,
        ])
        .optional(Some(panels.levels()))
        .optional(Some(panels.steps()))
        .done(0, traffic);
    }

    /// RMS norm of whole rows, then RoPE on adjacent pairs by the FP32 table `rope`, `[tokens][head_dim]`.
    /// The target may be the source.
    pub fn normalise(
        &mut self,
        source: View,
        gain: Vector,
        eps: f32,
        rope: Option<View>,
        target: View,
    ) {
        let table_bytes = rope.map_or(0, |rope| rope.bytes());
        let traffic = Traffic::streamed(source.bytes() + table_bytes + target.bytes());
        self.call_in(Source::Rows, "normalise", source.rows.div_ceil(GROUP_ROWS))
            .words([source.rows, source.width / 4])
            .tensor(source)
            .vector(Some(gain))
            .float(eps)
            .optional(rope.map(|rope| (rope.slot, rope.end())))
            .words(rope.map_or(
                [0, 0, 1, 0],
                |View {
                     tensor,
                     rows,
                     width,
                     ..
                 }| { [tensor.offset / 4, tensor.stride / 4, rows, width / 4] },
            ))
            .tensor(target)
            .done(0, traffic);
    }

    /// Leaves each column's mean, middle and step in `summary`. Returns the means.
    pub fn summarise(&mut self, source: View, summary: Slot) -> Vector {
        let (quads, runs) = (source.width / 4, source.rows.div_ceil(SURVEY_ROWS));
        let bytes = summary_bytes(source.width);
        self.call_in(Source::Rows, "survey", (runs * quads).div_ceil(LANES))
            .words([source.rows, quads])
            .tensor(source)
            .buffer(RUNS, runs * bytes)
            .done(0, Traffic::streamed(source.bytes() + runs * bytes));
        self.call_in(Source::Rows, "summarise", quads.div_ceil(LANES))
            .words([source.rows, quads])
            .buffer(RUNS, runs * bytes)
            .buffer(summary, bytes)
            .done(0, Traffic::streamed((runs + 1) * bytes));
        Vector {
            slot: summary,
            offset: 0,
            len: source.width,
        }
    }

    /// Quantises each column of `source` about its middle, into panels `padded_keys` deep.
    pub fn transpose_values(
        &mut self,
        source: View,
        summary: Slot,
        padded_keys: usize,
        levels: Slot,
    ) {
        let (words, quads, bytes) = (
            padded_keys / 4,
            source.width / 4,
            padded_keys * source.width,
        );
        self.call_in(
            Source::Rows,
            "transpose_values",
            (words * quads).div_ceil(LANES),
        )
        .words([source.rows, words, quads])
        .tensor(source)
        .buffer(summary, summary_bytes(source.width))
        .buffer(levels, bytes)
        .done(0, Traffic::streamed(source.bytes() + bytes));
    }
}

pub(crate) const fn summary_bytes(columns: usize) -> usize {
    3 * columns * size_of::<f32>()
}
