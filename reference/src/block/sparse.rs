//! FastWan's self-attention.

use alloc::vec;
use alloc::vec::Vec;
use core::ops::Range;

use heterovdiff_layout::BlockVector;
use heterovdiff_layout::wan::Sparsity;

use super::{Pass, add_gated};
use crate::attention::{Problem, Shape};
use crate::ops::{best, dot, matmul, widen};

impl Pass<'_> {
    /// Its `rows`. `q`, `k` and `v` were projected from `x`, and all four have every token.
    pub(super) fn sparse_attention(
        &self,
        sparsity: Sparsity,
        [x, q, k, v]: [&[f64]; 4],
        rows: &[usize],
    ) -> Vec<f64> {
        let (dim, head_dim) = (self.dim, self.block.shape().head_dim as usize);
        let cubes: Vec<_> = sparsity.groups.ranges(self.inputs.tokens).collect();
        let cube_of = |token| cubes.partition_point(|cube| cube.end <= token);
        let [mean_q, mean_k, mean_v] = [q, k, v].map(|all| self.means(all, &cubes));

        let mut fine = Vec::new();
        for (&token, head) in rows
            .iter()
            .flat_map(|row| (0..dim / head_dim).map(move |head| (row, head)))
        {
            let of_head = |all: &[f64], rows: &[usize]| {
                let parts = rows
                    .iter()
                    .map(|row| &all[row * dim + head * head_dim..][..head_dim]);
                Vec::from_iter(parts.flatten().copied())
            };
            let every_mean = of_head(&mean_k, &Vec::from_iter(0..cubes.len()));
            let own_mean = of_head(&mean_q, &[cube_of(token)]);
            let scores = Vec::from_iter(every_mean.chunks(head_dim).map(|key| dot(&own_mean, key)));
            let chosen = best(&scores, sparsity.chosen).into_iter();
            let seen = Vec::from_iter(chosen.flat_map(|cube| cubes[cube].clone()));
            let shape = Shape::new(1, seen.len(), 1, head_dim);
            let [q, k, v] = [of_head(q, &[token]), of_head(k, &seen), of_head(v, &seen)];
            fine.extend(Problem::unmasked(shape, q, k, v).expected());
        }

        if let Some(weights) = self.block.gate() {
            let mut gate = matmul(&self.pick(x, rows), weights, dim);
            let bias = widen(self.block.vector(BlockVector::GateBias));
            add_gated(&mut gate, &bias.repeat(rows.len()), &[1.0]);
            let own = Vec::from_iter(rows.iter().map(|&token| cube_of(token)));
            let coarse = self.attend(self.pick(&mean_q, &own), mean_k, mean_v, 1);
            add_gated(&mut fine, &coarse, &gate);
        }
        fine
    }

    fn means(&self, all: &[f64], cubes: &[Range<usize>]) -> Vec<f64> {
        let mut means = vec![0.0; cubes.len() * self.dim];
        for (mean, cube) in means.chunks_mut(self.dim).zip(cubes) {
            for row in all.chunks(self.dim).skip(cube.start).take(cube.len()) {
                add_gated(mean, row, &[1.0 / cube.len() as f64]);
            }
        }
        means
    }
}
