//! Connections that break, stall or lie, and a server that is busy.

use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use super::*;

#[test]
fn a_broken_download_resumes() {
    let hub = Hub::start();
    hub.server.disturb(|request| {
        let start = request.range.map_or(0, |(start, _)| start);
        (request.transfers(SHARD)).then(|| Fault::Cut(300_000 - start))
    });
    (hub.convert_hastily()).refuses(&[SHARD, "run again to resume"]);
    assert!(hub.take_output().is_none());

    hub.server.heal();
    hub.converts(&mut hub.convert());
    assert_eq!(hub.take_fetched_folders(), ["transformer", "vae"]);
}

#[test]
fn a_resume_survives_an_error_and_an_ignored_range() {
    for next in [Fault::IgnoreRange, Fault::Status(503), Fault::ShiftRange] {
        let hub = Hub::start();
        let mut faults = [Fault::Cut(300_000), next].into_iter();
        (hub.server).disturb(move |request| request.transfers(SHARD).then(|| faults.next())?);
        hub.converts(&mut hub.convert());
    }
}

#[test]
fn a_bad_body_never_enters_the_cache() {
    let check = |fault: Fault, words: &[&str]| {
        let hub = Hub::start();
        hub.server.disturb(move |request| {
            let is_resumed = request.range.is_some_and(|(start, _)| start > 0);
            let fault = if is_resumed { &Fault::HangUp } else { &fault };
            request.transfers(SHARD).then(|| fault.clone())
        });
        assert_mentions(&hub.convert_hastily().refuses(words), &[SHARD]);
        assert!(!hub.blob(SHARD).exists());
        hub.server.heal();
        hub.converts(&mut hub.convert());
    };
    thread::scope(|scope| {
        for (fault, word) in [
            (Fault::Flip(300_000), "hash"),
            (Fault::Short(300_000), "610376 bytes"),
            (Fault::CutUnmarked(300_000), "broke"),
            (Fault::Long, "610376 bytes"),
            (Fault::LoginPage, "login"),
        ] {
            scope.spawn(move || check(fault, &[word]));
        }
    });
}

#[test]
fn a_download_goes_on_for_as_long_as_it_gets_further() {
    let hub = Hub::start();
    let mut faults = [Fault::Cut(50_000), Fault::Status(502)].into_iter().cycle();
    hub.server.disturb(move |request| {
        let start = request.range.map_or(0, |(start, _)| start);
        (request.transfers(SHARD) && start < 550_000).then(|| faults.next())?
    });
    hub.converts(&mut hub.convert_hastily());
}

#[test]
fn a_stalled_body_is_resumed_and_a_slow_one_is_not_cut_off() {
    let hub = Hub::start();
    let mut faults = [Fault::Stall(300_000), Fault::Slow].into_iter();
    hub.server
        .disturb(move |request| request.transfers(SHARD).then(|| faults.next())?);
    hub.converts(hub.convert().env("HF_HUB_DOWNLOAD_TIMEOUT", "5"));
    assert_eq!(hub.take_fetched_folders(), ["transformer", "vae"]);
}

#[test]
fn a_silent_server_is_given_up_on_within_30_seconds_and_a_full_cache_is_used() {
    let check = |is_cached, listing_timeout, silenced: Route, fault: Fault| {
        let hub = Hub::start();
        if is_cached {
            hub.converts(&mut hub.convert());
        }
        (hub.server).disturb(move |request| (request.route == silenced).then(|| fault.clone()));
        let mut convert = hub.command("convert some/DCM --vae some/DCM");
        convert.env("HF_HUB_ETAG_TIMEOUT", listing_timeout);
        convert.env("HF_HUB_DOWNLOAD_TIMEOUT", "");
        let start = Instant::now();
        if is_cached {
            convert.warns(&["using the cache", "did not answer"]);
        } else {
            convert.refuses(&["did not answer"]);
        }
        assert!(start.elapsed() < Duration::from_secs(30));
        is_cached.then(|| hub.assert_converted());
    };
    thread::scope(|scope| {
        scope.spawn(|| check(true, "", Route::Revision, Fault::Silence));
        scope.spawn(|| check(true, "1500000000", Route::Revision, Fault::Stall(10)));
        scope.spawn(|| check(true, "", Route::Revision, Fault::Late(503)));
        scope.spawn(|| check(true, "", Route::Tree, Fault::Late(503)));
        scope.spawn(|| check(false, "", Route::Revision, Fault::Silence));
        scope.spawn(|| check(false, "", Route::Contents, Fault::Silence));
    });
}

#[test]
fn a_full_cache_is_used_after_few_tries() {
    let hub = Hub::start();
    hub.converts(&mut hub.convert());
    for fault in [Fault::Status(503), Fault::LoginPage] {
        hub.server.state().requests.clear();
        hub.server.disturb(move |_| Some(fault.clone()));
        hub.convert().warns(&["using the cache"]);
        hub.assert_converted();
        assert_eq!(hub.requests_to(Route::Revision), 3);
    }
}

#[test]
fn a_loop_of_redirects_ends() {
    for route in [Route::Resolve, Route::Revision] {
        let hub = Hub::start();
        (hub.server)
            .disturb(move |request| (request.route == route).then_some(Fault::RedirectLoop));
        assert_refused(&hub.convert(), &["redirected more than 10 times"]);
    }
}

#[test]
fn a_busy_server_is_asked_again_when_it_says() {
    let check = |route: Route, fault: Fault| {
        let hub = Hub::start();
        let (times, asked) = mpsc::channel();
        let mut fault = Some(fault);
        hub.server.disturb(move |request| {
            (request.route == route)
                .then(|| times.send(Instant::now()))?
                .unwrap();
            fault.take()
        });
        hub.converts(&mut hub.convert());
        let [first, second] = [(); 2].map(|()| asked.try_recv().unwrap());
        assert!(second - first >= Duration::from_secs(1));
    };
    thread::scope(|scope| {
        scope.spawn(|| check(Route::Revision, Fault::Busy("retry-after", "1")));
        scope.spawn(|| check(Route::Resolve, Fault::Busy("ratelimit", "\"r\";r=0;t=1")));
    });
}

#[test]
fn a_long_wait_is_left_to_the_user() {
    let hub = Hub::start();
    (hub.server).disturb(|_| Some(Fault::Busy("retry-after", "3600")));
    let message = hub.convert().refuses(&["429", "try again in 3600 s"]);
    assert!(!message.contains("check the name"), "{message}");
}
