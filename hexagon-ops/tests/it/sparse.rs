//! Sparse attention and the operations on groups, at the sizes where the NPU cuts them into pieces.

use heterovdiff_reference::Rng;
use heterovdiff_reference::program::{Case, Draft, Engine};
use hexagon_ops::layout::program::{Element::*, *};
use hvx_hmx_sys::count::{self, Mode, Queued};

use crate::fixture::Fixture;
use crate::program::{case, check, least_vtcm, run_on};

/// Whole tiles, then groups that straddle tiles and spans.
fn groups() -> Groups {
    Groups::in_runs([(3, 64), (2, 32), (9, 48), (5, 16), (1, 27)])
}

fn operands(draft: &mut Draft, queries: usize, keys: usize, channels: usize) -> Attention {
    let [q, k, v] = [queries, keys, keys].map(|rows| draft.input(F16, Shape::rows(rows, channels)));
    Attention::new(q, k, v)
}

/// Gives `op` the lists for which `is_listed` holds, of a group of queries and one of keys.
fn listed(
    draft: &mut Draft,
    op: Attention,
    groups: Groups,
    is_listed: impl Fn(&mut Rng, usize, usize) -> bool + 'static,
) -> Attention {
    let [queries, keys] = [op.queries, op.keys].map(|one| groups.count(one.shape.tokens.most()));
    let lists = draft.tensor(F16, Shape::rows(queries, keys));
    draft.fill(lists, move |rng, [_, query, _, key]| {
        is_listed(rng, query, key).into()
    });
    op.with_lists(groups, lists)
}

fn large_cases() -> Vec<Case> {
    vec![
        case("many bands", |draft| {
            let op = operands(draft, 4300, 100, 32);
            let op = listed(draft, op, groups(), |rng, _, _| rng.below(2) == 0);
            draft.output(F16, op);
        }),
        // Full lists overflow an item's room for scores, and nothing visits the middle span.
        case("three spans", |draft| {
            let op = operands(draft, 270, 4200, 128);
            let op = listed(draft, op, groups(), |rng, query, key| {
                !(60..150).contains(&key) && (query < 3 || rng.below(4) == 0)
            });
            draft.output(F16, op);
        }),
        case("the widest heads", |draft| {
            let op = operands(draft, 70, 1100, 512);
            let op = listed(draft, op, groups(), |rng, _, _| rng.below(4) == 0);
            draft.output(F16, op);
        }),
        case("the longest list", |draft| {
            let op = operands(draft, 3, limits::LIST, 32);
            let lists = draft.local(Select::new(op.queries, op.keys, limits::LIST));
            draft.output(F16, op.with_lists(Groups::of(1), lists));
            draft.output(F16, Select::new(op.queries, op.keys, 3000));
        }),
        case("a selection in bands of queries", |draft| {
            let op = operands(draft, 150, 16_000, 32);
            draft.output(F16, Select::new(op.queries, op.keys, 3));
        }),
        // 2,048 equal weights must not take the PV product past the largest value.
        case("a whole span of large values", |draft| {
            let op = operands(draft, 2, 2048, 32);
            draft.fill(op.queries, |_, _| 0.0);
            draft.fill(op.values, |_, _| 60_000.0);
            let op = listed(draft, op, Groups::of(256), |_, _, _| true);
            draft.output(F16, op);
        }),
        case(
            "the largest groups, of values as a GEMM leaves them",
            |draft| {
                let x = draft.input(F16, Shape::rows(8300, 32));
                let values = draft.linear(x, 128).with_heads(2);
                let values = draft.local(values);
                draft.output(F16, Pool::new(values, Groups::in_runs([(1, 5), (1, 256)])));
            },
        ),
        case("a pool and an unpool in pieces", |draft| {
            let shape = Shape::rows(1200, 288).with_heads(2);
            let [x, gate] = [0; 2].map(|_| draft.input(F16, shape));
            let (x, groups) = (
                draft.local(Op::Copy(x)),
                Groups::in_runs([(3, 64), (40, 1), (1, 7)]),
            );
            let means = draft.local(Pool::new(x, groups));
            let sums = draft.local(Unpool::new(x, gate, means, groups));
            draft.output(F16, Op::Copy(sums));
        }),
    ]
}

#[test]
fn large_cases_pass_with_the_same_bits_on_any_machine() {
    let machine = Fixture::each_machine().last().unwrap();
    for case in large_cases() {
        let [least, most] = [least_vtcm(), machine].map(|fixture| check(fixture, &case).unwrap());
        assert!(least == most, "{}", case.name());
    }
}

/// A GEMM leaves its bias in the rows that pad a tile.
#[test]
fn a_selection_ignores_the_scores_of_padding() {
    let case = case("padding", |draft| {
        let x = draft.tensor(F32, Shape::rows(40, 32));
        draft.fill(
            x,
            |rng, [.., at]| if at == 0 { 100.0 } else { rng.below(3) as f32 },
        );
        let bias = draft.normal(F32, Shape::vector(128), -100.0, 0.0);
        let weights = (0..128 * 32).map(|at| f32::from([0, 1 + at / 32 % 31].contains(&(at % 32))));
        let weights = draft.matrix_of(32, &Vec::from_iter(weights));
        let rows = draft.local(Gemm::new(x, weights).with_bias(bias));
        draft.output(F16, Select::new(rows, rows, 40));
    });
    check(least_vtcm(), &case).unwrap();
}

/// The result's bytes, HMX's steps, and the score blocks that were retried.
fn observe(case: &Case) -> (Vec<u8>, u64, u64) {
    let mut found = None;
    let outcome = case.check(Engine::Npu, |program, buffers, lengths| {
        Fixture::default().run(|npu| {
            count::record(Mode::Real, || run_on(npu, program, buffers, lengths))?;
            let steps = count::take().queued.into_iter().map(|work| match work {
                Queued::Hmx(work) => work.steps,
                _ => 0,
            });
            let result = buffers.last().unwrap().to_vec();
            found = Some((result, steps.sum(), npu.score_blocks().retried));
            Ok::<_, Error>(())
        })
    });
    outcome.unwrap();
    found.unwrap()
}

#[test]
fn a_skipped_key_changes_no_bit_and_a_skipped_tile_takes_no_step() {
    let run = |groups: Groups, skipped_size: f32| {
        observe(&case("skipping", |draft| {
            let op = operands(draft, 64, 640, 32);
            for tensor in [op.keys, op.values] {
                draft.fill(tensor, move |rng, [_, key, ..]| {
                    rng.gaussian() * [skipped_size, 1.0][groups.containing(key) % 2]
                });
            }
            let op = listed(draft, op, groups, |_, _, key| key % 2 == 1);
            draft.output(F16, op);
        }))
    };
    assert!(run(Groups::of(21), 1.0).0 == run(Groups::of(21), 3000.0).0);
    // Each of two tiles of queries has its seed, and two products with each of ten tiles of keys.
    assert_eq!(run(Groups::of(64), 1.0).1, 2 * (1 + 2 * 10));
}

#[test]
fn local_attention_needs_no_retry_and_a_distant_peak_gets_one() {
    // One channel raises the scores of the keys from `first` on, by 40 powers of two.
    let retried = |first: usize| {
        let run = observe(&case("peaks", |draft| {
            let op = operands(draft, 96, 6240, 32);
            draft.fill(
                op.queries,
                |rng, [.., at]| if at == 0 { 8.0 } else { rng.gaussian() },
            );
            draft.fill(op.keys, move |rng, [_, key, _, at]| match at {
                0 => 20.0 * f32::from((first..first + 96).contains(&key)),
                _ => rng.gaussian(),
            });
            let op = listed(draft, op, Groups::of(32), move |_, _, key| {
                key % 8 == 0 || (first..first + 96).contains(&(32 * key))
            });
            draft.output(F16, op);
        }));
        run.2
    };
    assert_eq!([6144, 2048, 0].map(retried), [0, 3, 3]);
}
