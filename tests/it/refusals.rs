//! How `generate` fails.

use std::{fs, path::Path};

use half::bf16;
use heterovdiff_reference::{bounds, metrics::relative_l2};
use safetensors::SafeTensors;

use crate::checkpoints::converted;
use crate::support::*;

#[test]
fn each_refusal_is_quick_small_and_leaves_nothing() {
    let (golden, folder) = (Golden::small(), Folder::new());
    let file = |name| folder.join(name);
    for (path, name, shape, value) in [
        ("e.safetensors", "prompt_embeds", &[2, 48][..], 0.5),
        ("nan.safetensors", "prompt_embeds", &[1, 48], f32::NAN),
        ("n.safetensors", "noise", &[1, 16, 1, 2, 2], 0.5),
        ("inf.safetensors", "noise", &[1, 16, 1, 2, 2], f32::INFINITY),
    ] {
        let values = vec![value; shape.iter().product()];
        write_tensor(&file(path), name, shape, &values);
    }
    fs::write(file("many.txt"), "a\n".repeat(100_001)).unwrap();
    fs::create_dir(file("folder.mp4")).unwrap();
    let before = names(&folder);
    let additions = [
        ("--report folder.mp4", "not a file"),
        ("--fps 0", "1 to 240"),
        ("--frames 48", "45 and 49"),
        ("--frames 4093 --width 4096 --height 4096", "limit"),
        ("--cut 25", "0 to 24"),
        ("--cut half", "auto or a number"),
        ("--cut 3 --schedule npu", "only the pipeline"),
        ("--cut 3 --deadline 9", "must be auto"),
        ("--deadline nan", "positive"),
        ("--memory 1K", "MiB"),
        ("--npu fastrpc", "no NPU"),
        ("--negative-prompt b", "--guidance"),
        ("--schedule npu --gpu-process", "GPU process"),
        ("--noise n.safetensors --frames 5", "is noise for 16x16"),
        ("--noise inf.safetensors", "not finite"),
        ("--save-latent z/", "not a folder"),
        ("--gpu-socket s --static-scales", "cannot be used with"),
        ("--gpu-socket many.txt", "many.txt"),
    ];
    let whole_lines = [
        ("-o v.mp4", "--prompt"),
        ("--prompt a -o v.gif", ".mp4"),
        ("--prompt a -o folder.mp4", "not a file"),
        ("--prompt a -o many.txt/v.mp4", "many.txt"),
        (
            "--prompt a -o v.safetensors --save-latent ./v.safetensors",
            "cannot be both",
        ),
        ("--prompt a -o v/ --save-latent v/z", "frames alone"),
        (
            "--prompt a --lora e.safetensors:0.5 -o e.safetensors",
            "cannot be both",
        ),
        (
            "--prompt a --taehv e.safetensors -o v.mp4 --save-latent e.safetensors",
            "cannot be both",
        ),
        ("--prompts many.txt -o v.mp4", "100000"),
        ("--embeds nan.safetensors -o v.mp4", "not finite"),
        ("--embeds e.safetensors -o e.safetensors", "cannot be both"),
        (
            "--embeds e.safetensors -o v.mp4 --guidance 5",
            "negative prompt",
        ),
    ];
    let additions = additions.map(|case| ("--prompt a -o v.mp4", case));
    let whole_lines = whole_lines.map(|case| ("", case));
    for (usual, (flags, words)) in additions.into_iter().chain(whole_lines) {
        let mut command = golden.command("generate");
        command.flags(usual).flags(flags).current_dir(&folder);
        let stderr = limited(QUICK_AND_SMALL, &command).refuses(&[words]);
        let refusal = stderr.lines().find(|line| !line.starts_with("waiting for"));
        assert!(refusal.unwrap().starts_with("error: "), "{flags}: {stderr}");
        assert_eq!(names(&folder), before, "{flags}");
    }
}

#[test]
fn a_job_too_large_for_the_emulated_npu_gets_a_warning() {
    let folder = Folder::new();
    let stderr = |flags: &str| {
        let mut command = Golden::small().command("generate --prompt a --schedule npu -q -o v.y4m");
        command.flags(flags).current_dir(&folder);
        // The limit ends the large job, which would take many minutes.
        let output = limited("ulimit -c 0; ulimit -t 1", &command).output();
        String::from_utf8(output.unwrap().stderr).unwrap()
    };
    let said = stderr("--frames 81");
    assert!(said.starts_with("warning: the CPU emulates"), "{said}");
    assert_eq!(stderr("--frames 1 --width 32 --height 32"), "");
}

#[test]
fn a_warning_numbers_a_long_prompt_by_the_whole_list() {
    let folder = Folder::new();
    let mut first = Golden::small().generate_speck(&folder, 0);
    first
        .flags("--prompt a --schedule fp32 -o v-0001.y4m")
        .succeeds();
    let mut command = Golden::small().generate_speck(&folder, 0);
    command.args(["--prompt", "a", "--prompt", &"fox ".repeat(600)]);
    command.flags("--schedule fp32 --resume -o v.y4m");
    command.warns(&["skipping 1 of 2", "prompt 2 loses"]);
}

#[test]
fn prompt_text_never_becomes_a_path_or_a_command() {
    let folder = Folder::new();
    let inner = folder.join("inner");
    fs::create_dir(&inner).unwrap();
    let prompts = [
        "../up",
        "$(touch made) `touch made`; %s {0}",
        "--resume",
        "a\u{1b}[2J/\"b\"\n",
    ];
    let mut command = Golden::small().generate_speck(&inner, 0);
    command.args(prompts.iter().flat_map(|prompt| ["--prompt", prompt]));
    let report = command
        .flags("--schedule fp32 -o v.y4m --json")
        .prints_json();
    assert_eq!(names(&folder), ["inner"]);
    assert_eq!(
        names(&inner),
        ["v-0001.y4m", "v-0002.y4m", "v-0003.y4m", "v-0004.y4m"]
    );
    assert_eq!(
        [0, 1, 2, 3].map(|video| report["videos"][video]["prompt"].text()),
        prompts
    );
}

#[test]
fn a_full_disk_loses_neither_the_earlier_video_nor_the_latent() {
    let (golden, folder) = (Golden::small(), Folder::new());
    let video = folder.write("v.safetensors", "earlier");
    let mut command = golden.generate();
    command
        .flags("--schedule fp32 -o v.safetensors")
        .current_dir(&folder);
    // Writes fail beyond 100 KiB, a third of the video.
    limited("trap '' XFSZ; ulimit -f 200", &command)
        .refuses(&["cannot write v.safetensors", "kept"]);
    assert_eq!(names(&folder), ["v.latent.safetensors", "v.safetensors"]);
    assert_eq!(read(&video), b"earlier");
    let (_, kept) = tensor(&folder.join("v.latent.safetensors"), "latent");
    assert_close("the latent", &kept, &golden.expected("step5.latent"));
}

/// Copies the denoiser to `folder`, with the first `rows` of block 1's last layer `factor` times
/// as loud.
pub fn louder(golden: &Golden, folder: &Path, rows: usize, factor: f32) {
    const FFN: usize = 224;
    let source = golden.checkpoint().join("transformer");
    for name in names(&source) {
        let mut bytes = read(&source.join(&name));
        if let Ok((header, tensors)) = SafeTensors::read_metadata(&bytes)
            && let Some(info) = tensors.info("blocks.1.ffn.net.2.weight")
        {
            let weights = &mut bytes[8 + header + info.data_offsets.0..][..2 * rows * FFN];
            for word in weights.as_chunks_mut().0 {
                *word = (bf16::from_le_bytes(*word) * bf16::from_f32(factor)).to_le_bytes();
            }
        }
        fs::write(folder.join(name), bytes).unwrap();
    }
}

#[test]
fn a_loud_block_matches_fp32() {
    let golden = Golden::small();
    for (rows, factor) in [(1, 500.0), (128, 1e7)] {
        let model = Folder::new();
        louder(&golden, &model, rows, factor);
        // FP32 then runs the same INT8 weights, which leaves the engines' own arithmetic to judge.
        let vae = golden.checkpoint();
        let artifact = model.write("loud.hvd", converted(&[&model, &"--vae", &vae]));
        let latent = |schedule| {
            let mut command = golden.generate_clip();
            command.flag("--model", &artifact);
            command.flag("--embeds", golden.expected_file());
            let [latent, _] = command.flag("--schedule", schedule).generates();
            latent
        };
        let expected = latent("fp32");
        // The loud channel is most of every norm's input, so the GPU is held only to the bound of a
        // single block's update.
        for (schedule, bound) in [
            ("npu", bounds::LATENT_NPU),
            ("gpu", bounds::BLOCK_UPDATE_GPU),
        ] {
            let error = relative_l2(&latent(schedule), &expected);
            println!("{schedule} at {factor}: {error}");
            assert!(error < bound);
        }
    }
}

#[test]
#[ignore = "takes a minute"]
fn memory_is_linear_in_the_tokens() {
    let folder = Folder::new();
    let peak_kib = |frames: &str| -> f64 {
        let mut command = Golden::small().command("generate --prompt a -q -o v.y4m --sigmas 1");
        command
            .current_dir(&folder)
            .flags("--cut 2 --width 256 --height 256 --frames");
        // The first run also compiles the GPU's kernels for this size.
        command.arg(frames).succeeds();
        (with_peak_bytes(&command).1 >> 10) as f64
    };
    // 1,024 tokens, then 5 and 10 times as many.
    let [usual, five, ten] = ["13", "77", "157"].map(peak_kib);
    println!("peak KiB: {usual}, {five}, {ten}");
    let [early, late] = [(five - usual) / 4.0, (ten - five) / 5.0];
    assert!(
        late < 1.5 * early,
        "KiB for each 1,024 tokens: {early}, then {late}"
    );
}
