use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use heterovdiff_layout::Projection;
use hexagon_ops::Operation;
use hvx_hmx_sys::model::Settings;

use super::*;
use crate::Monitor;

#[test]
fn no_bit_depends_on_threads_vtcm_or_the_order_of_completion() {
    let pass = pass(70, 5, 1);
    let expected = run(&mut executor(&model()), &pass, Expert::Detail).unwrap();
    assert_ne!(expected, pass.hidden);
    for (index, threads) in [1, 4, 6, 8].into_iter().enumerate() {
        for mebibytes in [4, 8] {
            let settings = Settings::completions()[(index + mebibytes) % 3];
            let npu = settings
                .apply(|| session::Npu::open_model(threads, mebibytes << 20).map(Npu))
                .unwrap();
            assert_eq!(
                (npu.threads(), npu.vtcm_bytes()),
                (threads, mebibytes << 20)
            );
            assert!(run(&mut executor(&npu), &pass, Expert::Detail).unwrap() == expected);
        }
    }
}

#[test]
fn kept_keys_and_values_are_used_only_for_their_own_prompt_and_expert() {
    let npu = model();
    let mut used = executor(&npu);
    let calls = [
        (pass(40, 5, 1), Expert::Semantic, true),
        (pass(40, 5, 1), Expert::Semantic, false),
        (pass(40, 5, 1), Expert::Detail, true),
        (pass(40, 5, 2), Expert::Detail, true),
        (pass(70, 40, 3), Expert::Detail, true),
        (pass(9, 1, 4), Expert::Detail, true),
    ];
    for (pass, expert, projects) in calls {
        assert!(
            run(&mut used, &pass, expert).unwrap()
                == run(&mut executor(&npu), &pass, expert).unwrap()
        );
        assert_eq!(
            used.take_timings().of(Operation::Context).microseconds > 0,
            projects
        );
    }
}

#[test]
fn a_cancelled_range_stops_between_blocks_and_can_be_resumed() {
    struct AfterOne(AtomicUsize);
    impl Monitor for AfterOne {
        fn block_done(&self, block: usize) {
            assert_eq!(self.0.fetch_add(1, SeqCst), block);
        }

        fn is_cancelled(&self) -> bool {
            self.0.load(SeqCst) > 0
        }
    }
    let (mut executor, pass, monitor) = (executor(&model()), pass(33, 5, 1), AfterOne(0.into()));
    let (hidden, inputs) = (region_of(&pass.hidden), pass.inputs(Expert::Semantic));
    let outcome = executor.run_blocks(0..BLOCKS, &inputs, &hidden, &monitor);
    assert!(matches!(outcome, Err(Error::Cancelled)));
    executor
        .run_blocks(1..BLOCKS, &inputs, &hidden, &Unwatched)
        .unwrap();
    assert!(
        hidden.read().unwrap().floats() == run(&mut executor, &pass, Expert::Semantic).unwrap()
    );
}

#[test]
fn a_nan_names_its_block_and_the_session_goes_on() {
    let (mut executor, mut pass) = (executor(&model()), pass(33, 5, 1));
    let expected = run(&mut executor, &pass, Expert::Semantic).unwrap();
    let kept = std::mem::replace(&mut pass.hidden[100], f32::NAN);
    let outcome = executor.run_blocks(
        1..BLOCKS,
        &pass.inputs(Expert::Semantic),
        &region_of(&pass.hidden),
        &Unwatched,
    );
    assert!(matches!(outcome, Err(Error::NotFinite { block: 1, .. })));
    pass.hidden[100] = kept;
    assert!(run(&mut executor, &pass, Expert::Semantic).unwrap() == expected);
}

#[test]
fn dropped_regions_are_unmapped() {
    let npu = model();
    for _ in 0..300 {
        npu.link().span(&region_of(&[0.0])).unwrap();
    }
    let kept = (0..300).map(|_| region_of(&[0.0])).collect::<Vec<_>>();
    let error = kept
        .iter()
        .find_map(|region| npu.link().span(region).err())
        .unwrap();
    assert!(error.to_string().contains("256 regions"), "{error}");
}

#[test]
fn columns_read_in_place_are_those_of_the_whole_product() {
    let (npu, weights, input) = (model(), weights(), vec![half::f16::ONE; 128]);
    let (region, matrix) = (
        &weights.blocks()[1],
        weights.layout().matrix(Projection::FfnUp),
    );
    let whole = npu
        .gemm(&input, matrix.view(&region.read().unwrap()).unwrap())
        .unwrap();
    assert_eq!(
        npu.gemm_columns(&input, region, matrix, 32..96).unwrap(),
        whole[32..]
    );
    for columns in [16..48, 32..40, 64..128, 32..32] {
        assert!(npu.gemm_columns(&input, region, matrix, columns).is_err());
    }
}
