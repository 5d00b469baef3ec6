//! Convolution as an implicit GEMM on HMX.
//!
//! A row of the picture is stored as `S` *columns* of tiles, with pixel `x` in tile row (*lane*)
//! `x / S` of column `x % S`. For 96 pixels:
//!
//! ```text
//!          left edge | column 0  column 1  column 2 | right edge
//! lane 0     zero    |    0         1         2     |     3
//! lane 1       2     |    3         4         5     |     6
//! ```
//!
//! A pixel's left and right neighbours are thus in the same lane of the adjacent columns. So the
//! three taps of one kernel row are one run of consecutive tiles, and no window is ever copied.
//! Each edge is a copy of the column at the other end, shifted by one lane. HMX accumulates a run
//! for each kernel row of each frame.
//!
//! A panel of weights stays in VTCM while a strip of columns [sweeps](super::sweep) past.

use heterovdiff_layout::decoder::{Convolve, Step};
use hvx_hmx_sys::Tile;

use super::arrival::Arrival;
use super::cast;
use super::halves::HalfWeights;
use super::integers::IntegerWeights;
use super::prepare::Preparation;
use super::quantise::Quantiser;
use super::shape::Shape;
use super::sweep::{Sweep, Weights};
use super::tiling::Tiling;
use crate::arena::Arena;
use crate::gemm::Linear;
use crate::npu::Threads;
use crate::pipeline::pieces;
use crate::tiled::SIDE;
use crate::{Error, Grid, GridMut};

pub(super) struct Convolution<'a> {
    pub(super) shape: Shape,
    /// Oldest first, as many as the shape has.
    pub(super) frames: [&'a [Tile]; 3],
    linear: Linear<'a>,
    residual: Option<&'a [Tile]>,
    relu: bool,
}

/// What is done to the newest frame as it arrives, when that is still a value.
pub(super) struct Fusion<'a> {
    pub(super) preparation: Preparation<'a>,
    /// Where the operand goes, if later steps read it.
    pub(super) operand: Option<&'a mut [Tile]>,
    /// Makes integers of every frame, if the shape asks for them.
    pub(super) quantiser: Option<Quantiser>,
}

impl<'a> Convolution<'a> {
    /// `read` has the bytes of the three operands and the residual of a checked step.
    pub(super) fn new(
        step: &Step,
        work: &Convolve,
        weights: &'a [u8],
        [operands @ .., residual]: [Option<&'a [u8]>; 4],
    ) -> Result<Self, Error> {
        let (shape, kernel) = (Shape::new(step, work), work.kernel);
        let mut frames = [&[][..]; 3];
        for (frame, operand) in frames.iter_mut().zip(operands.into_iter().flatten()) {
            *frame = cast(operand)?;
        }
        // Frames before the clip are zero, so their weights are left out.
        let linear = Linear::new(kernel.matrix(work.weights).view(weights)?)?;
        let linear =
            linear.inputs_in(linear.inputs() - shape.stored_depth() * SIDE..linear.inputs());
        Ok(Self {
            shape,
            frames,
            linear: linear.with_bias(cast(&weights[kernel.bias(work.weights)])?)?,
            residual: residual.map(cast).transpose()?,
            relu: work.relu,
        })
    }

    pub(super) fn run(
        &self,
        threads: &Threads<'_>,
        mut vtcm: Arena<'_>,
        mut fusion: Option<Fusion<'_>>,
        target: &mut [Tile],
    ) -> Result<(), Error> {
        let shape = &self.shape;
        vtcm.require(Tiling::LEAST.tiles(shape) * size_of::<Tile>())?;
        let tiling = Tiling::best(shape, vtcm.remaining() / size_of::<Tile>());
        let quantiser = fusion.as_ref().and_then(|fusion| fusion.quantiser);
        let mut target = GridMut::dense(target, shape.outputs);
        for part in pieces(shape.outputs, tiling.outputs) {
            let mut vtcm = vtcm.lend();
            let linear = self.linear.outputs_in(part.start * SIDE..part.end * SIDE);
            let weights = match quantiser {
                Some(quantiser) => Weights::Integers(IntegerWeights::load(
                    threads, &mut vtcm, &linear, quantiser,
                )?),
                None => Weights::Halves(HalfWeights::load(threads, &mut vtcm, &linear, shape)?),
            };
            let (mut frames, mut preparation, mut operand) = (self.frames, None, None);
            if let Some(fusion) = &mut fusion {
                match fusion.operand.as_deref_mut() {
                    // The first panel's sweeps have made it.
                    Some(made) if part.start > 0 => frames[shape.frames - 1] = made,
                    wanted => (preparation, operand) = (Some(&fusion.preparation), wanted),
                }
            }
            let residual = self.residual.map(|all| Grid::dense(all, shape.outputs));
            for strip in pieces(shape.columns, tiling.columns) {
                let sweep = Sweep {
                    shape,
                    tiling: Tiling {
                        outputs: part.len(),
                        columns: strip.len(),
                        ..tiling
                    },
                    arrival: Arrival {
                        shape,
                        strip,
                        frames,
                        preparation,
                        quantiser,
                    },
                    weights: &weights,
                    residual: residual.map(|all| all.column_range(part.clone())),
                    relu: self.relu,
                };
                let target = target.reborrow().column_range(part.clone());
                sweep.run(threads, vtcm.lend(), operand.as_deref_mut(), target)?;
            }
        }
        Ok(())
    }
}
