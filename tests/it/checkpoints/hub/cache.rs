//! The cache: damaged, outdated, full, read-only, and shared with other runs and with Python.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::mpsc;
use std::time::Duration;

use super::*;

fn filled() -> Hub {
    let hub = Hub::start();
    hub.converts(&mut hub.convert());
    hub.take_fetched();
    hub
}

/// Changes a byte, and leaves the size and the time of modification as they were.
fn flip(path: PathBuf, offset: u64) {
    let byte = read(&path)[offset as usize] ^ 1;
    let file = File::options().write(true).open(path).unwrap();
    let modified = file.metadata().unwrap().modified().unwrap();
    file.write_all_at(&[byte], offset).unwrap();
    file.set_modified(modified).unwrap();
}

#[test]
fn a_damaged_file_is_fetched_again_and_refused_offline() {
    let hub = filled();
    let whole = read(&hub.blob(SHARD));
    let rewrite = |parts: &[&[u8]]| fs::write(hub.blob(SHARD), parts.concat()).unwrap();
    let damages: [(&str, &dyn Fn()); 4] = [
        (SHARD, &|| flip(hub.blob(SHARD), 300_002)),
        (VAE_CONFIG, &|| flip(hub.blob(VAE_CONFIG), 200)),
        (SHARD, &|| rewrite(&[&whole[..300_000]])),
        // As the first release leaves a download that it resumed, and it saves no listing.
        (SHARD, &|| {
            rewrite(&[&whole[..300_000], &whole]);
            fs::remove_dir_all(hub.cached("trees")).unwrap();
        }),
    ];
    for (name, damage) in damages {
        damage();
        let blob = hub.blob(name).canonicalize().unwrap();
        let advice = format!("delete {}", blob.display());
        assert_refused(&hub.convert_offline(), &[name, &advice]);
        hub.convert().warns(&[name, "damaged"]);
        hub.assert_converted();
        assert_eq!(hub.take_fetched(), [name]);
    }
}

#[test]
fn a_part_that_the_first_release_left_is_resumed_if_it_is_right() {
    let hub = filled();
    let (blob, whole) = (hub.blob(SHARD), read(&hub.blob(SHARD)));
    for (part, sent) in [
        (whole[..300_000].to_vec(), whole.len() - 300_000),
        (whole[4..300_004].to_vec(), 2 * whole.len() - 300_000),
        (whole.repeat(2), whole.len()),
    ] {
        fs::remove_file(&blob).unwrap();
        fs::write(blob.with_extension("part"), part).unwrap();
        hub.converts(&mut hub.convert());
        assert_eq!(hub.server.state().sent.remove(SHARD), Some(sent));
    }
}

#[test]
fn a_new_commit_costs_only_the_files_that_changed() {
    let hub = filled();
    let encode = || hub.command("encode --model some/DCM --prompt=a");
    hub.server.state().repository.put("README.md", "News");
    hub.converts(&mut hub.convert());
    assert_eq!(hub.take_fetched(), [""; 0]);

    // What only an earlier commit fetched still serves offline.
    encode().succeeds();
    hub.server.state().repository.put("README.md", "More");
    hub.converts(&mut hub.convert());
    encode().env("HF_HUB_OFFLINE", "1").succeeds();
}

#[test]
fn two_commits_are_never_mixed() {
    let hub = filled();
    let old_commit = hub.server.state().repository.commit();
    let copy = Folder::new();
    for (name, file) in &repository().files {
        copy.write(name, &file.bytes);
    }
    for name in [SHARD, VAE] {
        flip(copy.join(name), 300_002);
        (hub.server.state().repository).put(name, read(&copy.join(name)));
    }
    (hub.server).disturb(|request| request.transfers(VAE).then_some(Fault::Flip(0)));
    hub.convert().refuses(&[VAE]);
    let old = format!("some/DCM@{old_commit}");
    hub.convert_offline()
        .refuses(&[VAE, "not in the cache", &old]);
    let mut old = hub.command(&format!("convert {old}"));
    hub.converts(old.env("HF_HUB_OFFLINE", "1"));

    hub.server.heal();
    hub.convert().succeeds();
    assert!(hub.take_output().unwrap() == converted(&[&copy]));
}

#[test]
fn half_a_checkpoint_is_not_taken_for_one_without_a_config() {
    for lacks_tree_route in [false, true] {
        let hub = Hub::start();
        hub.server.state().repository.lacks_tree_route = lacks_tree_route;
        (hub.server).disturb(|request| (request.name == VAE_CONFIG).then_some(Fault::Status(400)));
        hub.convert().refuses(&[VAE_CONFIG]);
        assert_refused(&hub.convert_offline(), &[VAE_CONFIG, "not in the cache"]);
    }
}

#[test]
fn free_space_is_checked_for_all_shards_before_the_first() {
    let hub = Hub::start();
    let mounts = "mkdir hub; mount -t tmpfs -o size=2m none hub";
    with_mounts(mounts, &hub.convert()).refuses(&["needs 2.31 MiB", "free", "HF_HOME"]);
    assert_eq!(hub.take_fetched(), ["DCM_WAN/transformer/config.json"]);
}

#[test]
fn a_read_only_cache_serves_even_a_new_commit() {
    let hub = filled();
    hub.converts(&mut with_mounts(READ_ONLY, &hub.convert_offline()));
    hub.server.state().repository.put("README.md", "News");
    hub.converts(&mut with_mounts(READ_ONLY, &hub.convert()));
    flip(hub.blob(SHARD), 300_002);
    with_mounts(READ_ONLY, &hub.convert()).refuses(&[SHARD, "damaged", "Read-only"]);
}

#[test]
fn a_full_standard_error_does_not_stop_a_repair() {
    let hub = filled();
    flip(hub.blob(SHARD), 300_002);
    hub.converts(&mut limited("exec 2>/dev/full", &hub.convert()));
}

#[test]
fn two_runs_on_one_cache_wait_for_each_other() {
    let hub = Hub::start();
    let (holder, held) = mpsc::channel();
    (hub.server)
        .disturb(move |request| (request.transfers(VAE)).then(|| Fault::Hold(holder.clone())));
    let start = |output| {
        let mut convert = heterovdiff("convert some/DCM -o");
        hub.direct(convert.arg(output));
        Running::start(convert.env("HF_HUB_DOWNLOAD_TIMEOUT", "600"))
    };
    let first = start("first");
    let release = held.recv_timeout(Duration::from_secs(60)).unwrap();
    hub.server.heal();
    let mut second = start("output");
    assert_mentions(&second.next_notice(), &["waiting", VAE]);
    // The lock is the one that Python takes.
    let lock = format!("hub/.locks/models--some--DCM/{}.lock", hub.hash(VAE));
    assert!(File::open(hub.home.join(lock)).unwrap().try_lock().is_err());
    drop(release);
    assert_eq!([first.wait().0, second.wait().0], [Some(0); 2]);
    hub.assert_converted();
    assert_eq!(hub.take_fetched_folders(), ["transformer", "vae"]);
}

#[test]
fn python_takes_our_files_and_we_take_its() {
    let hub = filled();
    let mut download = Command::new("hf");
    hub.direct(download.flags("download some/DCM --include DCM_WAN/t* --include DCM_WAN/vae/*"));
    download.env("HF_HUB_DISABLE_UPDATE_CHECK", "1");
    download.env("HF_HUB_DISABLE_TELEMETRY", "1").succeeds();
    // It takes some of them compressed, so their sizes differ.
    let sent = std::mem::take(&mut hub.server.state().sent);
    assert!(!sent.is_empty());
    assert!(
        !sent
            .keys()
            .any(|name| name.contains("/vae/") || name.contains("/transformer/"))
    );

    let mut encode = hub.command("encode --model some/DCM --prompt=a");
    encode.succeeds();
    assert_eq!(hub.take_fetched(), [""; 0]);
    encode.env("HF_HUB_OFFLINE", "1").succeeds();
}
