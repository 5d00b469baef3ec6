//! One packet, moved out of line so that the instruction model can carry out what QEMU cannot.
//!
//! A packet reads all its operands before it writes any, and the trampoline keeps that order:
//!
//! 1. `opcode_trap` saves the registers in the thread's frame, and runs the modelled instructions
//!    on them into the frame's results.
//! 2. QEMU runs the rest of the packet.
//! 3. The results are loaded into their registers, on every way out.

use std::mem::offset_of;

use anyhow::{Context, bail};
use heterovdiff_opcode::Frame;

use super::call::{calls, is_modelled};
use crate::disassembly::{Instruction, Packet, Transfer};

const SAVED: usize = offset_of!(Frame, vectors);
const RESULTS: usize = offset_of!(Frame, vector_results);
const PREDICATES: usize = offset_of!(Frame, predicate_results);

/// The link register is never an operand, so it serves as scratch.
const SAVE_SCRATCH: &str = "memw(r29+#-4) = r31";
const RESTORE_SCRATCH: &str = "r31 = memw(r29+#-4)";

/// Assembly that does what `packet` does and falls through, unless it branches.
pub fn expand(packet: &Packet) -> anyhow::Result<Vec<String>> {
    let (modelled, mut native): (Vec<_>, Vec<_>) =
        packet.instructions.iter().cloned().partition(is_modelled);
    let named = Vec::from_iter(packet.instructions.iter().flat_map(|one| one.named('v')));
    let spare = (0..32).rfind(|number| !named.contains(number));
    let spare = spare.context("the packet names every vector register")?;

    let mut lines = vec![SAVE_SCRATCH.to_owned()];
    let calls = calls(&modelled, &native)?;
    if !calls.is_empty() {
        lines.extend(["call opcode_trap".into(), format!(".word {}", calls.len())]);
        let words: &[u32] = bytemuck::cast_slice(&calls);
        lines.extend(words.iter().map(|word| format!(".word {word}")));
    }
    // Any other write to a register ends the life of the qfloat in it.
    for vector in native.iter().flat_map(Instruction::vector_writes) {
        for register in vector.registers().filter(|_| vector.suffix != "tmp") {
            let flag = offset_of!(Frame, holds_qfloat) + usize::from(register);
            lines.extend(point_at(flag));
            lines.push("memb(r31+#0) = #0".into());
        }
    }
    lines.extend(feed_new_value_store(&modelled, &mut native, spare));
    lines.push(RESTORE_SCRATCH.into());

    let commit = commit(&modelled, spare);
    let mut exits = Vec::new();
    let mut rest = Vec::new();
    for (index, instruction) in native.iter().enumerate() {
        let label = format!("{}f", index + 1);
        let (text, exit) = relocate(instruction, packet, &label, &commit)?;
        rest.push(text);
        if !exit.is_empty() {
            exits.push(format!("{}:", index + 1));
            exits.extend(exit);
        }
    }
    if !rest.is_empty() {
        let order = memory_order(&native);
        lines.push(format!("{{ {} }}{order}", rest.join("; ")));
    }
    lines.extend(commit);
    match packet.ends_loop {
        [false, false] => {}
        [true, false] => lines.push("{ nop; nop }:endloop0".into()),
        [false, true] => lines.push("{ nop; nop; nop }:endloop1".into()),
        [true, true] => lines.push("{ nop; nop; nop }:endloop0:endloop1".into()),
    }
    if !exits.is_empty() {
        lines.push("jump 9f".into());
        lines.extend(exits);
        lines.push("9:".into());
    }
    Ok(lines)
}

/// A load that follows a store in its packet sees it, and the assembler must keep it so.
fn memory_order(native: &[Instruction]) -> &'static str {
    let actions = || native.iter().map(Instruction::action);
    let store = actions().position(|action| action.starts_with("mem"));
    let load = actions().rposition(|action| action.contains("= mem"));
    match store.zip(load) {
        Some((store, load)) if store < load => ":mem_noshuf",
        _ => "",
    }
}

/// A `.new` store of a modelled result takes it from the `spare` register instead.
fn feed_new_value_store(
    modelled: &[Instruction],
    native: &mut [Instruction],
    spare: u8,
) -> Vec<String> {
    let results = modelled.iter().flat_map(Instruction::vector_writes);
    for register in results.flat_map(|vector| vector.registers()) {
        let operand = format!("= v{register}.new");
        if let Some(store) = native.iter_mut().find(|one| one.text.ends_with(&operand)) {
            store.text = store.text.replace(&operand, &format!("= v{spare}"));
            return load(spare, RESULTS, register);
        }
    }
    Vec::new()
}

/// Loads the modelled instructions' results, and gives the `spare` register its value back.
fn commit(modelled: &[Instruction], spare: u8) -> Vec<String> {
    let mut lines = Vec::new();
    for instruction in modelled {
        let written = instruction.vector_writes();
        for register in written.iter().flat_map(|vector| vector.registers()) {
            lines.extend(load(register, RESULTS, register));
        }
        for predicate in instruction.named('q') {
            lines.extend(load(spare, PREDICATES, predicate));
            lines.push("r31 = #-1".into());
            lines.push(format!("q{predicate} = vand(v{spare},r31)"));
        }
        for register in instruction.scalar_writes() {
            lines.extend(point_at(offset_of!(Frame, scalar_result)));
            lines.push(format!("r{register} = memw(r31+#0)"));
        }
    }
    if !lines.is_empty() {
        lines.insert(0, SAVE_SCRATCH.into());
        lines.extend(load(spare, SAVED, spare));
        lines.push(RESTORE_SCRATCH.into());
    }
    lines
}

/// `instruction` for its new place, and the code at `label` if it now goes there.
fn relocate(
    instruction: &Instruction,
    packet: &Packet,
    label: &str,
    commit: &[String],
) -> anyhow::Result<(String, Vec<String>)> {
    let text = &instruction.text;
    if let Some(offset) = instruction.pc_offset() {
        let register = instruction.named('r')[0];
        let address = packet.address.wrapping_add(offset);
        return Ok((format!("r{register} = ##image+{address}"), Vec::new()));
    }
    let action = instruction.action();
    let link = format!("r31 = ##image+{}", packet.span().end);
    let jump = |target: u32| format!("jump image+{target}");
    let is_overwritten = |register| {
        let mut others = packet.instructions.iter();
        others.any(|other| other.scalar_writes().contains(&register))
    };
    let leave = match instruction.transfer() {
        Some(Transfer::Loop(_, start)) => {
            let (head, tail) = text.split_once('(').context("no operands")?;
            let (_, count) = tail.split_once(',').context("no trip count")?;
            return Ok((format!("{head}({label},{count}"), vec![jump(start)]));
        }
        Some(Transfer::Jump(target)) => vec![jump(target)],
        Some(Transfer::Call(target)) => vec![link, jump(target)],
        None => return Ok((text.clone(), Vec::new())),
        Some(_) if commit.is_empty() => return Ok((text.clone(), Vec::new())),
        Some(Transfer::IndirectJump(register) | Transfer::IndirectCall(register))
            if is_overwritten(register) =>
        {
            bail!("the packet overwrites the register that it jumps through")
        }
        Some(Transfer::IndirectJump(register)) => vec![format!("jumpr r{register}")],
        Some(Transfer::IndirectCall(register)) => vec![link, format!("jumpr r{register}")],
        Some(Transfer::Return) if action.contains("dealloc") => vec!["dealloc_return".into()],
        Some(Transfer::Return) => vec!["jumpr r31".into()],
    };
    let condition = text.strip_suffix(action).unwrap_or("");
    let hint = if condition.is_empty() { "" } else { ":nt" };
    let text = format!("{condition}jump{hint} {label}");
    Ok((text, [commit, &leave].concat()))
}

fn point_at(offset: usize) -> [String; 2] {
    ["r31 = gp".into(), format!("r31 = add(r31,#{offset})")]
}

/// Loads `register` with vector `index` of the frame's `array`.
fn load(register: u8, array: usize, index: u8) -> Vec<String> {
    let mut lines = point_at(array + 128 * usize::from(index)).to_vec();
    lines.push(format!("v{register} = vmem(r31+#0)"));
    lines
}
