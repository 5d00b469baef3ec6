//! Links the command for Android with an NDK.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};

use crate::{cargo, dsp, execute};

pub const TARGET: &str = "aarch64-linux-android";
/// Android 13, which the first phones with a V73 had.
const API: u32 = 33;

/// Returns the program's path.
pub fn build() -> Result<PathBuf> {
    execute(&mut cargo_build()?)?;
    Ok(dsp::target_folder()
        .join(TARGET)
        .join("release/heterovdiff"))
}

/// A release build of the command, with the NDK that the environment names.
pub fn cargo_build() -> Result<Command> {
    let ndk = ["ANDROID_NDK_HOME", "ANDROID_NDK_ROOT"]
        .into_iter()
        .find_map(env::var_os);
    command(Path::new(
        &ndk.context("set ANDROID_NDK_HOME to an NDK (r25 or later)")?,
    ))
}

pub(super) fn command(ndk: &Path) -> Result<Command> {
    let hosts = fs::read_dir(ndk.join("toolchains/llvm/prebuilt"))
        .into_iter()
        .flatten()
        .flatten();
    let clang = hosts
        .map(|host| host.path().join(format!("bin/{TARGET}{API}-clang")))
        .find(|clang| clang.is_file())
        .with_context(|| format!("{} has no {TARGET}{API}-clang", ndk.display()))?;
    let mut command = cargo();
    command
        .args(["build", "--release", "--target", TARGET])
        .args(["--package", "heterovdiff", "--no-default-features"])
        // With the sources that Hexagon needs anyway, no further target need be installed.
        .arg("-Zbuild-std=std,panic_unwind")
        .env("RUSTC_BOOTSTRAP", "1")
        .env("CARGO_TARGET_AARCH64_LINUX_ANDROID_LINKER", &clang)
        .env("TARGET_CC", &clang)
        .env(
            "TARGET_CXX",
            clang.with_file_name(format!("{TARGET}{API}-clang++")),
        )
        .env("TARGET_AR", clang.with_file_name("llvm-ar"))
        // The video encoder is C++, and a phone has no `libc++_shared.so` outside an app.
        .env("TARGET_CXXSTDLIB", "c++_static")
        .env(
            "CARGO_TARGET_AARCH64_LINUX_ANDROID_RUSTFLAGS",
            "-Clink-arg=-lc++abi",
        );
    Ok(command)
}
