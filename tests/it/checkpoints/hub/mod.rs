//! Repositories, against local servers that behave as the Hub does.

mod access;
mod cache;
mod mirror;
mod network;
mod repository;
mod schedules;
mod server;

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use super::files::{load, single_expert, small_part};
use super::formats::writers::pytorch;
use super::names::{original, original_encoder};
use super::{assert_refused, converted};
use crate::support::*;
use repository::{Repository, TOKEN};
use server::{Fault, Route, Server};

const SHARD: &str = "DCM_WAN/transformer/diffusion_pytorch_model-00002-of-00003.safetensors";
const INDEX: &str = "DCM_WAN/transformer/diffusion_pytorch_model.safetensors.index.json";
const VAE: &str = "DCM_WAN/vae/diffusion_pytorch_model.safetensors";
const VAE_CONFIG: &str = "DCM_WAN/vae/config.json";

/// The small golden checkpoint, among files that no command should fetch.
fn repository() -> Repository {
    static REPOSITORY: LazyLock<Repository> = LazyLock::new(|| {
        let mut repository = Repository::of(&Golden::small().checkpoint());
        for unwanted in [
            "DCM_HY/transformer/model.safetensors",
            "Wan2.1_VAE.pth",
            "t5_fp8_e4m3fn.safetensors",
        ] {
            repository.put(unwanted, [1; 100]);
        }
        // A client that fails on compression would never get past this, so it has a test of its own.
        repository.files.retain(|name, _| name != INDEX);
        repository
    });
    REPOSITORY.clone()
}

/// A server, and a user whose cache starts empty.
struct Hub {
    server: Server,
    home: Folder,
}

impl Hub {
    fn start() -> Self {
        Self::on(Server::start(repository(), None))
    }

    fn on(server: Server) -> Self {
        let home = Folder::new();
        Self { server, home }
    }

    /// Points a client at this server and cache, whatever the environment says.
    fn direct(&self, command: &mut Command) {
        command.current_dir(&self.home).envs([
            ("HF_HUB_OFFLINE", "0"),
            ("HF_ENDPOINT", &self.server.endpoint),
            ("HF_TOKEN", TOKEN),
            ("HF_HUB_ETAG_TIMEOUT", "10"),
            ("HF_HUB_DOWNLOAD_TIMEOUT", "10"),
            ("NO_PROXY", "*"),
            ("no_proxy", "*"),
        ]);
        for (variable, name) in [
            ("HF_HOME", "home"),
            ("HF_HUB_CACHE", "hub"),
            ("HETEROVDIFF_CACHE", "own"),
        ] {
            command.env(variable, self.home.join(name));
        }
    }

    /// The command `line`, writing `output`. A hang ends after a minute, with exit code 124.
    fn command(&self, line: &str) -> Command {
        let mut command = heterovdiff(line);
        self.direct(command.flags("-o output"));
        limited("set -- timeout --foreground 60 \"$@\"", &command)
    }

    fn convert(&self) -> Command {
        self.command("convert some/DCM")
    }

    /// With short time-outs for files, and so short pauses between tries.
    fn convert_hastily(&self) -> Command {
        let mut command = self.convert();
        command.env("HF_HUB_DOWNLOAD_TIMEOUT", "4");
        command
    }

    fn convert_offline(&self) -> Command {
        let mut command = self.convert();
        command.env("HF_HUB_OFFLINE", "1");
        command
    }

    fn cached(&self, path: &str) -> PathBuf {
        self.home.join("hub/models--some--DCM").join(path)
    }

    fn hash(&self, name: &str) -> String {
        self.server.state().repository.files[name].hash.clone()
    }

    fn blob(&self, name: &str) -> PathBuf {
        self.cached("blobs").join(self.hash(name))
    }

    /// The files sent since the last call, each of which must have been sent once.
    #[track_caller]
    fn take_fetched(&self) -> Vec<String> {
        let mut state = self.server.state();
        let sent = std::mem::take(&mut state.sent);
        let size = |name: &String| state.repository.files[name].bytes.len();
        let is_once = sent.iter().all(|(name, &bytes)| bytes == size(name));
        drop(state);
        assert!(is_once, "{sent:?}");
        sent.into_keys().collect()
    }

    #[track_caller]
    fn take_fetched_folders(&self) -> Vec<String> {
        let folder = |name: String| name.rsplit('/').nth(1).unwrap_or(&name).to_owned();
        let mut folders = Vec::from_iter(self.take_fetched().into_iter().map(folder));
        folders.dedup();
        folders
    }

    fn requests_to(&self, route: Route) -> usize {
        let requests = &self.server.state().requests;
        requests.iter().filter(|one| one.route == route).count()
    }

    fn take_output(&self) -> Option<Vec<u8>> {
        let path = self.home.join("output");
        let output = fs::read(&path).ok()?;
        fs::remove_file(path).unwrap();
        Some(output)
    }

    #[track_caller]
    fn assert_converted(&self) {
        static RIGHT: LazyLock<Vec<u8>> =
            LazyLock::new(|| converted(&[&Golden::small().checkpoint()]));
        assert!(self.take_output().unwrap() == *RIGHT, "a wrong artifact");
    }

    #[track_caller]
    fn converts(&self, command: &mut Command) {
        command.succeeds();
        self.assert_converted();
    }
}

const READ_ONLY: &str = "mount --bind -o ro hub hub";

/// `command` with mounts of its own, which a line of shell makes.
fn with_mounts(mounts: &str, command: &Command) -> Command {
    let inner = limited(mounts, command);
    limited("set -- unshare -Urm \"$@\"", &inner)
}

#[test]
fn only_the_files_needed_are_fetched_and_only_once() {
    let hub = Hub::start();
    hub.converts(&mut hub.convert());
    assert_eq!(hub.take_fetched_folders(), ["transformer", "vae"]);

    let encode = "encode --model hf://some/DCM@main/DCM_WAN --prompt=a";
    hub.command(encode).succeeds();
    assert_eq!(hub.take_fetched_folders(), ["text_encoder", "tokenizer"]);

    let requests = hub.server.state().requests.len();
    hub.converts(&mut hub.convert_offline());
    assert_eq!(hub.server.state().requests.len(), requests);
}

#[test]
fn a_file_that_the_hub_would_compress_arrives() {
    let hub = Hub::start();
    let index = read(&Golden::small().folder.join(INDEX));
    hub.server.state().repository.put(INDEX, index);
    hub.converts(&mut hub.convert());
    assert!(hub.take_fetched().contains(&INDEX.into()));
}

#[test]
fn a_name_is_escaped_in_its_address() {
    let hub = Hub::start();
    let (name, vae) = ("other/my vae.safetensors", Golden::small().folder.join(VAE));
    hub.server.state().repository.put(name, read(&vae));
    let mut convert = hub.convert();
    convert.flags("--vae some/DCM/other/").succeeds();
    assert!(hub.take_fetched().contains(&name.into()));
}

#[test]
fn a_mirror_that_lists_no_hashes_is_asked_about_each_file() {
    let hub = Hub::start();
    hub.server.state().repository.lacks_tree_route = true;
    (hub.server).disturb(|request| request.transfers(SHARD).then_some(Fault::Flip(300_000)));
    hub.convert().refuses(&[SHARD, "hash"]);
    hub.server.heal();
    hub.converts(&mut hub.convert());
    hub.converts(&mut hub.convert_offline());
}

#[test]
fn what_is_not_there_is_refused_without_a_fetch() {
    let hub = Hub::start();
    for (name, reason) in [("some/other", "404"), ("some/DCM/absent", "has no absent")] {
        assert_refused(hub.command("convert").arg(name), &[reason]);
    }
    assert!(hub.take_fetched().is_empty());
}

#[test]
fn the_original_release_needs_no_flags_from_the_hub_or_from_a_folder() {
    let (denoiser, golden) = (single_expert(), Golden::small());
    let vae = original(&load(&small_part("vae")), "");
    let weights = safetensors::serialize(&original(&denoiser, ""), None).unwrap();
    let tokenizer = read(&small_part("tokenizer/tokenizer.json"));
    let (release, mut repository) = (Folder::new(), Repository::default());
    for (name, bytes) in [
        ("diffusion_pytorch_model.safetensors", weights),
        ("Wan2.1_VAE.pth", pytorch(&vae)),
        (
            "models_t5_umt5-xxl-enc-bf16.pth",
            pytorch(&original_encoder()),
        ),
        ("google/umt5-xxl/tokenizer.json", tokenizer),
    ] {
        release.write(name, &bytes);
        repository.put(name, bytes);
    }
    let hub = Hub::on(Server::start(repository, None));
    let (expected, output) = (
        converted(&[&Folder::checkpoint(&denoiser)]),
        hub.home.join("output"),
    );
    for model in ["some/DCM".as_ref(), release.as_os_str()] {
        hub.command("convert").arg(model).succeeds();
        assert!(read(&output) == expected);
        let mut encode = hub.command("encode");
        encode
            .flag("--model", model)
            .flag("--prompt", golden.prompt())
            .succeeds();
        let embeds = tensor(&output, "prompt_embeds").1;
        assert_close("prompt_embeds", &embeds, &golden.expected("prompt_embeds"));
    }
}

#[test]
fn a_mistyped_path_is_not_sent_to_the_server() {
    let hub = Hub::start();
    hub.home.write("tests/file", "");
    for path in ["tests/DCM_WAN", "models/dcm.hvd", "./some/DCM", "DCM_WAN"] {
        assert_refused(hub.command("convert").arg(path), &[path, "No such file"]);
    }
    assert!(hub.server.state().requests.is_empty());
}

#[test]
fn fastwan_s_repository_brings_its_steps_and_its_gates() {
    let checkpoint = super::fastwan::checkpoint();
    let mut repository = Repository::of(&checkpoint);
    // Unlike DCM's, its pipeline is at the top.
    let files = std::mem::take(&mut repository.files).into_iter();
    repository.files = files
        .map(|(name, file)| (name.replace("DCM_WAN/", ""), file))
        .collect();
    let hub = Hub::on(Server::start(repository, None));
    hub.convert().succeeds();
    assert!(hub.take_output() == Some(converted(&[&checkpoint])));
}
