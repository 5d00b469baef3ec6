//! The Hub's client. It checks each file's size and, wherever the server gives one, its hash.

mod agent;
mod cache;
mod console;
mod description;
mod download;
mod hash;
mod http;
mod listing;
mod retry;
mod settings;
mod snapshot;
mod verifier;

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use super::Address;
use crate::files::Location;
use crate::{Error, Result};
use cache::Cache;
use http::Hub;
use listing::Listing;
use retry::{Failure, Kind};
use snapshot::Snapshot;

/// A command can name several repositories, and should wait for a silent or slow Hub only once.
static LAST_SILENCE: Mutex<Option<Instant>> = Mutex::new(None);
const SILENCE_REMEMBERED: Duration = Duration::from_secs(60);

/// Asks the Hub for the revision's files. If that fails, those of an earlier run will do.
pub(super) fn locate(address: &Address<'_>) -> Result<Location> {
    let name = &address.repository;
    let cache = Cache::new(&settings::cache()?, name);
    let cached = cache.listing(address.revision);
    let (listing, hub) = match (list(address, cached.is_some()), cached) {
        (Ok((listing, hub)), _) => (listing, Ok(hub)),
        (Err(Failure { why, .. }), Some(listing)) => {
            if !settings::is_offline() {
                console::notice(format!("using the cache's copy of {name}, because {why}"));
            }
            (listing, Err(why))
        }
        (Err(Failure { why, .. }), None) => {
            bail!("{name} is not a file or folder, and cannot be downloaded: {why}")
        }
    };
    let root = Location::in_tree(Snapshot::new(address, listing, cache, hub), name.into());
    match address.inside {
        "" => Ok(root),
        inside => root
            .find(&[inside])
            .ok_or_else(|| Error::invalid(format!("{root} has no {inside}"))),
    }
}

fn list(address: &Address<'_>, is_cached: bool) -> Result<(Listing, Hub), Failure> {
    if settings::is_offline() {
        return Err(Kind::Lasting.because("HF_HUB_OFFLINE is set"));
    }
    let last_silence = || LAST_SILENCE.lock().unwrap_or_else(PoisonError::into_inner);
    if is_cached && last_silence().is_some_and(|time| time.elapsed() < SILENCE_REMEMBERED) {
        return Err(Kind::Silent.because("the Hub did not answer in time"));
    }
    let (hub, start) = (Hub::new()?, Instant::now());
    let listing = listing::list(&hub, address, is_cached).inspect_err(|failure| {
        if failure.kind == Kind::Silent || start.elapsed() > settings::DEFAULT_TIMEOUT / 2 {
            *last_silence() = Some(Instant::now());
        }
    })?;
    Ok((listing, hub))
}
