//! Seeded schedules of network faults.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread;

use heterovdiff_reference::Rng;

use super::super::synthetic::MICRO;
use super::repository::is_weights;
use super::server::Request;
use super::*;

const SCHEDULES: u64 = 200;
/// They mostly wait.
const THREADS: u64 = 20;

fn random_fault(rng: &mut Rng) -> Fault {
    let at = rng.below(1 << 20);
    match rng.below(16) {
        0 => Fault::Status([500, 502, 503, 504][at % 4]),
        1 => Fault::Status([401, 403, 404, 416, 429][at % 5]),
        2 => Fault::Busy("retry-after", ["0", "1", "tomorrow"][at % 3]),
        3 => Fault::LoginPage,
        4 => Fault::RedirectLoop,
        5 => Fault::IgnoreRange,
        6 => Fault::ShiftRange,
        7 | 8 => Fault::Flip(at),
        9 | 10 => Fault::Cut(at),
        11 => Fault::CutUnmarked(at),
        12 => Fault::Short(at),
        13 => Fault::Long,
        14 => [Fault::Stall(at), Fault::Silence][at % 2].clone(),
        _ => Fault::HangUp,
    }
}

/// A few kinds of fault, which strike at some rate. Transfers of weights suffer most.
fn schedule(seed: u64) -> impl FnMut(&Request) -> Option<Fault> + Send {
    let mut rng = Rng::new(seed);
    let faults = Vec::from_iter((0..=rng.below(4)).map(|_| random_fault(&mut rng)));
    let [weights, others] = [[40, 70, 90], [0, 15, 50]].map(|rates| rates[rng.below(3)]);
    move |request| {
        let is_weights = request.is_transfer() && is_weights(&request.name);
        let percent = if is_weights { weights } else { others };
        let fault = &faults[rng.below(faults.len())];
        (rng.below(100) < percent).then(|| fault.clone())
    }
}

#[test]
fn under_any_faults_the_artifact_is_right_or_absent_and_a_rerun_gives_it() {
    let (checkpoint, _) = MICRO.write();
    let (repository, right) = (Repository::of(&checkpoint), converted(&[&checkpoint]));
    let (outcomes, wrong) = (Mutex::new([0; 2]), Mutex::new(Vec::new()));
    let play = |server: &Server, seed| {
        let hub = Hub::on(server.clone());
        let run = |command: &mut Command| {
            let status = command.output().unwrap().status;
            match (status.code(), hub.take_output()) {
                (Some(0), Some(output)) if output == right => Ok(true),
                (Some(0), _) => Err("a wrong artifact".to_owned()),
                (Some(1), None) => Ok(false),
                _ => Err(status.to_string()),
            }
        };
        let (mut faults, struck) = (schedule(seed), Arc::new(AtomicBool::new(false)));
        let flag = Arc::clone(&struck);
        server.disturb(move |request| faults(request).inspect(|_| flag.store(true, Relaxed)));
        let timeouts = [
            ("HF_HUB_ETAG_TIMEOUT", "1"),
            ("HF_HUB_DOWNLOAD_TIMEOUT", "1"),
        ];
        let has_succeeded = run(hub.convert().envs(timeouts))?;
        server.heal();
        if !run(&mut hub.convert())? {
            return Err("the rerun failed".to_owned());
        }
        outcomes.lock().unwrap()[usize::from(has_succeeded)] += u64::from(struck.load(Relaxed));
        Ok(())
    };
    thread::scope(|scope| {
        for first in 0..THREADS {
            let (server, play, wrong) = (Server::start(repository.clone(), None), &play, &wrong);
            scope.spawn(move || {
                for seed in (first..SCHEDULES).step_by(THREADS as usize) {
                    let fault = play(&server, seed).err().map(|why| (seed, why));
                    wrong.lock().unwrap().extend(fault);
                }
            });
        }
    });
    let [refused, survived] = outcomes.into_inner().unwrap();
    println!("of {SCHEDULES} schedules, {survived} were survived and {refused} ended in an error");
    assert_eq!(wrong.into_inner().unwrap(), []);
    assert!(refused.min(survived) >= SCHEDULES / 10);
}
