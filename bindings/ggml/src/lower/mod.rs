//! Turns a ggml graph into programs.
//!
//! Nodes are taken in ggml's order, so its reuse of memory stays valid. A result that only later
//! nodes read becomes a local, which the device may fuse away, and goes to its memory only if a
//! reader needs it in another shape. What programs cannot take from a tensor is read from the graph's
//! inputs beforehand: RoPE's positions, the rows of the cache to write, and whether a mask is causal.
//!
//! A graph is then one program, with the same bytes from token to token. Only a node that runs on the
//! host ends the program so far and starts another.

mod attention;
mod gemm;
mod host;
mod indexed;
mod operand;
mod pending;
mod rope;
mod rows;
mod uses;

use std::collections::HashMap;
use std::mem;

use heterovdiff_device::program::{Element, Op};

use self::operand::Operand;
use self::pending::Pending;
use self::uses::{Rounding, Uses};
use crate::ffi::{Graph, Node, Task};
use crate::runner::Runner;
use crate::storage::Format;
use crate::{Error, Result, require};

/// Whether to ask for `node`. Only what passes a trial is claimed, so [`compute`] cannot disagree.
pub fn supports(node: Node<'_>) -> bool {
    let mut trial = Lowering::new(Uses::default(), None);
    let mut passes = || trial.node(node).is_ok() && trial.pending.check().is_ok();
    !has_work(node) || (!belongs_on_cpu(node) && passes())
}

/// Whether the graph around `node` would make it fail here.
fn belongs_on_cpu(node: Node<'_>) -> bool {
    // ggml's scheduler does not keep a node that works in place with the tensor that it changes.
    if node.is_view() {
        let root = node.root();
        return !root.is_placed() && (root.is_input() || !supports(root));
    }
    // Masks and biases of logits come from the CPU, and hold minus infinity, which devices refuse.
    let is_foreign = |root: Node<'_>| root.is_input() || root.task() == Task::Unknown;
    node.task() == Task::Add && node.source(1).map(Node::root).is_some_and(is_foreign)
}

/// Computes all nodes of `graph`.
pub fn compute(graph: &Graph<'_>, runner: &mut Runner) -> Result<()> {
    let mut lowering = Lowering::new(Uses::of(graph), Some(runner));
    while let Some(node) = lowering.uses.step(lowering.step) {
        lowering
            .node(node)
            .map_err(|cause| Error::of(&node.name(), cause))?;
        lowering.step += 1;
    }
    lowering.flush()
}

fn has_work(node: Node<'_>) -> bool {
    let is_empty = |node: Node<'_>| node.count() == 0;
    match node.task() {
        Task::Leaf | Task::View => false,
        Task::Unknown => true,
        Task::SetRows => !node.all_sources().any(is_empty),
        _ => !is_empty(node),
    }
}

struct Lowering<'g, 'r> {
    uses: Uses<'g>,
    /// The number of the node in hand, among those with work.
    step: usize,
    pending: Pending<'g>,
    /// `None` in a trial, where no tensor has memory or contents.
    runner: Option<&'r mut Runner>,
    /// For each mask that has been looked at, the keys that it shows if it is causal.
    masks: HashMap<Node<'g>, Option<usize>>,
    /// The indices that have been read. Every layer asks, and each read synchronises a DMA-BUF.
    indices: HashMap<Node<'g>, Vec<i64>>,
}

impl<'g, 'r> Lowering<'g, 'r> {
    fn new(uses: Uses<'g>, runner: Option<&'r mut Runner>) -> Self {
        Self {
            uses,
            step: 0,
            pending: Pending::new(runner.is_none()),
            runner,
            masks: HashMap::new(),
            indices: HashMap::new(),
        }
    }

    const fn is_trial(&self) -> bool {
        self.runner.is_none()
    }

    /// Each of these first does all that can [`flush`](Self::flush), and only then reads its operands.
    fn node(&mut self, node: Node<'g>) -> Result<()> {
        let task = node.task();
        let weights = usize::from(matches!(task, Task::Gemm { .. }));
        let mut others = node.all_sources().skip(weights).chain([node]);
        require(others.all(|one| one.format() != Some(Format::Tiles)))?;
        self.pending.blame(node);
        match task {
            Task::Add => self.binary(node, Op::Add),
            Task::Multiply => self.binary(node, Op::Multiply),
            Task::Scale { factor, bias } => self.scale(node, factor, bias),
            Task::Clamp { least, most } => self.clamp(node, least, most),
            Task::Copy => self.copy(node),
            Task::Norm { kind, eps } => self.norm(node, kind, eps),
            Task::Activate(function) => self.activate(node, function),
            Task::Gate { function, swapped } => self.gate(node, function, swapped),
            Task::Gemm { needs_f32 } => self.gemm(node, needs_f32),
            Task::Rope(rotation) => self.rope(node, &rotation),
            Task::GetRows => self.get_rows(node),
            Task::SetRows => self.set_rows(node),
            Task::Attention { scale } => self.attention(node, scale),
            Task::Leaf | Task::View | Task::Unknown => Err(Error::Unsupported),
        }
    }

    /// If the next node is a `task` of `node` and something else that `suits`, and nothing else reads
    /// `node`, takes it along. Returns that node and its other source.
    fn absorb(
        &mut self,
        node: Node<'g>,
        task: Task,
        suits: impl FnOnce(&Self, Node<'g>) -> bool,
    ) -> Option<(Node<'g>, Node<'g>)> {
        let next = self
            .uses
            .step(self.step + 1)
            .filter(|next| next.task() == task)?;
        let other = match next.sources().ok()? {
            [this, other] | [other, this] if this == node => other,
            _ => return None,
        };
        let is_whole = next.sizes() == node.sizes() && self.uses.is_read_only_by(node, next);
        (is_whole && suits(self, other)).then(|| {
            self.step += 1;
            (next, other)
        })
    }

    /// Adds `op`, which makes all of `output`.
    fn emit(&mut self, op: impl Into<Op>, output: Operand<'g>) -> Result<()> {
        let op = op.into();
        let is_rounded = matches!(op, Op::Gemm(_) | Op::Attention(_))
            || op.inputs().any(|(_, input)| input.element == Element::F16);
        let rounding = match output.heads() {
            _ if !is_rounded => Rounding::None,
            1 => Rounding::Rows,
            _ => Rounding::Heads,
        };
        let is_half =
            output.element == Element::F16 || self.uses.is_read_as_half(output.root, rounding);
        let element = if is_half { Element::F16 } else { Element::F32 };
        self.emit_as(element, op, output)
    }

    /// Likewise, in `element` if the result becomes a local.
    fn emit_as(&mut self, element: Element, op: Op, output: Operand<'g>) -> Result<()> {
        if self.uses.needs_memory(output.root) {
            return self.pending.store(op, output);
        }
        self.pending.keep(element, op, output);
        Ok(())
    }

    /// Runs what is pending. Afterwards all that this or a later node reads is in its memory.
    fn flush(&mut self) -> Result<()> {
        let Some(runner) = &mut self.runner else {
            return Ok(());
        };
        let pending = mem::replace(&mut self.pending, Pending::new(false));
        if let Some(node) = self.uses.step(self.step) {
            self.pending.blame(node);
        }
        pending.run(runner, |root| self.uses.is_read_from(root, self.step))
    }
}
