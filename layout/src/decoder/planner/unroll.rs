//! Unrolls a range of operations over the frames of a clip, for one band of rows.
//!
//! Frames go through depth first, so that only the caches outlive a frame. Each value is computed
//! on just the rows that the band depends on, which makes the band exact.

use alloc::collections::VecDeque;
use alloc::vec;
use alloc::vec::Vec;
use core::ops::{Range, RangeInclusive};

use super::arena::BankAllocator;
use crate::decoder::graph::Value;
use crate::decoder::{
    Activation, Attend, Buffer, Conv, Convolve, Format, Frames, Op, Prepare, Program, Step, Work,
};
use crate::tile;

/// One thing for the driver to do.
#[derive(Clone, Debug)]
pub(super) enum Action {
    /// What follows stems from this latent frame.
    Begin(usize),
    /// Write that latent frame here.
    Load(Buffer),
    Run(Step),
    /// Read these rows of this frame of the video.
    Emit {
        frame: usize,
        rows: Range<usize>,
        source: Buffer,
    },
}

/// What all the passes of a plan share.
pub(super) struct Unroller<'a> {
    pub program: &'a Program,
    pub format: Format,
    /// `[frames, height, width]` of the latent.
    pub latent: [usize; 3],
    pub weight_starts: Vec<usize>,
    pub arena: BankAllocator,
    pub actions: Vec<Action>,
}

impl Unroller<'_> {
    pub fn height(&self, value: usize) -> usize {
        self.latent[1] << self.program.values[value].doublings
    }

    fn width(&self, value: usize) -> usize {
        self.latent[2] << self.program.values[value].doublings
    }

    fn value_row(&self, value: usize) -> usize {
        (self.format).value_row(self.width(value), self.program.values[value].channels)
    }

    /// The bytes that the step which makes `rows` rows of `value` writes.
    fn room(&self, value: usize, rows: usize) -> usize {
        let values = match self.program.ops()[..value].last() {
            Some(Op::Attention(_)) => self.format.attention_room(),
            _ => 1,
        };
        values * rows * self.value_row(value)
    }

    fn operand_row(&self, op: usize, conv: &Conv) -> usize {
        self.format
            .operand_row(self.width(op + 1), conv.kernel.inputs)
    }

    /// Takes room for every frame of `value`.
    pub fn take_clip(&mut self, value: usize) -> Vec<Buffer> {
        let len = self.room(value, self.height(value));
        let frames = self.program.frames_of(value, self.latent[0]);
        (0..frames).map(|_| self.arena.take(len)).collect()
    }

    /// Schedules `ops` for `rows` of their last value. `kept` holds every frame of the value that
    /// lies between the whole-frame pass and the bands: the one writes it and the others read it.
    pub fn pass(&mut self, ops: Range<usize>, rows: Range<usize>, kept: &[Buffer]) {
        let mut pass = Pass::new(self, ops.clone(), rows, kept);
        for latent_frame in 0..pass.unroller.latent[0] {
            pass.unroller.actions.push(Action::Begin(latent_frame));
            if ops.start == 0 {
                let buffer = pass.create(0);
                pass.unroller.actions.push(Action::Load(buffer));
                pass.run_from(0);
                continue;
            }
            let end = pass.unroller.program.frames_of(ops.start, latent_frame + 1);
            for &buffer in &kept[pass.frames_seen[ops.start]..end] {
                pass.live[ops.start] = Live {
                    buffer,
                    first_row: 0,
                    owned: false,
                };
                pass.run_from(ops.start);
            }
        }
        for slot in pass.pools.into_iter().flat_map(|pool| pool.slots) {
            self.arena.release(slot);
        }
    }
}

/// The current frame of a value.
#[derive(Clone, Copy, Default)]
struct Live {
    buffer: Buffer,
    first_row: usize,
    /// Whether its last reader releases it.
    owned: bool,
}

/// Equal slots for the cached operands of convolutions with equal inputs. A frame stays in its slot
/// as it ages, so nothing is copied, and the convolutions share the one spare slot.
struct Pool {
    class: [usize; 3],
    slots: Vec<Buffer>,
    free: Vec<Buffer>,
}

struct Pass<'s, 'a> {
    unroller: &'s mut Unroller<'a>,
    ops: Range<usize>,
    kept: &'s [Buffer],
    /// The rows of each value that the band depends on.
    rows: Vec<Range<usize>>,
    live: Vec<Live>,
    /// How many frames of each value have been passed on.
    frames_seen: Vec<usize>,
    /// Each convolution's cached operands, oldest first.
    history: Vec<VecDeque<Buffer>>,
    /// The operand of a convolution without a cache, if it has room of its own.
    allocated_operands: Vec<Option<Buffer>>,
    pools: Vec<Pool>,
}

impl<'s, 'a> Pass<'s, 'a> {
    fn new(
        unroller: &'s mut Unroller<'a>,
        ops: Range<usize>,
        rows: Range<usize>,
        kept: &'s [Buffer],
    ) -> Self {
        let values = ops.end + 1;
        let mut pass = Self {
            unroller,
            kept,
            rows: vec![0..0; values],
            live: vec![Live::default(); values],
            frames_seen: vec![0; values],
            history: vec![VecDeque::new(); values],
            allocated_operands: vec![None; values],
            pools: Vec::new(),
            ops,
        };
        pass.rows[pass.ops.end] = rows;
        pass.trace_rows();
        pass.take_pools();
        pass
    }

    /// Works back from the band to the rows that it needs of every value.
    fn trace_rows(&mut self) {
        for op in self.ops.clone().rev() {
            match self.unroller.program.ops()[op] {
                Op::Conv(conv) => {
                    self.need(conv.source, self.source_rows(op, &conv));
                    if let Some(residual) = conv.residual {
                        self.need(residual, self.rows[op + 1].clone());
                    }
                }
                Op::Attention(sources) => {
                    for value in sources.into_iter().chain([op + 1]) {
                        self.need(value, 0..self.unroller.height(value));
                    }
                }
            }
        }
    }

    fn need(&mut self, value: usize, rows: Range<usize>) {
        let known = &mut self.rows[value];
        *known = if Range::is_empty(known) {
            rows
        } else {
            known.start.min(rows.start)..known.end.max(rows.end)
        };
    }

    fn operand_rows(&self, op: usize, conv: &Conv) -> Range<usize> {
        let (rows, halo) = (&self.rows[op + 1], conv.kernel.side / 2);
        rows.start.saturating_sub(halo)..(rows.end + halo).min(self.unroller.height(op + 1))
    }

    fn source_rows(&self, op: usize, conv: &Conv) -> Range<usize> {
        let (rows, scale) = (self.operand_rows(op, conv), 1 << u8::from(conv.upsample));
        rows.start / scale..rows.end.div_ceil(scale)
    }

    fn operand_len(&self, op: usize, conv: &Conv) -> usize {
        self.operand_rows(op, conv).len() * self.unroller.operand_row(op, conv)
    }

    /// A convolution that doubles the frames keeps the spare slot while later ones run, so those,
    /// which have another rate, use another pool.
    fn class(&self, op: usize, conv: &Conv) -> [usize; 3] {
        let values = &self.unroller.program.values;
        let Value { channels, rate, .. } = values[conv.source];
        [channels, rate, values[op + 1].doublings]
    }

    fn take_pools(&mut self) {
        let mut needs: Vec<([usize; 3], usize, usize)> = Vec::new();
        for op in self.ops.clone().rev() {
            let Op::Conv(conv) = self.unroller.program.ops()[op] else {
                continue;
            };
            if conv.kernel.time == 1 {
                continue;
            }
            let (class, len) = (self.class(op, &conv), self.operand_len(op, &conv));
            match needs.iter_mut().find(|need| need.0 == class) {
                Some((_, count, longest)) => {
                    *count += conv.kernel.time - 1;
                    *longest = len.max(*longest);
                }
                None => needs.push((class, conv.kernel.time, len)),
            }
        }
        for (class, count, len) in needs {
            let slots: Vec<_> = (0..count).map(|_| self.unroller.arena.take(len)).collect();
            let free = slots.clone();
            self.pools.push(Pool { class, slots, free });
        }
    }

    fn free_slots(&mut self, op: usize, conv: &Conv) -> &mut Vec<Buffer> {
        let class = self.class(op, conv);
        let pool = self.pools.iter_mut().find(|pool| pool.class == class);
        &mut pool
            .expect("every convolution with a cache has a pool")
            .free
    }

    /// Takes the current frame through the operations from `op` on.
    fn run_from(&mut self, op: usize) {
        let frame = self.frames_seen[op];
        self.frames_seen[op] += 1;
        if op == self.ops.end {
            return self.finish(frame);
        }
        match self.unroller.program.ops()[op] {
            Op::Conv(conv) if conv.frames == Frames::DoubledAfterFirst && frame == 0 => {
                self.live[op + 1] = self.live[op];
                self.run_from(op + 1);
            }
            Op::Conv(conv) => self.convolve(op, &conv),
            Op::Attention(sources) => {
                let work = Work::Attend(Attend {
                    channels: self.unroller.program.values[op + 1].channels,
                    sources: sources.map(|value| self.view(value, &self.rows[op + 1])),
                });
                self.compute(op, work);
                for value in sources {
                    self.release_after(value, op);
                }
                self.run_from(op + 1);
            }
        }
    }

    /// Each part is one product. In a refined convolution a second one follows, of the remainder,
    /// which adds the first one's result as its residual. In FP32 the weights are whole.
    ///
    /// The NPU [runs a pair of steps as one](Step::feeds). So there the source outlives the target's
    /// making, and each product of a convolution without a cache has an operand of its own.
    fn convolve(&mut self, op: usize, conv: &Conv) {
        let (format, start) = (self.unroller.format, self.unroller.weight_starts[op]);
        let is_refined = format != Format::Float && self.unroller.program.refined().contains(&op);
        let each_part = 1 + usize::from(is_refined);
        let products = each_part * conv.frames.parts();
        let fuses = format == Format::HalfTiles;
        let prepared = if fuses && conv.kernel.time == 1 {
            products
        } else {
            1
        };
        let (rows, operand_rows) = (self.rows[op + 1].clone(), self.operand_rows(op, conv));
        // The result that awaits its remainder.
        let mut coarse = None;
        for product in 0..products {
            if product < prepared {
                let operand = self.prepare(op, conv);
                self.history[op].push_back(operand);
            }
            if !fuses && product == 0 && conv.residual != Some(conv.source) {
                self.release_after(conv.source, op);
            }
            let (part, ends_part) = (product / each_part, coarse.is_some() || !is_refined);
            let work = Work::Convolve(Convolve {
                kernel: conv.kernel,
                weights: match coarse {
                    None => conv.part_offset(start, part),
                    Some(_) => conv.remainder_offset(start, part),
                },
                part,
                operands: self.operands(op, conv),
                operand_rows: operand_rows.len(),
                row_above: operand_rows.start < rows.start,
                residual: coarse.or_else(|| conv.residual.map(|value| self.view(value, &rows))),
                relu: conv.relu && ends_part,
            });
            if ends_part {
                self.compute(op, work);
                if let Some(added) = coarse.take() {
                    self.unroller.arena.release(added);
                }
            } else {
                let len = self.unroller.room(op + 1, rows.len());
                let target = *coarse.insert(self.unroller.arena.take(len));
                self.push_step(op, rows.len(), target, work);
            }
            if product + 1 == prepared {
                self.release_after(conv.source, op);
            }
            if let Some(residual) = conv.residual.filter(|_| ends_part) {
                self.release_after(residual, op);
            }
            if product + 1 == products || product + 1 < prepared {
                self.retire_oldest(op, conv);
            }
            if ends_part {
                self.run_from(op + 1);
            }
        }
    }

    /// The operand under each time tap, oldest first.
    fn operands(&self, op: usize, conv: &Conv) -> [Option<Buffer>; 3] {
        let mut operands = [None; 3];
        let taps = operands[..conv.kernel.time].iter_mut().rev();
        for (tap, &cached) in taps.zip(self.history[op].iter().rev()) {
            *tap = Some(cached);
        }
        operands
    }

    fn prepare(&mut self, op: usize, conv: &Conv) -> Buffer {
        let len = self.operand_len(op, conv);
        let is_fused = self.unroller.format == Format::HalfTiles && conv.kernel.time == 1;
        let is_copy = conv.activation == Activation::None && !conv.upsample;
        // With no pixel past the width to zero, such a value is its own operand.
        if is_fused && is_copy && self.unroller.width(op + 1).is_multiple_of(tile::SIDE) {
            return self.view(conv.source, &self.source_rows(op, conv));
        }
        let doublings = self.unroller.program.values[conv.source].doublings;
        let target = if conv.kernel.time > 1 {
            let slot = self.free_slots(op, conv).pop();
            Buffer {
                len,
                ..slot.expect("a pool has a slot to spare")
            }
        } else if let Some(slot) = self.spare(0..=doublings, len).filter(|_| is_fused) {
            slot
        } else {
            *self.allocated_operands[op].insert(self.unroller.arena.take(len))
        };
        let rows = self.operand_rows(op, conv);
        let work = Work::Prepare(Prepare {
            channels: conv.kernel.inputs,
            activation: conv.activation,
            gain: self.unroller.weight_starts[op],
            upsample: conv.upsample,
            odd_start: conv.upsample && rows.start % 2 == 1,
            source: self.view(conv.source, &self.source_rows(op, conv)),
        });
        self.push_step(op, rows.len(), target, work);
        target
    }

    /// Frees the operand that the next frame no longer sees.
    fn retire_oldest(&mut self, op: usize, conv: &Conv) {
        if self.history[op].len() == conv.kernel.time
            && let Some(oldest) = self.history[op].pop_front()
        {
            if conv.kernel.time > 1 {
                self.free_slots(op, conv).push(oldest);
            } else if let Some(operand) = self.allocated_operands[op].take() {
                self.unroller.arena.release(operand);
            }
        }
    }

    /// Schedules the step that makes the value of `op`.
    fn compute(&mut self, op: usize, work: Work) {
        let target = self.create(op + 1);
        self.push_step(op, self.rows[op + 1].len(), target, work);
    }

    fn push_step(&mut self, op: usize, rows: usize, target: Buffer, work: Work) {
        let width = self.unroller.width(op + 1);
        self.unroller.actions.push(Action::Run(Step {
            op,
            rows,
            width,
            target,
            work,
        }));
    }

    fn is_last_pass(&self) -> bool {
        self.ops.end == self.unroller.program.ops().len()
    }

    /// Finds room for the next frame of `value`.
    fn create(&mut self, value: usize) -> Buffer {
        let len = self.unroller.room(value, self.rows[value].len());
        let (buffer, owned) = if value == self.ops.end && !self.is_last_pass() {
            (self.kept[self.frames_seen[value]], false)
        } else if let Some(slot) = self.spare_before_upsampling(value, len) {
            (slot, false)
        } else {
            (self.unroller.arena.take(len), true)
        };
        self.live[value] = Live {
            buffer,
            first_row: self.rows[value].start,
            owned,
        };
        buffer
    }

    /// Room in a free slot of a cache at one of these sizes, until that cache's next frame. The NPU
    /// needs a source, an operand and a target at once, and this keeps one of them out of the peak.
    fn spare(&self, doublings: RangeInclusive<usize>, len: usize) -> Option<Buffer> {
        let pools = self.pools.iter();
        let pools = pools.filter(|pool| doublings.contains(&pool.class[2]));
        let slot = pools
            .flat_map(|pool| &pool.free)
            .find(|slot| slot.len >= len)?;
        Some(Buffer { len, ..*slot })
    }

    /// The caches at larger sizes are idle until `value` has been upsampled.
    fn spare_before_upsampling(&self, value: usize, len: usize) -> Option<Buffer> {
        let program = self.unroller.program;
        let Op::Conv(reader) = program.ops()[..self.ops.end].get(value)? else {
            return None;
        };
        let is_read_once =
            reader.upsample && reader.kernel.time == 1 && reader.frames == Frames::Same;
        // The source of an upsampling may be in that very slot.
        let is_upsampled =
            matches!(program.ops()[..value].last(), Some(Op::Conv(it)) if it.upsample);
        self.spare(program.values[value].doublings + 1..=usize::MAX, len)
            .filter(|_| is_read_once && !is_upsampled && self.unroller.format == Format::HalfTiles)
    }

    fn view(&self, value: usize, rows: &Range<usize>) -> Buffer {
        let (live, row_bytes) = (self.live[value], self.unroller.value_row(value));
        Buffer {
            bank: live.buffer.bank,
            offset: live.buffer.offset + (rows.start - live.first_row) * row_bytes,
            len: rows.len() * row_bytes,
        }
    }

    /// Releases `value` unless an operation after `op` reads it.
    fn release_after(&mut self, value: usize, op: usize) {
        let last_use = self.unroller.program.values[value].last_use;
        let live = &mut self.live[value];
        if last_use.is_none_or(|last| last == op) && core::mem::take(&mut live.owned) {
            self.unroller.arena.release(live.buffer);
        }
    }

    fn finish(&mut self, frame: usize) {
        let value = self.ops.end;
        if self.is_last_pass()
            && let Some(frame) = frame.checked_sub(self.unroller.program.skipped_frames())
        {
            let rows = self.rows[value].clone();
            let source = self.view(value, &rows);
            self.unroller.actions.push(Action::Emit {
                frame,
                rows,
                source,
            });
        }
        self.release_after(value, value);
    }
}
