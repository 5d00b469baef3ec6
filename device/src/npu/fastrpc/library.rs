//! `libcdsprpc.so`, loaded at run time. Older phones lack some of its functions.

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::os::fd::RawFd;

use heterovdiff_layout::message::{METHOD, RPC_STACK_BYTES};
use hexagon_sdk_sys::*;

use super::codes::Code;
use crate::npu::link::Sharing;

const DOMAIN: c_int = CDSP_DOMAIN_ID as c_int;
const URI: &CStr =
    c"file:///libheterovdiff_skel.so?heterovdiff_skel_handle_invoke&_modver=1.0&_dom=cdsp";

/// The function pointer inside one of the `*_fn` types.
type Present<F> = <F as IntoIterator>::Item;

macro_rules! functions {
    (required { $($name:ident: $type:ty,)* } optional { $($extra:ident: $extra_type:ty,)* }) => {
        /// FastRPC's functions. The library stays loaded, since it has threads of its own.
        #[derive(Clone, Copy)]
        pub(super) struct Library {
            $(pub(super) $name: Present<$type>,)*
            $(pub(super) $extra: $extra_type,)*
        }

        impl Library {
            pub(super) fn load(file: &OsStr) -> Result<Self, String> {
                // SAFETY: the file is the system's FastRPC library, or one that the user named.
                let library = unsafe { libloading::Library::new(file) }.map_err(|error| {
                    let cause = std::error::Error::source(&error);
                    cause.map_or(error.to_string(), ToString::to_string)
                })?;
                let library = Box::leak(Box::new(library));
                let lacks = |name| format!("{} lacks {name}", file.display());
                // SAFETY: each type is the function's in FastRPC's headers.
                unsafe {
                    Ok(Self {
                        $($name: *library.get(stringify!($name)).map_err(|_| lacks(stringify!($name)))?,)*
                        $($extra: library.get(stringify!($extra)).ok().map(|found| *found),)*
                    })
                }
            }
        }
    };
}

functions! {
    required {
        remote_session_control: remote_session_control_fn,
        remote_handle64_open: remote_handle64_open_fn,
        remote_handle64_invoke: remote_handle64_invoke_fn,
        remote_handle64_close: remote_handle64_close_fn,
        fastrpc_mmap: fastrpc_mmap_fn,
        fastrpc_munmap: fastrpc_munmap_fn,
        rpcmem_alloc: rpcmem_alloc_fn,
        rpcmem_to_fd: rpcmem_to_fd_fn,
        rpcmem_free: rpcmem_free_fn,
    }
    optional {
        remote_handle_control: remote_handle_control_fn,
        remote_handle64_control: remote_handle64_control_fn,
        rpcmem_init: rpcmem_init_fn,
        rpcmem_alloc2: rpcmem_alloc2_fn,
    }
}

/// A control request's argument, and its length.
fn argument<T>(value: &mut T) -> (*mut c_void, u32) {
    (std::ptr::from_mut(value).cast(), size_of::<T>() as u32)
}

impl Library {
    fn control<T>(&self, request: u32, mut value: T) -> Result<(), Code> {
        let (data, len) = argument(&mut value);
        // SAFETY: the pointer is valid for the stated length.
        Code::check(unsafe { (self.remote_session_control)(request, data, len) })
    }

    /// The Hexagon version, such as 79, if the library can tell.
    pub(super) fn arch(&self) -> Option<u32> {
        let mut query = remote_dsp_capability {
            domain: CDSP_DOMAIN_ID,
            attribute_ID: ARCH_VER,
            capability: 0,
        };
        let (data, len) = argument(&mut query);
        // SAFETY: the pointer is valid for the stated length.
        Code::check(unsafe { self.remote_handle_control?(DSPRPC_GET_DSP_INFO, data, len) }).ok()?;
        // The low byte holds two decimal digits.
        Some((query.capability >> 4 & 0xF) * 10 + (query.capability & 0xF)).filter(|&arch| arch > 0)
    }

    /// Opens the DSP library in an unsigned protection domain.
    pub(super) fn open(&self) -> Result<u64, Code> {
        // Each of these may be refused. The open then fails with a better code, or works anyway: a
        // phone that has no unsigned PD may take a signed library.
        let unsigned = remote_rpc_control_unsigned_module {
            domain: DOMAIN,
            enable: 1,
        };
        let _ = self.control(DSPRPC_CONTROL_UNSIGNED_MODULE, unsigned);
        let thread = remote_rpc_thread_params {
            domain: DOMAIN,
            prio: -1,
            stack_size: RPC_STACK_BYTES as c_int,
        };
        let _ = self.control(FASTRPC_THREAD_PARAMS, thread);
        let mut handle = 0;
        // SAFETY: the URI is a C string, and the handle a live local.
        Code::check(unsafe { (self.remote_handle64_open)(URI.as_ptr(), &raw mut handle) })?;
        if let Some(control) = self.remote_handle64_control {
            let mut quick_wake = remote_rpc_control_latency {
                enable: RPC_PM_QOS,
                latency: 100,
            };
            let (data, len) = argument(&mut quick_wake);
            // SAFETY: the pointer is valid for the stated length.
            unsafe { control(handle, DSPRPC_CONTROL_LATENCY, data, len) };
        }
        Ok(handle)
    }

    pub(super) fn invoke(&self, handle: u64, request: &[u8], reply: &mut [u8]) -> Result<(), Code> {
        let buffer = |start: *mut u8, len| remote_arg {
            buf: remote_buf {
                pv: start.cast(),
                nLen: len,
            },
        };
        let mut arguments = [
            buffer(request.as_ptr().cast_mut(), request.len()),
            buffer(reply.as_mut_ptr(), reply.len()),
        ];
        // SAFETY: the scalars count these two buffers, and only the second is written.
        Code::check(unsafe {
            (self.remote_handle64_invoke)(handle, scalars(METHOD, 1, 1), arguments.as_mut_ptr())
        })
    }

    pub(super) fn close(&self, handle: u64) {
        // SAFETY: the call takes no pointer.
        unsafe { (self.remote_handle64_close)(handle) };
    }

    /// Ends the DSP's process, which makes a call under way return.
    pub(super) fn kill(&self) {
        let _ = self.control(
            FASTRPC_REMOTE_PROCESS_KILL,
            remote_rpc_process_clean_params { domain: DOMAIN },
        );
    }

    pub(super) fn map(
        &self,
        fd: RawFd,
        (address, len): (usize, usize),
        sharing: Sharing,
    ) -> Result<(), Code> {
        let flags = match sharing {
            Sharing::Pinned => FASTRPC_MAP_FD,
            Sharing::Windowed => FASTRPC_MAP_FD_DELAYED,
        };
        // SAFETY: the library only records the address.
        Code::check(unsafe {
            (self.fastrpc_mmap)(DOMAIN, fd, address as *mut c_void, 0, len, flags)
        })
    }

    pub(super) fn unmap(&self, fd: RawFd, (address, len): (usize, usize)) -> Result<(), Code> {
        // SAFETY: the library only compares the address.
        Code::check(unsafe { (self.fastrpc_munmap)(DOMAIN, fd, address as *mut c_void, len) })
    }
}
