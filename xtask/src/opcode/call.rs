//! From an instruction's text to what the instruction model needs to carry it out.

use anyhow::{Context, ensure};
use bytemuck::Zeroable;
use heterovdiff_opcode::{Call, Operand};
use hvx_hmx_sys::raw::OPERATIONS;

use crate::disassembly::{Instruction, Vector, number, unit_packet};

/// Whether Debian's QEMU lacks `instruction`.
pub fn is_modelled(instruction: &Instruction) -> bool {
    is_for_a_unit(instruction)
        || instruction.is_float_hvx()
        || instruction.is_hvx() && operation(instruction).is_some()
}

/// The calls for a packet's `modelled` instructions, beside its `native` ones.
pub fn calls(modelled: &[Instruction], native: &[Instruction]) -> anyhow::Result<Vec<Call>> {
    // QEMU's memory is coherent, so a release has nothing to do.
    if modelled.iter().all(|one| one.text.starts_with("release(")) {
        return Ok(Vec::new());
    }
    if modelled.iter().any(is_for_a_unit) {
        return Ok(vec![unit_call(modelled)?]);
    }
    let calls = modelled.iter().map(|found| vector_call(found, native));
    calls.collect()
}

fn is_for_a_unit(instruction: &Instruction) -> bool {
    let text = &instruction.text;
    instruction.is_hmx()
        || text.starts_with("dm")
        || text.starts_with("dccleaninva(")
        || text.contains("= dm") && !text.contains('(')
        || text.starts_with("release(")
}

fn unit_call(instructions: &[Instruction]) -> anyhow::Result<Call> {
    let unit = unit_packet(instructions)?;
    let reads = |found: &Instruction| found.named('r').split_off(found.scalar_writes().len());
    let registers = instructions.iter().flat_map(reads);
    let sources = registers.map(|register| operand(Operand::SCALAR, register));
    Ok(Call {
        operation: Call::FIRST_UNIT + unit as u32,
        sources: padded(sources.collect())?,
        results: Zeroable::zeroed(),
    })
}

fn vector_call(instruction: &Instruction, native: &[Instruction]) -> anyhow::Result<Call> {
    let unknown = || format!("the instruction model has no `{instruction}`");
    let mut sources = Vec::new();
    for vector in instruction.vector_reads() {
        for register in vector.registers() {
            let load = native.iter().find(|found| forwards(found, register));
            sources.push(match load {
                Some(load) => loaded(load, vector)?,
                None => operand(kind(vector), register),
            });
        }
    }
    let predicates = instruction.named('q').into_iter();
    let mut results: Vec<_> = predicates.map(|q| operand(Operand::PREDICATE, q)).collect();
    for vector in instruction.vector_writes() {
        results.extend(vector.registers().map(|v| operand(kind(vector), v)));
    }
    Ok(Call {
        operation: operation(instruction).with_context(unknown)? as u32,
        sources: padded(sources)?,
        results: padded(results)?,
    })
}

/// Finds the modelled operation by the rule that names intrinsics after their syntax:
/// `V.qf16 = vadd(V.hf,V.hf)` is `vqf16_vadd_vhfvhf`.
fn operation(instruction: &Instruction) -> Option<usize> {
    let form = instruction.form().to_lowercase();
    let (result, value) = form.split_once(" = ")?;
    let value = match value.split_once('(') {
        Some((mnemonic, operands)) => format!("{}_{operands}", mnemonic.replace('.', "_")),
        None => format!("equals_{value}"),
    };
    let name = format!("{result}_{value}").replace(":>>", "_rs");
    let name = name.replace(['.', ',', ')'], "");
    OPERATIONS.iter().position(|(known, _)| *known == name)
}

/// Whether `instruction` loads `register` for the rest of its own packet.
fn forwards(instruction: &Instruction, register: u8) -> bool {
    let mut written = instruction.vector_writes().into_iter();
    written.any(|vector| vector.low == register && matches!(vector.suffix, "cur" | "tmp"))
}

fn loaded(load: &Instruction, read: Vector) -> anyhow::Result<Operand> {
    ensure!(!read.is_qfloat(), "a qfloat is loaded from memory");
    ensure!(!load.is_conditional(), "a conditional load is forwarded");
    // The other form is `Rx++`, which loads from Rx itself.
    let offset = match load.text.split_once("+#") {
        Some((base, rest)) if !base.ends_with('+') => rest.split(')').next().and_then(number),
        _ => Some(0),
    };
    let offset = offset.context("an unreadable offset")? as i16;
    let base = *load.named('r').first().context("not a load")?;
    Ok(Operand {
        offset,
        ..operand(Operand::LOADED, base)
    })
}

fn kind(vector: Vector) -> u8 {
    if vector.is_qfloat() {
        Operand::QFLOAT
    } else {
        Operand::VECTOR
    }
}

fn operand(kind: u8, register: u8) -> Operand {
    Operand {
        kind,
        register,
        offset: 0,
    }
}

fn padded<const N: usize>(operands: Vec<Operand>) -> anyhow::Result<[Operand; N]> {
    let mut all = [Operand::zeroed(); N];
    let used = all.get_mut(..operands.len());
    used.context("too many operands")?
        .copy_from_slice(&operands);
    Ok(all)
}
