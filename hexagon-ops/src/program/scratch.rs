//! Places the locals in the scratch.
//!
//! Kernel by kernel, each result takes the first gap between the locals that are still to be read.
//! Attention, an unpool and a residual add write over an operand that nothing reads afterwards. Kernels that
//! run in [`Bands`] count as one here: all that they use is alive together, and they share one room.

use heterovdiff_layout::program::{Op, Operation, Program, Tensor};

use super::bands::Bands;
use super::fuse::{Epilogue, FusedGemm, Kernel};
use super::locals::{Locals, Note};
use super::memory::Span;
use super::stored::Stored;
use super::{attention, gemm, groups};

/// The end of the list of live locals.
const END: u32 = u32::MAX;

/// What a kernel keeps in the scratch only while it runs, in parts that it names itself.
pub(super) type Room = [Span; 4];

/// Gives each local and each kernel's room a place, and returns the tiles that all of them span.
pub(super) fn place(program: Program<'_>, notes: &mut [Note]) -> usize {
    let mut live = Live {
        notes,
        first: END,
        tiles: 0,
    };
    let (mut first, mut bands, mut room) = (0, None::<Bands>, 0);
    loop {
        let locals = Locals {
            program,
            notes: live.notes,
        };
        let Some((kernel, count)) = Kernel::at(locals, first) else {
            return live.tiles as usize;
        };
        bands = bands.or_else(|| Bands::at(locals, &kernel, first));
        let together = bands
            .as_ref()
            .map_or(first..first + count, |bands| bands.operations.clone());
        room = room.max(room_tiles(locals, &kernel).into_iter().sum::<usize>());
        let reused = overwritten(locals, &kernel, first + count - 1);
        let sized = |tensor: &Tensor| {
            let whole = Stored::of(locals, tensor, &[]);
            let inner = bands.as_ref().filter(|bands| bands.is_inner(tensor));
            let held = inner.map_or(whole, |bands| whole.rows(0..bands.rows));
            Some((tensor.maker()?, held.tiles()))
        };
        let results = results(&kernel).map(|result| result.and_then(sized));

        live.retain(|number, note| {
            note.last_reader as usize >= together.start && Some(number) != reused
        });
        // The operand's place stays the first result's, so it is inserted before any gap is sought.
        let mut place = reused.map(|operand| live.notes[operand].start);
        for (number, tiles) in results.into_iter().flatten() {
            let start = place.take().unwrap_or_else(|| live.gap(tiles as u32));
            live.insert(number, start, tiles as u32);
        }
        first += count;
        if first == together.end {
            live.notes[together.start].room = live.gap(room as u32);
            (bands, room) = (None, 0);
        }
    }
}

/// The room of a kernel. `first` is its first operation, or that of the [`Bands`] that it is in.
pub(super) fn room(locals: Locals<'_>, kernel: &Kernel, first: usize) -> Room {
    let mut end = locals.notes[first].room as usize;
    room_tiles(locals, kernel).map(|tiles| {
        end += tiles;
        Span::scratch(end - tiles, tiles)
    })
}

fn room_tiles(locals: Locals<'_>, kernel: &Kernel) -> [usize; 4] {
    match kernel {
        Kernel::Gemm(fused) => gemm::room_tiles(locals, fused),
        Kernel::Attention(op, output) => attention::room_tiles(locals, op, output),
        Kernel::Append(input, output) => attention::append_room_tiles(locals, input, output),
        Kernel::Groups(operation) => groups::room_tiles(locals, operation),
        Kernel::Norm(..) | Kernel::Rows(_) => [0; 4],
    }
}

fn results(kernel: &Kernel) -> [Option<&Tensor>; 2] {
    match kernel {
        Kernel::Gemm(FusedGemm {
            epilogue: Epilogue::Residual { norm, .. },
            output,
            ..
        }) => [Some(output), norm.as_ref().map(|(_, output)| output)],
        Kernel::Gemm(FusedGemm { output, .. })
        | Kernel::Attention(_, output)
        | Kernel::Append(_, output)
        | Kernel::Norm(_, output) => [Some(output), None],
        Kernel::Groups(operation) | Kernel::Rows(operation) => [Some(&operation.output), None],
    }
}

/// The local whose place the first result takes. `last` is the kernel's last operation.
fn overwritten(locals: Locals<'_>, kernel: &Kernel, last: usize) -> Option<usize> {
    let operand = match kernel {
        Kernel::Attention(op, output)
            if locals.is_tiled(&op.queries)
                && locals.is_tiled(output)
                && ![op.keys, op.values].contains(&op.queries)
                && op.lists.is_none_or(|(_, lists)| lists != op.queries) =>
        {
            &op.queries
        }
        Kernel::Groups(Operation {
            op: Op::Unpool(op),
            output,
            ..
        }) if locals.is_tiled(&op.input)
            && locals.is_tiled(output)
            && ![op.gate, op.pooled].contains(&op.input) =>
        {
            &op.input
        }
        Kernel::Gemm(FusedGemm {
            epilogue: Epilogue::Residual { addend, .. },
            output,
            ..
        }) if output.maker().is_some() => addend,
        _ => return None,
    };
    operand
        .maker()
        .filter(|&maker| locals.notes[maker].last_reader as usize <= last)
}

/// The locals that hold a place, as a list through their notes, in the order of their places.
struct Live<'a> {
    notes: &'a mut [Note],
    first: u32,
    /// The end of all places so far. It saturates, and no scratch is that large.
    tiles: u32,
}

impl Live<'_> {
    /// The link after `previous`, which is a local or the list's head.
    fn link(&mut self, previous: Option<usize>) -> &mut u32 {
        match previous {
            Some(number) => &mut self.notes[number].next,
            None => &mut self.first,
        }
    }

    fn after(&mut self, previous: Option<usize>) -> Option<(usize, Note)> {
        let next = *self.link(previous) as usize;
        self.notes.get(next).map(|&note| (next, note))
    }

    fn retain(&mut self, keep: impl Fn(usize, &Note) -> bool) {
        let mut previous = None;
        while let Some((number, note)) = self.after(previous) {
            if keep(number, &note) {
                previous = Some(number);
            } else {
                *self.link(previous) = note.next;
            }
        }
    }

    /// The first place with `tiles` free.
    fn gap(&mut self, tiles: u32) -> u32 {
        let (mut previous, mut start) = (None, 0);
        while let Some((number, note)) = self.after(previous)
            && note.start - start < tiles
        {
            (previous, start) = (Some(number), note.start.saturating_add(note.tiles));
        }
        self.tiles = self.tiles.max(start.saturating_add(tiles));
        start
    }

    fn insert(&mut self, number: usize, start: u32, tiles: u32) {
        let mut previous = None;
        while let Some((other, note)) = self.after(previous)
            && note.start < start
        {
            previous = Some(other);
        }
        let next = core::mem::replace(self.link(previous), number as u32);
        let note = &mut self.notes[number];
        (note.start, note.tiles, note.next) = (start, tiles, next);
    }
}
