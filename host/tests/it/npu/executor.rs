use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use heterovdiff_host::Monitor;
use heterovdiff_layout::Projection;
use hexagon_ops::Operation;
use hvx_hmx_sys::model::Settings;

use super::*;

#[test]
fn no_bit_depends_on_threads_vtcm_or_the_order_of_completion() {
    let pass = pass(70, 5, 1);
    let expected = expected(&pass, Expert::Detail);
    assert_ne!(expected, pass.hidden);
    for (index, threads) in [1, 4, 6, 8].into_iter().enumerate() {
        for mebibytes in [4, 8] {
            let settings = Settings::completions()[(index + mebibytes) % 3];
            let vtcm = mebibytes << 20;
            let npu = Npu(settings
                .apply(|| session::Npu::open_model(threads, vtcm, Precision::default()).unwrap()));
            assert_eq!((npu.threads(), npu.vtcm_bytes()), (threads, vtcm));
            assert!(run(&mut executor(&npu), &pass, Expert::Detail).unwrap() == expected);
        }
    }
}

#[test]
fn kept_keys_and_values_are_used_only_for_their_own_prompt_and_expert() {
    let mut used = executor(&model());
    let calls = [
        (pass(40, 5, 1), Expert::Semantic, true),
        (pass(40, 5, 1), Expert::Semantic, false),
        (pass(40, 5, 1), Expert::Detail, true),
        (pass(40, 5, 2), Expert::Detail, true),
        (pass(70, 40, 3), Expert::Detail, true),
        (pass(9, 1, 4), Expert::Detail, true),
    ];
    for (pass, expert, projects) in calls {
        assert!(run(&mut used, &pass, expert).unwrap() == expected(&pass, expert));
        let projection = used.take_timings().of(Operation::Context);
        assert_eq!(projection.microseconds > 0, projects);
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
    let outcome = executor.run_blocks(1..BLOCKS, &inputs, &hidden, &Unwatched);
    outcome.unwrap();
    assert!(hidden.read().unwrap().floats() == expected(&pass, Expert::Semantic));
}

#[test]
fn dropped_regions_are_unmapped() {
    let npu = model();
    for _ in 0..300 {
        npu.link().span(&region_of(&[0.0])).unwrap();
    }
    let kept = (0..300).map(|_| region_of(&[0.0])).collect::<Vec<_>>();
    let error = kept.iter().find_map(|region| npu.link().span(region).err());
    let error = error.unwrap();
    assert!(error.to_string().contains("256 regions"), "{error}");
}

#[test]
fn columns_read_in_place_are_those_of_the_whole_product() {
    let (npu, weights, input) = (model(), weights(), vec![half::f16::ONE; 128]);
    let region = &weights.blocks()[1];
    let matrix = weights.layout().matrix(Projection::FfnUp);
    let whole = npu.gemm(&input, matrix.view(&region.read().unwrap()).unwrap());
    let part = npu.gemm_columns(&input, region, matrix, 32..96);
    assert_eq!(part.unwrap(), whole.unwrap()[32..]);
    for columns in [16..48, 32..40, 64..128, 32..32] {
        assert!(npu.gemm_columns(&input, region, matrix, columns).is_err());
    }
}
