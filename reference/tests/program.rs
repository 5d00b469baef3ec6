//! The conformance cases, their judge and the random programs.

use heterovdiff_layout::program::*;
use heterovdiff_reference::metrics::relative_l2;
use heterovdiff_reference::program::{
    Case, Engine, bound, conformance, conformance_where, interpret, random,
};

fn kinds(case: &Case) -> impl Iterator<Item = Kind> {
    let operations = case.runs().flat_map(|(program, _)| program.operations());
    operations.map(|operation| operation.op.kind())
}

/// Whether the reference runs `case` to the end.
fn succeeds(case: &Case) -> bool {
    let mut failure: Option<Error> = None;
    let found = case.check(Engine::Cpu, |program, buffers, lengths| {
        interpret(program, buffers, lengths).inspect_err(|&error| failure = Some(error))
    });
    assert!(found.is_ok(), "{}: {found:?}", case.name());
    failure.is_none()
}

#[test]
fn every_kind_has_a_reference_a_bound_and_cases() {
    let cases: Vec<_> = conformance(Engine::Cpu).collect();
    let (sound, refused): (Vec<_>, Vec<_>) = cases.iter().partition(|case| succeeds(case));
    for case in &refused {
        let name = case.name();
        let must_fail = name.contains("refuses") || name.contains("past FP16");
        assert!(must_fail, "{name}");
    }
    for &kind in Kind::ALL {
        let is_about = |case: &&Case| {
            case.name().starts_with(kind.name()) && kinds(case).any(|other| other == kind)
        };
        assert!(sound.iter().any(is_about), "no case of {kind:?} succeeds");
        assert!(refused.iter().any(is_about), "no case of {kind:?} fails");
        assert!(is_about(&&random::operation(kind, 0)), "no random {kind:?}");
        for &engine in Engine::ALL {
            assert!(bound(engine, kind, Element::F32).is_some(), "{kind:?}");
        }
    }
}

#[test]
fn random_programs_are_valid_and_their_mutants_are_not() {
    for seed in 0..300 {
        let case = random::valid(seed);
        assert!(succeeds(&case), "{}", case.name());
    }
    assert!((0..50).all(|seed| Program::parse(&random::invalid(seed)).is_err()));
}

fn named(name: &str) -> Case {
    conformance_where(2, |other| other == name).next().unwrap()
}

/// What the judge says of the reference, once `fault` has changed the `F32` values of the last slot.
fn judged(name: &str, fault: impl Fn(&mut [f32])) -> String {
    let found = named(name).check(Engine::Npu, |program, buffers, lengths| {
        interpret(program, buffers, lengths)?;
        fault(bytemuck::cast_slice_mut(buffers.last_mut().unwrap()));
        Ok::<_, Error>(())
    });
    found.unwrap_err().to_string()
}

#[test]
fn the_judge_notices_each_kind_of_fault() {
    // Its first run has 40 of 70 rows, each of 64 values.
    let (gemm, values) = ("GEMM, F32 with a bias", 40 * 64);
    let drift = |all: &mut [f32]| all[..64].iter_mut().for_each(|value| *value *= 1.003);
    let notices = |fault: &dyn Fn(&mut [f32]), words| {
        let found = judged(gemm, fault);
        assert!(found.contains(words), "{found}");
    };
    notices(&drift, "relative L2 3.00e-3, at most 2.00e-3");
    notices(&|all| all[values - 1] += 0.2, "at [0, 39, 0, 63]");
    notices(&|all| all[7] = f32::NAN, "gave NaN");
    notices(&|all| all[values] = 0.0, "is no result, and changed");
    notices(&|all| all[70 * 64] = 0.0, "is no result, and changed");

    let refusal = named("add, refuses NaN");
    let found = refusal.check(Engine::Npu, |_, _, _| Ok::<_, Error>(()));
    let found = found.unwrap_err().to_string();
    assert!(found.contains("no error in place of `operation 1 (add)"));
    for (number, cause) in [(0, Cause::NotFinite), (1, Cause::Overflow)] {
        let found = refusal.check(Engine::Npu, |program, _, _| {
            Err(program.error(number, cause))
        });
        assert!(found.unwrap_err().to_string().contains("in place of"));
    }
}

/// `op` of two rows of four `F32` values.
fn result(op: impl Fn(Tensor, Tensor) -> Op, first: [f32; 4], second: [f32; 4]) -> [f32; 4] {
    let [a, b, output] = [0, 1, 2].map(|slot| Tensor::new(slot, Element::F32, Shape::vector(4)));
    let (mut builder, mut rows) = (Builder::new(), [first, second, [0.0; 4]]);
    builder.write(op(a, b), output);
    let mut buffers = rows.each_mut().map(|row| bytemuck::cast_slice_mut(row));
    interpret(builder.program().unwrap(), &mut buffers, &[]).unwrap();
    rows[2]
}

#[test]
fn the_conventions_give_their_known_answers() {
    // The table rotates the first pair by a right angle, and leaves the second.
    let (x, table) = ([1.0, 2.0, 3.0, 4.0], [0.0, 1.0, 1.0, 0.0]);
    let rotated = |pairing| result(|x, table| Rope::new(x, table, pairing).into(), x, table);
    assert_eq!(rotated(Pairing::Adjacent), [-2.0, 1.0, 3.0, 4.0]);
    assert_eq!(rotated(Pairing::SplitHalf), [-3.0, 2.0, 1.0, 4.0]);

    let modulated = |x, scale| Norm::layer(x, 1e-30).with_modulation(scale).into();
    let found = result(modulated, [3.0, 7.0, 3.0, 7.0], x);
    assert_eq!(found, [-2.0, 3.0, -4.0, 5.0]);

    // The normal distribution is 0.841345 at 1, and 0.977250 at 2.
    let gated = |x, factor| Activate::new(Activation::Gelu, x).times(factor).into();
    let found = result(gated, [1.0, -1.0, 2.0, 0.0], [1.0, 1.0, -0.5, 9.0]);
    assert!(relative_l2(&found, &[0.841_345, -0.158_655, -0.977_250, 0.0]) < 1e-6);
}
