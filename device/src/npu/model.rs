//! The DSP library's dispatcher and pool on this process's threads, over the instruction model.

#![allow(unsafe_code)]

use std::borrow::BorrowMut;
use std::collections::BTreeMap;
use std::os::fd::AsRawFd;
use std::panic::{self, AssertUnwindSafe};
use std::ptr::NonNull;
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, LazyLock};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use heterovdiff_layout::message::{Counters, Map, Reply, Request};
use heterovdiff_skel::{Crash, Dispatcher, Failure, Platform, Pool, Resources, Task, Threads};
use hvx_hmx_sys::model::{self, Settings, Vtcm};
use rustix::thread::futex;

use super::link::{Sharing, Transport, Watch};
use super::space::{Mappings, Space};
use crate::memory::Region;

/// A transport that is a function call.
pub struct Model<P> {
    dispatcher: Box<Dispatcher<P>>,
    space: Space,
}

impl<P: Platform> Model<P> {
    /// `platform` must lead on the calling thread, as a [`Machine`] does.
    pub fn new(platform: P) -> Self {
        Self {
            dispatcher: Box::new(Dispatcher::new(platform)),
            space: Space::default(),
        }
    }

    /// The dispatcher, and its mapper for `request`.
    pub(super) fn parts<'a>(
        &'a mut self,
        request: &[u8],
        watch: Watch<'a>,
    ) -> (&'a mut Dispatcher<P>, Mappings<'a>) {
        let budget = match Request::parse(request) {
            Ok(Request::Run(run, _)) => run.window_bytes as usize,
            _ => 0,
        };
        (&mut self.dispatcher, self.space.during(budget, watch))
    }
}

impl<P: Platform + BorrowMut<Machine> + Send> Transport for Model<P> {
    fn invoke(
        &mut self,
        request: &[u8],
        reply: &mut Reply,
        watch: Watch<'_>,
    ) -> Result<(), String> {
        let (dispatcher, mut mapper) = self.parts(request, watch);
        // SAFETY: the dispatcher and the space live and die together.
        unsafe { dispatcher.handle_with(&mut mapper, request, reply) };
        Ok(())
    }

    fn share(&mut self, region: &Region, sharing: Sharing) -> Result<i32, String> {
        let shared = &mut self.dispatcher.platform().borrow_mut().shared;
        let id = (0..=i32::MAX)
            .find(|id| !shared.contains_key(id))
            .ok_or("too many regions")?;
        let (address, len) = (region.as_ptr().expose_provenance(), region.capacity());
        match (sharing, region.fd()) {
            (Sharing::Pinned, _) => {}
            (_, Some(fd)) => _ = self.space.regions.insert(id, (fd.as_raw_fd(), len)),
            (_, None) => _ = self.space.plain.insert(id, address..address + len),
        }
        shared.insert(id, address);
        Ok(id)
    }

    fn unshare(&mut self, id: i32) {
        self.dispatcher.platform().borrow_mut().shared.remove(&id);
        self.space.regions.remove(&id);
        self.space.plain.remove(&id);
    }
}

pub struct Machine {
    threads: usize,
    vtcm: Vtcm,
    settings: Settings,
    pool: Arc<Pool<Linux>>,
    workers: Vec<JoinHandle<()>>,
    /// The address of each shared region.
    shared: BTreeMap<i32, usize>,
}

impl Machine {
    /// A DSP that keeps the calling thread's [`Settings`].
    pub fn new(threads: usize, vtcm_bytes: usize) -> Self {
        Self {
            threads,
            vtcm: Vtcm::new(vtcm_bytes),
            settings: model::settings(),
            pool: Arc::default(),
            workers: Vec::new(),
            shared: BTreeMap::new(),
        }
    }
}

// SAFETY: `Link` states each region's true length and keeps its pages until it is unmapped, and its
// callers hold the guards of the regions that a request uses.
unsafe impl Platform for Machine {
    fn start(&mut self, most_threads: u32) -> Result<Resources, Failure> {
        let limit = if most_threads == 0 {
            usize::MAX
        } else {
            most_threads as usize
        };
        for _ in 1..self.threads.min(limit) {
            let (pool, settings) = (Arc::clone(&self.pool), self.settings);
            let thread = thread::Builder::new().name("npu-model".into());
            let worker = thread.spawn(move || settings.apply(|| pool.serve()));
            let refused = |error: std::io::Error| {
                Failure::Withheld("a thread", error.raw_os_error().unwrap_or(0))
            };
            self.workers.push(worker.map_err(refused)?);
        }
        Ok(Resources {
            threads: self.workers.len() as u32 + 1,
            vtcm_bytes: self.vtcm.lock().len() as u32,
            refused_votes: 0,
        })
    }

    fn map(&mut self, map: Map) -> Result<NonNull<u8>, Failure> {
        let address = self.shared.get(&map.region).copied().unwrap_or(0);
        NonNull::new(std::ptr::with_exposed_provenance_mut(address))
            .ok_or(Failure::Withheld("a mapping", 0))
    }

    fn unmap(&mut self, _region: i32) {}

    fn clean_caches(&mut self) -> Result<(), Failure> {
        Ok(())
    }

    fn lead(&mut self, task: &mut Task<'_>) -> Result<(), Failure> {
        let pool = &*self.pool;
        self.settings
            .apply(|| Linux::shield(pool, || task(&mut self.vtcm.lock(), pool)));
        Ok(())
    }

    fn crashed(&self) -> Option<Crash> {
        self.pool.crashed()
    }

    fn counters() -> Counters {
        static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
        Counters {
            cycles: 0,
            microseconds: EPOCH.elapsed().as_micros() as u64,
        }
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        self.pool.close();
        for worker in self.workers.drain(..) {
            let _ = worker.join();
        }
    }
}

struct Linux;

// SAFETY: `shield` catches every panic.
unsafe impl Threads for Linux {
    /// The cores are shared with the other engine's threads.
    const SPINS: u32 = 200;

    fn sleep(word: &AtomicU32, expected: u32) {
        let _ = futex::wait(word, futex::Flags::PRIVATE, expected, None);
    }

    fn wake(word: &AtomicU32) {
        let _ = futex::wake(word, futex::Flags::PRIVATE, i32::MAX as u32);
    }

    fn shield(pool: &Pool<Self>, work: impl FnOnce()) {
        if let Err(panic) = panic::catch_unwind(AssertUnwindSafe(work)) {
            let formatted = panic.downcast_ref::<String>().map(String::as_str);
            pool.crash(&[formatted
                .or(panic.downcast_ref().copied())
                .unwrap_or("no message")]);
        }
    }

    fn abandon() -> ! {
        panic::resume_unwind(Box::new(()))
    }
}
