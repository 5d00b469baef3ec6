//! SmolLM2-135M-Instruct.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use heterovdiff_examples::Folder;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::json;

use crate::support::*;

pub static MODEL: LazyLock<PathBuf> = LazyLock::new(|| download(REPOSITORY));
pub const REPOSITORY: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
/// Five tokens.
const PROMPT: &str = "The capital of France is";

/// The first words of a text of 256 tokens.
fn text(words: usize) -> String {
    let text = fs::read_to_string(expected_file("text.txt")).unwrap();
    let words: Vec<_> = text.split_whitespace().take(words).collect();
    words.join(" ")
}

fn llama(model: &Path, device: &str, prompt: &str, options: &str) -> Command {
    let mut command = example("llama", model, device);
    command.args(["--prompt", prompt]);
    command.args(options.split_whitespace());
    command
}

fn logits(model: &Path, device: &str, prompt: &str, options: &str) -> Vec<Vec<f32>> {
    let mut command = llama(model, device, prompt, options);
    saved(command.args(["--tokens", "0"]), "--logits", "logits")
}

/// The logits of the words that the expectations keep for each token of the text.
fn sample(logits: &[Vec<f32>]) -> Vec<Vec<f32>> {
    assert_eq!((logits.len(), logits[0].len()), (256, 49152));
    let rows = logits.iter().zip(expected("llama.words"));
    rows.map(|(row, words)| words.iter().map(|&word| row[word as usize]).collect())
        .collect()
}

/// The mean KL divergence from FP32. It is the sum of `p (q/p - 1 - ln(q/p))` over all words, of
/// which the stored weights make an unbiased estimate.
fn divergence(logits: &[Vec<f32>]) -> f64 {
    let truths = expected("llama.fp32_log_probabilities");
    let weights = expected("llama.weights");
    let mut total = 0.0;
    for (token, kept) in sample(logits).iter().enumerate() {
        let exponentials = logits[token].iter().map(|&one| f64::from(one).exp());
        let log_sum = exponentials.sum::<f64>().ln();
        for (word, logit) in kept.iter().enumerate() {
            let log_ratio = f64::from(logit - truths[token][word]) - log_sum;
            total += f64::from(weights[token][word]) * (log_ratio.exp_m1() - log_ratio);
        }
    }
    total / logits.len() as f64
}

#[test]
fn the_cpu_matches_transformers_on_the_same_weights() {
    let found = sample(&logits(&MODEL, "cpu", &text(usize::MAX), ""));
    let error = worst_error(&found, &expected("llama.int8_logits"));
    hold("SmolLM2 on cpu, error", error, 1e-4);
}

#[test]
fn the_npu_model_stays_near_fp32() {
    let mut command = llama(&MODEL, "model", &text(usize::MAX), "--tokens 0");
    let (found, retried) = saved_with_retries(&mut command, "--logits", "logits");
    hold("SmolLM2, score blocks retried", retried.unwrap(), 0.02);
    hold("SmolLM2 on model, KL", divergence(&found), 0.003);
}

#[test]
#[ignore = "runs the whole model twice more"]
fn the_other_precisions_keep_their_bounds() {
    for (precision, bound) in [("f16", 0.003), ("int8", 0.006)] {
        let options = format!("--npu-precision {precision}");
        let found = logits(&MODEL, "model", &text(usize::MAX), &options);
        hold(
            &format!("SmolLM2 in {precision}, KL"),
            divergence(&found),
            bound,
        );
    }
}

#[test]
fn the_gpu_stays_near_fp32() {
    let found = logits(&MODEL, "gpu", &text(usize::MAX), "");
    hold("SmolLM2 on gpu, KL", divergence(&found), 0.006);
}

#[test]
fn it_continues_a_text_up_to_an_end_token() {
    let text = succeeds(&mut llama(&MODEL, "model", PROMPT, "--tokens 4"));
    assert_eq!(text, "The capital of France is Paris. Paris is\n");

    let full_stop = json!({"eos_token_id": [2, 30]});
    let model = variant(&MODEL, "generation_config.json", &full_stop);
    let text = succeeds(&mut llama(model.path(), "cpu", PROMPT, ""));
    assert_eq!(text, "The capital of France is Paris.\n");
}

#[test]
fn spaces_before_a_digit_are_split_as_in_transformers() {
    // `tokenizer.json` alone would make one token of the two spaces.
    assert_eq!(logits(&MODEL, "cpu", "a  1", "--layers 1").len(), 4);
}

#[test]
fn decoding_through_the_cache_agrees_with_a_prefill() {
    // More tokens than a tile has. The GPU rounds keys and values to INT8.
    let prompt = text(32);
    for (device, bound) in [("cpu", 1e-4), ("model", 0.005), ("gpu", 0.02)] {
        let whole = logits(&MODEL, device, &prompt, "--layers 2");
        let decoded = logits(&MODEL, device, &prompt, "--layers 2 --chunk 1");
        assert!(whole.len() > 33);
        let what = format!("SmolLM2 on {device}, decoded against prefilled");
        hold(&what, worst_error(&decoded, &whole), bound);
    }
}

#[test]
fn two_layers_pass_through_fastrpc_under_qemu() {
    // Four tokens are prefilled, and the fifth is decoded.
    let [found, model] =
        ["qemu", "model"].map(|device| logits(&MODEL, device, PROMPT, "--layers 2 --chunk 4"));
    assert_eq!(found.len(), 5);
    let error = worst_error(&found, &model);
    hold("SmolLM2, qemu against model", error, 1e-4);
}

#[test]
fn scaled_rope_matches_transformers_in_both_spellings() {
    let mut rope = json!({
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 128,
    });
    let old = json!({"rope_theta": 50000, "rope_scaling": rope});
    rope["rope_theta"] = 50000.0.into();
    for changes in [old, json!({"rope_parameters": rope})] {
        let model = variant(&MODEL, "config.json", &changes);
        let found = logits(model.path(), "cpu", &text(usize::MAX), "--layers 2");
        let expected = expected("llama.scaled_rope_logits");
        let error = worst_error(&sample(&found)[240..], &expected);
        hold("SmolLM2 with scaled RoPE, error", error, 1e-4);
    }
}

#[test]
fn an_untied_f16_head_is_read_from_its_own_shard() {
    let shape = [49152, 576];
    let original = Folder::open(&MODEL, "llama", REPOSITORY).unwrap();
    let head = original
        .tensor("model.embed_tokens.weight", &shape)
        .unwrap();
    let head: Vec<_> = head.iter().map(|one| half::f16::from_f32(-one)).collect();
    let head = TensorView::new(Dtype::F16, shape.into(), bytemuck::cast_slice(&head)).unwrap();

    let untied = json!({"tie_word_embeddings": false});
    let model = variant(&MODEL, "config.json", &untied);
    let file = |name| model.path().join(name);
    let mut command = llama(model.path(), "cpu", PROMPT, "--layers 1");
    refuses(&mut command, "no tensor lm_head.weight");

    fs::rename(file("model.safetensors"), file("1.safetensors")).unwrap();
    safetensors::serialize_to_file([("lm_head.weight", head)], None, &file("2.safetensors"))
        .unwrap();
    let mut index = json!({"weight_map": {"lm_head.weight": "2.safetensors"}});
    let first = fs::read(file("1.safetensors")).unwrap();
    for name in SafeTensors::deserialize(&first).unwrap().names() {
        index["weight_map"][name] = "1.safetensors".into();
    }
    fs::write(file("model.safetensors.index.json"), index.to_string()).unwrap();

    let mut found = logits(model.path(), "cpu", PROMPT, "--layers 1");
    found.iter_mut().flatten().for_each(|one| *one = -*one);
    let tied = logits(&MODEL, "cpu", PROMPT, "--layers 1");
    hold("a negated head, error", worst_error(&found, &tied), 1e-4);
}

#[test]
fn what_is_not_implemented_is_refused_by_name() {
    for (changes, cause) in [
        (json!({"model_type": "qwen2"}), "model_type \"qwen2\""),
        (json!({"architectures": ["LlamaModel"]}), "LlamaModel"),
        (json!({"hidden_act": "relu"}), "hidden_act \"relu\""),
        (json!({"rope_interleaved": true}), "rope_interleaved"),
        (
            json!({"rope_scaling": {"type": "yarn"}}),
            "rope_type \"yarn\"",
        ),
        (json!({"rope_theta": "high"}), "rope_theta"),
        (
            json!({"partial_rotary_factor": 0.5}),
            "partial_rotary_factor",
        ),
        (json!({"quantization_config": {}}), "quantization_config"),
        (json!({"num_attention_heads": 0}), "num_attention_heads"),
        (
            json!({"intermediate_size": 64}),
            "gate_proj.weight has the shape",
        ),
    ] {
        let model = variant(&MODEL, "config.json", &changes);
        refuses(&mut llama(model.path(), "cpu", PROMPT, ""), cause);
    }
}

#[test]
fn bad_arguments_and_files_are_refused() {
    let run = |device, prompt, options| llama(&MODEL, device, prompt, options);
    let absent = Path::new("absent");
    refuses(&mut llama(absent, "cpu", PROMPT, ""), "hf download");
    refuses(&mut run("npu", PROMPT, ""), "fastrpc, qemu, model");
    refuses(&mut run("cpu", "", ""), "no tokens");
    let endless = "--layers 1 --tokens 99999999999";
    refuses(&mut run("cpu", PROMPT, endless), "at most 1048576");

    let model = variant(&MODEL, "config.json", &json!({}));
    let weights = model.path().join("model.safetensors");
    let start = &fs::read(&weights).unwrap()[..1 << 20];
    fs::remove_file(&weights).unwrap();
    fs::write(&weights, start).unwrap();
    refuses(&mut llama(model.path(), "cpu", PROMPT, ""), "truncated");
}
