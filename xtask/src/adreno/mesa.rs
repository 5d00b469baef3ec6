//! Debian's build of Mesa, unpacked into a cache folder and run from there. Nothing is installed.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, ensure};

use crate::cache;
use crate::llvm::output;

const SUITE: &str = "trixie";
const PACKAGES: [&str; 4] = [
    "mesa-opencl-icd",
    "mesa-drm-shim",
    "clang-19",
    "llvm-spirv-19",
];
const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";
const LIBRARIES: &str = "usr/lib/x86_64-linux-gnu";
const LLVM: &str = "usr/lib/llvm-19";
const DRIVER: &str = "libRusticlOpenCL.so.1";

/// The unpacked packages.
pub struct Mesa {
    root: PathBuf,
    /// That of Debian's package.
    pub version: String,
}

impl Mesa {
    /// Finds Mesa in the cache, or puts it there from `mirror` or apt's own.
    pub fn open(mirror: Option<&str>) -> anyhow::Result<Self> {
        ensure!(
            cfg!(all(target_os = "linux", target_arch = "x86_64")),
            "Mesa's Adreno compiler is set up only on x86-64 Linux"
        );
        let root = cache::get("mesa", SUITE, |folder| unpack(folder, mirror))?;
        let version = fs::read_to_string(root.join("version"))
            .with_context(|| format!("{} is damaged: delete it", root.display()))?;
        Ok(Self { root, version })
    }

    /// Runs `program` through the packages' own loader, since their C library may be newer than the system's.
    fn command(&self, preload: Option<&str>, program: &Path) -> Command {
        let libraries = self.root.join(LIBRARIES);
        let mut command = Command::new(libraries.join("ld-linux-x86-64.so.2"));
        command.env_clear().current_dir(&self.root);
        command.args(["--library-path", &format!("{LIBRARIES}:{LLVM}/lib")]);
        if let Some(name) = preload {
            command.args(["--preload", &format!("{LIBRARIES}/{name}")]);
        }
        command.arg(program);
        command
    }

    /// The packages' clang.
    pub fn clang(&self) -> Command {
        let mut clang = self.command(None, &self.root.join(LLVM).join("bin/clang"));
        clang.args(["-no-canonical-prefixes", "-resource-dir"]);
        clang.arg(format!("{LLVM}/lib/clang/19"));
        clang
    }

    /// Their translator from LLVM's bitcode to SPIR-V.
    pub fn translator(&self) -> Command {
        self.command(None, &self.root.join("usr/bin/llvm-spirv-19"))
    }

    /// `program`, to which OpenCL shows one Adreno `gpu`. It compiles, logs its listings, and runs nothing.
    pub fn with_adreno(&self, gpu: u32, program: &Path) -> Command {
        let mut command = self.command(Some("libfreedreno_noop_drm_shim.so"), program);
        command.env("FD_GPU_ID", gpu.to_string());
        command.env("OPENCL_DYLIB_PATH", format!("{LIBRARIES}/libOpenCL.so.1"));
        command.env("OCL_ICD_VENDORS", format!("{LIBRARIES}/{DRIVER}"));
        command.envs([
            ("RUSTICL_ENABLE", "freedreno"),
            ("RUSTICL_DEBUG", "no_variants"),
            ("MESA_SHADER_CACHE_DISABLE", "true"),
            ("IR3_SHADER_DEBUG", "cs,nocache"),
        ]);
        command
    }
}

/// The first of apt's sources that is Debian's archive.
fn usual_mirror() -> anyhow::Result<String> {
    let query = [
        "indextargets",
        "--no-release-info",
        "--format",
        "$(REPO_URI)",
    ];
    let sources = output(Command::new("apt-get").args(query)).context("apt-get is needed")?;
    let debian = sources.lines().find(|uri| uri.ends_with("/debian/"));
    let debian = debian.context("apt has no Debian mirror: name one with --mirror")?;
    Ok(debian.into())
}

/// Downloads and unpacks the packages within `work`. Returns their root.
fn unpack(work: &Path, mirror: Option<&str>) -> anyhow::Result<PathBuf> {
    let mirror = mirror.map_or_else(usual_mirror, |mirror| Ok(mirror.into()))?;
    ensure!(
        Path::new(KEYRING).exists(),
        "Debian's keys are not in {KEYRING}: install debian-archive-keyring"
    );
    download(work, &mirror)?;
    let root = work.join("root");
    for entry in fs::read_dir(work.join("archives"))? {
        let (package, mut dpkg) = (entry?.path(), Command::new("dpkg-deb"));
        let name = package.file_name().unwrap_or_default().to_string_lossy();
        if name.ends_with(".deb") {
            output(dpkg.arg("--extract").args([&package, &root]))?;
        }
        if let ["mesa-opencl-icd", version, _] = name.split('_').collect::<Vec<_>>()[..] {
            fs::write(root.join("version"), version)?;
        }
    }

    // The driver has one absolute path built in. A relative one of the same length takes its place.
    let (absolute, relative) = (b"/usr/lib/clc/", b"usr//lib/clc/");
    let driver = root.join(LIBRARIES).join(DRIVER);
    let mut bytes = fs::read(&driver).context("the packages lack Mesa's OpenCL driver")?;
    for at in 0..bytes.len() {
        if bytes[at] == b'/' && bytes[at..].starts_with(absolute) {
            bytes[at..][..relative.len()].copy_from_slice(relative);
        }
    }
    fs::write(driver, bytes)?;
    Ok(root)
}

/// With lists and a status of its own, apt fetches all that the packages need, and checks their signatures.
/// It keeps the system's proxies, but none of its hooks.
fn download(work: &Path, mirror: &str) -> anyhow::Result<()> {
    for folder in ["lists/partial", "archives/partial", "empty"] {
        fs::create_dir_all(work.join(folder))?;
    }
    let source = |suffix| format!("deb [signed-by={KEYRING}] {mirror} {SUITE}{suffix} main\n");
    fs::write(
        work.join("sources.list"),
        source("") + &source("-backports"),
    )?;
    fs::write(work.join("status"), "")?;
    let work_name = work.display();
    let settings = format!(
        r#"Dir::Etc {{ SourceList "{work_name}/sources.list"; SourceParts "{work_name}/empty"; }};
Dir::Etc {{ Preferences "{work_name}/none"; PreferencesParts "{work_name}/empty"; }};
Dir::State "{work_name}";
Dir::State {{ Lists "{work_name}/lists"; status "{work_name}/status"; }};
Dir::Cache "{work_name}";
Dir::Cache::Archives "{work_name}/archives";
Debug::NoLocking "true";
#clear APT::Update;
#clear APT::Default-Release;
#clear DPkg;
"#
    );
    fs::write(work.join("apt.conf"), settings)?;
    let apt = |arguments: &[&str]| {
        let mut apt = Command::new("apt-get");
        output(apt.arg("-c").arg(work.join("apt.conf")).args(arguments))
    };
    apt(&["update", "--error-on=any"])?;
    let backports = format!("--target-release={SUITE}-backports");
    let install = [
        "install",
        "--yes",
        "--download-only",
        "--no-install-recommends",
        &backports,
    ];
    apt(&[&install[..], &PACKAGES].concat()).map(drop)
}
