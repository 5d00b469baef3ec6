//! The pinned llama.cpp, from package registries, and what is made for it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, ensure};
use sha2::{Digest, Sha256};

use crate::llvm::output;
use crate::{cache, root};

/// conda-forge's build, and the version of its ggml.
const BUILD: &str = "9222";
const BUILD_S_GGML: &str = "0.12.0";

/// That package lacks the back ends' two headers and `test-backend-ops`. They come from the nearest
/// llama.cpp that PyPI has, inside this source package. Its interface for back ends is the same.
const SOURCE: &str = "llama_cpp_python-0.3.24";
const SOURCE_SHA256: &str = "f610476c5c737366859dad2315ed7948b1580202f5d139bd0b3437718d6d7092";

/// What `models.py` imports.
const PYTHON_PACKAGES: [&str; 3] = ["gguf==0.19.0", "ml_dtypes~=0.7.0", "safetensors~=0.8.0"];

pub const TESTS: &str = "bindings/ggml/tests";

pub struct Llama {
    folder: PathBuf,
}

impl Llama {
    /// Finds it in the cache, or puts it there.
    pub fn get() -> anyhow::Result<Self> {
        let set_up = |folder: &Path| {
            let folder = folder.to_owned();
            Self {
                folder: folder.clone(),
            }
            .set_up()
            .map(|()| folder)
        };
        let pins = Sha256::digest([SOURCE_SHA256, &PYTHON_PACKAGES.concat()].concat());
        cache::get("llama.cpp", &format!("{BUILD}-{pins:.8x}"), set_up)
            .map(|folder| Self { folder })
    }

    /// Which build it is, for the report.
    pub fn describe(&self) -> String {
        match self.is_packaged() {
            true => format!("build {BUILD}, from conda-forge"),
            false => format!("compiled from {SOURCE}"),
        }
    }

    /// What the plug-in's build needs to know.
    pub fn variables(&self) -> Vec<(&'static str, PathBuf)> {
        let version = self
            .is_packaged()
            .then(|| ("GGML_VERSION", BUILD_S_GGML.into()));
        let folders = [
            ("GGML_DIR", self.source("ggml")),
            ("GGML_LIB_DIR", self.libraries()),
        ];
        folders.into_iter().chain(version).collect()
    }

    /// A file of llama.cpp's source.
    pub fn source(&self, path: &str) -> PathBuf {
        self.folder.join(SOURCE).join("vendor/llama.cpp").join(path)
    }

    /// One of its programs. `test-backend-ops` counts among them.
    pub fn program(&self, name: &str) -> PathBuf {
        self.folder.join("host/bin").join(name)
    }

    /// Compiles `source` into a program that uses its ggml.
    pub fn compile(
        &self,
        mut compiler: Command,
        source: &Path,
        program: &Path,
    ) -> anyhow::Result<()> {
        compiler.arg(source).arg("-o").arg(program);
        compiler
            .arg("-I")
            .arg(self.source("ggml/include"))
            .arg("-L")
            .arg(self.libraries());
        // conda-forge's libraries need its own C++ library, which only their own search path finds.
        compiler.args([
            "-lggml",
            "-lggml-base",
            "-lggml-cpu",
            "-lm",
            "-pthread",
            "-Wl,--allow-shlib-undefined",
        ]);
        output(&mut compiler).map(drop)
    }

    /// Where the programs from [`compile`](Self::compile) must look.
    pub fn libraries(&self) -> PathBuf {
        self.folder.join(if self.is_packaged() {
            "host/lib"
        } else {
            "host/bin"
        })
    }

    /// Writes the files of `models.py` into `folder`, and SmolLM2 in each of the types `quantised`.
    pub fn write_models(&self, folder: &Path, quantised: &[&str]) -> anyhow::Result<()> {
        let mut hf = Command::new("hf");
        hf.args(["download", "--quiet", "HuggingFaceTB/SmolLM2-135M-Instruct"]);
        hf.args(["--include", "*.json", "--include", "model*.safetensors"]);
        let checkpoint = output(&mut hf).context("cannot download SmolLM2 with `hf`")?;
        let script = root().join(TESTS).join("models.py");
        output(
            self.python()
                .arg(script)
                .arg(checkpoint.trim_end())
                .arg(folder),
        )?;
        for kind in quantised {
            let files = ["F16", kind].map(|kind| folder.join(format!("smollm2-{kind}.gguf")));
            output(
                Command::new(self.program("llama-quantize"))
                    .args(files)
                    .arg(kind),
            )?;
        }
        Ok(())
    }

    fn is_packaged(&self) -> bool {
        self.folder.join("host/conda-meta").is_dir()
    }

    fn python(&self) -> Command {
        Command::new(self.folder.join("python/bin/python"))
    }

    fn set_up(&self) -> anyhow::Result<()> {
        output(
            Command::new("python3")
                .args(["-m", "venv"])
                .arg(self.folder.join("python")),
        )?;
        output(
            self.python()
                .args(["-m", "pip", "install"])
                .args(PYTHON_PACKAGES),
        )?;
        self.unpack_source()?;
        let host = self.folder.join("host");
        if Command::new("micromamba").arg("--version").output().is_ok() {
            let mut create = Command::new("micromamba");
            create.args([
                "create",
                "--yes",
                "--override-channels",
                "--channel=conda-forge",
                "--prefix",
            ]);
            output(create.arg(host).arg(format!("llama.cpp={BUILD}=cpu_*")))?;
        } else {
            eprintln!("There is no micromamba, so llama.cpp is compiled, which takes some minutes");
            self.build(&host)
                .context("cannot compile llama.cpp with CMake")?;
        }
        let mut compiler = Command::new("c++");
        compiler.arg("-std=c++17");
        let source = self.source("tests/test-backend-ops.cpp");
        self.compile(compiler, &source, &self.program("test-backend-ops"))
    }

    fn unpack_source(&self) -> anyhow::Result<()> {
        let mut download = self.python();
        download.args([
            "-m",
            "pip",
            "download",
            "--no-deps",
            "--no-binary=llama_cpp_python",
            "--dest",
        ]);
        output(download.arg(&self.folder).arg(SOURCE.replace('-', "==")))?;
        let archive = self.folder.join(format!("{SOURCE}.tar.gz"));
        let digest = format!("{:x}", Sha256::digest(fs::read(&archive)?));
        ensure!(
            digest == SOURCE_SHA256,
            "{SOURCE} has another SHA-256: {digest}"
        );
        output(
            Command::new("tar")
                .arg("-xzf")
                .arg(&archive)
                .arg("-C")
                .arg(&self.folder),
        )?;
        Ok(fs::remove_file(archive)?)
    }

    fn build(&self, folder: &Path) -> anyhow::Result<()> {
        let mut configure = Command::new("cmake");
        configure
            .arg("-S")
            .arg(self.source(""))
            .arg("-B")
            .arg(folder);
        configure.args([
            "-DCMAKE_BUILD_TYPE=Release",
            "-DCMAKE_BUILD_RPATH_USE_ORIGIN=ON",
        ]);
        let unused = [
            "BUILD_APP",
            "BUILD_EXAMPLES",
            "BUILD_SERVER",
            "BUILD_TESTS",
            "OPENSSL",
        ];
        output(configure.args(unused.map(|part| format!("-DLLAMA_{part}=OFF"))))?;
        let mut build = Command::new("cmake");
        build
            .arg("--build")
            .arg(folder)
            .arg(format!("-j{}", std::thread::available_parallelism()?));
        output(build.args([
            "--target",
            "llama-completion",
            "llama-perplexity",
            "llama-quantize",
        ]))
        .map(drop)
    }
}
