//! The GEMM against exact sums and FP64.

use adreno_kernels::launcher::Error;
use adreno_kernels::{Element, Epilogue, Gemm, Tensor};
use heterovdiff_layout::MatrixLayout;
use heterovdiff_reference::metrics::relative_l2;
use heterovdiff_reference::{Rng, ops};

use crate::support::{gather, launcher, property, spread};

/// A region under construction, in words so that it is aligned.
#[derive(Default)]
pub struct Region(Vec<f32>);

impl Region {
    pub fn bytes(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }

    /// Appends `weights`, `[outputs][inputs]`.
    pub fn matrix(&mut self, weights: &[f32], inputs: usize) -> MatrixLayout {
        let matrix = MatrixLayout {
            offset: self.bytes().len(),
            inputs,
            outputs: weights.len() / inputs,
        };
        self.0.resize(matrix.scales().end / 4, 0.0);
        matrix
            .quantise(bytemuck::cast_slice_mut(&mut self.0), weights, inputs)
            .unwrap();
        matrix
    }

    pub fn random(&mut self, rng: &mut Rng, inputs: usize, outputs: usize) -> MatrixLayout {
        let spread = (inputs as f32).sqrt().recip();
        self.matrix(&rng.gaussians(inputs * outputs, 0.0, spread), inputs)
    }

    /// A GEMM in FP16 with an adapter of rank 32, all of random weights.
    pub fn adapted(&mut self, rng: &mut Rng, [rows, inputs, outputs]: [usize; 3]) -> Gemm {
        let mut gemm = Gemm::new(rows, self.random(rng, inputs, outputs), Element::F16);
        gemm.adapter = Some([self.random(rng, inputs, 32), self.random(rng, 32, outputs)]);
        gemm
    }

    fn times<X: Copy + Into<f64>>(&self, x: &[X], matrix: MatrixLayout) -> Vec<f64> {
        let weights = ops::dequantise(&matrix.view(self.bytes()).unwrap());
        ops::matmul(x, &weights, matrix.inputs)
    }
}

fn multiply(gemm: &Gemm, input: &[f32], region: &Region) -> Result<Vec<f32>, Error> {
    let mut launcher = launcher();
    let kernels = launcher.likely_kernels();
    launcher.multiply(&kernels, gemm, input, region.bytes())
}

/// Each row of `quantised` must reach 127, so that its scale is 1.
fn sums_are_exact(quantised: &[i8], matrix: MatrixLayout, region: &Region) -> bool {
    let mut gemm = Gemm::new(quantised.len() / matrix.inputs, matrix, Element::F32);
    gemm.epilogue = Epilogue::Sums;
    let input: Vec<f32> = quantised.iter().map(|&value| value.into()).collect();
    let sums = multiply(&gemm, &input, region).unwrap();
    let exact = ops::integer_matmul(quantised, &matrix.view(region.bytes()).unwrap());
    let integer = |sum: f32| i64::from(sum.to_bits() as i32);
    sums.into_iter().map(integer).eq(exact)
}

#[test]
fn integer_sums_are_exact_at_any_size() {
    fn holds(seed: u64) -> bool {
        let (mut rng, mut region) = (Rng::new(seed), Region::default());
        let rows = 1 + rng.below(200);
        let [inputs, outputs] = [4, 6].map(|most| 32 * (1 + rng.below(most)));
        let matrix = region.random(&mut rng, inputs, outputs);
        let value = |index| match index % inputs {
            0 => -127,
            _ => (rng.below(255) as i32 - 127) as i8,
        };
        let quantised: Vec<_> = (0..rows * inputs).map(value).collect();
        sums_are_exact(&quantised, matrix, &region)
    }
    property(30, holds);
}

#[test]
fn the_largest_sums_are_exact() {
    let (inputs, mut region) = (32_768, Region::default());
    let weights = [vec![1.0; 16 * inputs], vec![-1.0; 16 * inputs]].concat();
    let matrix = region.matrix(&weights, inputs);
    let quantised = [vec![127; inputs], vec![-127; inputs]].concat();
    assert!(sums_are_exact(&quantised, matrix, &region));
}

#[test]
fn bias_adapter_columns_and_strides_match_fp64() {
    fn holds(seed: u64) -> bool {
        let (mut rng, mut region) = (Rng::new(seed), Region::default());
        let [inputs, outputs, rank] = [4, 6, 2].map(|most| 32 * (1 + rng.below(most)));
        let rows = 1 + rng.below(100);
        let element = [Element::F16, Element::F32][rng.below(2)];
        let [matrix, down, up] = [(inputs, outputs), (inputs, rank), (rank, outputs)]
            .map(|(inputs, outputs)| region.random(&mut rng, inputs, outputs));
        let bias = rng.gaussians(outputs, 0.0, 1.0);
        let input = rng.half_gaussians(rows * inputs, 0.0, 1.0);
        let mut gemm = Gemm::new(rows, matrix, element);
        gemm.bias = (rng.below(2) == 0).then_some(region.bytes().len());
        region.0.extend(&bias);
        gemm.adapter = (rng.below(2) == 0).then_some([down, up]);
        gemm.epilogue = [Epilogue::Store, Epilogue::Gelu, Epilogue::Add][rng.below(3)];
        gemm.columns.start = 32 * rng.below(outputs / 32);
        let mut place = |width| Tensor {
            element,
            offset: 4 * rng.below(3),
            stride: width + 4 * rng.below(3),
        };
        (gemm.input, gemm.output) = (place(inputs), place(gemm.columns.len()));

        let base = region.times(&input, matrix);
        let adapted = region.times(&region.times(&input, down), up);
        let expected = (0..rows * outputs)
            .filter(|at| gemm.columns.contains(&(at % outputs)))
            .map(|at| {
                let value = base[at]
                    + gemm.adapter.map_or(0.0, |_| adapted[at])
                    + gemm.bias.map_or(0.0, |_| bias[at % outputs].into());
                if gemm.epilogue == Epilogue::Gelu {
                    ops::gelu(value)
                } else {
                    value
                }
            });
        let output = multiply(&gemm, &spread(&input, inputs, gemm.input), &region).unwrap();
        let output = gather(&output, gemm.columns.len(), gemm.output);
        relative_l2(&output, &expected.collect::<Vec<_>>()) <= Gemm::ERROR_BOUND
    }
    property(40, holds);
}

#[test]
fn an_output_beyond_fp16_is_an_error_and_a_row_of_zeros_is_not() {
    let mut region = Region::default();
    let matrix = region.matrix(&[1.0; 32 * 32], 32);
    let input = [[0.0; 32], [4000.0; 32]].concat();
    let outcome = multiply(&Gemm::new(2, matrix, Element::F16), &input, &region);
    assert_eq!(outcome, Err(Error::NotFinite { stage: "gemm" }));
    let output = multiply(&Gemm::new(2, matrix, Element::F32), &input, &region).unwrap();
    assert!(relative_l2(&output, &[[0.0; 32], [128_000.0; 32]].concat()) < 1e-6);
}
