//! The tensors of one transformer block.

use heterovdiff_layout::{BlockLayout, BlockShape, BlockVector, BlockWriter, Expert, Projection};

use crate::config::{GATE_LAYER, NAMED_VECTORS, Named, projection_layer};
use crate::files::Tensors;
use crate::{Fp32Block, Result};

/// Alpha over rank for DCM's detail adapters. It is a constant of DCM's script: no file stores it.
const DCM_ADAPTER_SCALE: f32 = 2.0;

/// Takes a block's weights one at a time, so that they are never all in memory as FP32.
pub(crate) trait BlockSink {
    fn matrix(&mut self, projection: Projection, weights: Vec<f32>) -> Result<()>;
    fn gate(&mut self, weights: Vec<f32>) -> Result<()>;
    fn detail_adapter(&mut self, of: Projection, down: Vec<f32>, up: Vec<f32>) -> Result<()>;
    fn vector(&mut self, vector: BlockVector, values: Vec<f32>) -> Result<()>;
}

/// [`BlockWriter`] and [`Fp32Block`] have the same setters, which borrow or copy a slice.
macro_rules! forward_to_setters {
    ($sink:ty $(, $borrow:tt)?) => {
        impl BlockSink for $sink {
            fn matrix(&mut self, projection: Projection, weights: Vec<f32>) -> Result<()> {
                self.set_matrix(projection, $($borrow)? weights).map_err(Into::into)
            }

            fn gate(&mut self, weights: Vec<f32>) -> Result<()> {
                self.set_gate($($borrow)? weights).map_err(Into::into)
            }

            fn detail_adapter(&mut self, p: Projection, down: Vec<f32>, up: Vec<f32>) -> Result<()> {
                self.set_adapter(Expert::Detail, p, $($borrow)? down, $($borrow)? up).map_err(Into::into)
            }

            fn vector(&mut self, vector: BlockVector, values: Vec<f32>) -> Result<()> {
                self.set_vector(vector, $($borrow)? values).map_err(Into::into)
            }
        }
    };
}

forward_to_setters!(BlockWriter<'_>, &);
forward_to_setters!(Fp32Block);

/// The names of the factors of a detail adapter.
pub(super) fn adapter_names(block: usize, projection: Projection) -> [String; 2] {
    let layer = projection_layer(projection);
    ["A", "B"].map(|factor| format!("blocks.{block}.{layer}.lora_{factor}.lora1.weight"))
}

pub(super) fn matrix(shape: &BlockShape, block: usize, projection: Projection) -> Named {
    let (inputs, outputs) = shape.extent(projection);
    let name = format!("blocks.{block}.{}.weight", projection_layer(projection));
    (name, vec![outputs, inputs])
}

/// The gate's matrix, if the blocks have one.
pub(super) fn gate(layout: &BlockLayout, block: usize) -> Option<Named> {
    let name = format!("blocks.{block}.{GATE_LAYER}.weight");
    layout.gate().map(|at| (name, vec![at.outputs, at.inputs]))
}

pub(super) fn vectors(
    layout: &BlockLayout,
    block: usize,
) -> impl Iterator<Item = (BlockVector, Named)> {
    let shape = layout.shape();
    let biases = Projection::ALL.map(|projection| {
        let name = format!("blocks.{block}.{}.bias", projection_layer(projection));
        let (_, outputs) = shape.extent(projection);
        (BlockVector::Bias(projection), (name, vec![outputs]))
    });
    let others = NAMED_VECTORS.map(|(vector, name)| {
        let shape = match vector {
            BlockVector::Modulation => vec![1, 6, shape.dim()],
            _ => vec![shape.dim()],
        };
        (vector, (format!("blocks.{block}.{name}"), shape))
    });
    let gate_bias = layout.gate().map(|at| {
        let name = format!("blocks.{block}.{GATE_LAYER}.bias");
        (BlockVector::GateBias, (name, vec![at.outputs]))
    });
    biases.into_iter().chain(others).chain(gate_bias)
}

/// The factors `[down, up]`, if `shape` has an adapter here. Their rank is that of block 0's,
/// which the shape rounds up to whole tiles.
fn adapter(
    tensors: &Tensors,
    shape: &BlockShape,
    block: usize,
    projection: Projection,
) -> Result<Option<[Named; 2]>> {
    if shape.rank(Expert::Detail, projection) == 0 {
        return Ok(None);
    }
    let [rank, _] = tensors.extent(&adapter_names(0, projection)[0])?;
    let (inputs, outputs) = shape.extent(projection);
    let [down, up] = adapter_names(block, projection);
    let factors = [(down, vec![rank, inputs]), (up, vec![outputs, rank])];
    Ok(Some(factors))
}

/// A block's tensors, without those of its adapters.
pub(super) fn own_tensors(layout: &BlockLayout, block: usize) -> Vec<Named> {
    let matrices = Projection::ALL.map(|projection| matrix(layout.shape(), block, projection));
    let vectors = vectors(layout, block).map(|(_, named)| named);
    vectors.chain(matrices).chain(gate(layout, block)).collect()
}

/// Every tensor that [`read_block`] reads.
pub(super) fn block_tensors(
    tensors: &Tensors,
    layout: &BlockLayout,
    block: usize,
) -> Result<Vec<Named>> {
    let mut all = own_tensors(layout, block);
    for projection in Projection::ALL {
        if let Some(factors) = adapter(tensors, layout.shape(), block, projection)? {
            all.extend(factors);
        }
    }
    Ok(all)
}

pub(crate) fn read_block(
    tensors: &Tensors,
    layout: &BlockLayout,
    block: usize,
    sink: &mut impl BlockSink,
) -> Result<()> {
    let shape = layout.shape();
    let read = |(name, shape): Named| tensors.read(&name, &shape);
    for projection in Projection::ALL {
        sink.matrix(projection, read(matrix(shape, block, projection))?)?;
        if let Some([down, up]) = adapter(tensors, shape, block, projection)? {
            let up = read(up)?
                .into_iter()
                .map(|weight| weight * DCM_ADAPTER_SCALE);
            sink.detail_adapter(projection, read(down)?, up.collect())?;
        }
    }
    gate(layout, block).map_or(Ok(()), |named| sink.gate(read(named)?))?;
    vectors(layout, block).try_for_each(|(vector, named)| sink.vector(vector, read(named)?))
}
