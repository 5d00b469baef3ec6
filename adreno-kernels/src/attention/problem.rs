//! One attention with its tensors, and the order of its kernels.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use super::operands::{Quantised, Summary};
use super::sparse::{Indexed, Lists};
use super::{Form, float, integer, part_channels};
use crate::plan::{Builder, Call, Slot};
use crate::source::Source;
use crate::strided::Strided;
use crate::tensor::View;
use crate::{Attention, Mixing, Traffic};

const REDONE: Slot = Slot::scratch("redone queries");

/// What is added to the scores of one batch.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Mask {
    /// With a channel for each key.
    pub values: Strided,
    /// The largest value that hides a key.
    pub hides: f32,
}

impl Mask {
    /// The mask of [`Attention::mask`].
    pub fn of_rows(view: View) -> Self {
        Self {
            values: Strided::of_rows(view, 1),
            hides: -1e30,
        }
    }
}

/// The sizes and options are those of `attention`, and the places are these.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Problem {
    pub attention: Attention,
    /// A head's channels that are not padding.
    pub channels: usize,
    pub q: View,
    pub k: View,
    pub v: View,
    pub mask: Option<Mask>,
    pub sparse: Option<Lists>,
    /// It may replace `q` if [`works_in_place`](super::works_in_place).
    pub output: View,
}

impl Builder {
    pub fn attend(&mut self, problem: &Problem) {
        if problem.attention.mixing == Mixing::Float {
            return Indexed::each_strip(self, problem, |builder, indexed| {
                float::plan(builder, problem, indexed, float::Queries::All);
            });
        }
        let form = Form::new(problem, &self.kernels);
        let mut summary = form.is_centred.then(|| Summary::plan(self, problem));
        // The redone queries need the operands as they were given, so their INT8 copies are kept small.
        let Problem { q, k, v, .. } = problem;
        let bytes: usize = [q, k, v].iter().map(|it| it.rows * it.width).sum();
        let turns = bytes.div_ceil(self.kernels.profile.attention_bytes());
        let (all, each) = (
            problem.attention.kv_heads,
            problem.attention.kv_heads.div_ceil(turns),
        );
        for first in (0..all).step_by(each) {
            let some = problem.of_key_heads(first..all.min(first + each));
            let operands = Quantised::plan(self, &some, summary);
            Indexed::each_strip(self, &some, |builder, indexed| {
                integer::plan(builder, &some, form, &operands, indexed);
                float::plan(builder, &some, indexed, float::Queries::Redone);
            });
            summary
                .iter_mut()
                .for_each(|it| it.first_quad += some.k.width / 4);
        }
    }
}

impl Problem {
    fn of_key_heads(&self, kv_heads: Range<usize>) -> Self {
        let mut attention = self.attention;
        let sharing = attention.heads / attention.kv_heads;
        let heads = kv_heads.start * sharing..kv_heads.end * sharing;
        (attention.heads, attention.kv_heads) = (heads.len(), kv_heads.len());
        let columns = |mut view: View, heads: &Range<usize>| {
            view.tensor.offset += heads.start * attention.head_dim;
            view.width = heads.len() * attention.head_dim;
            view
        };
        Self {
            attention,
            channels: self.channels,
            q: columns(self.q, &heads),
            k: columns(self.k, &kv_heads),
            v: columns(self.v, &kv_heads),
            output: columns(self.output, &heads),
            sparse: self.sparse.map(|lists| Lists {
                flags: lists.flags.part(2, heads.clone()),
                ..lists
            }),
            mask: self.mask.map(|mask| Mask {
                values: mask.values.part(2, heads),
                ..mask
            }),
        }
    }

    /// Work-groups that share a head's output channels.
    pub(super) const fn parts(&self) -> usize {
        self.attention.head_dim / part_channels(self.attention.head_dim)
    }

    /// The lists of queries to be redone.
    pub(super) const fn lists(&self) -> usize {
        self.attention.heads * self.parts()
    }

    /// Their buffer.
    pub(super) const fn redone(&self) -> (Slot, usize) {
        (REDONE, self.lists() * (1 + self.q.rows) * size_of::<u32>())
    }

    pub(super) fn last_key_bonus(&self) -> f32 {
        (self.attention.last_key_count as f32).log2()
    }

    /// The tiles of so many queries that each part of a head has in hand.
    pub(super) fn tiles(&self, indexed: Option<&Indexed>, tile: usize) -> usize {
        indexed.map_or(self.q.rows.div_ceil(tile), |it| it.tiles(tile).len())
    }

    /// [`Traffic::common`] for `bytes` of all the keys. Work-groups with lists are taken to share none.
    pub(super) fn key_traffic(&self, bytes: usize, groups: usize, sharing: usize) -> Traffic {
        match self.sparse {
            Some(lists) => Traffic::common(
                lists.share_of(bytes as u64, self.k.rows) as usize,
                groups,
                1,
            ),
            None => Traffic::common(bytes, groups, sharing),
        }
    }

    /// The useful operations of both products, for the queries in hand.
    pub(super) fn operations(&self, indexed: Option<&Indexed>) -> u64 {
        let (queries, keys) = (self.q.rows, self.k.rows);
        let pairs: usize = if self.attention.causal {
            (0..queries).map(|later| keys.saturating_sub(later)).sum()
        } else {
            queries * keys
        };
        let dense = 4 * pairs as u64 * self.q.width as u64;
        (self.sparse.zip(indexed)).map_or(dense, |(lists, indexed)| {
            indexed.share_of(lists.share_of(dense, keys))
        })
    }

    /// Bytes of the mask that all work-groups read between them.
    pub(super) fn mask_bytes(&self) -> usize {
        let each = self.mask.map_or(0, |mask| mask.values.element.bytes());
        self.lists() * self.q.rows * self.k.rows * each
    }

    /// A dispatch with its `PROBLEM_PARAMETERS`.
    pub(super) fn call<'a>(
        &self,
        builder: &'a mut Builder,
        source: Source,
        kernel: &'static str,
        groups: usize,
    ) -> Call<'a> {
        let (attention, mask) = (self.attention, self.mask);
        builder
            .call_in(source, kernel, groups)
            .words([
                self.q.rows,
                self.k.rows,
                attention.heads,
                attention.kv_heads,
            ])
            .float(attention.scale * LOG2_E)
            .optional(mask.map(|mask| (mask.values.slot, mask.values.end())))
            .words(mask.map_or([0; 5], |Mask { values, .. }| {
                let [_, query, head, key] = values.broadcasting();
                [values.element_code(), values.offset, query, head, key]
            }))
            .float(mask.map_or(0.0, |mask| mask.hides))
    }
}
