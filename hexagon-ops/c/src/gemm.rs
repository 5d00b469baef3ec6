//! FP16 activations times INT8 weights.

use half::f16;
use hexagon_ops::convert::Element;
use hexagon_ops::gemm::{self, Linear};
use static_assertions::assert_eq_size;

use crate::buffers::{Buffer, Growing, HVD_F32, Loans, Matrix, Needs, Value, Weights};
use crate::npu::Npu;
use crate::status::{Failure, Message, Status, report};

/// `output = input weights + bias + (input adapter_down) adapter_up`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Gemm {
    /// `sizeof(hvd_gemm_args)`.
    pub size: usize,
    /// `[rows][inputs]`, of either type. It passes through FP16.
    pub input: Matrix,
    /// `[rows][outputs]`, of either type. It passes through FP16.
    pub output: Matrix,
    /// From inputs to outputs.
    pub weights: Weights,
    /// One `float` for each output, or all zero for none.
    pub bias: Buffer,
    /// From inputs to the adapter's rank, or all zero for none.
    pub adapter_down: Weights,
    /// From the rank to outputs, with the adapter's strength in its scales. Or all zero.
    pub adapter_up: Weights,
    /// See `hvd_gemm_needs`.
    pub scratch: Buffer,
}

assert_eq_size!(Gemm, [usize; 29]);

impl Growing for Gemm {}

impl Gemm {
    fn linear<'a>(&self, loans: &mut Loans) -> Result<Linear<'a>, Failure> {
        let mut linear = Linear::new(loans.weights("weights", self.weights)?)?;
        if self.bias.bytes != 0 || !self.bias.data.is_null() {
            linear = linear.with_bias(loans.read("bias", self.bias, linear.outputs())?)?;
        }
        let given = |factor: Weights| factor.inputs != 0 || !factor.data.is_null();
        if given(self.adapter_down) || given(self.adapter_up) {
            let down = loans.weights("adapter_down", self.adapter_down)?;
            linear = linear.with_adapter(down, loans.weights("adapter_up", self.adapter_up)?)?;
        }
        Ok(linear)
    }

    fn run<I: Value + Element, O: Value + Element>(
        &self,
        mut loans: Loans,
        npu: *const Npu,
    ) -> Result<(), Failure> {
        let linear = self.linear(&mut loans)?;
        let input = loans.input::<I>("input", self.input)?;
        let output = loans.output::<O>("output", self.output)?;
        let needed = gemm::row_major_scratch_bytes(&linear, input.rows());
        let scratch = loans.write("scratch", self.scratch, needed)?;
        loans.launch(npu, |npu| {
            gemm::row_major(npu, input, &linear, output, scratch)
        })
    }
}

/// Stores `values` as INT8 `weights`, on the calling thread with no HVX.
///
/// `values` is `HVD_F32`, `[outputs][inputs]` as PyTorch keeps it, with no gaps between its rows.
/// It may be smaller than `weights` either way: the rest is stored as zero.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hvd_quantise(
    values: *const Matrix,
    weights: *const Weights,
    message: *mut Message,
) -> Status {
    let work = |mut loans: Loans| {
        let values = loans.fixed("values", values)?;
        if values.element != HVD_F32 || ![0, values.columns].contains(&values.stride) {
            return Err(Failure::Invalid(
                "values",
                "must be HVD_F32, with no gaps between rows",
            ));
        }
        let buffer = Buffer {
            data: values.data,
            bytes: values.bytes,
        };
        let rows = loans.read("values", buffer, values.rows.saturating_mul(values.columns))?;
        let (buffer, words, layout) = loans.fixed("weights", weights)?.span("weights")?;
        let region = bytemuck::cast_slice_mut(loans.write::<u32>("weights", buffer, words)?);
        Ok(layout.quantise(region, rows, values.columns)?)
    };
    // SAFETY: the crate's contract.
    unsafe { report(message, || work(Loans::new())) }
}

/// Says how much memory `hvd_gemm` needs. The input, the output and the scratch may still be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hvd_gemm_needs(
    args: *const Gemm,
    needs: *mut Needs,
    message: *mut Message,
) -> Status {
    let work = |mut loans: Loans| {
        let args = loans.growing("args", args)?;
        let linear = args.linear(&mut loans)?;
        let scratch_bytes = gemm::row_major_scratch_bytes(&linear, args.input.rows);
        let vtcm_bytes = gemm::vtcm_bytes(&linear);
        loans.answer("needs", needs, Needs::new(scratch_bytes, vtcm_bytes))
    };
    // SAFETY: the crate's contract.
    unsafe { report(message, || work(Loans::new())) }
}

/// A linear layer on HMX, within 0.002 (relative L2) of FP64 on the same weights and FP16 input.
///
/// Gives `HVD_OVERFLOW` or `HVD_NOT_FINITE` if FP16 cannot hold an input or a result.
///
/// A host emulates this, even on a phone.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hvd_gemm(
    npu: *const Npu,
    args: *const Gemm,
    message: *mut Message,
) -> Status {
    let work = |loans: Loans| {
        let args = loans.growing("args", args)?;
        match [args.input, args.output].map(|matrix| matrix.element == HVD_F32) {
            [false, false] => args.run::<f16, f16>(loans, npu),
            [false, true] => args.run::<f16, f32>(loans, npu),
            [true, false] => args.run::<f32, f16>(loans, npu),
            [true, true] => args.run::<f32, f32>(loans, npu),
        }
    };
    // SAFETY: the crate's contract.
    unsafe { report(message, || work(Loans::new())) }
}
