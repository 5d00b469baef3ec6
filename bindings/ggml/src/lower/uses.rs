//! Who reads each result of a graph. Views count as their roots.

use std::collections::{HashMap, HashSet};

use heterovdiff_device::program::Element;

use super::has_work;
use crate::ffi::{Graph, Node, Task};

/// The default knows no node, so all is in memory.
#[derive(Default)]
pub struct Uses<'g> {
    /// The nodes that have work, in order.
    steps: Vec<Node<'g>>,
    /// The roots that these write.
    written: HashSet<Node<'g>>,
    /// The steps that read each root which need not be in memory.
    readers: HashMap<Node<'g>, Vec<usize>>,
}

/// Whether a result already has an error like FP16's, and so loses little by being kept in it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Rounding {
    None,
    Rows,
    /// It is also cut into heads, so it is no residual stream, whose values can pass FP16's range.
    Heads,
}

impl<'g> Uses<'g> {
    pub fn of(graph: &Graph<'g>) -> Self {
        let wanted = graph.nodes.iter().copied();
        let steps: Vec<_> = wanted
            .filter(|&node| node.is_wanted() && has_work(node))
            .collect();
        let written: HashSet<_> = steps.iter().map(|node| node.root()).collect();

        let mut readers = HashMap::<_, Vec<_>>::new();
        for (step, &node) in steps.iter().enumerate() {
            // A cast lists itself among its sources.
            for source in node.all_sources().filter(|&source| source != node) {
                readers.entry(source.root()).or_default().push(step);
            }
        }
        let mut counts = HashMap::<_, usize>::new();
        for source in graph.nodes.iter().flat_map(|node| node.all_sources()) {
            *counts.entry(source).or_default() += 1;
        }
        for &node in &graph.nodes {
            let count = counts.get(&node).copied();
            let is_read_elsewhere =
                node.is_output() || count.is_none() || graph.use_count(node) != count;
            let is_in_place = node.is_view() && node.task() != Task::View;
            if is_read_elsewhere || is_in_place || node.count() != node.root().count() {
                readers.remove(&node.root());
            }
        }
        // A callback ends the graph at a node, and may read its sources, as `llama-imatrix` does.
        for source in graph
            .nodes
            .last()
            .into_iter()
            .flat_map(|node| node.all_sources())
        {
            readers.remove(&source.root());
        }
        Self {
            steps,
            written,
            readers,
        }
    }

    pub fn step(&self, step: usize) -> Option<Node<'g>> {
        self.steps.get(step).copied()
    }

    /// Whether no node writes it, so that it can be read before any has run.
    pub fn is_constant(&self, node: Node<'g>) -> bool {
        !self.written.contains(&node.root())
    }

    /// Whether it is read outside the graph or in parts, or is changed in place.
    pub fn needs_memory(&self, root: Node<'g>) -> bool {
        !self.readers.contains_key(&root)
    }

    /// Whether `step` or a later one reads a root that needs no memory.
    pub fn is_read_from(&self, root: Node<'g>, step: usize) -> bool {
        self.readers[&root].iter().any(|&reader| reader >= step)
    }

    pub fn is_read_only_by(&self, node: Node<'g>, reader: Node<'g>) -> bool {
        self.readers(node).eq([reader])
    }

    /// `root` as its first reader sees it, if it needs no memory.
    pub fn first_view(&self, root: Node<'g>) -> Option<Node<'g>> {
        let reader = self.readers(root).next()?;
        reader.all_sources().find(|source| source.root() == root)
    }

    /// Whether every way on from `root` leads through FP16 anyway.
    pub fn is_read_as_half(&self, root: Node<'g>, rounding: Rounding) -> bool {
        let suits = |reader: Node<'g>| match reader.task() {
            Task::Gemm { .. } | Task::Attention { .. } => true,
            Task::SetRows => reader.kind().element() == Some(Element::F16),
            _ if rounding == Rounding::None => false,
            Task::Activate(_) | Task::Gate { .. } => true,
            Task::Rope(_) => self.is_read_as_half(reader, rounding),
            Task::Norm { .. } | Task::Multiply => {
                rounding == Rounding::Heads && self.is_read_as_half(reader, rounding)
            }
            _ => false,
        };
        !self.needs_memory(root) && self.readers(root).all(suits)
    }

    fn readers(&self, root: Node<'g>) -> impl Iterator<Item = Node<'g>> {
        let steps = self.readers.get(&root).into_iter().flatten();
        steps.map(|&step| self.steps[step])
    }
}
