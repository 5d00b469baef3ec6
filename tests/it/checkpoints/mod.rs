//! Checkpoints, artifacts and prompts, as users bring them.

mod artifact;
mod damage;
pub mod files;
mod golden;
#[cfg(feature = "hub")]
mod hub;
mod limits;
mod lora;
mod names;
mod real_size;
mod sampling;
pub mod synthetic;
mod text;

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;

use heterovdiff_layout::PassInputs;
use heterovdiff_reference::{bounds, metrics::relative_l2};
use heterovdiff_wan::{Clip, Embeddings, Model, Step};
use serde_json::Value;

use crate::support::{Run, heterovdiff, json, read};

/// A file of the expected values for single-expert models and LoRAs.
fn community(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/golden/community")
        .join(name)
}

fn community_case() -> Value {
    json(&community("case.json"))
}

/// The command with a mix of flags and paths.
fn command(args: &[&dyn AsRef<OsStr>]) -> Command {
    heterovdiff(args)
}

/// `command` after a line of shell that sets its limits.
pub fn limited(limits: &str, command: &Command) -> Command {
    let mut shell = Command::new("sh");
    shell.args(["-ec", &format!("{limits}; exec \"$@\""), "sh"]);
    shell.arg(command.get_program()).args(command.get_args());
    shell.current_dir(command.get_current_dir().unwrap_or(Path::new(".")));
    shell.envs(
        command
            .get_envs()
            .filter_map(|(name, value)| Some((name, value?))),
    );
    shell
}

/// Runs `command`. Returns what it printed, and the most memory that it had resident.
#[track_caller]
pub fn with_peak_bytes(command: &Command) -> (String, u64) {
    const PEAK: &str = "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); \
                        print(\"peak\", resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)";
    let printed = limited(&format!("set -- python3 -c '{PEAK}' \"$@\""), command).succeeds();
    let (printed, kibibytes) = printed.rsplit_once("peak").unwrap();
    (
        printed.into(),
        kibibytes.trim().parse::<u64>().unwrap() << 10,
    )
}

/// Demands one short line that mentions all of `words`, within 1 GiB and 2 s of processor time.
#[track_caller]
fn assert_refused(command: &Command, words: &[&str]) {
    let message = limited("ulimit -d 1048576; ulimit -t 2", command).refuses(words);
    assert!(
        message.lines().count() == 1 && message.len() < 600,
        "{message}"
    );
}

/// The artifact that `convert` makes of `args`.
#[track_caller]
fn converted(args: &[&dyn AsRef<OsStr>]) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    let output = folder.path().join("model.hvd");
    command(&[&"convert", &"-o", &output]).args(args).succeeds();
    read(&output)
}

/// `convert` must refuse `args`, and leave no file.
#[track_caller]
fn assert_not_converted(args: &[&dyn AsRef<OsStr>], words: &[&str]) {
    let folder = tempfile::tempdir().unwrap();
    let output = folder.path().join("model.hvd");
    assert_refused(command(&[&"convert", &"-o", &output]).args(args), words);
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[track_caller]
fn assert_close(what: &str, actual: &[f32], expected: &[f32]) {
    let error = relative_l2(actual, expected);
    println!("{what}: {error:.2e}");
    assert!(error <= bounds::FP32, "{what} is off by {error:e}");
}

/// One FP32 pass. Returns the hidden state after the patch embedding and after each block.
fn hidden_states(
    model: &Model,
    clip: Clip,
    step: &Step,
    prompt: &Embeddings,
    latent: &[f32],
) -> Vec<Vec<f32>> {
    let context = model.context(step.expert, prompt).unwrap();
    let pass = PassInputs {
        tokens: clip.tokens(),
        expert: step.expert,
        modulation: &step.modulation,
        rope: &model.rope(clip),
        context: context.as_context(),
    };
    let mut hidden = vec![0.0; clip.tokens() * model.layout().shape().dim()];
    model.embed_patches(clip, latent, &mut hidden).unwrap();
    let mut states = vec![hidden.clone()];
    for index in 0..model.blocks() {
        model
            .fp32_block(index)
            .unwrap()
            .run(&pass, &mut hidden)
            .unwrap();
        states.push(hidden.clone());
    }
    states
}
