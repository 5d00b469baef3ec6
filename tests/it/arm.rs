//! The Arm Linux build, under QEMU.

use std::process::Command;

use heterovdiff_reference::bounds;
use heterovdiff_reference::metrics::relative_l2;

use crate::support::{Golden, Run, tensor};

#[test]
#[ignore = "`cargo xtask test arm` builds the program and then runs this"]
fn the_arm_build_matches_upstream() {
    let program = std::env::var_os("HETEROVDIFF_ARM").expect("HETEROVDIFF_ARM names the program");
    let golden = Golden::all().pop().unwrap();
    let folder = tempfile::tempdir().unwrap();
    let latent = folder.path().join("latent.safetensors");
    for (schedule, bound) in [("fp32", bounds::FP32), ("npu", bounds::LATENT_NPU)] {
        Command::new("qemu-aarch64")
            .args(["-cpu", "cortex-a76", "-L", "/usr/aarch64-linux-gnu"])
            .arg(&program)
            .args(golden.generate().get_args())
            .args([
                "--schedule",
                schedule,
                "--npu",
                "model",
                "--decode-on",
                "cpu",
                "--save-latent",
            ])
            .arg(&latent)
            .arg("-o")
            .arg(folder.path().join(format!("{schedule}.mp4")))
            .succeeds();
        let error = relative_l2(
            &tensor(&latent, "latent").1,
            &golden.expected("step5.latent"),
        );
        assert!(error <= bound, "{schedule}: {error}");
    }
}
