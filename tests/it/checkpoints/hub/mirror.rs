//! Mirrors that give no hashes, and servers that only seem to give none.

use ring::digest::SHA1_FOR_LEGACY_USE_ONLY;

use super::repository::{File, hex};
use super::*;

const WARNING: &str = "gives no hashes";

fn mirror(tag: fn(&File) -> String) -> Hub {
    let hub = Hub::start();
    hub.server.state().repository.lacks_tree_route = true;
    hub.server.state().repository.plain_tag = Some(tag);
    hub
}

#[test]
fn a_part_that_another_user_left_is_started_again() {
    for hub in [Hub::start(), mirror(|file| file.hash[..8].into())] {
        break_off(&hub);
        let read_only = "chmod 444 hub/*/blobs/*.incomplete";
        // In a namespace with no users, even root must heed a file's mode.
        let setup = format!("{read_only}; set -- unshare -U \"$@\"");
        hub.converts(&mut limited(&setup, &hub.convert()));
    }
}

/// Leaves half of [`SHARD`] in the cache.
fn break_off(hub: &Hub) {
    let mut faults = [Fault::Cut(300_000)].into_iter();
    (hub.server).disturb(move |request| {
        (request.transfers(SHARD)).then(|| faults.next().unwrap_or(Fault::RedirectLoop))
    });
    hub.convert().refuses(&[SHARD]);
    hub.server.heal();
}

#[test]
fn a_mirror_with_no_hashes_is_checked_by_size_and_etag() {
    let hub = mirror(|file| file.hash[..8].into());
    break_off(&hub);
    let [_, notices] = hub.convert().exits_with(&[0]);
    assert_eq!(notices.matches(WARNING).count(), 1, "{notices}");
    hub.assert_converted();
    assert_eq!(hub.take_fetched_folders(), ["transformer", "vae"]);
    hub.converts(&mut hub.convert_offline());

    let blob = hub.cached("blobs").join(&hub.hash(SHARD)[..8]);
    fs::write(&blob, &read(&blob)[..300_000]).unwrap();
    with_mounts(READ_ONLY, &hub.convert()).refuses(&[SHARD, "size is wrong"]);
    hub.convert().warns(&[SHARD, "damaged"]);
    hub.assert_converted();
    assert_eq!(hub.take_fetched(), [SHARD]);

    // Bytes that came under another ETag are not continued, in that run or the next.
    fs::remove_file(&blob).unwrap();
    let (server, mut faults) = (hub.server.clone(), Some(Fault::Cut(300_000)));
    server.disturb(move |request| {
        (request.transfers(SHARD)).then(|| faults.take().unwrap_or(Fault::Lose("etag")))
    });
    let mut convert = hub.convert();
    convert
        .env("HF_HUB_DOWNLOAD_TIMEOUT", "2")
        .refuses(&[SHARD, "ETag"]);
    server.heal();
    server.state().sent.clear();
    server.state().repository.plain_tag = Some(|file| file.hash[..9].into());
    hub.converts(&mut hub.convert());
    assert_eq!(hub.take_fetched(), [SHARD]);
}

#[test]
fn an_etag_that_files_share_or_that_is_a_path_does_no_harm() {
    for hub in [mirror(|_| "same".into()), mirror(|_| "../../out".into())] {
        break_off(&hub);
        hub.converts(&mut hub.convert());
        hub.converts(&mut hub.convert_offline());
        assert_eq!(names(&hub.home.join("hub")).len(), 2);
    }
}

#[test]
fn a_lost_listing_or_header_does_not_turn_the_hashes_off() {
    // So many refusals of the tree route, and so many answers that lose these headers.
    for (mut refusals, mut losses, lost) in [
        (1, 99, "x-linked"),
        (99, 1, "x-linked"),
        (99, 3, "x-linked-etag"),
        (99, 99, "x-linked-size"),
    ] {
        let hub = Hub::start();
        hub.server.disturb(move |request| {
            let (left, fault): (&mut i32, _) = match request.route {
                Route::Tree => (&mut refusals, Fault::Status(404)),
                Route::Resolve if request.name == SHARD => (&mut losses, Fault::Lose(lost)),
                _ => return request.transfers(SHARD).then_some(Fault::Flip(300_000)),
            };
            *left -= 1;
            (*left >= 0).then_some(fault)
        });
        let message = hub.convert_hastily().refuses(&[SHARD, "not have the hash"]);
        assert!(!message.contains(WARNING), "{message}");
    }
}

#[test]
fn a_broken_tree_route_is_done_without_but_its_hashes_are_not() {
    let break_tree = |hub: &Hub, fault: Fault| {
        (hub.server).disturb(move |request| (request.route == Route::Tree).then(|| fault.clone()));
    };
    for fault in [Fault::LoginPage, Fault::Status(500)] {
        let hub = Hub::start();
        break_tree(&hub, fault);
        hub.converts(&mut hub.convert());
        assert_eq!(hub.requests_to(Route::Tree), 3);
    }
    let hub = mirror(|file| file.hash[..8].into());
    break_tree(&hub, Fault::Status(500));
    hub.convert_hastily().refuses(&["lacks", "hash"]);
    // What has come without a hash still serves.
    hub.server.heal();
    hub.converts(&mut hub.convert());
    break_tree(&hub, Fault::Status(500));
    hub.converts(&mut hub.convert());
}

#[test]
fn a_hash_in_an_etag_or_from_an_earlier_run_is_checked() {
    let flip = |hub: &Hub| {
        (hub.server).disturb(|request| request.transfers(SHARD).then_some(Fault::Flip(300_000)));
        hub.convert().refuses(&[SHARD, "not have the hash"]);
        hub.server.heal();
    };
    let hub = mirror(|file| hex(&SHA1_FOR_LEGACY_USE_ONLY, &file.bytes));
    flip(&hub);
    hub.converts(&mut hub.convert());

    let hub = Hub::start();
    flip(&hub);
    hub.server.state().repository.lacks_tree_route = true;
    hub.server.state().repository.plain_tag = Some(|file| file.hash[..8].into());
    flip(&hub);
}
