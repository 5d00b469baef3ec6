//! Seeded decoders with a latent for each.

use alloc::vec;
use alloc::vec::Vec;

use heterovdiff_layout::LayoutError;
use heterovdiff_layout::decoder::{
    Activation, Conv, ConvWeights, DecodeError, Decoding, Engine, Format, Frames, Input, Op, Plan,
    Program, VaeShape,
};

use crate::Rng;

/// A decoder with seeded weights, which keep values near 1 and the picture mostly unclamped.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Case {
    /// The operations.
    pub program: Program,
    /// One entry for each.
    pub weights: Vec<ConvWeights>,
    /// The latent's frames, height and width.
    pub shape: [usize; 3],
    /// The latent.
    pub latent: Vec<f32>,
}

impl Case {
    /// `program` on a Gaussian latent of `shape`.
    #[must_use]
    pub fn new(program: Program, shape: [usize; 3]) -> Self {
        let mut rng = Rng::new(6);
        let last = program.ops().len() - 1;
        let weights = program
            .ops()
            .iter()
            .enumerate()
            .map(|(index, op)| match op {
                Op::Conv(conv) => seeded(conv, if index == last { 0.5 } else { 1.0 }, &mut rng),
                Op::Attention(_) => ConvWeights::default(),
            });
        Self {
            weights: weights.collect(),
            latent: rng.gaussians(
                program.channels() * shape.iter().product::<usize>(),
                0.0,
                1.0,
            ),
            program,
            shape,
        }
    }

    /// The operations of Wan2.1's decoder, whose `base_dim` is 96.
    ///
    /// # Panics
    /// If `base_dim` is not from 1 to 128.
    #[must_use]
    pub fn wan_program(base_dim: usize) -> Program {
        let input = Input::SoftClamp { limit: 8.0 };
        let (program, _) = VaeShape::wan(base_dim)
            .program(input)
            .expect("a width that runs");
        program
    }

    /// Convolutions of each `([frames, side], outputs)` in turn, all after a norm and SiLU, on a
    /// latent of 8 channels.
    ///
    /// # Panics
    /// If a size is not allowed, or the last has not 3 outputs.
    #[must_use]
    pub fn chain(layers: &[([usize; 2], usize)], shape: [usize; 3]) -> Self {
        let mut inputs = 8;
        let ops = layers
            .iter()
            .enumerate()
            .map(|(index, &(extent, outputs))| {
                let mut conv = Conv::new(
                    index,
                    extent,
                    core::mem::replace(&mut inputs, outputs),
                    outputs,
                );
                conv.activation = Activation::NormSilu;
                Op::Conv(conv)
            });
        let program = Program::new(8, Input::SoftClamp { limit: 1e4 }, ops.collect(), 0);
        Self::new(program.expect("sizes that run"), shape)
    }

    /// The least that takes the NPU's fast paths: integer convolutions of two and of three tiles of
    /// outputs, and an upsampling that is folded along both axes if the width is from 17 to 32.
    #[doc(hidden)]
    #[must_use]
    pub fn fused(shape: [usize; 3]) -> Self {
        let mut ops = [
            Conv::new(0, [1, 1], 5, 33),
            Conv::new(1, [1, 3], 33, 33),
            Conv::new(2, [2, 3], 33, 65),
            Conv::new(3, [1, 3], 65, 3),
        ];
        (ops[1].activation, ops[1].residual) = (Activation::NormSilu, Some(1));
        (ops[2].activation, ops[3].upsample) = (Activation::NormSilu, true);
        let program = Program::new(
            5,
            Input::SoftClamp { limit: 3.0 },
            ops.map(Op::Conv).into(),
            0,
        );
        Self::new(program.expect("the sizes chain"), shape)
    }

    /// A short program that mixes every option of a convolution, and sizes around a tile's.
    #[must_use]
    pub fn random(seed: u64) -> Self {
        let mut rng = Rng::new(seed);
        let mut pick = |choices: &[usize]| choices[rng.below(choices.len())];
        let [first, second] = [(); 2].map(|()| pick(&[3, 8, 31, 32, 33, 64, 70]));
        let mut conv = |source, inputs, outputs| Conv {
            activation: [Activation::None, Activation::Norm, Activation::NormSilu]
                [pick(&[0, 1, 2])],
            relu: outputs > 3 && pick(&[0, 0, 1]) == 1,
            ..Conv::new(
                source,
                [pick(&[1, 2, 3]), pick(&[1, 3, 3])],
                inputs,
                outputs,
            )
        };
        let mut ops = [
            conv(0, 5, first),
            conv(1, first, first),
            conv(3, first, first),
            conv(4, first, second),
            conv(5, second, second),
            conv(6, second, 3),
        ];
        ops[2].frames =
            [Frames::Same, Frames::Doubled, Frames::DoubledAfterFirst][pick(&[0, 1, 2])];
        ops[3].upsample = true;
        ops[4].residual = Some(5);
        let mut ops: Vec<Op> = ops.map(Op::Conv).into();
        ops.insert(2, Op::Attention([1, 2, 2]));
        let program = Program::new(5, Input::SoftClamp { limit: 3.0 }, ops, 0);
        let shape = [
            pick(&[1, 2, 3]),
            pick(&[1, 2, 3]),
            pick(&[1, 2, 15, 16, 17, 33, 47]),
        ];
        Self::new(program.expect("the sizes chain"), shape)
    }

    /// Writes the INT8 weights to `region`, of [`Program::weights_len`] bytes.
    ///
    /// # Errors
    /// If it has another length.
    pub fn store(&self, region: &mut [u8]) -> Result<(), LayoutError> {
        (self.program).store_weights(region, |op| Ok(self.weights[op].clone()))
    }

    /// The INT8 weights, as words so that they are aligned.
    ///
    /// # Panics
    /// If a weight is not finite.
    #[must_use]
    pub fn region(&self) -> Vec<u32> {
        let mut words = vec![0; self.program.weights_len() / size_of::<u32>()];
        self.store(bytemuck::cast_slice_mut(&mut words))
            .expect("finite weights");
        words
    }

    /// Rounds the weights as INT8 storage does, so that only the arithmetic differs from the oracle.
    #[must_use]
    pub fn rounded(mut self) -> Self {
        let weights = self
            .program
            .load_weights(bytemuck::cast_slice(&self.region()));
        self.weights = weights.expect("the region is the program's");
        self
    }

    /// The plan in bands of `band_rows` rows.
    ///
    /// # Panics
    /// If the shape is empty or huge.
    #[must_use]
    pub fn plan(&self, format: Format, band_rows: usize) -> Plan {
        Plan::with_band_rows(&self.program, self.shape, format, band_rows).expect("a modest shape")
    }

    /// The video from `engine`.
    ///
    /// # Errors
    /// If it fails.
    pub fn decode(&self, plan: &Plan, engine: &mut dyn Engine) -> Result<Vec<f32>, DecodeError> {
        Decoding::new(plan, &self.latent)?.collect(engine)
    }

    /// The video from the FP64 oracle.
    #[must_use]
    pub fn expected(&self) -> Vec<f64> {
        super::decode(&self.program, &self.weights, self.shape, &self.latent)
    }
}

fn seeded(conv: &Conv, loudness: f32, rng: &mut Rng) -> ConvWeights {
    let depth = conv.kernel.taps() * conv.kernel.inputs;
    let columns = conv.frames.parts() * conv.kernel.outputs;
    ConvWeights {
        matrix: rng.gaussians(columns * depth, 0.0, loudness / libm::sqrtf(depth as f32)),
        bias: rng.gaussians(columns, 0.0, 0.1),
        gain: rng.gaussians(conv.gain_len(), 1.0, 0.2),
    }
}
