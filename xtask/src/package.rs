//! `cargo xtask package`: makes the crates' packages, and uses them as an outsider would.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::ensure;

use crate::dsp::target_folder;
use crate::{VERSION, cargo, execute, llvm, root};

/// The most that the registry takes.
const LIMIT_BYTES: u64 = 10_000_000;

/// Each crate that others embed, and an item that a program which depends on it alone can name.
const EMBEDDED_CRATES: [(&str, &str); 4] = [
    ("adreno-kernels", "adreno_kernels::Plan"),
    ("heterovdiff-device", "heterovdiff_device::Device"),
    ("hexagon-ops", "hexagon_ops::Npu"),
    ("hvx-hmx-sys", "hvx_hmx_sys::Vector"),
];

/// Each feature of the device crate, and the dependencies that only its engine needs.
const ENGINES: [(&str, &[&str]); 3] = [
    ("cpu", &["gemm"]),
    ("gpu", &["adreno-kernels", "opencl3"]),
    ("npu", &["hexagon-ops", "hexagon-sdk-sys", "hvx-hmx-sys"]),
];

/// What the application needs, and a user of the device crate must not have to compile.
const APPLICATION: [&str; 6] = [
    "heterovdiff-host",
    "heterovdiff-pipeline",
    "heterovdiff-video",
    "heterovdiff-wan",
    "safetensors",
    "tokenizers",
];

/// What the command needs, and a user of the C library must not have to compile.
const COMMAND_LINE: [&str; 3] = ["clap", "heterovdiff", "indicatif"];

#[derive(clap::Args)]
pub struct Args {
    /// Only make the packages, and check their contents and what each part depends on
    #[arg(long)]
    quick: bool,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let names = published_crates()?;
    let mut package = cargo();
    package.args(["package", "--quiet", "--allow-dirty"]);
    package.args(names.iter().map(|name| format!("--package={name}")));
    execute(package.args(args.quick.then_some("--no-verify")))?;
    names.iter().try_for_each(|name| check_archive(name))?;
    check_engines_apart()?;
    let c_library = ["--package", "heterovdiff-c", "--all-features"];
    check_dependencies(&c_library, &["heterovdiff-pipeline"], &COMMAND_LINE)?;
    if args.quick {
        return Ok(());
    }

    let outside = tempfile::tempdir()?;
    let outside = outside.path();
    unpack(&names, outside)?;
    for (name, item) in EMBEDDED_CRATES {
        use_alone(name, item, outside)?;
    }
    let repository = format!("file://{}", root().display());
    install_and_run(&["--path", &format!("heterovdiff-{VERSION}")], outside)?;
    fs::remove_dir_all(outside.join(".cargo"))?;
    install_and_run(&["--locked", "--git", &repository, "heterovdiff"], outside)
}

/// Each engine of the device crate compiles alone, without the others or the application.
fn check_engines_apart() -> anyhow::Result<()> {
    for (feature, needed) in ENGINES {
        let feature_flag = format!("--features={feature}");
        let alone = [
            "--package=heterovdiff-device",
            "--no-default-features",
            &feature_flag,
        ];
        let mut clippy = cargo();
        clippy.args(["clippy", "--quiet"]).args(alone);
        execute(clippy.args(["--", "-D", "warnings"]))?;

        let others = ENGINES.iter().filter(|(engine, _)| *engine != feature);
        let mut barred = APPLICATION.to_vec();
        barred.extend(others.flat_map(|(_, dependencies)| *dependencies));
        check_dependencies(&alone, needed, &barred)?;
    }
    Ok(())
}

/// Fails unless the build that these flags select compiles all of `needed` and none of `barred`.
fn check_dependencies(flags: &[&str], needed: &[&str], barred: &[&str]) -> anyhow::Result<()> {
    let mut tree = cargo();
    tree.args(["tree", "--edges=no-dev", "--prefix=none"]);
    let (tree, build) = (llvm::output(tree.args(flags))?, flags.join(" "));
    let has = |name| {
        tree.lines()
            .any(|line| line.split(' ').next() == Some(name))
    };
    for name in needed {
        ensure!(has(name), "`{build}` no longer depends on {name}");
    }
    for name in barred {
        ensure!(!has(name), "`{build}` must not depend on {name}");
    }
    Ok(())
}

/// The workspace's crates, except those with `publish = false`.
fn published_crates() -> anyhow::Result<Vec<String>> {
    let metadata = llvm::output(cargo().args(["metadata", "--no-deps", "--format-version=1"]))?;
    let metadata: serde_json::Value = serde_json::from_str(&metadata)?;
    let packages = metadata["packages"].as_array().into_iter().flatten();
    let published = packages.filter(|package| package["publish"].is_null());
    let names: Vec<_> = published
        .filter_map(|package| Some(package["name"].as_str()?.to_owned()))
        .collect();
    ensure!(!names.is_empty(), "Cargo lists no crate to publish");
    Ok(names)
}

fn archive(name: &str) -> PathBuf {
    target_folder().join(format!("package/{name}-{VERSION}.crate"))
}

/// Fails unless the package fits the registry and holds its README.
fn check_archive(name: &str) -> anyhow::Result<()> {
    let bytes = fs::metadata(archive(name))?.len();
    ensure!(bytes < LIMIT_BYTES, "{name}'s package has {bytes} bytes");
    let files = llvm::output(Command::new("tar").arg("-tf").arg(archive(name)))?;
    let readme = format!("{name}-{VERSION}/README.md");
    ensure!(files.contains(&readme), "{name}'s package has no README");
    Ok(())
}

/// Unpacks the packages into `outside`, where they then stand in for the registry's.
fn unpack(names: &[String], outside: &Path) -> anyhow::Result<()> {
    let mut config = String::from("[patch.crates-io]\n");
    for name in names {
        execute(
            Command::new("tar")
                .arg("-xf")
                .arg(archive(name))
                .current_dir(outside),
        )?;
        config += &format!("{name}.path = '{name}-{VERSION}'\n");
    }
    fs::create_dir(outside.join(".cargo"))?;
    Ok(fs::write(outside.join(".cargo/config.toml"), config)?)
}

fn use_alone(name: &str, item: &str, outside: &Path) -> anyhow::Result<()> {
    let folder = outside.join(format!("uses-{name}"));
    fs::create_dir_all(folder.join("src"))?;
    let manifest = format!(
        "package = {{ name = 'user', edition = '2024' }}\ndependencies.{name} = '{VERSION}'"
    );
    fs::write(folder.join("Cargo.toml"), manifest)?;
    fs::write(folder.join("src/lib.rs"), format!("pub use {item};"))?;
    execute(cargo_in(&folder).args(["check", "--quiet"]))
}

fn install_and_run(source: &[&str], outside: &Path) -> anyhow::Result<()> {
    let install = ["install", "--quiet", "--force", "--root", "installed"];
    execute(cargo_in(outside).args(install).args(source))?;
    let empty = tempfile::tempdir()?;
    let mut program = Command::new(outside.join("installed/bin/heterovdiff"));
    execute(program.arg("demo").current_dir(&empty))
}

fn cargo_in(folder: &Path) -> Command {
    let mut command = cargo();
    // Other people's crates are then compiled once, and not for each use.
    command
        .current_dir(folder)
        .env("CARGO_TARGET_DIR", target_folder());
    command
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A bare version matches every build, so the host would accept any stale DSP library.
    #[test]
    fn a_checkouts_build_id_has_a_digest() {
        let (version, digest) = heterovdiff_skel::BUILD_ID.split_once('+').unwrap();
        assert_eq!((version, digest.len()), (VERSION, 16));
    }

    #[test]
    fn a_barred_or_a_missing_dependency_is_noticed() {
        let flags = ["--package=xtask"];
        check_dependencies(&flags, &["clap"], &["indicatif"]).unwrap();
        check_dependencies(&flags, &[], &COMMAND_LINE).unwrap_err();
        check_dependencies(&flags, &["indicatif"], &[]).unwrap_err();
    }
}
