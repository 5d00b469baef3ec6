//! The exact cast, and the converters to and from tiles.

use half::f16;
use heterovdiff_reference::Rng;
use hexagon_ops::{Error, Grid, GridMut, Operation, cast, convert};

use crate::fixture::{Fixture, tiles};

/// Each finite FP16 number and each midpoint, with its FP32 neighbours, in both signs.
fn rounding_boundaries() -> Vec<f32> {
    let value = |bits| f16::from_bits(bits).to_f32().min(65_536.0);
    (0..0x7C00)
        .flat_map(|bits| [value(bits), value(bits).midpoint(value(bits + 1))])
        .flat_map(|point| [point.next_down(), point, point.next_up()])
        .flat_map(|point| [point, -point])
        .collect()
}

#[test]
fn cast_is_exact_at_every_rounding_boundary() {
    let mut input = rounding_boundaries();
    let nan = f32::from_bits(0x7F80_0001);
    let special = [f32::MAX, f32::INFINITY, f32::MIN_POSITIVE, f32::NAN, nan];
    input.extend(special.into_iter().flat_map(|value| [value, -value]));
    let mut rng = Rng::new(1);
    input.extend((0..50_000).map(|_| f32::from_bits(rng.bits() as u32)));
    let mut output = vec![f16::ONE; input.len()];
    let (from, to) = (input[..].into(), (&mut output[..]).into());
    Fixture::with_vtcm(cast::VTCM_BYTES).succeeds(|npu| cast::to_half(npu, from, to));
    for (value, found) in input.iter().zip(output) {
        let bits = f16::from_f32(*value).to_bits();
        let expected = if value.is_nan() {
            bits & 0x8000 | 0x7E00
        } else {
            bits
        };
        assert_eq!(found.to_bits(), expected, "{value:e}");
    }
}

#[test]
fn cast_keeps_to_its_rows_at_every_tail_length() {
    let tails = (0..=130).map(|columns| (3, columns));
    for (rows, columns) in tails.chain([(0, 5), (700, 33), (2, 8200)]) {
        let (wide, wider) = (columns + 1, columns + 3);
        let input = Rng::new(2).gaussians(rows * wide, 0.0, 9.0);
        let mut output = vec![f16::MAX; rows * wider];
        let from = Grid::new(&input, rows, columns, wide).unwrap();
        let to = GridMut::new(&mut output, rows, columns, wider).unwrap();
        Fixture::with_vtcm(cast::VTCM_BYTES).succeeds(|npu| cast::to_half(npu, from, to));
        for (found, input) in output.chunks(wider).zip(input.chunks(wide)) {
            let cast = input[..columns].iter().map(|&value| f16::from_f32(value));
            let expected = Vec::from_iter(cast.chain([f16::MAX; 3]));
            assert!(found == expected, "{rows}x{columns}");
        }
    }
}

#[test]
fn the_tile_cast_is_within_one_step_at_every_rounding_boundary() {
    let mut input = rounding_boundaries();
    input.retain(|value| value.abs() <= 65_472.0);
    input.resize(input.len().next_multiple_of(1024), 0.0);
    for fixture in Fixture::each_rounding() {
        let mut tiles = tiles(input.len() / 1024);
        let mut output = vec![f16::ZERO; input.len()];
        fixture.succeeds(|npu| {
            convert::to_tiles(npu, Grid::dense(&input, 32), GridMut::dense(&mut tiles, 1))?;
            convert::from_tiles(npu, Grid::dense(&tiles, 1), GridMut::dense(&mut output, 32))
        });
        for (&value, found) in input.iter().zip(output) {
            let step = (value.abs() / 1024.0).max(f16::MIN_POSITIVE_SUBNORMAL.to_f32());
            let error = (found.to_f32() - value).abs();
            assert!(error <= step, "{fixture:?}: {value:e} gave {found:e}");
        }
    }
}

fn round_trip<T: convert::Element + Into<f64>>(rows: usize, columns: usize, make: fn(f32) -> T) {
    let values = Rng::new(3).half_gaussians(rows * (columns + 1), 0.0, 3.0);
    let input: Vec<T> = values.iter().map(|&value| make(value)).collect();
    let mut output = vec![make(99.0); input.len()];
    let mut tiles = tiles(convert::tile_count(rows, columns));
    let across = columns.div_ceil(32);
    let from = Grid::new(&input, rows, columns, columns + 1).unwrap();
    let to = GridMut::new(&mut output, rows, columns, columns + 1).unwrap();
    Fixture::with_vtcm(convert::VTCM_BYTES).succeeds(|npu| {
        convert::to_tiles(npu, from, GridMut::dense(&mut tiles, across))?;
        convert::from_tiles(npu, Grid::dense(&tiles, across), to)
    });
    let halves: &[f16] = bytemuck::cast_slice(&tiles);
    for m in 0..rows.next_multiple_of(32) {
        for k in 0..across * 32 {
            let found =
                halves[(m / 32 * across + k / 32) * 1024 + m % 32 / 2 * 64 + k % 32 * 2 + m % 2];
            let expected = if m < rows && k < columns {
                values[m * (columns + 1) + k]
            } else {
                0.0
            };
            assert_eq!(found.to_f32(), expected, "({m}, {k}) of {rows}x{columns}");
        }
    }
    for (at, (found, value)) in output.into_iter().zip(values).enumerate() {
        let is_gap = at % (columns + 1) == columns;
        let expected = if is_gap { 99.0 } else { f64::from(value) };
        let is_near = (found.into() - expected).abs() <= expected.abs() * 3e-7 + 1e-30;
        assert!(is_near, "{at} of {rows}x{columns}");
    }
}

#[test]
fn tiles_have_the_documented_layout_and_zero_padding() {
    for (rows, columns) in [(1, 1), (31, 33), (32, 64), (33, 63), (65, 97), (70, 1570)] {
        round_trip(rows, columns, |value| value);
        round_trip(rows, columns, f16::from_f32);
    }
}

#[test]
fn values_that_fp16_cannot_hold_are_reported() {
    let convert = |value: f32| {
        let (mut input, mut tiles) = ([1.0; 40], tiles(2));
        input[37] = value;
        Fixture::default()
            .run(|npu| convert::to_tiles(npu, input[..].into(), (&mut tiles[..]).into()))
    };
    assert_eq!(convert(65_000.0), Ok(()));
    assert_eq!(convert(-70_000.0), Err(Error::Overflow(Operation::Convert)));
    assert_eq!(convert(f32::NAN), Err(Error::NotFinite(Operation::Convert)));
}

#[test]
fn a_matrix_with_no_rows_is_done_at_once_at_any_width() {
    let (wide, in_tiles) = (usize::MAX, usize::MAX.div_ceil(32));
    let rows = Grid::<f32>::dense(&[], wide);
    let outcomes = Fixture::default().run(|npu| {
        let output = GridMut::<f32>::dense(&mut [], wide);
        [
            cast::to_half(npu, rows, GridMut::dense(&mut [], wide)),
            convert::to_tiles(npu, rows, GridMut::dense(&mut [], in_tiles)),
            convert::from_tiles(npu, Grid::dense(&[], in_tiles), output),
        ]
    });
    assert_eq!(outcomes, [Ok(()); 3]);
}
