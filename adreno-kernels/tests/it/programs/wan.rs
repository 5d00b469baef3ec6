//! Wan's block as a program, against [`Block`].

use std::time::{Duration, Instant};

use adreno_kernels::launcher::Launcher;
use adreno_kernels::{Block, DotProduct, Kernels, Lowered, Plan, Profile};
use half::f16;
use heterovdiff_layout::program::Element::{F16, F32};
use heterovdiff_layout::program::{
    Activate, Activation, Attention, Builder, Gemm, Matrix, Norm, Op, Pairing, Rope, Shape, Size,
    Tensor,
};
use heterovdiff_layout::{BlockLayout, BlockShape, BlockVector, Expert, MatrixLayout, Projection};
use heterovdiff_reference::block::FloatBlock;
use heterovdiff_reference::{SyntheticPass, metrics};

use crate::plans::real_block;
use crate::support::launcher;

/// The names that [`Block`] gives the buffers of the slots. A last slot holds the prompt's cache.
const SLOTS: [&str; 5] = ["weights", "hidden", "modulation", "rope", "context"];

/// Its lengths are the tokens, the context's rows and the last row's count.
fn lowered(block: &Block, kernels: &Kernels) -> Lowered {
    let (layout, shape) = (&block.layout, block.layout.shape());
    let (heads, head_dim, eps) = (shape.heads as usize, shape.head_dim as usize, shape.eps);
    let rows = |tokens: Size| Shape::rows(tokens, head_dim).with_heads(heads);
    let (tokens, prompt) = (
        Size::variable(0, block.tokens),
        rows(Size::variable(1, 512)),
    );
    let hidden = Tensor::new(1, F16, rows(tokens));
    let table = Tensor::new(3, F32, Shape::rows(tokens, head_dim));
    let context = Tensor::new(4, F32, prompt);
    let [cached_keys, cached_values] = Tensor::cache(5, 0, F16, prompt);

    let row = |slot, offset| Tensor::new(slot, F32, rows(Size::ONE)).at(offset);
    let vector = |vector| row(0, layout.vector(vector).start);
    let modulation = |b: &mut Builder<'_>, index: usize| {
        let offset = index * shape.dim() * size_of::<f32>();
        let own = row(0, layout.vector(BlockVector::Modulation).start + offset);
        b.local_as(F32, Op::Add(own, row(2, offset)))
    };
    let modulated = |b: &mut Builder<'_>, first: usize| {
        let [shift, scale] = [first, first + 1].map(|index| modulation(b, index));
        b.local(
            Norm::layer(hidden, eps)
                .with_modulation(scale)
                .with_bias(shift),
        )
    };
    let project = |b: &mut Builder<'_>, projection, input| {
        let matrix = |it: MatrixLayout| Matrix::new(0, it.inputs, it.outputs).at(it.offset);
        let weights = matrix(layout.matrix(projection));
        let bias = Tensor::new(0, F32, Shape::vector(weights.outputs));
        let bias = bias.at(layout.vector(BlockVector::Bias(projection)).start);
        let mut gemm = Gemm::new(input, weights).with_bias(bias);
        gemm.heads = if projection == Projection::FfnUp {
            1
        } else {
            heads
        };
        gemm.adapter = layout
            .adapter(block.expert, projection)
            .map(|factors| factors.map(matrix));
        b.local(gemm)
    };
    let normalised = |b: &mut Builder<'_>, projection, input, gain| {
        let projected = project(b, projection, input);
        b.local(Norm::rms(projected, eps).with_gain(vector(gain)))
    };
    let add_gated = |b: &mut Builder<'_>, update, index| {
        let gate = modulation(b, index);
        let gated = b.local(Op::Multiply(update, gate));
        b.write(Op::Add(hidden, gated), hidden);
    };

    let b = &mut Builder::new();
    let input = modulated(b, 0);
    let rotated = [
        (Projection::SelfQ, BlockVector::SelfQGain),
        (Projection::SelfK, BlockVector::SelfKGain),
    ];
    let [q, k] = rotated.map(|(projection, gain)| {
        let normalised = normalised(b, projection, input, gain);
        b.local(Rope::new(normalised, table, Pairing::Adjacent))
    });
    let v = project(b, Projection::SelfV, input);
    let mixed = b.local(Attention::new(q, k, v));
    let update = project(b, Projection::SelfOut, mixed);
    add_gated(b, update, 2);

    let k = normalised(b, Projection::CrossK, context, BlockVector::CrossKGain);
    b.write(Op::Append(k), cached_keys);
    let v = project(b, Projection::CrossV, context);
    b.write(Op::Append(v), cached_values);
    let norm = Norm::layer(hidden, eps).with_gain(vector(BlockVector::CrossNormGain));
    let input = b.local(norm.with_bias(vector(BlockVector::CrossNormBias)));
    let q = normalised(b, Projection::CrossQ, input, BlockVector::CrossQGain);
    let attention = Attention::new(q, cached_keys, cached_values);
    let mixed = b.local(attention.with_last_key_count(Size::variable(2, 512)));
    let update = project(b, Projection::CrossOut, mixed);
    b.write(Op::Add(hidden, update), hidden);

    let input = modulated(b, 3);
    let inner = project(b, Projection::FfnUp, input);
    let inner = b.local(Activate::new(Activation::GeluTanh, inner));
    let update = project(b, Projection::FfnDown, inner);
    add_gated(b, update, 5);
    Lowered::new(b.program().unwrap(), kernels)
}

fn lengths(block: &Block) -> [usize; 3] {
    [
        block.tokens,
        block.context_rows,
        block.last_row_count as usize,
    ]
}

/// All but the dispatches on single rows and the appends.
fn heavy(plan: &Plan) -> Vec<(&str, usize, u64)> {
    let all = plan
        .dispatches()
        .iter()
        .filter(|one| one.kernel != "combine");
    let mut heavy: Vec<_> = all
        .map(|one| (one.kernel, one.groups, one.operations))
        .collect();
    heavy.sort_unstable();
    heavy
}

#[test]
fn the_program_fuses_into_the_blocks_own_dispatches() {
    for &profile in Profile::ALL {
        for tokens in [7_800, 20_280, 32_760] {
            let (block, kernels) = (
                real_block(tokens),
                Kernels::new(profile, DotProduct::Khronos),
            );
            let ours = lowered(&block, &kernels).plan(&lengths(&block)).unwrap();
            let theirs = block.plan(&kernels).unwrap();
            assert_eq!(heavy(&ours), heavy(&theirs), "{profile}, {tokens}");
            assert!(ours.traffic().shared as f64 <= 1.005 * theirs.traffic().shared as f64);
            let scratch = [&ours, &theirs].map(|plan| plan.scratch_bytes() >> 20);
            assert!(
                2 * scratch[0] <= 3 * scratch[1],
                "{profile}, {tokens}: {scratch:?} MiB"
            );
        }
    }
}

/// Runs the block and the program in turn, and demands the same result of both. Returns their times
/// by the device's clock and by the host's.
fn run_both(
    launcher: &mut Launcher,
    kernels: &Kernels,
    block: &Block,
    runs: usize,
) -> Vec<[Duration; 4]> {
    let pass = SyntheticPass::new(block.layout.shape(), block.tokens, block.context_rows, 2);
    let mut weights = vec![0_u32; block.layout.bytes() / 4];
    FloatBlock::synthetic(&block.layout, 1)
        .write(bytemuck::cast_slice_mut(&mut weights))
        .unwrap();
    let start: Vec<f16> = pass
        .hidden
        .iter()
        .map(|&value| f16::from_f32(value))
        .collect();
    let (lowered, plan) = (lowered(block, kernels), block.plan(kernels).unwrap());
    let buffers = [
        launcher.upload(&weights),
        launcher.upload(&start),
        launcher.upload(&pass.modulation),
        launcher.upload(&pass.rope),
        launcher.upload(&pass.context),
        launcher.buffer(lowered.program().buffer_bytes(5)),
    ]
    .map(Result::unwrap);
    let named: Vec<_> = SLOTS.into_iter().zip(&buffers).collect();

    let (mut times, mut results) = (vec![[Duration::ZERO; 4]; runs], [vec![], vec![]]);
    for times in &mut times {
        for (which, result) in results.iter_mut().enumerate() {
            launcher.write(&buffers[1], &start).unwrap();
            let started = Instant::now();
            let timing = match which {
                0 => launcher.run(&plan, &named),
                _ => launcher.run_program(
                    &lowered,
                    &buffers.each_ref().map(Some),
                    &lengths(block),
                    &|| false,
                ),
            };
            (times[which], times[2 + which]) = (timing.unwrap().span, started.elapsed());
            *result = launcher.download::<f16>(&buffers[1]).unwrap();
        }
    }
    let theirs: Vec<f64> = results[0].iter().map(|value| value.to_f64()).collect();
    let ours: Vec<f32> = results[1].iter().map(|value| value.to_f32()).collect();
    assert_eq!(metrics::relative_l2(&ours, &theirs), 0.0);
    times
}

#[test]
fn the_program_gives_the_blocks_own_bits() {
    let layout = BlockLayout::new(BlockShape::new(2, 128, 160).with_detail_rank(32)).unwrap();
    let pass = SyntheticPass::new(layout.shape(), 70, 5, 0);
    let mut launcher = launcher();
    let kernels = launcher.likely_kernels();
    run_both(
        &mut launcher,
        &kernels,
        &Block::new(&layout, &pass.inputs(Expert::Detail)),
        1,
    );
}

#[test]
#[ignore = "needs a real GPU"]
fn the_program_gives_the_blocks_own_bits_at_the_real_size() {
    let mut launcher = launcher();
    for &profile in Profile::ALL {
        let kernels = launcher.tune(profile).unwrap().kernels;
        println!("{}: {kernels}", launcher.device());
        for (tokens, expert) in [
            (7_800, Expert::Semantic),
            (20_280, Expert::Semantic),
            (20_280, Expert::Detail),
        ] {
            let mut block = real_block(tokens);
            (block.context_rows, block.last_row_count, block.expert) = (64, 449, expert);
            let times = run_both(&mut launcher, &kernels, &block, 9);
            let [block, program, block_wall, program_wall] = [0, 1, 2, 3].map(|which| {
                let mut own: Vec<_> = times.iter().map(|times| times[which]).collect();
                own.sort();
                own[own.len() / 2]
            });
            println!(
                "{tokens} tokens, {expert:?}: block {block:.2?}, program {program:.2?}; \
                 by the host's clock {block_wall:.2?}, {program_wall:.2?}"
            );
        }
    }
}
