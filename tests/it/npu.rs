//! The FastRPC path, `selftest`, `doctor` and `bench npu`, on the DSP under QEMU.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use heterovdiff_reference::program::{Engine, conformance};
use heterovdiff_reference::{bounds, metrics::relative_l2};
use serde_json::Value;

use crate::support::*;

const LIBRARY: &str = "libheterovdiff_skel.so";
const DRIVER: &str = "libcdsprpc.so";

/// The folder of the stand-in, brought up to date.
pub static BUILT: LazyLock<PathBuf> = LazyLock::new(|| {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(env!("CARGO_MANIFEST_DIR"));
    // Build scripts watch these, so a test's own values would cause rebuilds.
    for (name, _) in std::env::vars() {
        if name.starts_with("CARGO_PKG") || name.starts_with("CARGO_MANIFEST") {
            cargo.env_remove(name);
        }
    }
    cargo.flags("xtask dsp --qemu").succeeds().trim_end().into()
});

pub fn on_qemu(mut command: Command, dsp: &str) -> Command {
    command
        .flags("--npu qemu")
        .env("HETEROVDIFF_QEMU", &*BUILT)
        .env("HETEROVDIFF_QEMU_DSP", dsp);
    command
}

fn selftest(dsp: &str, only: &str) -> Command {
    let mut command = on_qemu(
        heterovdiff("selftest --gpu none --npu-precision int16"),
        dsp,
    );
    command.flag("--only", only);
    command
}

/// The verdict of each of an engine's checks.
fn verdicts(engine: &Value) -> Vec<&str> {
    let checks = engine["checks"].items().iter();
    checks.map(|check| check["verdict"].text()).collect()
}

/// A copy of the stand-in's folder, in which `edit` has changed one file.
fn edited(file: &str, edit: impl FnOnce(&mut Vec<u8>)) -> Folder {
    let folder = Folder::new();
    for name in [LIBRARY, DRIVER, "guest"] {
        if name != file {
            symlink(BUILT.join(name), folder.join(name)).unwrap();
        }
    }
    let mut bytes = read(&BUILT.join(file));
    edit(&mut bytes);
    folder.write(file, bytes);
    folder
}

/// Changes the last letter of each `name`.
fn misspell(name: &str) -> impl FnOnce(&mut Vec<u8>) {
    move |bytes| {
        let is_end = |&end: &usize| bytes[..=end].ends_with(name.as_bytes());
        let ends: Vec<_> = (0..bytes.len()).filter(is_end).collect();
        assert!(!ends.is_empty());
        ends.into_iter().for_each(|end| bytes[end] = b'X');
    }
}

fn doctor(folder: &Path) -> Command {
    let mut command = on_qemu(heterovdiff("doctor"), "");
    command.env("HETEROVDIFF_QEMU", folder);
    command
}

#[test]
fn selftest_passes_under_qemu() {
    let report = selftest("", "").arg("--json").prints_json();
    assert_eq!(
        report["engines"][0]["device"],
        "Hexagon under QEMU, 6 threads, 8 MiB of VTCM, int16"
    );
    let (npu, programs) = (&report["engines"][0], conformance(Engine::Npu).count());
    assert_eq!(verdicts(npu), vec!["passed"; programs + 8]);
    let instructions = npu["checks"].named("HVX instructions")["detail"].text();
    let (count, _) = instructions.split_once(' ').unwrap();
    assert!(count.parse::<u32>().unwrap() > 100, "{instructions}");
}

#[test]
fn selftest_passes_on_the_instruction_model_and_the_gpu() {
    // Drawing 20,280 keys takes seconds, so the GPU gets only its hardest case.
    let line = "selftest --npu model --only exp2,dequant,Llama,block,DominantKey --json";
    let report = heterovdiff(line).prints_json();
    // Two checks are the same at every precision.
    assert_eq!(verdicts(&report["engines"][0]), ["passed"; 2 + 3 * 9]);
    for name in ["block", "block, in int8", "block, in f16"] {
        report["engines"][0]["checks"].named(name);
    }
    assert_eq!(verdicts(&report["engines"][1]), ["passed"; 10]);
    report["engines"][1]["checks"].named("sparse block");
    for (engine, keys, bound) in [(0, 700, "1.00e-2"), (1, 20_280, "3.00e-2")] {
        let name = format!("attention, DominantKey, {keys} keys");
        let check = report["engines"][engine]["checks"].named(&name);
        assert!(check["value"].number() > 0.0);
        assert!(check["detail"].text().ends_with(bound), "{check}");
    }
    heterovdiff("selftest --npu model --gpu none --only nothing").refuses(&["no check"]);
}

#[test]
fn other_dsps_give_the_same_block() {
    let error = |dsp, described: &str| {
        let report = selftest(dsp, "block").arg("--json").prints_json();
        assert!(report["engines"][0]["device"].text().contains(described));
        report["engines"][0]["checks"][0]["value"].number()
    };
    assert_eq!(
        error("threads=1,busy-vtcm", "1 threads, 4 MiB"),
        error("threads=8,no-clock-votes", "refused")
    );
}

#[test]
fn the_decoder_gives_way_to_a_rival_between_its_steps() {
    let [_, log] = selftest("vtcm=4,rival,tally", "decoder").exits_with(&[0]);
    let (_, rest) = log.split_once("rival's turns: ").unwrap();
    let turns: usize = rest.split('.').next().unwrap().parse().unwrap();
    // More than the steps of one request, and the requests themselves are only a few.
    assert!(turns > heterovdiff_layout::decoder::MAX_BATCH, "{turns}");
}

#[test]
#[ignore = "takes minutes of QEMU"]
fn the_pipeline_matches_upstream_under_qemu() {
    for golden in Golden::all() {
        let mut command = on_qemu(golden.generate(), "");
        let [latent, _] = command.flags("--decode-on cpu --cut 5").generates();
        let error = relative_l2(&latent, &golden.expected("step5.latent"));
        println!("{}: {error}", golden.folder.display());
        assert!(error <= bounds::LATENT_PAPER_CUT, "{error}");
    }
}

#[test]
fn each_fault_is_a_clear_error() {
    let (start, block) = ("start-up", "running block 0");
    let planted = "a planted fault";
    let faults: [(&str, &[&str]); 11] = [
        (
            "refuse-open",
            &["opening", "refused the connection", "doctor"],
        ),
        ("no-vtcm", &[start, "withheld VTCM"]),
        ("vtcm=0", &[start, "VTCM, of which it reports none"]),
        ("no-hmx-power", &[start, "withheld power for HMX"]),
        ("no-thread", &[start, "withheld a thread"]),
        ("threads=0", &[start, "withheld 128-byte HVX"]),
        ("zero-hmx", &[start, "HMX gave only zeros"]),
        ("die", &[block, "process died"]),
        ("garble", &[block, "malformed message"]),
        (
            "panic-lead",
            &[block, "context projection panicked", planted],
        ),
        (
            "panic-worker",
            &[block, "panicked", "emulated.rs:", planted],
        ),
    ];
    for (fault, words) in faults {
        let messages = selftest(fault, "block").refuses(words);
        assert!(!messages.contains("crashed"), "{fault}: {messages}");
    }
}

#[test]
fn an_hmx_that_rounds_early_fails_the_self_test() {
    let output = selftest("round-before-bias", "DMA").output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert_eq!(output.status.code(), Some(1), "{report}");
    assert!(
        report.contains("before the output bias differs"),
        "{report}"
    );
}

#[test]
fn a_chip_that_fails_a_vital_probe_is_refused_only_attention() {
    let (dsp, words) = (
        "round-before-scale",
        ["before the scale", "attention needs"],
    );
    let mut command = selftest(dsp, "DMA,dequant,DominantKey,block,decoder");
    let [report, _] = command.flags("--keys 2 --json").exits_with(&[1]);
    let report: Value = serde_json::from_str(&report).unwrap();
    let checks = report["engines"][0]["checks"].items();
    let check = |part: &str| {
        let found = checks.iter().find(|one| one["name"].text().contains(part));
        found.expect(part)
    };
    assert_eq!(check("dequant")["verdict"], "passed");
    assert_mentions(check("DMA")["detail"].text(), &["before the scale differs"]);
    for refused in ["DominantKey", "block", "decoder"] {
        assert_mentions(check(refused)["detail"].text(), &words);
    }
    on_qemu(heterovdiff("doctor"), dsp).refuses(&words);

    let [report, warning] = on_qemu(heterovdiff("bench npu --small --json"), dsp).exits_with(&[0]);
    assert_mentions(&warning, &words);
    let folder = Folder::new();
    let mut plan = heterovdiff("plan");
    plan.flag("--rates", folder.write("npu.json", &report))
        .refuses(&["which has no rate"]);
    let report: Value = serde_json::from_str(&report).unwrap();
    assert!(report["probes"].named("hmx_step_cycles")["measured"].is_f64());
    assert!(report["block"].is_null());
}

#[test]
fn a_dsp_that_hangs_is_stopped() {
    selftest("hang", "block")
        .env("HETEROVDIFF_NPU_TIMEOUT", "5")
        .refuses(&["running block 0", "no answer in 5 s"]);
}

#[test]
fn a_library_of_another_build_is_refused() {
    let build = env!("HETEROVDIFF_BUILD_ID");
    doctor(&edited(LIBRARY, misspell(build))).refuses(&[
        "session",
        "is version",
        build,
        "cargo xtask dsp",
    ]);
}

#[test]
fn an_old_fastrpc_without_alloc2_will_do() {
    doctor(&edited(DRIVER, misspell("rpcmem_alloc2"))).succeeds();
    doctor(&edited(DRIVER, misspell("fastrpc_mmap"))).refuses(&["lacks fastrpc_mmap"]);
}

#[test]
fn the_phone_s_backend_finds_its_driver_and_the_library_for_its_dsp() {
    let folder = Folder::new();
    symlink(&*BUILT, folder.join("v73")).unwrap();
    folder.write(&format!("v79/{LIBRARY}"), "for a newer DSP");
    heterovdiff("doctor")
        .env("LD_LIBRARY_PATH", &*BUILT)
        .env("HETEROVDIFF_SKEL", &folder)
        .prints(&["Hexagon V73 over FastRPC"]);
}

#[test]
fn a_machine_without_fastrpc_is_at_fault_only_if_that_is_asked_for() {
    heterovdiff("doctor").prints(&["the instruction model stands in"]);
    heterovdiff("doctor --npu fastrpc").refuses(&["no NPU is available", DRIVER]);
}

#[test]
fn doctor_tells_a_missing_file_from_a_bad_layout_from_a_missing_import() {
    let missing = edited(LIBRARY, |_| ());
    fs::remove_file(missing.join(LIBRARY)).unwrap();
    doctor(&missing).refuses(&["file: ", "is missing"]);

    // The flags of the first segment, which follows the ELF header.
    let writable_code = edited(LIBRARY, |bytes| bytes[52 + 24] |= 2);
    doctor(&writable_code).refuses(&["layout: ", "two page-aligned segments"]);
    doctor(&edited(LIBRARY, |bytes| bytes.truncate(100))).refuses(&["layout: ", "ELF"]);
    doctor(&edited(LIBRARY, |bytes| bytes[36] = 0x79)).refuses(&["layout: ", "built for V79"]);

    let strong = edited(LIBRARY, |bytes| {
        misspell("qurt_thread_join")(bytes);
        bind_imports_strongly(bytes);
    });
    doctor(&strong).refuses(&["imports: ", "qurt_thread_joiX"]);
    doctor(&edited(LIBRARY, misspell("qurt_thread_join")))
        .refuses(&["session: ", "lacks the function qurt_thread_joi"]);
    doctor(&edited(LIBRARY, misspell("handle_invoke"))).refuses(&["imports: ", "does not export"]);

    // The loader itself has one code for these.
    for folder in [writable_code, strong] {
        selftest("", "block")
            .env("HETEROVDIFF_QEMU", &folder)
            .refuses(&["0x80000406"]);
    }
}

fn bind_imports_strongly(bytes: &mut [u8]) {
    use object::{Object, ObjectSection};
    let file = object::File::parse(&*bytes).unwrap();
    let table = file.section_by_name(".dynsym").unwrap();
    let (start, len) = table.file_range().unwrap();
    let symbols = bytes[start as usize..][..len as usize].chunks_mut(16);
    // Symbol 0 is reserved. The upper half of byte 12 is the binding, and 1 is global.
    for symbol in symbols.skip(1) {
        symbol[12] = symbol[12] & 0xF | 0x10;
    }
}

#[test]
fn bench_prints_the_dsp_s_times_beside_the_modelled_ones() {
    let report = on_qemu(heterovdiff("bench npu --small --repeats 1 --json"), "").prints_json();
    assert_eq!(report["is_hardware"], false);
    let kernels = report["kernels"].items();
    let seconds = |row: &Value| row["seconds"].number();
    assert!(kernels.iter().any(|row| row["name"] == "self-attention"));
    for row in kernels.iter().chain([&report["block"]]) {
        assert!(row["modelled_seconds"].number() > 0.0, "{row}");
    }
    assert!(kernels.iter().map(seconds).sum::<f64>() <= seconds(&report["block"]));
    assert!(seconds(&report["block"]) <= report["wall_seconds"].number());
    // The probes have run, and checked their results.
    assert_eq!(report["version"], 1);
    let probes = report["probes"].items();
    assert_eq!(probes.len(), report["rates"].as_object().unwrap().len());
    assert!(report["probes"].named("hmx_step_cycles")["measured"].is_f64());
    for probe in probes {
        assert_eq!(
            report["rates"].get(probe["name"].text()),
            Some(&Value::Null)
        );
        assert_eq!(probe["doubt"], "an emulator's");
        assert!(probe["central"].number() > 0.0);
    }
    let (folder, mut plan) = (Folder::new(), heterovdiff("plan"));
    plan.flag("--rates", folder.write("npu.json", report.to_string()));
    // This is the last check, after the whole report has been read.
    plan.refuses(&["an emulator's report, which has no rate"]);
    let words = ["modelled ms", "best to worst", "unusable: an emulator's"];
    heterovdiff("bench npu --small --npu model").prints(&words);
    let sparse = [
        "self-attention's choice of cubes",
        "self-attention's coarse part",
    ];
    heterovdiff("bench npu --small --npu model --sparsity 0.5").prints(&sparse);
    heterovdiff("bench npu --sparsity 0.8 --tokens 100").refuses(&["whole frames of 1560"]);
    heterovdiff("bench npu --sparsity 80").refuses(&["under 1"]);
}
