//! One session: checks each request, keeps the caches right around it, and writes its reply.

#![allow(unsafe_code)]

use core::cell::RefCell;
use core::ptr::NonNull;

use heterovdiff_layout::message::{Counters, Device, Map, Reply, Request, RequestBuffer, Text};
use heterovdiff_layout::program::Precision;
use hexagon_ops::Workers;

use crate::progress::{Progress, Timed};
use crate::regions::Regions;
use crate::sharing::Patience;
use crate::window::{Mapper, Window};
use crate::{BUILD_ID, Crash, Failure, program, work};

/// Work for the thread that holds HMX. It is given VTCM and the other threads.
pub type Task<'a> = dyn FnMut(&mut [u8], &dyn Workers) + Send + 'a;

/// What a platform was granted.
#[derive(Clone, Copy, Debug)]
pub struct Resources {
    /// See [`Device::threads`].
    pub threads: u32,
    /// See [`Device::vtcm_bytes`].
    pub vtcm_bytes: u32,
    /// See [`Device::refused_votes`].
    pub refused_votes: u32,
}

/// The machine under a [`Dispatcher`].
///
/// # Safety
/// `map` must return memory that is valid for `map.bytes` bytes until `unmap`, and that nothing else
/// writes during a request.
pub unsafe trait Platform {
    /// Takes power, VTCM, HMX and at most `most_threads` threads; 0 sets no limit.
    ///
    /// # Errors
    /// Names what was withheld.
    fn start(&mut self, most_threads: u32) -> Result<Resources, Failure>;

    /// Finds a region that the host has shared.
    ///
    /// # Errors
    /// If it has not.
    fn map(&mut self, map: Map) -> Result<NonNull<u8>, Failure>;

    /// Gives a region up.
    fn unmap(&mut self, region: i32);

    /// Flushes and invalidates the whole data cache.
    ///
    /// # Errors
    /// If the system refuses.
    fn clean_caches(&mut self) -> Result<(), Failure>;

    /// Runs `task` to its end, or until a thread panics and the others have stopped.
    ///
    /// # Errors
    /// If HMX is withheld.
    fn lead(&mut self, task: &mut Task<'_>) -> Result<(), Failure>;

    /// Gives up VTCM, HMX and power, which the next `lead` takes again.
    #[doc(hidden)]
    fn release(&mut self) {}

    /// Called by a task between kernels. If another client has asked for VTCM and HMX, hands them
    /// over and takes them back, with VTCM at the same address and its contents lost.
    ///
    /// # Errors
    /// If they do not come back. The task may then run no kernel until a later call succeeds.
    #[doc(hidden)]
    fn give_way() -> Result<(), Failure> {
        Ok(())
    }

    /// The first panic of the session.
    fn crashed(&self) -> Option<Crash>;

    /// Reads the counters.
    fn counters() -> Counters;
}

/// Carries out requests.
pub struct Dispatcher<P> {
    buffer: RequestBuffer,
    session: Session<P>,
}

struct Session<P> {
    platform: P,
    regions: Regions,
    window: Window,
    precision: Precision,
    started: bool,
}

impl<P: Platform> Dispatcher<P> {
    /// A session that awaits its start.
    pub const fn new(platform: P) -> Self {
        let session = Session {
            platform,
            regions: Regions::new(),
            window: Window::new(),
            precision: Precision::F16,
            started: false,
        };
        Self {
            buffer: RequestBuffer::new(),
            session,
        }
    }

    /// The machine underneath.
    pub fn platform(&mut self) -> &mut P {
        &mut self.session.platform
    }

    /// Answers any bytes. It refuses to run programs.
    pub fn handle(&mut self, message: &[u8], reply: &mut Reply) {
        self.answer(None, message, reply);
    }

    /// [`handle`](Self::handle), which also runs programs.
    ///
    /// # Safety
    /// Every call on this dispatcher must bring a mapper of the same address space, in which the
    /// earlier ones' mappings still stand.
    #[doc(hidden)]
    pub unsafe fn handle_with(
        &mut self,
        mapper: &mut dyn Mapper,
        message: &[u8],
        reply: &mut Reply,
    ) {
        self.answer(Some(mapper), message, reply);
    }

    fn answer(&mut self, mapper: Option<&mut dyn Mapper>, message: &[u8], reply: &mut Reply) {
        let began = P::counters();
        *reply = Reply::done();
        reply.device.build = Text::new(BUILD_ID);
        let request = match self.buffer.copy(message).and_then(Request::parse) {
            Ok(request) => request,
            Err(error) => return reply.fail(Failure::Message(error).status(), error),
        };
        let mut progress = Progress {
            reply,
            current: None,
        };
        if let Err(failure) = self.session.carry_out(request, mapper, &mut progress) {
            let status = failure.status();
            match self.session.platform.crashed() {
                Some(crash) => {
                    let place = progress.current.map_or("the library", |(op, _)| op.name());
                    reply.fail(status, format_args!("{place} panicked: {crash}"));
                }
                None => reply.fail(status, failure),
            }
        }
        reply.total = P::counters() - began;
    }

    /// Gives up every region, and awaits a new start.
    pub fn close(&mut self) {
        let session = &mut self.session;
        while let Some(region) = session.regions.pop() {
            session.platform.unmap(region);
        }
        session.started = false;
    }

    /// [`close`](Self::close), which also unmaps what programs have mapped.
    ///
    /// # Safety
    /// As for [`handle_with`](Self::handle_with).
    #[doc(hidden)]
    pub unsafe fn close_with(&mut self, mapper: &mut dyn Mapper) {
        self.session.window.evict(mapper, None);
        self.close();
    }
}

impl<P: Platform> Session<P> {
    fn carry_out(
        &mut self,
        request: Request<'_>,
        mapper: Option<&mut dyn Mapper>,
        progress: &mut Progress<'_>,
    ) -> Result<(), Failure> {
        let mapper = mapper.ok_or(Failure::Refused("this platform runs no programs"));
        let precision = self.precision;
        match request {
            Request::Evict(region) => {
                self.window.evict(mapper?, (region >= 0).then_some(region));
                Ok(())
            }
            Request::Unmap(region) => {
                self.regions.remove(region)?;
                self.platform.unmap(region);
                Ok(())
            }
            Request::Release => {
                self.platform.release();
                Ok(())
            }
            _ if self.platform.crashed().is_some() => Err(Failure::Panic),
            Request::Start(_) if self.started => {
                Err(Failure::Refused("the session has started already"))
            }
            Request::Start(start) => self.start(start.most_threads, &mut progress.reply.device),
            _ if !self.started => Err(Failure::Refused("the session has not started")),
            Request::Precision(precision) => {
                self.precision = precision;
                Ok(())
            }
            // SAFETY: `Platform` vouches for the address until `unmap`, which follows the removal.
            Request::Map(map) => unsafe { self.regions.add(map, || self.platform.map(map)) },
            // The host and DMA go past the DSP's cache. So drop what that holds of earlier requests
            // first, and write back what this one leaves there, come what may.
            Request::Run(run, lengths) => {
                let (window, mapper) = (&mut self.window, mapper?);
                mapper.clean(None)?;
                window.begin(mapper, &run);
                let outcome = Patience::default().repeat(|has_waited| {
                    if has_waited {
                        program::beat_while_waiting(&run, window, mapper)?;
                    }
                    compute(&mut self.platform, progress, &mut |vtcm, workers| {
                        program::run(&run, lengths, precision, (window, mapper), vtcm, workers)
                    })
                });
                mapper.clean(None).and(outcome)
            }
            _ => {
                let (regions, patience) = (&mut self.regions, &Patience::default());
                self.platform.clean_caches()?;
                let outcome = patience.repeat(|_| {
                    compute(&mut self.platform, progress, &mut |vtcm, workers| {
                        work::run(request, precision, regions, vtcm, workers, patience)
                    })
                });
                self.platform.clean_caches().and(outcome)
            }
        }
    }

    fn start(&mut self, most_threads: u32, device: &mut Device) -> Result<(), Failure> {
        let granted = self.platform.start(most_threads)?;
        device.threads = granted.threads;
        device.vtcm_bytes = granted.vtcm_bytes;
        device.refused_votes = granted.refused_votes;
        self.precision = Precision::F16;
        self.started = true;
        Ok(())
    }
}

type Work<'a> = dyn FnMut(&mut [u8], &Timed<'_, '_>) -> Result<(), Failure> + Send + 'a;

/// Has the lead thread do `work`, with workers that keep `progress`.
fn compute<P: Platform>(
    platform: &mut P,
    progress: &mut Progress<'_>,
    work: &mut Work<'_>,
) -> Result<(), Failure> {
    let mut outcome = Err(Failure::Panic);
    platform.lead(&mut |vtcm, workers| {
        let workers = Timed {
            workers,
            counters: P::counters,
            give_way: P::give_way,
            progress: RefCell::new(&mut *progress),
        };
        outcome = work(vtcm, &workers);
    })?;
    outcome
}
