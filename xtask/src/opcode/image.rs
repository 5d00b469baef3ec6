//! The shipped library as assembly: loaded, relocated, and with trampolines patched in.

use std::collections::BTreeMap;
use std::fmt::Write;

use anyhow::Context;
use heterovdiff_opcode::WRAPPED_IMPORTS;
use object::{Object, ObjectSegment};

use super::call::is_modelled;
use super::fault::Fault;
use super::trampoline::expand;
use crate::audit::ENTRY;
use crate::disassembly::{Function, Library, Packet};

/// QEMU translates a page anew after each write to it, so code and data must not share one.
const QEMU_PAGE: u64 = 1 << 16;

pub fn assembly(library: &Library, fault: Option<Fault>) -> anyhow::Result<String> {
    let mut words = BTreeMap::new();
    for relocation in library.relocations()? {
        let base = relocation.symbol.as_deref().unwrap_or("image");
        let is_wrapped = WRAPPED_IMPORTS.contains(&base);
        let prefix = if is_wrapped { "opcode_" } else { "" };
        let word = format!(".word {prefix}{base}+{}", relocation.addend);
        words.insert(relocation.address, word);
    }

    let mut source = String::from(include_str!("trap.s"));
    for function in &library.functions {
        for packet in moved_packets(function) {
            let address = packet.address;
            words.insert(address, format!("jump moved_{address:x}"));
            writeln!(source, "moved_{address:x}:")?;
            let planted = fault.map(|fault| fault.plant(packet));
            for packet in planted.as_deref().unwrap_or(std::slice::from_ref(packet)) {
                let place = || format!("cannot move {} at {address:#x}", function.name);
                writeln!(source, "{}", expand(packet).with_context(place)?.join("\n"))?;
            }
            writeln!(source, "jump image+{}", packet.span().end)?;
        }
    }

    let entry = library.functions.iter().find(|found| found.name == ENTRY);
    let entry = entry.context("the library has no entry")?.address;
    writeln!(source, ".globl {ENTRY}\n{ENTRY}: jump image+{entry}")?;
    write_segments(library, &words, &mut source)?;
    Ok(source)
}

/// Those with a modelled instruction, and those that could overwrite a qfloat.
fn moved_packets(function: &Function) -> impl Iterator<Item = &Packet> {
    let has_float = function.has_float_hvx();
    function.packets.iter().filter(move |packet| {
        let mut instructions = packet.instructions.iter();
        instructions
            .any(|found| is_modelled(found) || has_float && !found.vector_writes().is_empty())
    })
}

fn write_segments(
    library: &Library,
    replaced: &BTreeMap<u32, String>,
    source: &mut String,
) -> anyhow::Result<()> {
    let elf = library.elf();
    let data = elf.segments().last();
    let data = data.context("the library has no segment")?;
    let padding = data.address().wrapping_neg() % QEMU_PAGE;
    writeln!(source, ".section .image,\"awx\"\n.balign {QEMU_PAGE}")?;
    writeln!(source, ".space {padding}\nimage:")?;
    for segment in elf.segments() {
        writeln!(source, ".org image+{}", segment.address())?;
        let addresses = (segment.address() as u32..).step_by(4);
        for (address, bytes) in addresses.zip(segment.data()?.chunks(4)) {
            let word = bytes
                .iter()
                .rev()
                .fold(0, |word, &byte| word << 8 | u32::from(byte));
            match replaced.get(&address) {
                Some(line) => writeln!(source, "{line}")?,
                None => writeln!(source, ".word {word}")?,
            }
        }
    }
    let end = data.address() + data.size().next_multiple_of(4);
    Ok(writeln!(source, ".org image+{end}")?)
}
