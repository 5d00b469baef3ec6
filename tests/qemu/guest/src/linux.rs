//! The system calls that the guest makes. Hexagon has Linux's generic numbers.

use core::arch::asm;
use core::ffi::c_void;
use core::fmt::{self, Write};
use core::ptr;
use core::sync::atomic::{AtomicU32, Ordering};

const CLOSE: usize = 57;
const READ: usize = 63;
const WRITE: usize = 64;
const EXIT: usize = 93;
const EXIT_GROUP: usize = 94;
const FUTEX: usize = 98;
const CLOCK_GETTIME: usize = 113;
const GETTID: usize = 178;
const RECVMSG: usize = 212;
const MUNMAP: usize = 215;
const CLONE: usize = 220;
const MMAP: usize = 222;
const MPROTECT: usize = 226;

/// QEMU's page on Hexagon.
pub const PAGE: usize = 64 << 10;

/// Protections of a mapping.
pub const NO_ACCESS: usize = 0;
pub const READ_WRITE: usize = 3;
pub const READ_EXECUTE: usize = 5;

/// # Safety
/// The arguments must be what the call documents.
unsafe fn call<const N: usize>(number: usize, given: [usize; N]) -> Result<usize, i32> {
    let at = |index: usize| given.get(index).copied().unwrap_or(0);
    let result: usize;
    // SAFETY: the caller vouches for the arguments, and the kernel changes only r0.
    unsafe {
        asm!("trap0(#1)", in("r6") number, inout("r0") at(0) => result, in("r1") at(1),
            in("r2") at(2), in("r3") at(3), in("r4") at(4), in("r5") at(5), options(nostack));
    }
    match result as i32 {
        error @ -4095..0 => Err(-error),
        _ => Ok(result),
    }
}

pub fn exit_process(status: usize) -> ! {
    loop {
        // SAFETY: it takes no pointer.
        let _ = unsafe { call(EXIT_GROUP, [status]) };
    }
}

pub fn exit_thread() -> ! {
    loop {
        // SAFETY: it takes no pointer.
        let _ = unsafe { call(EXIT, [0]) };
    }
}

pub fn thread_id() -> u32 {
    // SAFETY: it takes no pointer.
    unsafe { call(GETTID, []) }.unwrap_or(0) as u32
}

pub fn microseconds() -> u64 {
    const MONOTONIC: usize = 1;
    let mut time = [0_u32; 2];
    // SAFETY: `time` is a 32-bit `timespec`.
    let _ = unsafe { call(CLOCK_GETTIME, [MONOTONIC, (&raw mut time) as usize]) };
    u64::from(time[0]) * 1_000_000 + u64::from(time[1] / 1000)
}

pub fn futex_wait(word: *const u32, expected: u32) {
    // SAFETY: the kernel only reads the word, and checks its address.
    let _ = unsafe { call(FUTEX, [word as usize, 0, expected as usize]) };
}

pub fn futex_wake(word: *const u32, count: usize) -> usize {
    // SAFETY: the address is only a name.
    unsafe { call(FUTEX, [word as usize, 1, count]) }.unwrap_or(0)
}

/// New zeroed pages, or with `file` a shared mapping of it.
pub fn map(bytes: usize, file: Option<i32>) -> Result<*mut u8, i32> {
    map_from(0, bytes, file)
}

/// [`map`], from byte `offset` of the file.
pub fn map_from(offset: usize, bytes: usize, file: Option<i32>) -> Result<*mut u8, i32> {
    const SHARED: usize = 1;
    const PRIVATE_ANONYMOUS: usize = 0x22;
    let (flags, file) = file.map_or((PRIVATE_ANONYMOUS, -1), |file| (SHARED, file));
    // A 32-bit kernel counts the offset in units of 4,096 bytes.
    let arguments = [0, bytes, READ_WRITE, flags, file as usize, offset / 4096];
    // SAFETY: the kernel chooses an unused address.
    unsafe { call(MMAP, arguments) }.map(|at| at as *mut u8)
}

/// # Safety
/// Nothing may use the pages again.
pub unsafe fn unmap(start: *mut u8, bytes: usize) {
    // SAFETY: the caller vouches for it.
    let _ = unsafe { call(MUNMAP, [start as usize, bytes]) };
}

/// # Safety
/// Nothing may use the pages in a way that `protection` forbids, unless it is meant to fault.
pub unsafe fn protect(start: *mut u8, bytes: usize, protection: usize) {
    // SAFETY: the caller vouches for it.
    unsafe { call(MPROTECT, [start as usize, bytes, protection]) }.expect("the pages are mapped");
}

pub fn close(file: i32) {
    // SAFETY: it takes no pointer.
    let _ = unsafe { call(CLOSE, [file as usize]) };
}

pub fn read(file: i32, to: &mut [u8]) -> Result<usize, i32> {
    // SAFETY: the buffer has this length.
    unsafe { call(READ, [file as usize, to.as_mut_ptr() as usize, to.len()]) }
}

pub fn write(file: i32, bytes: &[u8]) -> Result<usize, i32> {
    // SAFETY: the buffer has this length.
    unsafe { call(WRITE, [file as usize, bytes.as_ptr() as usize, bytes.len()]) }
}

/// Receives one packet, and the descriptor attached to it, if any.
pub fn receive(socket: i32, to: &mut [u8]) -> Result<(usize, Option<i32>), i32> {
    let vector = [to.as_mut_ptr() as usize, to.len()];
    // A `cmsghdr`, then one descriptor.
    let mut control = [0_i32; 4];
    let mut header = [
        0,
        0,
        (&raw const vector) as usize,
        1,
        (&raw mut control) as usize,
        size_of_val(&control),
        0,
    ];
    // SAFETY: `header` is a 32-bit `msghdr`, and its buffers have the stated lengths.
    let len = unsafe { call(RECVMSG, [socket as usize, (&raw mut header) as usize]) }?;
    Ok((len, (control[0] != 0).then_some(control[3])))
}

/// A thread's id while it runs, then 0.
pub struct Thread(AtomicU32);

impl Thread {
    pub const fn new() -> Self {
        Self(AtomicU32::new(0))
    }

    pub fn id(&self) -> u32 {
        self.0.load(Ordering::SeqCst)
    }

    /// Runs `main(argument)` on a stack that ends at `stack_end`, and returns the thread's id.
    ///
    /// # Safety
    /// The stack must be the new thread's alone, and no earlier thread of `self` may be running.
    pub unsafe fn spawn(
        &'static self,
        stack_end: *mut u8,
        main: unsafe extern "C" fn(*mut c_void),
        argument: *mut c_void,
    ) -> Option<u32> {
        // A thread that shares everything, whose id the kernel sets now and clears at its end.
        const FLAGS: usize = 0x0035_0F00;
        let (word, id): (_, i32);
        word = self.0.as_ptr();
        // SAFETY: the parent sees an ordinary call. The child never leaves `thread_main`.
        unsafe {
            asm!(
                "trap0(#1)",
                "p0 = cmp.eq(r0, #0)",
                "if (!p0) jump 2f",
                "r1:0 = combine(r9, r8)",
                "r30 = #0",
                "callr r10",
                "2:",
                in("r6") CLONE, inout("r0") FLAGS => id, in("r1") stack_end, in("r2") word,
                in("r3") word, in("r4") word, in("r8") main, in("r9") argument,
                in("r10") thread_main, out("p0") _,
            );
        }
        u32::try_from(id).ok()
    }

    pub fn join(&self) {
        while let id @ 1.. = self.id() {
            futex_wait(self.0.as_ptr(), id);
        }
    }
}

unsafe extern "C" fn thread_main(
    main: unsafe extern "C" fn(*mut c_void),
    argument: *mut c_void,
) -> ! {
    // SAFETY: `spawn`'s caller paired the two.
    unsafe { main(argument) };
    exit_thread()
}

struct StandardError;

impl Write for StandardError {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        write(2, text.as_bytes()).map(drop).map_err(|_| fmt::Error)
    }
}

pub fn log(line: fmt::Arguments<'_>) {
    let _ = writeln!(StandardError, "{line}");
}

/// Does what a phone's DSP does on a fault: ends the process, with the reason only in a log.
#[panic_handler]
fn panic(info: &core::panic::PanicInfo<'_>) -> ! {
    let reason = info.message();
    log(format_args!("the emulated DSP crashed: {reason}"));
    exit_process(1)
}

/// Sleeps until the process is killed.
pub fn hang() -> ! {
    loop {
        futex_wait(ptr::from_ref(&0), 0);
    }
}
