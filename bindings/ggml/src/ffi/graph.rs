//! A safe view of the nodes that ggml hands over to be computed.

use std::collections::HashMap;
use std::slice;

use super::Node;
use super::sys::{ggml_bitset_t, ggml_cgraph, ggml_tensor};

/// A whole graph, or one of the *splits* that ggml's scheduler cuts it into.
pub struct Graph<'g> {
    pub nodes: Vec<Node<'g>>,
    use_counts: HashMap<*const ggml_tensor, usize>,
}

impl<'g> Graph<'g> {
    /// # Safety
    /// As for [`Node::new`], of the graph and all its nodes.
    pub(super) unsafe fn new(graph: &'g ggml_cgraph) -> Self {
        let table = &graph.visited_hash_set;
        let bits = ggml_bitset_t::BITS as usize;
        let mut use_counts = HashMap::new();
        if !graph.use_counts.is_null() && table.size > 0 {
            // SAFETY: the table has a bit for each place.
            let used = unsafe { slice::from_raw_parts(table.used, table.size.div_ceil(bits)) };
            for place in (0..table.size).filter(|at| used[at / bits] >> (at % bits) & 1 != 0) {
                // SAFETY: a place whose bit is set has a key and a count. The key is not followed.
                let (key, count) =
                    unsafe { (*table.keys.add(place), *graph.use_counts.add(place)) };
                use_counts.insert(key.cast_const(), count as usize);
            }
        }
        // SAFETY: the graph has so many nodes, and the caller vouches for them.
        let node = |number| unsafe { Node::new(*graph.nodes.add(number)) };
        let nodes = (0..graph.n_nodes as usize).map(node).collect();
        Self { nodes, use_counts }
    }

    /// How often `node` is a source in the whole graph, other splits included, if ggml has counted.
    pub fn use_count(&self, node: Node<'g>) -> Option<usize> {
        self.use_counts.get(&node.as_ptr()).copied()
    }
}
