//! Plans that measure or inspect a device.

use crate::plan::{Builder, Slot};
use crate::{DotProduct, Kernels, Plan, PlanError, Profile, Program, Traffic};

const LANES: usize = 64;

impl DotProduct {
    /// A plan of nothing but this dot product, whose rate is the ceiling for every kernel. Each lane of
    /// `groups` work-groups does 512 of them in each of `rounds` rounds. Its buffers are `seeds`, which
    /// should be random, and `sink`.
    ///
    /// # Errors
    /// If a count is zero or over 2^20.
    pub fn ceiling(self, groups: usize, rounds: usize) -> Result<Plan, PlanError> {
        const REPEATS: usize = 16;
        let counts = 1..=1 << 20;
        crate::plan::require(
            counts.contains(&groups) && counts.contains(&rounds),
            "a ceiling needs 1 to 2^20 work-groups and rounds",
        )?;
        let program = Program::new("ceiling", LANES, 0)
            .with_products(self)
            .define("LANES", LANES)
            .define("REPEATS", REPEATS)
            .fragment(include_str!("cl/ceiling.cl"));
        let mut builder = Builder::new(&Kernels::new(Profile::Adreno, self), "the ceiling");
        builder
            .call(&program, "ceiling", groups)
            .words([rounds])
            .buffer(Slot::input("seeds"), 2 * LANES * 16)
            .buffer(Slot::output("sink"), groups * LANES * 4)
            .done(
                (groups * LANES) as u64 * (rounds * REPEATS) as u64 * 32 * 8,
                Traffic::default(),
            );
        builder.finish()
    }
}

/// Leaves in `parts` numbers that add up to the checksum of `count` `words`.
#[cfg(feature = "launcher")]
pub(crate) fn checksum(count: usize) -> Result<Plan, PlanError> {
    let groups = count.div_ceil(256 * LANES).max(1);
    let program = Program::new("checksum", LANES, 0)
        .define("LANES", LANES)
        .fragment(include_str!("cl/checksum.cl"));
    let mut builder = Builder::new(&Kernels::for_cpu(), "a checksum");
    builder
        .call(&program, "checksum", groups)
        .words([count, groups * LANES])
        .buffer(Slot::input("words"), 4 * count)
        .buffer(Slot::output("parts"), groups * LANES * 4)
        .done(0, Traffic::streamed(4 * count));
    builder.finish()
}
