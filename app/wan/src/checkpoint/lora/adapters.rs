//! Adds LoRAs to an artifact's INT8 blocks, as each is loaded.
//!
//! A LoRA is often far smaller than an INT8 step, so adding it to the weights and rounding to nearest
//! would lose it. Each part goes where it keeps its effect:
//!
//! | Part | Goes |
//! |---|---|
//! | A vector's change | Into the vector, which is FP32 |
//! | A matrix's delta | Into every expert's adapter, as exact factors after the stored ones |
//! | DoRA's gain for each output | Into that output's scale |
//! | What is left, such as a delta of too high a rank, or any for the gate | Into the INT8 values, by stochastic rounding |

use bytemuck::cast_slice_mut;
use heterovdiff_layout::{
    BlockLayout, BlockShape, BlockVector, BlockWeights, Expert, Projection, tile,
};
use rand_mt::Mt;

use super::change::{Axis, Change, Gains, apply_all};
use super::factors::Factors;
use super::{Applied, Changes};
use crate::Result;
use crate::checkpoint::block::{gate, matrix, vectors};
use crate::config::Config;
use crate::error::{check_finite, counted};
use crate::fp32::dequantise;

const LARGEST_LEVEL: f32 = i8::MAX as f32;

/// The changes to an artifact's blocks.
pub(crate) struct AddedLoras {
    stored: BlockLayout,
    /// With room in the adapters for the block that needs most. It starts as the stored one does.
    widened: BlockLayout,
    experts: &'static [Expert],
    changes: Changes,
}

/// Where the changes to one matrix go.
struct Placement {
    /// For each change, whether its delta is in the adapter.
    is_factored: Vec<bool>,
    /// Of those deltas together.
    rank: usize,
    /// Whether something is left for the INT8 values.
    is_rounded: bool,
}

impl Placement {
    fn new(changes: &[Change], stored: &BlockShape, projection: Projection) -> Self {
        let [semantic, detail] = Expert::ALL.map(|expert| stored.rank(expert, projection));
        let room = BlockShape::MAX_RANK as usize - semantic.max(detail);
        let mut by_rank = Vec::from_iter(changes.iter().map(|it| it.delta.rank()).enumerate());
        by_rank.sort_by_key(|&(_, rank)| rank);
        let (mut is_factored, mut rank) = (vec![false; changes.len()], 0);
        for (index, own) in by_rank {
            is_factored[index] = rank + own <= room;
            rank += if is_factored[index] { own } else { 0 };
        }
        // Scales cannot hold gains for inputs, nor pass any on to the LoRAs of a stored adapter.
        let has_other_gains = |change: &Change| {
            (change.axis()).is_some_and(|axis| axis == Axis::Columns || semantic > 0)
        };
        Self {
            is_rounded: is_factored.contains(&false) || changes.iter().any(has_other_gains),
            is_factored,
            rank,
        }
    }
}

impl AddedLoras {
    /// Raises the ranks in `config` to those of the blocks that [`AddedLoras::add_to`] makes.
    pub(crate) fn new(
        applied: Applied,
        config: &mut Config,
        warnings: &mut Vec<String>,
    ) -> Result<Self> {
        let (stored, changes) = (config.layout()?, applied.left);
        let mut rounded = Vec::new();
        for projection in Projection::ALL {
            let mut most = 0;
            for block in 0..config.blocks {
                let (name, _) = matrix(stored.shape(), block, projection);
                let own = changes.get(&name).map_or(&[][..], Vec::as_slice);
                let placement = Placement::new(own, stored.shape(), projection);
                most = most.max(placement.rank);
                rounded.extend(placement.is_rounded.then_some(name));
            }
            for &expert in config.experts() {
                config.ranks[expert as usize][projection as usize] += tile::padded(most) as u32;
            }
        }
        let gates = (0..config.blocks).filter_map(|block| Some(gate(&stored, block)?.0));
        rounded.extend(gates.filter(|name| changes.contains_key(name)));
        if let Some(first) = rounded.first() {
            warnings.push(format!(
                "no adapter can hold all that the LoRAs change in {} (first: {first}), so the rest is \
                 rounded into the INT8 weights: it keeps its strength, but adds noise, and merging \
                 it into the checkpoint with `convert` adds less",
                counted(rounded.len(), "layer")
            ));
        }
        Ok(Self {
            stored,
            widened: config.layout()?,
            experts: config.experts(),
            changes,
        })
    }

    /// Those of a block in the file.
    pub(crate) fn stored_bytes(&self) -> usize {
        self.stored.bytes()
    }

    /// Changes `region`, which starts with the stored block `index`, in place.
    pub(crate) fn add_to(&self, index: usize, region: &mut [u8]) -> Result<()> {
        // The stored adapters move, so they are read before any is written.
        let stored = BlockWeights::new(&self.stored, &region[..self.stored.bytes()])?;
        let adapters = Projection::ALL.map(|projection| {
            Expert::ALL.map(|expert| {
                let [down, up] = stored.adapter(expert, projection)?;
                let (rank, [down, up]) = (up.inputs, [down, up].map(dequantise));
                Some(Factors { up, down, rank })
            })
        });
        // The static scales go too: inputs that the LoRAs make larger would saturate at them.
        let scales = self.stored.vector(BlockVector::StaticScales);
        let adapters_start = scales
            .end
            .max(self.stored.vector(BlockVector::GateBias).end);
        region[scales].fill(0);
        region[adapters_start..].fill(0);

        for (projection, stored) in Projection::ALL.into_iter().zip(adapters) {
            let scales = self.stored.matrix(projection).view(region)?.scales;
            let unit = LARGEST_LEVEL * scales.iter().sum::<f32>() / scales.len() as f32;
            let unit = if unit > 0.0 { unit } else { 1.0 };
            let added = self.change_matrix(index, projection, stored[0].as_ref(), region)?;
            for &expert in self.experts {
                let stacked = Factors::stack(stored[expert as usize].as_ref(), &added, unit);
                let place = self.widened.adapter(expert, projection);
                if let (Some(stacked), Some([down, up])) = (stacked, place) {
                    down.quantise(region, &stacked.down, down.inputs)?;
                    up.quantise(region, &stacked.up, stacked.rank)?;
                }
            }
        }
        self.change_gate(index, region)?;
        for (vector, (name, shape)) in vectors(&self.stored, index) {
            let values = cast_slice_mut(&mut region[self.stored.vector(vector)]);
            apply_all(self.changes_to(&name), values, 0..shape[0])?;
            check_finite(format_args!("{name} with its LoRAs"), values)?;
        }
        Ok(())
    }

    fn changes_to(&self, name: &str) -> &[Change] {
        self.changes.get(name).map_or(&[], Vec::as_slice)
    }

    /// The gate has no adapter.
    fn change_gate(&self, index: usize, region: &mut [u8]) -> Result<()> {
        let changed = gate(&self.stored, index).filter(|(name, _)| self.changes.contains_key(name));
        let Some(((name, _), at)) = changed.zip(self.stored.gate()) else {
            return Ok(());
        };
        let mut weights = dequantise(at.view(region)?);
        apply_all(self.changes_to(&name), &mut weights, 0..at.outputs)?;
        check_finite(format_args!("{name} with its LoRAs"), &weights)?;
        // The projections' seeds count up from 0.
        round_stochastically(&mut weights, at.inputs, u32::MAX - index as u32);
        Ok(at.quantise(region, &weights, at.inputs)?)
    }

    /// Returns the factors for the adapters, and leaves the rest in the matrix. The `semantic` expert's
    /// stored adapter holds the LoRAs that were added before, so it counts as part of the weights.
    fn change_matrix(
        &self,
        index: usize,
        projection: Projection,
        semantic: Option<&Factors>,
        region: &mut [u8],
    ) -> Result<Vec<Factors>> {
        let (name, _) = matrix(self.stored.shape(), index, projection);
        let (changes, at) = (self.changes_to(&name), self.stored.matrix(projection));
        let placement = Placement::new(changes, self.stored.shape(), projection);
        let is_rewritten = placement.is_rounded || changes.iter().any(Change::reads_weights);
        let mut original = Vec::new();
        if is_rewritten {
            original = dequantise(at.view(region)?);
            semantic.inspect(|adapter| adapter.add_to(&mut original, 1.0));
        }
        let (mut weights, mut added) = (original.clone(), Vec::<Factors>::new());
        for (change, is_factored) in changes.iter().zip(placement.is_factored) {
            let blend = is_rewritten.then(|| change.apply(&mut weights, 0..at.outputs, &original));
            let gains = match blend.transpose()?.flatten() {
                Some(blend) => {
                    (added.iter_mut()).for_each(|earlier| earlier.multiply(&blend.old));
                    blend.delta
                }
                None => Gains {
                    axis: Axis::Rows,
                    values: vec![change.gain(); at.outputs],
                },
            };
            if is_factored {
                let mut factors = change.delta.factors(&original)?;
                factors.multiply(&gains);
                check_finite(format_args!("the change to {name}"), &factors.up)?;
                added.push(factors);
            }
        }
        if is_rewritten {
            for adapter in semantic.into_iter().chain(&added) {
                adapter.add_to(&mut weights, -1.0);
            }
            check_finite(format_args!("{name} with its LoRAs"), &weights)?;
            // Otherwise each row is a multiple of the stored one, and gets the same INT8 values again.
            if placement.is_rounded {
                let seed = index * Projection::ALL.len() + projection as usize;
                round_stochastically(&mut weights, at.inputs, seed as u32);
            }
            at.quantise(region, &weights, at.inputs)?;
        }
        Ok(added)
    }
}

/// Moves each weight to one of the two INT8 values around it, so that on average it stays where it
/// is. A change of a hundredth of a step then moves one weight in a hundred by a whole step, as it
/// does when a checkpoint is rounded with and without it.
fn round_stochastically(weights: &mut [f32], inputs: usize, seed: u32) {
    let mut random = Mt::new(seed);
    for row in weights.chunks_mut(inputs) {
        let step = row.iter().fold(0.0, |peak, w| w.abs().max(peak)) / LARGEST_LEVEL;
        for weight in row.iter_mut().filter(|_| step.is_normal()) {
            let dither = f64::from(random.next_u32()) / 2_f64.powi(32);
            let level = (f64::from(*weight / step) + dither).floor() as f32;
            *weight = level.clamp(-LARGEST_LEVEL, LARGEST_LEVEL) * step;
        }
    }
}
