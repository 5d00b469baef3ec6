//! Each rule fails on a planted fault, in a small library that is linked as the real one is.

use std::path::Path;

use super::*;
use crate::dsp::toolchain;
use crate::llvm;

/// Legal code of every kind that the rules look at.
const CLEAN: &str = "
    { r0 = add(pc,##callback@PCREL) }
    { callr r0 }
    { loop0(1f,#4); v1.qf16 = vadd(v0.hf,v0.hf) }
1:  { v2.cur = vmem(r0++#1); v1.qf16 = vmpy(v1.qf16,v2.hf) }:endloop0
    { v1.hf = v1.qf16; vmem(r1+#0) = v1.new }
    { v3.qf32 = vadd(v0.sf,v0.sf) }
    { v3 = vxor(v3,v3) }
    { memw(r29+#124) = r2; vmem(r29+#1) = v3 }
    .word 0x920041E2, 0x9202E3EF, 0xA6E0DA10
    .weak HAP_power_set
    { call HAP_power_set }
";

fn source(body: &str) -> String {
    let function = |name: &str, body: &str| {
        format!(".text\n.type {name},@function\n{name}:\n{body}\n{{ jumpr r31 }}\n")
    };
    [
        format!(".globl {ENTRY}\n"),
        function(ENTRY, body),
        function("worker_main", "{ callr r0 }"),
        function("callback", ""),
        function("deep", "{ r29 = add(r29,##-16777216) }"),
    ]
    .concat()
}

fn broken_rules_with(
    body: &str,
    arch: Arch,
    link: impl FnOnce(&Path, &Path) -> anyhow::Result<()>,
) -> Vec<Rule> {
    let folder = tempfile::tempdir().unwrap();
    let (assembly, library) = (folder.path().join("a.s"), folder.path().join("a.so"));
    std::fs::write(&assembly, source(body)).unwrap();
    link(&llvm::assemble(&assembly, Arch::V79).unwrap(), &library).unwrap();
    let (findings, _) = audit(&Library::read(&library, arch).unwrap()).unwrap();
    let mut rules: Vec<_> = findings.0.iter().map(|(rule, _)| *rule).collect();
    rules.dedup();
    rules
}

fn broken_rules(body: &str) -> Vec<Rule> {
    broken_rules_with(body, Arch::V79, dsp::link_library)
}

fn assert_breaks(rule: Rule, bodies: &[&str]) {
    for body in bodies {
        assert_eq!(broken_rules(body), [rule], "{body}");
    }
}

#[test]
fn clean_code_passes() {
    assert_eq!(broken_rules(CLEAN), []);
}

#[test]
fn another_version_fails() {
    let rules = broken_rules_with(CLEAN, Arch::V81, dsp::link_library);
    assert_eq!(rules, [Rule::Header]);
}

#[test]
fn the_default_link_fails() {
    let body = ".globl callback\n.data\n.word callback\n.text";
    let rules = broken_rules_with(body, Arch::V79, |object, library| {
        toolchain::link(library, |lld| {
            lld.args(["-shared", "--no-gc-sections"]).arg(object);
        })
    });
    assert_eq!(rules, [Rule::Segments, Rule::Relocations, Rule::Exports]);
}

#[test]
fn thread_local_storage_and_a_relocation_in_code_fail_for_doctor_too() {
    use object::{Object, ObjectSection};
    for (rule, reason) in [
        (Rule::Segments, "thread-local"),
        (Rule::Relocations, "read-only"),
    ] {
        let rules = broken_rules_with(CLEAN, Arch::V79, |object, library| {
            dsp::link_library(object, library)?;
            let mut bytes = std::fs::read(library)?;
            let file = object::File::parse(&*bytes)?;
            let relocations = file.section_by_name(".rela.plt").unwrap().address() as usize;
            // The type of the third segment, or the address that the first relocation fills in.
            let (at, word) = match rule {
                Rule::Segments => (52 + 2 * 32, object::elf::PT_TLS.0),
                _ => (relocations, 0),
            };
            bytes[at..][..4].copy_from_slice(&word.to_le_bytes());
            let error = loader::check_layout(&bytes, None).unwrap_err();
            assert!(error.to_string().contains(reason), "{error}");
            Ok(std::fs::write(library, bytes)?)
        });
        assert_eq!(rules, [rule]);
    }
}

#[test]
fn unlisted_and_strong_imports_fail() {
    let bodies = [
        ".weak qurt_hmx_lock\ncall qurt_hmx_lock",
        "call HAP_power_set",
    ];
    assert_breaks(Rule::Imports, &bodies);
}

#[test]
fn a_newer_opcode_fails() {
    // V81's `v0.qf32 = v1.sf`.
    assert_breaks(Rule::KnownOpcodes, &[".word 0x1e0ee1e0"]);
}

#[test]
fn ieee_arithmetic_fails() {
    let bodies = [
        "v0.sf = vadd(v1.sf,v2.sf)",
        "v0.hf = vcvt(v1.sf,v2.sf)",
        "v0.hf = vfmax(v1.hf,v2.hf)",
        "v0.sf += vdmpy(v1.hf,v2.hf)",
    ];
    assert_breaks(Rule::NoIeee, &bodies);
}

#[test]
fn a_malformed_hmx_word_fails() {
    assert_breaks(Rule::HmxWords, &[".word 0xA6E0C113", ".word 0xA6E0DB10"]);
}

#[test]
fn unpaired_or_undeclared_hmx_words_fail() {
    let bodies = [
        ".word 0x9200C1E2, 0x9202E3EF",
        ".word 0x920263EF, 0x9200C1E2",
        ".word 0x920041E2, 0x7F00C000",
        // An FP16 activation with an integer weight.
        ".word 0x920041E2, 0x9202E3E0",
    ];
    assert_breaks(Rule::HmxPairs, &bodies);
}

#[test]
fn a_qfloat_that_leaves_its_register_fails() {
    let make = "v1.qf16 = vadd(v0.hf,v0.hf)";
    let bodies = [
        format!("{make}\nvmem(r29+#0) = v1"),
        format!("{{ {make}; vmem(r29+#0) = v1.new }}"),
        format!("{make}\nv2 = v1"),
        format!("{make}\nv3:2 = vshuff(v1,v0,r0)"),
        format!("{make}\nv1 = vmem(r29+#0)\nv1.hf = v1.qf16"),
        format!("{make}\n{{ v1.tmp = vmem(r0+#0); v2.hf = v1.qf16 }}"),
        format!("{make}\ncall callback\nv1.hf = v1.qf16"),
        "v1.hf = v0.qf16".into(),
    ];
    assert_breaks(Rule::Qfloat, &bodies.each_ref().map(String::as_str));
}

#[test]
fn a_qfloat_stored_on_one_path_only_fails() {
    let (make, store) = ("v1.qf16 = vadd(v0.hf,v0.hf)", "vmem(r0+#0) = v1");
    let bodies = [
        format!("{make}\nif (p0) jump 1f\nv1.hf = v1.qf16\n1: {store}"),
        format!("{make}\nif (p0) v1 = v0\n{store}"),
        format!("loop0(1f,#2)\n1: {store}\n{{ {make}; nop }}:endloop0"),
        format!(
            "{make}\nr1 = add(pc,##2f@PCREL)\nr0 = add(r0,r1)\njumpr r0\n1: {store}
            .section .rodata\n2: .word 1b - 2b\n.text"
        ),
    ];
    assert_breaks(Rule::Qfloat, &bodies.each_ref().map(String::as_str));
}

#[test]
fn overlapping_stores_in_one_packet_fail() {
    let bodies = [
        "{ memw(r29+#128) = r2; vmem(r29+#1) = v0 }",
        "{ memb(r0+#127) = r2; vmem(r0++#1) = v0 }",
    ];
    assert_breaks(Rule::Stores, &bodies);
}

#[test]
fn a_stack_without_a_bound_or_above_it_fails() {
    let recursion = format!("call {ENTRY}");
    let bodies = [
        "call deep",
        "jump deep",
        "r0 = add(pc,##deep@PCREL)",
        "r29 = sub(r29,r0)",
        &recursion,
    ];
    assert_breaks(Rule::Stack, &bodies);
}
