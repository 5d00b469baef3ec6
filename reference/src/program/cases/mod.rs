//! The conformance cases: every operation in every form, and the chains that engines fuse.
//!
//! They are small, because they also run on an emulated DSP. Most sizes end inside a tile of 32.

mod attention;
mod cache;
mod chains;
mod failures;
mod gemm;
mod rows;
mod sparse;

use alloc::boxed::Box;
use alloc::string::String;
use alloc::vec::Vec;

use heterovdiff_layout::program::{Shape, Size};

use super::{Case, Draft, Engine};

/// The length at which attention's bounds are stated. The GPU needs it: keys that share a scale with
/// a dominant one are lost, and in a short sequence they are a large part of the tail.
pub const MANY_KEYS: usize = 20_280;
/// Quick to emulate, and enough values of 100 for their sum to overflow FP16.
pub const FEW_KEYS: usize = 700;

/// Every case, each made as it is asked for. The inputs that break low-precision attention have
/// [`MANY_KEYS`] on the GPU, and otherwise [`FEW_KEYS`].
pub fn conformance(engine: Engine) -> impl Iterator<Item = Case> {
    let keys = if engine == Engine::Gpu {
        MANY_KEYS
    } else {
        FEW_KEYS
    };
    conformance_where(keys, |_| true)
}

/// The cases whose names are wanted, with so many keys in those inputs.
///
/// # Panics
/// Unless there are from 1 to 2^20 keys.
pub fn conformance_where(
    keys: usize,
    is_wanted: impl Fn(&str) -> bool,
) -> impl Iterator<Item = Case> {
    let mut list = List::default();
    rows::add(&mut list);
    gemm::add(&mut list);
    attention::add(&mut list, keys);
    sparse::add(&mut list);
    cache::add(&mut list);
    chains::add(&mut list);
    failures::add(&mut list);
    let wanted = list.0.into_iter().filter(move |(name, _)| is_wanted(name));
    wanted.map(|(name, write)| {
        let mut draft = Draft::new(name);
        write(&mut draft);
        draft.finish()
    })
}

type Write = Box<dyn FnOnce(&mut Draft)>;

/// Each case's name, and how to write it.
#[derive(Default)]
struct List(Vec<(String, Write)>);

impl List {
    fn case(&mut self, name: impl Into<String>, write: impl FnOnce(&mut Draft) + 'static) {
        self.0.push((name.into(), Box::new(write)));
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
