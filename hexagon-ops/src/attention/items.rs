//! The order of attention's work.

use core::ops::Range;

use super::heads::Heads;

/// One chunk of keys against one *group* of query tiles. It has no rows while the pipeline fills or
/// drains.
#[derive(Clone, Default)]
pub(super) struct Item {
    pub(super) key_head: usize,
    /// Query tiles, counted through the heads that share the key head.
    pub(super) rows: Range<usize>,
    /// Counts the groups of the whole call.
    pub(super) group: usize,
    pub(super) chunk: usize,
    pub(super) is_last: bool,
    /// The key tiles to fetch: those of the chunk for its first item, and none for its second.
    pub(super) fetch: Range<usize>,
}

impl Item {
    /// Every item of `key_heads`, which each have `tiles` query tiles. A group has at most `most` times
    /// `unit` of them, and only a head's last is no multiple of `unit`.
    ///
    /// Groups come in pairs, which take turns on each chunk. So two items in a row never share a
    /// query tile, whose next scores need the reference that the softmax of its last ones finds.
    pub(super) fn all(
        heads: &Heads,
        key_heads: Range<usize>,
        tiles: usize,
        [most, unit]: [usize; 2],
    ) -> impl Iterator<Item = Self> {
        let units = tiles.div_ceil(unit);
        let pairs = units.div_ceil(2 * most);
        let (size, longer) = (units / (2 * pairs), units % (2 * pairs));
        let edge = move |group: usize| tiles.min(unit * (group * size + group.min(longer)));
        let pair = move |key_head: usize, pair: usize| {
            let rows = edge(2 * pair)..edge(2 * pair + 2);
            let latest = rows.map(|row| heads.query_tile(row)).max().unwrap_or(0);
            let chunks = heads.chunks(latest).max(1);
            (0..2 * chunks).map(move |turn| {
                let (chunk, group) = (turn / 2, 2 * pair + turn % 2);
                Self {
                    key_head,
                    rows: edge(group)..edge(group + 1),
                    group: 2 * pairs * key_head + group,
                    chunk,
                    is_last: chunk + 1 == chunks,
                    fetch: match turn % 2 {
                        0 => heads.visible(chunk, latest),
                        _ => 0..0,
                    },
                }
            })
        };
        key_heads.flat_map(move |head| (0..pairs).flat_map(move |at| pair(head, at)))
    }

    /// This item if it is its group's first, and otherwise one with no rows.
    pub(super) fn if_first(&self) -> Self {
        self.only_if(self.chunk == 0)
    }

    /// This item if it is its group's last, and otherwise one with no rows.
    pub(super) fn if_last(&self) -> Self {
        self.only_if(self.is_last)
    }

    fn only_if(&self, condition: bool) -> Self {
        match condition {
            true => self.clone(),
            false => Self::default(),
        }
    }

    /// The key tiles that the item's `row`th query tile sees.
    pub(super) fn visible(&self, heads: &Heads, row: usize) -> Range<usize> {
        heads.visible(self.chunk, self.rows.start + row)
    }
}
