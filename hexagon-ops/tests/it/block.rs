//! Whole blocks against FP64.

use heterovdiff_layout::{BlockLayout, BlockShape, BlockVector, BlockWeights, Expert, Projection};
use heterovdiff_reference::block::FloatBlock;
use heterovdiff_reference::metrics::update_error;
use heterovdiff_reference::{SyntheticPass, bounds};
use hexagon_ops::{Error, Npu, Operation, block};
use hvx_hmx_sys::count::{self, Mode};

use crate::rig::{Rig, dirty};

/// The kernels' own share of an update's error: against FP64 on the quantised weights.
const ARITHMETIC: f64 = 0.003;
const WAN: BlockShape = BlockShape::new(12, 128, 8960);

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
        self.float
            .write(bytemuck::cast_slice_mut(&mut words))
            .unwrap();
        read(BlockWeights::new(&self.layout, bytemuck::cast_slice(&words)).unwrap())
    }

    fn scratch_bytes(&self) -> usize {
        let shape = self.layout.shape();
        block::range_scratch_bytes(
            shape,
            self.pass.tokens,
            self.pass.context.len() / shape.dim(),
        )
    }

    fn run_with(
        &self,
        rig: &Rig,
        blocks: usize,
        hidden: &mut [f32],
        scratch: &mut [u8],
    ) -> Result<(), Error> {
        let inputs = self.pass.inputs(self.expert);
        self.with_weights(|weights| {
            rig.run(|npu| block::run_blocks(npu, vec![weights; blocks], &inputs, hidden, scratch))
        })
    }

    fn run(&self, rig: &Rig) -> Result<Vec<f32>, Error> {
        let mut hidden = self.pass.hidden.clone();
        self.run_with(rig, 1, &mut hidden, &mut dirty(self.scratch_bytes()))?;
        Ok(hidden)
    }

    /// The update's error on every `step`th row, against the quantised and the original weights.
    fn errors(&self, found: &[f32], step: usize) -> [f64; 2] {
        let rows: Vec<usize> = (0..self.pass.tokens).rev().step_by(step).collect();
        let dim = self.layout.shape().dim();
        let pick = |all: &[f32]| -> Vec<f32> {
            rows.iter()
                .flat_map(|row| &all[row * dim..][..dim])
                .copied()
                .collect()
        };
        let quantised = self.with_weights(|weights| FloatBlock::dequantised(&weights));
        [&quantised, &self.float].map(|weights| {
            let expected =
                weights.forward_rows(&self.pass.inputs(self.expert), &self.pass.hidden, &rows);
            update_error(&pick(&self.pass.hidden), &pick(found), &expected)
        })
    }

    fn check(&self, rig: &Rig, step: usize) -> Vec<f32> {
        let found = self.run(rig).unwrap();
        let [arithmetic, whole] = self.errors(&found, step);
        println!("{rig:?}: {arithmetic:.5} from arithmetic, {whole:.5} with quantisation");
        assert!(arithmetic <= ARITHMETIC && whole <= bounds::BLOCK_UPDATE_NPU);
        found
    }
}

#[test]
fn each_rounding_keeps_the_bound() {
    let case = Case::small();
    for rig in Rig::each_rounding() {
        case.check(&rig, 1);
    }
}

#[test]
fn token_counts_around_a_tile_keep_the_bound() {
    for (tokens, context_rows) in [(1, 1), (2, 70), (31, 32), (32, 33), (33, 31), (97, 512)] {
        let mut case = Case::new(BlockShape::new(1, 64, 224), tokens, context_rows);
        case.expert = Expert::Semantic;
        case.check(&Rig::default(), 1);
    }
}

#[test]
fn any_matrix_may_have_an_adapter_at_any_head_size() {
    for head_dim in [128, 256] {
        let mut shape = BlockShape::new(1, head_dim, 96);
        shape.ranks[Expert::Detail as usize] = [32, 64, 0, 32, 0, 32, 64, 32, 64, 32];
        Case::new(shape, 35, 5).check(&Rig::default(), 1);
    }
}

#[test]
fn a_feed_forward_layer_wider_than_one_slab_fits_4_mib() {
    let mut shape = BlockShape::new(1, 64, 16384 + 64);
    shape.ranks[Expert::Detail as usize][Projection::FfnUp as usize..].fill(32);
    Case::new(shape, 3, 2).check(&Rig::with_vtcm(4 << 20), 1);
}

/// A dry run takes every buffer, and skips the arithmetic.
#[test]
fn the_largest_shapes_fit_4_mib() {
    for mut shape in [
        BlockShape::new(30, 256, 64),
        BlockShape::new(8, 64, BlockShape::MAX_FFN),
    ] {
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
        let run = |npu: &mut Npu<'_>| {
            block::run_blocks(npu, [weights], &inputs, &mut hidden, &mut scratch)
        };
        assert_eq!(
            count::record(Mode::Dry, || Rig::with_vtcm(4 << 20).run(run)),
            Ok(())
        );
    }
}

#[test]
fn a_residual_past_the_range_of_fp16_is_kept() {
    let mut case = Case::small();
    case.pass
        .hidden
        .iter_mut()
        .for_each(|value| *value = *value * 1e5 + 3e5);
    for projection in [
        Projection::SelfOut,
        Projection::CrossOut,
        Projection::FfnDown,
    ] {
        case.float
            .matrix_mut(projection)
            .iter_mut()
            .for_each(|weight| *weight *= 1e5);
    }
    case.check(&Rig::default(), 1);
}

#[test]
fn workers_vtcm_and_completion_order_change_no_bit() {
    let case = Case::new(BlockShape::new(2, 128, 512).with_detail_rank(32), 100, 40);
    let expected = case.check(&Rig::default(), 7);
    for rig in Rig::each_machine() {
        assert!(case.run(&rig).unwrap() == expected, "{rig:?}");
    }
}

/// In 1 MiB a matrix of this width has several panels, so each norm is a pass of its own.
#[test]
fn unfused_norms_change_no_bit() {
    let case = Case::new(BlockShape::new(6, 128, 64), 70, 3);
    assert!(case.check(&Rig::with_vtcm(1 << 20), 9) == case.run(&Rig::default()).unwrap());
}

#[test]
fn splitting_a_range_changes_no_bit() {
    let (case, rig) = (Case::small(), Rig::default());
    let mut whole = case.pass.hidden.clone();
    case.run_with(&rig, 3, &mut whole, &mut dirty(case.scratch_bytes()))
        .unwrap();
    let mut split = case.run(&rig).unwrap();
    case.run_with(
        &rig,
        2,
        &mut split,
        &mut vec![0; case.scratch_bytes() + 1][1..],
    )
    .unwrap();
    assert!(whole == split);
}

#[test]
fn a_fault_names_its_stage() {
    let fault = |plant: &dyn Fn(&mut Case)| {
        let mut case = Case::small();
        plant(&mut case);
        case.run(&Rig::default()).err()
    };
    assert_eq!(
        fault(&|case| case.pass.hidden[5000] = f32::NAN),
        Some(Error::NotFinite(Operation::SelfNorm))
    );
    assert_eq!(
        fault(&|case| case.pass.context[9] = f32::NAN),
        Some(Error::NotFinite(Operation::Context))
    );
    assert_eq!(
        fault(&|case| case.pass.modulation[3] = f32::NAN),
        Some(Error::NotFinite(Operation::SelfNorm))
    );
    assert_eq!(
        fault(&|case| case.pass.rope[77] = f32::NAN),
        Some(Error::NotFinite(Operation::SelfQ))
    );
    assert_eq!(
        fault(&|case| case.float.vector_mut(BlockVector::CrossNormGain)[3] = 1e6),
        Some(Error::Overflow(Operation::SelfOut))
    );
    for (projection, stage) in [
        (Projection::SelfK, Operation::SelfK),
        (Projection::SelfV, Operation::SelfV),
        (Projection::FfnUp, Operation::FfnUp),
    ] {
        let enlarge = |case: &mut Case| {
            case.float.matrix_mut(projection)[..128]
                .iter_mut()
                .for_each(|weight| *weight *= 1e5)
        };
        assert_eq!(fault(&enlarge), Some(Error::Overflow(stage)));
    }
}

#[test]
fn short_buffers_are_refused_before_anything_is_written() {
    let (case, rig) = (Case::small(), Rig::default());
    let (needed, mut hidden) = (case.scratch_bytes(), case.pass.hidden.clone());
    assert_eq!(
        case.run_with(&rig, 1, &mut hidden, &mut dirty(needed - 1)),
        Err(Error::Scratch {
            needed,
            found: needed - 1
        })
    );
    assert!(matches!(
        case.run_with(&rig, 1, &mut hidden[1..], &mut dirty(needed)),
        Err(Error::Layout(_))
    ));
    assert!(hidden == case.pass.hidden);
}

#[test]
fn scratch_is_linear_in_the_tokens() {
    let bytes = |tokens| block::range_scratch_bytes(&WAN.with_detail_rank(128), tokens, 512);
    for tokens in [8192, 32768, 131_072] {
        assert_eq!(bytes(2 * tokens) - bytes(tokens), tokens * 12544);
    }
}

#[test]
#[ignore = "takes a minute: 0.2 TFLOP on the instruction model, twice"]
fn a_detail_block_of_the_real_width_keeps_the_bound() {
    let case = Case::new(WAN.with_detail_rank(128), 2010, 77);
    assert!(case.check(&Rig::default(), 16) == case.run(&Rig::with_vtcm(4 << 20)).unwrap());
}
