//! The committed header is what cbindgen makes of the source.

use std::{env, fs};

const HEADER: &str = "include/heterovdiff_kernels.h";

#[test]
fn header_is_current() {
    let config = cbindgen::Config::from_file("cbindgen.toml").unwrap();
    let builder = cbindgen::Builder::new()
        .with_config(config)
        .with_src("src/lib.rs");
    let mut generated = Vec::new();
    builder.generate().unwrap().write(&mut generated);
    if env::var_os("UPDATE_HEADER").is_some() {
        fs::write(HEADER, &generated).unwrap();
    }
    assert!(
        fs::read(HEADER).unwrap() == generated,
        "run `UPDATE_HEADER=1 cargo test -p hexagon-ops-c header`"
    );
}
