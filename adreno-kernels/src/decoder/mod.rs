//! The video decoder's kernels: steps of [`heterovdiff_layout::decoder`] on rows in
//! [`Format::Quantised`].

mod attend;
#[cfg(feature = "launcher")]
mod launched;
mod tiling;
#[cfg(feature = "launcher")]
mod tune;

use std::collections::HashMap;

use heterovdiff_layout::decoder::{Buffer, Convolve, Format, Prepare, Step, Work};
use heterovdiff_layout::tile;

#[cfg(feature = "launcher")]
pub use self::launched::Launched;
pub use self::tiling::Tiling;
use crate::gemm::WEIGHTS;
use crate::plan::{Builder, Call, Slot, require};
use crate::traffic::WAVE;
use crate::{Kernels, Plan, PlanError, Program, Traffic};

macro_rules! bank_names {
    ($($number:literal)*) => { [$(concat!("bank ", $number)),*] };
}

/// The names of the arena's banks among a plan's buffers.
pub const BANKS: &[&str] = &bank_names!(
    0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31
    32 33 34 35 36 37 38 39 40 41 42 43 44 45 46 47 48 49 50 51 52 53 54 55 56 57 58 59 60 61 62 63
);

const FORMAT: Format = Format::Quantised;
const LANES: usize = 64;
/// Bytes of the `uint4` that offsets count.
const UNIT: usize = 16;

/// Each tiling's convolution. Writing its source takes longer than planning a step.
type Programs = HashMap<Tiling, Program>;

/// Steps of a decoder's plan, in order.
///
/// | Buffer | Holds |
/// |---|---|
/// | Each of [`BANKS`] that a step touches | That bank of the arena |
/// | `weights`, unless the steps are all attention | The decoder's weight region. Read in place |
///
/// Each pixel is rounded to INT8 with a scale of its own, and accumulation within a tap is exact.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Steps<'a> {
    /// The steps.
    pub steps: &'a [Step],
    /// The convolutions' tiling, in place of [`Tiling::of`] the kernels.
    pub tiling: Option<Tiling>,
}

impl<'a> Steps<'a> {
    /// These steps, with the usual tiling.
    #[must_use]
    pub const fn new(steps: &'a [Step]) -> Self {
        Self {
            steps,
            tiling: None,
        }
    }

    /// The dispatches of the steps, in order.
    ///
    /// # Errors
    /// If there is none, or one does not agree with its buffers.
    pub fn plan(&self, kernels: &Kernels) -> Result<Plan, PlanError> {
        self.plan_with(kernels, &mut Programs::new())
    }

    /// `programs` are those of earlier plans for the same `kernels`.
    fn plan_with(&self, kernels: &Kernels, programs: &mut Programs) -> Result<Plan, PlanError> {
        require(!self.steps.is_empty(), "a decoder's batch needs a step")?;
        let tiling = self.tiling.unwrap_or_else(|| Tiling::of(kernels));
        let mut builder = Builder::new(kernels, "");
        for step in self.steps {
            step.check(FORMAT, i32::MAX as usize)?;
            let in_reach = |buffer: Buffer| {
                buffer.bank < BANKS.len() && buffer.bytes().end <= i32::MAX as usize
            };
            require(
                step.buffers().all(in_reach),
                "a decoder's arena may have 64 banks, each under 2 GiB",
            )?;
            match &step.work {
                Work::Prepare(work) => prepare(&mut builder, step, work),
                Work::Convolve(work) => convolve(&mut builder, step, work, tiling, programs),
                Work::Attend(work) => attend::plan(&mut builder, step, work),
            }
        }
        builder.finish()
    }
}

const fn bank(buffer: Buffer) -> Slot {
    Slot::output(BANKS[buffer.bank])
}

impl Call<'_> {
    /// The buffer's bank, and its offset there.
    fn banked(self, buffer: Buffer) -> Self {
        self.buffer(bank(buffer), buffer.bytes().end)
            .words([buffer.offset / UNIT])
    }
}

fn prepare(builder: &mut Builder, step: &Step, work: &Prepare) {
    builder.stage = "decoder norm";
    let Step {
        rows,
        width,
        target,
        ..
    } = *step;
    let source_row = FORMAT.value_row(work.shrink(width), work.channels);
    let gain = work.gain_bytes();
    let gain = (work.activation != Default::default()).then_some(gain);
    let program = Program::new("decoder pixels", LANES, 0)
        .define("LANES", LANES)
        .fragment(include_str!("prepare.cl"));
    builder
        .call(&program, "prepare", (rows * width).div_ceil(LANES))
        .words([rows, width, work.channels, work.activation as usize])
        .words([work.upsample.into(), work.odd_start.into()])
        .banked(work.source)
        .words([source_row / UNIT])
        .buffer(WEIGHTS, gain.as_ref().map_or(UNIT, |gain| gain.end))
        .words([gain.map_or(0, |gain| gain.start / UNIT)])
        .banked(target)
        .words([target.len / rows / UNIT])
        .done(0, Traffic::streamed(work.source.len + target.len));
}

fn convolve(
    builder: &mut Builder,
    step: &Step,
    work: &Convolve,
    tiling: Tiling,
    programs: &mut Programs,
) {
    builder.stage = "decoder convolution";
    let (
        Step {
            rows,
            width,
            target,
            ..
        },
        kernel,
    ) = (*step, work.kernel);
    let tiling = tiling.for_outputs(kernel.outputs);
    let [pixels, channels] = tiling.tile();
    let (down, across) = (
        (rows * width).div_ceil(pixels),
        kernel.outputs.div_ceil(channels),
    );
    let (matrix, bias) = (kernel.matrix(work.weights), kernel.bias(work.weights));
    let frames = work.operands.iter().flatten().count();
    let operand_row = FORMAT.operand_row(width, kernel.inputs);
    // Each row of the kernel reads the operands again; its three taps share them in the cache.
    let read = frames * kernel.side * rows * operand_row;
    let traffic = Traffic::common(read, across, across)
        + Traffic::common(matrix.tiles().len(), down, WAVE.div_ceil(across))
        + Traffic::streamed(target.len + work.residual.map_or(0, |buffer| buffer.len));

    let program = (programs.entry(tiling)).or_insert_with(|| tiling.program(&builder.kernels));
    let call = builder.call(program, "convolve", down * across);
    let call = call.words([rows, width, kernel.outputs]);
    // A buffer that is never read still needs an argument.
    let or_unused = |buffer: Option<Buffer>| buffer.unwrap_or(target);
    (work
        .operands
        .map(or_unused)
        .into_iter()
        .fold(call, Call::banked))
    .words([
        (kernel.time - frames) * kernel.side * kernel.side,
        kernel.taps(),
        kernel.side,
    ])
    .words([
        kernel.inputs.div_ceil(tile::SIDE),
        work.operand_rows,
        operand_row / UNIT,
    ])
    .words([work.row_above.into()])
    .buffer(WEIGHTS, bias.end)
    .words([matrix.offset, matrix.scales().start, bias.start].map(|bytes| bytes / UNIT))
    .banked(or_unused(work.residual))
    .words([work.residual.is_some().into(), work.relu.into()])
    .banked(target)
    .words([target.len / rows / UNIT])
    .done(step.operations(), traffic);
}
