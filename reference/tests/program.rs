//! The conformance cases, their judge and the random programs.

use heterovdiff_layout::program::{Element, Error, Kind, Program};
use heterovdiff_reference::program::{Case, Engine, bound, conformance, interpret, random};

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
        assert!(
            name.contains("refuses") || name.contains("past FP16"),
            "{name}"
        );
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
