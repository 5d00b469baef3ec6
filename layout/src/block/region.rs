//! The region that holds one transformer block. Every part starts on a multiple of 128 bytes.

use core::ops::Range;

use crate::{BlockShape, Expert, LayoutError, MatrixLayout, Projection, QuantMatrix};

/// Regions are sized in multiples of this, the largest page size of Android.
pub const REGION_ALIGN: usize = 16 << 10;
/// The largest buffer that both runtimes can map.
pub(crate) const MAX_REGION: u64 = 511 << 20;
const PART_ALIGN: usize = 128;

/// A block's FP32 parameters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum BlockVector {
    /// One value per output of a projection.
    Bias(Projection),
    /// Six rows added to the pass's modulation: shift, scale and gate, for self-attention, then
    /// for the feed-forward layer.
    Modulation,
    /// Gain of the RMS norm on self-attention queries.
    SelfQGain,
    /// Gain of the RMS norm on self-attention keys.
    SelfKGain,
    /// Gain of the RMS norm on cross-attention queries.
    CrossQGain,
    /// Gain of the RMS norm on cross-attention keys.
    CrossKGain,
    /// Gain of the layer norm before cross-attention.
    CrossNormGain,
    /// Bias of the layer norm before cross-attention.
    CrossNormBias,
    /// The calibrated quantisation scale of each projection's input, or ten zeros if uncalibrated.
    StaticScales,
    /// One value per output of [the gate](BlockLayout::gate), or none if there is no gate.
    GateBias,
}

/// Byte offsets inside a block's region: each projection with its bias, the other vectors, any
/// gate with its bias, then each expert's adapters.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BlockLayout {
    shape: BlockShape,
    matrices: [usize; 10],
    vectors: usize,
    gate: Option<usize>,
    adapters: [[usize; 10]; 2],
    len: usize,
}

impl BlockLayout {
    /// Lays out a block of `shape`.
    ///
    /// # Errors
    /// If the kernels cannot run the shape, or the region would pass 511 MiB.
    pub fn new(shape: BlockShape) -> Result<Self, LayoutError> {
        Self::with_gate(shape, false)
    }

    /// The same, with [FastWan's gate](Self::gate) if `is_gated`.
    ///
    /// # Errors
    /// As [`BlockLayout::new`].
    #[doc(hidden)]
    pub fn with_gate(shape: BlockShape, is_gated: bool) -> Result<Self, LayoutError> {
        shape.validate()?;
        let mut layout = Self {
            shape,
            matrices: [0; 10],
            vectors: 0,
            gate: None,
            adapters: [[0; 10]; 2],
            len: 0,
        };
        // The limits on a shape keep this sum under 2^31, so it is right on the DSP too.
        let mut end = 0;
        for projection in Projection::ALL {
            layout.matrices[projection as usize] = end;
            end = layout.vector(BlockVector::Bias(projection)).end;
        }
        layout.vectors = end;
        end = layout
            .vector(BlockVector::StaticScales)
            .end
            .next_multiple_of(PART_ALIGN);
        if is_gated {
            layout.gate = Some(end);
            end = layout.vector(BlockVector::GateBias).end;
        }
        for expert in Expert::ALL {
            for projection in Projection::ALL {
                layout.adapters[expert as usize][projection as usize] = end;
                if let Some([_, up]) = layout.adapter(expert, projection) {
                    end = up.scales().end;
                }
            }
        }
        layout.len = end.next_multiple_of(REGION_ALIGN);
        if layout.len as u64 > MAX_REGION {
            return Err(LayoutError::Shape("one block's weights must fit 511 MiB"));
        }
        Ok(layout)
    }

    /// The shape that was laid out.
    #[must_use]
    pub const fn shape(&self) -> &BlockShape {
        &self.shape
    }

    /// Bytes of the region, a multiple of [`REGION_ALIGN`].
    #[must_use]
    pub const fn bytes(&self) -> usize {
        self.len
    }

    /// Where `projection` lies.
    #[must_use]
    pub const fn matrix(&self, projection: Projection) -> MatrixLayout {
        let (inputs, outputs) = self.shape.extent(projection);
        MatrixLayout {
            offset: self.matrices[projection as usize],
            inputs,
            outputs,
        }
    }

    /// Where the projection lies that gates the coarse part of sparse self-attention, if the block
    /// has one. Dense attention does not use it.
    #[must_use]
    pub const fn gate(&self) -> Option<MatrixLayout> {
        match self.gate {
            Some(offset) => Some(MatrixLayout {
                offset,
                ..self.matrix(Projection::SelfV)
            }),
            None => None,
        }
    }

    /// The factors `[down, up]` of `expert`'s adapter, which adds `(x down) up` to `projection`.
    /// The adapter's strength is part of `up`'s scales.
    #[must_use]
    pub const fn adapter(
        &self,
        expert: Expert,
        projection: Projection,
    ) -> Option<[MatrixLayout; 2]> {
        let rank = self.shape.rank(expert, projection);
        if rank == 0 {
            return None;
        }
        let (inputs, outputs) = self.shape.extent(projection);
        let offset = self.adapters[expert as usize][projection as usize];
        let down = MatrixLayout {
            offset,
            inputs,
            outputs: rank,
        };
        Some([
            down,
            MatrixLayout {
                offset: down.scales().end,
                inputs: rank,
                outputs,
            },
        ])
    }

    /// The bytes of `vector`.
    #[must_use]
    pub const fn vector(&self, vector: BlockVector) -> Range<usize> {
        let dim = self.shape.dim();
        const fn bias(matrix: MatrixLayout) -> Range<usize> {
            let start = matrix.scales().end;
            start..start + matrix.outputs * size_of::<f32>()
        }
        let (row, len) = match (vector, self.gate()) {
            (BlockVector::Bias(projection), _) => return bias(self.matrix(projection)),
            (BlockVector::GateBias, Some(gate)) => return bias(gate),
            (BlockVector::GateBias, None) => (0, 0),
            (BlockVector::Modulation, _) => (0, 6 * dim),
            (BlockVector::SelfQGain, _) => (6, dim),
            (BlockVector::SelfKGain, _) => (7, dim),
            (BlockVector::CrossQGain, _) => (8, dim),
            (BlockVector::CrossKGain, _) => (9, dim),
            (BlockVector::CrossNormGain, _) => (10, dim),
            (BlockVector::CrossNormBias, _) => (11, dim),
            (BlockVector::StaticScales, _) => (12, Projection::ALL.len()),
        };
        let start = self.vectors + row * dim * size_of::<f32>();
        start..start + len * size_of::<f32>()
    }

    fn check_region(&self, region: &[u8]) -> Result<(), LayoutError> {
        LayoutError::check_len("block region", self.len, region.len())?;
        if region.as_ptr().cast::<f32>().is_aligned() {
            Ok(())
        } else {
            Err(LayoutError::Misaligned("block region"))
        }
    }
}

/// A block's region, read in place.
#[derive(Clone, Copy)]
pub struct BlockWeights<'a> {
    layout: &'a BlockLayout,
    region: &'a [u8],
}

impl<'a> BlockWeights<'a> {
    /// Borrows `region`.
    ///
    /// # Errors
    /// Unless it has exactly [`BlockLayout::bytes`] bytes, aligned to 4.
    pub fn new(layout: &'a BlockLayout, region: &'a [u8]) -> Result<Self, LayoutError> {
        layout.check_region(region)?;
        Ok(Self { layout, region })
    }

    /// The region's layout.
    #[must_use]
    pub const fn layout(&self) -> &'a BlockLayout {
        self.layout
    }

    /// The whole region.
    #[must_use]
    pub const fn region(&self) -> &'a [u8] {
        self.region
    }

    /// The base matrix of `projection`.
    #[must_use]
    pub fn matrix(&self, projection: Projection) -> QuantMatrix<'a> {
        self.view(self.layout.matrix(projection))
    }

    /// The matrix of [`BlockLayout::gate`].
    #[doc(hidden)]
    #[must_use]
    pub fn gate(&self) -> Option<QuantMatrix<'a>> {
        Some(self.view(self.layout.gate()?))
    }

    /// The factors of [`BlockLayout::adapter`].
    #[must_use]
    pub fn adapter(&self, expert: Expert, projection: Projection) -> Option<[QuantMatrix<'a>; 2]> {
        let factors = self.layout.adapter(expert, projection)?;
        Some(factors.map(|factor| self.view(factor)))
    }

    /// The values of `vector`.
    #[must_use]
    pub fn vector(&self, vector: BlockVector) -> &'a [f32] {
        bytemuck::cast_slice(&self.region[self.layout.vector(vector)])
    }

    fn view(&self, matrix: MatrixLayout) -> QuantMatrix<'a> {
        matrix
            .view(self.region)
            .expect("`new` checked the region's length and alignment")
    }
}

/// Fills a block's region. Parts that are never set stay zero.
pub struct BlockWriter<'a> {
    layout: &'a BlockLayout,
    region: &'a mut [u8],
}

impl<'a> BlockWriter<'a> {
    /// Clears `region`.
    ///
    /// # Errors
    /// Unless it has exactly [`BlockLayout::bytes`] bytes, aligned to 4.
    pub fn new(layout: &'a BlockLayout, region: &'a mut [u8]) -> Result<Self, LayoutError> {
        layout.check_region(region)?;
        region.fill(0);
        Ok(Self { layout, region })
    }

    /// Quantises `weights`, row-major `[outputs][inputs]`.
    ///
    /// # Errors
    /// If the length is wrong or a value is not finite.
    pub fn set_matrix(
        &mut self,
        projection: Projection,
        weights: &[f32],
    ) -> Result<(), LayoutError> {
        self.quantise(self.layout.matrix(projection), weights)
    }

    /// Likewise for [`BlockLayout::gate`].
    ///
    /// # Errors
    /// Also if the block has none.
    #[doc(hidden)]
    pub fn set_gate(&mut self, weights: &[f32]) -> Result<(), LayoutError> {
        let missing = LayoutError::Shape("the block has no gate");
        self.quantise(self.layout.gate().ok_or(missing)?, weights)
    }

    fn quantise(&mut self, matrix: MatrixLayout, weights: &[f32]) -> Result<(), LayoutError> {
        LayoutError::check_len("weights", matrix.tiles().len(), weights.len())?;
        matrix.quantise(self.region, weights, matrix.inputs)
    }

    /// Quantises an adapter: `down` is `[rank][inputs]` and `up` is `[outputs][rank]`, already
    /// multiplied by its strength. A rank below the shape's is padded with zeros.
    ///
    /// # Errors
    /// If the shape has no room for it, the factors disagree or a value is not finite.
    pub fn set_adapter(
        &mut self,
        expert: Expert,
        projection: Projection,
        down: &[f32],
        up: &[f32],
    ) -> Result<(), LayoutError> {
        let [down_at, up_at] =
            self.layout
                .adapter(expert, projection)
                .ok_or(LayoutError::Shape(
                    "the shape has no adapter on this projection",
                ))?;
        let rank = down.len() / down_at.inputs;
        LayoutError::check_len("adapter's up factor", rank * up_at.outputs, up.len())?;
        down_at.quantise(self.region, down, down_at.inputs)?;
        up_at.quantise(self.region, up, rank)
    }

    /// Stores `values`.
    ///
    /// # Errors
    /// If the length is wrong or a value is not finite.
    pub fn set_vector(&mut self, vector: BlockVector, values: &[f32]) -> Result<(), LayoutError> {
        let stored: &mut [f32] =
            bytemuck::cast_slice_mut(&mut self.region[self.layout.vector(vector)]);
        LayoutError::check_len("block vector", stored.len(), values.len())?;
        if !values.iter().all(|value| value.is_finite()) {
            return Err(LayoutError::NotFinite("block vector"));
        }
        stored.copy_from_slice(values);
        Ok(())
    }
}
