//! The one symbol that the library exports.

use core::slice;

use bytemuck::Zeroable;
use heterovdiff_layout::message::{METHOD, Reply};
use hexagon_sdk_sys::*;
use spin::mutex::SpinMutex;

use super::{Dsp, Hap};
use crate::Dispatcher;

const CALL_SCALARS: u32 = scalars(METHOD, 1, 1);
/// The top bits of `scalars`, which say nothing of the method or its arguments.
const ATTRIBUTES: u32 = 0b111 << 29;

/// VTCM and HMX have one owner, so there is one session at a time.
static LIBRARY: SpinMutex<Library> = SpinMutex::new(Library {
    dispatcher: Dispatcher::new(Dsp::STOPPED),
    opened: 0,
    handle: None,
});

struct Library {
    dispatcher: Dispatcher<Dsp>,
    /// Numbers the sessions, so that a closed handle stays invalid.
    opened: u64,
    handle: Option<u64>,
}

/// Opens the session, closes it, or answers one request.
///
/// # Safety
/// `arguments` must hold the buffers and handles that `scalars` counts.
#[unsafe(no_mangle)]
unsafe extern "C" fn heterovdiff_skel_handle_invoke(
    handle: u64,
    scalars: u32,
    arguments: *mut remote_arg,
) -> i32 {
    let Some(mut library) = LIBRARY.try_lock() else {
        return dsp_error(AEE_EITEMBUSY);
    };
    if arguments.is_null() {
        return dsp_error(AEE_EBADPARM);
    }
    // SAFETY: each arm touches only the arguments that its `scalars` count.
    let outcome = unsafe {
        match scalars & !ATTRIBUTES {
            OPEN_SCALARS => library
                .open()
                .map(|handle| (*arguments.add(2)).h64 = handle),
            CLOSE_SCALARS => library.close((*arguments).h64),
            CALL_SCALARS => library.call(handle, (*arguments).buf, (*arguments.add(1)).buf),
            _ => Err(AEE_EUNSUPPORTED),
        }
    };
    outcome.map_or_else(dsp_error, |()| 0)
}

impl Library {
    fn open(&mut self) -> Result<u64, u32> {
        if self.handle.is_some() {
            return Err(AEE_EITEMBUSY);
        }
        self.opened += 1;
        Ok(*self.handle.insert(self.opened))
    }

    fn close(&mut self, handle: u64) -> Result<(), u32> {
        self.handle
            .take_if(|open| *open == handle)
            .ok_or(AEE_EBADPARM)?;
        // SAFETY: the process has one address space.
        unsafe { self.dispatcher.close_with(&mut Hap) };
        self.dispatcher.platform().stop();
        Ok(())
    }

    /// # Safety
    /// Both buffers must be valid for their lengths, or null.
    unsafe fn call(
        &mut self,
        handle: u64,
        request: remote_buf,
        answer: remote_buf,
    ) -> Result<(), u32> {
        if self.handle != Some(handle) {
            return Err(AEE_EBADPARM);
        }
        if request.pv.is_null() || answer.pv.is_null() {
            return Err(AEE_EBADPARM);
        }
        // SAFETY: the caller vouches for the buffer.
        let request = unsafe { slice::from_raw_parts(request.pv.cast(), request.nLen) };
        let mut reply = Reply::zeroed();
        // SAFETY: the process has one address space.
        unsafe { self.dispatcher.handle_with(&mut Hap, request, &mut reply) };
        // A host of another protocol may expect another length, and still learns ours.
        let len = answer.nLen.min(size_of::<Reply>());
        // SAFETY: the caller vouches for the buffer, and `len` fits both.
        unsafe {
            answer
                .pv
                .cast::<u8>()
                .copy_from((&raw const reply).cast(), len)
        };
        Ok(())
    }
}
