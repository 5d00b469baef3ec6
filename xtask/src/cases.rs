//! Files and commands as Wan's users bring them, from the folder that `HETEROVDIFF_CASES` names.

use std::{env, path::Path, process::Command};

/// The folder's `run` names each case that fails, and then fails itself.
pub fn check(command: &Path) -> anyhow::Result<()> {
    let Some(folder) = env::var_os("HETEROVDIFF_CASES") else {
        println!("HETEROVDIFF_CASES names no folder, so there are no cases");
        return Ok(());
    };
    let run = Path::new(&folder).join("run");
    crate::execute(Command::new("python3").arg(run).arg(command))
}
