//! Seeded random programs on every device: each agrees with FP64, and all refuse the same things.
//!
//! `QUICKCHECK_TESTS` sets how many programs each property tries.

#![cfg(all(feature = "cpu", feature = "gpu", feature = "npu"))]

use std::sync::LazyLock;

use heterovdiff_device::program::{Attention, Cause, Element, Kind, Program, Shape};
use heterovdiff_device::{Backend, Buffer, Device, Error};
use heterovdiff_layout::wan::Sparsity;
use heterovdiff_reference::Rng;
use heterovdiff_reference::attention::{self, Case as Hard};
use heterovdiff_reference::program::{Case, Draft, random};
use quickcheck::{Arbitrary, Gen, QuickCheck, Testable};

static CPU: LazyLock<Device> = LazyLock::new(|| Device::open(Backend::Cpu).unwrap());
static MODEL: LazyLock<Device> = LazyLock::new(|| Device::open(Backend::Model).unwrap());
static GPU: LazyLock<Device> = LazyLock::new(|| Device::open(Backend::Gpu).unwrap());

/// It does not shrink, since a smaller seed gives no smaller program.
#[derive(Clone, Copy, Debug)]
struct Seed(u64);

impl Arbitrary for Seed {
    fn arbitrary(source: &mut Gen) -> Self {
        // One draw is often 0 or the largest number.
        let draws = (0..4).map(|_| u64::arbitrary(source));
        Self(draws.fold(0, |all, draw| Rng::new(all ^ draw).bits()))
    }
}

fn holds(tests: u64, property: impl Testable) {
    let mut check = QuickCheck::new().rng(Gen::from_size_and_seed(100, 1));
    if std::env::var_os("QUICKCHECK_TESTS").is_none() {
        check = check.tests(tests);
    }
    check.quickcheck(property);
}

fn passes(device: &Device, cases: impl IntoIterator<Item = Case>) -> Result<(), String> {
    let mut checks = cases.into_iter().map(|case| device.check(&case));
    let failure = checks.find(|check| !check.passed);
    failure.map_or(Ok(()), |check| Err(check.to_string()))
}

fn of_each_kind(case: impl Fn(Kind) -> Case) -> impl Iterator<Item = Case> {
    Kind::ALL.iter().copied().map(case)
}

/// One of the inputs that break low-precision attention, with FastWan's cubes and a fifth of them listed.
fn hard_and_sparse(hard: Hard) -> Case {
    let (mut draft, cubes) = (
        Draft::new(format!("sparse, {hard:?}")),
        Sparsity::new([13, 30, 52], 0.8),
    );
    let problem = hard.problem(attention::Shape::new(128, 20_280, 1, 128), 7);
    let largest = (0..problem.k.len()).max_by_key(|&at| problem.k[at].abs().to_bits());
    let dominant = cubes.groups.containing(largest.unwrap() / 128);
    let [q, k, v] = [problem.q, problem.k, problem.v].map(|values| {
        let tensor = draft.tensor(Element::F16, Shape::rows(values.len() / 128, 128));
        draft.fill(tensor, move |_, [_, row, _, at]| values[row * 128 + at]);
        tensor
    });
    // As a selection would, it lists the cube of the largest key.
    let lists = draft.tensor(Element::F16, Shape::rows(2, 416));
    draft.fill(lists, move |rng, [.., cube]| {
        f32::from(cube == dominant || rng.below(5) == 0)
    });
    draft.output(
        Element::F16,
        Attention::new(q, k, v).with_lists(cubes.groups, lists),
    );
    draft.finish()
}

macro_rules! properties {
    ($($module:ident: $device:ident, $tests:literal;)*) => {$(
        mod $module {
            use super::*;

            #[test]
            fn every_operation_agrees_with_fp64() {
                fn property(Seed(seed): Seed) -> Result<(), String> {
                    passes(&$device, of_each_kind(|kind| random::operation(kind, seed)))
                }
                holds($tests, property as fn(_) -> _);
            }

            #[test]
            fn sparse_attention_agrees_with_masked_fp64() {
                fn property(Seed(seed): Seed) -> Result<(), String> {
                    passes(&$device, [random::sparse_attention(seed)])
                }
                holds(4 * $tests, property as fn(_) -> _);
            }

            #[test]
            fn sparse_attention_keeps_its_bound_on_the_hard_inputs() {
                passes(&$device, Hard::ALL.iter().copied().map(hard_and_sparse)).unwrap();
            }

            #[test]
            fn chains_agree_with_fp64() {
                fn property(Seed(seed): Seed) -> Result<(), String> {
                    passes(&$device, [random::chain(seed)])
                }
                holds(4 * $tests, property as fn(_) -> _);
            }

            /// The reference says which operation must be named, and in which words.
            #[test]
            fn one_value_that_is_not_finite_stops_any_operation() {
                fn property(Seed(seed): Seed) -> Result<(), String> {
                    let value = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY][seed as usize % 3];
                    let single = of_each_kind(|kind| random::spoilt(kind, seed, value));
                    passes(&$device, single.chain([random::spoilt_chain(seed, value)]))
                }
                holds($tests, property as fn(_) -> _);
            }
        }
    )*};
}

properties! {
    cpu: CPU, 20;
    model: MODEL, 10;
    gpu: GPU, 3;
}

/// Whether it is quick to run, in few and small buffers.
fn is_small(program: Program<'_>) -> bool {
    program.operations().all(|one| {
        let mut tensors = one.op.inputs().map(|(_, input)| input).chain([one.output]);
        let mut accesses = one.accesses(&[]);
        tensors.all(|tensor| tensor.shape.at(&[]).iter().product::<usize>() < 1 << 18)
            && accesses.all(|access| access.slot < 40 && access.bytes.end < 1 << 22)
    })
}

/// Zeros for each slot, of just the size that the program needs.
fn zeros(program: Program<'_>) -> Vec<Buffer> {
    let accesses = program.operations().flat_map(|one| one.accesses(&[]));
    let slots = 0..=accesses.map(|access| access.slot).max().unwrap();
    let allocate = |slot| MODEL.allocate(program.buffer_bytes(slot).max(1)).unwrap();
    slots.map(allocate).collect()
}

/// What all three devices make of a run, which must be the same.
fn verdict(program: Program<'_>, buffers: &[Buffer], lengths: &[usize]) -> Result<(), Cause> {
    let buffers: Vec<_> = buffers.iter().collect();
    let [cpu, model, gpu] = [&CPU, &MODEL, &GPU].map(|device| {
        match device.prepare(program).unwrap().run(&buffers, lengths) {
            Ok(()) => Ok(()),
            Err(Error::Program(error)) => Err(error),
            Err(error) => panic!("{device:?}: {error}"),
        }
    });
    assert_eq!((model, gpu), (cpu, cpu));
    cpu.map_err(|error| error.cause)
}

#[test]
fn all_devices_refuse_the_same_runs_in_the_same_words() {
    fn property(Seed(seed): Seed) {
        let case = random::valid(seed);
        let (program, lengths) = case.runs().next().unwrap();
        let buffers = zeros(program);
        let last = program.operations().next_back().unwrap();
        let written = last.output.place.slot().unwrap();
        let needed = last.output.bytes(lengths).end;
        let run = |buffers: &[Buffer]| verdict(program, buffers, lengths);

        let missing = run(&buffers[..written]);
        assert!(matches!(missing, Err(Cause::Outside { found: None, .. })));
        let mut short = buffers.clone();
        short[written] = MODEL.allocate(needed - 1).unwrap();
        let short = run(&short);
        assert!(matches!(short, Err(Cause::Outside { found: Some(_), .. })));

        let mut slots = last.accesses(&[]).map(|access| access.slot);
        if let Some(read) = slots.find(|&slot| slot != written) {
            let mut shared = buffers.clone();
            let bytes = buffers[read].bytes() + buffers[written].bytes();
            let both = MODEL.allocate(bytes).unwrap();
            (shared[read], shared[written]) = (both.clone(), both);
            assert!(matches!(run(&shared), Err(Cause::SharedBuffer { .. })));
        }
        let tokens = last.output.shape.tokens;
        if tokens.length().is_some() {
            for lengths in [&[][..], &[0; 3], &[tokens.most() + 1; 3]] {
                let found = verdict(program, &buffers, lengths);
                assert!(matches!(found, Err(Cause::Length { .. })));
            }
        }
    }
    holds(10, property as fn(_) -> _);
}

/// A device takes only a [`Program`], so none can accept what the parser refuses. This shows the
/// reverse: however odd a program is, no device refuses it once it has been parsed.
#[test]
fn all_devices_run_whatever_the_parser_accepts() {
    fn property(Seed(seed): Seed) -> bool {
        let (case, mut rng) = (random::valid(seed), Rng::new(seed));
        let (program, lengths) = case.runs().next().unwrap();
        let mut records = program.as_bytes().to_vec();
        for _ in 0..200 {
            let mut mutant = records.clone();
            random::mutate(&mut mutant, &mut rng);
            if Program::parse(&mutant).is_ok_and(is_small) {
                records = mutant;
            }
        }
        let program = Program::parse(&records).unwrap();
        let buffers = zeros(program);
        // A mutant's lengths may no longer suit it, but then every device must say so.
        let outcome = verdict(program, &buffers, lengths);
        matches!(
            outcome,
            Ok(()) | Err(Cause::Length { .. } | Cause::Invalid("cache", _))
        )
    }
    holds(10, property as fn(_) -> _);
}
