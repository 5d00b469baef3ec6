//! `cargo xtask sign`: signs the DSP libraries where there is a signer, and lists their digests.

#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use sha2::{Digest, Sha256};

use crate::dsp::{self, Arch, LIBRARY};
use crate::execute;

/// Where a Hexagon SDK keeps its signer.
const SIGNER: &str = "tools/elfsigner/elfsigner.py";

#[derive(clap::Args)]
pub struct Args {
    /// Sign only these versions
    #[arg(long, value_enum, value_delimiter = ',', default_values_t = Arch::ALL)]
    arch: Vec<Arch>,
    /// The signer [default: tools/elfsigner/elfsigner.py in HEXAGON_SDK_ROOT, if it is there]
    #[arg(long, value_name = "FILE")]
    signer: Option<PathBuf>,
}

/// Which files were built, and of what.
#[derive(Serialize)]
pub struct Manifest {
    format: u32,
    build: &'static str,
    pub libraries: Vec<Entry>,
}

#[derive(Serialize)]
pub struct Entry {
    pub arch: String,
    pub file: PathBuf,
    signed: bool,
    bytes: usize,
    sha256: String,
}

pub fn run(args: Args) -> Result<()> {
    let signer = args
        .signer
        .or_else(|| signer_in(Path::new(&env::var_os("HEXAGON_SDK_ROOT")?)));
    if signer.is_none() {
        println!(
            "No signer was found, and none is needed: the library runs in an unsigned protection \
             domain,\nwhich takes unsigned files on Android and Linux. For a device that allows no \
             such domain,\nset HEXAGON_SDK_ROOT or pass --signer."
        );
    }
    let path = dsp::output_folder("")?.join("manifest.json");
    fs::write(
        &path,
        serde_json::to_string_pretty(&prepare(&args.arch, signer.as_deref())?)?,
    )?;
    println!("{}", path.display());
    Ok(())
}

/// Builds the library for each of `arches`, and signs it if there is a `signer`.
pub fn prepare(arches: &[Arch], signer: Option<&Path>) -> Result<Manifest> {
    let built = arches.iter().map(|&arch| Ok((arch, dsp::build(arch)?)));
    manifest(&built.collect::<Result<Vec<_>>>()?, signer)
}

fn signer_in(sdk: &Path) -> Option<PathBuf> {
    Some(sdk.join(SIGNER)).filter(|signer| signer.is_file())
}

pub fn manifest(libraries: &[(Arch, PathBuf)], signer: Option<&Path>) -> Result<Manifest> {
    let entry = |(arch, library): &(Arch, PathBuf)| {
        let file = signer.map_or(Ok(library.clone()), |signer| sign(signer, library))?;
        let contents =
            fs::read(&file).with_context(|| format!("cannot read {}", file.display()))?;
        let sha256 = Sha256::digest(&contents)
            .iter()
            .map(|byte| format!("{byte:02x}"))
            .collect();
        Ok(Entry {
            arch: arch.to_string(),
            file,
            signed: signer.is_some(),
            bytes: contents.len(),
            sha256,
        })
    };
    Ok(Manifest {
        format: 1,
        build: heterovdiff_skel::BUILD_ID,
        libraries: libraries.iter().map(entry).collect::<Result<_>>()?,
    })
}

/// Returns the signed copy, which lies in `signed` beside `library`.
fn sign(signer: &Path, library: &Path) -> Result<PathBuf> {
    ensure!(signer.is_file(), "there is no signer {}", signer.display());
    let folder = library.with_file_name("signed");
    let signed = folder.join(LIBRARY);
    fs::create_dir_all(&folder)?;
    // A copy from an earlier run must not pass for this run's.
    if signed.exists() {
        fs::remove_file(&signed)?;
    }
    // It keeps the terminal, to ask the user to accept its terms.
    execute(
        Command::new("python3")
            .arg(signer)
            .arg("-i")
            .arg(library)
            .arg("-o")
            .arg(&folder),
    )?;
    ensure!(signed.is_file(), "the signer wrote no {}", signed.display());
    Ok(signed)
}
