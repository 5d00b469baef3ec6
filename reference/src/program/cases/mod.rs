//! The conformance cases: every operation in every form, and the chains that engines fuse.
//!
//! They are small, because they also run on an emulated DSP. Most sizes end inside a tile of 32.

mod attention;
mod cache;
mod chains;
mod failures;
mod gemm;
mod rows;

use alloc::boxed::Box;
use alloc::string::String;
use alloc::vec::Vec;

pub use attention::hard_attention;
use heterovdiff_layout::program::{Shape, Size};

use super::{Case, Draft, Engine};
use crate::attention::Case as Hard;

/// Every case, each made as it is asked for.
///
/// The GPU's [`hard_attention`] cases have 20,280 keys, the length at which its bounds are stated.
/// The others' have 700, which is quick to emulate, and enough for a sum to overflow FP16.
pub fn conformance(engine: Engine) -> impl Iterator<Item = Case> {
    let keys = if engine == Engine::Gpu { 20_280 } else { 700 };
    let mut list = List::default();
    rows::add(&mut list);
    gemm::add(&mut list);
    attention::add(&mut list);
    cache::add(&mut list);
    chains::add(&mut list);
    failures::add(&mut list);
    let hard = Hard::ALL
        .iter()
        .map(move |&case| hard_attention(case, keys));
    list.0.into_iter().map(|make| make()).chain(hard)
}

#[derive(Default)]
struct List(Vec<Box<dyn FnOnce() -> Case>>);

impl List {
    fn case(&mut self, name: impl Into<String>, write: impl FnOnce(&mut Draft) + 'static) {
        let mut draft = Draft::new(name);
        self.0.push(Box::new(move || {
            write(&mut draft);
            draft.finish()
        }));
    }
}

fn shape(
    batches: usize,
    tokens: impl Into<Size>,
    heads: usize,
    channels: impl Into<Size>,
) -> Shape {
    let rows = Shape::rows(tokens, channels);
    rows.with_heads(heads).with_batches(batches)
}
