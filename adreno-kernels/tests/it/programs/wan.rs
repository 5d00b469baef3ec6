//! Wan's block: what [`Block`] promises of its plan, and the same program with no hints.

use std::collections::BTreeSet;
use std::time::Duration;

use adreno_kernels::launcher::Launcher;
use adreno_kernels::{Block, DotProduct, Kernels, Lowered, Mixing, Plan, Profile, Role};
use heterovdiff_layout::program::{Builder, Element};
use heterovdiff_layout::wan::{BlockProgram, Part};
use heterovdiff_layout::{BlockLayout, BlockShape, Expert, Projection};
use heterovdiff_reference::{SyntheticPass, block::FloatBlock, bounds, metrics::update_error};

use crate::plans::real_block;
use crate::support::{block_buffers, launcher};

/// The block's program, lowered as any other program is.
fn unhinted(block: &Block, kernels: &Kernels) -> Lowered {
    let program = BlockProgram {
        layout: &block.layout,
        expert: block.expert,
        tokens: block.tokens,
        context_rows: block.context_rows,
        last_row_count: block.last_row_count,
        hidden: Element::F16,
        sparsity: None,
    };
    let mut builder = Builder::new();
    program.describe(Part::Whole, &mut builder);
    Lowered::new(builder.program().unwrap(), kernels)
}

/// The dispatches, but for those that sum two rows of the modulation.
fn heavy(plan: &Plan) -> Vec<(&str, usize, u64)> {
    let all = plan.dispatches().iter();
    let heavy = all.filter(|one| one.kernel != "combine");
    let mut heavy = Vec::from_iter(heavy.map(|one| (one.kernel, one.groups, one.operations)));
    heavy.sort_unstable();
    heavy
}

#[test]
fn a_block_is_fully_fused_with_or_without_hints() {
    // Two norms with RoPE and two without, and for each GEMM's input a quantisation and no other pass.
    let block = real_block(7_800);
    let kernels = Kernels::new(Profile::Desktop, DotProduct::Khronos);
    let plan = block.plan(&kernels).unwrap();
    let rows = |kernel| {
        let all = plan.dispatches().iter();
        all.filter(|one| (one.stage, one.kernel) == (Block::ROWS, kernel))
            .count()
    };
    let counts = ["normalise", "quantise", "combine", "norm", "rope"].map(rows);
    assert_eq!(counts, [4, 7, 6, 0, 0]);

    for &profile in Profile::ALL {
        for tokens in [7_800, 20_280, 32_760] {
            let mut block = real_block(tokens);
            block.last_row_count = 2;
            let kernels = Kernels::new(profile, DotProduct::Khronos);
            let plain = unhinted(&block, &kernels).plan(&[]).unwrap();
            let hinted = block.plan(&kernels).unwrap();
            assert_eq!(heavy(&plain), heavy(&hinted), "{profile}, {tokens}");
            assert!(plain.traffic().shared as f64 <= 1.005 * hinted.traffic().shared as f64);
            assert!(2 * plain.scratch_bytes() <= 3 * hinted.scratch_bytes());
        }
    }
}

#[test]
fn a_blocks_plan_names_its_buffers_and_stages_and_keeps_its_scratch_small() {
    for (profile, mebibytes) in [(Profile::Adreno, 264), (Profile::Desktop, 688)] {
        for mixing in [Mixing::Int8, Mixing::Float] {
            let mut block = real_block(20_280);
            block.mixing = mixing;
            let kernels = Kernels::new(profile, DotProduct::Khronos);
            let plan = block.plan(&kernels).unwrap();
            let scratch = plan.scratch_bytes() >> 20;
            println!("{profile}, {mixing:?}: {scratch} MiB of scratch");
            assert!(scratch <= mebibytes);

            let names = |chosen: &dyn Fn(Role) -> bool| {
                let needs = plan.buffers().iter().filter(|need| chosen(need.role));
                BTreeSet::from_iter(needs.map(|need| need.name))
            };
            assert_eq!(names(&|_| true).len(), plan.buffers().len());
            assert_eq!(names(&|role| role == Role::Output), ["hidden"].into());
            let inputs = ["weights", "modulation", "rope", "context"];
            assert_eq!(names(&|role| role == Role::Input), inputs.into());

            let others = [Block::SELF_ATTENTION, Block::CROSS_ATTENTION, Block::ROWS];
            let stages = others
                .into_iter()
                .chain(Projection::ALL.map(Block::stage_of));
            let found = BTreeSet::from_iter(plan.dispatches().iter().map(|one| one.stage));
            assert_eq!(found, stages.collect());
            assert!(plan.dispatches().iter().all(|one| one.operation.is_none()));
        }
    }
}

#[test]
fn a_block_may_be_larger_than_a_programs_tensors() {
    let mut block = real_block(1 << 18);
    block.layout = BlockLayout::new(BlockShape::new(24, 128, 32_768)).unwrap();
    let kernels = Kernels::new(Profile::Desktop, DotProduct::Khronos);
    let plan = block.plan(&kernels).unwrap();
    assert_eq!(plan.buffer_bytes("hidden"), 3 << 29);
    block.layout = BlockLayout::new(BlockShape::new(40, 128, 8_960)).unwrap();
    let refusal = block.plan(&kernels).unwrap_err().to_string();
    assert!(refusal.contains("allows 2047"), "{refusal}");
}

/// Demands the same bits of `block` with hints and without. Returns the device's time for each.
fn run_both(
    launcher: &mut Launcher,
    kernels: &Kernels,
    block: &Block,
    pass: &SyntheticPass,
) -> [Duration; 2] {
    let [start, named, slots] = [(); 3].map(|()| block_buffers(launcher, &block.layout, pass));
    let buffers = named.each_ref().map(|(name, buffer)| (*name, buffer));
    let hinted = launcher.run(&block.plan(kernels).unwrap(), &buffers);
    let buffers = slots.each_ref().map(|(_, buffer)| Some(buffer));
    let plain = launcher.run_program(&unhinted(block, kernels), &buffers, &[], &|| false);
    let times = [hinted, plain].map(|timing| timing.unwrap().span);
    let [start, named, slots] =
        [start, named, slots].map(|all| launcher.download::<u16>(&all[1].1).unwrap());
    assert!(named == slots && named != start);
    times
}

#[test]
fn the_program_gives_the_blocks_own_bits() {
    let layout = BlockLayout::new(BlockShape::new(2, 128, 160).with_detail_rank(32)).unwrap();
    let pass = SyntheticPass::new(layout.shape(), 70, 5, 2);
    let block = Block::new(&layout, &pass.inputs(Expert::Detail));
    let mut launcher = launcher();
    let kernels = launcher.likely_kernels();
    run_both(&mut launcher, &kernels, &block, &pass);
}

#[test]
fn an_fp32_hidden_state_holds_what_the_default_fp16_cannot() {
    let layout = BlockLayout::new(BlockShape::new(2, 128, 160)).unwrap();
    let mut pass = SyntheticPass::new(layout.shape(), 70, 5, 2);
    pass.hidden[5] = 1e5;
    let (mut launcher, inputs) = (launcher(), pass.inputs(Expert::Semantic));
    let (kernels, mut block) = (launcher.likely_kernels(), Block::new(&layout, &inputs));
    let buffers = block_buffers(&launcher, &layout, &pass);
    let mut buffers = buffers.each_ref().map(|(name, buffer)| (*name, buffer));
    let in_fp16 = launcher.run(&block.plan(&kernels).unwrap(), &buffers);
    assert!(in_fp16.is_err());

    let hidden = launcher.upload(&pass.hidden).unwrap();
    (block.hidden, buffers[1].1) = (adreno_kernels::Element::F32, &hidden);
    let plan = block.plan(&kernels).unwrap();
    launcher.run(&plan, &buffers).unwrap();
    let found = launcher.download::<f32>(&hidden).unwrap();
    let expected = FloatBlock::synthetic(&layout, 1).forward(&inputs, &pass.hidden);
    let error = update_error(&pass.hidden, &found, &expected);
    assert!(error <= bounds::BLOCK_UPDATE_GPU, "{error}");
}

/// Only at such sizes does the feed-forward layer run in strips.
#[test]
#[ignore = "needs a real GPU"]
fn the_program_gives_the_blocks_own_bits_at_the_real_size() {
    let (mut launcher, layout) = (launcher(), real_block(1).layout);
    for &profile in Profile::ALL {
        let kernels = launcher.tune(profile).unwrap().kernels;
        println!("{}: {kernels}", launcher.device());
        for (tokens, expert) in [
            (7_800, Expert::Semantic),
            (20_280, Expert::Semantic),
            (20_280, Expert::Detail),
        ] {
            let pass = SyntheticPass::new(layout.shape(), tokens, 64, 2);
            let block = Block::new(&layout, &pass.inputs(expert));
            // The first run builds the kernels.
            let [_, [hinted, plain]] =
                [(); 2].map(|()| run_both(&mut launcher, &kernels, &block, &pass));
            println!("{tokens} tokens, {expert:?}: {hinted:.2?} with hints, {plain:.2?} without");
        }
    }
}
