//! The INT8 GEMM over weight tiles, with its epilogue.

use std::ops::Range;

use heterovdiff_layout::{MatrixLayout, tile};

use crate::plan::{Builder, Call, Slot, require};
use crate::rows::{BRIEF_PANELS, BRIEF_VALUES, PanelSlots, Panels};
use crate::source::Source;
use crate::tensor::View;
use crate::traffic::WAVE;
use crate::variant::Feed;
use crate::{Element, GemmVariant, Kernels, Plan, PlanError, Program, Tensor, Traffic};

pub(crate) const WEIGHTS: Slot = Slot::input("weights");
const ACTIVATIONS: PanelSlots = PanelSlots::new("panels", "scales");
/// The longest sum. With a 128 added to one operand it still fits an `i32`.
const MAX_INPUTS: usize = 1 << 15;
/// The most rows for which `gemm_thin.cl` takes the place of a tile that would be mostly padding.
const THIN_ROWS: usize = 16;
const THIN_LANES: usize = 128;

/// What a GEMM does with `input · weights + bias + adapter`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Epilogue {
    /// Stores it.
    Store,
    /// Stores its GELU, in the tanh form.
    Gelu,
    /// Adds it to the output.
    Add,
    /// Stores the exact `i32` accumulators instead, in the place of an FP32 output's values.
    /// Scales, bias and adapter are left out. Each row's scale is its peak over 127, whatever its outliers.
    Sums,
}

/// `output = epilogue(input · matrix + bias + (input · down) · up)`.
///
/// | Buffer | Holds |
/// |---|---|
/// | `input` | `[rows][matrix.inputs]`, as [`input`](Self::input) says |
/// | `weights` | Tiles, scales and the FP32 bias, as `heterovdiff_layout` stores them. Read in place |
/// | `output` | `[rows][columns.len()]`, as [`output`](Self::output) says |
///
/// Each row of the input is rounded to INT8, with its peak over 127 as the scale: about 0.8% of
/// relative L2 on Gaussian data. Accumulation is exact. If a few values of a row stand far out, the
/// others set the scale, and those outliers are multiplied in FP32. A row can have one for every 32
/// inputs, but at least 8 and at most 96. Scratch is about 1.25 bytes for each input value.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Gemm {
    /// Rows of the input and the output.
    pub rows: usize,
    /// The input's place.
    pub input: Tensor,
    /// The matrix, with at most 32,768 inputs.
    pub matrix: MatrixLayout,
    /// The matrix's columns to compute, between multiples of 32.
    pub columns: Range<usize>,
    /// Byte offset of one bias for each of the matrix's columns, a multiple of 16.
    pub bias: Option<usize>,
    /// The factors `[down, up]`.
    pub adapter: Option<[MatrixLayout; 2]>,
    /// What is done with the product.
    pub epilogue: Epilogue,
    /// The output's place.
    pub output: Tensor,
}

impl Gemm {
    /// The bound on relative L2 for Gaussian data, against FP64.
    pub const ERROR_BOUND: f64 = 0.02;

    /// The plain product of dense tensors.
    #[must_use]
    pub const fn new(rows: usize, matrix: MatrixLayout, element: Element) -> Self {
        Self {
            rows,
            input: Tensor::dense(element, matrix.inputs),
            matrix,
            columns: 0..matrix.outputs,
            bias: None,
            adapter: None,
            epilogue: Epilogue::Store,
            output: Tensor::dense(element, matrix.outputs),
        }
    }

    /// The dispatches that quantise the input and multiply it.
    ///
    /// # Errors
    /// Names the first size or offset that is not allowed.
    pub fn plan(&self, kernels: &Kernels) -> Result<Plan, PlanError> {
        self.validate()?;
        let input = self
            .input
            .view(Slot::input("input"), self.rows, self.matrix.inputs)
            .checked(4)?;
        let output = self
            .output
            .view(Slot::output("output"), self.rows, self.columns.len())
            .checked(4)?;
        let mut builder = Builder::new(kernels, "quantise");
        let mut panels = ACTIVATIONS.sized(1, self.rows, tile::SIDE, input.width);
        // Only with millions of narrow rows are the lists too large for a buffer.
        let with_lists = panels.with_outliers();
        if self.epilogue != Epilogue::Sums
            && with_lists.scales().1 <= kernels.profile.buffer_bytes()
        {
            panels = with_lists;
        }
        builder.quantise(input, panels);
        builder.stage = "gemm";
        let first = self.columns.start;
        builder.gemm(&Product {
            bias: self.bias.map(|offset| {
                let mut bias = View::dense(WEIGHTS, Element::F32, 1, output.width);
                bias.tensor.offset = offset / size_of::<f32>() + first;
                bias
            }),
            adapter: self
                .adapter
                .map(|[down, up]| [Operand::new(down, 0), Operand::new(up, first)]),
            epilogue: self.epilogue,
            ..Product::new(panels, Operand::new(self.matrix, first), output)
        });
        builder.finish()
    }

    fn validate(&self) -> Result<(), PlanError> {
        let whole = |len: usize| len.is_multiple_of(tile::SIDE);
        let in_reach = |offset: usize| offset.is_multiple_of(16) && offset <= i32::MAX as usize;
        require(self.rows > 0, "a GEMM needs at least one row")?;
        for matrix in self.adapter.iter().flatten().chain([&self.matrix]) {
            let sides_fit = (1..=MAX_INPUTS).contains(&matrix.inputs)
                && (1..=1 << 20).contains(&matrix.outputs);
            require(
                sides_fit && whole(matrix.inputs) && whole(matrix.outputs),
                "a matrix's sides must be multiples of 32, with at most 32768 inputs",
            )?;
            require(
                in_reach(matrix.offset),
                "a matrix must start on a multiple of 16 bytes, within 2 GiB",
            )?;
        }
        require(
            self.bias.is_none_or(in_reach),
            "a bias must start on a multiple of 16 bytes, within 2 GiB",
        )?;
        let Range { start, end } = self.columns;
        require(
            start < end && end <= self.matrix.outputs && whole(start) && whole(end),
            "the columns must be whole tiles of the matrix",
        )?;
        let chains = |[down, up]: [MatrixLayout; 2]| {
            (down.inputs, down.outputs, up.outputs)
                == (self.matrix.inputs, up.inputs, self.matrix.outputs)
        };
        require(
            self.adapter.is_none_or(chains),
            "the adapter's factors do not fit the matrix",
        )?;
        require(
            self.epilogue != Epilogue::Sums || self.output.element == Element::F32,
            "integer sums need an output of 4-byte elements",
        )
    }
}

/// The right operand of a product, from some column on: byte offsets into a buffer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Operand {
    pub slot: Slot,
    pub tiles: usize,
    pub scales: usize,
    pub inputs: usize,
    pub end: usize,
}

impl Operand {
    pub const fn new(matrix: MatrixLayout, first_column: usize) -> Self {
        Self {
            slot: WEIGHTS,
            tiles: matrix.offset + first_column * matrix.inputs,
            scales: matrix.scales().start + first_column * size_of::<f32>(),
            inputs: matrix.inputs,
            end: matrix.scales().end,
        }
    }
}

/// One dispatch of the GEMM. The output gives its rows and columns.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Product {
    pub input: Panels,
    /// Which of the input's matrices.
    pub segment: usize,
    pub matrix: Operand,
    pub bias: Option<View>,
    pub adapter: Option<[Operand; 2]>,
    /// Multiplies each row.
    pub gate: Option<View>,
    pub epilogue: Epilogue,
    /// What [`Epilogue::Add`] adds to, if not to the output.
    pub residual: Option<View>,
    pub output: View,
}

impl Product {
    pub const fn new(input: Panels, matrix: Operand, output: View) -> Self {
        Self {
            input,
            segment: 0,
            matrix,
            bias: None,
            adapter: None,
            gate: None,
            epilogue: Epilogue::Store,
            residual: None,
            output,
        }
    }
}

impl GemmVariant {
    /// Tiles down a band: the height at which a wave of work-groups fetches least.
    fn band(self) -> usize {
        let fetched = |band: &usize| band * self.tile[0] + WAVE / band * self.tile[1];
        (1..=WAVE)
            .filter(|band| WAVE.is_multiple_of(*band))
            .min_by_key(fetched)
            .unwrap_or(1)
    }

    /// Work-groups down and across an output.
    pub(crate) const fn grid(self, rows: usize, columns: usize) -> [usize; 2] {
        [rows.div_ceil(self.tile[0]), columns.div_ceil(self.tile[1])]
    }

    /// Modelled bytes of both operands, for sums of `depth` terms.
    pub(crate) fn operand_traffic(self, [down, across]: [usize; 2], depth: usize) -> Traffic {
        let height = self.band().min(down);
        let width = (WAVE / height).min(across);
        Traffic::common(self.tile[0] * depth, down * across, width)
            + Traffic::common(self.tile[1] * depth, down * across, height)
    }
}

/// A program with the main loop of `gemm_core.cl`, for a kernel to follow.
pub(crate) fn core(name: &str, Kernels { gemm, dot, .. }: &Kernels) -> Program {
    Program::new(
        format_args!("{name}-{gemm}"),
        gemm.lanes(),
        gemm.local_bytes(),
    )
    .with_products(*dot)
    .define("TILE_ROWS", gemm.tile[0])
    .define("TILE_COLUMNS", gemm.tile[1])
    .define("ROW_QUADS", gemm.lane[0] / 4)
    .define("COLUMN_QUADS", gemm.lane[1] / 4)
    .define("STAGED", u8::from(gemm.is_staged()))
    .define(
        "BROADCAST",
        u8::from(matches!(gemm.feed, Feed::Broadcast | Feed::Image)),
    )
    .define("IMAGE", u8::from(gemm.feed == Feed::Image))
    .define("BAND", gemm.band())
    .fragment(include_str!("cl/panels.cl"))
    .fragment(include_str!("cl/gemm_core.cl"))
}

pub(crate) fn program(kernels: &Kernels) -> Program {
    core("gemm", kernels)
        .fragment(include_str!("cl/gemm_epilogue.cl"))
        .fragment(include_str!("cl/gemm.cl"))
        .unrolled(kernels.gemm.unroll)
}

pub(crate) fn thin_program(kernels: &Kernels) -> Program {
    Program::new("gemm-thin", THIN_LANES, THIN_LANES * size_of::<[i32; 16]>())
        .with_products(kernels.dot)
        .define("LANES", THIN_LANES)
        .fragment(include_str!("cl/gemm_epilogue.cl"))
        .fragment(include_str!("cl/gemm_thin.cl"))
        .unrolled(4)
}

impl Builder {
    /// Plans `product`, after its adapter's first factor if it has one.
    pub fn gemm(&mut self, product: &Product) {
        let Product {
            input,
            matrix,
            bias,
            gate,
            epilogue,
            output,
            ..
        } = *product;
        let low = product
            .adapter
            .map(|[down, up]| self.adapter_input(input, down, output.rows, up.inputs));
        let up = product.adapter.map(|[_, up]| up);
        let (rank, variant) = (up.map_or(0, |up| up.inputs), self.kernels.gemm);
        let depth = matrix.inputs + rank;
        // Outside a program the variant is the caller's choice, at any number of rows.
        let (source, groups, operands) = if self.operation.is_some() && output.rows <= THIN_ROWS {
            let (quads, panels) = (output.rows.div_ceil(4), output.width.div_ceil(tile::SIDE));
            let weights = Traffic::common(tile::SIDE * depth, quads * panels, quads);
            let rows = Traffic::common(4 * depth, quads * panels, WAVE / quads);
            (Source::ThinGemm, quads * panels, weights + rows)
        } else {
            let grid = variant.grid(output.rows, output.width);
            (
                Source::Gemm,
                grid[0] * grid[1],
                variant.operand_traffic(grid, depth),
            )
        };
        let residual = product.residual.unwrap_or(output);
        let added = if epilogue == Epilogue::Add {
            residual.bytes()
        } else {
            0
        };
        let traffic = operands + Traffic::streamed(added + output.bytes());

        let (values, bytes) = input.values();
        let is_image = source == Source::Gemm && variant.feed == Feed::Image;
        self.call_in(source, "gemm", groups)
            .texels_if(is_image, values, bytes)
            .row_scales(Some(input))
            .words([product.segment * input.padded_rows])
            .words([output.rows, output.width, matrix.inputs / 4])
            .buffer(matrix.slot, matrix.end)
            .words([matrix.tiles / 16, matrix.scales / 16])
            .vector(bias)
            .optional(low.map(|low| low.values()))
            .row_scales(low)
            .optional(up.map(|up| (up.slot, up.end)))
            .words(up.map_or([0, Call::NONE, Call::NONE], |up| {
                [rank / 4, up.tiles / 16, up.scales / 16]
            }))
            .vector(gate)
            .words([epilogue as usize])
            .tensor(residual)
            .tensor(output)
            .done(
                2 * (output.rows * output.width) as u64 * depth as u64,
                traffic,
            );
    }

    /// `input · down`, quantised by row. It passes through FP32, since it may be far from 1.
    fn adapter_input(&mut self, input: Panels, down: Operand, rows: usize, rank: usize) -> Panels {
        let low = View::dense(BRIEF_VALUES, Element::F32, rows, rank);
        self.gemm(&Product::new(input, down, low));
        let panels = BRIEF_PANELS
            .sized(1, rows, tile::SIDE, rank)
            .with_outliers();
        self.quantise(low, panels);
        panels
    }
}
