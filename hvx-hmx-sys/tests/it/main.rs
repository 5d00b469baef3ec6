//! The instruction model against plain arithmetic, and each of its rules against a planted fault.

mod bypass;
mod cache;
mod count;
mod dma;
mod hmx;
mod hvx;
mod integer;
mod integer_rules;
mod vectors;

use std::panic::{AssertUnwindSafe, catch_unwind};

use quickcheck::{Gen, QuickCheck, Testable};

fn property(property: impl Testable) {
    QuickCheck::new()
        .rng(Gen::from_size_and_seed(64, 1))
        .tests(200)
        .quickcheck(property);
}

#[track_caller]
fn assert_refused<R>(reason: &str, work: impl FnOnce() -> R) {
    let panic = catch_unwind(AssertUnwindSafe(work))
        .err()
        .expect("the instruction model accepted it");
    let formatted = panic.downcast_ref::<String>().map(String::as_str);
    let message = formatted.or(panic.downcast_ref().copied()).unwrap();
    assert!(message.contains(reason), "{message}");
}
