use heterovdiff_reference::block::FloatBlock;
use heterovdiff_reference::metrics::relative_l2;
use heterovdiff_reference::{SyntheticPass, bounds};

use super::*;

/// The golden sets are too small to have a second band.
#[test]
fn every_band_of_tokens_matches_fp64() {
    let mut shape = BlockShape::new(1, 64, 96);
    shape.ranks[Expert::Detail as usize] = [32; 10];
    let layout = BlockLayout::new(shape).unwrap();
    let mut region = vec![0; layout.bytes()];
    FloatBlock::synthetic(&layout, 1)
        .write(&mut region)
        .unwrap();
    let weights = BlockWeights::new(&layout, &region).unwrap();

    let inputs = SyntheticPass::new(&shape, TOKEN_BAND + 5, 9, 2);
    let (pass, mut hidden) = (inputs.inputs(Expert::Detail), inputs.hidden.clone());
    let block = Fp32Block::dequantised(weights).unwrap();
    block.run(&pass, &mut hidden).unwrap();

    let rows = [0, 191, 192, TOKEN_BAND - 1, TOKEN_BAND, TOKEN_BAND + 4];
    let expected = FloatBlock::dequantised(&weights).forward_rows(&pass, &inputs.hidden, &rows);
    let actual = rows.map(|row| &hidden[row * 64..][..64]).concat();
    assert!(relative_l2(&actual, &expected) < bounds::FP32);
}
