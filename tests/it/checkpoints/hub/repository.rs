//! The repository `some/DCM`, and what the Hub answers about it when all is well.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use flate2::{Compression, write::GzEncoder};
use ring::digest::{Algorithm, SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use serde_json::{Value, json};

use super::server::{Reply, Request, Route};
use crate::support::read;

/// The token that has accepted a gated repository's terms.
pub const TOKEN: &str = "hf_accepted";
const PAGE: usize = 3;

pub struct File {
    pub bytes: Vec<u8>,
    /// Git's hash of a small file, and the SHA-256 of weights.
    pub hash: String,
}

#[derive(Clone, Default)]
pub struct Repository {
    pub files: BTreeMap<String, Arc<File>>,
    pub is_gated: bool,
    /// As on some mirrors.
    pub lacks_tree_route: bool,
    /// Makes it a plain file server, which has this ETag for a file, and wants a GET with a range.
    pub plain_tag: Option<fn(&File) -> String>,
}

pub fn hex(algorithm: &'static Algorithm, bytes: &[u8]) -> String {
    let digest = digest(algorithm, bytes);
    digest.as_ref().iter().map(|b| format!("{b:02x}")).collect()
}

fn git_hash(bytes: &[u8]) -> String {
    let blob = [format!("blob {}\0", bytes.len()).as_bytes(), bytes].concat();
    hex(&SHA1_FOR_LEGACY_USE_ONLY, &blob)
}

pub fn is_weights(name: &str) -> bool {
    name.ends_with(".safetensors")
}

impl Repository {
    pub fn of(checkpoint: &Path) -> Self {
        let mut repository = Self::default();
        repository.add_folder("DCM_WAN", checkpoint);
        repository
    }

    fn add_folder(&mut self, name: &str, folder: &Path) {
        for entry in folder.read_dir().unwrap().map(Result::unwrap) {
            let name = format!("{name}/{}", entry.file_name().display());
            match entry.path() {
                path if path.is_dir() => self.add_folder(&name, &path),
                path => self.put(&name, read(&path)),
            }
        }
    }

    /// Makes a new commit, and forgets the last.
    pub fn put(&mut self, name: &str, bytes: impl Into<Vec<u8>>) {
        let bytes = bytes.into();
        let hash = match is_weights(name) {
            true => hex(&SHA256, &bytes),
            false => git_hash(&bytes),
        };
        (self.files).insert(name.into(), Arc::new(File { bytes, hash }));
    }

    pub fn commit(&self) -> String {
        let starts = self.files.values().map(|file| &file.hash[..8]);
        hex(&SHA256, String::from_iter(starts).as_bytes())[..40].into()
    }

    /// `hub` and `storage` are the two hosts' addresses.
    pub fn answer(&self, request: &Request, hub: &str, storage: &str) -> Reply {
        let refusal = |status, code| Reply::new(status).with("x-error-code", code);
        let has_access = !self.is_gated || request.token.as_deref() == Some(TOKEN);
        let (commit, name) = (self.commit(), &request.name);
        match (request.route, self.files.get(name)) {
            // The Hub does not tell a stranger whether a private repository exists.
            (Route::Other, _) if request.token.is_none() => Reply::new(401),
            (Route::Other, _) => refusal(404, "RepoNotFound"),
            _ if request.revision != "main" && request.revision != commit => {
                refusal(404, "RevisionNotFound")
            }
            (Route::Revision, _) => {
                let names = self.files.keys().map(|name| json!({"rfilename": name}));
                let names = Value::from_iter(names);
                listing(
                    request,
                    json!({"id": "some/DCM", "sha": commit, "siblings": names}),
                )
            }
            (Route::Tree, _) if self.lacks_tree_route => Reply::new(404),
            (Route::Tree, _) => self.page(request, hub, has_access),
            (Route::Resolve, _) if !has_access => {
                refusal(if request.token.is_some() { 403 } else { 401 }, "GatedRepo")
            }
            (_, None) => refusal(404, "EntryNotFound"),
            (Route::Contents, Some(file)) if let Some(tag) = self.plain_tag => {
                if request.is_head || request.range.is_none() {
                    return Reply::new(400);
                }
                let reply = ranged(request, &file.bytes).with("x-repo-commit", commit);
                reply.with("etag", format!("\"{}\"", tag(file)))
            }
            (Route::Resolve, Some(file)) => {
                let path = format!("{commit}/{}", name.replace(' ', "%20"));
                let redirect = match is_weights(name) {
                    true => Reply::new(302)
                        .with("location", format!("{storage}/storage/{path}?signed"))
                        .with("x-linked-size", file.bytes.len()),
                    false => Reply::new(307).with("location", format!("{SMALL_FILES}{path}")),
                };
                let tag = format!("\"{}\"", file.hash);
                (redirect.with("x-linked-etag", tag)).with("x-repo-commit", commit)
            }
            (Route::Contents, Some(file)) if is_weights(name) => {
                ranged(request, &file.bytes).with("etag", "\"not the hash\"")
            }
            (Route::Contents, Some(file)) => {
                let reply = match request.takes_gzip && file.bytes.len() > 1000 {
                    true => compressed(&file.bytes),
                    false => ranged(request, &file.bytes),
                };
                let tag = format!("W/\"{}\"", file.hash);
                reply.with("etag", tag).with("x-repo-commit", commit)
            }
        }
    }

    fn page(&self, request: &Request, hub: &str, has_access: bool) -> Reply {
        let node = |(name, file): (&String, &Arc<File>)| {
            let size = file.bytes.len();
            let mut node = json!({"type": "file", "path": name, "size": size, "oid": file.hash});
            if is_weights(name) {
                let oid = if has_access {
                    &file.hash
                } else {
                    &"*".repeat(64)
                };
                node["lfs"] = json!({"oid": oid, "size": size, "pointerSize": 130});
                node["oid"] = "1".repeat(40).into();
            }
            node
        };
        let folder = json!({"type": "directory", "path": "DCM_WAN", "oid": "2".repeat(40)});
        let nodes = [folder].into_iter().chain(self.files.iter().map(node));
        let (start, commit) = (request.cursor, &request.revision);
        let reply = listing(request, nodes.skip(start).take(PAGE).collect());
        if start + PAGE > self.files.len() {
            return reply;
        }
        let query = format!("recursive=true&cursor={}", start + PAGE);
        let link = format!("<{hub}/api/models/some/DCM/tree/{commit}?{query}>; rel=\"next\"");
        reply.with("link", link)
    }
}

pub const SMALL_FILES: &str = "/api/resolve-cache/models/some/DCM/";

fn listing(request: &Request, json: Value) -> Reply {
    let json = json.to_string();
    // The pages stay plain, so that damage to them is not caught by gzip's checksum.
    match request.takes_gzip && request.route == Route::Revision {
        true => compressed(json.as_bytes()),
        false => Reply::new(200).body(json),
    }
}

/// Whole, whatever range was asked for.
fn compressed(bytes: &[u8]) -> Reply {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    let reply = Reply::new(200).with("content-encoding", "gzip");
    reply.body(encoder.finish().unwrap())
}

fn ranged(request: &Request, bytes: &[u8]) -> Reply {
    let size = bytes.len();
    match request.range {
        None => Reply::new(200).body(bytes),
        Some((first, _)) if first >= size => Reply::new(416),
        Some((first, last)) => {
            let last = last.unwrap_or(size - 1);
            let reply = Reply::new(206).body(&bytes[first..=last]);
            reply.with("content-range", format!("bytes {first}-{last}/{size}"))
        }
    }
}
