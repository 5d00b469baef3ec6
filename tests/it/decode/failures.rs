//! What `generate` refuses for the decoder's sake, and what it keeps when a decode fails.

use std::path::PathBuf;

use rustix::process::Signal;

use super::{CPU, VAE, video_of};
use crate::support::*;

/// FP32 holds a number made of this byte, and the NPU's FP16 does not.
pub const HUGE: u8 = 0x7B;
const NAN: u8 = 0xFF;

/// The golden VAE, with `byte` throughout its first bias.
pub fn broken_vae(byte: u8) -> (Folder, PathBuf) {
    let mut bytes = read(&Golden::small().checkpoint().join(VAE));
    let tensors = safetensors::SafeTensors::deserialize(&bytes).unwrap();
    let bias = tensors.tensor("decoder.conv_in.bias").unwrap().data();
    let (start, len) = (bias.as_ptr().addr() - bytes.as_ptr().addr(), bias.len());
    bytes[start..][..len].fill(byte);
    let folder = Folder::new();
    let path = folder.write("vae.safetensors", bytes);
    (folder, path)
}

#[test]
fn a_job_is_refused_early_and_a_failure_keeps_the_latent() {
    let (golden, folder) = (Golden::small(), Folder::new());
    let output = folder.join("clip.safetensors");
    let generate = || {
        let mut command = golden.generate();
        command.flags("--schedule fp32 -o").arg(&output);
        command
    };
    generate()
        .flags("--memory 100K")
        .refuses(&["needs at least", "MiB"]);
    let (_folder, vae) = broken_vae(NAN);
    generate().flag("--vae", vae).refuses(&["conv_in.bias"]);
    assert_eq!(names(&folder), [""; 0]);

    let kept = folder.join("clip.latent.safetensors");
    limited("ulimit -f 100", &generate()).refuses(&["too large", kept.to_str().unwrap()]);
    assert!(!output.exists());

    let (video, _) = video_of(golden.command("decode").flags(CPU).flag("--latent", &kept));
    assert_close("the video", &video, &golden.expected("video"));
}

#[test]
fn a_gpu_process_does_not_inherit_the_decoder() {
    let (folder, (_folder, vae)) = (Folder::new(), broken_vae(HUGE));
    let flags = "--gpu-process --cut 2 --decode-on npu --save-latent z.safetensors --vae";
    let mut command = Golden::small().generate_speck(&folder, 0);
    command.flags("--prompt a -o clip.y4m").flags(flags);
    command
        .arg(vae)
        .warns(&["the NPU failed: decoding", "the CPU decodes"]);
    assert_eq!(names(&folder), ["clip.y4m", "z.safetensors"]);
}

#[test]
fn a_lost_terminal_stops_the_job_in_good_order_unless_that_is_ignored() {
    for (trap, prompts, code) in [(":", 400, 130), ("trap '' HUP", 20, 0)] {
        let folder = Folder::new();
        let mut command = Golden::small().generate_speck(&folder, prompts);
        command.flags("--schedule fp32 -o v.y4m");
        let mut running = Running::start(&mut limited(trap, &command));
        running.next_line();
        running.signal(Signal::HUP);
        running.signal(Signal::HUP);
        let (ended, said) = running.wait();
        assert_eq!(ended, Some(code), "{said}");
    }
}
