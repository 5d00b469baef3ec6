//! Checks files against their hashes, and remembers the sound ones so as not to read them again.
//!
//! A record is an empty file, named for the hash and for the checked file's inode, size and two
//! times. A write changes both times, and no program can set the second back. As in Git's index, a
//! file that was written a moment ago is not recorded: the next write might get the same times.

use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::hash::Hash;

/// More than the coarsest clock of a file system, FAT's 2 s.
const SETTLED: Duration = Duration::from_secs(3);

/// For the copies of one file.
pub(super) struct Verifier<'a> {
    name: &'a str,
    hash: &'a Hash,
    records: Option<PathBuf>,
    /// The stamps of copies that failed. Several paths can lead to one.
    damaged: Vec<String>,
}

impl<'a> Verifier<'a> {
    pub(super) fn new(name: &'a str, hash: &'a Hash, own_cache: Option<PathBuf>) -> Self {
        Self {
            name,
            hash,
            records: own_cache.map(|folder| folder.join("verified")),
            damaged: Vec::new(),
        }
    }

    /// False too if there is no such file.
    pub(super) fn is_sound(&mut self, path: &Path) -> io::Result<bool> {
        let Some(metadata) = path.metadata().ok().filter(Metadata::is_file) else {
            return Ok(false);
        };
        let stamp = self.stamp(&metadata);
        if self.damaged.contains(&stamp) {
            return Ok(false);
        }
        if (self.records.as_ref()).is_some_and(|records| records.join(&stamp).exists()) {
            return Ok(true);
        }
        let age = metadata.modified()?.elapsed();
        let is_sound = self.hash.is_of(path, self.name)?;
        if !is_sound {
            self.damaged.push(stamp);
        } else if age.is_ok_and(|age| age >= SETTLED) {
            self.record(&stamp);
        }
        Ok(is_sound)
    }

    /// Renames a whole download to `target` if it is sound.
    pub(super) fn admit(&self, file: &File, path: &Path, target: &Path) -> io::Result<bool> {
        // Made older, it can be recorded at once. Only its owner may do that.
        let is_settled = file.set_modified(SystemTime::now() - SETTLED).is_ok();
        file.sync_all()?;
        if !self.hash.is_of(path, self.name)? {
            return Ok(false);
        }
        fs::rename(path, target)?;
        if is_settled {
            self.record(&self.stamp(&file.metadata()?));
        }
        Ok(true)
    }

    fn stamp(&self, file: &Metadata) -> String {
        let modified = format!("{}.{}", file.mtime(), file.mtime_nsec());
        let changed = format!("{}.{}", file.ctime(), file.ctime_nsec());
        let (hash, inode, size) = (self.hash, file.ino(), file.len());
        format!("{hash}-{inode}-{size}-{modified}-{changed}")
    }

    /// Failing costs only time.
    fn record(&self, stamp: &str) {
        if let Some(records) = &self.records {
            _ = fs::create_dir_all(records).and_then(|()| File::create_new(records.join(stamp)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_settled_file_is_recorded_and_a_record_spares_the_reading() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("file");
        // From `echo hello | git hash-object --stdin`.
        let hash = Hash::parse("ce013625030ba8dba906f756967f9e9ca394464a").unwrap();
        let verifier = || Verifier::new("file", &hash, Some(folder.path().into()));
        let write = |text: &str, time| {
            fs::write(&path, text).unwrap();
            File::open(&path).unwrap().set_modified(time).unwrap();
        };
        for (time, is_recorded) in [
            (SystemTime::now() + 1000 * SETTLED, false),
            (SystemTime::now() - SETTLED, true),
        ] {
            write("hello\n", time);
            assert!(verifier().is_sound(&path).unwrap());
            assert_eq!(folder.path().join("verified").exists(), is_recorded);
        }
        write("jello\n", SystemTime::now());
        assert!(!verifier().is_sound(&path).unwrap());
        verifier().record(&verifier().stamp(&path.metadata().unwrap()));
        assert!(verifier().is_sound(&path).unwrap());
    }
}
