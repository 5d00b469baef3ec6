//! What the executor maps and keeps: the window, the arena's scratch, and regions of any kind.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::Arc;

use heterovdiff_device::npu::link::{Link, Sharing, Transport, Watch};
use heterovdiff_device::{Backend, Counts, Device};
use heterovdiff_host::Allocator;
use heterovdiff_host::memory::{Backing, Kind};
use heterovdiff_layout::message::{Reply, Request, RequestBuffer};

use super::*;

/// A DSP whose window has this many bytes. Like FastRPC, it takes a region only once.
struct Small(Model<Machine>, u32, BTreeMap<i32, usize>);

impl Transport for Small {
    fn invoke(&mut self, bytes: &[u8], reply: &mut Reply, watch: Watch<'_>) -> Result<(), String> {
        let (mut request, mut buffer) = (Request::parse(bytes).unwrap(), RequestBuffer::new());
        if let Request::Run(run, _) = &mut request {
            run.window_bytes = self.1;
        }
        self.0.invoke(buffer.write(&request).unwrap(), reply, watch)
    }

    fn share(&mut self, region: &Region, sharing: Sharing) -> Result<i32, String> {
        let (id, address) = (self.0.share(region, sharing)?, region.as_ptr().addr());
        assert!(self.2.values().all(|&other| other != address));
        self.2.insert(id, address);
        Ok(id)
    }

    fn unshare(&mut self, id: i32) {
        self.2.remove(&id);
        self.0.unshare(id);
    }
}

/// The third pass over the stack, and what it added to the session's counts.
fn steady_pass(window_bytes: usize) -> (Vec<f32>, [u64; 2]) {
    let model = Model::new(Machine::new(1, MODEL_VTCM_BYTES));
    let link = Link::new(Small(model, window_bytes as u32, BTreeMap::new()));
    let npu = Npu(session::Npu::start(
        link,
        Arc::new(Memfd),
        Backend::Model,
        None,
        Precision::default(),
    )
    .unwrap());
    let (mut executor, mut pass) = (executor(&npu), pass(9, 5, 1));
    let (device, hidden) = (Device::from(npu.0.clone()), region_of(&pass.hidden));
    // This pins what the blocks then reach through the window.
    drop(executor.reserve(9, 1).unwrap());
    let [_, before, after]: [Counts; 3] = [(); 3].map(|()| {
        pass.modulation.rotate_left(1);
        let inputs = pass.inputs(Expert::Detail);
        executor
            .run_blocks(0..BLOCKS, &inputs, &hidden, &Unwatched)
            .unwrap();
        device.counts()
    });
    let calls = after.round_trips - before.round_trips;
    let added = [calls, after.mappings - before.mappings];
    (hidden.read().unwrap().floats().to_vec(), added)
}

#[test]
fn a_block_is_one_call_and_maps_nothing_unless_the_weights_exceed_the_window() {
    let (expected, counts) = steady_pass(1 << 30);
    assert_eq!(counts, [BLOCKS as u64, 0]);

    let (npu, arena) = (model(), Arena::new(Arc::new(Memfd)));
    let mut executor = npu.executor(weights(), arena.clone()).unwrap();
    executor.reserve(9, 0).unwrap();
    // Room for the scratch and two blocks, with their inputs.
    let (found, [calls, mappings]) = steady_pass(arena.bytes() + 2 * weights().layout().bytes());
    assert!(found == expected && calls == BLOCKS as u64 && mappings > 0);
}

#[test]
fn another_user_may_overwrite_the_arena_between_blocks() {
    struct Overwriting(Arena);
    impl heterovdiff_host::Monitor for Overwriting {
        fn block_done(&self, _: usize) {
            self.0.region(0, 1).unwrap().write().unwrap().fill(0xFF);
        }
    }
    let (npu, pass, arena) = (model(), pass(33, 5, 1), Arena::new(Arc::new(Memfd)));

    let mut executor = npu.executor(weights(), arena.clone()).unwrap();
    let (hidden, inputs) = (region_of(&pass.hidden), pass.inputs(Expert::Detail));
    let monitor = Overwriting(arena.clone());
    executor
        .run_blocks(0..BLOCKS, &inputs, &hidden, &monitor)
        .unwrap();
    assert!(hidden.read().unwrap().floats() == expected(&pass, Expert::Detail));

    let scratch = arena.region(0, 4 << 20).unwrap();
    let outcome = executor.run_blocks(0..1, &inputs, &scratch, &Unwatched);
    assert!(matches!(outcome, Err(Error::Invalid(rule)) if rule.contains("slot 0")));
}

#[test]
fn the_instruction_model_takes_a_region_with_no_descriptor() {
    struct Plain(Box<dyn Backing>);
    // SAFETY: these are the inner pages.
    unsafe impl Backing for Plain {
        fn address(&self) -> NonNull<u8> {
            self.0.address()
        }
        fn capacity(&self) -> usize {
            self.0.capacity()
        }
        fn fd(&self) -> Option<BorrowedFd<'_>> {
            None
        }
        fn kind(&self) -> Kind {
            Kind::Host
        }
    }
    let (mut executor, pass) = (executor(&model()), pass(9, 5, 1));
    let pages = Box::new(Plain(Memfd.allocate("test", 1 << 16).unwrap()));
    let hidden = Region::from_backing(pages, size_of_val(&*pass.hidden)).unwrap();
    let values = bytemuck::cast_slice(&pass.hidden);
    hidden.write().unwrap().copy_from_slice(values);
    let inputs = pass.inputs(Expert::Detail);
    executor
        .run_blocks(0..BLOCKS, &inputs, &hidden, &Unwatched)
        .unwrap();
    assert!(hidden.read().unwrap().floats() == expected(&pass, Expert::Detail));
}
