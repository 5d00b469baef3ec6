//! Serves the stand-in's commands. As on a phone, each call comes on a new thread with a small stack.

use core::arch::global_asm;
use core::ffi::c_void;

use bytemuck::{Pod, Zeroable};
use hexagon_sdk_sys::*;

use crate::linux::{self, PAGE, Thread};
use crate::loader::{self, Entry};
use crate::regions::REGIONS;
use crate::wire::{self, Answer, Command, MAX_PAYLOAD, fault};
use crate::{resources, services};

const SOCKET: i32 = 0;
/// FastRPC's default. The host asks for more, and a phone may refuse.
const RPC_STACK_BYTES: usize = 16 << 10;

global_asm!(".globl _start", ".type _start, @function", "_start:", "r30 = #0", "call {}", sym serve);

static CALLER: Thread = Thread::new();

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
struct Packet<Head> {
    head: Head,
    payload: [u8; MAX_PAYLOAD],
}

/// Everything that the calling thread needs, kept off its stack.
struct Call {
    entry: Option<Entry>,
    request: Packet<Command>,
    request_bytes: usize,
    reply: Packet<Answer>,
}

extern "C" fn serve() -> ! {
    let guard = linux::map(2 * PAGE, None).expect("a stack can be mapped");
    // SAFETY: the page is there to fault when the stack above it overflows.
    unsafe { linux::protect(guard, PAGE, linux::NO_ACCESS) };
    let stack_end = guard.wrapping_add(PAGE + RPC_STACK_BYTES);
    let mut call = Call {
        entry: None,
        request: Packet::zeroed(),
        request_bytes: 0,
        reply: Packet::zeroed(),
    };
    let mut packet = Packet::<Command>::zeroed();
    loop {
        let received = linux::receive(SOCKET, bytemuck::bytes_of_mut(&mut packet));
        // The host has gone. Waiting for that here ends even a DSP that hangs.
        let Ok((len @ 1.., mut file)) = received else {
            linux::exit_process(0)
        };
        CALLER.join();
        let command = packet.head;
        let (region, bytes) = (command.region, command.bytes as usize);
        services::show_faults(command.faults);
        let outcome = match command.kind {
            wire::INVOKE => {
                (call.request, call.request_bytes) = (packet, len - size_of::<Command>());
                // SAFETY: the last thread is joined, and so is this one before `call` is used again.
                unsafe { CALLER.spawn(stack_end, invoke, (&raw mut call).cast()) }
                    .expect("a thread can be made");
                continue;
            }
            wire::BOOT => {
                let settings = &packet.payload[..size_of::<wire::Settings>()];
                services::boot(bytemuck::pod_read_unaligned(settings));
                loader::load(file, bytes).map(|entry| call.entry = Some(entry))
            }
            wire::MAP => REGIONS.lock().share(region, file, bytes),
            wire::OFFER => REGIONS.lock().offer(region, &mut file, bytes),
            wire::UNMAP => REGIONS.lock().unshare(region),
            _ => Err(AEE_EUNSUPPORTED),
        };
        file.into_iter().for_each(linux::close);
        let status = outcome.map_or_else(dsp_error, |()| 0).into();
        let _ = linux::write(SOCKET, bytemuck::bytes_of(&Answer { handle: 0, status }));
    }
}

unsafe extern "C" fn invoke(call: *mut c_void) {
    // SAFETY: `serve` leaves the call to this thread until it ends.
    let call = unsafe { &mut *call.cast::<Call>() };
    let Command {
        handle, scalars, ..
    } = call.request.head;
    let buffer = |pv: *mut u8, len| remote_arg {
        buf: remote_buf {
            pv: pv.cast(),
            nLen: len,
        },
    };
    let input = buffer(call.request.payload.as_mut_ptr(), call.request_bytes);
    let reply_bytes = MAX_PAYLOAD.min(call.request.head.bytes as usize);
    let output = buffer(call.reply.payload.as_mut_ptr(), reply_bytes);
    let (mut uri_len, unused) = (call.request_bytes, remote_arg { h64: 0 });
    let mut arguments = match scalars {
        OPEN_SCALARS => [buffer((&raw mut uri_len).cast(), 4), input, unused],
        CLOSE_SCALARS => [remote_arg { h64: handle }, unused, unused],
        _ => [input, output, unused],
    };
    let entry = call.entry.expect("a library is loaded");
    if services::shows(fault::IDLE_RIVAL) {
        resources::rival_waits();
    }
    let attributes = u32::from(services::shows(fault::ODD_CODES)) << 29;
    // SAFETY: the arguments are those that `scalars` counts.
    let status = unsafe { entry(handle, scalars | attributes, arguments.as_mut_ptr()) };
    // SAFETY: any bits are a handle.
    let handle = unsafe { arguments[2].h64 };
    services::check_stacks();
    resources::RESOURCES.lock().check_rival_served();
    if scalars == CLOSE_SCALARS && status == 0 {
        services::check_all_returned();
    }
    call.reply.head = Answer {
        handle,
        status: status.into(),
    };
    let reply = &bytemuck::bytes_of(&call.reply)[..size_of::<Answer>() + reply_bytes];
    let _ = linux::write(SOCKET, reply);
}
