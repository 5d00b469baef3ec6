//! The figures that the docs may mark in their prose: the report's, and some that follow from them.

use std::collections::BTreeMap;

use super::phase::THREADS;
use super::published::hmx_peak;
use super::report::Report;
use super::times::{EXPERT_BLOCKS, GPU_SHARES, Networks, Video, dcm_block, gpu_blocks};

/// A test of `heterovdiff plan`, which takes this from `adreno-kernels`, holds it to our periods.
const ADRENO_PEAK: f64 = 8.78e12;
/// Packets and stalls of ggml's softmax for 64 scores, and the packets that tile keys and values.
const GGML_SLOTS: f64 = GGML_PACKETS + 2.24 + 3.6;
const GGML_PACKETS: f64 = 25.80;
/// What 5 W leave the NPU, at 1 pJ an operation. The same test holds this to `plan --watts 5`.
const OPERATIONS_AT_5_WATTS: f64 = (5.0 - 0.65) * 1e12;

/// The shortest period of a stream, and its cut.
fn stream(npu: &Video<f64>, gpu: [f64; 2]) -> (f64, usize) {
    let period = |cut: usize| {
        let semantic = cut.min(EXPERT_BLOCKS);
        let of =
            |[block, detail]: [f64; 2]| semantic as f64 * block + (cut - semantic) as f64 * detail;
        (
            of(gpu).max(npu.of(Networks::default()) - of([npu.block, npu.detail_block])),
            cut,
        )
    };
    let periods = (0..=2 * EXPERT_BLOCKS).map(period);
    periods
        .min_by(|a, b| a.0.total_cmp(&b.0))
        .expect("cut 0 exists")
}

pub fn figures(report: &Report) -> BTreeMap<String, f64> {
    let (clip, rates) = (report.headline(), &report.rates.central);
    let gpu = GPU_SHARES.map(|share| gpu_blocks(share * ADRENO_PEAK));
    let (period, cut) = stream(&report.video.central, gpu.central);
    let scores = clip.tokens.pow(2) as f64 * f64::from(dcm_block().heads);
    let attention = clip.self_attention().seconds.overlapped;
    let ggml = scores / 64.0 * GGML_SLOTS * rates.hvx_packet_cycles / rates.core_hertz;
    let ggml = ggml / THREADS as f64;
    let video = &report.video.central;
    let slowness = (gpu_blocks(OPERATIONS_AT_5_WATTS)[0] / video.block).max(1.0);
    let (fastest, int8) = (
        Networks {
            is_fastwan: true,
            is_taehv: true,
        },
        &report.video_int8.central,
    );
    let fastwan_slowness =
        (fastest.operations()[0] / OPERATIONS_AT_5_WATTS / int8.fastwan_block).max(1.0);
    let more = [
        (
            "fastwan_video_seconds_at_5_watts",
            fastwan_slowness * int8.of(fastest),
        ),
        (
            "video_seconds_at_5_watts",
            slowness * video.of(Networks::default()),
        ),
        (
            "ggml_over_softmax_packets",
            GGML_PACKETS / report.figures["softmax_packets_per_64"],
        ),
        ("hmx_teraflops", hmx_peak(rates) / 1e12),
        ("block_share_of_peak", clip.share_of_hmx_peak),
        ("attention_seconds", attention),
        (
            "attention_teraflops",
            4.0 * f64::from(dcm_block().head_dim) * scores / attention / 1e12,
        ),
        ("ggml_softmax_seconds", ggml),
        ("ggml_over_attention", ggml / attention),
        ("gpu_share", GPU_SHARES.central),
        ("gpu_share_best", GPU_SHARES.best),
        ("gpu_share_worst", GPU_SHARES.worst),
        ("gpu_block_seconds", gpu.central[0]),
        ("stream_seconds", period),
        ("stream_cut", cut as f64),
        (
            "stream_seconds_best",
            stream(&report.video.best, gpu.best).0,
        ),
        (
            "stream_seconds_worst",
            stream(&report.video.worst, gpu.worst).0,
        ),
    ];
    let mut figures = report.figures.clone();
    figures.extend(more.map(|(key, value)| (key.into(), value)));
    figures
}
