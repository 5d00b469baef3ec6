//! The fast decoder, and previews.

use heterovdiff_reference::bounds::{DECODER_GPU_DB, DECODER_NPU_DB};

use super::{CPU, GPU, MODEL, at_least, video_of};
use crate::support::*;

#[test]
fn taehv_matches_pytorch() {
    let expected = tensor(&taehv(), "video").1;
    let video = |flags| {
        let mut command = heterovdiff("decode");
        command.flag("--taehv", taehv()).flag("--latent", taehv());
        video_of(command.flags(flags)).0
    };
    assert_close("CPU", &video(CPU), &expected);
    at_least(DECODER_NPU_DB, "NPU", &video(MODEL), &expected);
    at_least(DECODER_GPU_DB, "GPU", &video(GPU), &expected);
}

#[test]
fn a_preview_is_the_fast_decode() {
    let (golden, folder) = (Golden::small(), Folder::new());
    let mut generate = golden.generate();
    generate.flags("--schedule fp32 --save-latent z.safetensors -o full.mp4 --preview");
    let fast = heterovdiff("decode --decode-on cpu --latent z.safetensors -o fast.mp4 --taehv");
    for mut command in [generate, fast] {
        command.arg(taehv()).current_dir(&folder).succeeds();
    }
    let [preview, fast, full] =
        ["full.preview.mp4", "fast.mp4", "full.mp4"].map(|name| read(&folder.join(name)));
    assert!(preview == fast && preview != full);
}

#[test]
fn a_preview_that_cannot_be_made_is_refused_before_the_first_step() {
    let folder = Folder::new();
    let generate = |flags: &str| {
        let mut command = Golden::small().generate_speck(&folder, 0);
        command.flags("--prompt a --schedule fp32 -o v.mp4 --preview");
        command.arg(taehv()).flags(flags);
        command
    };
    generate("--memory 1K").refuses(&["the preview", "needs at least"]);
    generate("--report v.preview.mp4").refuses(&["both the report and a preview"]);
    generate("--taehv a --vae b").refuses(&["cannot be used with"]);
    assert_eq!(names(&folder), [""; 0]);
}
