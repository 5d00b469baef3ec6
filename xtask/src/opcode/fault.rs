//! Mistakes that a run at the opcode level must notice.

use crate::disassembly::{Instruction, Packet};

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// Float subtraction takes its operands the wrong way round, as a slip in its wrapper would.
    OperandSwap,
    /// The compiler spills a qfloat before converting it, and loads it back.
    QfloatSpill,
}

impl Fault {
    pub const ALL: [Self; 2] = [Self::OperandSwap, Self::QfloatSpill];

    /// What the failing run says, so that a failure for another reason does not count.
    pub fn symptom(self) -> &'static str {
        match self {
            Self::OperandSwap => "FAIL",
            Self::QfloatSpill => "hidden bits",
        }
    }

    /// The packets that take the place of `packet`.
    pub fn plant(self, packet: &Packet) -> Vec<Packet> {
        match self {
            Self::OperandSwap => {
                let mut packet = packet.clone();
                packet.instructions.iter_mut().for_each(swap_subtraction);
                vec![packet]
            }
            Self::QfloatSpill => {
                let reads = packet.instructions.iter().flat_map(|i| i.vector_reads());
                let spilled = reads.filter(|vector| vector.is_qfloat()).take(1);
                let spills = spilled.flat_map(|vector| {
                    let (register, slot) = (vector.low, "vmem(r29+#-8)");
                    [
                        format!("{slot} = v{register}"),
                        format!("v{register} = {slot}"),
                    ]
                });
                spills.map(alone).chain([packet.clone()]).collect()
            }
        }
    }
}

fn swap_subtraction(instruction: &mut Instruction) {
    if let [first, second] = instruction.vector_reads()[..]
        && instruction.is_float_hvx()
        && first.suffix == second.suffix
        && let Some((result, _)) = instruction.text.split_once(" = vsub(")
    {
        let (kind, first, second) = (first.suffix, first.low, second.low);
        instruction.text = format!("{result} = vsub(v{second}.{kind},v{first}.{kind})");
    }
}

fn alone(text: String) -> Packet {
    Packet {
        instructions: vec![Instruction { word: 0, text }],
        ..Packet::default()
    }
}
