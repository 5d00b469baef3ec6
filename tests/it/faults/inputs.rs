//! Inputs that change while they are in use, or are not what their names say.

use std::{
    fs::{self, File, Permissions},
    os::unix::fs::{FileExt, PermissionsExt},
    path::Path,
    process::Command,
};

use safetensors::tensor::Metadata;

use super::disk::*;
use crate::{checkpoints::converted, support::*};

const SHARD: &str = "m/transformer/diffusion_pytorch_model-00002-of-00003.safetensors";
/// More than a stream has in hand at once.
const VIDEOS: usize = 8;
/// Ends a hang.
const A_MINUTE: &str = "set -- timeout -s KILL 60 \"$@\"";

/// Changes every weight a little, in place, and sets the time back as `cp -p` does.
fn edit(path: &Path) {
    let mut bytes = read(path);
    // In an artifact the tensors start a page.
    let find = |text: &[u8]| bytes.windows(text.len()).position(|part| part == text);
    let start = find(b"data_offsets").unwrap() / 4096 * 4096;
    let data = start + 8 + u64::from_le_bytes(*bytes[start..].first_chunk().unwrap()) as usize;
    let header: Metadata = serde_json::from_slice(&bytes[start + 8..data]).unwrap();
    for word in bytes[data..][..header.data_len()].chunks_exact_mut(4) {
        word[2] ^= 0x40;
    }
    let file = File::options().write(true).open(path).unwrap();
    let modified = file.metadata().unwrap().modified().unwrap();
    file.write_all_at(&bytes, 0).unwrap();
    file.set_modified(modified).unwrap();
}

/// A folder with a checkpoint, its artifact and embeddings, and a stream from it.
fn inputs() -> (Folder, impl Fn(&Path, &str) -> Command) {
    let folder = Folder::new();
    folder.write("m.hvd", converted(&[&copy_checkpoint(&folder)]));
    let values = Vec::from_iter((0..VIDEOS * 48).map(|at| (at as f32).sin()));
    write_tensor(
        &folder.join("e"),
        "prompt_embeds",
        &[VIDEOS, 1, 48],
        &values,
    );
    let place = folder.to_owned();
    let stream = move |out: &Path, line: &str| {
        let mut command = heterovdiff("generate --frames 1 --width 16 --height 16 --sigmas 1 -q");
        command.flags("--embeds e").flags(line).current_dir(&place);
        command.flag("-o", out.join("v.y4m"));
        command
    };
    (folder, stream)
}

#[test]
fn a_file_that_is_edited_in_use_gives_no_other_video() {
    let (disk, (folder, stream)) = (Disk::new(), inputs());
    for (file, line) in [
        ("m.hvd", "--model m.hvd --schedule npu"),
        (SHARD, "--model m --schedule fp32"),
        ("e", "--model m --schedule fp32"),
    ] {
        let (expected, made) = (Folder::new(), Folder::new());
        stream(&expected, line).succeeds();
        let held = disk.hold(&mut stream(&made, line), 1);
        edit(&folder.join(file));
        let (code, said) = held.finish();
        let videos = names(&made)
            .into_iter()
            .filter(|name| name.ends_with("y4m"));
        for name in videos {
            let is_same = read(&made.join(&name)) == read(&expected.join(&name));
            assert!(is_same, "{name} is of another {file}");
        }
        assert_eq!(code, Some(1), "{file}");
        assert_mentions(&said, &[file, "changed while in use"]);
    }
}

#[test]
fn a_file_in_use_may_be_renamed_replaced_linked_or_removed() {
    let (disk, (folder, stream)) = (Disk::new(), inputs());
    let (expected, made) = (Folder::new(), Folder::new());
    let line = "--model m --schedule fp32";
    stream(&expected, line).succeeds();
    let held = disk.hold(&mut stream(&made, line), 1);
    let [shard, link, other, embeds] = [SHARD, "link", "other", "e"].map(|name| folder.join(name));
    fs::set_permissions(&shard, Permissions::from_mode(0o600)).unwrap();
    fs::hard_link(&shard, link).unwrap();
    fs::copy(&shard, &other).unwrap();
    edit(&other);
    fs::rename(&other, shard).unwrap();
    fs::rename(embeds, other).unwrap();
    fs::remove_dir_all(folder.join("m")).unwrap();
    held.succeeds();
    assert_eq!(tree(&made), tree(&expected));
}

#[test]
fn a_safetensors_file_that_is_too_long_is_refused() {
    let folder = Folder::new();
    let model = copy_checkpoint(&folder);
    folder.write(SHARD, [read(&folder.join(SHARD)), vec![0; 4]].concat());
    let mut convert = heterovdiff("convert -o m.hvd");
    convert.arg(model).current_dir(&folder);
    convert.refuses(&[SHARD, "too long"]);
}

#[test]
fn a_pipe_or_a_huge_file_in_the_gpus_cache_is_a_miss() {
    let (disk, folder) = (Disk::new(), Folder::new());
    let cache = folder.join("gpu");
    let generate = || {
        let mut command = Golden::small().generate_speck(&folder, 1);
        command.flags("--schedule gpu -q -o v.y4m");
        command.env("HETEROVDIFF_CACHE", &*folder);
        command
    };
    let listed = disk.listing(&mut generate(), &cache).succeeds();
    let entry = |kind| listed.lines().find(|line| line.ends_with(kind)).unwrap();
    let huge = File::create(entry(".binary")).unwrap();
    huge.set_len(1 << 30).unwrap();
    fs::remove_file(entry(".choice")).unwrap();
    Command::new("mkfifo").arg(entry(".choice")).succeeds();
    let (_, peak) = with_peak_bytes(&limited(A_MINUTE, &generate()));
    assert!(peak < 1 << 30, "{peak} bytes");
}

#[test]
fn a_pipe_in_the_hubs_cache_is_not_waited_for() {
    let folder = Folder::new();
    let refs = folder.join("models--owner--name/refs");
    fs::create_dir_all(&refs).unwrap();
    Command::new("mkfifo").arg(refs.join("main")).succeeds();
    let mut convert = heterovdiff("convert owner/name -o m.hvd");
    convert.current_dir(&folder).env("HF_HUB_CACHE", &*folder);
    limited(A_MINUTE, &convert).refuses(&["owner/name"]);
}
