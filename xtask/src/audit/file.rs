//! What the DSP's loader demands of the file.

use object::elf;
use object::read::elf::{FileHeader, ProgramHeader};
use object::{LittleEndian as LE, Object, ObjectSymbol};

use super::{ENTRY, Findings, Rule};
use crate::disassembly::Library;

const PAGE: u32 = 4096;
const IMPORTS: &str = "linker/imports.txt";
/// `R_HEX_GLOB_DAT`, `R_HEX_JMP_SLOT` and `R_HEX_RELATIVE`: all that Qualcomm's own skels use.
const RELOCATIONS: [u32; 3] = [33, 34, 35];

pub fn check(library: &Library, findings: &mut Findings) -> anyhow::Result<()> {
    header(library, findings);
    segments(library, findings);
    relocations(library, findings)?;
    symbols(library, findings)
}

fn header(library: &Library, findings: &mut Findings) {
    let file = library.elf();
    let header = file.elf_header();
    if header.e_type(LE) != elf::ET_DYN || header.e_machine(LE) != elf::EM_HEXAGON {
        findings.add(Rule::Header, "it is not a Hexagon shared object");
    }
    let marked = format!("v{:x}", header.e_flags(LE).0);
    if marked != library.arch.to_string() {
        findings.add(Rule::Header, format!("it is marked as {marked}"));
    }
}

fn segments(library: &Library, findings: &mut Findings) {
    let file = library.elf();
    let mut access = Vec::new();
    for segment in file.elf_program_headers() {
        if segment.p_type(LE) == elf::PT_TLS {
            findings.add(Rule::Segments, "it has thread-local storage");
        }
        if segment.p_type(LE) != elf::PT_LOAD {
            continue;
        }
        access.push(segment.p_flags(LE));
        let address = segment.p_vaddr(LE);
        if !(address | segment.p_offset(LE)).is_multiple_of(PAGE) {
            let message = format!("the segment at {address:#x} does not start on a page");
            findings.add(Rule::Segments, message);
        }
    }
    if access != [elf::PF_R | elf::PF_X, elf::PF_R | elf::PF_W] {
        let count = access.len();
        let message = format!("its {count} loadable segments are not one R+X and then one R+W");
        findings.add(Rule::Segments, message);
    }
}

fn relocations(library: &Library, findings: &mut Findings) -> anyhow::Result<()> {
    let file = library.elf();
    let is_writable = |address: u32| {
        file.elf_program_headers().iter().any(|segment| {
            segment.p_flags(LE) & elf::PF_W == elf::PF_W
                && address.wrapping_sub(segment.p_vaddr(LE)) < segment.p_memsz(LE)
        })
    };
    for relocation in library.relocations()? {
        let (address, kind) = (relocation.address, relocation.kind);
        if !RELOCATIONS.contains(&kind) {
            findings.add(Rule::Relocations, format!("type {kind} at {address:#x}"));
        }
        if !is_writable(address) {
            findings.add(Rule::Relocations, format!("{address:#x} is read-only"));
        }
    }
    Ok(())
}

fn symbols(library: &Library, findings: &mut Findings) -> anyhow::Result<()> {
    let imports = std::fs::read_to_string(crate::root().join(IMPORTS))?;
    let mut exports = Vec::new();
    for symbol in library.elf().dynamic_symbols() {
        let name = symbol.name()?;
        if !symbol.is_undefined() {
            exports.push(name.to_owned());
        } else if !imports.lines().any(|allowed| allowed == name) {
            findings.add(Rule::Imports, format!("{name} is not in {IMPORTS}"));
        } else if !symbol.is_weak() {
            findings.add(Rule::Imports, format!("{name} is not imported weakly"));
        }
    }
    if exports != [ENTRY] {
        findings.add(Rule::Exports, format!("it exports {exports:?}"));
    }
    Ok(())
}
