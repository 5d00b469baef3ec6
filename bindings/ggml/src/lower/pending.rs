//! The program that is being built, and where it has each of the graph's tensors.

use std::collections::HashMap;
use std::ptr;

use heterovdiff_device::Buffer;
use heterovdiff_device::program::{
    Builder, Element, Matrix, Op, Place, Shape, Size, Tensor, limits,
};

use super::operand::{CHANNELS, HEADS, Operand};
use super::rope::Tables;
use crate::ffi::Node;
use crate::runner::Runner;
use crate::storage::Storage;
use crate::{Error, Result};

/// The slot of what the host makes for one run. ggml's buffers come after it.
const CONSTANTS: usize = 0;

pub struct Pending<'g> {
    is_trial: bool,
    builder: Builder<'static>,
    /// The node that each operation is part of, and that which the next will be.
    origins: Vec<Node<'g>>,
    origin: Option<Node<'g>>,
    constants: Vec<u8>,
    /// What each slot after that is: a storage, or in a trial a root.
    owners: Vec<Owner<'g>>,
    buffers: Vec<Buffer>,
    lengths: Vec<usize>,
    /// The roots that are not in their memory.
    absent: HashMap<Node<'g>, Absent<'g>>,
    pub tables: Tables<'g>,
}

enum Owner<'g> {
    Storage(&'g Storage),
    Root(Node<'g>),
}

enum Absent<'g> {
    /// With the place that it would have.
    Local(Tensor, Operand<'g>),
    /// The host has made it. With its start among the constants, once an operation reads it.
    OnHost(Vec<u8>, Option<usize>),
}

impl<'g> Pending<'g> {
    pub fn new(is_trial: bool) -> Self {
        Self {
            is_trial,
            builder: Builder::new(),
            origins: Vec::new(),
            origin: None,
            constants: Vec::new(),
            owners: Vec::new(),
            buffers: Vec::new(),
            lengths: Vec::new(),
            absent: HashMap::new(),
            tables: Tables::default(),
        }
    }

    /// Makes errors in the next operations name `node`.
    pub const fn blame(&mut self, node: Node<'g>) {
        self.origin = Some(node);
    }

    /// Whether `operand` is a local, just as it is.
    pub fn is_local(&self, operand: Operand<'g>) -> bool {
        matches!(self.absent.get(&operand.root), Some(Absent::Local(_, place)) if *place == operand)
    }

    /// `operand` for an operation to read.
    pub fn read(&mut self, operand: Operand<'g>) -> Result<Tensor> {
        match self.absent.get_mut(&operand.root) {
            Some(Absent::Local(local, place)) if *place == operand => return Ok(*local),
            Some(Absent::Local(..)) => self.spill(operand.root)?,
            Some(Absent::OnHost(bytes, start)) => {
                let start = start.get_or_insert_with(|| append(&mut self.constants, bytes));
                return Ok(operand.tensor(CONSTANTS, *start));
            }
            None => {}
        }
        self.in_memory(operand)
    }

    /// Likewise, for rows of one head that may come cut into any number.
    pub fn read_rows(&mut self, rows: Operand<'g>) -> Result<Tensor> {
        match self.absent.get(&rows.root) {
            Some(Absent::Local(local, place)) if place.merged(CHANNELS, HEADS) == Some(rows) => {
                Ok(*local)
            }
            _ => self.read(rows),
        }
    }

    /// `operand` in the memory that ggml gave it.
    pub fn in_memory(&mut self, operand: Operand<'g>) -> Result<Tensor> {
        let root = operand.root;
        if self.is_trial {
            let known = (self.owners.iter())
                .position(|one| matches!(one, Owner::Root(one) if *one == root));
            let slot = known.unwrap_or_else(|| self.add_owner(Owner::Root(root)));
            return Ok(operand.tensor(CONSTANTS + 1 + slot, 0));
        }
        let storage = root.storage()?;
        Ok(operand.tensor(self.slot(storage, storage.plain()?), root.offset()))
    }

    /// The tiles of `weights`, which are in a buffer of tiles.
    pub fn matrix(&mut self, weights: Node<'g>) -> Result<Matrix> {
        let storage = weights.storage()?;
        let (buffer, mut matrix) = storage.matrix(weights)?;
        matrix.slot = self.slot(storage, &buffer);
        Ok(matrix)
    }

    /// A matrix among the constants, from its bytes.
    pub fn constant_matrix(&mut self, mut matrix: Matrix, tiles: &[u8]) -> Matrix {
        matrix.slot = CONSTANTS;
        matrix.at(append(&mut self.constants, tiles))
    }

    /// A tensor among the constants.
    pub fn constant(&mut self, shape: Shape, values: &[f32]) -> Tensor {
        let start = append(&mut self.constants, bytemuck::cast_slice(values));
        Tensor::new(CONSTANTS, Element::F32, shape).at(start)
    }

    /// Whether [`size`](Self::size) can take all these counts.
    pub fn has_room_for(&self, counts: impl Iterator<Item = usize>) -> bool {
        let new = counts.filter(|count| !self.lengths.contains(count));
        self.lengths.len() + new.count() <= limits::LENGTHS
    }

    /// A size that is `count` in this run, and may be another up to `most` in the next.
    pub fn size(&mut self, count: usize, most: usize) -> Size {
        let known = self.lengths.iter().position(|&length| length == count);
        let length = known.unwrap_or_else(|| {
            self.lengths.push(count);
            self.lengths.len() - 1
        });
        Size::variable(length, most)
    }

    /// Adds `op`, whose result has no place in the graph.
    pub fn local(&mut self, element: Element, op: impl Into<Op>) -> Tensor {
        self.origins.extend(self.origin);
        self.builder.local_as(element, op)
    }

    /// Adds `op`, whose result stays a local until something needs it in `place`.
    pub fn keep(&mut self, element: Element, op: Op, place: Operand<'g>) {
        let local = self.local(element, op);
        self.absent.insert(place.root, Absent::Local(local, place));
    }

    /// Takes `bytes` as the contents of `root`, which stay on the host until something needs them.
    pub fn keep_on_host(&mut self, root: Node<'g>, bytes: Vec<u8>) {
        self.absent.insert(root, Absent::OnHost(bytes, None));
    }

    /// What [`keep_on_host`](Self::keep_on_host) was given.
    pub fn on_host(&self, root: Node<'g>) -> Option<&[u8]> {
        match self.absent.get(&root)? {
            Absent::OnHost(bytes, _) => Some(bytes),
            Absent::Local(..) => None,
        }
    }

    /// Adds `op`, whose result goes to memory.
    pub fn store(&mut self, mut op: Op, place: Operand<'g>) -> Result<()> {
        let output = self.in_memory(place)?;
        // ggml may have given the result the memory of a source that was absorbed, or is read in place.
        let clashes =
            |input: Tensor| overlap(&input, &output) && !(op.is_row_operation() && input == output);
        if op.inputs().any(|(_, input)| clashes(input)) {
            op = Op::Copy(self.local(Element::F32, op));
        }
        if op != Op::Copy(output) {
            self.write(op, output);
        }
        Ok(())
    }

    /// Adds `op` as it is.
    pub fn write(&mut self, op: Op, output: Tensor) {
        self.origins.extend(self.origin);
        self.builder.write(op, output);
    }

    /// Whether every device would take the program.
    pub fn check(&self) -> Result<()> {
        Ok(self.builder.program().map(drop)?)
    }

    /// Runs the program, and puts the roots that are `still_needed` in their memory.
    pub fn run(
        mut self,
        runner: &mut Runner,
        still_needed: impl Fn(Node<'g>) -> bool,
    ) -> Result<()> {
        self.absent.retain(|&root, _| still_needed(root));
        let mut locals: Vec<_> = (self.absent.iter())
            .filter_map(|(&root, absent)| match absent {
                Absent::Local(
                    Tensor {
                        place: Place::Local(number),
                        ..
                    },
                    _,
                ) => Some((*number, root)),
                _ => None,
            })
            .collect();
        // In a fixed order, so that the next graph makes the same program.
        locals.sort_unstable_by_key(|&(number, _)| number);
        locals
            .into_iter()
            .try_for_each(|(_, root)| self.spill(root))?;

        if !self.origins.is_empty() {
            let program = self.builder.program().map_err(Into::into);
            let run = |program| runner.run(program, &self.constants, &self.buffers, &self.lengths);
            program.and_then(run).map_err(|error| match &error {
                heterovdiff_device::Error::Program(cause) => {
                    Error::of(&self.origins[cause.operation].name(), error)
                }
                _ => error.into(),
            })?;
        }
        for (root, absent) in self.absent {
            if let Absent::OnHost(bytes, _) = absent {
                root.storage()?.write(root, 0, &bytes)?;
            }
        }
        Ok(())
    }

    /// Copies a local to its memory, which ggml keeps free until its last reader has run.
    fn spill(&mut self, root: Node<'g>) -> Result<()> {
        match self.absent.remove(&root) {
            Some(Absent::Local(local, place)) => self.store(Op::Copy(local), place),
            _ => Ok(()),
        }
    }

    fn slot(&mut self, storage: &'g Storage, buffer: &Buffer) -> usize {
        let is_it = |one: &Owner<'_>| matches!(one, Owner::Storage(one) if ptr::eq(*one, storage));
        let known = self.owners.iter().position(is_it);
        CONSTANTS
            + 1
            + known.unwrap_or_else(|| {
                self.buffers.push(buffer.clone());
                self.add_owner(Owner::Storage(storage))
            })
    }

    fn add_owner(&mut self, owner: Owner<'g>) -> usize {
        self.owners.push(owner);
        self.owners.len() - 1
    }
}

/// Returns where `bytes` start.
fn append(constants: &mut Vec<u8>, bytes: &[u8]) -> usize {
    let start = constants.len().next_multiple_of(Matrix::ALIGN);
    constants.resize(start, 0);
    constants.extend_from_slice(bytes);
    start
}

fn overlap(a: &Tensor, b: &Tensor) -> bool {
    let [first, second] = [a, b].map(|tensor| tensor.bytes(&[]));
    a.place == b.place && first.start < second.end && second.start < first.end
}
