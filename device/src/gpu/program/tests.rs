#![allow(unsafe_code)]

use std::sync::{Arc, Mutex};

use adreno_kernels::launcher::Launcher;
use heterovdiff_reference::program::{Engine, FEW_KEYS, conformance_where};

use crate::buffer::Memory;
use crate::engine::Slot;
use crate::gpu::{Gpu, Options};
use crate::memory::{Access, Kind, Memfd, Region};
use crate::program::{Builder, Cause, Element, Op, Shape, Size, Tensor};
use crate::{Buffer, Device, Error, Prepared};

/// A device and what it has said. One that `copies` does so for what [`dma_buf`] makes.
fn open(copies: bool) -> (Device, Gpu, Arc<Mutex<Vec<String>>>) {
    let (mut options, notices) = (Options::default(), Arc::new(Mutex::new(Vec::new())));
    let heard = Arc::clone(&notices);
    options.notify = Arc::new(move |notice| heard.lock().unwrap().push(notice.to_owned()));
    let gpu = Gpu::open(&options).unwrap();
    gpu.session().views.distrusts_dma_bufs = copies;
    notices.lock().unwrap().clear();
    (gpu.clone().into(), gpu, notices)
}

/// A memfd that poses as a DMA-BUF, and a way to its pages that no guard sees.
fn dma_buf(bytes: usize) -> (Buffer, Region) {
    let pages = Region::new(&Memfd, "test", bytes).unwrap();
    let fd = pages.fd().unwrap().try_clone_to_owned().unwrap();
    let region = Region::from_fd(fd, Kind::DmaBuf, bytes).unwrap();
    (Buffer::of_guarded(&region).unwrap(), pages)
}

/// Adds the vector of slot 0 to the first of four rows in slot 1.
fn adder(device: &Device) -> Prepared {
    let rows = Tensor::new(1, Element::F32, Shape::rows(Size::variable(0, 4), 1));
    let mut builder = Builder::new();
    let term = Tensor::new(0, Element::F32, Shape::vector(1));
    builder.write(Op::Add(rows, term), rows);
    device.prepare(builder.program().unwrap()).unwrap()
}

#[test]
fn each_side_sees_the_others_writes_and_unchanged_bytes_are_not_sent_again() {
    for forced in [false, true] {
        let (device, gpu, notices) = open(forced);
        let copies = forced || !gpu.device.unified_memory;
        let ((term, behind_term), (rows, behind_rows)) = (dma_buf(4), dma_buf(16));
        let mut adder = adder(&device);
        let mut add = |count| {
            let outcome = adder.run(&[&term, &rows], &[count]);
            outcome.map(|()| rows.read().unwrap().floats().to_vec())
        };
        term.write().unwrap().floats_mut()[0] = 1.0;
        assert_eq!(add(4).unwrap(), [1.0; 4]);
        assert_eq!(add(2).unwrap(), [2.0, 2.0, 1.0, 1.0]);
        term.write().unwrap().floats_mut()[0] = 10.0;
        rows.write().unwrap().floats_mut()[3] = 5.0;
        assert_eq!(add(4).unwrap(), [12.0, 12.0, 11.0, 15.0]);

        // Only a device that works in place can see these.
        behind_term.write().unwrap().floats_mut()[0] = 20.0;
        behind_rows.write().unwrap().floats_mut()[0] = 100.0;
        assert_eq!(add(1).unwrap()[0], if copies { 22.0 } else { 120.0 });

        term.write().unwrap().floats_mut()[0] = f32::NAN;
        assert!(matches!(add(1), Err(Error::Program(error)) if error.cause == Cause::NotFinite));
        term.write().unwrap().floats_mut()[0] = 1.0;
        rows.write().unwrap().floats_mut()[0] = 0.0;
        assert_eq!(add(4).unwrap(), [1.0, 13.0, 12.0, 16.0]);
        assert_eq!(notices.lock().unwrap().len(), usize::from(copies));
    }
}

#[test]
fn a_lent_region_crosses_once_each_way_and_its_view_is_not_kept() {
    let (device, gpu, _) = open(true);
    let ((rows, behind), term) = (dma_buf(16), device.allocate(4).unwrap());
    let (region, mut adder) = (rows.memory.region().unwrap(), adder(&device));
    term.write().unwrap().floats_mut()[0] = 10.0;
    for value in [1.0, 2.0] {
        behind.write().unwrap().floats_mut().fill(value);
        let add_twice = |lent: &Buffer| {
            behind.write()?.fill(0);
            (0..2).try_for_each(|_| adder.run(&[&term, lent], &[4]))?;
            assert_eq!(behind.read()?.floats(), [0.0; 4]);
            Ok(())
        };
        gpu.lend(region, 16, add_twice).unwrap();
        assert_eq!(rows.read().unwrap().floats(), [value + 20.0; 4]);
        assert!(gpu.session().views.all.get(region).is_none());
    }
}

#[test]
fn an_imported_buffer_in_two_slots_is_one_buffer_for_the_driver() {
    let (_, gpu, _) = open(false);
    let region = Region::new(&Memfd, "test", 4).unwrap();
    let memory = Memory::Imported(region.clone());
    let mut slots = [(); 2].map(|()| {
        Some(Slot {
            memory: &memory,
            is_written: false,
            hold: region.try_hold(Access::Read).ok(),
        })
    });
    let session = &mut *gpu.session();
    let views = &mut session.views;
    let shown = views.show(&mut session.launcher, &mut slots, &|_| ());
    let handles = Vec::from_iter(shown.iter().flatten().flatten().map(|one| one.raw()));
    assert_eq!(handles[0], handles[1]);
}

#[test]
fn a_dma_buf_is_checked_until_it_has_held_more_than_zeros() {
    let (device, gpu, _) = open(false);
    let ((term, _), rows) = (dma_buf(4), device.allocate(16).unwrap());
    let mut adder = adder(&device);
    let proven = [0.0, 0.0, 1.0, 0.0].map(|value| {
        term.write().unwrap().floats_mut()[0] = value;
        adder.run(&[&term, &rows], &[4]).unwrap();
        let views = &mut gpu.session().views;
        views.of(term.memory.region().unwrap()).unwrap().is_proven
    });
    let in_place = gpu.device.unified_memory;
    assert_eq!(proven, [false, false, in_place, in_place]);
}

#[test]
fn a_buffer_may_be_longer_than_the_device_allows() {
    let (device, gpu, _) = open(false);
    // Pages that are never touched take no memory.
    let bytes = gpu.device.buffer_bytes + 1;
    let [term, rows] = [4, bytes].map(|bytes| device.allocate(bytes).unwrap());
    term.write().unwrap().floats_mut()[0] = 2.0;
    adder(&device).run(&[&term, &rows], &[3]).unwrap();
    assert_eq!(rows.read().unwrap().floats()[..4], [2.0, 2.0, 2.0, 0.0]);
}

#[test]
fn copies_bring_back_all_that_a_run_wrote() {
    let (device, ..) = open(true);
    let is_chosen = |name: &str| name.starts_with("append") || name.starts_with("copy");
    let cases = Vec::from_iter(conformance_where(FEW_KEYS, is_chosen));
    assert!(cases.len() > 10);
    for case in cases {
        let outcome = case.check(Engine::Gpu, |program, images, lengths| {
            let buffers = Vec::from_iter(images.iter().map(|one| dma_buf(one.len().max(1)).0));
            for (buffer, image) in buffers.iter().zip(&*images) {
                buffer.write()?[..image.len()].copy_from_slice(image);
            }
            let slots = Vec::from_iter(&buffers);
            device.prepare(program)?.run(&slots, lengths)?;
            for (buffer, image) in buffers.iter().zip(images) {
                image.copy_from_slice(&buffer.read()?[..image.len()]);
            }
            Ok::<(), Error>(())
        });
        assert_eq!(outcome.err(), None, "{}", case.name());
    }
}

#[test]
fn a_cl_mem_is_used_on_its_own_queue_and_refused_on_another() {
    let options = crate::Options::default();
    let [ours, other]: [Launcher; 2] = [(); 2].map(|()| options.gpu.launcher().unwrap());
    let [memory, foreign] = [&ours, &other].map(|launcher| launcher.upload(&[1.0_f32; 4]).unwrap());
    // SAFETY: the launchers and their buffers are alive.
    let (device, [rows, foreign]) = unsafe {
        let device = Device::on_cl_queue(ours.raw_queue(), &options).unwrap();
        let buffers = [&memory, &foreign].map(|buffer| device.import_cl_mem(buffer.raw()).unwrap());
        (device, buffers)
    };
    let (term, mut adder) = (device.allocate(4).unwrap(), adder(&device));
    term.write().unwrap().floats_mut()[0] = 2.0;
    adder.run(&[&term, &rows], &[3]).unwrap();
    assert_eq!(ours.download::<f32>(&memory).unwrap(), [3.0, 3.0, 3.0, 1.0]);
    let refusal = adder.run(&[&term, &foreign], &[3]).unwrap_err();
    let expected = "the buffer of slot 1 belongs to another context";
    assert_eq!(refusal.to_string(), expected);
}

#[test]
fn find_names_the_device_that_opens_and_builds_nothing() {
    let (device, gpu, _) = open(false);
    let cache = std::env::temp_dir().join(format!("heterovdiff-find-{}", std::process::id()));
    let mut options = Options {
        cache: Some(cache.clone()),
        ..Options::default()
    };
    let found = options.find().unwrap();
    assert_eq!(found.name, gpu.device.name);
    assert_eq!(found.is_gpu, gpu.is_hardware());
    assert!(!cache.exists());
    for name in ["none", "no such device"] {
        options.device = Some(name.into());
        assert!(matches!(options.find(), Err(Error::Unavailable { .. })));
    }
    assert_eq!(adder(&device).scratch_bytes(), 0);
}

#[test]
fn a_run_that_waits_for_the_device_can_be_cancelled() {
    let (device, gpu, _) = open(false);
    let [term, rows] = [4, 16].map(|bytes| device.allocate(bytes).unwrap());
    let mut adder = adder(&device);
    let (_busy, asked) = (gpu.session(), std::cell::Cell::new(0));
    let is_cancelled = || asked.replace(asked.get() + 1) == 3;
    let outcome = adder.run_until(&[&term, &rows], &[4], &is_cancelled);
    assert!(matches!(outcome, Err(Error::Program(error)) if error.cause == Cause::Cancelled));
}
