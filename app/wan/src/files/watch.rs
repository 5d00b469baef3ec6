//! Tells whether an open file has been written to.
//!
//! Its length and modification time show most writes, also those of another machine. They miss
//! `cp -p` of a twin, and a write within one tick of a coarse clock, which inotify sees. The change
//! time would show the first too, but it also moves with a rename, a new link or `chmod`.

use std::collections::BTreeMap;
use std::fs::{File, Metadata};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

/// The writes to each watched file, by the watch descriptor that all its openings share.
type Files = BTreeMap<i32, Counts>;

#[derive(Default)]
struct Counts {
    openings: usize,
    writes: u64,
}

/// Runs `work` with every write so far counted. There is one inotify instance for the process,
/// since a user may have only 128. A forked child goes without: it would take its parent's events.
fn with_inotify<T>(work: impl FnOnce(&OwnedFd, &mut Files) -> Option<T>) -> Option<T> {
    static OWNER: AtomicU32 = AtomicU32::new(0);
    static STATE: Mutex<Option<(OwnedFd, Files)>> = Mutex::new(None);
    let process = std::process::id();
    let owner = OWNER.compare_exchange(0, process, Relaxed, Relaxed);
    if owner.is_err_and(|owner| owner != process) {
        return None;
    }
    let mut state = STATE.lock().unwrap_or_else(PoisonError::into_inner);
    if state.is_none() {
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok()?;
        *state = Some((inotify, Files::new()));
    }
    let (inotify, files) = state.as_mut()?;
    let mut buffer = [MaybeUninit::uninit(); 512];
    let mut events = inotify::Reader::new(&*inotify, &mut buffer);
    while let Ok(event) = events.next() {
        if event.events().contains(ReadFlags::QUEUE_OVERFLOW) {
            files.values_mut().for_each(|file| file.writes += 1);
        } else if event.events().contains(ReadFlags::MODIFY) {
            files.entry(event.wd()).and_modify(|file| file.writes += 1);
        }
    }
    work(inotify, files)
}

/// The writes to one file since this was made.
struct Writes {
    descriptor: i32,
    before: u64,
}

impl Writes {
    fn of(file: &File) -> Option<Self> {
        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        with_inotify(|inotify, files| {
            let descriptor = inotify::add_watch(inotify, path, WatchFlags::MODIFY).ok()?;
            let counts = files.entry(descriptor).or_default();
            counts.openings += 1;
            let before = counts.writes;
            Some(Self { descriptor, before })
        })
    }

    fn any(&self) -> bool {
        let now = with_inotify(|_, files| Some(files.get(&self.descriptor)?.writes));
        now.is_some_and(|now| now != self.before)
    }
}

impl Drop for Writes {
    fn drop(&mut self) {
        with_inotify(|inotify, files| {
            let counts = files.get_mut(&self.descriptor)?;
            counts.openings -= 1;
            if counts.openings == 0 {
                files.remove(&self.descriptor);
                inotify::remove_watch(inotify, self.descriptor).ok()?;
            }
            Some(())
        });
    }
}

/// An open file, and how it was then.
pub(super) struct Watched {
    /// `None` where inotify is not to be had.
    writes: Option<Writes>,
    pub(super) file: File,
    pub(super) opened: Metadata,
}

impl Watched {
    pub(super) fn new(file: File) -> io::Result<Self> {
        Ok(Self {
            writes: Writes::of(&file),
            opened: file.metadata()?,
            file,
        })
    }

    /// Ask after a read. A write moves the time before the bytes, and its event comes before
    /// anyone can set the time back.
    pub(super) fn has_changed(&self) -> io::Result<bool> {
        let stamp = |file: &Metadata| (file.len(), file.mtime(), file.mtime_nsec());
        let is_restamped = stamp(&self.file.metadata()?) != stamp(&self.opened);
        Ok(is_restamped || self.writes.as_ref().is_some_and(Writes::any))
    }
}
