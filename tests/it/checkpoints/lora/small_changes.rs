//! LoRAs that are far smaller than an INT8 step, on an artifact.

use std::path::Path;
use std::sync::Arc;

use heterovdiff::wan::{Clip, Lora, Model};
use heterovdiff::{Placement, host::Engine};
use heterovdiff_layout::{BlockWeights, Context, PassInputs, Projection};
use heterovdiff_reference::Rng;

use super::super::files::{Tensor, Tensors};
use super::super::synthetic::{MICRO, Sizes};
use super::super::{block, community, converted};
use super::added::{ENGINES, FP32, Pair, pipeline_at};
use super::{golden, loras_of, open_with};
use crate::support::*;

/// At this strength the golden LoRAs change a weight by about a sixtieth of a step.
const FAINT: f32 = 0.001;

fn difference(after: &[f32], before: &[f32]) -> Vec<f32> {
    Vec::from_iter(after.iter().zip(before).map(|(a, b)| a - b))
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter()
        .zip(b)
        .map(|(&a, &b)| f64::from(a) * f64::from(b))
        .sum()
}

/// The size of `actual` along `expected`, as a share of it, and the cosine between them.
fn gain_and_cosine(actual: &[f32], expected: &[f32]) -> [f64; 2] {
    let [along, own, wanted] =
        [[actual, expected], [actual; 2], [expected; 2]].map(|[a, b]| dot(a, b));
    [along / wanted, along / (own * wanted).sqrt()]
}

/// What `faint` changes in the final latent, against what it changes in the checkpoint's.
fn effect(pair: &Pair, beside: &[Lora], faint: Lora) -> [f64; 2] {
    let all = [beside, &[faint]].concat();
    let expected = difference(&pair.merged(&all), &pair.merged(beside));
    let actual = difference(&pair.added(&all, FP32), &pair.added(beside, FP32));
    gain_and_cosine(&actual, &expected)
}

#[test]
fn a_faint_lora_has_its_effect_on_the_latent() {
    let pair = Pair::dcm();
    for (faint, beside) in [
        (community("lora.safetensors"), vec![]),
        (community("lora.safetensors"), loras_of("peft_patterns")),
        (golden("lycoris_lokr"), vec![]),
        (golden("comfy_dora_rows"), vec![]),
    ] {
        let name = format!("{:?} beside {}", faint.file_name().unwrap(), beside.len());
        let [gain, cosine] = effect(&pair, &beside, Lora::new(faint, FAINT));
        println!("{name}: gain {gain:.3}, cosine {cosine:.3}");
        assert!((gain - 1.0).abs() < 0.05 && cosine > 0.97, "{name}");
    }
}

/// Block 2's results for the detail expert, which has an adapter of its own, on many seeded passes.
fn results(model: &Model, mut run: impl FnMut(&PassInputs<'_>, &mut [f32])) -> Vec<f32> {
    let (clip, mut rng) = (Clip::new(1, 128, 128).unwrap(), Rng::new(1));
    let step = own_schedule(model).steps.pop().unwrap();
    let result = |_| {
        // Without a prompt's padding, which would round the same way in every pass.
        let rows = &rng.gaussians(8 * 128, 0.0, 1.0);
        let pass = PassInputs {
            tokens: clip.tokens(),
            expert: step.expert,
            modulation: &step.modulation,
            rope: &model.rope(clip),
            context: Context {
                rows,
                last_row_count: 1,
            },
        };
        let mut hidden = rng.gaussians(clip.tokens() * 128, 0.0, 1.0);
        run(&pass, &mut hidden);
        hidden
    };
    Vec::from_iter((0..32).flat_map(result))
}

/// An engine's rounding changes with its input, and in one video that is more than a faint LoRA does.
/// It is not along the LoRA's effect, though, so the gain shows over many passes. The change here is
/// a sixteenth of a step, and other seeds move the 8-bit engines' gains by about 0.05.
#[test]
fn a_faint_lora_has_its_effect_on_every_engine() {
    let pair = Pair::dcm();
    for beside in [vec![], loras_of("peft_patterns")] {
        let change = |path: &Path, results: &dyn Fn(Arc<Model>) -> Vec<f32>| {
            let [after, before] = [4.0 * FAINT, 0.0].map(|strength| {
                let faint = Lora::new(community("lora.safetensors"), strength);
                results(Arc::new(open_with(path, &[&beside[..], &[faint]].concat())))
            });
            difference(&after, &before)
        };
        let expected = change(&pair.checkpoint, &|model| {
            let block = model.fp32_block(2).unwrap();
            results(&model, |pass, hidden| block.run(pass, hidden).unwrap())
        });
        for (placement, precision) in ENGINES {
            let engine = match placement {
                Placement::Gpu => Engine::Gpu,
                _ => Engine::Npu,
            };
            let actual = change(&pair.artifact, &|model| {
                let mut pipeline = pipeline_at(Arc::clone(&model), precision);
                results(&model, |pass, hidden| {
                    pipeline
                        .run_blocks(engine, 2..3, pass, None, hidden)
                        .unwrap()
                })
            });
            let [gain, cosine] = gain_and_cosine(&actual, &expected);
            let name = format!("{engine} {precision:?} beside {}", beside.len());
            println!("{name}: gain {gain:.3}, cosine {cosine:.3}");
            assert!((gain - 1.0).abs() < 0.2, "{name}");
        }
    }
}

#[test]
fn a_change_of_too_high_a_rank_is_rounded_without_bias() {
    const DIM: usize = 17 * 64;
    let sizes = Sizes {
        blocks: 1,
        heads: 17,
        ..MICRO
    };
    let (folder, _) = sizes.write();
    let artifact = folder.write("model.hvd", converted(&[&folder]));
    let values = |model: &Model| {
        let region = block(model, 0);
        let matrix = BlockWeights::new(model.layout(), &region)
            .unwrap()
            .matrix(Projection::SelfV);
        let weight =
            |at: usize| f32::from(matrix.level(at % DIM, at / DIM)) * matrix.scales[at / DIM];
        (Vec::from_iter((0..DIM * DIM).map(weight)), matrix.scales[0])
    };
    let (before, step) = values(&open_with(&artifact, &[]));
    let delta = Tensor::new(&[DIM, DIM], Rng::new(2).gaussians(DIM * DIM, 0.0, step));
    let lora = Tensors::from([("blocks.0.self_attn.v.diff".into(), delta.clone())]);
    let file = folder.save("lora.safetensors", &lora);
    // The stored weights have a noise of 0.29 steps already. Stochastic rounding adds less than that
    // for a faint change, and 0.41 for a large one, whose own steps are a little longer.
    for (steps, most_noise) in [(0.01, 0.29), (3.0, 0.45)] {
        let model = open_with(&artifact, &[Lora::new(&file, steps)]);
        assert_mentions(&model.warnings().concat(), &["rounded", "attn1.to_v"]);
        let expected = Vec::from_iter(delta.values.iter().map(|value| value * steps));
        let actual = difference(&values(&model).0, &before);
        let [gain, cosine] = gain_and_cosine(&actual, &expected);
        let noise = difference(&actual, &expected);
        let noise = dot(&noise, &noise).sqrt() / DIM as f64 / f64::from(step);
        println!("{steps} steps: gain {gain:.3}, cosine {cosine:.3}, noise {noise:.2} steps");
        assert!((gain - 1.0).abs() < 0.03 && noise < most_noise);
    }
}
