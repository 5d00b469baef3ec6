//! Shares scratch buffers among locals that are never alive together.

use heterovdiff_layout::program::Attention;

use super::step::{Lives, Step, Work, local};
use super::strips::Stripped;

/// A local takes a free buffer only if their sizes are within this factor, so that a vector does not
/// keep a large buffer from those that need one.
const ALIKE: usize = 4;

/// The number of the buffer for each step's output, if that is a local.
pub(super) fn homes(steps: &[Step], lives: &Lives, stripped: &[Stripped]) -> Vec<usize> {
    let strips_at = |step: usize| {
        let next = stripped.get(stripped.partition_point(|strips| *strips.steps.end() < step));
        next.filter(|strips| strips.steps.contains(&step))
    };
    // A local that crosses into or out of strips is alive throughout them.
    let mut locals: Vec<_> = (0..steps.len())
        .filter(|&maker| local(&steps[maker].output).is_some())
        .map(|maker| {
            let (step, life) = (&steps[maker], lives.span(maker));
            if let Some(strips) = strips_at(maker).filter(|strips| strips.owns(&life)) {
                return (
                    maker,
                    *life.end(),
                    maker,
                    step.rows().min(strips.most_rows) * step.row_bytes(),
                );
            }
            let first = strips_at(maker).map_or(maker, |strips| *strips.steps.start());
            let last = strips_at(*life.end()).map_or(*life.end(), |strips| *strips.steps.end());
            (first, last, maker, step.rows() * step.row_bytes())
        })
        .collect();
    locals.sort_unstable();

    let mut homes = vec![0; steps.len()];
    // Each buffer's size, and the last step that uses it so far.
    let mut buffers: Vec<(usize, usize)> = Vec::new();
    for (first, last, maker, bytes) in locals {
        let replaced = replaceable(&steps[maker])
            .filter(|&input| strips_at(maker).is_none() && *lives.span(input).end() == maker);
        let home = replaced.map(|input| homes[input]).or_else(|| {
            let free = buffers
                .iter()
                .enumerate()
                .filter(|&(_, &(size, busy_until))| {
                    busy_until < first && size.max(bytes) <= ALIKE * size.min(bytes)
                });
            free.min_by_key(|&(_, &(size, _))| (size < bytes, size.abs_diff(bytes)))
                .map(|(home, _)| home)
        });
        homes[maker] = home.unwrap_or_else(|| {
            buffers.push((0, 0));
            buffers.len() - 1
        });
        let buffer = &mut buffers[homes[maker]];
        *buffer = (buffer.0.max(bytes), last);
    }
    homes
}

/// The local whose bytes the step's output may take, if no later step reads it.
fn replaceable(step: &Step) -> Option<usize> {
    let (Work::Normalise { input, .. } | Work::Attention(Attention { queries: input, .. })) =
        step.work
    else {
        return None;
    };
    let uses = step
        .work
        .inputs()
        .into_iter()
        .filter(|other| *other == input);
    let is_alike = (input.element, input.strides) == (step.output.element, step.output.strides);
    local(&input).filter(|_| is_alike && uses.count() == 1)
}
