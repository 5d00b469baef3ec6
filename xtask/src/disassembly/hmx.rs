//! The HMX encodings, which LLVM 22 does not know.
//!
//! This list describes the hardware, whether or not a kernel uses the instruction. It is kept apart
//! from the words that `hvx-hmx-sys` issues, so that each is a check of the other.

const PARSE_BITS: u32 = 0b11 << 14;
const RS: u32 = 31 << 16;
const RT: u32 = 31 << 8;

/// Each instruction's word with its register fields and parse bits clear.
const ENCODINGS: &[(u32, &str)] = &[
    (0xA6E0_0013, "mxclracc.hf"),
    (0xA6E0_0015, "mxswapacc.hf"),
    (0x9200_03FE, "bias = mxmem2(Rs)"),
    (0xA6E0_0016, "mxmem2(Rs) = bias"),
    (0x9200_00E4, "activation.hf = mxmem(Rs,Rt)"),
    (0x9200_00E2, "activation.hf = mxmem(Rs,Rt):deep"),
    (0x9200_20EF, "weight.hf = mxmem(Rs,Rt)"),
    (0x9200_20F4, "weight.hf = mxmem(Rs,Rt):deep"),
    (0xA6E0_1A10, "cvt.hf = acc(Rs)"),
    (0xA6E0_0018, "mxmem(Rs,Rt) = cvt"),
    (0xA6E0_2004, "mxmem(Rs,Rt):after.hf = acc"),
    // The integer forms. Their bits are those of Qualcomm's emulator, and their names follow FP16's.
    (0xA6E0_0011, "mxclracc"),
    (0xA6E0_0014, "mxswapacc"),
    (0x9200_00EC, "activation.ub = mxmem(Rs,Rt)"),
    (0x9200_00ED, "activation.ub = mxmem(Rs,Rt):cm"),
    (0x9200_00E0, "activation.ub = mxmem(Rs,Rt):deep"),
    (0x9200_00E1, "activation.ub = mxmem(Rs,Rt):deep:cm"),
    (0x9200_20E0, "weight.b = mxmem(Rs,Rt)"),
    (0x9200_20E8, "weight.b = mxmem(Rs,Rt):deep"),
    (0xA6E0_1710, "cvt.ub = acc(Rs)"),
    (0xA6E0_1810, "cvt.uh = acc(Rs):2x1"),
    (0xA6E0_200A, "mxmem(Rs,Rt):after:sat.uh = acc:2x1"),
    (0xA6E0_200B, "mxmem(Rs,Rt):after.uh = acc:2x1"),
    (0xA6E0_200E, "mxmem(Rs,Rt):after:retain:sat.uh = acc:2x1"),
    (0xA6E0_200F, "mxmem(Rs,Rt):after:retain.uh = acc:2x1"),
    (0xA6E0_0019, "mxmem(Rs,Rt):cm = cvt"),
];

/// The text of `word`, if it is a well-formed HMX instruction.
pub fn decode(word: u32) -> Option<String> {
    if is_duplex(word) {
        return None;
    }
    ENCODINGS.iter().find_map(|&(base, text)| {
        let field = |name, mask| if text.contains(name) { mask } else { 0 };
        let fields = PARSE_BITS | field("Rs", RS) | field("Rt", RT);
        (word & !fields == base).then(|| {
            text.replace("Rs", &format!("r{}", word >> 16 & 31))
                .replace("Rt", &format!("r{}", word >> 8 & 31))
        })
    })
}

/// Whether `word` lies in one of the two opcode pages that hold HMX.
pub fn resembles(word: u32) -> bool {
    !is_duplex(word) && matches!(word & 0xFFE0_0000, 0x9200_0000 | 0xA6E0_0000)
}

/// A `nop` that keeps `word`'s place in its packet.
pub fn placeholder(word: u32) -> u32 {
    0x7F00_0000 | word & PARSE_BITS
}

fn is_duplex(word: u32) -> bool {
    word & PARSE_BITS == 0
}
