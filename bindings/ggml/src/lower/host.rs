//! What the host does itself: it reads small inputs, and does the work that no program can.

use heterovdiff_device::program::Element;

use super::Lowering;
use crate::ffi::Node;
use crate::{Result, require};

impl<'g> Lowering<'g, '_> {
    /// The bytes of `node`, from its first to its last, as the node in hand would find them.
    pub(super) fn contents(&mut self, node: Node<'g>) -> Result<Vec<u8>> {
        if let Some(bytes) = self.pending.on_host(node) {
            return Ok(bytes.to_vec());
        }
        if !self.uses.is_constant(node) {
            self.flush()?;
        }
        let mut bytes = vec![0; node.bytes()];
        node.storage()?.read(node, 0, &mut bytes)?;
        Ok(bytes)
    }

    /// The values of a vector of `I32` or `I64`.
    pub(super) fn integers(&mut self, node: Node<'g>) -> Result<Vec<i64>> {
        if let Some(known) = self.indices.get(&node) {
            return Ok(known.clone());
        }
        let bytes = self.contents(node)?;
        let value =
            |entry: usize| match &bytes[entry * node.steps()[0]..][..node.kind().block_bytes()] {
                &[a, b, c, d] => i32::from_ne_bytes([a, b, c, d]).into(),
                wide => bytemuck::pod_read_unaligned(wide),
            };
        let values: Vec<_> = (0..node.count()).map(value).collect();
        if self.uses.is_constant(node) {
            self.indices.insert(node, values.clone());
        }
        Ok(values)
    }

    /// Casts a contiguous input of the graph, with no need to wait for what is pending.
    pub(super) fn cast_input(&mut self, node: Node<'g>, source: Node<'g>) -> Result<()> {
        require(source.kind().element().is_some())?;
        if self.is_trial() {
            return Ok(());
        }
        let bytes = node
            .kind()
            .encode(&source.kind().decode(&self.contents(source)?)?)?;
        if !self.uses.needs_memory(node) {
            self.pending.keep_on_host(node, bytes);
            return Ok(());
        }
        // Pending operations may use its memory for other tensors.
        self.flush()?;
        node.storage()?.write(node, 0, &bytes)
    }

    /// A copy to a quantised type, as when llama.cpp shifts a quantised cache.
    pub(super) fn quantise(&mut self, node: Node<'g>, source: Node<'g>) -> Result<()> {
        // Narrower values often fall on ties, which ggml's conversions do not all round alike.
        require(node.sizes() == source.sizes() && source.kind().element() == Some(Element::F32))?;
        require(has_plain_rows(node) && has_plain_rows(source))?;
        if self.is_trial() {
            return Ok(());
        }
        scatter(
            &self.gather(source, &all_rows(source))?,
            node,
            &all_rows(node),
        )
    }

    /// Taken only in place, where the CPU would otherwise write to our memory.
    pub(super) fn clamp(&mut self, node: Node<'g>, least: f32, most: f32) -> Result<()> {
        require(node.is_view() && has_plain_rows(node) && least <= most)?;
        if self.is_trial() {
            return Ok(());
        }
        let rows = all_rows(node);
        let values = self.gather(node, &rows)?.into_iter();
        let clamped: Vec<_> = values.map(|value| value.clamp(least, most)).collect();
        scatter(&clamped, node, &rows)
    }

    /// The values of the rows that start at these bytes of `source`, once all that is pending has run.
    pub(super) fn gather(&mut self, source: Node<'g>, starts: &[usize]) -> Result<Vec<f32>> {
        self.flush()?;
        let bytes = &source.storage()?.plain()?.read()?[source.offset()..];
        let row = |&start: &usize| &bytes[start..][..source.row_bytes()];
        source
            .kind()
            .decode(&starts.iter().map(row).collect::<Vec<_>>().concat())
    }
}

/// Makes `values` the rows that start at these bytes of `target`. Nothing may be pending.
pub fn scatter(values: &[f32], target: Node<'_>, starts: &[usize]) -> Result<()> {
    let rows = target.kind().encode(values)?;
    let bytes = &mut target.storage()?.plain()?.write()?[target.offset()..];
    for (row, &start) in rows.chunks(target.row_bytes()).zip(starts) {
        bytes[start..][..row.len()].copy_from_slice(row);
    }
    Ok(())
}

/// Whether [`Lowering::gather`] and [`scatter`] take it.
pub fn has_plain_rows(node: Node<'_>) -> bool {
    node.kind().is_convertible() && node.steps()[0] == node.kind().block_bytes()
}

/// The byte at which each row of `node` starts.
pub fn all_rows(node: Node<'_>) -> Vec<usize> {
    let (sizes, steps) = (node.sizes(), node.steps());
    let outer = |inner: Vec<usize>, axis: usize| {
        let starts = (0..sizes[axis]).map(|index| index * steps[axis]);
        starts
            .flat_map(|start| inner.iter().map(move |row| start + row))
            .collect()
    };
    (1..4).fold(vec![0], outer)
}
