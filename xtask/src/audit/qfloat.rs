//! From V79 on, a qfloat register has bits that a store or a copy drops, and LLVM 22 does not know.
//!
//! So on every path, what a qfloat instruction wrote may be read only as qfloat, and what is read as
//! qfloat must come straight from a qfloat instruction. A call leaves no register intact.

use super::{Findings, Rule};
use crate::disassembly::{Function, Instruction, Library, Packet, Transfer};

/// What each vector register may hold, a bit for each register.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Contents {
    qfloat: u32,
    plain: u32,
}

impl Contents {
    const ALL_PLAIN: Self = Self {
        qfloat: 0,
        plain: u32::MAX,
    };

    fn or(self, other: Self) -> Self {
        Self {
            qfloat: self.qfloat | other.qfloat,
            plain: self.plain | other.plain,
        }
    }

    fn write(&mut self, registers: u32, is_qfloat: bool, is_certain: bool) {
        let (gains, loses) = if is_qfloat {
            (&mut self.qfloat, &mut self.plain)
        } else {
            (&mut self.plain, &mut self.qfloat)
        };
        *gains |= registers;
        if is_certain {
            *loses &= !registers;
        }
    }

    /// After the packet's writes whose suffix is `chosen`.
    fn after(mut self, packet: &Packet, chosen: impl Fn(&str) -> bool) -> Self {
        for instruction in &packet.instructions {
            for vector in instruction.vector_writes() {
                if chosen(vector.suffix) {
                    let is_certain = !instruction.is_conditional();
                    self.write(mask(vector.registers()), vector.is_qfloat(), is_certain);
                }
            }
        }
        self
    }
}

pub fn check(library: &Library, findings: &mut Findings) {
    for function in &library.functions {
        if function.has_float_hvx() {
            for (packet, before) in function.packets.iter().zip(contents(function)) {
                check_reads(function, packet, before, findings);
            }
        }
    }
}

/// What the registers may hold before each packet.
fn contents(function: &Function) -> Vec<Contents> {
    let mut before = vec![Contents::default(); function.packets.len()];
    before[0] = Contents::ALL_PLAIN;
    let mut pending = vec![0];
    while let Some(index) = pending.pop() {
        let packet = &function.packets[index];
        let mut after = before[index].after(packet, |suffix| suffix != "tmp");
        for instruction in &packet.instructions {
            if let Some(Transfer::Call(_) | Transfer::IndirectCall(_)) = instruction.transfer() {
                after.write(u32::MAX, false, !instruction.is_conditional());
            }
        }
        for &next in &packet.successors {
            let merged = before[next].or(after);
            if merged != before[next] {
                before[next] = merged;
                pending.push(next);
            }
        }
    }
    before
}

fn check_reads(function: &Function, packet: &Packet, before: Contents, findings: &mut Findings) {
    let forwarded = before.after(packet, |suffix| matches!(suffix, "cur" | "tmp"));
    let written = before.after(packet, |_| true);
    for instruction in packet.instructions.iter().filter(|one| !is_zeroing(one)) {
        for vector in instruction.vector_reads() {
            let seen = match vector.suffix {
                "new" => written,
                _ => forwarded,
            };
            let (wrong, fault) = if vector.is_qfloat() {
                (seen.plain, "reads a qfloat that was loaded or copied")
            } else {
                (seen.qfloat, "stores, copies or alters a qfloat")
            };
            if wrong & mask(vector.registers()) != 0 {
                let message = format!("`{instruction}` {fault}");
                findings.add_at(Rule::Qfloat, function, packet, message);
            }
        }
    }
}

/// The compiler clears a register by combining it with itself, whatever it holds.
fn is_zeroing(instruction: &Instruction) -> bool {
    let forms = ["V = vxor(V,V)", "W.w = vsub(W.w,W.w)"];
    forms.contains(&instruction.form().as_str())
        && matches!(instruction.vector_reads()[..], [first, second] if first == second)
}

fn mask(registers: impl Iterator<Item = u8>) -> u32 {
    registers.fold(0, |mask, register| mask | 1 << register)
}
