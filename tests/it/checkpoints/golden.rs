//! The FP32 path against upstream's tensors, from the prompt and the seed alone.

use heterovdiff::wan::{Clip, Embeddings, clean_prompt};
use heterovdiff_layout::Expert;
use safetensors::SafeTensors;
use serde_json::json;

use super::hidden_states;
use crate::support::*;

fn integers(golden: &Golden, name: &str) -> Vec<u32> {
    let bytes = read(&golden.expected_file());
    let file = SafeTensors::deserialize(&bytes).unwrap();
    let values = elements::<i64>(file.tensor(name).unwrap().data());
    values.map(|value| value as u32).collect()
}

fn padded<T: Clone + Default>(values: &[T], len: usize) -> Vec<T> {
    assert!(values.len() <= len);
    [values, &vec![T::default(); len - values.len()]].concat()
}

fn rows(prompt: &Embeddings) -> Vec<f32> {
    padded(prompt.rows(), 512 * prompt.width())
}

#[test]
fn the_tokenizer_cases_pass() {
    for golden in Golden::all() {
        let encoder = golden.model().text_encoder().unwrap();
        for case in golden.case["tokenizer_cases"].items() {
            let text = case["text"].text();
            assert_eq!(clean_prompt(text), case["cleaned"]);
            assert_eq!(json!(encoder.tokens(text).unwrap()), case["ids"], "{text}");
        }
        let tokens = encoder.tokens(golden.prompt()).unwrap();
        assert_eq!(padded(&tokens, 512), integers(&golden, "input_ids"));
        assert_eq!(
            padded(&vec![1; tokens.len()], 512),
            integers(&golden, "attention_mask")
        );
        let long = golden.case["long_prompt"].text();
        assert_eq!(
            encoder.tokens(long).unwrap(),
            integers(&golden, "long_prompt.input_ids")
        );
    }
}

#[test]
fn prompts_are_encoded_as_upstream_does_in_any_batch() {
    for golden in Golden::all() {
        let long = golden.case["long_prompt"].text();
        // More tokens than one batch takes.
        let prompts = [&[long; 8][..], &[golden.prompt(), long, golden.prompt()]].concat();
        let encoded = golden.model().encode(&prompts).unwrap();
        assert_eq!(encoded.len(), prompts.len());
        for (prompt, encoded) in prompts.iter().zip(&encoded) {
            let name = if *prompt == long {
                "long_prompt.embeds"
            } else {
                "prompt_embeds"
            };
            assert_close(name, &rows(encoded), &golden.expected(name));
        }
    }
}

#[test]
fn a_prompts_neighbours_change_no_bit_of_it() {
    let golden = Golden::small();
    let model = golden.model();
    let prompts = ["", "a cat", golden.prompt(), &"fox ".repeat(300)];
    let alone = prompts.map(|prompt| encoded(&model, prompt));
    assert!(model.encode(&prompts).unwrap() == alone);
}

#[test]
fn every_tensor_of_the_sampler_matches() {
    for golden in Golden::all() {
        let check = |name: &str, actual: &[f32]| assert_close(name, actual, &golden.expected(name));
        let model = golden.model();
        let clip = golden.clip();
        let prompt = encoded(&model, golden.prompt());
        let mut latent = clip.noise(golden.number("noise_seed") as u64);
        check("noise", &latent);

        let steps = own_schedule(&model).steps;
        let is_detail = steps
            .iter()
            .map(|step| u32::from(step.expert == Expert::Detail));
        assert_eq!(
            is_detail.collect::<Vec<_>>(),
            integers(&golden, "is_detail")
        );
        let timesteps: Vec<f32> = steps.iter().map(|step| step.timestep).collect();
        check("timesteps", &timesteps);
        let next_sigmas = steps.iter().map(|step| step.timestep / 1000.0 + step.delta);
        check(
            "sigmas",
            &[1.0].into_iter().chain(next_sigmas).collect::<Vec<_>>(),
        );

        for (index, step) in steps.iter().enumerate() {
            let check = |name: &str, actual: &[f32]| check(&format!("step{index}.{name}"), actual);
            let states = hidden_states(&model, clip, step, &prompt, &latent);
            if matches!(index, 0 | 3) {
                check("temb", &step.embedding);
                check("time_proj", &step.modulation);
                check(
                    "context",
                    &model.context(step.expert, &prompt).unwrap().rows,
                );
                check("patch_embed", &states[0]);
                for (block, state) in states[1..].iter().enumerate() {
                    check(&format!("block{block}"), state);
                }
            }
            let (hidden, mut velocity) = (&states[model.blocks()], vec![0.0; latent.len()]);
            model
                .add_velocity(clip, step, hidden, 1.0, &mut velocity)
                .unwrap();
            check("velocity", &velocity);
            model
                .add_velocity(clip, step, hidden, step.delta, &mut latent)
                .unwrap();
            check("latent", &latent);
        }
    }
}

/// The golden clips fit one band of the head. Both layers treat each frame alike.
#[test]
fn a_long_clips_patches_and_head_equal_those_of_each_frame() {
    let model = Golden::small().model();
    let step = own_schedule(&model).steps.remove(5);
    let velocity = |clip: Clip, latent: &[f32]| {
        let mut hidden = vec![0.0; clip.tokens() * model.layout().shape().dim()];
        let mut velocity = vec![0.0; latent.len()];
        model.embed_patches(clip, latent, &mut hidden).unwrap();
        model
            .add_velocity(clip, &step, &hidden, 1.0, &mut velocity)
            .unwrap();
        velocity
    };
    let [long, still] = [9, 1].map(|frames| Clip::new(frames, 400, 240).unwrap());
    let last_frame =
        |latent: &[f32]| Vec::from_iter(latent.chunks(50 * 30).skip(2).step_by(3)).concat();
    let noise = long.noise(1);
    assert_close(
        "velocity",
        &last_frame(&velocity(long, &noise)),
        &velocity(still, &last_frame(&noise)),
    );
}
