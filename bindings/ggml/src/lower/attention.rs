//! `FLASH_ATTN_EXT`.

use heterovdiff_device::program::{Attention, Element};

use super::Lowering;
use super::operand::{Operand, TOKENS};
use crate::ffi::Node;
use crate::{Result, require};

/// Minus infinity in FP16.
const HIDDEN: [u8; 2] = 0xfc00_u16.to_ne_bytes();

impl<'g> Lowering<'g, '_> {
    pub(super) fn attention(&mut self, node: Node<'g>, scale: f32) -> Result<()> {
        let ([queries, keys, values], mask) = (node.sources()?, node.source(3));
        // Any further source, such as learned sinks, is a form that programs lack.
        require(node.all_sources().count() == 3 + usize::from(mask.is_some()))?;
        let tokens = queries.sizes()[1];
        let causal_keys = match mask {
            Some(mask) => self.causal_keys(mask, tokens)?,
            None => None,
        };
        if !self.pending.has_room_for(causal_keys.into_iter()) {
            self.flush()?;
        }

        let mut read = |node| self.pending.read(Operand::head_major(node)?);
        let mut attention =
            Attention::new(read(queries)?, read(keys)?, read(values)?).with_scale(scale);
        let [keys, values] = [&mut attention.keys, &mut attention.values];
        let most = keys.shape.tokens.most();
        let can_shorten = [&keys, &values]
            .iter()
            .all(|one| one.place.slot().is_some());
        match (causal_keys, mask) {
            (Some(count), _) if can_shorten => {
                // llama.cpp pads the keys, so that their largest count seldom changes.
                let size = self.pending.size(count, most);
                (keys.shape.tokens, values.shape.tokens, attention.causal) = (size, size, true);
            }
            (Some(count), _) if count == most => attention.causal = true,
            (_, Some(mask)) => {
                let rows = Operand::head_major(mask)?.slice(TOKENS, 0..tokens);
                attention.mask = Some(self.pending.read(rows)?);
            }
            (_, None) => {}
        }
        self.emit(attention, Operand::of(node)?)
    }

    /// The keys that the last of so many queries sees, if `mask` is causal and the host can see that.
    /// Causal attention skips the keys that a mask would only hide.
    fn causal_keys(&mut self, mask: Node<'g>, tokens: usize) -> Result<Option<usize>> {
        let is_on_host = self.pending.on_host(mask).is_some() || self.uses.is_constant(mask);
        let is_plain = mask.sizes()[1..] == [tokens, 1, 1]
            && mask.kind().element() == Some(Element::F16)
            && mask.is_contiguous();
        if let Some(&known) = self.masks.get(&mask) {
            return Ok(known.filter(|_| is_plain));
        }
        if self.is_trial() || !is_on_host || !is_plain {
            return Ok(None);
        }
        let found = causal_keys(&self.contents(mask)?, mask.sizes()[0]);
        self.masks.insert(mask, found);
        Ok(found)
    }
}

/// `mask` has rows of so many `keys`, in FP16.
fn causal_keys(mask: &[u8], keys: usize) -> Option<usize> {
    let rows = mask.as_chunks::<2>().0.chunks(keys);
    let first = rows
        .clone()
        .next()?
        .iter()
        .position(|&value| value != [0; 2])
        .unwrap_or(keys);
    let last = first + rows.len() - 1;
    // Every row is a window on this one, which lets whole rows be compared at once.
    let pattern = [vec![[0; 2]; keys], vec![HIDDEN; keys]].concat();
    let shows = |(row, seen): (&[[u8; 2]], usize)| *row == pattern[keys - seen..][..keys];
    (first > 0 && last <= keys && rows.zip(first..).all(shows)).then_some(last)
}
