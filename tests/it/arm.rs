//! The Arm Linux build, under QEMU.

use std::process::Command;

use heterovdiff_reference::bounds;
use heterovdiff_reference::metrics::relative_l2;

use crate::support::*;

#[test]
#[ignore = "`cargo xtask test arm` builds the program and then runs this"]
fn the_arm_build_matches_upstream() {
    let program = std::env::var_os("HETEROVDIFF_ARM").expect("HETEROVDIFF_ARM names the program");
    let golden = Golden::all().pop().unwrap();
    for (schedule, bound) in [("fp32", bounds::FP32), ("npu", bounds::LATENT_NPU)] {
        let (folder, mut qemu) = (Folder::new(), Command::new("qemu-aarch64"));
        qemu.flags("-cpu cortex-a76 -L /usr/aarch64-linux-gnu");
        qemu.arg(&program).args(golden.generate().get_args());
        qemu.flags("--npu model --decode-on cpu --save-latent z.safetensors -o v.mp4");
        qemu.flag("--schedule", schedule)
            .current_dir(&folder)
            .succeeds();
        let latent = tensor(&folder.join("z.safetensors"), "latent").1;
        let error = relative_l2(&latent, &golden.expected("step5.latent"));
        assert!(error <= bound, "{schedule}: {error}");
    }
}
