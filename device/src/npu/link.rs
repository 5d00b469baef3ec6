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
pub struct Link {
    pinned: Mutex<Imports<View>>,
    windowed: Mutex<Imports<View>>,
    line: Arc<Line<dyn Transport>>,
}

struct Line<T: ?Sized> {
    round_trips: AtomicU64,
    transport: Mutex<T>,
}

impl<T: ?Sized> Line<T> {
    /// The transport, for one round trip.
    fn take_turn(&self) -> MutexGuard<'_, T> {
        self.round_trips.fetch_add(1, Ordering::Relaxed);
        lock(&self.transport)
    }
}

impl Link {
    pub fn new(transport: impl Transport + 'static) -> Self {
        Self {
            pinned: Mutex::default(),
            windowed: Mutex::default(),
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
        call(&mut *self.line.take_turn(), request, watch)
    }

    /// All of `region`, which is mapped on first use and until its last handle is gone.
    pub fn span(&self, region: &Region) -> Result<Span> {
        let bytes = u32::try_from(region.bytes()).map_err(|_| {
            failed(format!(
                "{} bytes exceed the DSP's address space",
                region.bytes()
            ))
        })?;
        let mut views = lock(&self.pinned);
        let view = views.get_or_import(region, |region| {
            let view = self.share(region, Sharing::Pinned).or_else(|refusal| {
                // The window may hold the addresses, and can do without them.
                self.call(&Request::Evict(-1)).map_err(|_| refusal)?;
                self.share(region, Sharing::Pinned)
            })?;
            let region = view.id;
            self.call(&Request::Map(Map { region, bytes }))
                .map(|_| view)
        })?;
        Ok(view.span(bytes))
    }

    /// As much of `region` as a program can reach. The DSP may map it until its last handle is gone.
    pub(super) fn offer(&self, region: &Region) -> Result<Span> {
        let bytes = region.bytes().min(Run::MAX_END) as u32;
        let mut views = lock(&self.windowed);
        if let Some(view) = views.get(region) {
            return Ok(view.span(bytes));
        }
        let view = views.get_or_import(region, |region| self.share(region, Sharing::Windowed))?;
        Ok(view.span(bytes))
    }

    /// Unmaps, and so frees, the regions that have no handle left.
    pub fn prune(&self) {
        lock(&self.pinned).prune();
        lock(&self.windowed).prune();
    }

    /// Calls into the transport so far, of every kind.
    pub(super) fn round_trips(&self) -> u64 {
        self.line.round_trips.load(Ordering::Relaxed)
    }

    fn share(&self, region: &Region, sharing: Sharing) -> Result<View> {
        let id = self.line.take_turn().share(region, sharing);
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

impl View {
    const fn span(&self, bytes: u32) -> Span {
        Span {
            region: self.id,
            offset: 0,
            bytes,
        }
    }
}

impl Drop for View {
    fn drop(&mut self) {
        let forget = match self.sharing {
            Sharing::Pinned => Request::Unmap(self.id),
            Sharing::Windowed => Request::Evict(self.id),
        };
        // This fails only if the DSP never had the region, or is gone.
        let _ = call(&mut *self.line.take_turn(), &forget, &mut || false);
        self.line.take_turn().unshare(self.id);
    }
}

fn call(transport: &mut dyn Transport, request: &Request<'_>, watch: Watch<'_>) -> Result<Reply> {
    let fail = |why: &dyn std::fmt::Display| match request {
        Request::Blocks(blocks, _) => failed(format!("running block {}: {why}", blocks.first)),
        _ => failed(format!("{}: {why}", request.name())),
    };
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
    match (reply.status(), request) {
        (Some(Status::Done), _) => Ok(reply),
        (Some(Status::NotFinite), Request::Blocks(..)) => Err(Error::NotFinite {
            engine: Engine::Npu,
            block: reply.block as usize,
        }),
        _ => Err(fail(&reply.text)),
    }
}

/// What to do about a library that does not match.
pub(super) const REBUILD: &str = "build both from one checkout, the library with `cargo xtask dsp`";
