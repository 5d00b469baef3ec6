//! Single kernels on plain slices, for start-up, the self-test and benchmarks.

use std::ops::Range;

use bytemuck::cast_slice;
use half::f16;
use heterovdiff_layout::message::{Kernel, KernelCall, Probe, Request, Span};
use heterovdiff_layout::{MatrixLayout, QuantMatrix, tile};
use heterovdiff_reference::{attention::Shape, metrics::relative_l2, ops};
use hexagon_ops::attention::{self, Heads};
use hexagon_ops::gemm::{self, Linear};
use hvx_hmx_sys::check;

use super::Npu;
use super::link::{failed, part_of};
use crate::memory::Region;
use crate::{Error, Result};

/// How one instruction compared with its model.
#[derive(Clone, Debug)]
pub struct Probed {
    /// The instruction.
    pub name: String,
    /// Whether the DSP ran it, rather than its model.
    pub is_real: bool,
    /// Rounds in which any bit differed.
    pub mismatches: u32,
}

impl Npu {
    /// Two to the power of each value.
    pub fn exp2(&self, input: &[f16]) -> Result<Vec<f16>> {
        let call = Call::new(Kernel::Exp2, [0; 4], input.len());
        self.run_kernel(call, &[], &[cast_slice(input)])
    }

    /// Each value in FP16.
    pub fn cast(&self, input: &[f32]) -> Result<Vec<f16>> {
        let call = Call::new(Kernel::Cast, [0; 4], input.len());
        self.run_kernel(call, &[], &[cast_slice(input)])
    }

    /// The weights in FP16, as `[outputs / 32][inputs / 32]` tiles.
    pub fn dequantise(&self, weights: QuantMatrix<'_>) -> Result<Vec<f16>> {
        let sizes = [weights.inputs, weights.outputs, 0, 0];
        let call = Call::new(Kernel::Dequant, sizes, weights.tiles.len());
        let inputs = [cast_slice(weights.tiles), cast_slice(weights.scales)];
        self.run_kernel(call, &[], &inputs)
    }

    /// The rows of `input` times `weights`.
    pub fn gemm(&self, input: &[f16], weights: QuantMatrix<'_>) -> Result<Vec<f16>> {
        let inputs = [
            cast_slice(weights.tiles),
            cast_slice(weights.scales),
            cast_slice(input),
        ];
        self.run_kernel(Call::gemm(input, weights)?, &[], &inputs)
    }

    /// The rows of `input` times whole tiles of `columns` of a matrix, which is read in place.
    pub fn gemm_columns(
        &self,
        input: &[f16],
        weights: &Region,
        matrix: MatrixLayout,
        columns: Range<usize>,
    ) -> Result<Vec<f16>> {
        if !columns.start.is_multiple_of(tile::SIDE)
            || columns.is_empty()
            || columns.end > matrix.outputs
        {
            return Err(Error::Invalid(format!(
                "columns {columns:?} are not whole tiles of the matrix"
            )));
        }
        let bytes = weights.read()?;
        let part =
            |start: usize, each: usize| start + columns.start * each..start + columns.end * each;
        let mut view = matrix.view(&bytes)?;
        view.outputs = columns.len();
        (view.tiles, view.scales) = (
            &view.tiles[part(0, matrix.inputs)],
            &view.scales[part(0, 1)],
        );
        let parts = [
            part(matrix.offset, matrix.inputs),
            part(matrix.scales().start, size_of::<f32>()),
        ];
        self.run_kernel(
            Call::gemm(input, view)?,
            &parts.map(|part| (weights, part)),
            &[cast_slice(input)],
        )
    }

    /// Unmasked attention on Q, K and V.
    pub fn attention(&self, shape: Shape, tensors: [&[f16]; 3]) -> Result<Vec<f16>> {
        self.check_attention()?;
        let heads = Heads::new(shape.heads, shape.head_dim, shape.queries, shape.keys);
        let sizes = [shape.queries, shape.keys, shape.heads, shape.head_dim];
        let mut call = Call::new(Kernel::Attention, sizes, tensors[0].len());
        call.scratch_bytes = attention::scratch_bytes(&heads, false).map_err(failed)?;
        self.run_kernel(call, &[], &tensors.map(cast_slice))
    }

    /// Runs an instruction beside its model, on `rounds` seeded inputs. The indices count
    /// [`hvx_hmx_sys::check`]'s instructions, then its behaviours.
    pub fn probe(&self, index: usize, rounds: u32) -> Result<Probed> {
        let index = index.try_into().unwrap_or(u32::MAX);
        let reply = self.0.link.call(&Request::Probe(Probe { index, rounds }))?;
        Ok(Probed {
            name: reply.text.to_string(),
            is_real: reply.is_real == 1,
            mismatches: reply.mismatches,
        })
    }

    /// Refuses attention on a chip where it would be wrong, and might not notice.
    pub fn check_attention(&self) -> Result<()> {
        self.0.failed_probe.get().map_or(Ok(()), |name| {
            Err(failed(format!(
                "this chip fails the probe \"{name}\", which attention needs"
            )))
        })
    }

    /// Finds the answer of [`check_attention`](Self::check_attention).
    pub(super) fn probe_vital_behaviours(&self) -> Result<()> {
        let behaviours = (check::instructions().count()..).zip(check::BEHAVIOURS);
        for (index, behaviour) in behaviours.filter(|(_, one)| one.is_vital()) {
            if self.probe(index, 1)?.mismatches > 0 {
                self.0.failed_probe.get_or_init(|| behaviour.name());
            }
        }
        Ok(())
    }

    /// One small product, which passes through DMA, HVX and HMX and has results of both signs.
    pub(super) fn check_known_answer(&self) -> Result<()> {
        const SIDE: usize = tile::SIDE;
        let tiles: Vec<i8> = (0..2 * SIDE * SIDE)
            .map(|at| (at * 37 % 251) as i8 % 127)
            .collect();
        let weights = QuantMatrix {
            inputs: 2 * SIDE,
            outputs: SIDE,
            tiles: &tiles,
            scales: &[1.0 / 64.0; SIDE],
        };
        let input: Vec<f16> = (0..tiles.len())
            .map(|at| f16::from_f32((at * 29 % 17) as f32 - 8.0))
            .collect();
        let found = self.gemm(&input, weights)?;
        if found.iter().all(|value| value.to_f32() == 0.0) {
            return Err(failed(
                "start-up: HMX gave only zeros for a known product; this chip's HMX may lack FP16",
            ));
        }
        match relative_l2(
            &found,
            &ops::matmul(&input, &ops::dequantise(&weights), weights.inputs),
        ) {
            ..=gemm::MAX_ERROR => Ok(()),
            error => Err(failed(format!(
                "start-up: a known product on HMX is off by {:.2}%",
                100.0 * error
            ))),
        }
    }

    /// Copies `inputs` to the DSP. They follow the bytes of regions that it reads `in_place`.
    fn run_kernel(
        &self,
        call: Call,
        in_place: &[(&Region, Range<usize>)],
        inputs: &[&[u8]],
    ) -> Result<Vec<f16>> {
        let arena = self.take_turn()?;
        let region = |slot, bytes: usize| -> Result<(Region, Span)> {
            let region = arena.region(slot, bytes.max(1))?;
            let span = self.0.link.span(&region)?;
            Ok((region, part_of(span, 0..bytes)))
        };
        let output_bytes = call.outputs * size_of::<f16>();
        let (output, scratch) = (region(0, output_bytes)?, region(1, call.scratch_bytes)?);
        let mut spans = [Span::default(); 3];
        for (span, (region, bytes)) in spans.iter_mut().zip(in_place) {
            *span = part_of(self.0.link.span(region)?, bytes.clone());
        }
        for (bytes, index) in inputs.iter().zip(in_place.len()..) {
            let (input, span) = region(2 + index, bytes.len())?;
            input.write()?[..bytes.len()].copy_from_slice(bytes);
            spans[index] = span;
        }
        self.0.link.call(&Request::Kernel(KernelCall {
            kernel: call.kernel as u32,
            sizes: call.sizes.map(|size| size.try_into().unwrap_or(u32::MAX)),
            inputs: spans,
            output: output.1,
            scratch: scratch.1,
        }))?;
        Ok(cast_slice(&output.0.read()?[..output_bytes]).to_vec())
    }
}

struct Call {
    kernel: Kernel,
    sizes: [usize; 4],
    outputs: usize,
    scratch_bytes: usize,
}

impl Call {
    fn new(kernel: Kernel, sizes: [usize; 4], outputs: usize) -> Self {
        Self {
            kernel,
            sizes,
            outputs,
            scratch_bytes: 0,
        }
    }

    fn gemm(input: &[f16], weights: QuantMatrix<'_>) -> Result<Self> {
        let linear = Linear::new(weights).map_err(failed)?;
        let (inputs, outputs) = (weights.inputs, weights.outputs);
        let rows = input.len() / inputs;
        Ok(Self {
            scratch_bytes: gemm::row_major_scratch_bytes(&linear, rows),
            ..Self::new(Kernel::Gemm, [inputs, outputs, rows, 0], rows * outputs)
        })
    }
}
