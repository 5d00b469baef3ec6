//! The reading and counting of listings, on small ones in Mesa's form.

use serde_json::{Value, json};

use super::listing::kernels;
use super::report::{Report, Row};
use super::subjects::{self, Family, Subject};
use super::*;

/// `code` has its instructions separated by `|`.
fn listing(name: &str, code: &str) -> String {
    let code = Vec::from_iter(code.split('|').map(str::trim)).join("\n");
    format!(
        "NIR (final form)\nimpl __wrapped_{name} {{\n}}\nNative code for a shader:\n; num_ubos: 0\n\
         @in(r0.x)\tin0\n{code}\nend\n; CL: outputs:\n; CL prog 1/1: 0 half, 24 full, 32 constlen\n\
         ; CL prog 1/1: 8 max_waves, 0 double_threadsize\n; {name} has 48 private bytes\n"
    )
}

fn report(code: &str) -> Value {
    let subject = Subject {
        family: Family::Gemm,
        name: "test".into(),
        source: String::new(),
        main_kernel: Some("second"),
        is_first_choice: true,
    };
    let listing = listing("first", "nop") + &listing("second", code);
    let rows = Vec::from_iter(
        kernels(&listing)
            .unwrap()
            .iter()
            .map(|one| Row::new(&subject, one)),
    );
    serde_json::to_value(Report::new("1.0", 830, rows)).unwrap()
}

/// The main loop's slots, dot products and inner loops of unknown length.
fn counts(code: &str) -> [u64; 3] {
    let main = &report(code)["kernels"][1]["main_loop"];
    ["slots", "dot_products", "inner_loops_counted_once"].map(|key| main[key].as_u64().unwrap())
}

const DOTS_4: &str = "(rpt3)dp4acc.mixed.low (sat)r8.x, (r)r1.x, r2.x, (r)r8.x";

#[test]
fn repeats_nops_and_both_sides_of_a_branch_are_slots() {
    let report = report(&format!(
        "stp.u32 p[r0.x], r1.x, 1 | l1: | (ss)(nop3) add.u r0.x, (last)r0.x, 1 | {DOTS_4} | (rpt2)nop
         | br !p0.x, #l2 | ldp.u32 r1.x, p[r0.x], 1 | l2: | (jp)br p0.y, #l3 | (nop1) mov.u32u32 r3.x, 0 | l3:
         | br p0.z, #l1"
    ));
    assert_eq!(report["gemm_dot_product_share"], 4.0 / 17.0);
    assert_eq!(report["gemm_spills"], 2);
    assert_eq!(report["attention_spills"], Value::Null);
    let [first, second] = [0, 1].map(|index| &report["kernels"][index]);
    assert_eq!(first["main_loop"], Value::Null);
    let mix = json!({"add": 1, "br": 3, "dp4acc": 4, "ldp": 1, "mov": 1, "nop": 7});
    assert_eq!(second["main_loop"]["slots_by_instruction"], mix);
    let limits = ["registers", "waves", "private_bytes"].map(|key| &second[key]);
    assert_eq!(limits, [96, 8, 48]);
}

/// A loop of 6 slots and 4 dot products around one of 8 and 4, and `extra`, that counts from `start` to `end`.
fn nested(start: &str, end: &str, extra: &str) -> [u64; 3] {
    counts(&format!(
        "l1: | {DOTS_4} | mov.u32u32 r48.w, {start} | l2: | add.u r48.w, (last)r48.w, 8 | {extra}
         | cmps.u.ge up0.y, r48.w, {end} | {DOTS_4} | br p0.y, #l3 | jump #l2 | l3: | (jp)br p0.x, #l1"
    ))
}

#[test]
fn an_inner_loop_of_constant_length_is_multiplied_out() {
    assert_eq!(nested("0", "31", "nop"), [6 + 4 * 9, 4 + 4 * 4, 0]);
    assert_eq!(nested("0x10", "32", "nop"), [6 + 2 * 9, 4 + 2 * 4, 0]);
    let downwards = format!(
        "l1: | mov.u32u32 r1.x, 2 | l2: | {DOTS_4} | add.u r1.x, r1.x, -1 | cmps.s.lt p0.x, r1.x, 0
         | br !p0.x, #l2 | br p0.y, #l1"
    );
    assert_eq!(counts(&downwards), [2 + 3 * 7, 3 * 4, 0]);
}

#[test]
fn an_inner_loop_of_unknown_length_is_counted_once_and_reported() {
    assert_eq!(nested("0", "c1.x", "nop"), [15, 8, 1]);
    assert_eq!(nested("r0.x", "31", "nop"), [15, 8, 1]);
    // The counter is overwritten, or changed only sometimes.
    assert_eq!(nested("0", "31", "ldl.u32 r48.y, l[r0.x], 4"), [15, 8, 1]);
    assert_eq!(
        nested("0", "31", "predt | add.u r48.w, r48.w, 8 | prede"),
        [17, 8, 1]
    );
    assert_eq!(
        nested("0", "31", "br p0.z, #l4 | add.u r48.w, r48.w, 8 | l4:"),
        [16, 8, 1]
    );
}

#[test]
fn the_main_loop_is_the_one_that_holds_the_dot_products() {
    let beside = format!("l1: | (rpt5)nop | br p0.x, #l1 | l2: | {DOTS_4} | br p0.x, #l2");
    assert_eq!(counts(&beside), [5, 4, 0]);
    let within = format!("l1: | (rpt5)nop | l2: | {DOTS_4} | br p0.x, #l2 | br p0.y, #l1");
    assert_eq!(counts(&within), [5, 4, 0]);
    let equals = format!("l1: | {DOTS_4} | nop | br p0.x, #l1 | l2: | {DOTS_4} | br p0.x, #l2");
    assert_eq!(counts(&equals), [6, 4, 0]);
}

#[test]
fn a_listing_of_another_form_is_refused() {
    let sound = listing("gemm", "l1: | jump #l1");
    for (part, reason) in [
        ("impl", "no kernel"),
        ("Native", "no code"),
        ("l1:", "leads nowhere"),
        ("full", "does not count"),
    ] {
        let error = kernels(&sound.replace(part, "other")).unwrap_err();
        assert!(format!("{error:#}").contains(reason), "{error:#}");
    }
}

#[test]
fn every_variant_has_a_program_and_each_family_one_first_choice() {
    let subjects = subjects::all(Kernels::new(Profile::Adreno, DOTS[0])).unwrap();
    for family in [
        Family::Gemm,
        Family::Attention,
        Family::Sparse,
        Family::Decoder,
    ] {
        let firsts = subjects
            .iter()
            .filter(|one| one.family == family && one.is_first_choice);
        assert_eq!(firsts.count(), 1);
    }
}
