//! Requests and replies over any transport, and the regions that the DSP has mapped.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytemuck::Zeroable;
use heterovdiff_layout::message::{Map, PROTOCOL, Reply, Request, RequestBuffer, Span, Status};

use crate::memory::{Imports, Region};
use crate::{Engine, Error, Result};

/// A way to a dispatcher. Errors are sentences for people.
pub trait Transport: Send {
    /// Delivers one request and waits for its reply.
    fn invoke(&mut self, request: &[u8], reply: &mut Reply) -> Result<(), String>;

    /// Lets the DSP map `region`, and returns its number there. The pages outlive `unshare`.
    fn share(&mut self, region: &Region) -> Result<i32, String>;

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
    views: Mutex<Imports<View>>,
    transport: Arc<Mutex<dyn Transport>>,
}

impl Link {
    pub fn new(transport: impl Transport + 'static) -> Self {
        Self {
            views: Mutex::default(),
            transport: Arc::new(Mutex::new(transport)),
        }
    }

    /// Carries out `request`. An error names it, and what the DSP said.
    pub fn call(&self, request: &Request<'_>) -> Result<Reply> {
        call(&mut *lock(&self.transport), request)
    }

    /// All of `region`, which is mapped on first use and until its last handle is gone.
    pub fn span(&self, region: &Region) -> Result<Span> {
        let bytes = u32::try_from(region.bytes()).map_err(|_| {
            failed(format!(
                "{} bytes exceed the DSP's address space",
                region.bytes()
            ))
        })?;
        let mut views = lock(&self.views);
        let view = views.get_or_import(region, |region| {
            let id = lock(&self.transport).share(region).map_err(failed)?;
            let view = View {
                id,
                transport: Arc::clone(&self.transport),
            };
            self.call(&Request::Map(Map { region: id, bytes }))
                .map(|_| view)
        })?;
        Ok(Span {
            region: view.id,
            offset: 0,
            bytes,
        })
    }

    /// Unmaps, and so frees, the regions that have no handle left.
    pub fn prune(&self) {
        lock(&self.views).prune();
    }
}

struct View {
    id: i32,
    transport: Arc<Mutex<dyn Transport>>,
}

impl Drop for View {
    fn drop(&mut self) {
        let mut transport = lock(&self.transport);
        // This fails only if the DSP never had the region, or is gone.
        let _ = call(&mut *transport, &Request::Unmap(self.id));
        transport.unshare(self.id);
    }
}

fn call(transport: &mut dyn Transport, request: &Request<'_>) -> Result<Reply> {
    let fail = |why: &dyn std::fmt::Display| match request {
        Request::Blocks(blocks, _) => failed(format!("running block {}: {why}", blocks.first)),
        _ => failed(format!("{}: {why}", request.name())),
    };
    let (mut buffer, mut reply) = (RequestBuffer::new(), Reply::zeroed());
    let bytes = buffer.write(request).map_err(|error| fail(&error))?;
    transport
        .invoke(bytes, &mut reply)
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
