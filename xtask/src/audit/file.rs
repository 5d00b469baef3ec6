//! What the DSP's loader demands of the file, and what we demand besides.

use object::{Object, ObjectSymbol};

use super::{ENTRY, Findings, Rule, loader};
use crate::disassembly::Library;

const IMPORTS: &str = "linker/imports.txt";

pub fn check(library: &Library, findings: &mut Findings) -> anyhow::Result<()> {
    let file = library.elf();
    for (rule, outcome) in [
        (Rule::Header, loader::header(&file)),
        (Rule::Segments, loader::segments(&file)),
        (Rule::Relocations, loader::relocations(&file)),
        (Rule::Imports, loader::weak_imports(&file).map(drop)),
    ] {
        outcome.unwrap_or_else(|fault| findings.add(rule, fault));
    }
    let marked = loader::version(&file);
    if marked != library.arch as u32 {
        findings.add(Rule::Header, format!("it is marked as v{marked}"));
    }

    let imports = std::fs::read_to_string(crate::root().join(IMPORTS))?;
    let mut exports = Vec::new();
    for symbol in file.dynamic_symbols() {
        let name = symbol.name()?;
        if !symbol.is_undefined() {
            exports.push(name);
        } else if !imports.lines().any(|allowed| allowed == name) {
            findings.add(Rule::Imports, format!("{name} is not in {IMPORTS}"));
        }
    }
    if exports != [ENTRY] {
        findings.add(Rule::Exports, format!("it exports {exports:?}"));
    }
    Ok(())
}
