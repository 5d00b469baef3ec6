//! Single kernels on plain slices, for tests of a device.

use bytemuck::{Pod, cast_slice};
use half::f16;
use heterovdiff_layout::message::{Kernel, KernelCall, Probe, Request, Span};
use heterovdiff_layout::{QuantMatrix, tile};
use heterovdiff_reference::{attention::Shape, metrics::relative_l2, ops};
use hexagon_ops::attention::{self, Heads};
use hexagon_ops::gemm::{self, Linear};

use super::Npu;
use super::link::failed;
use crate::{Region, Result};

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

#[doc(hidden)]
impl Npu {
    /// Two to the power of each value.
    pub fn exp2(&self, input: &[f16]) -> Result<Vec<f16>> {
        self.run_kernel(Kernel::Exp2, [0; 4], &[cast_slice(input)], input.len(), 0)
    }

    /// Each value in FP16.
    pub fn cast(&self, input: &[f32]) -> Result<Vec<f16>> {
        self.run_kernel(Kernel::Cast, [0; 4], &[cast_slice(input)], input.len(), 0)
    }

    /// The weights in FP16, as `[outputs / 32][inputs / 32]` tiles.
    pub fn dequantise(&self, weights: QuantMatrix<'_>) -> Result<Vec<f16>> {
        let inputs = [cast_slice(weights.tiles), cast_slice(weights.scales)];
        self.run_kernel(
            Kernel::Dequant,
            [weights.inputs, weights.outputs, 0, 0],
            &inputs,
            weights.tiles.len(),
            0,
        )
    }

    /// The rows of `input` times `weights`.
    pub fn gemm(&self, input: &[f16], weights: QuantMatrix<'_>) -> Result<Vec<f16>> {
        let linear = Linear::new(weights).map_err(failed)?;
        let rows = input.len() / weights.inputs;
        let inputs = [
            cast_slice(weights.tiles),
            cast_slice(weights.scales),
            cast_slice(input),
        ];
        let scratch = gemm::row_major_scratch_bytes(&linear, rows);
        self.run_kernel(
            Kernel::Gemm,
            [weights.inputs, weights.outputs, rows, 0],
            &inputs,
            rows * weights.outputs,
            scratch,
        )
    }

    /// Unmasked attention on Q, K and V.
    pub fn attention(&self, shape: Shape, tensors: [&[f16]; 3]) -> Result<Vec<f16>> {
        let Shape {
            queries,
            keys,
            heads,
            head_dim,
            ..
        } = shape;
        let scratch = attention::scratch_bytes(&Heads::new(heads, head_dim, queries, keys), false)
            .map_err(failed)?;
        self.run_kernel(
            Kernel::Attention,
            [queries, keys, heads, head_dim],
            &tensors.map(cast_slice),
            tensors[0].len(),
            scratch,
        )
    }

    /// Runs every HVX instruction beside its model, on `rounds` seeded inputs each.
    pub fn probe_instructions(&self, rounds: u32) -> Result<Vec<Probed>> {
        let probe = |index| {
            let reply = self.0.link.call(&Request::Probe(Probe { index, rounds }))?;
            Ok(Probed {
                name: reply.text.to_string(),
                is_real: reply.is_real == 1,
                mismatches: reply.mismatches,
            })
        };
        (0..hvx_hmx_sys::check::instructions().count() as u32)
            .map(probe)
            .collect()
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

    fn run_kernel<T: Pod>(
        &self,
        kernel: Kernel,
        sizes: [usize; 4],
        inputs: &[&[u8]],
        outputs: usize,
        scratch_bytes: usize,
    ) -> Result<Vec<T>> {
        let region = |bytes: usize| -> Result<(Region, Span)> {
            let region = Region::new(&*self.0.allocator, "kernel", bytes.max(1))?;
            let span = Span {
                bytes: bytes as u32,
                ..self.0.link.span(&region)?
            };
            Ok((region, span))
        };
        let (output, scratch) = (region(outputs * size_of::<T>())?, region(scratch_bytes)?);
        let sizes = sizes.map(|size| size.try_into().unwrap_or(u32::MAX));
        let mut call = KernelCall {
            kernel: kernel as u32,
            sizes,
            inputs: Default::default(),
            output: output.1,
            scratch: scratch.1,
        };
        let mut kept = Vec::new();
        for (bytes, slot) in inputs.iter().zip(&mut call.inputs) {
            let (input, span) = region(bytes.len())?;
            input.write()?[..bytes.len()].copy_from_slice(bytes);
            *slot = span;
            kept.push(input);
        }
        self.0.link.call(&Request::Kernel(call))?;
        Ok(cast_slice(&output.0.read()?[..outputs * size_of::<T>()]).to_vec())
    }
}
