//! SmolLM2's outliers, against 16-bit integers and their guard.
//!
//! Its layers are too small for integers to pay, so by default they take FP16. But a thin layer always
//! takes integers, so this multiplies each layer's real inputs by some of its columns. Each row is a
//! text's first token, where the outliers are largest, and where attention only passes its values on.

use half::f16;
use heterovdiff_examples::{Folder, linear};
use heterovdiff_reference::{bounds, metrics::relative_l2, ops};
use hexagon_ops::gemm::{self, Linear};
use hexagon_ops::layout::{MatrixLayout, program::Precision};
use hexagon_ops::{Grid, GridMut, Npu, Serial};
use hvx_hmx_sys::model::Vtcm;

use crate::llama::{MODEL, REPOSITORY};
use crate::support::hold;

const WIDTH: usize = 576;
const INNER: usize = 1536;
/// Three heads of keys and values each serve three of queries.
const HEAD: usize = 64;
const LAYERS: usize = 12;
const ROWS: usize = 64;
const COLUMNS: usize = 128;

/// The error of `rows` times the first columns of `weights`, and whether any bit is not FP16's.
fn on_the_npu(rows: &[f32], weights: &[f32]) -> (f64, bool) {
    let inputs = rows.len() / ROWS;
    let layout = MatrixLayout {
        offset: 0,
        inputs,
        outputs: COLUMNS,
    };
    let mut region = vec![0_u32; layout.scales().end / 4];
    let region = bytemuck::cast_slice_mut(&mut region);
    let weights = &weights[..COLUMNS * inputs];
    layout.quantise(region, weights, inputs).unwrap();
    let matrix = layout.view(region).unwrap();
    let layer = Linear::new(matrix).unwrap();
    let rows = Vec::from_iter(rows.iter().map(|&x| f16::from_f32(x).to_f32()));
    let [found, halves] = [Precision::Int16, Precision::F16].map(|precision| {
        let mut vtcm = Vtcm::new(gemm::vtcm_bytes(&layer));
        let mut vtcm = vtcm.lock();
        let mut npu = Npu::new(&mut vtcm, &Serial);
        let precision = npu.check_precision(precision).unwrap();
        let mut scratch = vec![0; gemm::row_major_scratch_bytes(&layer, ROWS)];
        let mut found = vec![0_f32; ROWS * COLUMNS];
        let (from, to) = (
            Grid::dense(&rows, inputs),
            GridMut::dense(&mut found, COLUMNS),
        );
        gemm::row_major(&mut npu.at(precision), from, &layer, to, &mut scratch).unwrap();
        found
    });
    let expected = ops::matmul(&rows, &ops::dequantise(&matrix), inputs);
    (relative_l2(&found, &expected), found != halves)
}

fn normalised(hidden: &[f32], gain: &[f32]) -> Vec<f32> {
    let rows = hidden.chunks(WIDTH).flat_map(|row| {
        let root = (row.iter().map(|x| x * x).sum::<f32>() / WIDTH as f32 + 1e-5).sqrt();
        row.iter().zip(gain).map(move |(x, gain)| x * gain / root)
    });
    rows.collect()
}

#[test]
fn smollm2_keeps_the_gemm_bound_where_integers_are_tried() {
    let folder = Folder::open(&MODEL, "llama", REPOSITORY).unwrap();
    let embeddings = folder.tensor("model.embed_tokens.weight", &[49152, WIDTH]);
    let embeddings = embeddings.unwrap();
    let tokens = embeddings.chunks(WIDTH).step_by(97).take(ROWS);
    let mut hidden = Vec::from_iter(tokens.flatten().copied());
    let (mut worst, mut peak, mut in_integers) = (0_f64, 0_f32, 0);
    for layer in 0..LAYERS {
        let tensor = |part: &str, shape: &[usize]| {
            let name = format!("model.layers.{layer}.{part}.weight");
            folder.tensor(&name, shape).unwrap()
        };
        let mut project = |part, rows: &[f32], outputs| {
            let inputs = rows.len() / ROWS;
            let weights = tensor(part, &[outputs, inputs]);
            let (error, differs) = on_the_npu(rows, &weights);
            worst = worst.max(error);
            in_integers += usize::from(differs);
            peak = rows.iter().fold(peak, |peak, x| peak.max(x.abs()));
            linear(rows, &weights, inputs)
        };
        let x = normalised(&hidden, &tensor("input_layernorm", &[WIDTH]));
        let values = project("self_attn.v_proj", &x, 3 * HEAD);
        let x = Vec::from_iter(values.chunks(HEAD).flat_map(|head| head.repeat(3)));
        let update = project("self_attn.o_proj", &x, WIDTH);
        hidden.iter_mut().zip(update).for_each(|(x, y)| *x += y);

        let x = normalised(&hidden, &tensor("post_attention_layernorm", &[WIDTH]));
        let [gate, up] = ["mlp.gate_proj", "mlp.up_proj"].map(|part| project(part, &x, INNER));
        let gated = gate.iter().zip(up).map(|(x, y)| x / (1.0 + (-x).exp()) * y);
        let update = project("mlp.down_proj", &Vec::from_iter(gated), WIDTH);
        hidden.iter_mut().zip(update).for_each(|(x, y)| *x += y);
    }
    println!("{in_integers} GEMMs kept integers, and their inputs reach {peak}");
    assert!(peak > 1000.0 && in_integers >= LAYERS);
    hold("SmolLM2's GEMMs in int16, error", worst, bounds::GEMM_NPU);
}
