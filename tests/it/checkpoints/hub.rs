//! Repositories, against a local server that speaks the Hub's protocol.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::thread;

use serde_json::json;

use super::{assert_refused, command, converted};
use crate::support::*;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const SHARD: &str = "DCM_WAN/transformer/diffusion_pytorch_model-00002-of-00003.safetensors";

/// The repository `some/DCM`.
#[derive(Default)]
struct Repository {
    files: BTreeMap<String, Vec<u8>>,
    requests: usize,
    /// Bytes sent of each file, less the one-byte probes of its size.
    sent: BTreeMap<String, usize>,
    /// No transfer gets past this offset of [`SHARD`].
    breaks_at: Option<usize>,
}

impl Repository {
    fn add_folder(&mut self, name: &str, folder: &Path) {
        for entry in folder.read_dir().unwrap().map(Result::unwrap) {
            let name = format!("{name}/{}", entry.file_name().display());
            if entry.path().is_dir() {
                self.add_folder(&name, &entry.path());
            } else {
                self.files.insert(name, read(&entry.path()));
            }
        }
    }

    fn answer(&mut self, mut stream: TcpStream) -> io::Result<()> {
        self.requests += 1;
        let lines = BufReader::new(&stream).lines().map_while(Result::ok);
        let lines: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
        let path = lines[0].split(' ').nth(1).unwrap();
        let mut reply = |status: &str, len: usize, body: &[u8]| {
            write!(
                stream,
                "HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {len}\r\n\r\n"
            )?;
            stream.write_all(body)
        };
        if path == "/api/models/some/DCM/revision/main" {
            let files: Vec<_> = self
                .files
                .keys()
                .map(|name| json!({"rfilename": name}))
                .collect();
            let listing = json!({"sha": COMMIT, "siblings": files}).to_string();
            return reply("200 OK", listing.len(), listing.as_bytes());
        }
        let name = path.strip_prefix(&format!("/some/DCM/resolve/{COMMIT}/"));
        let Some((name, file)) = name.and_then(|name| self.files.get_key_value(name)) else {
            return reply("404 Not Found", 0, b"");
        };
        let range = lines
            .iter()
            .find_map(|line| line.strip_prefix("range: bytes="));
        let (first, last) = range.unwrap().split_once('-').unwrap();
        let first = first.parse().unwrap();
        let end = last.parse().map_or(file.len(), |last: usize| last + 1);
        let stop = self
            .breaks_at
            .filter(|_| name == SHARD)
            .map_or(end, |at| at.min(end));
        if last.is_empty() {
            *self.sent.entry(name.clone()).or_default() += stop - first;
        }
        let (tag, size) = (crc32fast::hash(file), file.len());
        let status = format!(
            "206 Partial Content\r\netag: \"{tag:x}\"\r\nx-repo-commit: {COMMIT}\r\n\
             content-range: bytes {first}-{}/{size}",
            end - 1
        );
        reply(&status, end - first, &file[first..stop])
    }
}

struct Hub {
    endpoint: String,
    repository: Arc<Mutex<Repository>>,
    home: Folder,
}

impl Hub {
    fn start() -> Self {
        let mut repository = Repository::default();
        repository.add_folder("DCM_WAN", &Golden::small().checkpoint());
        for unwanted in [
            "DCM_HY/transformer/model.safetensors",
            "Wan2.1_VAE.pth",
            "t5_fp8_e4m3fn.safetensors",
        ] {
            repository.files.insert(unwanted.into(), vec![1; 100]);
        }
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let hub = Self {
            endpoint: format!("http://{}", listener.local_addr().unwrap()),
            repository: Arc::new(Mutex::new(repository)),
            home: Folder::new(),
        };
        let repository = Arc::clone(&hub.repository);
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                // A client that only wanted the headers may hang up.
                _ = repository.lock().unwrap().answer(stream);
            }
        });
        hub
    }

    /// The command, with this server and an empty cache, writing `output`.
    fn command(&self, args: &[&dyn AsRef<OsStr>]) -> Command {
        let mut command = command(args);
        command
            .env("HF_HUB_OFFLINE", "0")
            .env("HF_ENDPOINT", &self.endpoint)
            .env("HF_TOKEN", "test");
        command
            .env("HF_HUB_CACHE", self.home.join("hub"))
            .env("NO_PROXY", "*")
            .env("no_proxy", "*");
        command.flag("-o", self.home.join("output"));
        command
    }

    /// The folders of the files sent since the last call, each of which must have been sent once.
    fn take_fetched(&self) -> Vec<String> {
        let mut repository = self.repository.lock().unwrap();
        let sent = std::mem::take(&mut repository.sent);
        assert!(
            sent.iter()
                .all(|(name, &bytes)| bytes == repository.files[name].len()),
            "{sent:?}"
        );
        let folder = |name: &String| name.rsplit('/').nth(1).unwrap_or(name).to_owned();
        let mut folders: Vec<String> = sent.keys().map(folder).collect();
        folders.dedup();
        folders
    }

    fn assert_converted(&self) {
        assert!(read(&self.home.join("output")) == converted(&[&Golden::small().checkpoint()]));
    }
}

#[test]
fn only_the_files_needed_are_fetched_and_only_once() {
    let hub = Hub::start();
    hub.command(&[&"convert", &"some/DCM"]).succeeds();
    hub.assert_converted();
    assert_eq!(hub.take_fetched(), ["transformer", "vae"]);

    let mut encode = hub.command(&[
        &"encode",
        &"--model",
        &"hf://some/DCM@main/DCM_WAN",
        &"--prompt=a",
    ]);
    encode.succeeds();
    assert_eq!(hub.take_fetched(), ["text_encoder", "tokenizer"]);

    let requests = hub.repository.lock().unwrap().requests;
    hub.command(&[&"convert", &"some/DCM"])
        .env("HF_HUB_OFFLINE", "1")
        .succeeds();
    hub.assert_converted();
    assert_eq!(hub.repository.lock().unwrap().requests, requests);
}

#[test]
fn a_broken_download_resumes() {
    let hub = Hub::start();
    hub.repository.lock().unwrap().breaks_at = Some(300_000);
    let mut convert = hub.command(&[&"convert", &"some/DCM"]);
    convert.refuses(&[SHARD, "run again to resume"]);
    assert!(!hub.home.join("output").exists());

    hub.repository.lock().unwrap().breaks_at = None;
    convert.succeeds();
    hub.assert_converted();
    assert_eq!(hub.take_fetched(), ["transformer", "vae"]);
}

#[test]
fn what_would_be_refused_is_not_fetched() {
    let hub = Hub::start();
    for (name, reason) in [
        ("some/other", "404"),
        ("some/DCM/absent", "has no absent"),
        ("some/DCM/Wan2.1_VAE.pth", "pickle"),
        ("some/DCM/t5_fp8_e4m3fn.safetensors", "FP8"),
    ] {
        assert_refused(&hub.command(&[&"convert", &name]), &[reason]);
    }
    assert!(hub.take_fetched().is_empty());
}

#[test]
fn a_mistyped_path_is_not_sent_to_the_server() {
    let hub = Hub::start();
    for path in ["tests/DCM_WAN", "models/dcm.hvd", "./some/DCM", "DCM_WAN"] {
        assert_refused(&hub.command(&[&"convert", &path]), &[path, "No such file"]);
    }
    assert_eq!(hub.repository.lock().unwrap().requests, 0);
}
