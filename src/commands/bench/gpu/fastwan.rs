//! FastWan's cubes at the size being measured, and what a block's selection makes of them.

use adreno_kernels::launcher::Launcher;
use adreno_kernels::{Kernels, Lowered};
use anyhow::Result;
use heterovdiff_layout::program::{Builder, Element, Groups, Op, Tensor};
use heterovdiff_layout::wan::{BlockProgram, Part, Sparsity};
use heterovdiff_reference::{Rng, SyntheticPass};

use super::report::Lists;
use super::workload::Resident;
use crate::commands::bench::sparsity::grid_of_frames;

/// Tokens that are not whole frames come in cubes of 64.
pub fn sparsity(tokens: usize, share: f64) -> Sparsity {
    let grid = grid_of_frames(tokens).unwrap_or([4, 4, tokens.div_ceil(16)]);
    Sparsity::new(grid, share)
}

/// Gives the tokens of each cube their angles and half their variance in common. Independent tokens would
/// give small cubes the largest means, and lists of those would hold too few keys.
pub fn in_cubes(mut pass: SyntheticPass, cubes: &Groups) -> SyntheticPass {
    let [dim, angles] = [&pass.hidden, &pass.rope].map(|all| all.len() / pass.tokens);
    let mut rng = Rng::new(5);
    for cube in cubes.ranges(pass.tokens) {
        let common = rng.gaussians(dim, 0.0, 1.0);
        let values = &mut pass.hidden[cube.start * dim..cube.end * dim];
        for (value, common) in values.iter_mut().zip(common.iter().cycle()) {
            *value = (*value + common) * std::f32::consts::FRAC_1_SQRT_2;
        }
        let first = cube.start * angles..(cube.start + 1) * angles;
        cube.for_each(|token| pass.rope.copy_within(first.clone(), token * angles));
    }
    pass
}

/// Runs the sparse `block` as far as its selection, and describes the lists.
pub fn lists(
    launcher: &mut Launcher,
    kernels: &Kernels,
    block: &BlockProgram<'_>,
    cubes: &Groups,
    resident: &Resident,
) -> Result<Lists> {
    let (mut whole, mut start) = (Builder::new(), Builder::new());
    block.describe(Part::Whole, &mut whole);
    let mut buffers = resident.reset(launcher)?.to_vec();
    for operation in whole.unchecked().operations() {
        if let Op::Select(select) = operation.op {
            start.write(
                select,
                Tensor::new(buffers.len(), Element::F32, operation.output.shape),
            );
            break;
        }
        start.local_as(operation.output.element, operation.op);
    }
    let program = start.program()?;
    let flags = launcher.buffer(program.buffer_bytes(buffers.len()))?;
    buffers.push(Some(&flags));
    launcher.run_program(&Lowered::new(program, kernels), &buffers, &[], &|| false)?;
    let sizes = Vec::from_iter(cubes.ranges(block.tokens).map(|cube| cube.len()));
    Ok(describe(&launcher.download(&flags)?, &sizes))
}

/// `flags` are `[cube of queries][head][cube of keys]`, for cubes of these `sizes`.
fn describe(flags: &[f32], sizes: &[usize]) -> Lists {
    let (cubes, tokens) = (sizes.len(), sizes.iter().sum::<usize>() as f64);
    let heads = flags.len() / (cubes * cubes);
    let (mut pairs, mut listed, mut stretches) = (0.0, 0.0, 0.0);
    for (number, list) in flags.chunks(cubes).enumerate() {
        for cube in (0..cubes).filter(|&cube| list[cube] > 0.5) {
            pairs += (sizes[number / heads] * sizes[cube]) as f64;
            listed += 1.0;
            stretches += f64::from(cube == 0 || list[cube - 1] <= 0.5);
        }
    }
    let lists = (cubes * heads) as f64;
    Lists {
        cubes,
        chosen_cubes: listed / lists,
        stretches: stretches / lists,
        share_of_keys: pairs / (heads as f64 * tokens * tokens),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lists_share_counts_keys_and_is_weighed_by_its_queries() {
        let lists = describe(&[1.0, 1.0, 0.0, 1.0, 0.0, 1.0, 0.0, 1.0, 1.0], &[4, 3, 1]);
        assert_eq!(lists.share_of_keys, f64::from(4 * 7 + 3 * 5 + 4) / 64.0);
        assert_eq!((lists.chosen_cubes, lists.stretches), (2.0, 4.0 / 3.0));
    }

    #[test]
    fn whole_frames_have_a_videos_cubes() {
        let [video, other] = [20_280, 20_281].map(|tokens| {
            let Sparsity { groups, chosen } = sparsity(tokens, Sparsity::FASTWAN);
            (groups.count(tokens), chosen)
        });
        assert_eq!((video, other), ((416, 84), (317, 64)));
    }
}
