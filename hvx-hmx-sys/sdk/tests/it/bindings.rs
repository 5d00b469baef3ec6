//! The committed bindings are what bindgen makes of the headers.

use std::{env, fs};

#[test]
fn are_current() {
    let generated = bindgen::builder()
        .headers(["include/fastrpc.h", "include/hap.h", "include/qurt.h"])
        .clang_args(["--target=hexagon", "-ffreestanding"])
        .allowlist_file(r".*\b(fastrpc|hap|qurt)\.h")
        .use_core()
        .anon_fields_prefix("payload")
        .derive_debug(false)
        .derive_default(true)
        // One file serves the DSP and the host, so `lib.rs` asserts layouts for both.
        .layout_tests(false)
        .disable_header_comment()
        .raw_line("// Made by bindgen from `include/`. Do not edit.")
        .generate()
        .unwrap()
        .to_string();
    if env::var_os("UPDATE_BINDINGS").is_some() {
        fs::write("src/bindings.rs", &generated).unwrap();
    }
    assert!(
        fs::read_to_string("src/bindings.rs").unwrap() == generated,
        "run `UPDATE_BINDINGS=1 cargo test -p hexagon-sdk-sys --features bindgen`"
    );
}
