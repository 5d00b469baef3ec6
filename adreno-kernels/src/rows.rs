//! Plans the kernels of `cl/normalise.cl` and `cl/quantise.cl`.

use crate::plan::{Builder, Call, Slot};
use crate::source::Source;
use crate::tensor::View;
use crate::{Element, Program, Traffic};

const LANES: usize = 64;
const GROUP_ROWS: usize = 8;
/// The least and the greatest room in a row's list of outliers.
const OUTLIERS: [usize; 2] = [8, 96];
/// Bytes of a row's scale, its sum and its shortest list.
pub(crate) const NARROW_ROW_BYTES: usize = 8 + list_bytes(OUTLIERS[0]);

/// A count, and a column and a value for each outlier.
const fn list_bytes(most_outliers: usize) -> usize {
    match most_outliers {
        0 => 0,
        most => 4 + 8 * most,
    }
}

/// A program with the definitions of `cl/rows.cl`, for kernels to follow.
pub(crate) fn base(name: &str, local_bytes: usize) -> Program {
    Program::new(name, LANES, local_bytes).fragment(include_str!("cl/rows.cl"))
}

pub(crate) fn program() -> Program {
    // Six exchanges among the lanes, and each row's bins.
    base("rows", (6 * LANES + GROUP_ROWS * 64) * size_of::<f32>())
        .fragment(include_str!("cl/normalise.cl"))
        .fragment(include_str!("cl/outliers.cl"))
        .fragment(include_str!("cl/quantise.cl"))
}

impl Call<'_> {
    /// The buffer of one row of FP32 values, and its offset in units of `unit` values or `NONE`.
    fn placed(self, row: Option<View>, unit: usize) -> Self {
        self.optional(row.map(|row| (row.slot, row.end())))
            .words([row.map_or(Self::NONE, |row| row.tensor.offset / unit)])
    }

    /// The same, in quads.
    pub fn vector(self, vector: Option<View>) -> Self {
        self.placed(vector, 4)
    }

    /// The buffer of the panels' scales, where its lists of outliers start, and how long those can be.
    pub fn row_scales(self, panels: Option<Panels>) -> Self {
        self.optional(panels.map(|it| it.scales()))
            .words(panels.map_or([0, 0], |it| [it.scale_bytes() / 16, it.most_outliers]))
    }
}

/// What happens to a row before it is quantised.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Transform {
    Plain,
    /// A layer norm if `centred`, or else an RMS norm. If `modulated`, the factor is one plus the gain.
    Norm {
        centred: bool,
        gain: Option<View>,
        bias: Option<View>,
        modulated: bool,
        eps: f32,
    },
}

/// The two buffers of a quantised matrix.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PanelSlots {
    pub values: Slot,
    pub scales: Slot,
}

impl PanelSlots {
    pub const fn new(values: &'static str, scales: &'static str) -> Self {
        Self {
            values: Slot::scratch(values),
            scales: Slot::scratch(scales),
        }
    }

    pub const fn numbered(self, number: usize) -> Self {
        Self {
            values: self.values.numbered(number),
            scales: self.scales.numbered(number),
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
            most_outliers: 0,
        }
    }
}

/// Scratch that lasts for one GEMM or one attention, which can therefore share it.
pub(crate) const BRIEF_PANELS: PanelSlots = PanelSlots::new("brief panels", "brief scales");
pub(crate) const BRIEF_VALUES: Slot = Slot::scratch("brief values");

/// INT8 matrices in panels, with a scale and a sum for each row.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Panels {
    pub slots: PanelSlots,
    pub segments: usize,
    pub padded_rows: usize,
    pub width: usize,
    /// The room in each row's list of outliers. Only the GEMM's epilogue reads those.
    pub most_outliers: usize,
}

impl Panels {
    /// With room for outliers. More would change little in trained models.
    pub fn with_outliers(self) -> Self {
        Self {
            most_outliers: (self.width / 32).clamp(OUTLIERS[0], OUTLIERS[1]),
            ..self
        }
    }

    pub const fn values(&self) -> (Slot, usize) {
        (
            self.slots.values,
            self.segments * self.padded_rows * self.width,
        )
    }

    /// The scales and sums, and then the lists of outliers.
    pub const fn scales(&self) -> (Slot, usize) {
        let lists = self.segments * self.padded_rows * list_bytes(self.most_outliers);
        (self.slots.scales, self.scale_bytes() + lists)
    }

    const fn scale_bytes(&self) -> usize {
        self.segments * self.padded_rows * 8
    }
}

impl Builder {
    /// Quantises `source` into `panels`, with a scale for each row.
    pub fn quantise(&mut self, source: View, panels: Panels) {
        self.quantise_transformed(source, Transform::Plain, None, Element::F32, panels);
    }

    /// [`quantise`](Self::quantise) after `transform`, with one `scale` for all rows that it suits,
    /// if it is given. It is a fault unless `range` can hold each row's peak.
    pub fn quantise_transformed(
        &mut self,
        source: View,
        transform: Transform,
        scale: Option<View>,
        range: Element,
        panels: Panels,
    ) {
        // The kinds are the constants of `cl/quantise.cl`.
        let (kind, gain, bias, modulated, eps) = match transform {
            Transform::Plain => (0, None, None, false, 1.0),
            Transform::Norm {
                centred,
                gain,
                bias,
                modulated,
                eps,
            } => (1 + usize::from(centred), gain, bias, modulated, eps),
        };
        // Rows wider than the hidden state may leave the cache between passes.
        // The model is of rows without outliers.
        let reads = if panels.width > 2048 { 2 } else { 1 };
        let traffic =
            Traffic::streamed(reads * source.bytes() + panels.values().1 + panels.scale_bytes());
        self.call_in(Source::Rows, "quantise", panels.padded_rows / GROUP_ROWS)
            .words([source.rows, panels.width / 4])
            .tensor(source)
            .words([kind])
            .vector(gain)
            .vector(bias)
            .float(f32::from(modulated || gain.is_none()))
            .float(eps)
            .placed(scale, 1)
            .words([range as usize])
            .optional(Some(panels.values()))
            .row_scales(Some(panels))
            .done(0, traffic);
    }

    /// RMS norm of whole rows, then RoPE on adjacent pairs by the FP32 table `rope`, `[tokens][head_dim]`.
    /// The target may be the source.
    pub fn normalise(
        &mut self,
        source: View,
        gain: View,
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
            .words(rope.map_or([0, 0, 1, 0], |it| {
                [
                    it.tensor.offset / 4,
                    it.tensor.stride / 4,
                    it.rows,
                    it.width / 4,
                ]
            }))
            .tensor(target)
            .done(0, traffic);
    }
}
