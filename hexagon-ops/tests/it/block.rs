//! Whole blocks against FP64.

use bytemuck::cast_slice_mut;
use heterovdiff_layout::{BlockLayout, BlockShape, BlockVector, BlockWeights, Expert, Projection};
use heterovdiff_reference::block::FloatBlock;
use heterovdiff_reference::metrics::update_error;
use heterovdiff_reference::{SyntheticPass, bounds};
use hexagon_ops::{Error, Operation, block, cast};
use hvx_hmx_sys::count::{self, Mode};

use crate::cache::Behind;
use crate::fixture::{Fixture, dirty, scale, tiles};

/// The kernels' own share of an update's error: against FP64 on the quantised weights.
const ARITHMETIC: f64 = 0.003;
const WAN: BlockShape = BlockShape::WAN;

struct Case {
    layout: BlockLayout,
    float: FloatBlock,
    pass: SyntheticPass,
    expert: Expert,
}

impl Case {
    fn new(shape: BlockShape, tokens: usize, context_rows: usize) -> Self {
        let layout = BlockLayout::new(shape).unwrap();
        Self {
            layout,
            float: FloatBlock::synthetic(&layout, 1),
            pass: SyntheticPass::new(&shape, tokens, context_rows, 1),
            expert: Expert::Detail,
        }
    }

    fn small() -> Self {
        Self::new(BlockShape::new(2, 64, 160).with_detail_rank(32), 45, 9)
    }

    fn with_weights<T>(&self, read: impl FnOnce(BlockWeights<'_>) -> T) -> T {
        let mut words = vec![0_u32; self.layout.bytes() / 4];
        let region = bytemuck::cast_slice_mut(&mut words);
        self.float.write(region).unwrap();
        read(BlockWeights::new(&self.layout, region).unwrap())
    }

    fn scratch_bytes(&self) -> usize {
        let (shape, pass) = (self.layout.shape(), &self.pass);
        block::range_scratch_bytes(shape, pass.tokens, pass.context.len() / shape.dim())
    }

    fn run_with(
        &self,
        fixture: &Fixture,
        blocks: usize,
        hidden: &mut [f32],
        scratch: &mut [u8],
    ) -> Result<(), Error> {
        let inputs = self.pass.inputs(self.expert);
        self.with_weights(|weights| {
            let stack = vec![weights; blocks];
            fixture.run(|npu| block::run_blocks(npu, stack, &inputs, hidden, scratch))
        })
    }

    fn run(&self, fixture: &Fixture) -> Result<Vec<f32>, Error> {
        let mut hidden = self.pass.hidden.clone();
        self.run_with(fixture, 1, &mut hidden, &mut dirty(self.scratch_bytes()))?;
        Ok(hidden)
    }

    /// The update's error on every `stride`th row, against the quantised and the original weights.
    fn errors(&self, found: &[f32], stride: usize) -> [f64; 2] {
        let rows: Vec<usize> = (0..self.pass.tokens).rev().step_by(stride).collect();
        let dim = self.layout.shape().dim();
        let pick = |all: &[f32]| -> Vec<f32> {
            let values = rows.iter().flat_map(|row| &all[row * dim..][..dim]);
            values.copied().collect()
        };
        let quantised = self.with_weights(|weights| FloatBlock::dequantised(&weights));
        [&quantised, &self.float].map(|weights| {
            let expected =
                weights.forward_rows(&self.pass.inputs(self.expert), &self.pass.hidden, &rows);
            update_error(&pick(&self.pass.hidden), &pick(found), &expected)
        })
    }

    fn check(&self, fixture: &Fixture, stride: usize) -> Vec<f32> {
        let found = self.run(fixture).unwrap();
        let [arithmetic, whole] = self.errors(&found, stride);
        println!("{fixture:?}: {arithmetic:.5} from arithmetic, {whole:.5} with quantisation");
        assert!(arithmetic <= ARITHMETIC && whole <= bounds::BLOCK_UPDATE_NPU);
        found
    }
}

#[test]
fn each_rounding_keeps_the_bound() {
    let case = Case::small();
    for fixture in Fixture::each_rounding() {
        case.check(&fixture, 1);
    }
}

#[test]
fn bypassing_a_cache_that_holds_only_nan_changes_no_bit_and_leaves_no_dirty_line() {
    let case = Case::small();
    let (mut pass, values) = (case.pass.clone(), case.pass.hidden.len());
    let mut weights = vec![0_u32; case.layout.bytes() / 4];
    case.float.write(cast_slice_mut(&mut weights)).unwrap();
    let mut keys_values = dirty(block::context_bytes(case.layout.shape(), 9));
    // The hidden state ends inside the cache line in which the scratch begins.
    let mut memory = tiles((4 + 4 * values + case.scratch_bytes()).div_ceil(2048));
    let memory = &mut cast_slice_mut::<_, f32>(&mut memory)[1..];
    memory[..values].copy_from_slice(&pass.hidden);
    {
        let vectors = [
            &mut pass.modulation,
            &mut pass.rope,
            &mut pass.context,
            &mut pass.hidden,
        ];
        let [mut modulation, mut rope, mut context, mut other] =
            vectors.map(|all| Behind::new(all));
        let mut inputs = case.pass.inputs(case.expert);
        (inputs.modulation, inputs.rope) = (modulation.view(), rope.view());
        inputs.context.rows = context.view();
        let (mut weights, mut memory) = (Behind::new(&mut weights), Behind::new(memory));
        let weights = BlockWeights::new(&case.layout, cast_slice_mut(weights.view())).unwrap();
        let (hidden, scratch) = memory.view().split_at_mut(values);
        let mut keys_values = Behind::new(&mut keys_values);
        let (keys_values, scratch) = (keys_values.view(), cast_slice_mut(scratch));
        Fixture::bypassing().succeeds(|npu| {
            block::project_context(npu, &weights, &inputs, keys_values, scratch)?;
            block::forward(npu, &weights, &inputs, keys_values, hidden, scratch)?;
            // DMA can then have all of the scratch, where the program and its plan were too.
            cast_slice_mut(scratch)
                .chunks_exact_mut(values)
                .try_for_each(|to| cast::to_half(npu, (&*other.view()).into(), to.into()))
        });
    }
    assert!(memory[..values] == case.run(&Fixture::default()).unwrap());
}

#[test]
fn token_counts_around_a_tile_keep_the_bound() {
    for (tokens, context_rows) in [(1, 1), (2, 70), (31, 32), (32, 33), (33, 31), (97, 512)] {
        let mut case = Case::new(BlockShape::new(1, 64, 224), tokens, context_rows);
        case.expert = Expert::Semantic;
        case.check(&Fixture::default(), 1);
    }
}

#[test]
fn a_feed_forward_layer_in_two_bands_keeps_the_bound() {
    Case::new(BlockShape::new(1, 64, 224), 2100, 3).check(&Fixture::default(), 25);
}

#[test]
fn any_matrix_may_have_an_adapter_at_any_head_size() {
    for head_dim in [128, 256] {
        let mut shape = BlockShape::new(1, head_dim, 96);
        shape.ranks[Expert::Detail as usize] = [32, 64, 0, 32, 0, 32, 64, 32, 64, 32];
        Case::new(shape, 35, 5).check(&Fixture::default(), 1);
    }
}

#[test]
fn a_feed_forward_layer_wider_than_one_slab_fits_4_mib() {
    let mut shape = BlockShape::new(1, 64, 16384 + 64);
    shape.ranks[Expert::Detail as usize][Projection::FfnUp as usize..].fill(32);
    Case::new(shape, 3, 2).check(&Fixture::with_vtcm(4 << 20), 1);
}

/// A dry run takes every buffer, and skips the arithmetic.
#[test]
fn the_largest_shapes_fit_4_mib() {
    for (heads, head_dim, ffn) in [(30, 256, 64), (8, 64, BlockShape::MAX_FFN)] {
        let mut shape = BlockShape::new(heads, head_dim, ffn);
        let ranks = &mut shape.ranks[Expert::Detail as usize];
        for projection in [Projection::SelfQ, Projection::SelfOut, Projection::FfnDown] {
            ranks[projection as usize] = BlockShape::MAX_RANK;
        }
        let layout = BlockLayout::new(shape).unwrap();
        let region = vec![0_u32; layout.bytes() / 4];
        let weights = BlockWeights::new(&layout, bytemuck::cast_slice(&region)).unwrap();
        let pass = SyntheticPass::new(&shape, 70, 40, 1);
        let (inputs, mut hidden) = (pass.inputs(Expert::Detail), pass.hidden.clone());
        let mut scratch = vec![0; block::range_scratch_bytes(&shape, 70, 40)];
        count::record(Mode::Dry, || {
            Fixture::with_vtcm(4 << 20).succeeds(|npu| {
                block::run_blocks(npu, [weights], &inputs, &mut hidden, &mut scratch)
            });
        });
    }
}

#[test]
fn a_residual_past_the_range_of_fp16_is_kept() {
    let mut case = Case::small();
    for value in &mut case.pass.hidden {
        *value = *value * 1e5 + 3e5;
    }
    use Projection::{CrossOut, FfnDown, SelfOut};
    for projection in [SelfOut, CrossOut, FfnDown] {
        scale(case.float.matrix_mut(projection), 1e5);
    }
    case.check(&Fixture::default(), 1);
}

#[test]
fn workers_vtcm_and_completion_order_change_no_bit() {
    let case = Case::new(BlockShape::new(2, 128, 512).with_detail_rank(32), 100, 40);
    let expected = case.check(&Fixture::default(), 7);
    for fixture in Fixture::each_machine() {
        assert!(case.run(&fixture).unwrap() == expected, "{fixture:?}");
    }
}

/// In 1 MiB a matrix of this width has several panels, so each norm is a pass of its own.
#[test]
fn unfused_norms_change_no_bit() {
    let case = Case::new(BlockShape::new(6, 128, 64), 70, 3);
    assert!(case.check(&Fixture::with_vtcm(1 << 20), 9) == case.run(&Fixture::default()).unwrap());
}

#[test]
fn splitting_a_range_changes_no_bit() {
    let (case, fixture) = (Case::small(), Fixture::default());
    let (mut whole, mut split) = (case.pass.hidden.clone(), case.run(&fixture).unwrap());
    let bytes = case.scratch_bytes();
    let run = |blocks, hidden, scratch: &mut [u8]| case.run_with(&fixture, blocks, hidden, scratch);
    run(3, &mut whole, &mut dirty(bytes)).unwrap();
    run(2, &mut split, &mut vec![0; bytes + 1][1..]).unwrap();
    assert!(whole == split);
}

#[test]
fn a_fault_names_its_stage() {
    use Error::{NotFinite, Overflow};
    use Operation::{Context, CrossOut, FfnDown, FfnUp, SelfK, SelfNorm, SelfOut, SelfQ, SelfV};
    let fault = |plant: &dyn Fn(&mut Case)| {
        let mut case = Case::small();
        plant(&mut case);
        case.run(&Fixture::default()).unwrap_err()
    };
    let nan = |place: &dyn Fn(&mut SyntheticPass) -> &mut f32| {
        fault(&|case| *place(&mut case.pass) = f32::NAN)
    };
    assert_eq!(nan(&|pass| &mut pass.hidden[5000]), NotFinite(SelfNorm));
    assert_eq!(nan(&|pass| &mut pass.context[9]), NotFinite(Context));
    assert_eq!(nan(&|pass| &mut pass.rope[77]), NotFinite(SelfQ));
    for (row, stage) in [(0, SelfNorm), (2, SelfOut), (4, CrossOut), (5, FfnDown)] {
        let found = nan(&|pass| &mut pass.modulation[row * 128 + 3]);
        assert_eq!(found, NotFinite(stage));
    }
    let found = fault(&|case| case.float.vector_mut(BlockVector::CrossNormGain)[3] = 1e6);
    assert_eq!(found, Overflow(SelfOut));
    for (projection, stage) in [
        (Projection::SelfK, SelfK),
        (Projection::SelfV, SelfV),
        (Projection::FfnUp, FfnUp),
    ] {
        let found = fault(&|case| scale(&mut case.float.matrix_mut(projection)[..128], 1e5));
        assert_eq!(found, Overflow(stage));
    }
}

#[test]
fn short_buffers_are_refused_before_anything_is_written() {
    let (case, fixture) = (Case::small(), Fixture::default());
    let (needed, mut hidden) = (case.scratch_bytes(), case.pass.hidden.clone());
    let found = needed - 1;
    let outcome = case.run_with(&fixture, 1, &mut hidden, &mut dirty(found));
    assert_eq!(outcome, Err(Error::Scratch { needed, found }));
    let outcome = case.run_with(&fixture, 1, &mut hidden[1..], &mut dirty(needed));
    assert!(matches!(outcome, Err(Error::Layout(_))));
    assert!(hidden == case.pass.hidden);
}

#[test]
fn scratch_is_linear_in_the_tokens() {
    let bytes = |tokens| block::range_scratch_bytes(&WAN.with_detail_rank(128), tokens, 512);
    for tokens in [8192, 32768, 131_072] {
        assert_eq!(bytes(2 * tokens) - bytes(tokens), tokens * 12544);
    }
    assert_eq!(bytes(20_280) >> 20, 245);
}

#[test]
fn scratch_for_a_pass_serves_every_shorter_one() {
    let narrow = BlockShape::new(1, 64, BlockShape::MAX_FFN);
    for shape in [WAN, *Case::small().layout.shape(), narrow] {
        let tokens = (0..=100)
            .chain((7..19).map(|power| 1 << power))
            .chain([usize::MAX]);
        let bytes = tokens.map(|tokens| block::scratch_bytes(&shape, tokens, 40));
        assert!(bytes.is_sorted(), "{shape:?}");
    }
}

#[test]
#[ignore = "takes a minute: 0.2 TFLOP on the instruction model, twice"]
fn a_detail_block_of_the_real_width_keeps_the_bound() {
    let case = Case::new(WAN.with_detail_rank(128), 2010, 77);
    assert!(case.check(&Fixture::default(), 16) == case.run(&Fixture::with_vtcm(4 << 20)).unwrap());
}
