//! GEMM against FP64 on the same quantised weights.

use half::f16;
use heterovdiff_layout::{MatrixLayout, QuantMatrix};
use heterovdiff_reference::metrics::relative_l2;
use heterovdiff_reference::{Rng, ops};
use hexagon_ops::gemm::{self, Linear};
use hexagon_ops::{Error, Grid, GridMut, Operation, convert, dequant};
use quickcheck::{Gen, QuickCheck};

use crate::rig::{Rig, dirty, tiles};

struct Matrix {
    layout: MatrixLayout,
    words: Vec<u32>,
}

impl Matrix {
    fn new(rng: &mut Rng, inputs: usize, outputs: usize, gain: f32) -> Self {
        let layout = MatrixLayout {
            offset: 0,
            inputs,
            outputs,
        };
        let mut words = vec![0; layout.scales().end / 4];
        let weights = rng.gaussians(inputs * outputs, 0.0, gain / (inputs as f32).sqrt());
        layout
            .quantise(bytemuck::cast_slice_mut(&mut words), &weights, inputs)
            .unwrap();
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
                [
                    Matrix::new(rng, inputs, rank, 1e-6),
                    Matrix::new(rng, rank, outputs, 1e6 * gain),
                ]
            }),
        }
    }

    fn linear(&self) -> Linear<'_> {
        let linear = Linear::new(self.base.view())
            .unwrap()
            .with_bias(&self.bias)
            .unwrap();
        match &self.adapter {
            Some([down, up]) => linear.with_adapter(down.view(), up.view()).unwrap(),
            None => linear,
        }
    }

    fn expected(&self) -> Vec<f64> {
        let mut sums = self.base.apply(&self.input);
        sums.iter_mut()
            .zip(self.bias.iter().cycle())
            .for_each(|(sum, &bias)| *sum += f64::from(bias));
        if let Some([down, up]) = &self.adapter {
            sums.iter_mut()
                .zip(up.apply(&down.apply(&self.input)))
                .for_each(|(sum, term)| *sum += term);
        }
        sums
    }

    fn row_major(&self, rig: &Rig) -> Result<Vec<f16>, Error> {
        let linear = self.linear();
        let mut output = vec![f16::NAN; self.rows * linear.outputs()];
        let mut scratch = dirty(gemm::row_major_scratch_bytes(&linear, self.rows));
        let (from, to) = (
            Grid::dense(&self.input, linear.inputs()),
            GridMut::dense(&mut output, linear.outputs()),
        );
        rig.run(|npu| gemm::row_major(npu, from, &linear, to, &mut scratch))?;
        Ok(output)
    }

    /// What is added to rows that hold `start`.
    fn accumulate(&self, rig: &Rig, start: f32) -> Result<Vec<f32>, Error> {
        let linear = self.linear();
        let mut sums = vec![start; self.rows * linear.outputs()];
        let mut tiles = tiles(convert::tile_count(self.rows, linear.inputs()));
        let mut tiles = GridMut::dense(&mut tiles, linear.inputs() / 32);
        let mut scratch = dirty(gemm::scratch_bytes(&linear, self.rows));
        rig.run(|npu| {
            convert::to_tiles(
                npu,
                Grid::dense(&self.input, linear.inputs()),
                tiles.reborrow(),
            )?;
            gemm::accumulate(
                npu,
                tiles.as_grid(),
                &linear,
                GridMut::dense(&mut sums, linear.outputs()),
                &mut scratch,
            )
        })?;
        Ok(sums.into_iter().map(|sum| sum - start).collect())
    }

    fn check(&self, rig: &Rig) {
        let expected = self.expected();
        let plain = relative_l2(&self.row_major(rig).unwrap(), &expected);
        let added = relative_l2(&self.accumulate(rig, self.bias[0]).unwrap(), &expected);
        assert!(
            plain.max(added) <= gemm::MAX_ERROR,
            "{rig:?}: {plain:e} and {added:e}"
        );
    }
}

#[test]
fn any_shape_is_within_the_bound_in_the_least_vtcm() {
    fn holds(rows: u8, inputs: u8, outputs: u8, rank: u8) {
        let side = |tiles: u8, most: u8| usize::from(tiles % most) * 32;
        let sizes = [
            usize::from(rows % 100) + 1,
            side(inputs, 6) + 32,
            side(outputs, 6) + 32,
            side(rank, 3),
        ];
        let problem = Problem::new(sizes, 1.0);
        problem.check(&Rig::with_vtcm(gemm::vtcm_bytes(&problem.linear())));
    }
    QuickCheck::new()
        .rng(Gen::from_size_and_seed(256, 1))
        .tests(24)
        .quickcheck(holds as fn(u8, u8, u8, u8));
}

#[test]
fn each_rounding_keeps_the_bound_past_the_depth_of_one_hmx_load() {
    let problem = Problem::new([33, 2080, 64, 64], 1.0);
    Rig::each_rounding().for_each(|rig| problem.check(&rig));
}

#[test]
fn panels_and_stages_change_no_bit() {
    let problem = Problem::new([130, 1056, 480, 32], 1.0);
    let (least, all) = (
        Rig::with_vtcm(gemm::vtcm_bytes(&problem.linear())),
        Rig::default(),
    );
    problem.check(&least);
    assert!(problem.row_major(&least) == problem.row_major(&all));
    assert!(problem.accumulate(&least, 0.5) == problem.accumulate(&all, 0.5));
}

#[test]
fn dequantised_weights_multiply_as_the_levels_do() {
    let problem = Problem::new([70, 1056, 96, 0], 1.0);
    let (mut left, mut weights, mut products) = (tiles(3 * 33), tiles(3 * 33), tiles(3 * 3));
    let (rig, mut found) = (Rig::default(), vec![0_f32; 70 * 96]);
    rig.run(|npu| {
        convert::to_tiles(
            npu,
            Grid::dense(&problem.input, 1056),
            GridMut::dense(&mut left, 33),
        )?;
        dequant::to_tiles(npu, problem.base.view(), GridMut::dense(&mut weights, 33))
    })
    .unwrap();
    let (left, weights) = (Grid::dense(&left, 33), Grid::dense(&weights, 33));
    Rig::with_vtcm(gemm::half_weights_vtcm_bytes(1056))
        .run(|npu| gemm::half_weights(npu, left, weights, GridMut::dense(&mut products, 3)))
        .unwrap();
    rig.run(|npu| {
        convert::from_tiles(
            npu,
            Grid::dense(&products, 3),
            GridMut::dense(&mut found, 96),
        )
    })
    .unwrap();
    assert!(relative_l2(&found, &problem.base.apply(&problem.input)) <= gemm::MAX_ERROR);
}

#[test]
fn scales_may_lie_outside_the_range_of_fp16() {
    for gain in [1e-3, 1e3] {
        Problem::new([8, 512, 32, 32], gain).check(&Rig::default());
    }
    for gain in [1e-9, 1e9] {
        let problem = Problem::new([8, 512, 32, 32], gain);
        let sums = problem.accumulate(&Rig::default(), 0.0).unwrap();
        assert!(relative_l2(&sums, &problem.expected()) <= gemm::MAX_ERROR);
    }
}

#[test]
fn saturation_and_non_finite_values_are_reported() {
    let (rig, overflow) = (Rig::default(), Some(Error::Overflow(Operation::Gemm)));
    let not_finite = Some(Error::NotFinite(Operation::Gemm));
    let mut problem = Problem::new([40, 64, 64, 0], 100.0);
    assert_eq!(problem.accumulate(&rig, f32::NAN).err(), not_finite);
    problem.input[39 * 64..].fill(3000.0);
    assert_eq!(problem.row_major(&rig).err(), overflow);
    assert!(problem.accumulate(&rig, 0.0).is_ok());
    problem.input.fill(0.0);
    problem.bias[63] = 1e5;
    assert_eq!(problem.row_major(&rig).err(), overflow);
    problem.bias[63] = f32::INFINITY;
    assert_eq!(problem.row_major(&rig).err(), not_finite);
}

#[test]
fn wrong_sizes_and_short_buffers_are_refused() {
    let problem = Problem::new([4, 64, 32, 32], 1.0);
    let (linear, matrix) = (problem.linear(), problem.base.view());
    assert!(
        Linear::new(QuantMatrix {
            inputs: 63,
            ..matrix
        })
        .is_err()
    );
    assert!(
        Linear::new(QuantMatrix {
            inputs: 96,
            ..matrix
        })
        .is_err()
    );
    assert!(linear.with_bias(&[0.0; 31]).is_err());
    assert!(linear.with_adapter(matrix, matrix).is_err());
    assert!(matches!(
        problem.row_major(&Rig::with_vtcm(8192)),
        Err(Error::Vtcm { .. })
    ));
    let run = |rows: usize, scratch| {
        let mut output = vec![0_f32; rows * 32];
        let (from, to) = (
            Grid::dense(&problem.input, 64),
            GridMut::dense(&mut output, 32),
        );
        Rig::default().run(|npu| gemm::row_major(npu, from, &linear, to, &mut dirty(scratch)))
    };
    assert!(matches!(run(4, 100), Err(Error::Scratch { .. })));
    assert!(matches!(run(5, 1 << 20), Err(Error::Layout(_))));
}
