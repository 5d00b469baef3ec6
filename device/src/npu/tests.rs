//! What the DSP does with runs that the host never sends, and behind a cache that is not coherent.

#![allow(unsafe_code)]

mod precision;
mod waiting;

use std::cell::Cell;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::ptr::NonNull;

use bytemuck::Zeroable;
use heterovdiff_layout::message::{Mailbox, Reply, Run, Span};
use heterovdiff_reference::Rng;
use heterovdiff_skel::{Failure, Mapper};
use hvx_hmx_sys::model::CachedRegion;

use super::link::{Sharing, Transport, Watch};
use super::space::Space;
use super::*;
use crate::program::{Builder, Cause, Element, Op, Record, Shape, Size, Tensor};
use crate::{Buffer, Device};

const MIB: usize = 1 << 20;

fn region(bytes: usize) -> Region {
    Region::new(&Memfd, "test", bytes).unwrap()
}

/// Adds slot 1 to slot 0, for up to 4 rows.
fn adding(additions: usize) -> Builder<'static> {
    let rows = |slot| Tensor::new(slot, Element::F32, Shape::rows(Size::variable(0, 4), 32));
    let mut builder = Builder::new();
    (0..additions).for_each(|_| builder.write(Op::Add(rows(0), rows(1)), rows(0)));
    builder
}

/// A run whose every part can be changed before it is sent.
struct Parts {
    run: Run,
    lengths: Vec<u32>,
    slots: [Span; 2],
    records: Vec<Record>,
}

/// What the DSP answers, and whether it has changed the output.
fn send(npu: &Npu, edit: impl FnOnce(&mut Parts)) -> (Result<Reply>, bool) {
    let regions = [4096, 4096, MIB / 4, size_of::<Mailbox>()].map(region);
    let spans = regions.each_ref().map(|one| npu.link().offer(one).unwrap());
    let [output, input, work, mailbox] = &regions;
    input.write().unwrap().floats_mut().fill(1.0);
    let builder = adding(2);
    let records = builder.program().unwrap().as_bytes();
    let mut parts = Parts {
        run: Run {
            work: spans[2],
            program_bytes: records.len() as u32,
            mailbox: spans[3],
            slots: 2,
            window_bytes: MIB as u32,
            piece_bytes: MIB as u32,
        },
        lengths: vec![4],
        slots: [spans[0], spans[1]],
        records: bytemuck::cast_slice(records).to_vec(),
    };
    edit(&mut parts);
    work.write().unwrap()[..records.len()].copy_from_slice(bytemuck::cast_slice(&parts.records));
    let mut contents = Mailbox::zeroed();
    contents.slots[..2].copy_from_slice(&parts.slots);
    let contents = bytemuck::bytes_of(&contents);
    mailbox.write().unwrap().copy_from_slice(contents);
    let outcome = npu.link().call(&Request::Run(parts.run, &parts.lengths));
    let has_written = output.read().unwrap().iter().any(|&byte| byte != 0);
    (outcome, has_written)
}

#[test]
fn the_dsp_checks_for_itself_before_anything_is_written() {
    type Edit = fn(&mut Parts);
    let edits: [(Edit, &str); 12] = [
        (|it| it.records[1].kind = 99, "operation 1: "),
        (
            |it| it.records[1].output.offset = 128,
            "the output overlaps",
        ),
        (|it| it.run.program_bytes -= 4, "operation 1: "),
        (
            |it| it.run.program_bytes = u32::MAX,
            "work buffer is too short",
        ),
        (|it| it.run.work.region = 99, "work buffer cannot be mapped"),
        (|it| it.lengths[0] = 5, "length 0 must be from 1 to 4"),
        (|it| it.run.slots = 1, "has no buffer"),
        (|it| it.slots[1].bytes = 100, "its buffer has 100"),
        (|it| it.slots[1] = it.slots[0], "overlaps that of slot 1"),
        (|it| it.slots[1] = it.run.work, "is the run's own"),
        (|it| it.slots[1].offset = u32::MAX, "ends past 2 GiB"),
        (|it| it.slots[1].offset = 1 << 16, "DSP address space"),
    ];
    let npu = Npu::open_model(1, MODEL_VTCM_BYTES, Precision::default()).unwrap();
    for (edit, words) in edits {
        let (outcome, has_written) = send(&npu, edit);
        let message = outcome.unwrap_err().to_string();
        assert!(message.contains(words), "{words}: {message}");
        assert!(!has_written, "{words}");
    }
    assert!(matches!(send(&npu, |_| ()), (Ok(_), true)));
}

#[test]
fn no_change_to_a_run_makes_the_library_panic() {
    let (npu, mut rng) = (
        Npu::open_model(1, MODEL_VTCM_BYTES, Precision::default()).unwrap(),
        Rng::new(7),
    );
    let mut refused = 0;
    for round in 0..600 {
        let (outcome, _) = send(&npu, |parts| {
            let words: &mut [u32] = match round % 3 {
                0 => bytemuck::cast_slice_mut(std::slice::from_mut(&mut parts.run)),
                1 => bytemuck::cast_slice_mut(&mut parts.slots),
                _ => bytemuck::cast_slice_mut(&mut parts.records),
            };
            let word = &mut words[rng.below(words.len())];
            let flipped = *word ^ 1 << rng.below(32);
            let changes = [0, u32::MAX, word.wrapping_add(4), flipped];
            *word = changes[rng.below(changes.len())];
        });
        refused += usize::from(outcome.is_err());
    }
    // A panic would have ended the session.
    send(&npu, |_| ()).0.unwrap();
    assert!(refused > 200, "{refused}");
}

#[test]
fn the_instruction_model_faults_outside_the_pieces_that_are_mapped() {
    let can_read = |address: NonNull<u8>, offset| {
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        maps.lines().any(|line| {
            let words: Vec<_> = line.splitn(3, ['-', ' ']).collect();
            let [start, end] = [0, 1].map(|at| usize::from_str_radix(words[at], 16).unwrap());
            (start..end).contains(&(address.addr().get() + offset)) && words[2].starts_with('r')
        })
    };
    let (mut space, region, mut watch) = (Space::default(), region(MIB), || false);
    let fd = region.fd().unwrap().as_raw_fd();
    space.regions.insert(0, (fd, MIB));
    let mut mapper = space.during(MIB, &mut watch);
    let piece = mapper.map(0, 0..Run::GRAIN).unwrap();
    assert!(can_read(piece, Run::GRAIN - 1) && !can_read(piece, Run::GRAIN));
    let over_budget = std::panic::AssertUnwindSafe(|| mapper.map(0, 0..MIB));
    assert!(std::panic::catch_unwind(over_budget).is_err());
    // SAFETY: nothing uses the piece.
    unsafe { mapper.unmap(NonNull::slice_from_raw_parts(piece, Run::GRAIN)) };
    assert!(!can_read(piece, 0));
}

#[test]
fn pinned_regions_take_the_window_s_addresses_if_they_need_them() {
    /// Refuses to pin while a run has left pieces mapped.
    struct Crowded(Model<Machine>, bool);
    impl Transport for Crowded {
        fn invoke(
            &mut self,
            request: &[u8],
            reply: &mut Reply,
            watch: Watch<'_>,
        ) -> Result<(), String> {
            match Request::parse(request) {
                Ok(Request::Run(..)) => self.1 = true,
                Ok(Request::Evict(-1)) => self.1 = false,
                _ => {}
            }
            self.0.invoke(request, reply, watch)
        }

        fn share(&mut self, region: &Region, sharing: Sharing) -> Result<i32, String> {
            if self.1 && sharing == Sharing::Pinned {
                return Err("no room".into());
            }
            self.0.share(region, sharing)
        }

        fn unshare(&mut self, id: i32) {
            self.0.unshare(id);
        }
    }
    let (npu, device) = start(Crowded(model(), false));
    let buffers = [(); 2].map(|()| device.allocate(4096).unwrap());
    let mut prepared = device.prepare(adding(1).program().unwrap()).unwrap();
    prepared.run(&buffers.each_ref(), &[1]).unwrap();
    npu.map(&region(4096)).unwrap();
    let before = device.counts().mappings;
    prepared.run(&buffers.each_ref(), &[1]).unwrap();
    assert_eq!(device.counts().mappings - before, 4);
}

fn model() -> Model<Machine> {
    Model::new(Machine::new(1, MODEL_VTCM_BYTES))
}

fn start(transport: impl Transport + 'static) -> (Npu, Device) {
    let npu = Npu::start(
        Link::new(transport),
        Arc::new(Memfd),
        Backend::Model,
        None,
        Precision::default(),
    )
    .unwrap();
    let windowed = Windowed::new(npu.clone(), Some(MIB)).unwrap();
    (npu, windowed.into())
}

/// Upkeep that is left out.
#[derive(Clone, Copy, PartialEq)]
enum Skipped {
    Nothing,
    Mailbox,
    /// That of the whole cache as a request begins.
    Before,
    /// That of the whole cache at any later time.
    After,
}

/// A DSP that sees each piece through the worst cache. It counts the heartbeats that the host sees.
struct Incoherent {
    model: Model<Machine>,
    pieces: Vec<(usize, CachedRegion)>,
    skipped: Skipped,
    heartbeats: Arc<Mutex<usize>>,
}

struct Cache<'a> {
    below: &'a mut dyn Mapper,
    /// Each with its address below.
    pieces: &'a mut Vec<(usize, CachedRegion)>,
    skipped: Skipped,
    has_begun: bool,
}

// SAFETY: each view has its piece's length, and lasts until `unmap`.
unsafe impl Mapper for Cache<'_> {
    fn map(&mut self, region: i32, bytes: Range<usize>) -> Option<NonNull<u8>> {
        let address = self.below.map(region, bytes.clone())?;
        // SAFETY: the piece stays mapped until the view is dropped, and one thread does everything.
        let cached = unsafe { CachedRegion::new(address, bytes.len()) };
        self.pieces
            .push((address.as_ptr().expose_provenance(), cached));
        Some(self.pieces.last()?.1.view())
    }

    unsafe fn unmap(&mut self, bytes: NonNull<[u8]>) {
        let is_meant = |(_, one): &(_, CachedRegion)| one.view() == bytes.cast();
        let index = self.pieces.iter().position(is_meant).unwrap();
        let (address, mut cached) = self.pieces.remove(index);
        assert!(
            !self.has_begun || cached.stale_lines() == 0,
            "a dropped piece stays in the cache"
        );
        let address = NonNull::new(std::ptr::with_exposed_provenance_mut(address)).unwrap();
        let piece = NonNull::slice_from_raw_parts(address, bytes.len());
        // SAFETY: its view is gone.
        unsafe { self.below.unmap(piece) };
    }

    fn clean(&mut self, bytes: Option<NonNull<[u8]>>) -> Result<(), Failure> {
        let upkeep = match (bytes, std::mem::replace(&mut self.has_begun, true)) {
            (Some(_), _) => Skipped::Mailbox,
            (None, false) => Skipped::Before,
            (None, true) => Skipped::After,
        };
        let is_skipped = self.skipped == upkeep;
        let mut clean = || match bytes {
            _ if is_skipped => {}
            // SAFETY: the bytes are mapped, and one thread does everything.
            Some(bytes) => hvx_hmx_sys::clean(unsafe { bytes.as_ref() }),
            None => self.pieces.iter_mut().for_each(|(_, one)| {
                one.flush();
                one.invalidate();
            }),
        };
        // The host looks at the mailbox, and writes it, in between.
        clean();
        self.below.clean(bytes)?;
        clean();
        Ok(())
    }
}

impl Transport for Incoherent {
    fn invoke(
        &mut self,
        request: &[u8],
        reply: &mut Reply,
        watch: Watch<'_>,
    ) -> Result<(), String> {
        let mut counting = || {
            let has_beaten = watch();
            *lock(&self.heartbeats) += usize::from(has_beaten);
            has_beaten
        };
        let (dispatcher, mut below) = self.model.parts(request, &mut counting);
        let mut cache = Cache {
            below: &mut below,
            pieces: &mut self.pieces,
            skipped: self.skipped,
            has_begun: false,
        };
        // SAFETY: the dispatcher, its space and the views live and die together.
        unsafe { dispatcher.handle_with(&mut cache, request, reply) };
        Ok(())
    }

    fn share(&mut self, region: &Region, sharing: Sharing) -> Result<i32, String> {
        self.model.share(region, sharing)
    }

    fn unshare(&mut self, id: i32) {
        self.model.unshare(id);
    }
}

fn incoherent(skipped: Skipped) -> (Device, Arc<Mutex<usize>>) {
    let heartbeats = Arc::default();
    let (_, device) = start(Incoherent {
        model: model(),
        pieces: Vec::new(),
        skipped,
        heartbeats: Arc::clone(&heartbeats),
    });
    (device, heartbeats)
}

#[test]
fn cancelling_and_the_heartbeat_need_the_mailbox_s_upkeep() {
    let observe = |skipped| {
        let ((device, heartbeats), asked) = (incoherent(skipped), Cell::new(0));
        let buffers = [(); 2].map(|()| device.allocate(4096).unwrap());
        let mut prepared = device.prepare(adding(9).program().unwrap()).unwrap();
        let is_cancelled = || asked.replace(asked.get() + 1) == 5;
        let outcome = prepared.run_until(&buffers.each_ref(), &[1], &is_cancelled);
        let is_stopped =
            matches!(outcome, Err(Error::Program(error)) if error.cause == Cause::Cancelled);
        (is_stopped, *lock(&heartbeats))
    };
    assert_eq!(observe(Skipped::Nothing), (true, 5));
    assert_eq!(observe(Skipped::Mailbox), (false, 0));
}

/// Copies each of `count` buffers to the next, and then the other way. Sixteen are twice the window.
fn copies_both_ways(skipped: Skipped, count: usize) -> bool {
    let (device, _) = incoherent(skipped);
    let mut buffers = Vec::from_iter((0..count).map(|_| device.allocate(MIB / 8).unwrap()));
    let vector = |slot| Tensor::new(slot, Element::F32, Shape::vector(32));
    let mut builder = Builder::new();
    (1..count).for_each(|slot| builder.write(Op::Copy(vector(slot - 1)), vector(slot)));
    let mut prepared = device.prepare(builder.program().unwrap()).unwrap();
    [1.0, 2.0].into_iter().all(|value| {
        buffers.reverse();
        buffers[0].write().unwrap().floats_mut().fill(value);
        let is_copied = |one: &Buffer| one.read().unwrap().floats()[0].round() == value;
        prepared.run(&Vec::from_iter(&buffers), &[]).is_ok() && buffers.iter().all(is_copied)
    })
}

#[test]
fn a_run_s_slots_need_the_upkeep_before_it_and_its_operands_need_none() {
    assert!(copies_both_ways(Skipped::Nothing, 2) && copies_both_ways(Skipped::After, 2));
    assert!(!copies_both_ways(Skipped::Before, 2));
}

#[test]
fn a_piece_leaves_the_cache_before_it_is_dropped() {
    assert!(copies_both_ways(Skipped::Nothing, 16) && !copies_both_ways(Skipped::After, 16));
}

#[test]
fn the_cause_of_a_stop_needs_the_upkeep_after_a_run() {
    let is_reported = |skipped| {
        let (device, _) = incoherent(skipped);
        let buffers = [(); 2].map(|()| device.allocate(4096).unwrap());
        buffers[1].write().unwrap().floats_mut().fill(f32::NAN);
        let mut prepared = device.prepare(adding(1).program().unwrap()).unwrap();
        let outcome = prepared.run(&buffers.each_ref(), &[1]);
        matches!(outcome, Err(Error::Program(error)) if error.cause == Cause::NotFinite)
    };
    assert!(is_reported(Skipped::Nothing) && !is_reported(Skipped::After));
}

#[test]
fn builds_match_unless_both_have_a_digest_that_differs() {
    assert!(same_build("0.1.0+ab", "0.1.0+ab") && same_build("0.1.0", "0.1.0+ab"));
    assert!(!same_build("0.1.0+ab", "0.1.0+cd") && !same_build("0.2.0", "0.1.0+ab"));
    assert!(!same_build("", BUILD_ID));
}
