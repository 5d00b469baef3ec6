//! What a server says of one file, for when the listing gave only its name.

use ring::digest::{SHA256, digest};

use super::hash::{Hash, hex};
use super::http::{Hub, Want, extent, header, tag};
use super::retry::{Failure, Kind, Retries};
use super::settings;

pub(super) struct Description {
    pub(super) size: u64,
    /// The Hub's is the file's hash. A mirror's may be anything.
    pub(super) tag: String,
}

impl Description {
    /// `needs_hash` says that the server gives hashes, or may.
    pub(super) fn ask(hub: &Hub, route: &str, needs_hash: bool) -> Result<Self, Failure> {
        let timeout = settings::download_timeout();
        let once = || {
            let response = hub.ask(route, Want::Description, timeout)?;
            let linked_size = header(&response, "x-linked-size");
            // The Hub sends the two together.
            let is_lost = linked_size.is_some() && header(&response, "x-linked-etag").is_none();
            let is_enough = |tag: &&str| Hash::parse(tag).is_some() || !(needs_hash || is_lost);
            let size = linked_size.map_or_else(|| extent(&response)?.1, |size| size.parse().ok());
            match (size, tag(&response).filter(is_enough)) {
                (Some(size), Some(tag)) => Ok(Self {
                    size,
                    tag: tag.into(),
                }),
                _ => Err(Kind::Passing.because(
                    "the answer lacks the file's size or hash: check any proxy or mirror, and \
                     whether the network wants a login",
                )),
            }
        };
        let ask = || Retries::for_file(timeout).run(once);
        // One answer with no hash may only have lost it.
        ask().and_then(|first| {
            if first.hash().is_some() {
                Ok(first)
            } else {
                ask()
            }
        })
    }

    pub(super) fn hash(&self) -> Option<Hash> {
        Hash::parse(&self.tag)
    }

    /// Python's name for the blob, if that is safe in a path.
    pub(super) fn python_name(&self) -> Option<&str> {
        let is_plain = |c: u8| c.is_ascii_alphanumeric() || b"-_".contains(&c);
        (self.tag.len() <= 128 && self.tag.bytes().all(is_plain)).then_some(&self.tag)
    }

    /// A name for this version of the file at `route` alone, which cannot be taken for a hash.
    pub(super) fn unique_name(&self, route: &str) -> String {
        let identity = format!("{route} {} {}", self.size, self.tag);
        format!("etag-{}", &hex(digest(&SHA256, identity.as_bytes()))[..32])
    }
}
