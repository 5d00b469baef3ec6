//! `cargo xtask package`: makes the crates' packages, and uses them as an outsider would.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::ensure;

use crate::dsp::target_folder;
use crate::{VERSION, cargo, execute, root};

/// The most that the registry takes.
const LIMIT_BYTES: u64 = 10_000_000;

/// Each crate that others embed, and an item that a program which depends on it alone can name.
const EMBEDDED_CRATES: [(&str, &str); 4] = [
    ("adreno-kernels", "adreno_kernels::Plan"),
    ("heterovdiff-device", "heterovdiff_device::Device"),
    ("hexagon-ops", "hexagon_ops::Npu"),
    ("hvx-hmx-sys", "hvx_hmx_sys::Vector"),
];

/// Each feature of the device crate, and a dependency that only its engine needs.
const ENGINES: [(&str, &str); 3] = [
    ("cpu", "gemm"),
    ("gpu", "adreno-kernels"),
    ("npu", "hvx-hmx-sys"),
];

#[derive(clap::Args)]
pub struct Args {
    /// Only make the packages, and check their sizes and that each engine stands alone
    #[arg(long)]
    quick: bool,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let mut package = cargo();
    package.args(["package", "--quiet", "--workspace", "--allow-dirty"]);
    execute(package.args(args.quick.then_some("--no-verify")))?;
    let archives = archives()?;
    check_engines_apart()?;
    if args.quick {
        return Ok(());
    }

    let outside = tempfile::tempdir()?;
    let outside = outside.path();
    unpack(&archives, outside)?;
    for (name, item) in EMBEDDED_CRATES {
        use_alone(name, item, outside)?;
    }
    let repository = format!("file://{}", root().display());
    install_and_run(&["--path", &format!("heterovdiff-{VERSION}")], outside)?;
    fs::remove_dir_all(outside.join(".cargo"))?;
    install_and_run(&["--locked", "--git", &repository, "heterovdiff"], outside)
}

/// Each engine of the device crate compiles alone, and brings in neither of the others.
fn check_engines_apart() -> anyhow::Result<()> {
    for (feature, _) in ENGINES {
        let alone = |subcommand: &str| {
            let mut command = cargo();
            command.args([subcommand, "--quiet", "--package", "heterovdiff-device"]);
            command.args(["--no-default-features", "--features", feature]);
            command
        };
        execute(alone("clippy").args(["--", "-D", "warnings"]))?;
        let tree = ["--edges", "normal", "--prefix", "none"];
        let tree = String::from_utf8(alone("tree").args(tree).output()?.stdout)?;
        for (engine, dependency) in ENGINES {
            let is_used = tree
                .lines()
                .any(|line| line.split(' ').next() == Some(dependency));
            ensure!(
                is_used == (engine == feature),
                "the feature `{feature}` alone is wrong about {dependency}"
            );
        }
    }
    Ok(())
}

/// The name and file of each package.
fn archives() -> anyhow::Result<Vec<(String, PathBuf)>> {
    let mut archives = Vec::new();
    for entry in fs::read_dir(target_folder().join("package"))? {
        let entry = entry?;
        let file = entry.file_name().to_string_lossy().into_owned();
        if let Some(name) = file.strip_suffix(&format!("-{VERSION}.crate")) {
            let bytes = entry.metadata()?.len();
            ensure!(bytes < LIMIT_BYTES, "{file} has {bytes} bytes");
            archives.push((name.to_owned(), entry.path()));
        }
    }
    ensure!(!archives.is_empty(), "Cargo made no package");
    Ok(archives)
}

/// Unpacks the packages into `outside`, where they then stand in for the registry's.
fn unpack(archives: &[(String, PathBuf)], outside: &Path) -> anyhow::Result<()> {
    let mut config = String::from("[patch.crates-io]\n");
    for (name, archive) in archives {
        execute(
            Command::new("tar")
                .arg("-xf")
                .arg(archive)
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
