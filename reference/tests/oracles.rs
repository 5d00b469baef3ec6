//! The oracles against known values, and the cases against what they claim to be.

use heterovdiff_layout::{BlockLayout, BlockShape, BlockWeights, Expert};
use heterovdiff_reference::attention::{Case, Problem, Shape};
use heterovdiff_reference::block::FloatBlock;
use heterovdiff_reference::metrics::{psnr, relative_l1, relative_l2, update_error};
use heterovdiff_reference::{SyntheticPass, bounds, ops};

#[test]
fn metrics_have_known_values_and_never_pass_a_nan() {
    assert_eq!(relative_l2(&[3.0, 5.0], &[3.0, 4.0]), 0.2);
    assert_eq!(relative_l1(&[1.0, -4.0], &[1.0, -3.0]), 0.25);
    assert_eq!(update_error(&[8.0], &[11.0], &[12.0]), 0.25);
    assert!((psnr(&[0.02], &[0.0]) - 40.0).abs() < 1e-9);
    for actual in [&[f32::NAN][..], &[], &[1.0, 1.0]] {
        assert_eq!(relative_l2(actual, &[1.0]), f64::INFINITY);
        assert_eq!(relative_l1(actual, &[1.0]), f64::INFINITY);
        assert_eq!(update_error(&[0.0], actual, &[1.0]), f64::INFINITY);
        assert_eq!(psnr(actual, &[1.0]), f64::NEG_INFINITY);
    }
}

#[test]
fn activations_have_known_values() {
    assert!((ops::gelu(1.0) - 0.841_191_990_608).abs() < 1e-11);
    assert!((ops::silu(1.0) - 0.731_058_578_630).abs() < 1e-11);
}

#[test]
fn the_cases_are_as_hard_as_they_claim() {
    let shape = Shape::new(4, 20_280, 1, 128);
    let largest = |values: Vec<f64>| values.into_iter().fold(f64::MIN, f64::max);
    let dominant = largest(Case::DominantKey.problem(shape, 1).probabilities(0, 0));
    assert!((0.4..0.6).contains(&dominant), "{dominant}");
    let large = Case::LargeScores.problem(shape, 1);
    let score = largest((0..4).flat_map(|query| large.scores(query, 0)).collect());
    assert!((115.0..150.0).contains(&score), "{score}");
    let equal = Case::EqualScores.problem(Shape::new(1, 4096, 1, 128), 1);
    assert!(equal.probabilities(0, 0).iter().all(|&p| p == 1.0 / 4096.0));
}

#[test]
fn a_counted_key_equals_its_copies() {
    let counted = Problem {
        last_key_count: 4,
        ..Problem::gaussian(Shape::new(3, 5, 2, 8), 2)
    };
    let repeat = |rows: &[f32]| [rows, &rows[64..].repeat(3)].concat();
    let copied = Problem::unmasked(
        Shape::new(3, 8, 2, 8),
        counted.q.clone(),
        repeat(&counted.k),
        repeat(&counted.v),
    );
    assert!(relative_l2(&counted.expected(), &copied.expected()) < 1e-12);
}

#[test]
fn causal_queries_end_at_the_last_key_and_may_see_none() {
    let shape = Shape {
        kv_heads: 1,
        ..Shape::new(3, 2, 2, 4)
    };
    let problem = Problem {
        causal: true,
        ..Problem::gaussian(shape, 3)
    };
    let output = problem.expected();
    assert_eq!(output[..8], [0.0; 8]);
    assert_eq!(output[8..16], ops::widen(&problem.v[..4]).repeat(2));
    assert!(problem.probabilities(2, 1).iter().all(|&p| p > 0.0));
}

#[test]
fn quantising_a_block_changes_its_update_a_little_and_its_adapters_a_lot() {
    let layout = BlockLayout::new(BlockShape::new(2, 64, 96).with_detail_rank(32)).unwrap();
    let block = FloatBlock::synthetic(&layout, 4);
    let mut words = vec![0u32; layout.bytes() / 4];
    block.write(bytemuck::cast_slice_mut(&mut words)).unwrap();
    let stored =
        FloatBlock::dequantised(&BlockWeights::new(&layout, bytemuck::cast_slice(&words)).unwrap());
    let pass = SyntheticPass::new(layout.shape(), 9, 5, 4);
    let expected = block.forward(&pass.inputs(Expert::Detail), &pass.hidden);
    let error = |block: &FloatBlock, expert| {
        let output: Vec<f32> = block
            .forward(&pass.inputs(expert), &pass.hidden)
            .iter()
            .map(|&x| x as f32)
            .collect();
        update_error(&pass.hidden, &output, &expected)
    };
    assert!((1e-3..bounds::BLOCK_UPDATE_NPU).contains(&error(&stored, Expert::Detail)));
    assert!(error(&block, Expert::Semantic) > 0.2);
    assert_eq!(
        block.forward_rows(&pass.inputs(Expert::Detail), &pass.hidden, &[7]),
        expected[7 * 128..][..128]
    );
}
