//! What one instruction reads and writes, and where it goes, from LLVM's text of it.

use std::fmt;

use anyhow::Context;
use hvx_hmx_sys::raw::PACKETS;

use super::hmx;

/// The text of a word that neither LLVM nor the HMX table knows.
pub const UNKNOWN: &str = "<unknown>";

/// One instruction. The halves of a duplex or a compound count as two, with one word.
#[derive(Clone, Debug)]
pub struct Instruction {
    pub word: u32,
    /// Such as `v1.qf16 = vadd(v0.hf,v2.hf)`. Branch targets are bare addresses.
    pub text: String,
}

/// A vector register or pair, as an instruction names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Vector<'a> {
    pub low: u8,
    pub high: u8,
    /// What follows the dot: a lane type, `new`, `cur`, `tmp`, or nothing.
    pub suffix: &'a str,
}

/// An instruction's effect on the flow of control.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transfer {
    Jump(u32),
    Call(u32),
    /// To the address in this register.
    IndirectJump(u8),
    IndirectCall(u8),
    Return,
    /// Sets up hardware loop 0 or 1 to start at an address.
    Loop(usize, u32),
}

impl<'a> Vector<'a> {
    fn parse(token: &'a str) -> Option<Self> {
        let (name, suffix) = token.split_once('.').unwrap_or((token, ""));
        let (low, high) = register_range(name, 'v')?;
        Some(Self { low, high, suffix })
    }

    pub fn registers(self) -> impl Iterator<Item = u8> {
        self.low..=self.high
    }

    pub fn is_qfloat(self) -> bool {
        self.suffix.starts_with("qf")
    }
}

impl Instruction {
    pub fn is_hmx(&self) -> bool {
        hmx::decode(self.word).is_some()
    }

    /// Whether it names a vector register or a vector predicate.
    pub fn is_hvx(&self) -> bool {
        tokens(&self.text)
            .any(|token| Vector::parse(token).is_some() || register_range(token, 'q').is_some())
    }

    /// Whether it is HVX with a floating-point operand.
    pub fn is_float_hvx(&self) -> bool {
        vectors(&self.text)
            .any(|vector| vector.is_qfloat() || matches!(vector.suffix, "hf" | "sf" | "bf" | "f8"))
    }

    pub fn is_conditional(&self) -> bool {
        self.text.starts_with("if (")
    }

    /// The text with registers made anonymous: `V` a vector, `W` a pair, `Q` a predicate and `R` a
    /// scalar, as in `W.qf32 = vmpy(V.hf,V.hf)`.
    pub fn form(&self) -> String {
        let mut form = String::new();
        for piece in self.text.split_inclusive(is_separator) {
            let name_end = piece.find(|c| c == '.' || is_separator(c));
            let (name, rest) = piece.split_at(name_end.unwrap_or(piece.len()));
            form += match register_range(name, 'v') {
                Some((low, high)) if low == high => "V",
                Some(_) => "W",
                None if register_range(name, 'q').is_some() => "Q",
                None if register_range(name, 'r').is_some() => "R",
                None => name,
            };
            form += rest;
        }
        form
    }

    pub fn vector_writes(&self) -> Vec<Vector<'_>> {
        vectors(self.sides().0).collect()
    }

    /// In the order of the text. An accumulator comes first.
    pub fn vector_reads(&self) -> Vec<Vector<'_>> {
        vectors(self.sides().1).collect()
    }

    /// The registers that it names, of the file with this letter, in the order of the text.
    pub fn named(&self, file: char) -> Vec<u8> {
        registers(&self.text, file)
    }

    /// The scalar registers left of its `=`.
    pub fn scalar_writes(&self) -> Vec<u8> {
        registers(self.sides().0, 'r')
    }

    pub fn transfer(&self) -> Option<Transfer> {
        let action = self.action();
        let mut words = tokens(action);
        let mnemonic = words.next()?.split(':').next()?;
        let operand = words.next().unwrap_or("");
        let address = || number(operand);
        let register = || register_range(operand, 'r').map(|(low, _)| low);
        match mnemonic {
            _ if action.contains("dealloc_return") => Some(Transfer::Return),
            "jump" => address().map(Transfer::Jump),
            "call" => address().map(Transfer::Call),
            "jumpr" | "jumprh" if operand == "r31" => Some(Transfer::Return),
            "jumpr" | "jumprh" => register().map(Transfer::IndirectJump),
            "callr" | "callrh" => register().map(Transfer::IndirectCall),
            "loop0" => address().map(|start| Transfer::Loop(0, start)),
            "loop1" => address().map(|start| Transfer::Loop(1, start)),
            "p3" if operand.ends_with("loop0") => {
                number(words.next()?).map(|start| Transfer::Loop(0, start))
            }
            _ => None,
        }
    }

    /// The offset of `Rd = add(pc,##offset)`.
    pub fn pc_offset(&self) -> Option<u32> {
        let (_, rest) = self.text.split_once("add(pc,")?;
        number(rest.trim_end_matches(')'))
    }

    /// The text without its `if (...)`.
    pub fn action(&self) -> &str {
        if !self.is_conditional() {
            return &self.text;
        }
        let mut depth = 0;
        let close = self.text.find(|c| {
            depth += i32::from(c == '(') - i32::from(c == ')');
            c == ')' && depth == 0
        });
        close.map_or("", |close| self.text[close + 1..].trim_start())
    }

    /// The text of what is written, and of what is read.
    fn sides(&self) -> (&str, &str) {
        let action = self.action();
        match action.split_once("= ") {
            // `vshuff(Vy,Vx,Rt)` and `vdeal` work in place.
            None if action.starts_with('v') => (action, action),
            None => ("", action),
            Some((left, _)) if left.contains('(') => ("", action),
            Some((left, right)) if left.ends_with(' ') => (left, right),
            Some((left, _)) => (left, action),
        }
    }
}

impl fmt::Display for Instruction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

/// Which of [`PACKETS`] these HMX or DMA instructions are.
pub fn unit_packet(instructions: &[Instruction]) -> anyhow::Result<usize> {
    let forms: Vec<_> = instructions.iter().map(Instruction::form).collect();
    let form = forms.join("; ");
    let index = PACKETS.iter().position(|packet| packet.form == form);
    index.with_context(|| format!("hvx-hmx-sys declares no `{form}`"))
}

/// An immediate such as `##-0x80` or an address, modulo 2^32.
pub fn number(text: &str) -> Option<u32> {
    let text = text.trim_start_matches('#');
    let digits = text.trim_start_matches('-');
    let magnitude = match digits.strip_prefix("0x") {
        Some(hex) => u64::from_str_radix(hex, 16).ok()? as u32,
        None => digits.parse().ok()?,
    };
    Some(if text.starts_with('-') {
        magnitude.wrapping_neg()
    } else {
        magnitude
    })
}

fn is_separator(c: char) -> bool {
    !(c.is_ascii_alphanumeric() || matches!(c, '_' | '.' | ':'))
}

fn tokens(text: &str) -> impl Iterator<Item = &str> {
    text.split(is_separator).filter(|token| !token.is_empty())
}

fn vectors(text: &str) -> impl Iterator<Item = Vector<'_>> {
    tokens(text).filter_map(Vector::parse)
}

fn registers(text: &str, file: char) -> Vec<u8> {
    tokens(text)
        .filter_map(|token| register_range(token.split('.').next()?, file))
        .flat_map(|(low, high)| low..=high)
        .collect()
}

/// The lowest and highest register of a name such as `r4` or `v5:4`.
fn register_range(name: &str, file: char) -> Option<(u8, u8)> {
    let mut numbers = name.strip_prefix(file)?.split(':');
    let first: u8 = numbers.next()?.parse().ok()?;
    let second = numbers.next().and_then(|text| text.parse().ok());
    let second = second.unwrap_or(first);
    Some((first.min(second), first.max(second)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Instruction {
        Instruction {
            word: 0,
            text: text.into(),
        }
    }

    #[test]
    fn vector_operands() {
        let flat = |list: Vec<Vector>| list.iter().flat_map(|v| v.registers()).collect::<Vec<_>>();
        let cases: [(&str, &[u8], &[u8]); 6] = [
            ("v5:4.qf32 = vmpy(v1.hf,v2.hf)", &[4, 5], &[1, 2]),
            ("if (q0) v1.h += v2.h", &[1], &[1, 2]),
            ("if (!p0) vmem(r1+#0x0):nt = v3.new", &[], &[3]),
            ("vshuff(v1,v2,r0)", &[1, 2], &[1, 2]),
            ("v0.cur = vmem(r0++#0x1)", &[0], &[]),
            ("q0 |= vcmp.gt(v1.hf,v2.hf)", &[], &[1, 2]),
        ];
        for (text, writes, reads) in cases {
            let instruction = parse(text);
            assert_eq!(flat(instruction.vector_writes()), writes, "{text}");
            assert_eq!(flat(instruction.vector_reads()), reads, "{text}");
        }
    }

    #[test]
    fn forms() {
        let form = |text| parse(text).form();
        assert_eq!(form("v3.hf = v5:4.qf32"), "V.hf = W.qf32");
        assert_eq!(form("q1 = vcmp.gt(v1.sf,v2.sf)"), "Q = vcmp.gt(V.sf,V.sf)");
        assert_eq!(form("weight.hf = mxmem(r2,r13)"), "weight.hf = mxmem(R,R)");
    }

    #[test]
    fn declared_hmx_words_have_their_declared_form_and_registers() {
        for (index, packet) in PACKETS.iter().enumerate() {
            let Some(words) = packet.assembly.strip_prefix(".word ") else {
                continue;
            };
            let decode = |word| number(word).and_then(hmx::decode).expect(word);
            let texts: Vec<_> = words.split(", ").map(decode).collect();
            let instructions: Vec<_> = texts.iter().map(|text| parse(text)).collect();
            assert_eq!(unit_packet(&instructions).unwrap(), index, "{texts:?}");
            let named = registers(&texts.join(";"), 'r');
            let named: Vec<_> = named.iter().map(|n| format!("\"r{n}\"")).collect();
            assert_eq!(named, packet.registers, "{texts:?}");
        }
    }

    #[test]
    fn transfers() {
        use Transfer::*;
        for (text, expected) in [
            ("if (cmp.eq(r0.new,#0x0)) jump:nt 0x1cc", Some(Jump(0x1cc))),
            ("call ##0x40", Some(Call(0x40))),
            ("if (p0.new) jumpr:nt r31", Some(Return)),
            ("r31:30 = dealloc_return(r30):raw", Some(Return)),
            ("callr r4", Some(IndirectCall(4))),
            ("p3 = sp2loop0(0x20,r1)", Some(Loop(0, 0x20))),
            ("p3 = cmp.eq(r0,#0x1)", None),
        ] {
            assert_eq!(parse(text).transfer(), expected, "{text}");
        }
    }
}
