//! Stamps the build id that the host and the DSP library compare.
//!
//! The command and `skel/` share this script. The id is the version and a digest of every source
//! that reaches the DSP, so a library left over from another checkout is refused at start-up.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

const DSP_SOURCES: [&str; 5] = [
    "hexagon-ops/src",
    "hexagon-sdk-sys/src",
    "hvx-hmx-sys/src",
    "layout/src",
    "skel/src",
];

fn main() -> io::Result<()> {
    let package = PathBuf::from(env::var_os("CARGO_MANIFEST_DIR").unwrap_or_default());
    let mut id = env::var("CARGO_PKG_VERSION").unwrap_or_default();
    let has_sources = |root: &&Path| DSP_SOURCES.iter().all(|part| root.join(part).is_dir());
    println!("cargo::rerun-if-changed=build.rs");
    // A published crate has no siblings, and its version says it all.
    if let Some(root) = package.ancestors().take(2).find(has_sources) {
        let mut digest = Fnv::default();
        for folder in DSP_SOURCES.map(|part| root.join(part)) {
            println!("cargo::rerun-if-changed={}", folder.display());
            digest.add_tree(&folder)?;
        }
        id += &format!("+{:016x}", digest.0);
    }
    println!("cargo::rustc-env=HETEROVDIFF_BUILD_ID={id}");
    Ok(())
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
