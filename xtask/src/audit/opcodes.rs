//! Only instructions that the hardware has, and HMX words in legal packets.

use super::{Findings, Rule};
use crate::disassembly::{Function, Instruction, Library, Packet, UNKNOWN, hmx, unit_packet};

/// The float HVX without a qfloat result that every version has. V79 dropped the rest, which then
/// returns zeros without a fault.
const FLOAT_FORMS: [&str; 11] = [
    "V.sf = V.qf32",
    "V.hf = V.qf16",
    "V.hf = W.qf32",
    "V.hf = vmax(V.hf,V.hf)",
    "V.hf = vmin(V.hf,V.hf)",
    "V.sf = vmax(V.sf,V.sf)",
    "V.sf = vmin(V.sf,V.sf)",
    "V.h = V.hf",
    "V.hf = V.h",
    "V.w = V.sf",
    "V.sf = V.w",
];

pub fn check(library: &Library, findings: &mut Findings) {
    for function in &library.functions {
        for (packet, instruction) in function.instructions() {
            let word = instruction.word;
            if instruction.text == UNKNOWN {
                let rule = if hmx::resembles(word) {
                    Rule::HmxWords
                } else {
                    Rule::KnownOpcodes
                };
                let message = format!("{} has no word {word:#010x}", library.arch);
                findings.add_at(rule, function, packet, message);
            } else if instruction.is_float_hvx() && !is_on_every_version(instruction) {
                findings.add_at(Rule::NoIeee, function, packet, format!("`{instruction}`"));
            }
        }
        for packet in &function.packets {
            check_hmx_packet(function, packet, findings);
        }
    }
}

fn is_on_every_version(instruction: &Instruction) -> bool {
    let form = instruction.form();
    let yields_qfloat = instruction.vector_writes().iter().any(|v| v.is_qfloat());
    let is_arithmetic = ["= vadd(", "= vsub(", "= vmpy("]
        .iter()
        .any(|name| form.contains(name));
    let is_comparison =
        form.ends_with("vcmp.gt(V.hf,V.hf)") || form.ends_with("vcmp.gt(V.sf,V.sf)");
    yields_qfloat && is_arithmetic || is_comparison || FLOAT_FORMS.contains(&form.as_str())
}

/// An activation must be followed by its weight in one packet. We put nothing else beside HMX, and
/// issue only the packets that `hvx-hmx-sys` declares.
fn check_hmx_packet(function: &Function, packet: &Packet, findings: &mut Findings) {
    if !packet.instructions.iter().any(Instruction::is_hmx) {
        return;
    }
    let is_activation = |found: &Instruction| found.text.starts_with("activation");
    let is_weight = |found: &Instruction| found.text.starts_with("weight");
    let is_legal = match packet.instructions.as_slice() {
        [only] => !is_activation(only) && !is_weight(only),
        [first, second] => is_activation(first) && is_weight(second),
        _ => false,
    };
    if !is_legal || unit_packet(&packet.instructions).is_err() {
        findings.add_at(Rule::HmxPairs, function, packet, packet);
    }
}
