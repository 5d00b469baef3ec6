//! The GEMM against exact sums and FP64.

use adreno_kernels::launcher::Error;
use adreno_kernels::{Element, Epilogue, Gemm, Tensor};
use half::f16;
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

/// Values whose tail is so heavy that most rows have outliers.
pub fn heavy_tailed(rng: &mut Rng, len: usize) -> Vec<f32> {
    (0..len).map(|_| rng.gaussian().powi(5) / 30.0).collect()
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

/// The worst row's error. The columns `large` meet only zeros, so that they hide nothing of the others' error.
fn error_beside(rng: &mut Rng, inputs: usize, large: &[usize], size: f32) -> f64 {
    let (rows, mut region) = (1 + rng.below(40), Region::default());
    let mut ignoring = |outputs| {
        let mut weights = rng.gaussians(inputs * outputs, 0.0, 0.1);
        for column in weights.chunks_mut(inputs) {
            large.iter().for_each(|&at| column[at] = 0.0);
        }
        region.matrix(&weights, inputs)
    };
    let (matrix, down) = (ignoring(64), ignoring(32));
    let up = region.random(rng, 32, 64);
    let mut gemm = Gemm::new(rows, matrix, Element::F32);
    gemm.adapter = Some([down, up]);
    let mut input = rng.gaussians(rows * inputs, 0.0, 0.1);
    for row in input.chunks_mut(inputs) {
        // A full list of one size is the hardest to see, and one of many sizes the hardest to hold.
        let (count, spread) = [(large.len(), 0.0), (rng.below(large.len()), 2.0)][rng.below(2)];
        for &at in &large[..count] {
            row[at] = size * (spread * rng.gaussian() - 1.0);
        }
    }
    worst_row(&gemm, &input, &region)
}

fn worst_row(gemm: &Gemm, input: &[f32], region: &Region) -> f64 {
    let mut expected = region.times(input, gemm.matrix);
    if let Some([down, up]) = gemm.adapter {
        let adapted = region.times(&region.times(input, down), up);
        expected.iter_mut().zip(adapted).for_each(|(a, b)| *a += b);
    }
    let (output, width) = (multiply(gemm, input, region).unwrap(), gemm.columns.len());
    let rows = output.chunks(width).zip(expected.chunks(width));
    let errors = rows.map(|(found, expected)| relative_l2(found, expected));
    errors.max_by(f64::total_cmp).unwrap()
}

#[test]
fn outliers_of_any_size_cost_the_other_values_nothing() {
    fn holds(seed: u64) -> bool {
        let mut rng = Rng::new(seed);
        let inputs = [32, 64, 256, 1536][rng.below(4)];
        let (first, step) = (rng.below(inputs), [1, 17, 128][rng.below(3)]);
        let large = (0..8.max(inputs / 32)).map(|n| (first + n * step) % inputs);
        let size = [10.0, 1e3, 6e4, 1e7][rng.below(4)];
        error_beside(&mut rng, inputs, &Vec::from_iter(large), size) <= Gemm::ERROR_BOUND
    }
    property(40, holds);
}

#[test]
fn rows_with_any_number_of_large_values_match_fp64() {
    let (mut rng, mut region, inputs) = (Rng::new(1), Region::default(), 512);
    let gemm = Gemm::new(inputs, region.random(&mut rng, inputs, 64), Element::F32);
    for rest in [0.0, 1e-30, 1.0] {
        let value = |at: usize| match at * 37 % inputs <= at / inputs {
            true => [1000.0, -900.0][rng.below(2)],
            false => rest * rng.gaussian(),
        };
        let input = Vec::from_iter((0..inputs * inputs).map(value));
        assert!(worst_row(&gemm, &input, &region) <= Gemm::ERROR_BOUND);
    }
}

#[test]
fn an_outlier_between_an_adapters_factors_costs_nothing() {
    let (mut rng, mut region) = (Rng::new(1), Region::default());
    let [mut down, mut up] = [(); 2].map(|()| rng.gaussians(64 * 64, 0.0, 0.125));
    down[5 * 64..6 * 64].iter_mut().for_each(|x| *x *= 1000.0);
    up.iter_mut().skip(5).step_by(64).for_each(|x| *x = 0.0);
    let mut gemm = Gemm::new(9, region.random(&mut rng, 64, 64), Element::F32);
    gemm.adapter = Some([region.matrix(&down, 64), region.matrix(&up, 64)]);
    let input = rng.gaussians(9 * 64, 0.0, 1.0);
    assert!(worst_row(&gemm, &input, &region) <= Gemm::ERROR_BOUND);
}

#[test]
fn integer_sums_keep_the_peak_as_the_range() {
    let (mut rng, mut region) = (Rng::new(1), Region::default());
    let matrix = region.random(&mut rng, 64, 32);
    let mut quantised = [1; 64];
    quantised[9] = 127;
    assert!(sums_are_exact(&quantised, matrix, &region));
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

/// Prints the time of Wan's GEMMs on ordinary rows, and on rows with as many outliers as they can list.
#[test]
#[ignore = "needs a real GPU"]
fn the_cost_of_outliers() {
    let (mut launcher, mut rng, rows) = (launcher(), Rng::new(1), 20_280);
    for (inputs, outputs) in [(1536, 1536), (1536, 8960), (8960, 1536)] {
        let mut region = Region::default();
        let gemm = Gemm::new(rows, region.random(&mut rng, inputs, outputs), Element::F16);
        let weights = launcher.upload(&region.0).unwrap();
        let output = launcher.buffer(2 * rows * outputs).unwrap();
        let ordinary = rng.gaussians(120 * inputs, 0.0, 1.0);
        let gelu = Vec::from_iter(ordinary.iter().map(|&x| ops::gelu(x.into()) as f32));
        let mut with = |count| {
            let mut values = ordinary.clone();
            for row in values.chunks_mut(inputs) {
                let first = rng.below(inputs);
                (0..count).for_each(|n| row[(first + 31 * n) % inputs] = 20.0 * rng.gaussian());
            }
            values
        };
        let (one, full) = (with(1), with(96.min(inputs / 32)));
        for (name, values) in [
            ("Gaussian", ordinary),
            ("its GELU", gelu),
            ("one outlier", one),
            ("most outliers", full),
        ] {
            let halves = Vec::from_iter(values.into_iter().map(f16::from_f32));
            let input = launcher.upload(&halves.repeat(rows / 120)).unwrap();
            let buffers = [
                ("input", &input),
                ("weights", &weights),
                ("output", &output),
            ];
            let mut kernels = launcher.likely_kernels();
            for variant in kernels.profile.gemm_variants() {
                kernels.gemm = variant;
                let plan = gemm.plan(&kernels).unwrap();
                let runs = (0..4).map(|_| launcher.run(&plan, &buffers).unwrap().dispatches);
                let best = runs.min_by_key(|times| times[0] + times[1]).unwrap();
                println!("{inputs} to {outputs}, {name}, {variant}: {best:.2?}");
            }
        }
    }
}
