//! Keeps two processes from one output.
//!
//! A name is locked as one byte of its folder, so there is no lock file, and the lock ends with its
//! process. A folder can only be locked for reading, which others may do too: so each locks the
//! byte, and gives it up if it then sees another's lock. Machines that share a folder over a network
//! do not see each other's.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    hash::{BuildHasher, DefaultHasher, Hash, Hasher, RandomState},
    io::{self, ErrorKind},
    ops::Bound,
    path::{Path, PathBuf},
    sync::Mutex,
    thread,
    time::{Duration, Instant},
};

use nix::{
    fcntl::{FcntlArg, fcntl},
    libc::{self, c_int, off_t},
};

use crate::{
    locked,
    place::{is_mount_point, resolve},
};

/// Long enough for a process that was just killed to go.
const CLAIM_PATIENCE: Duration = Duration::from_secs(1);
/// A turn is a few renames for each file.
const TURN_PATIENCE: Duration = Duration::from_secs(30);
/// Each takes a descriptor. Outputs that are links into more folders than this go unclaimed.
const MAX_FOLDERS: usize = 64;
/// Stands for a folder among its own names.
const ITSELF: &str = ".";

/// What this process has claimed, and the open folders that hold the locks.
static CLAIMED: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());
static FOLDERS: Mutex<BTreeMap<PathBuf, File>> = Mutex::new(BTreeMap::new());

#[derive(Clone, Copy, Hash)]
enum Purpose {
    Claim,
    Turn,
}

/// Reserves the output `path` until this process ends, and makes its folder.
pub fn claim(path: &Path) -> io::Result<()> {
    let (folder, target) = resolve(path)?;
    let mut places = vec![(folder, byte(Purpose::Claim, &target))];
    if is_mount_point(&target) {
        // Another container has it in another folder.
        places.push((target.clone(), byte(Purpose::Claim, ITSELF.as_ref())));
    }
    let mut folders = locked(&FOLDERS);
    for (folder, byte) in places {
        if !folders.contains_key(&folder) && folders.len() < MAX_FOLDERS {
            folders.extend(File::open(&folder).map(|open| (folder.clone(), open)));
        }
        if let Some(open) = folders.get(&folder) {
            take(open, byte, CLAIM_PATIENCE)?;
        }
    }
    locked(&CLAIMED).insert(target);
    Ok(())
}

/// Whether this process has claimed `target`, a real path.
pub(crate) fn is_claimed(target: &Path) -> bool {
    locked(&CLAIMED).contains(target)
}

/// Whether it has claimed `target` or something in it.
pub(crate) fn holds_claim(target: &Path) -> bool {
    let claimed = locked(&CLAIMED);
    let mut after = claimed.range::<Path, _>((Bound::Included(target), Bound::Unbounded));
    after.next().is_some_and(|path| path.starts_with(target))
}

/// Waits until no other writer is changing the folder `target`, and keeps them out until the result
/// is dropped. Its name is locked since an exchange replaces it, and it is too since it may be mounted.
pub(crate) fn take_turn(folder: &Path, target: &Path) -> io::Result<Vec<File>> {
    let mut turn = Vec::new();
    for (folder, name) in [(folder, target), (target, ITSELF.as_ref())] {
        if let Ok(open) = File::open(folder.join(ITSELF)) {
            take(&open, byte(Purpose::Turn, name), TURN_PATIENCE)?;
            turn.push(open);
        }
    }
    Ok(turn)
}

/// Numbered names get adjacent bytes, which the kernel joins: it searches its locks one by one.
fn byte(purpose: Purpose, path: &Path) -> off_t {
    let (mut hasher, mut number) = (DefaultHasher::new(), 0_u64);
    (purpose, path.extension()).hash(&mut hasher);
    for &byte in path.file_stem().unwrap_or_default().as_encoded_bytes() {
        if byte.is_ascii_digit() {
            number = number.wrapping_mul(10).wrapping_add((byte - b'0').into());
        }
        hasher.write_u8(if byte.is_ascii_digit() { b'0' } else { byte });
    }
    (hasher.finish().wrapping_add(number) % off_t::MAX as u64) as off_t
}

/// A file system without such locks lets everyone in.
fn take(folder: &File, byte: off_t, patience: Duration) -> io::Result<()> {
    let lock = |kind: c_int| libc::flock {
        l_type: kind as _,
        l_whence: libc::SEEK_SET as _,
        l_start: byte,
        l_len: 1,
        l_pid: 0,
    };
    let start = Instant::now();
    loop {
        let mut other = lock(libc::F_WRLCK);
        let asked = fcntl(folder, FcntlArg::F_OFD_SETLK(&lock(libc::F_RDLCK)))
            .and_then(|_| fcntl(folder, FcntlArg::F_OFD_GETLK(&mut other)));
        if asked.is_err() || c_int::from(other.l_type) == libc::F_UNLCK {
            return Ok(());
        }
        fcntl(folder, FcntlArg::F_OFD_SETLK(&lock(libc::F_UNLCK)))?;
        if start.elapsed() > patience {
            let reason = "another run is writing it; wait for that, or name another output";
            return Err(io::Error::new(ErrorKind::ResourceBusy, reason));
        }
        // At random, or two that began together would keep giving way to each other.
        thread::sleep(Duration::from_micros(
            RandomState::new().hash_one(()) % 20_000,
        ));
    }
}
