//! Packets from the words of `.text`, with `llvm-objdump` naming each instruction.

use std::collections::HashMap;

use anyhow::{Context, ensure};
use object::{Object, ObjectSection, ObjectSymbol};

use super::{Elf, Instruction, Packet, UNKNOWN, hmx};
use crate::dsp::Arch;
use crate::llvm;

pub fn packets(elf: &Elf, arch: Arch) -> anyhow::Result<Vec<Packet>> {
    let text = elf.section_by_name(".text").context("no .text section")?;
    let (words, _) = text.data()?.as_chunks::<4>();
    let words: Vec<u32> = words.iter().map(|&word| u32::from_le_bytes(word)).collect();

    // One word that LLVM does not know would hide its whole packet.
    let mut readable = elf.data().to_vec();
    let (offset, _) = text.file_range().context(".text is not in the file")?;
    let (slots, _) = readable[offset as usize..].as_chunks_mut::<4>();
    for (slot, &word) in slots.iter_mut().zip(&words) {
        if hmx::decode(word).is_some() {
            *slot = hmx::placeholder(word).to_le_bytes();
        }
    }
    let listing = disassemble(&readable, arch)?;
    let texts: HashMap<u32, &str> = listing.lines().filter_map(parse_line).collect();

    let mut packets = Vec::new();
    let mut packet = Packet::default();
    for (address, word) in (text.address() as u32..).step_by(4).zip(words) {
        // The linker aligns functions with zeros.
        if word == 0 && packet.words == 0 && !is_in_a_function(elf, address) {
            continue;
        }
        let parse_bits = word >> 14 & 3;
        if packet.words == 0 {
            packet.address = address;
        }
        if parse_bits == 0b10 && packet.words < 2 {
            packet.ends_loop[packet.words as usize] = true;
        }
        packet.words += 1;
        let line = hmx::decode(word)
            .unwrap_or_else(|| texts.get(&address).copied().unwrap_or(UNKNOWN).into());
        for text in line.split(';').map(str::trim) {
            if !text.starts_with("immext") {
                let text = text.into();
                packet.instructions.push(Instruction { word, text });
            }
        }
        if matches!(parse_bits, 0b00 | 0b11) {
            packets.push(std::mem::take(&mut packet));
        }
    }
    ensure!(packet.words == 0, ".text ends inside a packet");
    Ok(packets)
}

fn is_in_a_function(elf: &Elf, address: u32) -> bool {
    let mut symbols = elf.symbols();
    symbols.any(|symbol| u64::from(address).wrapping_sub(symbol.address()) < symbol.size())
}

fn disassemble(file: &[u8], arch: Arch) -> anyhow::Result<String> {
    let copy = tempfile::NamedTempFile::new()?;
    std::fs::write(&copy, file)?;
    let mut objdump = llvm::tool("llvm-objdump")?;
    objdump
        .args([
            "--disassemble",
            "--disassemble-zeroes",
            "--no-show-raw-insn",
        ])
        .arg(format!("--mcpu=hexagon{arch}"))
        // IEEE arithmetic is decoded so that the audit can name it.
        .arg(format!(
            "--mattr=+hvx{arch},+hvx-length128b,+hvx-qfloat,+hvx-ieee-fp"
        ))
        .arg(copy.path());
    llvm::output(&mut objdump)
}

/// The address and text of a line such as `  1fc: { jump 0x1cc <f+0x14> }  :endloop0`.
fn parse_line(line: &str) -> Option<(u32, &str)> {
    let (address, rest) = line.split_once(':')?;
    let address = u32::from_str_radix(address.trim_start(), 16).ok()?;
    let rest = rest.trim_start_matches([' ', '\t', '{']);
    let end = [" }", " <"].iter().filter_map(|end| rest.find(end)).min();
    Some((address, rest[..end.unwrap_or(rest.len())].trim_end()))
}
