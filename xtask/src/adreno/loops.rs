//! Counts the issue slots of a kernel's loops.
//!
//! A loop is all the code from a label to the last branch back to it, so both sides of a branch within it count,
//! however seldom they run. A repeat or a nop is a slot. Stalls on memory and barriers are not counted.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::Serialize;

use super::listing::Instruction;
use super::trips::trips;

const DOT_PRODUCT: &str = "dp4acc";

/// One trip round a loop, with the loops within it multiplied out.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Loop {
    pub slots: usize,
    pub dot_products: usize,
    /// Loops within it whose length is known only at run time. Each is counted as one trip.
    pub inner_loops_counted_once: usize,
    pub slots_by_instruction: BTreeMap<String, usize>,
    /// Its own trips, if they are a constant.
    #[serde(skip)]
    pub trips: Option<usize>,
    #[serde(skip)]
    pub inner: Vec<Loop>,
}

impl Loop {
    /// The share of its slots that are dot products.
    pub fn share(&self) -> f64 {
        self.dot_products as f64 / self.slots as f64
    }

    fn add(&mut self, name: &str, slots: usize) {
        if slots > 0 {
            *self.slots_by_instruction.entry(name.into()).or_default() += slots;
        }
        self.slots += slots;
        self.dot_products += if name == DOT_PRODUCT { slots } else { 0 };
    }
}

/// The outermost loops of `code`.
pub fn loops(code: &[Instruction]) -> Vec<Loop> {
    count(code, 0..code.len(), false).inner
}

/// Counts `span`, which is a loop or else the whole kernel.
fn count(code: &[Instruction], span: Range<usize>, is_loop: bool) -> Loop {
    let (mut total, mut at) = (Loop::default(), span.start);
    while at < span.end {
        let back = (at..span.end).rfind(|&branch| code[branch].target == Some(at));
        if let Some(back) = back.filter(|_| !is_loop || at > span.start) {
            let mut inner = count(code, at..back + 1, true);
            inner.trips = trips(code, at..back + 1);
            for (name, slots) in &inner.slots_by_instruction {
                total.add(name, slots * inner.trips.unwrap_or(1));
            }
            total.inner_loops_counted_once +=
                inner.inner_loops_counted_once + usize::from(inner.trips.is_none());
            total.inner.push(inner);
            at = back + 1;
        } else {
            total.add(code[at].name(), code[at].issues);
            total.add("nop", code[at].nops);
            at += 1;
        }
    }
    total
}

/// The loop with the most dot products in a trip, and of equals the longest. If over three quarters of them
/// are in an inner loop of unknown length, as along a GEMM's sum, it is that one.
pub fn main_loop(loops: &[Loop]) -> Option<&Loop> {
    let weight = |one: &&Loop| (one.dot_products, one.slots);
    let mut main = loops.iter().max_by_key(weight)?;
    loop {
        let open = main.inner.iter().filter(|inner| inner.trips.is_none());
        match open.max_by_key(weight) {
            Some(inner) if 4 * inner.dot_products > 3 * main.dot_products => main = inner,
            _ => return Some(main),
        }
    }
}
