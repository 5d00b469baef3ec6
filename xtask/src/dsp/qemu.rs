//! Builds what `--npu qemu` runs: a stand-in `libcdsprpc.so`, the guest, and a DSP library for it.

use std::fs;
use std::path::{Path, PathBuf};

use super::toolchain::{self, Build};
use super::{Arch, LIBRARY, link_library, output_folder, target_folder};
use crate::{cargo, execute};

/// The DSP library, with the instruction model in place of what QEMU lacks.
pub fn library() -> Build<'static> {
    let mut build = Build::new("heterovdiff-skel", Arch::V73.rustflags());
    build.cargo_args = vec!["--features=qemu".into()];
    build
}

/// The program that stands for the DSP's operating system. It has no vector code.
pub fn guest() -> Build<'static> {
    Build::new("heterovdiff-guest", Vec::new())
}

/// Brings all three up to date and returns their folder.
pub fn build() -> anyhow::Result<PathBuf> {
    let folder = output_folder("qemu")?;
    link_library(&library().archive()?, &folder.join(LIBRARY))?;
    link_guest(&guest().archive()?, &[], &folder)?;
    install_stand_in(&folder)?;
    Ok(folder)
}

/// Links the guest into `folder`. If one of `objects` is a DSP library, the guest loads no other.
pub fn link_guest(archive: &Path, objects: &[PathBuf], folder: &Path) -> anyhow::Result<()> {
    toolchain::link(&folder.join("guest"), |lld| {
        lld.args(["-static", "--undefined=_start"])
            .args(objects)
            .arg(archive);
    })
}

/// Puts the stand-in `libcdsprpc.so` into `folder`.
pub fn install_stand_in(folder: &Path) -> anyhow::Result<()> {
    execute(cargo().args(["build", "--quiet", "--package", "heterovdiff-qemu"]))?;
    // A rename leaves the old file whole for any process that has it loaded.
    let copy = tempfile::NamedTempFile::new_in(folder)?;
    fs::copy(target_folder().join("debug/libheterovdiff_qemu.so"), &copy)?;
    copy.persist(folder.join("libcdsprpc.so"))?;
    Ok(())
}
