//! What a DSP's loader demands of a library file.
//!
//! `cargo xtask audit` compiles this file too, so it may use nothing else of this crate.

use anyhow::{Context, Result, ensure};
use object::read::elf::{ElfFile32, FileHeader, ProgramHeader};
use object::{LittleEndian as LE, Object, ObjectSymbol, RelocationFlags, elf};

/// The one function that the library exports.
pub const ENTRY: &str = "heterovdiff_skel_handle_invoke";
const PAGE: u32 = 4096;
/// `R_HEX_GLOB_DAT`, `R_HEX_JMP_SLOT` and `R_HEX_RELATIVE`: all that Qualcomm's own skels use.
const RELOCATIONS: [u32; 3] = [33, 34, 35];

type Elf<'a> = ElfFile32<'a, LE>;

/// Returns the Hexagon version that the file was built for.
pub fn check_layout(bytes: &[u8], dsp: Option<u32>) -> Result<u32> {
    let file = parse(bytes)?;
    header(&file)?;
    let built = version(&file);
    if let Some(dsp) = dsp {
        ensure!(
            built <= dsp,
            "the library is built for V{built}, and the DSP is a V{dsp}"
        );
    }
    segments(&file)?;
    relocations(&file)?;
    Ok(built)
}

/// Returns the number of imports. A weak one that the DSP lacks is named when the session starts.
pub fn check_symbols(bytes: &[u8]) -> Result<usize> {
    let file = parse(bytes)?;
    let mut symbols = file.dynamic_symbols();
    let has_entry = symbols.any(|symbol| !symbol.is_undefined() && symbol.name() == Ok(ENTRY));
    ensure!(has_entry, "the library does not export {ENTRY}");
    weak_imports(&file)
}

fn parse(bytes: &[u8]) -> Result<Elf<'_>> {
    let file = Elf::parse(bytes).ok();
    file.context("the file is not a whole 32-bit ELF file")
}

pub fn header(file: &Elf) -> Result<()> {
    let header = file.elf_header();
    ensure!(
        (header.e_machine(LE), header.e_type(LE)) == (elf::EM_HEXAGON, elf::ET_DYN),
        "the file is not a shared library for Hexagon"
    );
    Ok(())
}

/// The flags hold its decimal digits: 0x79 is V79.
pub fn version(file: &Elf) -> u32 {
    let flags = file.elf_header().e_flags(LE).0;
    (flags >> 4) * 10 + (flags & 0xF)
}

pub fn segments(file: &Elf) -> Result<()> {
    let mut loads = Vec::new();
    for segment in file.elf_program_headers() {
        let kind = segment.p_type(LE);
        ensure!(kind != elf::PT_TLS, "the DSP loads no thread-local storage");
        if kind == elf::PT_LOAD {
            let misalignment = (segment.p_offset(LE) | segment.p_vaddr(LE)) % PAGE;
            loads.push((segment.p_flags(LE), misalignment));
        }
    }
    ensure!(
        loads == [(elf::PF_R | elf::PF_X, 0), (elf::PF_R | elf::PF_W, 0)],
        "the DSP loads only two page-aligned segments, code then data, and the file's {} are not that",
        loads.len()
    );
    Ok(())
}

pub fn relocations(file: &Elf) -> Result<()> {
    for (address, relocation) in file.dynamic_relocations().into_iter().flatten() {
        let is_known = matches!(relocation.flags(), RelocationFlags::Elf { r_type } if RELOCATIONS.contains(&r_type.0));
        ensure!(
            is_known,
            "the relocation at {address:#x} is of a kind that the DSP may not know"
        );
        let is_writable = file.elf_program_headers().iter().any(|segment| {
            segment.p_flags(LE) & elf::PF_W == elf::PF_W
                && (address as u32).wrapping_sub(segment.p_vaddr(LE)) < segment.p_memsz(LE)
        });
        ensure!(is_writable, "the relocation at {address:#x} is read-only");
    }
    Ok(())
}

/// Counts the imports, which must all be weak.
pub fn weak_imports(file: &Elf) -> Result<usize> {
    let imports = || file.dynamic_symbols().filter(ObjectSymbol::is_undefined);
    let strong = imports().filter(|symbol| !symbol.is_weak());
    let strong: Vec<_> = strong.filter_map(|symbol| symbol.name().ok()).collect();
    ensure!(
        strong.is_empty(),
        "the library cannot load on a DSP that lacks {}",
        strong.join(", ")
    );
    Ok(imports().count())
}
