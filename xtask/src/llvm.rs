//! LLVM's own programs, which know V79 from release 22 on.

use std::process::{Command, Stdio};

use anyhow::{Context, ensure};

use crate::dsp::Arch;

/// The program `name`, under Debian's versioned name or its plain one.
pub fn tool(name: &str) -> anyhow::Result<Command> {
    let runs = |program: &String| {
        let mut probe = Command::new(program);
        probe.arg("--version").stdout(Stdio::null());
        probe.status().is_ok()
    };
    let program = [format!("{name}-22"), name.into()].into_iter().find(runs);
    let missing =
        || format!("{name} is not installed: install LLVM 22 (Debian: llvm-22, clang-22)");
    Ok(Command::new(program.with_context(missing)?))
}

/// What `command` prints. A failure is an error that holds its complaints.
pub fn output(command: &mut Command) -> anyhow::Result<String> {
    let output = command.output()?;
    ensure!(
        output.status.success(),
        "{} failed: {}",
        command.get_program().display(),
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(String::from_utf8(output.stdout)?)
}

/// Assembles `source` into an object file beside it.
pub fn assemble(source: &std::path::Path, arch: Arch) -> anyhow::Result<std::path::PathBuf> {
    let object = source.with_extension("o");
    output(
        tool("llvm-mc")?
            .args(["--triple=hexagon", "--filetype=obj", "--no-warn"])
            .arg(format!("--mcpu=hexagon{arch}"))
            .arg(format!(
                "--mattr=+hvx{arch},+hvx-length128b,+hvx-qfloat,+hvx-ieee-fp"
            ))
            .arg(source)
            .arg("-o")
            .arg(&object),
    )?;
    Ok(object)
}
