//! GEMM on integer HMX: its accuracy, and which rows its guard leaves to wider arithmetic.

use heterovdiff_reference::metrics::relative_l2;
use heterovdiff_reference::{Rng, bounds, ops};
use hexagon_ops::gemm::{self, Linear};
use hexagon_ops::half::f16;
use hexagon_ops::layout::program::Precision::{self, F16, Int8, Int16};
use hexagon_ops::{Error, Grid, GridMut, Npu, Operation};
use hvx_hmx_sys::count::{self, Mode, Queued};

use super::{Matrix, Problem};
use crate::fixture::{Fixture, scale, tiles};

const BOUNDS: [(Precision, f64); 2] = [(Int16, bounds::GEMM_NPU), (Int8, bounds::GEMM_GPU)];
/// Four row tiles, eight input tiles and two wide steps.
const SIZES: [usize; 4] = [128, 256, 128, 0];

/// HMX's FP16, narrow and wide steps.
fn steps(problem: &Problem, precision: Precision) -> [u64; 3] {
    let fixture = Fixture::default().at(precision);
    counted(Mode::Real, || drop(problem.row_major(&fixture).unwrap()))
}

fn counted(mode: Mode, kernel: impl FnOnce()) -> [u64; 3] {
    count::take();
    count::record(mode, kernel);
    let each = count::take().queued.into_iter().map(|one| match one {
        Queued::Hmx(run) => [run.steps, run.narrow_steps, run.wide_steps],
        _ => [0; 3],
    });
    each.fold([0; 3], |all, one| [0, 1, 2].map(|at| all[at] + one[at]))
}

impl Problem {
    fn unbiased(sizes: [usize; 4]) -> Self {
        let mut problem = Self::new(sizes, 1.0);
        problem.bias.fill(0.0);
        problem
    }

    fn row(&mut self, row: usize) -> &mut [f32] {
        let inputs = self.base.layout.inputs;
        &mut self.input[row * inputs..][..inputs]
    }

    /// Gives it normal weights, times `factor` of their output and input.
    fn reweigh(&mut self, factor: impl Fn(usize, usize) -> f32) {
        let (inputs, outputs) = (self.base.layout.inputs, self.base.layout.outputs);
        let mut weights = Rng::new(1).gaussians(inputs * outputs, 0.0, 0.05);
        for (at, weight) in weights.iter_mut().enumerate() {
            *weight *= factor(at / inputs, at % inputs);
        }
        self.base = Matrix::of(inputs, &weights);
    }

    /// Both forms keep each precision's bound, and so does each row within a half again.
    #[track_caller]
    fn check_rows(&mut self, what: &str) {
        self.input = Vec::from_iter(self.input.iter().map(|&x| f16::from_f32(x).to_f32()));
        let (expected, width) = (self.expected(), self.bias.len());
        for (precision, bound) in BOUNDS {
            let fixture = Fixture::default().at(precision);
            let halves = self.row_major(&fixture).unwrap();
            let halves = Vec::from_iter(halves.into_iter().map(f16::to_f32));
            for found in [halves, self.accumulate(&fixture, 0.0).unwrap()] {
                let error = relative_l2(&found, &expected);
                assert!(error <= bound, "{what}, {precision:?}: {error:e}");
                for (row, (found, expected)) in
                    found.chunks(width).zip(expected.chunks(width)).enumerate()
                {
                    let is_exact = found.iter().zip(expected).all(|(&x, &y)| f64::from(x) == y);
                    assert!(
                        is_exact || relative_l2(found, expected) <= 1.5 * bound,
                        "{what}, {precision:?}: row {row}"
                    );
                }
            }
        }
    }
}

#[test]
fn ordinary_rows_take_only_integer_steps() {
    let mut problem = Problem::new([128, 1536, 96, 0], 1.0);
    for _ in 0..2 {
        assert_eq!(steps(&problem, F16), [4 * 48 * 3, 0, 0]);
        assert_eq!(steps(&problem, Int16), [0, 4 * 48, 4 * 48]);
        assert_eq!(steps(&problem, Int8), [0, 2 * 48, 2 * 48]);
        let gelu = |x: &mut f32| *x = ops::gelu(f64::from(*x)) as f32;
        problem.input.iter_mut().for_each(gelu);
    }
    let fixture = Fixture::default();
    let [bytes, halfwords] = [Int8, Int16].map(|at| problem.accumulate(&fixture.at(at), 0.0));
    assert!(bytes == halfwords, "a residual takes 16 bits");
    // Only the adapter's factors are FP16, and so is a decoded token.
    let adapted = Problem::new([128, 256, 128, 32], 1.0);
    assert_eq!(steps(&adapted, Int16), [4 * (8 + 4), 0, 4 * 8 * 2]);
    assert_eq!(
        steps(&Problem::new([1, 256, 128, 0], 1.0), Int8),
        [32, 0, 0]
    );
}

/// A feed-forward layer's inner values are mostly near zero, with a long tail.
#[test]
fn sparse_activations_stay_in_integers() {
    let (gelu, relu) = (ops::gelu as fn(f64) -> f64, |x: f64| x.max(0.0));
    for (function, mean) in [(gelu, 0.0), (gelu, -1.5), (relu, -1.0)] {
        let mut problem = Problem::unbiased([128, 3072, 64, 0]);
        let activate = |x: &mut f32| *x = function(f64::from(*x) + mean) as f32;
        problem.input.iter_mut().for_each(activate);
        assert_eq!(steps(&problem, Int16), [0, 0, 4 * 96], "{mean}");
    }
}

#[test]
fn each_rounding_keeps_each_precisions_bound() {
    for sizes in [
        [33, 32, 64, 0],
        [70, 1536, 96, 0],
        [70, 1536, 96, 64],
        [40, 4608, 64, 0],
    ] {
        let problem = Problem::unbiased(sizes);
        let expected = problem.expected();
        for fixture in Fixture::each_rounding() {
            for (precision, bound) in [(F16, 0.0006), (Int16, 0.001), (Int8, 0.012)] {
                let found = problem.row_major(&fixture.at(precision)).unwrap();
                let error = relative_l2(&found, &expected);
                println!("{sizes:?}, {precision:?}: {:.3}%", 100.0 * error);
                assert!(error <= bound, "{sizes:?}, {precision:?}: {error:e}");
            }
        }
    }
}

#[test]
fn only_row_tiles_with_a_large_outlier_fall_back() {
    for outlier in [30.0, 100.0, 1000.0, 10_000.0] {
        for weight in [0.0, 0.02, 1.0] {
            let mut problem = Problem::unbiased(SIZES);
            problem.reweigh(|_, input| if input == 7 { weight } else { 1.0 });
            problem.row(70)[7] = outlier;
            problem.check_rows(&format!("an outlier of {outlier} on weights of {weight}"));
            let again = u64::from(outlier > 30.0);
            assert_eq!(steps(&problem, Int16), [again * 8 * 4, 0, 4 * 8 * 2]);
        }
    }
    // What 8 bits cannot hold, 16 still do.
    let mut problem = Problem::unbiased(SIZES);
    problem.reweigh(|_, input| (input != 7).into());
    problem.row(70)[7] = 30.0;
    assert_eq!(steps(&problem, Int8), [0, 0, (2 + 2) * 8 * 2]);
}

#[test]
fn outliers_that_only_the_first_columns_meet_keep_the_default_bound() {
    for (inputs, channels) in [(256, 1), (256, 4), (256, 16), (1536, 1), (1536, 8)] {
        for outlier in [40.0, 60.0, 90.0, 150.0, 1000.0] {
            let mut problem = Problem::unbiased([64, inputs, 128, 0]);
            problem.reweigh(|output, input| match (output < 64, input < channels) {
                (true, _) => 1e-4,
                (false, is_outlier) => (!is_outlier).into(),
            });
            (0..64).for_each(|row| problem.row(row)[..channels].fill(outlier));
            let found = problem.row_major(&Fixture::default()).unwrap();
            let error = relative_l2(&found, &problem.expected());
            let what = format!("{channels} of {inputs} inputs at {outlier}");
            assert!(error <= bounds::GEMM_NPU, "{what}: {error:e}");
        }
    }
}

#[test]
fn hard_rows_keep_the_bounds() {
    let mut problem = Problem::unbiased(SIZES);
    problem.row(3).fill(0.0);
    scale(problem.row(40), 0.003);
    scale(problem.row(70), 5000.0);
    problem.row(70)[0] = 65_472.0;
    problem.row(100).iter_mut().for_each(|x| *x += 30.0);
    problem.check_rows("zeros, small and large values, and a mean");
    assert_eq!(steps(&problem, Int16)[0], 0);

    // Each row lies along a column, which makes the largest sums that there can be.
    let weights = ops::dequantise(&problem.base.view());
    for follow in [|weight: f32| -20.0 * weight, f32::signum] {
        let values = weights.iter().map(|&weight| follow(weight));
        problem.input = values.collect();
        problem.check_rows("rows along the columns");
    }

    // A whole input tile that no weight meets.
    let mut problem = Problem::unbiased(SIZES);
    problem.reweigh(|_, input| (input >= 32).into());
    (0..128).for_each(|row| scale(&mut problem.row(row)[..32], 300.0));
    problem.check_rows("a block of outliers");

    let mut problem = Problem::new(SIZES, 1e4);
    scale(&mut problem.input, 1e-6);
    problem.bias.fill(0.0);
    problem.input = Vec::from_iter(problem.input.iter().map(|&x| f16::from_f32(x).to_f32()));
    let found = problem.row_major(&Fixture::default()).unwrap();
    assert!(relative_l2(&found, &problem.expected()) <= bounds::GEMM_NPU);
    assert_eq!(steps(&problem, Int16)[0], 0, "subnormal rows");
}

#[test]
fn hard_columns_keep_the_bounds() {
    let mut problem = Problem::unbiased(SIZES);
    // Each of these has a far smaller norm than the column that it would share a table with.
    problem.reweigh(|output, input| {
        if output >= 96 && input == 7 {
            60.0
        } else {
            1.0
        }
    });
    problem.check_rows("columns with one large weight");
    problem.reweigh(|_, input| if input == 7 { 300.0 } else { 1.0 });
    (0..128).for_each(|row| problem.row(row)[7] = 0.0);
    problem.check_rows("large weights that no input meets");

    let mut problem = Problem::unbiased(SIZES);
    problem.base = Matrix::of(256, &Rng::new(2).gaussians(256 * 128, 0.03, 0.05));
    problem.check_rows("columns with a mean");
    problem.bias.fill(30_000.0);
    problem.check_rows("a large bias");

    problem.bias.fill(0.0);
    problem.reweigh(|output, _| 10_f32.powi(output as i32 % 16 - 9));
    let expected = problem.expected();
    for (precision, bound) in BOUNDS {
        let found = problem.accumulate(&Fixture::default().at(precision), 0.0);
        let found = found.unwrap();
        for column in 0..128 {
            let found = Vec::from_iter(found[column..].iter().step_by(128).copied());
            let expected = Vec::from_iter(expected[column..].iter().step_by(128).copied());
            assert!(relative_l2(&found, &expected) <= bound, "{column}");
        }
    }
}

#[test]
fn faults_are_those_of_fp16() {
    let overflow = Some(Error::Overflow(Operation::Gemm));
    for precision in [Int16, Int8] {
        let fixture = Fixture::default().at(precision);
        let mut problem = Problem::new([40, 64, 64, 0], 100.0);
        problem.row(39).fill(3000.0);
        assert_eq!(problem.row_major(&fixture).err(), overflow);
        assert!(problem.accumulate(&fixture, 0.0).is_ok());

        // The error of 8 bits alone would overflow here.
        let mut problem = Problem::unbiased(SIZES);
        problem.reweigh(|_, input| if input == 7 { 0.0 } else { 1000.0 });
        scale(problem.row(5), 10.0);
        problem.row(5)[7] = 30_000.0;
        assert!(problem.row_major(&fixture).is_ok());

        // Tiles are not checked on their way in.
        let linear = problem.linear();
        for bad in [f16::NAN, f16::NEG_INFINITY] {
            let (mut input, mut output) = (vec![Default::default(); 16], tiles(8));
            bytemuck::cast_slice_mut::<hvx_hmx_sys::Tile, f16>(&mut input)[9000] = bad;
            let [found, today] = [precision, F16].map(|precision| {
                let from = Grid::dense(&input, 8);
                let to = GridMut::dense(&mut output, 4);
                let fixture = fixture.at(precision);
                fixture.run(|npu| gemm::tiled(npu, from, &linear, to, &mut []))
            });
            assert_eq!(found, today);
        }
    }
}

#[test]
fn an_adapter_may_overflow_where_the_base_brings_it_back() {
    let mut problem = Problem::unbiased([150, 256, 224, 32]);
    // Only in the last column, which the least VTCM leaves to a later panel.
    let [mut down, mut up] = [vec![0.0; 32 * 256], vec![0.0; 224 * 32]];
    (down[7], up[223 * 32]) = (1.0, 4000.0);
    problem.adapter = Some([Matrix::of(256, &down), Matrix::of(32, &up)]);
    let mut weights = Rng::new(1).gaussians(224 * 256, 0.0, 0.05);
    weights[223 * 256 + 7] = -2000.0;
    problem.base = Matrix::of(256, &weights);
    for row in [40, 149] {
        problem.row(row)[7] = 20.0;
    }
    let least = Fixture::with_vtcm(gemm::vtcm_bytes(&problem.linear()));
    for (precision, bound) in BOUNDS {
        let run = |fixture: Fixture| problem.row_major(&fixture.at(precision)).unwrap();
        let found = run(least);
        assert!(relative_l2(&found, &problem.expected()) <= bound);
        assert!(found == run(Fixture::default()));
    }
    problem.row(40)[7] = 40.0;
    let overflow = Some(Error::Overflow(Operation::Gemm));
    assert_eq!(problem.row_major(&least).err(), overflow);
}

/// Row tiles 1 and 4 need FP16, and tile 2 needs 16 bits.
fn mixed(sizes: [usize; 4]) -> Problem {
    let mut problem = Problem::new(sizes, 1.0);
    problem.reweigh(|_, input| (input != 7).into());
    for (row, outlier) in [(33, 2000.0), (70, 30.0), (130, 2000.0)] {
        problem.row(row)[7] = outlier;
    }
    problem
}

#[test]
fn no_machine_changes_a_bit() {
    let problem = mixed([200, 224, 224, 32]);
    let least = Fixture::with_vtcm(gemm::vtcm_bytes(&problem.linear()));
    for (precision, bound) in BOUNDS {
        let run = |fixture: Fixture| {
            let fixture = fixture.at(precision);
            let sums = problem.accumulate(&fixture, 0.5).unwrap();
            (problem.row_major(&fixture).unwrap(), sums)
        };
        let first = run(least);
        assert!(relative_l2(&first.1, &problem.expected()) <= bound);
        assert!(Fixture::each_machine().all(|fixture| run(fixture) == first));
    }
}

#[test]
fn a_large_layer_takes_integers_only_where_they_are_faster() {
    let wide_steps = |rows: usize, inputs: usize, outputs: usize| {
        let matrix = Matrix::of(inputs, &vec![0.0; inputs * outputs]);
        let (linear, height) = (Linear::new(matrix.view()).unwrap(), rows / 32);
        let (from, mut to) = (tiles(height * inputs / 32), tiles(height * outputs / 32));
        let from = Grid::dense(&from, inputs / 32);
        let to = GridMut::dense(&mut to, outputs / 32);
        let run = |npu: &mut Npu<'_>| gemm::tiled(npu, from, &linear, to, &mut []);
        counted(Mode::Dry, || Fixture::default().succeeds(run))[2]
    };
    assert_eq!(wide_steps(1024, 1536, 1536), 32 * 48 * 24);
    assert_eq!(wide_steps(256, 1536, 1536), 0);
    assert_eq!(wide_steps(4096, 1536, 128), 0);
    // The smallest layers of SmolLM2 and of dinov2.
    assert_eq!(wide_steps(256, 576, 192), 0);
    assert_eq!(wide_steps(1376, 384, 384), 0);
    // More row tiles than the guard has marks for.
    assert_eq!(wide_steps(33_024, 768, 768), 1032 * 24 * 12);
}
