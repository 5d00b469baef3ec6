//! What a DSP's loader would find in a library file.

use anyhow::{Context, Result, ensure};
use object::read::elf::{ElfFile32, FileHeader, ProgramHeader};
use object::{LittleEndian, Object, ObjectSymbol, RelocationFlags, elf};

const ENTRY: &str = "heterovdiff_skel_handle_invoke";
const PAGE: u32 = 4096;
/// `R_HEX_GLOB_DAT`, `R_HEX_JMP_SLOT` and `R_HEX_RELATIVE`.
const RELOCATIONS: [u32; 3] = [33, 34, 35];

fn parse(bytes: &[u8]) -> Result<ElfFile32<'_, LittleEndian>> {
    ElfFile32::parse(bytes)
        .ok()
        .context("the file is not a whole 32-bit ELF file")
}

/// Returns the Hexagon version that the file was built for.
pub fn check_layout(bytes: &[u8], dsp: Option<u32>) -> Result<u32> {
    let (file, order) = (parse(bytes)?, LittleEndian);
    let header = file.elf_header();
    ensure!(
        (header.e_machine(order), header.e_type(order)) == (elf::EM_HEXAGON, elf::ET_DYN),
        "the file is not a shared library for Hexagon"
    );
    let flags = header.e_flags(order).0;
    let built = (flags >> 4 & 0xF) * 10 + (flags & 0xF);
    if let Some(dsp) = dsp {
        ensure!(
            built <= dsp,
            "the library is built for V{built}, and the DSP is a V{dsp}"
        );
    }
    let loads = file
        .elf_program_headers()
        .iter()
        .filter(|segment| segment.p_type(order) == elf::PT_LOAD);
    let found: Vec<_> = loads
        .map(|load| {
            (
                load.p_flags(order),
                (load.p_offset(order) | load.p_vaddr(order)) % PAGE,
            )
        })
        .collect();
    ensure!(
        found == [(elf::PF_R | elf::PF_X, 0), (elf::PF_R | elf::PF_W, 0)],
        "the DSP loads only two page-aligned segments, code then data, and the file's {} are not that",
        found.len()
    );
    for (address, relocation) in file.dynamic_relocations().into_iter().flatten() {
        let is_known = matches!(relocation.flags(), RelocationFlags::Elf { r_type } if RELOCATIONS.contains(&r_type.0));
        ensure!(
            is_known,
            "the relocation at {address:#x} is of a kind that the DSP may not know"
        );
    }
    Ok(built)
}

/// Returns the number of imports. A weak one that the DSP lacks is named when the session starts.
pub fn check_symbols(bytes: &[u8]) -> Result<usize> {
    let file = parse(bytes)?;
    let (imports, exports): (Vec<_>, Vec<_>) =
        file.dynamic_symbols().partition(ObjectSymbol::is_undefined);
    ensure!(
        exports.iter().any(|symbol| symbol.name() == Ok(ENTRY)),
        "the library does not export {ENTRY}"
    );
    let strong: Vec<_> = imports
        .iter()
        .filter(|symbol| !symbol.is_weak())
        .filter_map(|symbol| symbol.name().ok())
        .collect();
    ensure!(
        strong.is_empty(),
        "the library cannot load on a DSP that lacks {}",
        strong.join(", ")
    );
    Ok(imports.len())
}
