//! What is asked of the plug-in. A check that has a figure returns it, and the report judges it.

use std::fs;

use anyhow::{Context, ensure};
use serde::Serialize;

use super::host::{GGML, Host, Printed, device};

/// The operations of a Llama's layer, and ggml's cases of fusing them.
const QUICK_OPERATIONS: &str =
    "RMS_NORM,SET_ROWS,GET_ROWS,SWIGLU,SCALE,RMS_NORM_MUL_ADD,ROPE_SET_ROWS";
/// The many cases of the rest are thinned out by their parameters.
const QUICK_PARAMETERS: [(&str, &str); 3] = [
    ("MUL_MAT", r"type_b=f32,m=16,n=(1|9),k=256,"),
    ("ROPE", r"fs=1.424500,ef=0.746500,af=1.424500,ff=1,v=0"),
    ("FLASH_ATTN_EXT", r"^hsk=(64|80),.*nh=4,.*kv=113,"),
];

/// Ways to use llama.cpp that reach different code: a name, the arguments, and the most graph splits.
const USES: [(&str, &str, usize); 11] = [
    ("Llama", "-m llama.gguf -b 128", 2),
    ("Qwen2", "-m qwen2.gguf -b 128", 2),
    ("Qwen3", "-m qwen3.gguf -b 128", 2),
    ("a LoRA", "-m llama.gguf -b 128 --lora lora.gguf", 2),
    (
        "YaRN",
        "-m llama.gguf -b 128 --rope-scaling yarn --rope-scale 4 --yarn-orig-ctx 64",
        2,
    ),
    ("token by token", "-m llama.gguf -b 128 -ub 1", 2),
    (
        "a cache for each sequence",
        "-m llama.gguf -b 256 -ub 96",
        2,
    ),
    (
        "one cache for all sequences",
        "-m llama.gguf -b 256 -ub 96 --kv-unified",
        2,
    ),
    (
        "no flash attention",
        "-m llama.gguf -b 128 --flash-attn off",
        8,
    ),
    (
        "a quantised cache",
        "-m llama.gguf -b 128 --flash-attn on -ctk q8_0 -ctv q8_0",
        6,
    ),
    (
        "the cache on the CPU",
        "-m llama.gguf -b 128 --no-kv-offload",
        6,
    ),
];

/// The most mean KL divergence of those from ggml's CPU. INT8 weights alone give about 0.001.
const DIVERGENCE: f64 = 0.004;

/// Sampling from the whole distribution, since two layers would otherwise repeat one token.
const SAMPLING: &str =
    "-m llama.gguf -no-cnv --ignore-eos --seed 1 --temp 2 --top-k 0 --top-p 1 --min-p 0";

#[derive(Default, Serialize)]
pub struct Cases {
    pub passed: usize,
    pub failed: usize,
}

impl Host {
    /// ggml's `test-backend-ops`, on every case that the plug-in claims or on a `quick` part.
    pub fn operations(&self, backend: &str, quick: bool) -> anyhow::Result<Cases> {
        let thinned = QUICK_PARAMETERS.map(|(name, parameters)| vec!["-o", name, "-p", parameters]);
        let filters = match quick {
            true => thinned
                .into_iter()
                .chain([vec!["-o", QUICK_OPERATIONS]])
                .collect(),
            false => vec![Vec::new()],
        };
        let mut cases = Cases::default();
        for filter in filters {
            let mut test = self.command(self.llama.program("test-backend-ops"), backend)?;
            let printed = Printed::by(test.args(["test", "-b", &device(backend)]).args(filter))?;
            let counts = printed.output.lines().find_map(|line| {
                let (passed, all) = line.trim().strip_suffix(" tests passed")?.split_once('/')?;
                Some([passed.parse::<usize>().ok()?, all.parse().ok()?])
            });
            let ran = counts.filter(|&[_, all]| all > 0);
            let [passed, all] =
                ran.with_context(|| format!("{test:?} ran no case:\n{}", printed.end_of_log()))?;
            for failure in printed.output.lines().filter(|line| line.contains("FAIL")) {
                eprintln!("{failure}");
            }
            cases.passed += passed;
            cases.failed += all - passed;
        }
        Ok(cases)
    }

    /// SmolLM2's, in the type `kind`, on four contexts of 512 tokens.
    pub fn perplexity(&self, backend: &str, kind: &str) -> anyhow::Result<f64> {
        let arguments = format!("-m smollm2-{kind}.gguf -c 512 -b 512 --chunks 4 -f");
        let printed = Printed::by_success_of(
            self.tool("llama-perplexity", backend, &arguments)?
                .arg(self.text()),
        )?;
        if backend != GGML {
            printed.runs_and_programs()?;
        }
        printed.after("Final estimate: PPL =")
    }

    /// The graph splits of a token of SmolLM2. Each token must be one run, of the same program.
    pub fn graph_splits(&self, backend: &str) -> anyhow::Result<usize> {
        let arguments = "-m smollm2-F16.gguf -no-cnv -c 512 -n 4 --temp 0 --no-display-prompt -p";
        let mut complete = self.tool("llama-completion", backend, arguments)?;
        let printed = Printed::by_success_of(complete.arg("The capital of France is"))?;
        ensure!(
            printed.output.starts_with(" Paris."),
            "{backend} says `{}`",
            printed.output
        );
        let [runs, programs] = printed.runs_and_programs()?;
        ensure!(
            [runs, programs] == [4, 2],
            "a prompt and 3 tokens took {runs} runs of {programs} programs"
        );
        // It gives a second count only if a token's differs from a prompt's.
        printed
            .after("(with bs=512),")
            .or_else(|_| printed.after("graph splits ="))
    }

    /// Whether the two-layer Llama writes the same tokens under QEMU as on the instruction model. A
    /// small fault would seldom change a token, so the saved logits of a prompt must be the same too.
    pub fn qemu_matches_model(&self, tokens: usize) -> anyhow::Result<bool> {
        let results = |backend| {
            let arguments = format!("{SAMPLING} -c 256 -n {tokens} --no-display-prompt -p Once");
            let printed =
                Printed::by_success_of(&mut self.tool("llama-completion", backend, &arguments)?)?;
            let [runs, _] = printed.runs_and_programs()?;
            ensure!(
                runs == tokens,
                "{tokens} tokens took {runs} runs on {backend}"
            );

            let arguments = format!(
                "-m llama.gguf -c 32 -b 32 --chunks 1 --kl-divergence-base {backend}.logits -f"
            );
            let mut save = self.tool("llama-perplexity", backend, &arguments)?;
            Printed::by_success_of(save.arg(self.text()))?.runs_and_programs()?;
            Ok((
                printed.output,
                fs::read(self.folder.join(format!("{backend}.logits")))?,
            ))
        };
        Ok(results("qemu")? == results("model")?)
    }

    /// Holds each of [`USES`] to ggml's CPU, on each backend. Returns the worst divergence.
    pub fn uses(&self, backends: &[&str]) -> anyhow::Result<f64> {
        let mut worst = 0.0_f64;
        for (name, arguments, most_splits) in USES {
            let arguments = format!("{arguments} -c 128 --chunks 2 --kl-divergence-base logits");
            let mut base = self.tool("llama-perplexity", GGML, &arguments)?;
            Printed::by_success_of(base.arg("-f").arg(self.text()))?;
            for backend in backends {
                let mut compare = self.tool("llama-perplexity", backend, &arguments)?;
                let printed = Printed::by_success_of(compare.arg("--kl-divergence"))?;
                printed.runs_and_programs()?;
                let (divergence, splits): (f64, usize) = (
                    printed.after("Mean    KLD:")?,
                    printed.after("graph splits =")?,
                );
                ensure!(
                    divergence <= DIVERGENCE,
                    "{name} on {backend} diverges by {divergence}"
                );
                ensure!(
                    splits <= most_splits,
                    "{name} on {backend} takes {splits} graph splits"
                );
                worst = worst.max(divergence);
            }
        }
        Ok(worst)
    }

    /// Generates past the end of the context, where ggml aborts unless the cached keys can be rotated
    /// in place. `graphs.c` and `test-backend-ops` check the values.
    pub fn context_shift(&self) -> anyhow::Result<()> {
        for cache in ["f16", "q8_0"] {
            let arguments =
                format!("{SAMPLING} -c 256 -n 300 --context-shift -fa on -ctk {cache} -p Once");
            let printed =
                Printed::by_success_of(&mut self.tool("llama-completion", "cpu", &arguments)?)?;
            ensure!(
                printed.log.contains("applying K-shift"),
                "the context never shifted"
            );
            let [runs, _] = printed.runs_and_programs()?;
            ensure!(runs > 300, "300 tokens and a shift took only {runs} runs");
        }
        Ok(())
    }

    /// Sampling inside the graph adds minus infinity to the logits, which must be left to the CPU.
    pub fn sampling_in_the_graph(&self) -> anyhow::Result<()> {
        let arguments = "-m llama.gguf -no-cnv --backend-sampling --ignore-eos -c 256 -n 3 -p Once";
        let printed =
            Printed::by_success_of(&mut self.tool("llama-completion", "cpu", arguments)?)?;
        printed.runs_and_programs().map(drop)
    }

    /// Our own tests in C, each of which says what it is for.
    pub fn c_tests(&self, graphs: usize) -> anyhow::Result<()> {
        let run = |program, backend, arguments: &[&str]| {
            Printed::by_success_of(self.command(program, backend)?.args(arguments)).map(drop)
        };
        let [hosts, buffers, random] = [
            self.compile("hosts", &["-rdynamic"])?,
            self.compile("buffers", &[])?,
            self.compile("graphs", &[])?,
        ];
        for refusal in [
            ["same", ""],
            ["version", "has ggml 0.9.5"],
            ["layout", "`ggml_backend_buffer`"],
            ["numbers", "CLAMP"],
        ] {
            run(&hosts, "cpu", &refusal)?;
        }
        run(&buffers, "model", &[&device("model")])?;
        // Even FP32 differs by ggml's own FP16 sums in attention. The GPU's bound is that of a chain of 16 GEMMs.
        for (backend, count, bound) in [
            ("cpu", graphs, "0.01"),
            ("model", graphs, "0.01"),
            ("gpu", graphs / 10, "0.08"),
        ] {
            run(
                &random,
                backend,
                &[&device(backend), &count.to_string(), bound],
            )?;
        }
        Ok(())
    }

    /// An emulator is offered only when asked for, and a wrong name is explained.
    pub fn devices(&self) -> anyhow::Result<()> {
        let list = |backends| {
            let mut list = self.command(self.llama.program("llama-completion"), backends)?;
            Printed::by_success_of(list.arg("--list-devices"))
        };
        let [unasked, asked, misspelt] = [list("")?, list("model, gpu")?, list("modle")?];
        for emulator in ["HVD-MODEL", "HVD-QEMU", "HVD-CPU"] {
            ensure!(
                !unasked.output.contains(emulator),
                "{emulator} is offered unasked"
            );
        }
        ensure!(
            asked.output.contains("HVD-MODEL") && asked.output.contains("HVD-GPU"),
            "{}",
            asked.output
        );
        ensure!(
            misspelt.log.contains("`modle` is no backend"),
            "{}",
            misspelt.log
        );
        Ok(())
    }
}
