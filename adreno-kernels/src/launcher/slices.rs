//! One call from slices on the host to a result on the host, for checks and for trying the kernels.

use bytemuck::Pod;
use half::f16;

use super::{Buffer, Launcher, Result};
use crate::{Attention, Element, Gemm, Kernels, Plan};

impl Launcher {
    /// Runs `gemm` on copies of `input` and `weights`, and returns the whole output buffer. It starts as
    /// zeros. Values are rounded to their tensor's element type.
    ///
    /// # Errors
    /// Those of [`Gemm::plan`] and [`run`](Self::run).
    pub fn multiply(
        &mut self,
        kernels: &Kernels,
        gemm: &Gemm,
        input: &[f32],
        weights: &[u8],
    ) -> Result<Vec<f32>> {
        let inputs = vec![
            ("input", self.upload_as(gemm.input.element, input)?),
            ("weights", self.upload(weights)?),
        ];
        self.output_of(&gemm.plan(kernels)?, inputs, gemm.output.element)
    }

    /// Runs `attention` on copies of its queries, keys, values and mask, as [`multiply`](Self::multiply)
    /// does. The mask is read only if `attention` has one.
    ///
    /// # Errors
    /// Those of [`Attention::plan`] and [`run`](Self::run).
    pub fn attend(
        &mut self,
        kernels: &Kernels,
        attention: &Attention,
        [q, k, v, mask]: [&[f32]; 4],
    ) -> Result<Vec<f32>> {
        let tensors = [
            ("q", attention.q, q),
            ("k", attention.k, k),
            ("v", attention.v, v),
        ];
        let tensors = tensors
            .into_iter()
            .chain(attention.mask.map(|place| ("mask", place, mask)));
        let inputs =
            tensors.map(|(name, place, values)| Ok((name, self.upload_as(place.element, values)?)));
        let inputs = inputs.collect::<Result<_>>()?;
        self.output_of(&attention.plan(kernels)?, inputs, attention.output.element)
    }

    fn output_of(
        &mut self,
        plan: &Plan,
        inputs: Vec<(&str, Buffer)>,
        element: Element,
    ) -> Result<Vec<f32>> {
        let output = self.upload(&vec![0_u8; plan.buffer_bytes("output")])?;
        let inputs = inputs.iter().map(|(name, buffer)| (*name, buffer));
        self.run(
            plan,
            &inputs.chain([("output", &output)]).collect::<Vec<_>>(),
        )?;
        self.download_as(element, &output)
    }

    pub(super) fn upload_as(&self, element: Element, values: &[f32]) -> Result<Buffer> {
        match element {
            Element::F16 => self.upload(
                &values
                    .iter()
                    .map(|&value| f16::from_f32(value))
                    .collect::<Vec<_>>(),
            ),
            Element::F32 => self.upload(values),
        }
    }

    pub(super) fn download_as(&self, element: Element, buffer: &Buffer) -> Result<Vec<f32>> {
        match element {
            Element::F16 => Ok(self
                .download(buffer)?
                .into_iter()
                .map(f16::to_f32)
                .collect()),
            Element::F32 => self.download(buffer),
        }
    }

    /// A buffer of `len` values that repeats `pattern`, which is quicker than drawing them all.
    pub(super) fn repeated<T: Pod>(&self, pattern: &[T], len: usize) -> Result<Buffer> {
        self.upload(&pattern.repeat(len.div_ceil(pattern.len()))[..len])
    }
}
