//! What a commit holds: the name, size and hash of each file.

use std::collections::BTreeMap;
use std::io::Read;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::hash::Hash;
use super::http::{Hub, Want, broken, header};
use super::retry::{Failure, Kind, Retries};
use super::{Address, settings};

/// A silent server is given up on within 30 s, whatever is set: the manuals of some mirrors advise
/// a time-out of years, for the sake of Python's requests about files.
const MAX_TIMEOUT: Duration = Duration::from_secs(20);
/// The Hub puts 1,000 names on a page.
const MAX_PAGES: usize = 200;
const MAX_PAGE_BYTES: u64 = 64 << 20;

/// `None` where only the name is known.
pub(super) type Files = BTreeMap<String, Option<Entry>>;

pub(super) struct Listing {
    pub(super) commit: Hash,
    pub(super) files: Files,
    /// The hashes failed to arrive, which does not show that the server has none.
    pub(super) lost_hashes: bool,
}

/// In the form in which the Python client saves it.
#[derive(Clone, Deserialize, PartialEq, Serialize)]
pub(super) struct Entry {
    pub(super) size: u64,
    blob_id: Hash,
    #[serde(skip_serializing_if = "Option::is_none")]
    lfs_sha256: Option<Hash>,
    #[serde(skip_serializing_if = "Option::is_none")]
    lfs_size: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    xet_hash: Option<Hash>,
}

impl Entry {
    pub(super) fn new(size: u64, hash: Hash) -> Self {
        Self {
            size,
            blob_id: hash,
            lfs_sha256: None,
            lfs_size: None,
            xet_hash: None,
        }
    }

    /// Of the contents. For a large file, Git holds only a pointer to them.
    pub(super) fn hash(&self) -> &Hash {
        self.lfs_sha256.as_ref().unwrap_or(&self.blob_id)
    }
}

#[derive(Deserialize)]
struct Revision {
    sha: Hash,
    siblings: Vec<Sibling>,
}

#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
}

#[derive(Deserialize)]
struct Node {
    r#type: String,
    path: String,
    size: Option<u64>,
    oid: Option<String>,
    lfs: Option<Lfs>,
    #[serde(rename = "xetHash")]
    xet_hash: Option<String>,
}

#[derive(Deserialize)]
struct Lfs {
    oid: String,
    size: u64,
}

impl Node {
    /// `None` if a hash is missing or masked.
    fn entry(&self) -> Option<Entry> {
        Some(Entry {
            size: self.size?,
            blob_id: Hash::parse(self.oid.as_ref()?)?,
            lfs_sha256: match &self.lfs {
                Some(lfs) => Some(Hash::parse(&lfs.oid)?),
                None => None,
            },
            lfs_size: self.lfs.as_ref().map(|lfs| lfs.size),
            xet_hash: self.xet_hash.as_deref().and_then(Hash::parse),
        })
    }
}

/// Pins the revision to a commit, and lists that.
pub(super) fn list(hub: &Hub, address: &Address<'_>, is_cached: bool) -> Result<Listing, Failure> {
    let timeout = settings::listing_timeout().min(MAX_TIMEOUT);
    let retries = Retries::for_listing(timeout, is_cached);
    let timeout = || timeout.min(retries.time_left());
    let api = format!("api/models/{}", address.repository);
    let route = format!("{api}/revision/{}", address.revision);
    let (revision, _) = retries.run(|| page::<Revision>(hub, &route, timeout()))?;
    let names = revision.siblings.into_iter();
    let mut listing = Listing {
        commit: revision.sha,
        files: names.map(|file| (file.rfilename, None)).collect(),
        lost_hashes: false,
    };
    let mut query = "recursive=true&expand=false".to_owned();
    for _ in 0..MAX_PAGES {
        let route = format!("{api}/tree/{}?{query}", listing.commit);
        let ask = || {
            retries
                .few()
                .run(|| page::<Vec<Node>>(hub, &route, timeout()))
        };
        let is_refusal = |failure: &Failure| matches!(failure.kind, Kind::Absent | Kind::Lasting);
        // Not every mirror has this route, and each file is then asked about. The hashes are worth
        // a second try.
        let answer = ask().or_else(|why| if is_refusal(&why) { ask() } else { Err(why) });
        let (nodes, next) = match answer {
            // After a silence, waiting for a file as well would take too long.
            Err(failure) if failure.kind != Kind::Silent => {
                listing.lost_hashes = !is_refusal(&failure);
                break;
            }
            other => other?,
        };
        for node in nodes.iter().filter(|node| node.r#type == "file") {
            listing.files.insert(node.path.clone(), node.entry());
        }
        let Some(next) = next else { break };
        query = next;
    }
    Ok(listing)
}

/// A page, and the query for the next. The rest of a mirror's link may name the Hub itself.
fn page<T: DeserializeOwned>(
    hub: &Hub,
    route: &str,
    timeout: Duration,
) -> Result<(T, Option<String>), Failure> {
    let response = hub.ask(route, Want::Listing, timeout)?;
    let mut links = header(&response, "link").unwrap_or_default().split('<');
    let next = links.find_map(|link| {
        let (url, _) = link
            .split_once('>')
            .filter(|(_, rel)| rel.contains("next"))?;
        Some(url.split_once('?')?.1.to_owned())
    });
    // Limited after decompression.
    let mut json = Vec::new();
    let mut body = response.into_body().into_reader().take(MAX_PAGE_BYTES);
    body.read_to_end(&mut json)
        .map_err(|why| broken(why.into(), "the server"))?;
    let page = serde_json::from_slice(&json).map_err(|_| {
        Kind::Passing.because(
            "the answer is not a listing of files: check HF_ENDPOINT, and whether the network \
             wants a login",
        )
    })?;
    Ok((page, next))
}
