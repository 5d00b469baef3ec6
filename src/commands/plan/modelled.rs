//! The times that the cost model gives a Snapdragon 8 Elite, at published rates or a phone's own.

use std::path::PathBuf;

use adreno_kernels::Traffic;
use anyhow::{Context, Result, ensure};
use heterovdiff::host::plan::{Plan, Rates};
use heterovdiff_layout::program::Precision;
use heterovdiff_layout::wan::Sparsity;
use serde_json::{Value, json};

use super::with_cpu;
use crate::cli::costs::{
    EXPERT_BLOCKS, GPU_SHARES, HEADLINE_TOKENS, Networks, NpuCosts, NpuPhases, Video, gpu_blocks,
};
use crate::cli::measured::{MeasuredNpu, read_report};
use crate::cli::phase::Chip;
use crate::cli::rates::Cases;

const ADRENO_PEAK: f64 = Traffic::ADRENO_OPERATIONS_PER_SECOND;
/// The paper's own kernels, measured on a phone.
const PAPER_GPU_BLOCK: f64 = 13.255;
/// The waits of `bench generate` on an H100, with four server cores.
const CPU_SECONDS: f64 = 0.6;

pub struct Modelled {
    /// Of the central case.
    pub rates: Rates,
    /// The same, with the GPU no faster than the paper's.
    pub slow_gpu: Rates,
    /// The time in a video that the engines wait for the CPU.
    pub cpu: f64,
    pub assumptions: Vec<String>,
    networks: Networks,
    npu: Cases<Video<f64>>,
    /// A block of each expert.
    gpu: Cases<[f64; 2]>,
    has_npu_report: bool,
    measured_block: Option<MeasuredBlock>,
    /// The device of a GPU's report, if that is no Adreno.
    other_gpu: Option<String>,
}

/// The block that `bench npu --json` timed.
#[derive(Clone, Copy)]
struct MeasuredBlock {
    is_fastwan: bool,
    seconds: f64,
    /// To the model's time for that block, at the report's rates.
    ratio: f64,
}

/// What `bench gpu --json` measured.
struct MeasuredGpu {
    device: String,
    blocks: [f64; 2],
}

impl Modelled {
    /// `reports` are those of `bench npu` and `bench gpu`, which replace the published rates. The
    /// NPU's is priced only at the default `precision`.
    pub fn new(
        reports: &[PathBuf],
        cpu: Option<f64>,
        precision: Precision,
        networks: Networks,
    ) -> Result<Self> {
        let (measured_npu, measured_gpu) = read_reports(reports, networks)?;
        let costs = NpuCosts::read()?;
        let mut assumptions = costs.assumptions;
        let mut measured_block = None;
        let npu = match &measured_npu {
            Some(measured) => {
                assumptions[0] = format!("NPU times are modelled {}", measured.origin());
                let mut video = NpuPhases::read()?.seconds(&Chip::new(measured.rates));
                measured_block = scale_blocks(&mut video, measured);
                assumptions.push(match measured_block {
                    Some(MeasuredBlock { ratio, .. }) => format!(
                        "all NPU blocks take {ratio:.2} times their modelled time, as the report's own did; the decoder is not scaled"
                    ),
                    None => format!(
                        "the report scales no time, since it has no block of {HEADLINE_TOKENS} tokens that is dense or at a sparsity of {}",
                        Sparsity::FASTWAN
                    ),
                });
                Cases::all(video)
            }
            None => match precision {
                Precision::F16 => costs.video_f16,
                Precision::Int8 => costs.video_int8,
                _ => costs.video,
            },
        };
        assumptions.push(format!("the NPU's precision is {precision}"));
        if networks.is_fastwan {
            assumptions
                .push("each cube of queries sees a fifth of the cubes, scattered at random".into());
        }
        let operations = networks.operations();
        let other_gpu = measured_gpu.as_ref().filter(|gpu| !gpu.is_adreno());
        let other_gpu = other_gpu.map(|gpu| gpu.device.clone());
        if let Some(device) = &other_gpu {
            eprintln!("warning: {device} is not an Adreno, so the stream is no phone's");
        }
        let gpu = match measured_gpu {
            Some(MeasuredGpu { device, blocks }) => {
                assumptions.push(format!("the GPU's blocks are as measured on {device}"));
                Cases::all(blocks)
            }
            None => {
                let percent = GPU_SHARES.map(|share| 100.0 * share);
                assumptions.push(format!(
                    "a GPU block reaches {:.0}% ({:.0}% to {:.0}%) of Adreno's {} TOP/s, as others' kernels do of their peaks",
                    percent.central,
                    percent.worst,
                    percent.best,
                    ADRENO_PEAK / 1e12
                ));
                GPU_SHARES.map(|share| operations.map(|all| all / (share * ADRENO_PEAK)))
            }
        };
        assumptions.push("the engines do not slow each other".into());
        assumptions.push(match cpu {
            Some(seconds) => format!("they wait {seconds} s a video for the CPU, as --cpu says"),
            None => format!(
                "they wait {CPU_SECONDS} s a video for the CPU, as measured with four cores beside an H100, not on a phone"
            ),
        });
        // The paper's block was dense.
        let slow_block = PAPER_GPU_BLOCK * (operations[0] / gpu_blocks(1.0)[0]);
        Ok(Self {
            rates: rates(networks, &npu.central, gpu.central),
            slow_gpu: rates(networks, &npu.central, [slow_block; 2]),
            networks,
            cpu: cpu.unwrap_or(CPU_SECONDS),
            assumptions,
            npu,
            gpu,
            has_npu_report: measured_npu.is_some(),
            measured_block,
            other_gpu,
        })
    }

    pub fn heading(&self) -> String {
        let decoder = if self.networks.is_taehv {
            " with TAEHV"
        } else {
            ""
        };
        let clip = format!(
            "{}{decoder}, 49 frames of 832x480",
            model_name(self.networks)
        );
        match &self.other_gpu {
            Some(gpu) => format!("a V79's NPU beside {gpu}, {clip}"),
            None => format!("Snapdragon 8 Elite, {clip}"),
        }
    }

    /// The periods, with both engines at their best and at their worst.
    fn periods(&self, deadline: Option<f64>) -> Result<[f64; 2]> {
        let period = |npu, gpu| {
            Plan::best(
                &with_cpu(rates(self.networks, npu, gpu), self.cpu),
                deadline,
            )
            .map(|plan| plan.period)
        };
        Ok([
            period(&self.npu.best, self.gpu.best)?,
            period(&self.npu.worst, self.gpu.worst)?,
        ])
    }

    /// What comes before the plan.
    pub fn print_npu_alone(&self) {
        match self.other_gpu {
            Some(_) => println!("NOT A PHONE: modelled for {}", self.heading()),
            None => println!("Modelled, not measured: {}", self.heading()),
        }
        println!("The NPU alone:");
        let line = |name: &str, digits: usize, part: fn(&Video<f64>, Networks) -> f64| {
            let Cases {
                best,
                central,
                worst,
            } = self.npu.map(|video| part(video, self.networks));
            print!("{name:<9}{central:.digits$} s");
            match best < worst {
                true => println!(", or {best:.digits$} s at best and {worst:.digits$} s at worst"),
                false => println!(),
            }
        };
        line("video", 1, Video::of);
        line("block", 3, |video, networks| video.blocks(networks)[0]);
        if let Some(MeasuredBlock {
            is_fastwan,
            seconds,
            ratio,
        }) = self.measured_block
        {
            let kind = if is_fastwan { "sparse" } else { "dense" };
            println!(
                "         the report's own {kind} block took {seconds:.3} s, {ratio:.2} times the model's at its rates"
            );
        }
        line("decoder", 1, Video::decoder);
        println!("CPU      {:.1} s more for a video", self.cpu);
        let gpu = self.gpu.central[0];
        println!("A stream on both engines, with a GPU block of {gpu:.3} s:");
    }

    pub fn print_range(&self, deadline: Option<f64>) -> Result<()> {
        let [best, worst] = self.periods(deadline)?;
        if best < worst {
            println!("range    the period is {best:.1} s at best and {worst:.1} s at worst");
        }
        Ok(())
    }

    /// Adds to a plan's keys.
    pub fn describe(&self, json: &mut Value, deadline: Option<f64>) -> Result<()> {
        let [best, worst] = self.periods(deadline)?;
        json["source"] = json!(match (&self.other_gpu, self.has_npu_report) {
            (Some(_), _) => "modelled with a GPU that is not an Adreno",
            (None, true) => "modelled at measured rates",
            (None, false) => "modelled",
        });
        json["workload"] = json!(self.heading());
        json["assumptions"] = json!(self.assumptions);
        let networks = self.networks;
        let own_block =
            (self.measured_block).filter(|block| block.is_fastwan == networks.is_fastwan);
        json["npu_alone"] = json!({
            "video": self.npu.map(|video| video.of(networks)),
            "block": self.npu.map(|video| video.blocks(networks)[0]),
            "detail_block": self.npu.map(|video| video.blocks(networks)[1]),
            "decode": self.npu.map(|video| video.decoder(networks)),
            "measured_block": own_block.map(|block| block.seconds),
        });
        json["period_best"] = json!(best);
        json["period_worst"] = json!(worst);
        Ok(())
    }
}

fn model_name(networks: Networks) -> &'static str {
    if networks.is_fastwan {
        "FastWan2.1"
    } else {
        "DCM-Wan2.1"
    }
}

/// If the report timed a block that is modelled, scales all by its ratio to that.
fn scale_blocks(video: &mut Video<f64>, measured: &MeasuredNpu) -> Option<MeasuredBlock> {
    let timed = [(0.0, video.block), (Sparsity::FASTWAN, video.fastwan_block)];
    let (sparsity, seconds, modelled) = timed.into_iter().find_map(|(sparsity, modelled)| {
        Some((
            sparsity,
            measured.block_seconds(HEADLINE_TOKENS, sparsity)?,
            modelled,
        ))
    })?;
    for block in [
        &mut video.block,
        &mut video.detail_block,
        &mut video.fastwan_block,
    ] {
        *block = seconds * (*block / modelled);
    }
    Some(MeasuredBlock {
        is_fastwan: sparsity > 0.0,
        seconds,
        ratio: seconds / modelled,
    })
}

fn rates(networks: Networks, npu: &Video<f64>, gpu: [f64; 2]) -> Rates {
    let (blocks, decode) = (npu.blocks(networks), npu.decoder(networks));
    let mut rates = Rates::new(
        networks.experts() * EXPERT_BLOCKS,
        gpu[0],
        blocks[0],
        decode,
    );
    rates.detail_from = EXPERT_BLOCKS;
    (rates.gpu.detail_block, rates.npu.detail_block) = (gpu[1], blocks[1]);
    rates
}

fn read_reports(
    paths: &[PathBuf],
    networks: Networks,
) -> Result<(Option<MeasuredNpu>, Option<MeasuredGpu>)> {
    let (mut npu, mut gpu) = (None, None);
    for path in paths {
        read_report(path, |report| {
            let is_second = match report["sizes"].as_array() {
                Some(sizes) => gpu
                    .replace(MeasuredGpu::new(report, sizes, networks)?)
                    .is_some(),
                None => npu.replace(MeasuredNpu::new(report)?).is_some(),
            };
            ensure!(!is_second, "it is the second report of one engine");
            Ok(())
        })?;
    }
    Ok((npu, gpu))
}

impl MeasuredGpu {
    /// By the names that its drivers give it.
    fn is_adreno(&self) -> bool {
        self.device.contains("Adreno") || self.device.contains("QUALCOMM")
    }

    fn new(report: &Value, sizes: &[Value], networks: Networks) -> Result<Self> {
        let size = sizes.iter().find(|size| size["tokens"] == HEADLINE_TOKENS);
        let (place, names) = match networks.is_fastwan {
            true => ("/fastwan/rows", ["block"; 2]),
            false => ("/rows", ["block", "block with adapters"]),
        };
        let (model, rows) = (
            model_name(networks),
            size.and_then(|size| size.pointer(place)?.as_array()),
        );
        let rows =
            rows.with_context(|| format!("it has no {model} block of {HEADLINE_TOKENS} tokens"))?;
        let block = |expert: usize| {
            let name = names[expert];
            let row = rows.iter().find(|row| row["name"] == name);
            let row = row.and_then(|row| row["seconds"].as_f64().zip(row["tops"].as_f64()));
            let (seconds, tops) = row.with_context(|| format!("it has no time for `{name}`"))?;
            // The report does not give its shape. Its shorter prompt saves 1% to 2.5% of the operations.
            let share = seconds * tops * 1e12 / networks.operations()[expert];
            ensure!(
                seconds > 0.0 && (0.97..1.03).contains(&share),
                "its `{name}` is not {model}'s; run `bench gpu` with its default model"
            );
            Ok(seconds)
        };
        let device = report["device"].as_str().context("it names no device")?;
        Ok(Self {
            device: device.replace(char::is_control, " "),
            blocks: [block(0)?, block(1)?],
        })
    }
}
