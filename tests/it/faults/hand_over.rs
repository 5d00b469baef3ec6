//! An engine that cannot start or overflows, and the one that takes over.

use std::process::Command;

use serde_json::Value;

use super::no_thread::{Refuse, sweep};
use crate::checkpoints::converted;
use crate::decode::failures::{HUGE, broken_vae};
use crate::npu::BUILT;
use crate::refusals::louder;
use crate::support::*;

/// `command` with this emulated `dsp` behind the name of FastRPC's library, so that `auto` takes it
/// for a real one.
fn on_phone(mut command: Command, dsp: &str) -> Command {
    command.envs([("LD_LIBRARY_PATH", &*BUILT), ("HETEROVDIFF_SKEL", &*BUILT)]);
    command.env("HETEROVDIFF_QEMU_DSP", dsp);
    command
}

/// The report and the warnings of a run that succeeds.
#[track_caller]
fn outcome(command: &mut Command) -> (Value, Vec<String>) {
    let [report, notices] = command.arg("--json").exits_with(&[0]);
    let warnings = notices.lines().filter(|line| line.starts_with("warning"));
    let warnings = warnings.map(String::from).collect();
    (serde_json::from_str(&report).unwrap(), warnings)
}

fn video(folder: &Folder, name: &str) -> Vec<f32> {
    tensor(&folder.join(name).with_extension("safetensors"), "video").1
}

#[test]
fn an_npu_that_cannot_start_leaves_the_job_to_the_gpu() {
    let folder = Folder::new();
    let generate = || Golden::small().generate_speck(&folder, 1);
    let mut alone = generate();
    alone.flags("--schedule gpu -o gpu.safetensors").succeeds();
    for (dsp, words) in [
        ("refuse-open", "refused"),
        ("no-vtcm", "VTCM"),
        ("round-before-scale", "attention needs"),
    ] {
        let (report, warnings) = outcome(on_phone(generate(), dsp).flags("-o v.safetensors"));
        assert_eq!((report["schedule"].text(), warnings.len()), ("gpu", 1));
        assert_mentions(report["no_npu"].text(), &[words]);
        assert_mentions(&warnings[0], &[words, "running on the GPU alone"]);
        assert!(video(&folder, "v") == video(&folder, "gpu"), "{dsp}");
    }
    // These start, and then have no room for the weights, or fail while they are timed.
    for dsp in ["map=1", "die"] {
        let (report, warnings) = outcome(on_phone(generate(), dsp).flags("-o v.safetensors"));
        assert_mentions(&warnings.concat(), &["the NPU failed", "the GPU"]);
        assert_eq!(report["videos"][0]["cut"], 8, "{dsp}");
        assert!(video(&folder, "v") == video(&folder, "gpu"), "{dsp}");
    }
}

#[test]
fn a_named_npu_that_stays_busy_is_tried_again_before_the_job_ends() {
    let folder = Folder::new();
    let mut command = Golden::small().generate_speck(&folder, 1);
    command.flags("--schedule npu --decode-on cpu -o v.y4m");
    let said = on_phone(command, "vtcm=4,late-rival,stay=99").refuses(&["tries this video again"]);
    assert_mentions(said.lines().last().unwrap(), &["is busy", "--schedule gpu"]);
}

#[test]
fn when_no_engine_may_take_over_the_way_out_is_named() {
    let folder = Folder::new();
    for (flags, words) in [
        ("--schedule npu", &["VTCM", "--schedule gpu"][..]),
        ("--gpu none", &["VTCM", "no GPU", "--schedule fp32"]),
        ("--decode-on npu", &["VTCM", "--decode-on cpu"]),
    ] {
        let mut command = on_phone(Golden::small().generate_speck(&folder, 1), "no-vtcm");
        command.flags("-o v.y4m").flags(flags).refuses(words);
    }
}

/// `generate` of a model whose block 1 has one channel beyond the NPU's 2^56, and within FP32.
fn loud() -> impl Fn(&Folder, usize) -> Command {
    let (golden, model) = (Golden::small(), Folder::new());
    louder(&golden, &model, 1, 1e19);
    let artifact = converted(&[&model, &"--vae", &golden.checkpoint()]);
    model.write("loud.hvd", artifact);
    move |folder, videos| {
        let mut command = heterovdiff("generate --frames 1 --width 32 --height 32 --sigmas 1,0.9");
        command.flag("--model", model.join("loud.hvd"));
        let (file, values) = (folder.join("e.safetensors"), vec![0.5; videos * 48]);
        write_tensor(&file, "prompt_embeds", &[videos, 1, 48], &values);
        command.flag("--embeds", file);
        command.current_dir(folder);
        command
    }
}

#[test]
fn a_video_that_overflows_on_the_npu_is_made_on_the_gpu_with_one_warning() {
    let (folder, generate) = (Folder::new(), loud());
    let (report, warnings) = outcome(generate(&folder, 3).flags("--cut 5 -o v.safetensors"));
    assert_eq!((warnings.len(), report["failures"].items().len()), (1, 3));
    assert_mentions(&warnings[0], &["overflowed", "on the NPU; the GPU makes"]);
    assert_eq!(report["videos"][2]["cut"], 8);
    let mut alone = generate(&folder, 1);
    alone.flags("--schedule gpu -o gpu.safetensors").succeeds();
    assert!(video(&folder, "v-0003") == video(&folder, "gpu"));

    let mut named = generate(&folder, 1);
    named.flags("--schedule npu -o v.y4m");
    named.refuses(&["step 0", "block 1 on the NPU", "--schedule gpu"]);
    assert!(!folder.join("v.y4m").exists());
}

#[test]
fn a_video_that_overflows_on_both_engines_names_fp32() {
    let folder = Folder::new();
    let prompt = folder.join("e.safetensors");
    write_tensor(&prompt, "prompt_embeds", &[1, 48], &[1e8; 48]);
    let generate = |flags| {
        let mut command = Golden::small().generate_speck(&folder, 0);
        command
            .flags("--embeds e.safetensors -o v.y4m")
            .flags(flags);
        command
    };
    let said = generate("--cut 5").refuses(&[]);
    let error = said.lines().last().unwrap();
    assert_mentions(error, &["on the GPU", "on the NPU", "--schedule fp32"]);
    generate("--schedule gpu").refuses(&["step 0", "block 0 on the GPU", "--schedule npu"]);
    assert!(!folder.join("v.y4m").exists());
    generate("--schedule fp32").succeeds();
}

#[test]
fn generate_decodes_on_the_cpu_what_overflows_or_does_not_fit_on_the_npu() {
    let (folder, (_folder, vae)) = (Folder::new(), broken_vae(HUGE));
    // The GPU runs the blocks, since QEMU is slow.
    let generate = |dsp, flags| {
        let mut command = Golden::small().command("generate --cut 4 --sigmas 1 --frames 1");
        command.flags("--prompt a").flags(flags).flag("--vae", &vae);
        outcome(on_phone(command, dsp).current_dir(&folder))
    };
    let (report, warnings) = generate("", "--width 16 --height 16 -o v.safetensors");
    assert_mentions(&warnings.concat(), &["the NPU failed", "the CPU decodes"]);
    assert_eq!(report["videos"][0]["decode_on"], "cpu");
    generate(
        "",
        "--width 16 --height 16 --decode-on cpu -o cpu.safetensors",
    );
    assert!(video(&folder, "v") == video(&folder, "cpu"));

    let (report, warnings) = generate("map=6", "--width 64 --height 64 -o v.y4m");
    assert_mentions(&warnings.concat(), &["memory limit; decoding on the CPU"]);
    assert_eq!(report["videos"][0]["decode_on"], "cpu");
}

#[test]
fn decode_tries_each_engine_and_at_last_the_cpu() {
    let (folder, (_folder, vae)) = (Folder::new(), broken_vae(HUGE));
    let latent = folder.join("z.safetensors");
    write_tensor(&latent, "latent", &[1, 16, 1, 2, 2], &[0.5; 64]);
    let decode = || {
        let mut command = heterovdiff("decode --latent z.safetensors");
        command.flag("--vae", &vae).current_dir(&folder);
        command
    };
    outcome(decode().flags("--decode-on cpu -o cpu.safetensors"));
    let mut both = decode();
    both.flags("--npu model").flag("--gpu", "");
    for (mut command, failures) in [(both, 2), (on_phone(decode(), "no-vtcm"), 1)] {
        let (report, warnings) = outcome(command.flags("-o v.safetensors"));
        assert_eq!(
            (report["decode_on"].text(), warnings.len()),
            ("cpu", failures)
        );
        assert_mentions(&warnings[failures - 1], &["decoding on the CPU"]);
        assert!(video(&folder, "v") == video(&folder, "cpu"));
    }
}

#[test]
fn a_named_decoder_that_overflows_gives_way_to_the_cpu() {
    let (folder, (_folder, vae)) = (Folder::new(), broken_vae(HUGE));
    let generate = |engine| {
        let mut command = Golden::small().generate_speck(&folder, 1);
        command.flags("--cut 5 --save-latent z.safetensors -o v.safetensors --decode-on");
        outcome(command.arg(engine).flag("--vae", &vae))
    };
    generate("cpu");
    let expected = video(&folder, "v");
    for engine in ["npu", "gpu"] {
        let (report, warnings) = generate(engine);
        assert_eq!(report["failures"].items().len(), 1);
        assert_mentions(&warnings.concat(), &["the CPU decodes"]);
        let mut decode = heterovdiff("decode --latent z.safetensors -o d.safetensors --decode-on");
        let (_, warnings) = outcome(decode.arg(engine).flag("--vae", &vae).current_dir(&folder));
        assert_mentions(&warnings.concat(), &["decoding on the CPU"]);
        assert!(video(&folder, "v") == expected && video(&folder, "d") == expected);
    }
}

#[test]
fn the_cpu_decodes_for_a_gpu_process_when_the_named_npu_dies() {
    let folder = Folder::new();
    let mut command = on_phone(Golden::small().generate_speck(&folder, 1), "die");
    let (report, _) = outcome(command.flags("--cut 3 --gpu-process --decode-on npu -o v.y4m"));
    assert_eq!(report["videos"][0]["decode_on"], "cpu");
}

#[test]
fn a_stream_or_a_probe_without_a_thread_ends_in_good_order() {
    let generate = |folder: &Folder| {
        let mut command = Golden::small().command("generate --prompt a --sigmas 1 --frames 1 -q");
        command.flags("--width 16 --height 16 -o v.y4m");
        command.current_dir(folder);
        command
    };
    let mut refusals = 0;
    sweep(Refuse::Nth, generate, |folder, succeeded| {
        assert_eq!(names(folder).len(), usize::from(succeeded));
        refusals += usize::from(!succeeded);
    });
    // The probe's two and the stream's four.
    assert!(refusals >= 6, "{refusals}");
}
