//! Plans the kernels of `cl/rows.cl`.

use crate::plan::{Builder, Call, Slot};
use crate::tensor::View;
use crate::{Program, Traffic};

const LANES: usize = 64;
const GROUP_ROWS: usize = 8;
const SURVEY_ROWS: usize = 128;
const RUNS: Slot = Slot::scratch("column runs");

fn program() -> Program {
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
    LayerNorm {
        gain: Vector,
        bias: Vector,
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
        let (kind, [gain, bias], [pass_gain, pass_bias], eps) = match transform {
            Transform::Plain => (0, [None; 2], [None; 2], 1.0),
            Transform::Centre(mean) => (1, [None, Some(mean)], [None; 2], 1.0),
            Transform::LayerNorm { gain, bias, eps } => {
                (2, [Some(gain), Some(bias)], [None; 2], eps)
            }
            Transform::Modulate { scale, shift, eps } => (
                3,
                [Some(scale.table), Some(shift.table)],
                [Some(scale.pass), Some(shift.pass)],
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
        self.call(
            &program(),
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
        .optional(Vector::buffer([gain, bias, step]))
        .words([gain, bias].map(Vector::start))
        .optional(Vector::buffer([pass_gain, pass_bias]))
        .words([pass_gain, pass_bias].map(Vector::start))
        .float(eps)
        .words([step.map_or(Call::NONE, |step| step.offset / size_of::<f32>())])
        .optional(Some(panels.levels()))
        .optional(Some(panels.steps()))
        .done(0, traffic);
    }

    /// RMS norm of a dense FP16 tensor in place, then the rotation by `rope`, `[rows][head_dim]`.
    pub fn normalise(&mut self, tensor: View, gain: Vector, eps: f32, rope: Option<View>) {
        let traffic = Traffic::streamed(2 * tensor.bytes() + rope.map_or(0, |rope| rope.bytes()));
        self.call(&program(), "normalise", tensor.rows.div_ceil(GROUP_ROWS))
            .words([tensor.rows, tensor.width / 4])
            .buffer(tensor.slot, tensor.end())
            .buffer(gain.slot, gain.end())
            .words([Vector::start(Some(gain))])
            .float(eps)
            .optional(rope.map(|rope| (rope.slot, rope.end())))
            .words([rope.map_or(0, |rope| rope.width / 4)])
            .done(0, traffic);
    }

    /// Leaves each column's mean, middle and step in `summary`. Returns the means.
    pub fn summarise(&mut self, source: View, summary: Slot) -> Vector {
        let (quads, runs) = (source.width / 4, source.rows.div_ceil(SURVEY_ROWS));
        let bytes = summary_bytes(source.width);
        self.call(&program(), "survey", (runs * quads).div_ceil(LANES))
            .words([source.rows, quads])
            .tensor(source)
            .buffer(RUNS, runs * bytes)
            .done(0, Traffic::streamed(source.bytes() + runs * bytes));
        self.call(&program(), "summarise", quads.div_ceil(LANES))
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
        self.call(
            &program(),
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
