//! A DSP library as functions, packets and instructions.

mod flow;
pub mod hmx;
mod instruction;
mod listing;

use std::fmt;
use std::ops::Range;
use std::path::Path;

use anyhow::Context;
use object::read::elf::ElfFile32;
use object::{LittleEndian, Object, ObjectSegment, ObjectSymbol, SymbolKind};

pub use self::instruction::{Instruction, Transfer, UNKNOWN, Vector, number, unit_packet};
use crate::dsp::Arch;

pub type Elf<'a> = ElfFile32<'a, LittleEndian>;

pub struct Library {
    pub arch: Arch,
    bytes: Vec<u8>,
    /// In order of address. Together they hold every packet of `.text`.
    pub functions: Vec<Function>,
}

pub struct Function {
    /// Demangled, without the hash.
    pub name: String,
    pub address: u32,
    pub packets: Vec<Packet>,
}

#[derive(Clone, Debug, Default)]
pub struct Packet {
    pub address: u32,
    /// Its length in words, constant extenders included.
    pub words: u32,
    /// Without the constant extenders.
    pub instructions: Vec<Instruction>,
    /// Whether it ends hardware loop 0, and loop 1.
    pub ends_loop: [bool; 2],
    /// The packets of the same function that can run next, by index.
    pub successors: Vec<usize>,
}

/// A word that the loader fills in.
pub struct Relocation {
    pub address: u32,
    pub symbol: Option<String>,
    pub addend: u32,
}

impl Library {
    /// Disassembles the file at `path`, which was built for `arch`.
    pub fn read(path: &Path, arch: Arch) -> anyhow::Result<Self> {
        let name = path.display();
        let bytes = std::fs::read(path).with_context(|| format!("cannot read {name}"))?;
        let elf = Elf::parse(&*bytes).with_context(|| format!("{name} is no 32-bit ELF file"))?;
        let functions = group(&elf, listing::packets(&elf, arch)?)?;
        let mut library = Self {
            arch,
            bytes,
            functions,
        };
        library.link_packets();
        Ok(library)
    }

    pub fn elf(&self) -> Elf<'_> {
        Elf::parse(&*self.bytes).expect("`read` parsed the same bytes")
    }

    /// The index of the function that starts at `address`.
    pub fn function_at(&self, address: u32) -> Option<usize> {
        self.functions
            .binary_search_by_key(&address, |function| function.address)
            .ok()
    }

    /// The word that is loaded at `address`, before relocation.
    pub fn word_at(&self, address: u32) -> Option<u32> {
        let elf = self.elf();
        let mut segments = elf.segments();
        let bytes = segments.find_map(|segment| segment.data_range(address.into(), 4).ok()?)?;
        Some(u32::from_le_bytes(bytes.try_into().ok()?))
    }

    pub fn relocations(&self) -> anyhow::Result<Vec<Relocation>> {
        let elf = self.elf();
        let all = elf.dynamic_relocations().into_iter().flatten();
        all.map(|(address, relocation)| {
            let symbol = match relocation.target() {
                object::RelocationTarget::Symbol(index) => {
                    let symbol = elf.dynamic_symbols().find(|symbol| symbol.index() == index);
                    let symbol = symbol.context("a relocation names no symbol")?;
                    Some(symbol.name()?.into())
                }
                _ => None,
            };
            Ok(Relocation {
                address: address as u32,
                symbol,
                addend: relocation.addend() as u32,
            })
        })
        .collect()
    }
}

impl Function {
    /// The index of the packet that starts at `address`.
    pub fn packet_at(&self, address: u32) -> Option<usize> {
        self.packets
            .binary_search_by_key(&address, |packet| packet.address)
            .ok()
    }

    /// Every transfer of control, with its packet's index.
    pub fn transfers(&self) -> impl Iterator<Item = (usize, Transfer)> {
        let packets = self.packets.iter().enumerate();
        packets.flat_map(|(index, packet)| packet.transfers().map(move |found| (index, found)))
    }

    pub fn instructions(&self) -> impl Iterator<Item = (&Packet, &Instruction)> {
        let packets = self.packets.iter();
        packets.flat_map(|packet| packet.instructions.iter().map(move |found| (packet, found)))
    }

    pub fn has_float_hvx(&self) -> bool {
        self.instructions().any(|(_, found)| found.is_float_hvx())
    }
}

impl Packet {
    pub fn span(&self) -> Range<u32> {
        self.address..self.address + 4 * self.words
    }

    pub fn transfers(&self) -> impl Iterator<Item = Transfer> {
        self.instructions.iter().filter_map(Instruction::transfer)
    }

    /// The addresses that it forms from the program counter.
    pub fn pc_relative_addresses(&self) -> impl Iterator<Item = u32> {
        let offsets = self.instructions.iter().filter_map(Instruction::pc_offset);
        offsets.map(|offset| self.address.wrapping_add(offset))
    }
}

impl fmt::Display for Packet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let texts: Vec<_> = self.instructions.iter().map(|one| &*one.text).collect();
        write!(f, "{{ {} }}", texts.join("; "))
    }
}

fn group(elf: &Elf, packets: Vec<Packet>) -> anyhow::Result<Vec<Function>> {
    let mut functions = Vec::new();
    for symbol in elf.symbols() {
        if symbol.kind() == SymbolKind::Text && symbol.is_definition() {
            functions.push(Function {
                name: format!("{:#}", rustc_demangle::demangle(symbol.name()?)),
                address: symbol.address() as u32,
                packets: Vec::new(),
            });
        }
    }
    functions.sort_by_key(|function| function.address);
    functions.dedup_by_key(|function| function.address);
    for packet in packets {
        let after = functions.partition_point(|function| function.address <= packet.address);
        let owner = functions[..after].last_mut();
        let owner = owner.context("the library has no symbol table")?;
        owner.packets.push(packet);
    }
    Ok(functions)
}
