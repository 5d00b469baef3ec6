//! What the kernel refuses, and what it reports.

use half::f16;
use heterovdiff_reference::attention::{Problem, Shape};
use hexagon_ops::attention::{Heads, Inputs, forward, scratch_bytes, vtcm_bytes};
use hexagon_ops::{Error, Grid, GridMut, Operation};

use super::{attend, heads};
use crate::fixture::Fixture;

const OVERFLOW: Result<Vec<f32>, Error> = Err(Error::Overflow(Operation::Attention));
const NOT_FINITE: Result<Vec<f32>, Error> = Err(Error::NotFinite(Operation::Attention));

fn small() -> Problem {
    Problem::gaussian(Shape::new(5, 40, 1, 64), 1)
}

#[test]
fn scores_beyond_fp16_are_reported() {
    // Scores of 12,800, and of 8 million, which saturates HMX.
    for size in [40.0, -40.0, 1000.0, -1000.0] {
        let mut problem = small();
        problem.q[64..128].fill(size);
        problem.k.fill(f32::abs(size));
        assert_eq!(attend(&Fixture::default(), &problem), OVERFLOW, "{size}");
    }
}

#[test]
fn inputs_that_are_not_finite_are_reported() {
    for value in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
        for tensor in 0..3 {
            let mut problem = small();
            [&mut problem.q, &mut problem.k, &mut problem.v][tensor][70] = value;
            assert_eq!(attend(&Fixture::default(), &problem), OVERFLOW, "{value}");
        }
    }
    for value in [f32::NAN, -f32::NAN, f32::INFINITY] {
        let mut problem = small();
        problem.mask.insert(vec![0.0; 5 * 40])[77] = value;
        assert_eq!(attend(&Fixture::default(), &problem), NOT_FINITE, "{value}");
    }
}

#[test]
fn unsupported_sizes_are_refused() {
    let good = Heads::new(4, 64, 10, 10);
    for heads in [
        Heads::new(0, 64, 10, 10),
        Heads::new(4, 0, 10, 10),
        Heads::new(4, 80, 10, 10),
        Heads::new(4, 544, 10, 10),
        Heads::new(4, 64, 0, 10),
        Heads::new(4, 64, 10, 0),
        Heads::new(usize::MAX, 64, usize::MAX, usize::MAX),
        good.with_kv_heads(0),
        good.with_kv_heads(3),
        good.with_last_key_count(0),
        good.with_scale(0.0),
        good.with_scale(f32::NAN),
    ] {
        for outcome in [scratch_bytes(&heads, false), vtcm_bytes(&heads, true)] {
            assert!(matches!(outcome, Err(Error::Layout(_))), "{heads:?}");
        }
    }
}

#[test]
fn short_buffers_are_refused() {
    let problem = small();
    let heads = heads(&problem);
    let vtcm = vtcm_bytes(&heads, false).unwrap() - 4096;
    let starved = attend(&Fixture::with_vtcm(vtcm), &problem);
    assert!(matches!(starved, Err(Error::Vtcm { .. })));

    let zeros = [f16::ZERO; 40 * 64];
    let rows = |rows: usize| Grid::dense(&zeros[..rows * 64], 64);
    let needed = scratch_bytes(&heads, false).unwrap();
    let run = |values, scratch| {
        let inputs = Inputs::new(rows(5), rows(40), rows(values));
        let mut output = [f16::ZERO; 5 * 64];
        let output = GridMut::dense(&mut output, 64);
        Fixture::default().run(|npu| forward(npu, &heads, inputs, output, &mut vec![0; scratch]))
    };
    assert_eq!(run(40, needed), Ok(()));
    let found = needed - 1;
    assert_eq!(run(40, found), Err(Error::Scratch { needed, found }));
    assert!(run(39, needed).unwrap_err().to_string().contains("value"));
}
