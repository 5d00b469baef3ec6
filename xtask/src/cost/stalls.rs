//! HVX's interlock: a multiply, a shift or a permute needs its sources a packet early, and waits if
//! the packet before it writes one (HVX Programmer's Reference Manual, "Instruction latency").

use crate::disassembly::{Instruction, Packet};

/// Operations of the plain ALU, which can use a result of the packet before.
const ALU: [&str; 20] = [
    "vabs", "vadd", "vand", "vavg", "vcmp.eq", "vcmp.gt", "vcombine", "vmax", "vmin", "vmux",
    "vnavg", "vnot", "vor", "vsat", "vshuffe", "vshuffo", "vshuffoe", "vsub", "vswap", "vxor",
];

/// Whether `after` waits for `before`.
pub fn stalls(before: &Packet, after: &Packet) -> bool {
    let written = |packet: &Packet, wanted: &dyn Fn(&str) -> bool| -> Vec<u8> {
        let vectors = packet.instructions.iter().flat_map(|i| i.vector_writes());
        let vectors = vectors.filter(|v| wanted(v.suffix));
        vectors.flat_map(|v| v.registers()).collect()
    };
    let late = written(before, &|suffix| suffix != "tmp");
    let forwarded = written(after, &|suffix| matches!(suffix, "cur" | "tmp"));
    let mut sources = after.instructions.iter().flat_map(early_sources);
    sources.any(|source| late.contains(&source) && !forwarded.contains(&source))
}

fn early_sources(instruction: &Instruction) -> Vec<u8> {
    let action = instruction.action();
    let (left, right) = action.split_once("= ").unwrap_or(("", action));
    let (reads, writes) = (instruction.vector_reads(), instruction.vector_writes());
    let is_late = match right.split_once('(') {
        _ if left.contains("vmem(") => true,
        // A copy names no lanes; a conversion does.
        None => !right.contains('.'),
        // Sums of floats use the shifter, and sums that widen use the multiplier.
        Some(("vadd" | "vsub", _)) => {
            let widens =
                instruction.form().starts_with('W') && reads.iter().any(|v| v.low == v.high);
            !instruction.is_float_hvx() && !widens
        }
        Some((operation, _)) => ALU.contains(&operation),
    };
    if is_late {
        return Vec::new();
    }
    let accumulates = left.ends_with(['+', '-', '|']) && !writes.is_empty();
    let sources = reads.into_iter().skip(usize::from(accumulates));
    sources.flat_map(|v| v.registers()).collect()
}

#[cfg(test)]
mod tests {
    use super::super::packets::tests::packet;

    #[test]
    fn only_early_sources_wait() {
        for (after, waits) in [
            ("v0.h = vadd(v1.h,v9.h)", false),
            ("v0.hf = vmax(v1.hf,v9.hf)", false),
            ("vmem(r0+#0x0) = v1", false),
            ("v0 = v1", false),
            ("v1.h += vmpyi(v2.h,v3.h)", false),
            ("v0.h = vasl(v1.h,r0); v1.cur = vmem(r1+#0x0)", false),
            ("v0.h = vasl(v2.h,r0)", false),
            ("v0.h = vasl(v1.h,r0)", true),
            ("v2.h += vmpyi(v1.h,v3.h)", true),
            ("v5:4.h = vunpack(v1.b)", true),
            ("v5:4.w = vadd(v1.h,v2.h)", true),
            ("v0.qf16 = vadd(v1.hf,v9.hf)", true),
            ("v4.hf = v1:0.qf32", true),
            ("vshuff(v1,v2,r0)", true),
        ] {
            let before = packet("v1.h = vsub(v7.h,v8.h)");
            assert_eq!(super::stalls(&before, &packet(after)), waits, "{after}");
        }
    }
}
