//! Valid inputs to start from.

use std::{env, fs, path::Path};

/// Adds `seeds` to the corpus that `tests/fuzz/run` names.
pub fn plant(seeds: impl IntoIterator<Item = Vec<u8>>) {
    let Some(corpus) = env::var_os("FUZZ_SEEDS") else {
        return;
    };
    for (index, seed) in seeds.into_iter().enumerate() {
        fs::write(Path::new(&corpus).join(format!("seed-{index}")), seed).unwrap();
    }
}
