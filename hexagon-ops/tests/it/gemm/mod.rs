//! GEMM against FP64 on the same quantised weights.

mod integer;

use half::f16;
use heterovdiff_layout::{MatrixLayout, QuantMatrix};
use heterovdiff_reference::metrics::relative_l2;
use heterovdiff_reference::{Rng, ops};
use hexagon_ops::gemm::{self, Linear};
use hexagon_ops::{Error, Grid, GridMut, Operation, convert, dequant};
use quickcheck::{Gen, QuickCheck};

use crate::fixture::{Fixture, dirty, tiles};

struct Matrix {
    layout: MatrixLayout,
    words: Vec<u32>,
}

impl Matrix {
    fn new(rng: &mut Rng, inputs: usize, outputs: usize, gain: f32) -> Self {
        let weights = rng.gaussians(inputs * outputs, 0.0, gain / (inputs as f32).sqrt());
        Self::of(inputs, &weights)
    }

    /// `weights` is `[outputs][inputs]`.
    fn of(inputs: usize, weights: &[f32]) -> Self {
        let layout = MatrixLayout {
            offset: 0,
            inputs,
            outputs: weights.len() / inputs,
        };
        let mut words = vec![0; layout.scales().end / 4];
        let region = bytemuck::cast_slice_mut(&mut words);
        layout.quantise(region, weights, inputs).unwrap();
        Self { layout, words }
    }

    fn view(&self) -> QuantMatrix<'_> {
        self.layout.view(bytemuck::cast_slice(&self.words)).unwrap()
    }

    fn apply<X: Copy + Into<f64>>(&self, rows: &[X]) -> Vec<f64> {
        ops::matmul(rows, &ops::dequantise(&self.view()), self.layout.inputs)
    }
}

struct Problem {
    rows: usize,
    input: Vec<f32>,
    base: Matrix,
    bias: Vec<f32>,
    adapter: Option<[Matrix; 2]>,
}

impl Problem {
    /// Results are about `gain` in size.
    fn new([rows, inputs, outputs, rank]: [usize; 4], gain: f32) -> Self {
        let rng = &mut Rng::new((rows * inputs + outputs) as u64);
        Self {
            rows,
            input: rng.half_gaussians(rows * inputs, 0.0, 1.0),
            base: Matrix::new(rng, inputs, outputs, gain),
            bias: rng.gaussians(outputs, 0.0, gain),
            // Factors of very different sizes, as training may leave them.
            adapter: (rank > 0).then(|| {
                let down = Matrix::new(rng, inputs, rank, 1e-6);
                [down, Matrix::new(rng, rank, outputs, 1e6 * gain)]
            }),
        }
    }

    fn linear(&self) -> Linear<'_> {
        let linear = Linear::new(self.base.view()).unwrap();
        let linear = linear.with_bias(&self.bias).unwrap();
        match &self.adapter {
            Some([down, up]) => linear.with_adapter(down.view(), up.view()).unwrap(),
            None => linear,
        }
    }

    fn expected(&self) -> Vec<f64> {
        let mut sums = self.base.apply(&self.input);
        for (sum, &bias) in sums.iter_mut().zip(self.bias.iter().cycle()) {
            *sum += f64::from(bias);
        }
        if let Some([down, up]) = &self.adapter {
            let terms = up.apply(&down.apply(&self.input));
            sums.iter_mut().zip(terms).for_each(|(sum, x)| *sum += x);
        }
        sums
    }

    fn row_major(&self, fixture: &Fixture) -> Result<Vec<f16>, Error> {
        let linear = self.linear();
        let mut output = vec![f16::NAN; self.rows * linear.outputs()];
        let mut scratch = dirty(gemm::row_major_scratch_bytes(&linear, self.rows));
        let from = Grid::dense(&self.input, linear.inputs());
        let to = GridMut::dense(&mut output, linear.outputs());
        fixture.run(|npu| gemm::row_major(npu, from, &linear, to, &mut scratch))?;
        Ok(output)
    }

    /// What is added to rows that hold `start`.
    fn accumulate(&self, fixture: &Fixture, start: f32) -> Result<Vec<f32>, Error> {
        let linear = self.linear();
        let mut sums = vec![start; self.rows * linear.outputs()];
        let mut tiles = tiles(convert::tile_count(self.rows, linear.inputs()));
        let mut tiles = GridMut::dense(&mut tiles, linear.inputs() / 32);
        let mut scratch = dirty(gemm::scratch_bytes(&linear, self.rows));
        let from = Grid::dense(&self.input, linear.inputs());
        let to = GridMut::dense(&mut sums, linear.outputs());
        fixture.run(|npu| {
            convert::to_tiles(npu, from, tiles.reborrow())?;
            gemm::accumulate(npu, tiles.as_grid(), &linear, to, &mut scratch)
        })?;
        Ok(sums.into_iter().map(|sum| sum - start).collect())
    }

    fn check(&self, fixture: &Fixture) {
        let expected = self.expected();
        let plain = relative_l2(&self.row_major(fixture).unwrap(), &expected);
        let added = relative_l2(&self.accumulate(fixture, self.bias[0]).unwrap(), &expected);
        for error in [plain, added] {
            assert!(error <= gemm::MAX_ERROR, "{fixture:?}: {error:e}");
        }
    }
}

#[test]
fn any_shape_is_within_the_bound_in_the_least_vtcm() {
    fn holds(rows: u8, inputs: u8, outputs: u8, rank: u8) {
        let side = |tiles: u8, most: u8| usize::from(tiles % most) * 32;
        let (inputs, outputs) = (side(inputs, 6) + 32, side(outputs, 6) + 32);
        let rows = usize::from(rows % 100) + 1;
        let problem = Problem::new([rows, inputs, outputs, side(rank, 3)], 1.0);
        problem.check(&Fixture::with_vtcm(gemm::vtcm_bytes(&problem.linear())));
    }
    QuickCheck::new()
        .rng(Gen::from_size_and_seed(256, 1))
        .tests(24)
        .quickcheck(holds as fn(u8, u8, u8, u8));
}

#[test]
fn each_rounding_keeps_the_bound_past_the_depth_of_one_hmx_load() {
    let problem = Problem::new([33, 2080, 64, 64], 1.0);
    Fixture::each_rounding().for_each(|fixture| problem.check(&fixture));
}

#[test]
fn panels_and_stages_change_no_bit() {
    let problem = Problem::new([130, 1056, 480, 32], 1.0);
    let least = Fixture::with_vtcm(gemm::vtcm_bytes(&problem.linear()));
    let all = Fixture::default();
    problem.check(&least);
    assert!(problem.row_major(&least) == problem.row_major(&all));
    assert!(problem.accumulate(&least, 0.5) == problem.accumulate(&all, 0.5));
}

#[test]
fn dequantised_weights_multiply_as_the_int8_ones_do() {
    let problem = Problem::new([70, 1056, 96, 0], 1.0);
    let (mut left, mut weights, mut products) = (tiles(3 * 33), tiles(3 * 33), tiles(3 * 3));
    let (fixture, mut found) = (Fixture::default(), vec![0_f32; 70 * 96]);
    let input = Grid::dense(&problem.input, 1056);
    fixture.succeeds(|npu| {
        convert::to_tiles(npu, input, GridMut::dense(&mut left, 33))?;
        dequant::to_tiles(npu, problem.base.view(), GridMut::dense(&mut weights, 33))
    });
    let (left, weights) = (Grid::dense(&left, 33), Grid::dense(&weights, 33));
    Fixture::with_vtcm(gemm::half_weights_vtcm_bytes(1056))
        .succeeds(|npu| gemm::half_weights(npu, left, weights, GridMut::dense(&mut products, 3)));
    let products = Grid::dense(&products, 3);
    fixture.succeeds(|npu| convert::from_tiles(npu, products, GridMut::dense(&mut found, 96)));
    assert!(relative_l2(&found, &problem.base.apply(&problem.input)) <= gemm::MAX_ERROR);
}

#[test]
fn scales_may_lie_outside_the_range_of_fp16() {
    for gain in [1e-3, 1e3] {
        Problem::new([8, 512, 32, 32], gain).check(&Fixture::default());
    }
    for gain in [1e-9, 1e9] {
        let problem = Problem::new([8, 512, 32, 32], gain);
        let sums = problem.accumulate(&Fixture::default(), 0.0).unwrap();
        assert!(relative_l2(&sums, &problem.expected()) <= gemm::MAX_ERROR);
    }
}

#[test]
fn saturation_and_non_finite_values_are_reported() {
    let (fixture, overflow) = (Fixture::default(), Some(Error::Overflow(Operation::Gemm)));
    let not_finite = Some(Error::NotFinite(Operation::Gemm));
    let mut problem = Problem::new([40, 64, 64, 0], 100.0);
    assert_eq!(problem.accumulate(&fixture, f32::NAN).err(), not_finite);
    problem.input[39 * 64..].fill(3000.0);
    assert_eq!(problem.row_major(&fixture).err(), overflow);
    assert!(problem.accumulate(&fixture, 0.0).is_ok());
    problem.input.fill(0.0);
    problem.bias[63] = 1e5;
    assert_eq!(problem.row_major(&fixture).err(), overflow);
    problem.bias[63] = f32::INFINITY;
    assert_eq!(problem.row_major(&fixture).err(), not_finite);
}

#[test]
fn wrong_sizes_and_short_buffers_are_refused() {
    let problem = Problem::new([4, 64, 32, 32], 1.0);
    let (linear, matrix) = (problem.linear(), problem.base.view());
    for inputs in [63, 96] {
        assert!(Linear::new(QuantMatrix { inputs, ..matrix }).is_err());
    }
    assert!(linear.with_bias(&[0.0; 31]).is_err());
    assert!(linear.with_adapter(matrix, matrix).is_err());
    let starved = problem.row_major(&Fixture::with_vtcm(8192));
    assert!(matches!(starved, Err(Error::Vtcm { .. })));
    let run = |rows: usize, scratch| {
        let mut output = vec![0_f32; rows * 32];
        let from = Grid::dense(&problem.input, 64);
        let to = GridMut::dense(&mut output, 32);
        Fixture::default().run(|npu| gemm::row_major(npu, from, &linear, to, &mut dirty(scratch)))
    };
    assert!(matches!(run(4, 100), Err(Error::Scratch { .. })));
    assert!(matches!(run(5, 1 << 20), Err(Error::Layout(_))));
}
