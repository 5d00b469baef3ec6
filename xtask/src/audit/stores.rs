//! LLVM 22 may put a vector store in one packet with a later scalar store to the same bytes. The
//! vector store then wins, whichever came first in the program.

use std::ops::Range;

use super::{Findings, Rule};
use crate::disassembly::{Instruction, Library, number};

/// A store's base register, and the bytes that it writes from there.
struct Store {
    base: u8,
    bytes: Range<i32>,
}

pub fn check(library: &Library, findings: &mut Findings) {
    for function in &library.functions {
        for packet in &function.packets {
            let stores: Vec<_> = packet.instructions.iter().filter_map(store).collect();
            if let [first, second] = &stores[..]
                && first.bytes.len().max(second.bytes.len()) == 128
                && first.base == second.base
                && first.bytes.start < second.bytes.end
                && second.bytes.start < first.bytes.end
            {
                let message = "a vector store and a scalar store overlap";
                findings.add_at(Rule::Stores, function, packet, message);
            }
        }
    }
}

fn store(instruction: &Instruction) -> Option<Store> {
    let (mnemonic, rest) = instruction.action().split_once('(')?;
    let (address, _) = rest.split_once(')')?;
    let (size, unit) = match mnemonic {
        "memb" => (1, 1),
        "memh" => (2, 1),
        "memw" => (4, 1),
        "memd" => (8, 1),
        "vmem" | "vmemu" => (128, 128),
        _ => return None,
    };
    let (base, step) = address.split_once('+')?;
    // `Rx++` stores at Rx itself.
    let offset = if step.starts_with('+') {
        0
    } else {
        number(step)? as i32 * unit
    };
    Some(Store {
        base: base.strip_prefix('r')?.parse().ok()?,
        bytes: offset..offset + size,
    })
}
