//! Who reads each local, and so in which order its values are kept.

use bytemuck::{Pod, Zeroable};
use heterovdiff_layout::program::{Element, Op, Operation, Pairing, Place, Program, Tensor};

use super::gemm::is_one_product;
use crate::rows::{Function, Order};
use crate::tiled::SIDE;

/// What the plan knows of one operation, and of its result if that is a local.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Note {
    /// How often the result is an operand.
    pub(super) reads: u32,
    /// The last operation that reads it, or else its own.
    pub(super) last_reader: u32,
    /// The bits of the orders that suit its writer and all its readers.
    orders: u32,
    /// Where it lies in the scratch, in tiles.
    pub(super) start: u32,
    pub(super) tiles: u32,
    /// While planning: the live local that lies next after it.
    pub(super) next: u32,
    /// Where the kernel that starts here may keep what it needs only while it runs.
    pub(super) room: u32,
}

const TILED: u32 = 1;
const TRANSPOSED: u32 = 2;

/// Fills in all but the places in the scratch.
pub(super) fn trace(program: Program<'_>, notes: &mut [Note]) {
    for (number, operation) in program.operations().enumerate() {
        notes[number] = Note {
            last_reader: number as u32,
            orders: written_orders(&operation),
            ..Note::default()
        };
        for (_, input) in operation.op.inputs() {
            if let Some(maker) = input.maker() {
                let note = &mut notes[maker];
                (note.reads, note.last_reader) = (note.reads + 1, number as u32);
                note.orders &= read_orders(&operation, &input);
            }
        }
    }
}

/// Tiles hold FP16, and a head or a batch cannot start inside one.
fn written_orders(operation: &Operation) -> u32 {
    let Tensor { element, shape, .. } = operation.output;
    let whole_heads = shape.heads == 1 || shape.channels.most().is_multiple_of(SIDE);
    match operation.op {
        _ if element != Element::F16 || shape.batches > 1 || !whole_heads => 0,
        Op::Gemm(op) if is_one_product(&op) => TILED | TRANSPOSED,
        _ if splits_tiles(operation) => 0,
        _ => TILED,
    }
}

fn read_orders(operation: &Operation, input: &Tensor) -> u32 {
    let broadcasts = operation.op.is_row_operation() && input.shape != operation.output.shape;
    match operation.op {
        Op::Attention(op) if op.mask == Some(*input) => 0,
        Op::Attention(op) if op.lists.is_some_and(|(_, lists)| lists == *input) => {
            TILED * u32::from(input.shape.tokens.most() > 1)
        }
        Op::Attention(op) if ![op.queries, op.keys].contains(input) => TILED | TRANSPOSED,
        Op::Pool(_) => TILED | TRANSPOSED,
        _ if broadcasts || splits_tiles(operation) => 0,
        _ => TILED,
    }
}

/// Whether it is RoPE on heads whose second half starts inside a tile.
fn splits_tiles(operation: &Operation) -> bool {
    let parts =
        |pairing: Pairing| Function::Rope(pairing).parts(operation.output.shape.channels.most());
    matches!(operation.op, Op::Rope(op) if parts(op.pairing) > 1)
}

/// A program, with a note on each operation.
#[derive(Clone, Copy)]
pub(super) struct Locals<'a> {
    pub(super) program: Program<'a>,
    pub(super) notes: &'a [Note],
}

impl Locals<'_> {
    /// The note on `tensor`, if it is a local.
    pub(super) fn note(&self, tensor: &Tensor) -> Option<&Note> {
        self.notes.get(tensor.maker()?)
    }

    pub(super) fn order(&self, tensor: &Tensor) -> Order {
        let orders = self.note(tensor).map_or(0, |note| note.orders);
        match tensor.place {
            Place::KeyCache(_) => Order::Tiled,
            Place::ValueCache(_) => Order::Transposed,
            _ if orders & TRANSPOSED != 0 => Order::Transposed,
            _ if orders & TILED != 0 => Order::Tiled,
            _ => Order::Plain,
        }
    }

    pub(super) fn is_tiled(&self, tensor: &Tensor) -> bool {
        self.order(tensor) == Order::Tiled
    }
}
