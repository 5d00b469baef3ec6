//! Requests and replies over any transport, and the regions that the DSP has mapped.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytemuck::Zeroable;
use heterovdiff_layout::message::{
    Map, PROTOCOL, Reply, Request, RequestBuffer, Run, Span, Status,
};

use crate::memory::{Imports, Region};
use crate::{Engine, Error, Result};

/// Called often on the thread that waits for a reply. It says whether the DSP has made progress
/// since the last call, in which case the wait's time limit starts again.
pub type Watch<'a> = &'a mut dyn FnMut() -> bool;

/// When a shared region takes addresses on the DSP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharing {
    /// All of it, from now on.
    Pinned,
    /// Pieces of it, when the window maps them.
    Windowed,
}

/// A way to a dispatcher. Errors are sentences for people.
pub trait Transport: Send {
    /// Delivers one request and waits for its reply.
    fn invoke(&mut self, request: &[u8], reply: &mut Reply, watch: Watch<'_>)
    -> Result<(), String>;

    /// Lets the DSP map `region`, and returns its number there. The pages outlive `unshare`.
    fn share(&mut self, region: &Region, sharing: Sharing) -> Result<i32, String>;

    /// Undoes `share`.
    fn unshare(&mut self, id: i32);
}

pub fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn failed(message: impl std::fmt::Display) -> Error {
    Error::engine(Engine::Npu, message)
}

/// Some `bytes` of a whole region.
pub fn part_of(whole: Span, bytes: Range<usize>) -> Span {
    Span {
        offset: bytes.start as u32,
        bytes: bytes.len() as u32,
        ..whole
    }
}

/// One session's transport.
///
/// The driver takes a descriptor only once, so a region is either pinned or offered to the window.
/// Asking for one ends the other, and with it the spans that were given out.
pub struct Link {
    views: Mutex<Imports<View>>,
    line: Arc<Line<dyn Transport>>,
}

struct Line<T: ?Sized> {
    round_trips: AtomicU64,
    transport: Mutex<T>,
}

impl<T: ?Sized> Line<T> {
    /// The transport, for one round trip.
    fn round_trip(&self) -> MutexGuard<'_, T> {
        self.round_trips.fetch_add(1, Ordering::Relaxed);
        lock(&self.transport)
    }
}

impl Link {
    pub fn new(transport: impl Transport + 'static) -> Self {
        Self {
            views: Mutex::default(),
            line: Arc::new(Line {
                round_trips: AtomicU64::new(0),
                transport: Mutex::new(transport),
            }),
        }
    }

    /// Carries out `request`. An error names it, and what the DSP said.
    pub fn call(&self, request: &Request<'_>) -> Result<Reply> {
        self.call_watched(request, &mut || false)
    }

    pub(super) fn call_watched(&self, request: &Request<'_>, watch: Watch<'_>) -> Result<Reply> {
        call(&mut *self.line.round_trip(), request, watch)
    }

    /// All of `region`, which is mapped on first use and until its last handle is gone.
    pub fn span(&self, region: &Region) -> Result<Span> {
        let bytes = u32::try_from(region.bytes()).map_err(|_| {
            failed(format!(
                "{} bytes exceed the DSP's address space",
                region.bytes()
            ))
        })?;
        self.prune();
        self.span_as(region, Sharing::Pinned, bytes, || {
            let view = self.share(region, Sharing::Pinned).or_else(|refusal| {
                // The window may hold the addresses, and can do without them.
                self.call(&Request::Evict(-1)).map_err(|_| refusal)?;
                self.share(region, Sharing::Pinned)
            })?;
            let region = view.id;
            self.call(&Request::Map(Map { region, bytes }))
                .map(|_| view)
        })
    }

    /// As much of `region` as a program can reach. The DSP may map it until its last handle is gone.
    pub(super) fn offer(&self, region: &Region) -> Result<Span> {
        let bytes = region.bytes().min(Run::MAX_END) as u32;
        let share = || self.share(region, Sharing::Windowed);
        self.span_as(region, Sharing::Windowed, bytes, share)
    }

    /// The first `bytes` of `region`, after `share` unless it is shared in that way already.
    fn span_as(
        &self,
        region: &Region,
        sharing: Sharing,
        bytes: u32,
        share: impl FnOnce() -> Result<View>,
    ) -> Result<Span> {
        let mut views = lock(&self.views);
        let region = match views.get(region) {
            Some(view) if view.sharing == sharing => view.id,
            _ => {
                views.remove(region);
                views.get_or_import(region, |_| share())?.id
            }
        };
        Ok(Span {
            region,
            offset: 0,
            bytes,
        })
    }

    /// Unmaps, and so frees, the regions that have no handle left.
    pub fn prune(&self) {
        lock(&self.views).prune();
    }

    /// Calls into the transport so far, of every kind.
    pub(super) fn round_trips(&self) -> u64 {
        self.line.round_trips.load(Ordering::Relaxed)
    }

    fn share(&self, region: &Region, sharing: Sharing) -> Result<View> {
        let id = self.line.round_trip().share(region, sharing);
        Ok(View {
            id: id.map_err(failed)?,
            sharing,
            line: Arc::clone(&self.line),
        })
    }
}

struct View {
    id: i32,
    sharing: Sharing,
    line: Arc<Line<dyn Transport>>,
}

impl Drop for View {
    fn drop(&mut self) {
        let forget = match self.sharing {
            Sharing::Pinned => Request::Unmap(self.id),
            Sharing::Windowed => Request::Evict(self.id),
        };
        // This fails only if the DSP never had the region, or is gone.
        let _ = call(&mut *self.line.round_trip(), &forget, &mut || false);
        self.line.round_trip().unshare(self.id);
    }
}

fn call(transport: &mut dyn Transport, request: &Request<'_>, watch: Watch<'_>) -> Result<Reply> {
    let fail = |why: &dyn std::fmt::Display| failed(format!("{}: {why}", request.name()));
    let (mut buffer, mut reply) = (RequestBuffer::new(), Reply::zeroed());
    let bytes = buffer.write(request).map_err(|error| fail(&error))?;
    transport
        .invoke(bytes, &mut reply, watch)
        .map_err(|why| fail(&why))?;
    if reply.protocol != PROTOCOL {
        return Err(fail(&format_args!(
            "the DSP library is of another version (protocol {:#x}, not {PROTOCOL:#x}); {REBUILD}",
            reply.protocol
        )));
    }
    match reply.status() {
        Some(Status::Done) => Ok(reply),
        Some(Status::Busy) => Err(Error::Busy {
            engine: Engine::Npu,
            message: format!("{}: {}", request.name(), reply.text),
        }),
        _ => Err(fail(&reply.text)),
    }
}

/// What to do about a library that does not match.
pub(super) const REBUILD: &str = "build both from one checkout, the library with `cargo xtask dsp`";
