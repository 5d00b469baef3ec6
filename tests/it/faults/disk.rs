//! Holds a command in the middle of a write, or gives it a plainer file system.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use crate::support::*;

/// A library to preload.
pub struct Disk(Folder);

/// A command that waits in an `fsync`. After two minutes it exits with code 99.
pub struct Held {
    pub running: Running,
    until: Folder,
}

impl Disk {
    pub fn new() -> Self {
        let folder = Folder::new();
        let mut cc = Command::new("cc");
        cc.flags("-shared -fPIC -Wall -Werror");
        cc.flag("-o", folder.join("disk.so"));
        cc.arg(in_repository("tests/it/faults/disk.c")).succeeds();
        Self(folder)
    }

    pub fn under<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command.env("LD_PRELOAD", self.0.join("disk.so"))
    }

    /// As on FAT and NFS: no file without a name, and no exchange of two names.
    pub fn plain<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        self.under(command).env("DISK_IS_PLAIN", "1")
    }

    /// Makes it print each path in `folder` that it looks for.
    pub fn listing<'a>(&self, command: &'a mut Command, folder: &Path) -> &'a mut Command {
        self.under(command).env("DISK_LIST", folder)
    }

    /// Runs it up to its `nth` `fsync`, counted from 1. It must print nothing before that.
    #[track_caller]
    pub fn hold(&self, command: &mut Command, nth: usize) -> Held {
        let until = Folder::new();
        command.env("DISK_HOLD_AT", nth.to_string());
        command.env("DISK_HOLD_UNTIL", until.join("go"));
        let mut running = Running::start(self.under(command));
        running.next_line();
        Held { running, until }
    }
}

impl Held {
    /// Lets it go on. Returns its exit code and standard error.
    pub fn finish(self) -> (Option<i32>, String) {
        self.until.write("go", "");
        self.running.wait()
    }

    #[track_caller]
    pub fn succeeds(self) {
        let (code, said) = self.finish();
        assert_eq!(code, Some(0), "{said}");
    }
}

/// `generate` in `folder` of five tiny frames on the CPU. `line` has the prompts and the outputs.
pub fn five_frames(folder: &Path, line: &str) -> Command {
    let size = "generate --frames 5 --width 16 --height 16 --sigmas 1 --schedule fp32 -q";
    let mut command = Golden::small().command(size);
    command.flags(line).current_dir(folder);
    command
}

/// Everything under `folder`, with a checksum for each file.
pub fn tree(folder: &Path) -> BTreeMap<PathBuf, Option<u32>> {
    let (mut found, mut folders) = (BTreeMap::new(), vec![folder.to_owned()]);
    while let Some(inner) = folders.pop() {
        for path in names(&inner).iter().map(|name| inner.join(name)) {
            let checksum = fs::read(&path).ok().map(|bytes| crc32fast::hash(&bytes));
            found.insert(path.strip_prefix(folder).unwrap().into(), checksum);
            folders.extend(path.is_dir().then_some(path));
        }
    }
    found
}

/// A copy of the small checkpoint, as `m` in `folder`.
pub fn copy_checkpoint(folder: &Path) -> PathBuf {
    let copy = folder.join("m");
    let mut cp = Command::new("cp");
    cp.arg("-r").arg(Golden::small().checkpoint());
    cp.arg(&copy).succeeds();
    copy
}
