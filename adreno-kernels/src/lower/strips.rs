//! Finds the tasks that take their rows a strip at a time, so that a wide local is never whole.

use std::ops::{Range, RangeInclusive};

use heterovdiff_layout::program::{Shape, Size};

use super::task::{Lives, Task, Work};
use crate::Kernels;

/// The most tasks that share strips, which keeps the search for hazards short.
const MOST_TASKS: usize = 64;

/// Tasks that all run on one strip before any runs on the next.
#[derive(Clone, Debug)]
pub(super) struct Stripped {
    pub tasks: RangeInclusive<usize>,
    /// Its batches and tokens are what is cut.
    shape: Shape,
    pub most_rows: usize,
    tile_rows: usize,
}

/// Some whole batches, or some tokens of one.
#[derive(Clone, Debug)]
pub(super) struct Strip {
    pub batches: Range<usize>,
    pub tokens: Range<usize>,
}

impl Stripped {
    /// Whether a local lives only within one strip.
    pub fn owns(&self, life: &RangeInclusive<usize>) -> bool {
        self.tasks.contains(life.start()) && self.tasks.contains(life.end())
    }

    /// Strips of about equal size.
    pub fn strips(&self, lengths: &[usize]) -> Vec<Strip> {
        let [batches, tokens, ..] = self.shape.at(lengths);
        let cut = |all: usize, most: usize, multiple| {
            let size = all.div_ceil(all.div_ceil(most)).next_multiple_of(multiple);
            (0..all)
                .step_by(size)
                .map(move |first| first..all.min(first + size))
        };
        let whole_batches = (self.most_rows / tokens).max(1);
        let strips = cut(batches, whole_batches, 1).flat_map(|batches| {
            cut(tokens, self.most_rows, self.tile_rows).map(move |tokens| Strip {
                batches: batches.clone(),
                tokens,
            })
        });
        strips.collect()
    }
}

pub(super) fn find(tasks: &[Task], lives: &Lives, kernels: &Kernels) -> Vec<Stripped> {
    let (profile, tile_rows) = (kernels.profile, kernels.gemm.tile[0]);
    let mut found: Vec<Stripped> = Vec::new();
    for (index, task) in tasks.iter().enumerate() {
        // Strips cost a little time, so a local no wider than its source takes them only if it must.
        let limit = match task.work {
            Work::Gemm(it) if it.weights.outputs > it.weights.inputs => profile.strip_bytes(),
            _ => profile.buffer_bytes(),
        };
        if task.output.maker().is_none() || task.rows() * task.row_bytes() <= limit {
            continue;
        }
        // It is best if the locals that are as wide stay inside too, but the tasks may not allow that.
        let shape = task.output.shape;
        let chosen = [shape.width(), usize::MAX].into_iter().find_map(|width| {
            let span = closed(tasks, lives, lives.span(index), width)?;
            let apart = found.partition_point(|earlier| earlier.tasks.end() < span.start());
            let span = found[apart..]
                .iter()
                .fold(span, |span, earlier| joined(&span, &earlier.tasks));
            can_strip(&tasks[span.clone()], &shape).then_some((span, apart))
        });
        let Some((span, apart)) = chosen else {
            continue;
        };
        let own = span
            .clone()
            .filter(|&maker| span.contains(lives.span(maker).end()));
        let own = own
            .map(|maker| &tasks[maker])
            .filter(|task| task.output.maker().is_some());
        let widest = own.map(Task::row_bytes).max().unwrap_or(1);
        found.truncate(apart);
        found.push(Stripped {
            tasks: span,
            shape,
            most_rows: (profile.strip_bytes() / (tile_rows * widest)).max(1) * tile_rows,
            tile_rows,
        });
    }
    found
}

fn joined(a: &RangeInclusive<usize>, b: &RangeInclusive<usize>) -> RangeInclusive<usize> {
    *a.start().min(b.start())..=*a.end().max(b.end())
}

/// Grows `span` until it holds the whole life of each local of `width` or more that it makes, and of all
/// panels that it touches, since a kernel cannot take a strip of those. Gives up if it grows too long.
fn closed(
    tasks: &[Task],
    lives: &Lives,
    mut span: RangeInclusive<usize>,
    width: usize,
) -> Option<RangeInclusive<usize>> {
    while span.end() - span.start() < MOST_TASKS {
        let held = span.clone().flat_map(|index| {
            let task = &tasks[index];
            let made = task.makes_panels() || task.output.shape.width() >= width;
            let read = match task.work {
                Work::Gemm(it) => it.panels.maker(),
                _ => None,
            };
            made.then_some(index).into_iter().chain(read)
        });
        let grown = held.fold(span.clone(), |grown, held| {
            joined(&grown, &lives.span(held))
        });
        if grown == span {
            return Some(span);
        }
        span = grown;
    }
    None
}

/// Whether each row depends only on the same row of what the tasks write. A task that makes a local
/// which broadcasts over the rows is done again for each strip.
fn can_strip(tasks: &[Task], shape: &Shape) -> bool {
    let is_by_row = |task: &Task| {
        let (own, repeats) = (task.output.shape, task.output.maker().is_some());
        !matches!(
            task.work,
            Work::Attention(_) | Work::Append(_) | Work::Groups(_)
        ) && (own.batches == shape.batches || (repeats && own.batches == 1))
            && (own.tokens == shape.tokens || (repeats && own.tokens == Size::ONE))
    };
    let disturbs = |writer: &Task, other: &Task| {
        let (written, mut tensors) = (writer.output, other.work.inputs());
        tensors.push(other.output);
        tensors
            .iter()
            .any(|tensor| *tensor != written && tensor.overlaps(&written))
            || (other.work.matrices().iter()).any(|matrix| written.overlaps_matrix(matrix))
    };
    tasks.len() <= MOST_TASKS
        && tasks.iter().all(is_by_row)
        && !tasks
            .iter()
            .any(|writer| tasks.iter().any(|other| disturbs(writer, other)))
}
