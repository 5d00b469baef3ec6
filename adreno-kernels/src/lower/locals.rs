//! Shares scratch buffers among locals that are never alive together.

use heterovdiff_layout::program::Op;

use super::strips::Stripped;
use super::task::{Lives, Task, Work};
use crate::attention::works_in_place;

/// A local takes no free buffer that is over this many times its size, so that a vector does not keep
/// a large buffer from those that need one.
const MOST_WASTE: usize = 4;

/// The number of the buffer for each task's output, if that is a local.
pub(super) fn homes(tasks: &[Task], lives: &Lives, stripped: &[Stripped]) -> Vec<usize> {
    let strips_at = |task: usize| {
        let next = stripped.get(stripped.partition_point(|strips| *strips.tasks.end() < task));
        next.filter(|strips| strips.tasks.contains(&task))
    };
    // A local that crosses into or out of strips is alive throughout them.
    let mut locals: Vec<_> = (0..tasks.len())
        .filter(|&maker| tasks[maker].output.maker().is_some())
        .map(|maker| {
            let (task, life) = (&tasks[maker], lives.span(maker));
            if let Some(strips) = strips_at(maker).filter(|strips| strips.owns(&life)) {
                return (
                    maker,
                    *life.end(),
                    maker,
                    task.rows().min(strips.most_rows) * task.row_bytes(),
                );
            }
            let first = strips_at(maker).map_or(maker, |strips| *strips.tasks.start());
            let last = strips_at(*life.end()).map_or(*life.end(), |strips| *strips.tasks.end());
            (first, last, maker, task.rows() * task.row_bytes())
        })
        .collect();
    locals.sort_unstable();

    let mut homes = vec![0; tasks.len()];
    // Each buffer's size, and the last task that uses it so far.
    let mut buffers: Vec<(usize, usize)> = Vec::new();
    for (first, last, maker, bytes) in locals {
        let replaced = replaceable(&tasks[maker])
            .filter(|&input| strips_at(maker).is_none() && *lives.span(input).end() == maker);
        let home = replaced.map(|input| homes[input]).or_else(|| {
            let free = buffers
                .iter()
                .enumerate()
                .filter(|&(_, &(size, busy_until))| {
                    busy_until < first && size <= MOST_WASTE * bytes
                });
            // The smallest that is large enough, or else the largest, which grows.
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

/// The local whose bytes the task's output may take, if no later task reads it.
fn replaceable(task: &Task) -> Option<usize> {
    let input = match task.work {
        Work::Normalise { input, .. } => input,
        Work::Groups(Op::Unpool(it)) => it.input,
        Work::Attention(it) if works_in_place(it.queries.shape.channels.most()) => it.queries,
        _ => return None,
    };
    let uses = task
        .work
        .inputs()
        .into_iter()
        .filter(|other| *other == input);
    let is_alike = (input.element, input.strides) == (task.output.element, task.output.strides);
    input.maker().filter(|_| is_alike && uses.count() == 1)
}
