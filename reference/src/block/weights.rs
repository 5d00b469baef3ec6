//! A block's weights before quantisation.

use alloc::vec::Vec;

use heterovdiff_layout::{
    BlockLayout, BlockShape, BlockVector, BlockWeights, BlockWriter, Expert, LayoutError,
    MatrixLayout, Projection,
};

use crate::ops::dequantise;
use crate::rng::Rng;

/// A block in FP32. Matrices are row-major `[outputs][inputs]`.
#[derive(Clone, Debug)]
pub struct FloatBlock {
    layout: BlockLayout,
    matrices: [Vec<f32>; 10],
    gate: Option<Vec<f32>>,
    adapters: [[Option<[Vec<f32>; 2]>; 10]; 2],
    vectors: Vec<(BlockVector, Vec<f32>)>,
}

/// Each vector that the arithmetic reads, with the mean and deviation of its synthetic values.
fn vectors() -> impl Iterator<Item = (BlockVector, f32, f32)> {
    use BlockVector::{
        Bias, CrossKGain, CrossNormBias, CrossNormGain, CrossQGain, Modulation, SelfKGain,
        SelfQGain,
    };
    let gains =
        [SelfQGain, SelfKGain, CrossQGain, CrossKGain, CrossNormGain].map(|gain| (gain, 1.0, 0.25));
    let biases = Projection::ALL
        .map(Bias)
        .into_iter()
        .chain([CrossNormBias])
        .map(|bias| (bias, 0.0, 0.15));
    let others = [(Modulation, 0.0, 0.25), (BlockVector::GateBias, 0.0, 0.15)];
    biases.chain(gains).chain(others)
}

impl FloatBlock {
    /// Seeded normal weights that keep each layer's output near unit size. An adapter adds about
    /// half as much as its base matrix.
    #[must_use]
    pub fn synthetic(layout: &BlockLayout, seed: u64) -> Self {
        let mut rng = Rng::new(seed);
        let mut draw = |inputs: usize, outputs: usize, gain: f32| {
            rng.gaussians(inputs * outputs, 0.0, gain / libm::sqrtf(inputs as f32))
        };
        let matrices = Projection::ALL.map(|projection| {
            let matrix = layout.matrix(projection);
            draw(matrix.inputs, matrix.outputs, 1.0)
        });
        let adapters = Expert::ALL.map(|expert| {
            Projection::ALL.map(|projection| {
                let [down, up] = layout.adapter(expert, projection)?;
                Some([
                    draw(down.inputs, down.outputs, 1.0),
                    draw(up.inputs, up.outputs, 0.5),
                ])
            })
        });
        let vectors = vectors()
            .map(|(vector, mean, deviation)| {
                let len = layout.vector(vector).len() / size_of::<f32>();
                (vector, rng.gaussians(len, mean, deviation))
            })
            .collect();
        let gate = layout.gate().map(
            |MatrixLayout {
                 inputs, outputs, ..
             }| {
                rng.gaussians(inputs * outputs, 0.0, 1.0 / libm::sqrtf(inputs as f32))
            },
        );
        Self {
            layout: *layout,
            matrices,
            gate,
            adapters,
            vectors,
        }
    }

    /// Exactly the weights that a region stands for, to tell a kernel's error from quantisation's.
    #[must_use]
    pub fn dequantised(weights: &BlockWeights<'_>) -> Self {
        let factors = |expert, projection| {
            Some(
                weights
                    .adapter(expert, projection)?
                    .each_ref()
                    .map(dequantise),
            )
        };
        Self {
            layout: *weights.layout(),
            matrices: Projection::ALL.map(|projection| dequantise(&weights.matrix(projection))),
            gate: weights.gate().as_ref().map(dequantise),
            adapters: Expert::ALL
                .map(|expert| Projection::ALL.map(|projection| factors(expert, projection))),
            vectors: vectors()
                .map(|(vector, ..)| (vector, weights.vector(vector).to_vec()))
                .collect(),
        }
    }

    /// Quantises the block into `region`.
    ///
    /// # Errors
    /// If the region does not suit the layout, or a weight is not finite.
    pub fn write(&self, region: &mut [u8]) -> Result<(), LayoutError> {
        let mut writer = BlockWriter::new(&self.layout, region)?;
        for projection in Projection::ALL {
            writer.set_matrix(projection, self.matrix(projection))?;
            for expert in Expert::ALL {
                if let Some([down, up]) = self.adapter(expert, projection) {
                    writer.set_adapter(expert, projection, down, up)?;
                }
            }
        }
        self.gate().map_or(Ok(()), |gate| writer.set_gate(gate))?;
        self.vectors
            .iter()
            .try_for_each(|(vector, values)| writer.set_vector(*vector, values))
    }

    /// The block's dimensions.
    #[must_use]
    pub const fn shape(&self) -> &BlockShape {
        self.layout.shape()
    }

    /// The base matrix of `projection`.
    #[must_use]
    pub fn matrix(&self, projection: Projection) -> &[f32] {
        &self.matrices[projection as usize]
    }

    /// The base matrix of `projection`, to plant outliers in.
    pub fn matrix_mut(&mut self, projection: Projection) -> &mut [f32] {
        &mut self.matrices[projection as usize]
    }

    pub(super) fn gate(&self) -> Option<&[f32]> {
        self.gate.as_deref()
    }

    /// The factors `[down, up]`, if `expert` adapts `projection`.
    #[must_use]
    pub fn adapter(&self, expert: Expert, projection: Projection) -> Option<[&[f32]; 2]> {
        let factors = self.adapters[expert as usize][projection as usize].as_ref()?;
        Some(factors.each_ref().map(Vec::as_slice))
    }

    /// The values of `vector`; none for static scales, which FP32 has no use for.
    #[must_use]
    pub fn vector(&self, vector: BlockVector) -> &[f32] {
        self.vectors
            .iter()
            .find(|(name, _)| *name == vector)
            .map_or(&[], |(_, values)| values)
    }

    /// The values of `vector`, to plant outliers in.
    pub fn vector_mut(&mut self, vector: BlockVector) -> &mut [f32] {
        self.vectors
            .iter_mut()
            .find(|(name, _)| *name == vector)
            .map_or(&mut [], |(_, values)| values)
    }
}
