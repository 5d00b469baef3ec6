//! Compiles `layout.c` for Hexagon.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

/// Folders of the SDK that hold the headers of `layout.c`.
const SDK_INCLUDES: [&str; 5] = [
    "incs",
    "incs/stddef",
    "ipc/fastrpc/rpcmem/inc",
    "rtos/qurt/computev79/include/qurt",
    "rtos/qurt/computev79/include/posix",
];

fn compile(compiler: &Path, configure: impl FnOnce(&mut cc::Build)) -> Result<(), String> {
    let mut build = cc::Build::new();
    build
        .compiler(compiler)
        .target("hexagon-unknown-none-elf")
        .host("hexagon-unknown-none-elf")
        .opt_level(0)
        .no_default_flags(true)
        .cargo_metadata(false)
        .flags(["--target=hexagon", "-fsyntax-only"]);
    configure(&mut build);
    let mut command = build.get_compiler().to_command();
    let output = command.arg("tests/it/layout.c").output().unwrap();
    let errors = String::from_utf8_lossy(&output.stderr).into_owned();
    output.status.success().then_some(()).ok_or(errors)
}

fn clang() -> PathBuf {
    ["clang-22", "clang"]
        .into_iter()
        .find(|name| Command::new(name).arg("--version").output().is_ok())
        .expect("this test needs clang")
        .into()
}

fn compile_against(headers: &Path) -> Result<(), String> {
    compile(&clang(), |build| {
        build.include(headers).flag("-ffreestanding");
    })
}

#[test]
fn our_headers_have_the_stated_layouts() {
    compile_against(Path::new("include")).unwrap();
}

#[test]
fn a_wider_field_is_noticed() {
    let folder = tempfile::tempdir().unwrap();
    for name in ["fastrpc.h", "hap.h", "qurt.h"] {
        let header = fs::read_to_string(Path::new("include").join(name)).unwrap();
        let wider = header.replace("uint16_t target_corner", "uint32_t target_corner");
        fs::write(folder.path().join(name), wider).unwrap();
    }
    let errors = compile_against(folder.path()).unwrap_err();
    assert!(errors.contains("hmx_v2.max_corner"), "{errors}");
}

#[test]
#[ignore = "needs HEXAGON_SDK_ROOT; `cargo xtask dsp` runs it when that is set"]
fn the_sdk_has_the_stated_layouts() {
    let sdk = PathBuf::from(env::var_os("HEXAGON_SDK_ROOT").expect("set HEXAGON_SDK_ROOT"));
    // The SDK's own compiler knows where its C library's headers are.
    let compiler = fs::read_dir(sdk.join("tools/HEXAGON_Tools"))
        .into_iter()
        .flatten()
        .map(|version| version.unwrap().path().join("Tools/bin/hexagon-clang"))
        .max()
        .unwrap_or_else(clang);
    compile(&compiler, |build| {
        let folders = SDK_INCLUDES.map(|folder| sdk.join(folder));
        build.includes(folders).define("WITH_SDK", None);
    })
    .unwrap_or_else(|errors| panic!("{errors}"));
}
