//! Sparse attention and FastWan's block.

use adreno_kernels::launcher::Launcher;
use adreno_kernels::{Block, DotProduct, Kernels, Lowered, Mixing, Plan, Profile, Scales};
use heterovdiff_layout::program::Element::{F16, F32};
use heterovdiff_layout::program::{Attention, Builder, Groups, Pool, Select, Shape, Tensor};
use heterovdiff_layout::wan::{BlockProgram, Part, Sparsity};
use heterovdiff_layout::{BlockLayout, BlockShape, Expert};
use heterovdiff_reference::attention::{self, Problem};
use heterovdiff_reference::block::FloatBlock;
use heterovdiff_reference::metrics::{relative_l1, update_error};
use heterovdiff_reference::program::{Engine, conformance, random};
use heterovdiff_reference::{Rng, SyntheticPass, bounds};

use super::{check, run};
use crate::support::{block_buffers, launcher};

const GRIDS: [[usize; 3]; 2] = [[13, 30, 52], [21, 30, 52]];

/// FastWan's block on `grid`.
pub fn real_plan(grid: [usize; 3], kernels: &Kernels) -> Plan {
    let layout = BlockLayout::with_gate(BlockShape::WAN, true).unwrap();
    let block = BlockProgram {
        layout: &layout,
        expert: Expert::Semantic,
        tokens: grid.iter().product(),
        context_rows: 512,
        last_row_count: 1,
        hidden: F32,
        sparsity: Some(Sparsity::new(grid, Sparsity::FASTWAN)),
    };
    let lowered = Lowered::block(&block, Part::Whole, Scales::Static, Mixing::Int8, kernels);
    lowered.plan(&[]).unwrap()
}

/// Attention of one head, with a flag for each pair of groups.
pub struct Listed {
    problem: Problem,
    groups: Groups,
    flags: Vec<f32>,
}

impl Listed {
    /// Groups that are wider than a tile, that straddle quads and that share a block. The last list is empty,
    /// none has the second group, and every third query has scores too large for INT8.
    pub fn new(queries: usize, channels: usize) -> Self {
        const KEYS: usize = 230;
        let groups = Groups::in_runs([(1, 70), (2, 3), (1, 41), (1, 9)]);
        let mut problem = Problem::gaussian(attention::Shape::new(queries, KEYS, 1, channels), 2);
        let large = problem.q.chunks_mut(channels).step_by(3).flatten();
        large.for_each(|q| *q *= 32.0);
        let (lists, each) = (groups.count(queries), groups.count(KEYS));
        let is_listed = |list, group| list + 1 < lists && group != 1 && (list + group) % 4 != 3;
        let flags = (0..lists * each).map(|at| f32::from(is_listed(at / each, at % each)));
        let mask = (0..queries * KEYS).map(|at| {
            let [list, group] = [at / KEYS, at % KEYS].map(|token| groups.containing(token));
            [f32::NEG_INFINITY, 0.0][usize::from(is_listed(list, group))]
        });
        problem.mask = Some(mask.collect());
        Self {
            problem,
            groups,
            flags: flags.collect(),
        }
    }

    /// The output, which must be within its bound.
    pub fn attend(&self, launcher: &mut Launcher, kernels: &Kernels) -> Vec<f32> {
        let Problem { q, k, v, shape, .. } = &self.problem;
        let rows = |slot, count| Tensor::new(slot, F32, Shape::rows(count, shape.head_dim));
        let [lists, each] = [shape.queries, shape.keys].map(|tokens| self.groups.count(tokens));
        let flags = Tensor::new(3, F32, Shape::rows(lists, each));
        let dense = Attention::new(
            rows(0, shape.queries),
            rows(1, shape.keys),
            rows(2, shape.keys),
        );
        let mut builder = Builder::new();
        builder.write(dense.with_lists(self.groups, flags), rows(4, shape.queries));
        let mut values = [q, k, v, &self.flags, q].map(Vec::clone);
        let buffers = &mut values.each_mut().map(|it| bytemuck::cast_slice_mut(it));
        run(launcher, kernels, builder.program().unwrap(), buffers, &[]).unwrap();
        let [.., output] = values;
        let error = relative_l1(&output, &self.problem.expected());
        assert!(error <= bounds::ATTENTION, "{kernels}: {error}");
        output
    }
}

#[test]
fn a_skipped_key_changes_no_bit() {
    let mut launcher = launcher();
    let kernels = launcher.likely_kernels();
    let mut listed = Listed::new(130, 64);
    let before = listed.attend(&mut launcher, &kernels);
    // They share quads with listed keys on both sides.
    for rows in [&mut listed.problem.k, &mut listed.problem.v] {
        rows[70 * 64..73 * 64].fill(60_000.0);
    }
    assert!(listed.attend(&mut launcher, &kernels) == before);
}

#[test]
#[ignore = "compiles every variant several more times"]
fn every_variant_passes_the_sparse_cases_and_gives_the_same_bits() {
    let mut launcher = launcher();
    let mut kernels = launcher.likely_kernels();
    kernels.profile = Profile::Adreno;
    let problems = [64, 128, 192].map(|channels| Listed::new(130, channels));
    let expected = problems
        .each_ref()
        .map(|it| it.attend(&mut launcher, &kernels));
    for variant in kernels.profile.attention_variants() {
        kernels.attention = variant;
        let found = problems
            .each_ref()
            .map(|it| it.attend(&mut launcher, &kernels));
        assert!(found == expected, "{variant}");
        let error = launcher.check_sparse_block(&kernels).unwrap();
        println!("{variant}: a sparse block is off by {error:.4}");
        let cases = conformance(Engine::Gpu).filter(|case| case.name().contains("sparse"));
        check(
            &mut launcher,
            &kernels,
            cases.chain((0..20).map(random::sparse_attention)),
        );
    }
}

/// The ranks and the indices both overfill an Adreno's strip.
#[test]
fn strips_of_queries_change_no_bit() {
    let (queries, keys, mut rng) = (1_000, 16_384, Rng::new(1));
    let [q, k, output] = [(0, queries), (1, keys), (3, queries)]
        .map(|(slot, tokens)| Tensor::new(slot, F32, Shape::rows(tokens, 4)));
    let (flags, mut builder) = (
        Tensor::new(2, F16, Shape::rows(queries, keys)),
        Builder::new(),
    );
    builder.write(Select::new(q, k, 2), flags);
    builder.write(
        Attention::new(q, k, k).with_lists(Groups::of(1), flags),
        output,
    );
    let program = builder.program().unwrap();
    let [q, k] = [queries, keys].map(|tokens| rng.gaussians(4 * tokens, 0.0, 1.0));
    let mut launcher = launcher();
    let [(stripped, dispatches), (whole, whole_dispatches)] = [Profile::Adreno, Profile::Desktop]
        .map(|profile| {
            let mut kernels = launcher.likely_kernels();
            kernels.profile = profile;
            let mut values = [
                q.clone(),
                k.clone(),
                vec![0.0; queries * keys / 2],
                q.clone(),
            ];
            let buffers = &mut values.each_mut().map(|it| bytemuck::cast_slice_mut(it));
            run(&mut launcher, &kernels, program, buffers, &[]).unwrap();
            let plan = Lowered::new(program, &kernels).plan(&[]).unwrap();
            let [.., output] = values;
            let counts = ["flag_best", "gather_keys"].map(|kernel| count(&plan, kernel));
            (output, counts)
        });
    assert_eq!((dispatches, whole_dispatches), ([2, 2], [1, 1]));
    assert!(stripped == whole && whole != q);
    launcher.release_scratch();
}

/// An Adreno takes the heads in three turns at this size.
#[test]
#[ignore = "needs a real GPU"]
fn sparse_attention_agrees_with_fp64_at_the_real_size() {
    let (tokens, heads, channels) = (GRIDS[0].iter().product(), 12, 128);
    let Sparsity { groups, chosen } = Sparsity::new(GRIDS[0], Sparsity::FASTWAN);
    let cubes = Vec::from_iter(groups.ranges(tokens));
    let shape = Shape::rows(tokens, channels).with_heads(heads);
    let [q, k, v, output] = [0, 1, 2, 3].map(|slot| Tensor::new(slot, F32, shape));
    let flags = Tensor::new(
        4,
        F32,
        Shape::rows(cubes.len(), cubes.len()).with_heads(heads),
    );
    let mut builder = Builder::new();
    let [mean_q, mean_k] = [q, k].map(|rows| builder.local(Pool::new(rows, groups)));
    builder.write(Select::new(mean_q, mean_k, chosen), flags);
    builder.write(Attention::new(q, k, v).with_lists(groups, flags), output);
    let (program, mut rng) = (builder.program().unwrap(), Rng::new(1));
    let start = [0, 1, 2, 3, 4].map(|slot| rng.gaussians(program.buffer_bytes(slot) / 4, 0.0, 1.0));

    let mut launcher = launcher();
    for &profile in Profile::ALL {
        let (kernels, mut values) = (launcher.tune(profile).unwrap().kernels, start.clone());
        let buffers = &mut values.each_mut().map(|it| bytemuck::cast_slice_mut(it));
        run(&mut launcher, &kernels, program, buffers, &[]).unwrap();
        let [q, k, v, output, flags] = values;
        let (mut found, mut expected) = (Vec::new(), Vec::new());
        // The last query of each cube, in one head.
        for (number, cube) in cubes.iter().enumerate() {
            let (query, head) = ([cube.end - 1], number % heads);
            let of_head = |all: &[f32], tokens: &[usize]| -> Vec<f32> {
                let own = |token| &all[(token * heads + head) * channels..][..channels];
                tokens.iter().flat_map(own).copied().collect()
            };
            let list = cubes
                .iter()
                .zip(&flags[(number * heads + head) * cubes.len()..]);
            let listed = Vec::from_iter(list.filter(|(_, flag)| **flag == 1.0));
            assert_eq!(listed.len(), chosen);
            let seen = Vec::from_iter(listed.into_iter().flat_map(|(cube, _)| cube.clone()));
            let shape = attention::Shape::new(1, seen.len(), 1, channels);
            let [q, k, v] = [of_head(&q, &query), of_head(&k, &seen), of_head(&v, &seen)];
            expected.extend(Problem::unmasked(shape, q, k, v).expected());
            found.extend(of_head(&output, &query));
        }
        let error = relative_l1(&found, &expected);
        println!("{kernels}: {error:.4}");
        assert!(error <= bounds::ATTENTION);
    }
}

fn count(plan: &Plan, kernel: &str) -> usize {
    let all = plan.dispatches().iter();
    all.filter(|one| one.kernel == kernel).count()
}

#[test]
fn a_sparse_block_agrees_with_fp64() {
    let (grid, mut launcher) = ([5, 6, 9], launcher());
    let (kernels, sparsity) = (launcher.likely_kernels(), Some(Sparsity::new(grid, 0.7)));
    for (has_gate, mixing) in [(true, Mixing::Int8), (false, Mixing::Float)] {
        let layout = BlockLayout::with_gate(BlockShape::new(2, 128, 160), has_gate).unwrap();
        let pass = SyntheticPass::new(layout.shape(), grid.iter().product(), 5, 2);
        let inputs = pass.inputs(Expert::Semantic);
        let mut buffers = block_buffers(&launcher, &layout, &pass).map(|(_, buffer)| buffer);
        buffers[1] = launcher.upload(&pass.hidden).unwrap();
        let block = BlockProgram::new(&layout, &inputs).with_sparsity(sparsity);
        let lowered = Lowered::block(&block, Part::Whole, Scales::PerToken, mixing, &kernels);
        let slots = buffers.each_ref().map(Some);
        launcher
            .run_program(&lowered, &slots, &[], &|| false)
            .unwrap();
        let found = launcher.download::<f32>(&buffers[1]).unwrap();

        let (floats, rows) = (
            FloatBlock::synthetic(&layout, 1),
            Vec::from_iter(0..pass.tokens),
        );
        let [error, from_dense] = [sparsity, None].map(|sparsity| {
            let expected = floats.forward_sparse(&inputs, sparsity, &pass.hidden, &rows);
            update_error(&pass.hidden, &found, &expected)
        });
        println!("{mixing:?}: {error}, and {from_dense} from the dense block");
        assert!(error <= bounds::BLOCK_UPDATE_GPU && from_dense > bounds::BLOCK_UPDATE_GPU);
    }
}

#[test]
fn a_sparse_blocks_plan_shares_its_quantised_input_and_keeps_its_scratch_small() {
    let kernels = Kernels::new(Profile::Adreno, DotProduct::Khronos);
    for (grid, mebibytes) in GRIDS.into_iter().zip([270, 423]) {
        let plan = real_plan(grid, &kernels);
        let scratch = plan.scratch_bytes() >> 20;
        println!("{grid:?}: {scratch} MiB of scratch");
        assert!(scratch <= mebibytes);
        let kernels_of = |stage| {
            let own = plan.dispatches().iter().filter(|one| one.stage == stage);
            Vec::from_iter(own.map(|one| one.kernel))
        };
        let selection = ["pool", "pool", "score_keys", "flag_best"];
        assert_eq!(kernels_of(Block::SELECTION), selection);
        let coarse = ["pool", "attend_float", "gemm", "unpool"];
        assert_eq!(kernels_of(Block::COARSE), coarse);
        assert!(!kernels_of(Block::SELF_ATTENTION).contains(&"combine"));
        // No quantisation comes between the coarse attention and the gate.
        let mut neighbours = plan.dispatches().windows(2);
        assert!(neighbours.any(|pair| pair[0].stage == Block::COARSE && pair[1].kernel == "gemm"));
    }
}
