//! `cargo xtask ggml`: builds the ggml back end, and checks it inside an unmodified llama.cpp.

mod checks;
mod host;
mod llama;

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use anyhow::ensure;
use serde::Serialize;

use self::checks::Cases;
use self::host::{GGML, Host};
pub use self::llama::Llama;
use crate::dsp::{self, target_folder};
use crate::{cargo, execute};

/// Compiles the plug-in, in a build of its package or of the workspace.
pub const FEATURE: &str = "--features=heterovdiff-ggml/plugin";
const LIBRARY: &str = "libheterovdiff_ggml.so";

/// Each backend, and how far its perplexity may be from that of ggml's CPU.
const BACKENDS: [(&str, f64); 2] = [("model", 0.01), ("gpu", 0.02)];
const LEAST_CASES: usize = 1000;
const MOST_SPLITS: usize = 3;

#[derive(clap::Args)]
pub struct Args {
    /// Print the figures as JSON
    #[arg(long)]
    json: bool,
    /// Only build, and print the shell lines that put llama.cpp and the plug-in to use
    #[arg(long, conflicts_with = "json")]
    build: bool,
}

#[derive(Serialize)]
struct Report {
    format: u32,
    llama_cpp: String,
    /// Each of these two is the worse of the NPU model's and the GPU's.
    ops_passed: usize,
    ops_failed: usize,
    /// The NPU model's perplexity over that of ggml's CPU, in the type where it is furthest from 1.
    perplexity_ratio: f64,
    gpu_perplexity_ratio: f64,
    graph_splits: usize,
    qemu_matches_model: bool,
    /// The worst over the two-layer models' uses.
    kl_divergence: f64,
    /// By backend.
    ops: BTreeMap<&'static str, Cases>,
    /// By the weights' type, and then by backend.
    perplexity: BTreeMap<&'static str, BTreeMap<&'static str, f64>>,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let llama = Llama::get()?;
    let mut build = cargo();
    build.args([
        "build",
        "--quiet",
        "--release",
        "--package=heterovdiff-ggml",
        FEATURE,
    ]);
    execute(build.envs(llama.variables()))?;
    let plugin = target_folder().join("release").join(LIBRARY);
    if args.build {
        let quoted =
            |path: PathBuf| format!("'{}'", path.display().to_string().replace('\'', r"'\''"));
        println!("export PATH=\"$PATH\":{}", quoted(llama.program("")));
        println!("export GGML_BACKEND_PATH={}", quoted(plugin));
        return Ok(());
    }
    dsp::qemu::build()?;
    let report = Report::of(llama, plugin, false)?;
    match args.json {
        true => println!("{}", serde_json::to_string_pretty(&report)?),
        false => report.print(),
    }
    report.judge(LEAST_CASES)
}

/// The part that CI runs, with the tests' own build of the kernels and their DSP for QEMU.
pub fn check() -> anyhow::Result<()> {
    let llama = Llama::get()?;
    for (subcommand, options) in [("clippy", &["--", "-D", "warnings"][..]), ("build", &[])] {
        let mut command = cargo();
        command.args([
            subcommand,
            "--quiet",
            "--locked",
            "--workspace",
            "--all-targets",
            FEATURE,
        ]);
        execute(command.args(options).envs(llama.variables()))?;
    }
    // Any other build of the workspace replaces the library with an empty one.
    let plugin = work_folder()?.join(LIBRARY);
    fs::copy(target_folder().join("debug").join(LIBRARY), &plugin)?;
    let report = Report::of(llama, plugin, true)?;
    report.print();
    report.judge(1)
}

fn work_folder() -> anyhow::Result<PathBuf> {
    let folder = target_folder().join("ggml");
    fs::create_dir_all(&folder)?;
    Ok(folder)
}

impl Report {
    fn of(llama: Llama, plugin: PathBuf, quick: bool) -> anyhow::Result<Self> {
        let kinds: &[&str] = if quick {
            &["F16", "Q4_0"]
        } else {
            &["F16", "Q8_0", "Q4_0"]
        };
        let host = Host::new(llama, plugin, work_folder()?)?;
        host.llama.write_models(&host.folder, &kinds[1..])?;
        host.devices()?;
        host.c_tests(if quick { 300 } else { 3000 })?;
        host.context_shift()?;
        host.sampling_in_the_graph()?;
        let backends = BACKENDS.map(|(backend, _)| backend);
        let kl_divergence = host.uses(&backends)?;
        let qemu_matches_model = host.qemu_matches_model(if quick { 3 } else { 8 })?;

        let (mut ops, mut graph_splits) = (BTreeMap::new(), 0);
        for backend in backends {
            graph_splits = graph_splits.max(host.graph_splits(backend)?);
            ops.insert(backend, host.operations(backend, quick)?);
        }
        let mut perplexity = BTreeMap::<_, BTreeMap<_, _>>::new();
        for &kind in &kinds[usize::from(quick)..] {
            for backend in [GGML].into_iter().chain(backends) {
                let name = if backend == GGML { "ggml" } else { backend };
                perplexity
                    .entry(kind)
                    .or_default()
                    .insert(name, host.perplexity(backend, kind)?);
            }
        }
        let [perplexity_ratio, gpu_perplexity_ratio] = backends.map(|backend| {
            let ratios = perplexity.values().map(|of| of[backend] / of["ggml"]);
            ratios
                .max_by(|a, b| (a - 1.0).abs().total_cmp(&(b - 1.0).abs()))
                .unwrap_or(f64::NAN)
        });
        Ok(Self {
            format: 1,
            llama_cpp: host.llama.describe(),
            ops_passed: ops.values().map(|cases| cases.passed).min().unwrap_or(0),
            ops_failed: ops.values().map(|cases| cases.failed).max().unwrap_or(0),
            perplexity_ratio,
            gpu_perplexity_ratio,
            graph_splits,
            qemu_matches_model,
            kl_divergence,
            ops,
            perplexity,
        })
    }

    fn print(&self) {
        println!("llama.cpp: {}", self.llama_cpp);
        for (backend, Cases { passed, failed }) in &self.ops {
            println!("test-backend-ops on {backend}: {passed} passed, {failed} failed");
        }
        for (kind, by_backend) in &self.perplexity {
            let each: Vec<_> = by_backend
                .iter()
                .map(|(backend, value)| format!("{backend} {value:.3}"))
                .collect();
            println!("Perplexity in {kind}: {}", each.join(", "));
        }
        println!("Graph splits of a token: {}", self.graph_splits);
        println!(
            "Worst KL divergence of the two-layer models: {:.4}",
            self.kl_divergence
        );
        println!(
            "The same tokens under QEMU as on the model: {}",
            self.qemu_matches_model
        );
    }

    fn judge(&self, least_cases: usize) -> anyhow::Result<()> {
        ensure!(self.ops_failed == 0, "cases of test-backend-ops failed");
        ensure!(
            self.ops_passed >= least_cases,
            "fewer than {least_cases} cases are claimed"
        );
        for ((backend, bound), ratio) in BACKENDS
            .into_iter()
            .zip([self.perplexity_ratio, self.gpu_perplexity_ratio])
        {
            ensure!(
                (ratio - 1.0).abs() <= bound,
                "perplexity on {backend} is {ratio} times ggml's"
            );
        }
        ensure!(
            self.graph_splits <= MOST_SPLITS,
            "a token takes over {MOST_SPLITS} graph splits"
        );
        ensure!(self.qemu_matches_model, "QEMU's tokens are not the model's");
        Ok(())
    }
}
