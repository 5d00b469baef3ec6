//! The decoders on every engine, their bands and their memory, and the `decode` command.

mod accuracy;
mod command;
pub mod failures;
mod memory;
mod real_size;
mod scales;
mod taehv;

use std::process::Command;

use heterovdiff::host::Region;
use heterovdiff::host::decoder::{Backend, format};
use heterovdiff_reference::decoder::Case;
use heterovdiff_reference::metrics::psnr;
use serde_json::Value;

use crate::support::*;

const WHOLE: usize = usize::MAX;
const MIB: u64 = 1 << 20;
/// 49 frames of 832x480.
const REAL: [usize; 3] = [13, 60, 104];

const VAE: &str = "vae/diffusion_pytorch_model.safetensors";

const CPU: &str = "--decode-on cpu";
const GPU: &str = "--decode-on gpu";
const MODEL: &str = "--decode-on npu --npu model";
const QEMU: &str = "--decode-on npu --npu qemu";

/// `decode` of the golden set's final latent.
fn decode(golden: &Golden) -> Command {
    let mut command = golden.command("decode --tensor step5.latent");
    command.flag("--latent", golden.expected_file());
    command
}

/// The video and the report.
fn video_of(command: &mut Command) -> (Vec<f32>, Value) {
    let folder = Folder::new();
    let output = folder.join("video.safetensors");
    let report = command.arg("--json").flag("-o", &output).prints_json();
    (tensor(&output, "video").1, report)
}

#[track_caller]
fn at_least(bound: f64, what: impl std::fmt::Debug, actual: &[f32], expected: &[f32]) {
    let quality = psnr(actual, expected);
    println!("{what:?}: {quality:.1} dB");
    assert!(quality >= bound, "{what:?}: {quality} dB");
}

fn on(backend: &mut dyn Backend, case: &Case, band_rows: usize) -> Vec<f32> {
    let plan = case.plan(format(backend.engine()), band_rows);
    let weights = Region::new(backend.allocator(), "decoder", case.program.weights_len()).unwrap();
    case.store(&mut weights.write().unwrap()).unwrap();
    let mut engine = backend.open(&weights, &plan).unwrap();
    case.decode(&plan, &mut *engine).unwrap()
}
