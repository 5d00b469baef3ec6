//! `cargo xtask dist`: one archive with the command, the C libraries and the DSP's libraries.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Context;

use crate::device_test::android;
use crate::dsp::{self, Arch, target_folder};
use crate::{VERSION, cargo, embed, execute, root};

/// Files of the checkout, and the folders that they go to.
const SOURCES: [(&str, &str); 6] = [
    ("README.md", ""),
    ("CONTRIBUTING.md", ""),
    ("LICENSE-APACHE", ""),
    ("LICENSE-MIT", ""),
    ("bindings/c/include/heterovdiff.h", "include"),
    (embed::HEADER, "include"),
];
const BUILT: [(&str, &str); 3] = [
    ("heterovdiff", "bin"),
    ("libheterovdiff_c.a", "lib"),
    ("libheterovdiff_c.so", "lib"),
];

#[derive(clap::Args)]
pub struct Args {
    /// Build for Android, with the NDK in ANDROID_NDK_HOME, instead of for this machine
    #[arg(long)]
    android: bool,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    use std::env::consts::{ARCH, OS};
    let (mut build, platform, outputs) = if args.android {
        let outputs = target_folder().join(android::TARGET);
        (android::cargo_build()?, "aarch64-android".into(), outputs)
    } else {
        let mut build = cargo();
        build.args(["build", "--release"]);
        (build, format!("{ARCH}-{OS}"), target_folder())
    };
    execute(build.args(["--package", "heterovdiff", "--package", "heterovdiff-c"]))?;

    let mut files: Vec<(PathBuf, String)> = Vec::new();
    files.extend(SOURCES.map(|(file, to)| (root().join(file), to.into())));
    files.extend(BUILT.map(|(file, to)| (outputs.join("release").join(file), to.into())));
    // It lists GNU/Linux's system libraries, and an NDK build does not read it.
    if !args.android {
        files.push((
            root().join("bindings/c/heterovdiff.pc"),
            "lib/pkgconfig".into(),
        ));
    }
    for page in fs::read_dir(root().join("docs"))? {
        files.push((page?.path(), "docs".into()));
    }
    for arch in Arch::ALL {
        // The command looks for its DSP library here.
        let libraries = [dsp::build(arch)?, embed::archive(arch)?];
        files.extend(libraries.map(|library| (library, format!("dsp/{arch}"))));
    }
    let archive = pack(&files, &format!("heterovdiff-{VERSION}-{platform}"))?;
    println!("{}", archive.display());
    Ok(())
}

fn pack(files: &[(PathBuf, String)], name: &str) -> anyhow::Result<PathBuf> {
    let folder = target_folder().join("dist");
    fs::create_dir_all(&folder)?;
    let staging = tempfile::tempdir_in(&folder)?;
    for (file, to) in files {
        copy_into(file, &staging.path().join(name).join(to))
            .with_context(|| format!("cannot pack {}", file.display()))?;
    }
    let archive = format!("{name}.tar.gz");
    let mut tar = Command::new("tar");
    execute(tar.args(["-czf", &archive, name]).current_dir(&staging))?;
    fs::rename(staging.path().join(&archive), folder.join(&archive))?;
    Ok(folder.join(archive))
}

fn copy_into(file: &Path, folder: &Path) -> anyhow::Result<()> {
    fs::create_dir_all(folder)?;
    fs::copy(
        file,
        folder.join(file.file_name().context("it has no name")?),
    )?;
    Ok(())
}
