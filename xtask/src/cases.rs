//! Files and commands as Wan's users bring them, from the folder that `HETEROVDIFF_CASES` names.

use std::{env, path::Path, process::Command};

use anyhow::{Context, ensure};

/// The cases that the command handles. The others need samplers or formats that it lacks.
const HANDLED: [&str; 1] = ["resume_after_edit"];

/// The folder's `run` prints a line for each case that fails, and then the totals.
pub fn check(command: &Path) -> anyhow::Result<()> {
    let Some(folder) = env::var_os("HETEROVDIFF_CASES") else {
        println!("HETEROVDIFF_CASES names no folder, so there are no cases");
        return Ok(());
    };
    let folder = Path::new(&folder);
    let mut run = Command::new("python3");
    let output = run.arg(folder.join("run")).arg(command).output();
    let printed = String::from_utf8(output.context("cannot run python3")?.stdout)?;
    let totals = printed
        .lines()
        .last()
        .filter(|line| line.contains(" passed, "));
    println!(
        "cases: {}",
        totals.context("the cases did not run to their end")?
    );
    for name in HANDLED {
        ensure!(folder.join(name).is_dir(), "there is no case {name}");
        let prefix = format!("{name}: ");
        let fault = printed.lines().find(|line| line.starts_with(&prefix));
        ensure!(fault.is_none(), "{}", fault.unwrap_or_default());
    }
    Ok(())
}
