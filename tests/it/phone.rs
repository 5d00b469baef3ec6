//! `generate` with a phone's defaults, which take both engines for hardware: the DSP under QEMU
//! behind the name of FastRPC's library, and the fake Adreno driver in front of PoCL.

use std::{path::Path, process::Command};

use serde_json::Value;

use crate::npu::BUILT;
use crate::support::*;

/// Builds the fake driver in `folder`.
pub fn build_adreno(folder: &Path) {
    Command::new("cc")
        .flags("-shared -fPIC -o adreno.so")
        .arg(in_repository("host/tests/it/gpu/fake_adreno.c"))
        .flags("-Wl,--no-as-needed -l:libOpenCL.so.1")
        .current_dir(folder)
        .succeeds();
}

/// Gives `command` the fake driver of `folder`.
pub fn on_adreno<'a>(command: &'a mut Command, folder: &Path) -> &'a mut Command {
    command
        .env("OPENCL_DYLIB_PATH", folder.join("adreno.so"))
        .envs([("FAKE_FOLDER", folder), ("HETEROVDIFF_CACHE", folder)])
        .envs([("FAKE_EXTENSIONS", ""), ("FAKE_FAULTS", "only-direct")])
}

/// The report and the notices of one frame of `side` pixels a side, made on this `dsp`.
fn generate(folder: &Path, side: &str, dsp: &str) -> (Value, String) {
    let mut command = Golden::small().command("generate --prompt a --sigmas 1 --frames 1 --json");
    command
        .args(["--width", side, "--height", side, "-o", "clip.y4m"])
        .current_dir(folder)
        .envs([("LD_LIBRARY_PATH", &*BUILT), ("HETEROVDIFF_SKEL", &*BUILT)])
        .env("HETEROVDIFF_QEMU_DSP", dsp);
    let [report, notices] = on_adreno(&mut command, folder).exits_with(&[0]);
    (serde_json::from_str(&report).unwrap(), notices)
}

#[test]
fn either_engine_may_decode_unless_it_has_no_room() {
    let folder = Folder::new();
    build_adreno(&folder);
    let decoders =
        |report: &Value| ["gpu", "npu"].map(|engine| report["rates"][engine]["decode"].is_f64());

    let (report, notices) = generate(&folder, "16", "");
    assert_eq!(decoders(&report), [true, true]);
    assert!(!notices.contains("warning"), "{notices}");

    let (report, notices) = generate(&folder, "64", "map=6");
    assert!(
        notices.contains("memory limit; decoding on the GPU"),
        "{notices}"
    );
    assert_eq!(decoders(&report), [true, false]);
    assert_eq!(report["videos"][0]["decode_on"], "gpu");
    // The NPU's blocks were still timed.
    assert!(report["rates"]["npu"]["block"].is_f64() && report["failures"][0].is_null());
}
