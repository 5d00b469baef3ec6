//! Dequantisation, for every INT8 value.

use half::f16;
use heterovdiff_layout::{QuantMatrix, tile::weight_offset};
use heterovdiff_reference::{Rng, bounds};
use hexagon_ops::{Error, GridMut, Operation, dequant};

use crate::fixture::{Fixture, tiles};

/// Dequantises columns in which the INT8 values cycle through all 255.
fn check(fixture: &Fixture, inputs: usize, scales: &[f32]) -> Result<(), Error> {
    let outputs = scales.len();
    let mut int8 = vec![0; inputs * outputs];
    for (input, output) in (0..int8.len()).map(|at| (at / outputs, at % outputs)) {
        int8[weight_offset(input, output, inputs)] =
            (((input + 7 * output) % 255) as i32 - 127) as i8;
    }
    let matrix = QuantMatrix {
        inputs,
        outputs,
        tiles: &int8,
        scales,
    };
    let mut tiles = tiles(int8.len() / 1024);
    fixture.run(|npu| dequant::to_tiles(npu, matrix, GridMut::dense(&mut tiles, inputs / 32)))?;
    for (at, found) in bytemuck::cast_slice::<_, f16>(&tiles).iter().enumerate() {
        let (tile, half) = (at / 1024, at % 1024);
        let input = tile % (inputs / 32) * 32 + half / 64 * 2 + half % 2;
        let output = tile / (inputs / 32) * 32 + half % 64 / 2;
        let expected = f64::from(matrix.level(input, output)) * f64::from(scales[output]);
        let allowed = (bounds::DEQUANT * expected.abs()).max(2_f64.powi(-23));
        let is_near = (found.to_f64() - expected).abs() <= allowed;
        assert!(is_near, "{fixture:?}: {found:e} for {expected:e}");
    }
    Ok(())
}

#[test]
fn every_int8_value_is_within_the_bound_at_small_and_large_scales() {
    let mut rng = Rng::new(1);
    let mut scales: Vec<f32> = (0..508)
        .map(|_| (35.9 * rng.uniform() - 27.0).exp2())
        .collect();
    scales.extend([0.0, 1.0, 1_f32.next_down(), -0.003]);
    for fixture in Fixture::each_rounding() {
        check(&fixture, 256, &scales).unwrap();
    }
}

#[test]
fn a_deep_matrix_fits_the_least_vtcm() {
    check(&Fixture::with_vtcm(dequant::VTCM_BYTES), 2080, &[0.01; 64]).unwrap();
}

#[test]
fn unusable_scales_are_reported() {
    let run = |scale| check(&Fixture::default(), 32, &[scale; 32]);
    assert_eq!(run(600.0), Err(Error::Overflow(Operation::Dequant)));
    assert_eq!(run(f32::NAN), Err(Error::NotFinite(Operation::Dequant)));
}
