//! The block region against the paper's two equations and its size budget.

use heterovdiff_layout::{
    BlockLayout, BlockShape, BlockVector, BlockWeights, BlockWriter, Expert, LayoutError,
    MatrixLayout, Projection, tile,
};

const WAN: BlockShape = BlockShape::WAN;

#[test]
fn tile_order_is_equation_two() {
    for (input, output, offset) in [
        (0, 0, 0),
        (3, 0, 3),
        (0, 1, 4),
        (4, 0, 128),
        (31, 31, 1023),
        (32, 0, 1024),
        (0, 32, 3072),
        (70, 37, 5270),
    ] {
        assert_eq!(tile::weight_offset(input, output, 96), offset);
    }
}

#[test]
fn quantising_is_equation_one_and_pads_with_zeros() {
    let matrix = MatrixLayout {
        offset: 128,
        inputs: 64,
        outputs: 64,
    };
    let weights: Vec<f32> = (0..40 * 50)
        .map(|i| (i as f32 * 0.7).sin() * (i / 50) as f32)
        .collect();
    let mut words = vec![u32::MAX; matrix.scales().end / 4];
    matrix
        .quantise(bytemuck::cast_slice_mut(&mut words), &weights, 50)
        .unwrap();
    let stored = matrix.view(bytemuck::cast_slice(&words)).unwrap();
    for output in 0..64 {
        let row = weights.chunks(50).nth(output).unwrap_or(&[]);
        let scale = row.iter().fold(0.0f32, |peak, w| peak.max(w.abs())) / 127.0;
        assert_eq!(stored.scales[output], scale);
        for input in 0..64 {
            let int8 = row
                .get(input)
                .map_or(0, |w| (w / scale).round_ties_even() as i8);
            assert_eq!(stored.level(input, output), int8);
        }
    }
}

#[test]
fn parts_are_aligned_and_do_not_overlap() {
    let mut shape = BlockShape::new(3, 64, 96).with_detail_rank(32);
    shape.ranks[0][Projection::FfnDown as usize] = 64;
    let layout = BlockLayout::new(shape).unwrap();
    use BlockVector::*;
    let vectors = [
        Modulation,
        SelfQGain,
        SelfKGain,
        CrossQGain,
        CrossKGain,
        CrossNormGain,
        CrossNormBias,
        StaticScales,
    ];
    let mut parts = vectors.map(|vector| layout.vector(vector)).to_vec();
    for projection in Projection::ALL {
        parts.push(layout.vector(Bias(projection)));
        let factors = Expert::ALL.map(|expert| layout.adapter(expert, projection));
        let factors = factors.into_iter().flatten().flatten();
        for matrix in factors.chain([layout.matrix(projection)]) {
            parts.extend([matrix.tiles(), matrix.scales()]);
        }
    }
    parts.sort_by_key(|part| part.start);
    for part in &parts {
        assert!(part.start % 128 == 0 && part.end <= layout.bytes());
    }
    assert!(parts.windows(2).all(|pair| pair[0].end <= pair[1].start));
}

#[test]
fn thirty_wan_blocks_fit_1430_mib() {
    let layout = BlockLayout::new(WAN.with_detail_rank(128)).unwrap();
    assert!(30 * layout.bytes() <= 1430 << 20);
}

#[test]
fn a_wan_block_is_4286_gflop_and_its_adapters_96_more() {
    let shape = WAN.with_detail_rank(128);
    let tenths = |expert| (shape.operations(expert, 20_280, 512) as f64 / 1e8).round();
    assert_eq!(tenths(Expert::Semantic), 42_861.0);
    assert_eq!(tenths(Expert::Detail), 43_826.0);
}

#[test]
fn absurd_shapes_are_refused() {
    for shape in [
        BlockShape::new(0, 128, 64),
        BlockShape::new(u32::MAX, 128, 64),
        BlockShape::new(2, 96, 64),
        BlockShape::new(2, 128, 65),
        BlockShape::new(2, 128, 64).with_detail_rank(8),
        BlockShape::new(64, 128, 32768),
        BlockShape {
            eps: f32::NAN,
            ..WAN
        },
    ] {
        let outcome = BlockLayout::new(shape);
        assert!(matches!(outcome, Err(LayoutError::Shape(_))), "{shape:?}");
    }
}

#[test]
fn a_low_rank_adapter_is_padded_and_a_nan_is_refused() {
    let layout = BlockLayout::new(BlockShape::new(1, 64, 32).with_detail_rank(32)).unwrap();
    let mut words = vec![0u32; layout.bytes() / 4];
    let mut writer = BlockWriter::new(&layout, bytemuck::cast_slice_mut(&mut words)).unwrap();
    let (expert, projection) = (Expert::Detail, Projection::SelfV);
    let outcome = writer.set_adapter(expert, projection, &[1.0; 2 * 64], &[-2.0; 64 * 2]);
    assert_eq!(outcome, Ok(()));
    let outcome = writer.set_matrix(Projection::SelfQ, &[f32::NAN; 64 * 64]);
    assert_eq!(outcome, Err(LayoutError::NotFinite("weights")));
    let weights = BlockWeights::new(&layout, bytemuck::cast_slice(&words)).unwrap();
    let [down, up] = weights.adapter(expert, projection).unwrap();
    assert_eq!([down.level(63, 1), down.level(63, 2)], [127, 0]);
    assert_eq!([up.level(1, 63), up.level(2, 63)], [-127, 0]);
    assert!(weights.adapter(Expert::Semantic, projection).is_none());
}

#[test]
fn every_valid_pass_is_a_valid_program_with_the_stated_operations() {
    use heterovdiff_layout::program::{Builder, Element, Op, Record};
    use heterovdiff_layout::wan::{BlockProgram, Part};

    let wan = WAN.with_detail_rank(32);
    let narrow = BlockShape::new(1, 64, 32768);
    for (shape, tokens) in [(wan, 1), (wan, 1 << 18), (narrow, 1 << 18)] {
        let block = BlockProgram {
            layout: &BlockLayout::new(shape).unwrap(),
            expert: Expert::Detail,
            tokens,
            context_rows: 512,
            last_row_count: u32::MAX,
            hidden: Element::F32,
            sparsity: None,
        };
        let operations_in = |part| {
            let mut records = [Record::EMPTY; BlockProgram::MAX_OPERATIONS];
            let mut builder = Builder::in_place(&mut records);
            block.describe(part, &mut builder);
            let ops = builder.program().unwrap().operations().map(|one| one.op);
            let products = ops.map(|op| match op {
                Op::Gemm(gemm) => {
                    let weights = op.matrices().map(|(_, one)| one.inputs * one.outputs);
                    gemm.input.shape.tokens.most() * weights.sum::<usize>()
                }
                Op::Attention(op) => 2 * tokens * op.keys.shape.tokens.most() * shape.dim(),
                _ => 0,
            });
            2 * products.sum::<usize>() as u64
        };
        let stated = shape.operations(Expert::Detail, tokens, 512);
        assert_eq!(operations_in(Part::Whole), stated);
        let in_parts = operations_in(Part::Context) + operations_in(Part::Forward);
        assert_eq!(in_parts, stated);
    }
}

#[test]
fn a_gate_lies_between_the_vectors_and_the_adapters() {
    let shape = WAN.with_detail_rank(32);
    let [plain, gated] = [false, true].map(|gate| BlockLayout::with_gate(shape, gate).unwrap());
    assert!(plain.gate().is_none() && plain.vector(BlockVector::GateBias).is_empty());
    let (gate, bias) = (gated.gate().unwrap(), gated.vector(BlockVector::GateBias));
    assert!(gate.offset >= plain.vector(BlockVector::StaticScales).end);
    assert_eq!((gate.inputs, gate.outputs), (1536, 1536));
    assert_eq!((bias.start, bias.len()), (gate.scales().end, 4 * 1536));
    let [down, _] = gated.adapter(Expert::Detail, Projection::SelfQ).unwrap();
    assert_eq!(down.offset, bias.end);
}

#[test]
fn cube_order_makes_each_cube_a_group() {
    use std::collections::HashSet;

    use heterovdiff_layout::wan::{Sparsity, cube_order};

    // The third has every kind of edge, and in floating point a fifth of 30 is just under 6.
    for (grid, cubes, chosen) in [
        ([13, 30, 52], 416, 84),
        ([6, 10, 18], 30, 6),
        ([7, 5, 6], 8, 2),
        ([1, 1, 1], 1, 1),
    ] {
        let (order, sparsity) = (Vec::from_iter(cube_order(grid)), Sparsity::new(grid, 0.8));
        let places = HashSet::<_>::from_iter(&order);
        assert_eq!(
            [order.len(), places.len()],
            [grid.iter().product::<usize>(); 2]
        );
        assert!(
            places
                .iter()
                .all(|at| (0..3).all(|axis| at[axis] < grid[axis]))
        );
        assert_eq!(
            (sparsity.groups.count(order.len()), sparsity.chosen),
            (cubes, chosen)
        );
        for group in sparsity.groups.ranges(order.len()) {
            let cube = |token: usize| order[token].map(|at| at / 4);
            assert!(group.clone().all(|token| cube(token) == cube(group.start)));
        }
    }
}
