//! Makes the bindings from the headers of the user's own ggml, whose interface changes between versions.

fn main() -> std::process::ExitCode {
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(feature = "plugin")]
    if let Err(error) = plugin::bind() {
        eprintln!("{error}");
        return std::process::ExitCode::FAILURE;
    }
    std::process::ExitCode::SUCCESS
}

#[cfg(feature = "plugin")]
mod plugin {
    use std::path::{Path, PathBuf};
    use std::{env, fs};

    type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

    pub fn bind() -> Result<()> {
        let tree = folder_with("GGML_DIR", "src/ggml-backend-impl.h")?;
        let libraries = folder_with("GGML_LIB_DIR", "libggml-base.so")?;
        let version = variable("GGML_VERSION").map_or_else(|| version_of(&tree), Ok)?;
        println!("cargo::rustc-env=GGML_VERSION={version}");
        println!("cargo::rustc-link-search=native={}", libraries.display());
        println!("cargo::rustc-link-lib=dylib=ggml-base");

        let includes = ["include", "src"].map(|part| format!("-I{}", tree.join(part).display()));
        let both = "#include <ggml-impl.h>\n#include <ggml-backend-impl.h>";
        bindgen::builder()
            .header_contents("plugin.h", both)
            .clang_args(includes)
            // Arm's intrinsics are not needed, and parse only with the libclang that they came with.
            .clang_arg("-U__ARM_NEON")
            .allowlist_item("(ggml|GGML)_.*")
            .prepend_enum_name(false)
            .derive_default(true)
            .generate_comments(false)
            .layout_tests(false)
            .parse_callbacks(Box::new(bindgen::CargoCallbacks::new()))
            .generate()?
            .write_to_file(Path::new(&env::var("OUT_DIR")?).join("ggml.rs"))?;
        Ok(())
    }

    fn variable(name: &str) -> Option<String> {
        println!("cargo::rerun-if-env-changed={name}");
        env::var(name).ok()
    }

    /// The folder that the variable `name` gives, which must hold `file`.
    fn folder_with(name: &str, file: &str) -> Result<PathBuf> {
        let folder = PathBuf::from(variable(name).unwrap_or_default());
        if folder.is_absolute() && folder.join(file).is_file() {
            return Ok(folder);
        }
        let rule = format!("{name} must be the absolute path of the folder that holds {file}");
        Err(format!("{rule}, and is `{}`: see docs/ggml.md", folder.display()).into())
    }

    /// What `ggml_version` returns in a build of `tree`.
    fn version_of(tree: &Path) -> Result<String> {
        let path = tree.join("CMakeLists.txt");
        println!("cargo::rerun-if-changed={}", path.display());
        let text = fs::read_to_string(&path).unwrap_or_default();
        let number = |part: &str| {
            let (_, rest) = text.split_once(&format!("set(GGML_VERSION_{part} "))?;
            Some(rest.split_once(')')?.0)
        };
        let numbers: Option<Vec<&str>> = ["MAJOR", "MINOR", "PATCH"]
            .map(number)
            .into_iter()
            .collect();
        let unknown = || format!("{} gives no version: set GGML_VERSION", path.display());
        Ok(numbers.ok_or_else(unknown)?.join("."))
    }
}
