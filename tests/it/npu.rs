//! The FastRPC path, `selftest`, `doctor` and `bench npu`, on the DSP under QEMU.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use heterovdiff_reference::program::{Engine, conformance};
use heterovdiff_reference::{bounds, metrics::relative_l2};
use serde_json::Value;
use tempfile::TempDir;

use crate::support::{Golden, Run, heterovdiff, read, tensor};

const LIBRARY: &str = "libheterovdiff_skel.so";
const DRIVER: &str = "libcdsprpc.so";

/// The folder of the stand-in, brought up to date.
pub static BUILT: LazyLock<PathBuf> = LazyLock::new(|| {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(env!("CARGO_MANIFEST_DIR"));
    // Build scripts watch these, so a test's own values would cause rebuilds.
    for (name, _) in std::env::vars()
        .filter(|(name, _)| name.starts_with("CARGO_PKG") || name.starts_with("CARGO_MANIFEST"))
    {
        cargo.env_remove(name);
    }
    cargo
        .args(["xtask", "dsp", "--qemu"])
        .succeeds()
        .trim_end()
        .into()
});

pub fn on_qemu(mut command: Command, dsp: &str) -> Command {
    command
        .args(["--npu", "qemu"])
        .env("HETEROVDIFF_QEMU", &*BUILT)
        .env("HETEROVDIFF_QEMU_DSP", dsp);
    command
}

fn selftest(dsp: &str, only: &str) -> Command {
    on_qemu(
        heterovdiff(["selftest", "--gpu", "none", "--only", only]),
        dsp,
    )
}

/// The verdict of each of an engine's checks.
fn verdicts(engine: &Value) -> Vec<&str> {
    let checks = engine["checks"].as_array().unwrap().iter();
    checks
        .map(|check| check["verdict"].as_str().unwrap())
        .collect()
}

/// A copy of the stand-in's folder, in which `edit` has changed one file.
fn edited(file: &str, edit: impl FnOnce(&mut Vec<u8>)) -> TempDir {
    let folder = TempDir::new().unwrap();
    for name in [LIBRARY, DRIVER, "guest"]
        .into_iter()
        .filter(|&name| name != file)
    {
        std::os::unix::fs::symlink(BUILT.join(name), folder.path().join(name)).unwrap();
    }
    let mut bytes = read(&BUILT.join(file));
    edit(&mut bytes);
    fs::write(folder.path().join(file), bytes).unwrap();
    folder
}

/// Changes the last letter of each `name`.
fn misspell(name: &str) -> impl FnOnce(&mut Vec<u8>) {
    move |bytes| {
        let starts = bytes
            .windows(name.len())
            .enumerate()
            .filter(|(_, window)| *window == name.as_bytes());
        let ends: Vec<_> = starts.map(|(start, _)| start + name.len() - 1).collect();
        assert!(!ends.is_empty());
        ends.into_iter().for_each(|end| bytes[end] = b'X');
    }
}

fn doctor(folder: &Path) -> Command {
    let mut command = on_qemu(heterovdiff(["doctor"]), "");
    command.env("HETEROVDIFF_QEMU", folder);
    command
}

#[test]
fn selftest_passes_under_qemu() {
    let report = selftest("", "").arg("--json").prints_json();
    assert_eq!(
        report["engines"][0]["device"],
        "Hexagon under QEMU, 6 threads, 8 MiB of VTCM"
    );
    let programs = conformance(Engine::Npu).count();
    assert_eq!(
        verdicts(&report["engines"][0]),
        vec!["passed"; programs + 7]
    );
    let instructions = report["engines"][0]["checks"][programs + 5]["detail"]
        .as_str()
        .unwrap();
    assert!(
        instructions
            .split(' ')
            .next()
            .unwrap()
            .parse::<u32>()
            .unwrap()
            > 100,
        "{instructions}"
    );
}

#[test]
fn selftest_passes_on_the_model_and_the_gpu() {
    // Drawing 20,280 keys takes seconds, so the GPU gets only its hardest case.
    let only = "exp2,dequant,Llama,block,DominantKey";
    let report =
        heterovdiff(["selftest", "--npu", "model", "--only", only, "--json"]).prints_json();
    assert_eq!(verdicts(&report["engines"][0]), ["passed"; 11]);
    assert_eq!(verdicts(&report["engines"][1]), ["passed"; 9]);
    for (engine, keys, bound) in [(0, 700, "1.00e-2"), (1, 20_280, "3.00e-2")] {
        let name = format!("attention, DominantKey, {keys} keys");
        let mut checks = report["engines"][engine]["checks"]
            .as_array()
            .unwrap()
            .iter();
        let check = checks.find(|check| check["name"] == name).unwrap();
        assert!(check["value"].as_f64().unwrap() > 0.0);
        assert!(
            check["detail"].as_str().unwrap().ends_with(bound),
            "{check}"
        );
    }
    heterovdiff([
        "selftest", "--npu", "model", "--gpu", "none", "--only", "nothing",
    ])
    .refuses(&["no check"]);
}

#[test]
fn other_dsps_give_the_same_block() {
    let error = |dsp, described: &str| {
        let report = selftest(dsp, "block").arg("--json").prints_json();
        assert!(
            report["engines"][0]["device"]
                .as_str()
                .unwrap()
                .contains(described)
        );
        report["engines"][0]["checks"][0]["value"].as_f64().unwrap()
    };
    assert_eq!(
        error("threads=1,busy-vtcm", "1 threads, 4 MiB"),
        error("threads=8,no-clock-votes", "refused")
    );
}

fn latent_error(golden: &Golden) -> f64 {
    let folder = TempDir::new().unwrap();
    let (video, latent) = (
        folder.path().join("video.y4m"),
        folder.path().join("latent.safetensors"),
    );
    let mut command = on_qemu(golden.generate(), "");
    command.args(["--schedule", "pipeline", "--decode-on", "cpu", "--cut", "5"]);
    command
        .arg("-o")
        .arg(video)
        .arg("--save-latent")
        .arg(&latent)
        .succeeds();
    relative_l2(
        &tensor(&latent, "latent").1,
        &golden.expected("step5.latent"),
    )
}

#[test]
#[ignore = "takes minutes of QEMU"]
fn the_pipeline_matches_upstream_under_qemu() {
    for golden in Golden::all() {
        let error = latent_error(&golden);
        println!("{}: {error}", golden.folder.display());
        assert!(error <= bounds::LATENT_PAPER_CUT, "{error}");
    }
}

#[test]
fn each_fault_is_a_clear_error() {
    let faults: [(&str, &[&str]); 11] = [
        (
            "refuse-open",
            &["opening", "refused the connection", "doctor"],
        ),
        ("no-vtcm", &["start-up", "withheld VTCM"]),
        ("vtcm=0", &["start-up", "VTCM, of which it reports none"]),
        ("no-hmx-power", &["start-up", "withheld power for HMX"]),
        ("no-thread", &["start-up", "withheld a thread"]),
        ("zero-hmx", &["start-up", "HMX gave only zeros"]),
        ("die", &["running block 0", "process died"]),
        ("garble", &["running block 0", "malformed message"]),
        (
            "panic-lead",
            &[
                "running block 0",
                "context projection panicked",
                "a planted fault",
            ],
        ),
        (
            "panic-worker",
            &[
                "running block 0",
                "panicked",
                "emulated.rs:",
                "a planted fault",
            ],
        ),
        ("threads=0", &["start-up", "withheld 128-byte HVX"]),
    ];
    for (fault, words) in faults {
        let messages = selftest(fault, "block").refuses(words);
        assert!(!messages.contains("crashed"), "{fault}: {messages}");
    }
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
    doctor(edited(LIBRARY, misspell(build)).path()).refuses(&[
        "session",
        "is version",
        build,
        "cargo xtask dsp",
    ]);
}

#[test]
fn an_old_fastrpc_without_alloc2_will_do() {
    doctor(edited(DRIVER, misspell("rpcmem_alloc2")).path()).succeeds();
    doctor(edited(DRIVER, misspell("fastrpc_mmap")).path()).refuses(&["lacks fastrpc_mmap"]);
}

#[test]
fn the_phone_s_backend_finds_its_driver_and_the_library_for_its_dsp() {
    let folder = TempDir::new().unwrap();
    std::os::unix::fs::symlink(&*BUILT, folder.path().join("v73")).unwrap();
    fs::create_dir(folder.path().join("v79")).unwrap();
    fs::write(folder.path().join("v79").join(LIBRARY), "for a newer DSP").unwrap();
    let mut command = heterovdiff(["doctor"]);
    let printed = command
        .env("LD_LIBRARY_PATH", &*BUILT)
        .env("HETEROVDIFF_SKEL", folder.path())
        .succeeds();
    assert!(printed.contains("Hexagon V73 over FastRPC"), "{printed}");
}

#[test]
fn a_machine_without_fastrpc_is_at_fault_only_if_that_is_asked_for() {
    assert!(
        heterovdiff(["doctor"])
            .succeeds()
            .contains("the model stands in")
    );
    heterovdiff(["doctor", "--npu", "fastrpc"]).refuses(&["no NPU is available", DRIVER]);
}

#[test]
fn doctor_tells_a_missing_file_from_a_bad_layout_from_a_missing_import() {
    let missing = edited(LIBRARY, |_| ());
    fs::remove_file(missing.path().join(LIBRARY)).unwrap();
    doctor(missing.path()).refuses(&["file: ", "is missing"]);

    // The flags of the first segment, which follows the ELF header.
    let writable_code = edited(LIBRARY, |bytes| bytes[52 + 24] |= 2);
    doctor(writable_code.path()).refuses(&["layout: ", "two page-aligned segments"]);
    doctor(edited(LIBRARY, |bytes| bytes.truncate(100)).path()).refuses(&["layout: ", "ELF"]);
    doctor(edited(LIBRARY, |bytes| bytes[36] = 0x79).path())
        .refuses(&["layout: ", "built for V79"]);

    let strong = edited(LIBRARY, |bytes| {
        misspell("qurt_futex_wake")(bytes);
        bind_imports_strongly(bytes);
    });
    doctor(strong.path()).refuses(&["imports: ", "qurt_futex_wakX"]);
    doctor(edited(LIBRARY, misspell("qurt_futex_wake")).path())
        .refuses(&["session: ", "lacks the function qurt_futex_wak"]);
    doctor(edited(LIBRARY, misspell("handle_invoke")).path())
        .refuses(&["imports: ", "does not export"]);

    // The loader itself has one code for these.
    for folder in [writable_code, strong] {
        selftest("", "block")
            .env("HETEROVDIFF_QEMU", folder.path())
            .refuses(&["0x80000406"]);
    }
}

fn bind_imports_strongly(bytes: &mut [u8]) {
    use object::{Object, ObjectSection};
    let file = object::File::parse(&*bytes).unwrap();
    let (start, len) = file
        .section_by_name(".dynsym")
        .unwrap()
        .file_range()
        .unwrap();
    for symbol in bytes[start as usize..][..len as usize]
        .chunks_mut(16)
        .skip(1)
    {
        symbol[12] = symbol[12] & 0xF | 0x10;
    }
}

#[test]
fn bench_prints_the_dsp_s_times_beside_the_modelled_ones() {
    let report = on_qemu(
        heterovdiff(["bench", "npu", "--small", "--repeats", "1", "--json"]),
        "",
    )
    .prints_json();
    assert_eq!(report["is_hardware"], false);
    let kernels = report["kernels"].as_array().unwrap();
    let seconds = |row: &Value| row["seconds"].as_f64().unwrap();
    assert!(kernels.iter().any(|row| row["name"] == "self-attention"));
    assert!(
        kernels
            .iter()
            .chain([&report["block"]])
            .all(|row| row["modelled_seconds"].as_f64() > Some(0.0))
    );
    assert!(kernels.iter().map(seconds).sum::<f64>() <= seconds(&report["block"]));
    assert!(seconds(&report["block"]) <= report["wall_seconds"].as_f64().unwrap());
    assert!(
        heterovdiff(["bench", "npu", "--small", "--npu", "model"])
            .succeeds()
            .contains("modelled ms")
    );
}
