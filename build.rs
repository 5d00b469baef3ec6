//! Stamps the build id that the host and the DSP library compare.
//!
//! The command and the DSP library share this script. The id is the version and a digest of every source
//! that reaches the DSP, so a library left over from another checkout is refused at start-up.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

const DSP_SOURCES: [&str; 5] = [
    "hexagon-ops/src",
    "hvx-hmx-sys/sdk/src",
    "hvx-hmx-sys/src",
    "layout/src",
    "hexagon-ops/skel/src",
];

fn main() -> io::Result<()> {
    let package = PathBuf::from(env::var_os("CARGO_MANIFEST_DIR").unwrap_or_default());
    let mut id = env::var("CARGO_PKG_VERSION").unwrap_or_default();
    println!("cargo::rerun-if-changed=build.rs");
    // Publishing writes the version into the manifest. Such a crate has no siblings to digest.
    if manifest_has(&package, "version.workspace") {
        let is_root = |folder: &&Path| manifest_has(folder, "[workspace]");
        let root = package.ancestors().find(is_root).unwrap_or(&package);
        let mut digest = Fnv::default();
        for folder in DSP_SOURCES.map(|part| root.join(part)) {
            if !folder.is_dir() {
                let folder = folder.display();
                println!("cargo::error={folder} is missing: correct DSP_SOURCES in build.rs");
            }
            println!("cargo::rerun-if-changed={}", folder.display());
            digest.add_tree(&folder)?;
        }
        id += &format!("+{:016x}", digest.0);
    }
    println!("cargo::rustc-env=HETEROVDIFF_BUILD_ID={id}");
    Ok(())
}

fn manifest_has(folder: &Path, words: &str) -> bool {
    fs::read_to_string(folder.join("Cargo.toml")).is_ok_and(|text| text.contains(words))
}

/// FNV-1a, which unlike the standard hasher is the same under every compiler.
struct Fnv(u64);

impl Default for Fnv {
    fn default() -> Self {
        Self(0xcbf2_9ce4_8422_2325)
    }
}

impl Fnv {
    fn add_tree(&mut self, path: &Path) -> io::Result<()> {
        if path.is_dir() {
            let entries = fs::read_dir(path)?.map(|entry| Ok(entry?.path()));
            let mut paths = entries.collect::<io::Result<Vec<_>>>()?;
            paths.sort();
            return paths.iter().try_for_each(|path| self.add_tree(path));
        }
        if path.extension().is_some_and(|ending| ending == "rs") {
            for byte in fs::read(path)?.into_iter().filter(|&byte| byte != b'\r') {
                self.0 = (self.0 ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3);
            }
        }
        Ok(())
    }
}
