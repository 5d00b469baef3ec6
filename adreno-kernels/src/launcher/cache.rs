//! Remembers binaries and choices on disk. Any failure is a miss.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;
use std::path::PathBuf;

use super::Device;

/// Changes whenever the meaning of an entry does, or the way in which the tuner chooses.
const FORMAT: u32 = 2;
/// Far beyond any one program's binary.
const MAX_ENTRY_BYTES: u64 = 64 << 20;

/// A folder of entries, each a checksum and then its bytes.
#[derive(Clone, Debug, Default)]
pub(crate) struct Cache {
    folder: Option<PathBuf>,
    device: u64,
}

/// The hasher may differ between Rust releases, which only costs a miss.
fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

impl Cache {
    pub fn new(folder: PathBuf, device: &Device) -> Self {
        Self {
            folder: Some(folder),
            device: digest((FORMAT, device.identity())),
        }
    }

    fn path(&self, kind: &str, key: impl Hash) -> Option<PathBuf> {
        Some(
            self.folder
                .as_ref()?
                .join(format!("{:016x}.{kind}", digest((self.device, key)))),
        )
    }

    pub fn load(&self, kind: &str, key: impl Hash) -> Option<Vec<u8>> {
        let path = self.path(kind, key)?;
        // Opening a pipe would wait for a writer.
        let is_entry = |found: &fs::Metadata| found.is_file() && found.len() <= MAX_ENTRY_BYTES;
        fs::metadata(&path).ok().filter(is_entry)?;
        let stored = fs::read(path).ok()?;
        let (checksum, bytes) = stored.split_first_chunk()?;
        // A damaged binary can crash a driver.
        (u64::from_le_bytes(*checksum) == digest(bytes)).then(|| bytes.to_vec())
    }

    /// `bytes` is called only if there is a folder.
    pub fn store(
        &self,
        kind: &str,
        key: impl Hash,
        bytes: impl FnOnce() -> Option<Vec<u8>>,
    ) -> Option<()> {
        let (folder, bytes) = (self.folder.as_ref()?, bytes()?);
        fs::create_dir_all(folder).ok()?;
        // With no temporary name, a killed process leaves no stray file. A torn entry is a miss,
        // and the next store replaces it.
        let path = self.path(kind, key)?;
        let _ = fs::remove_file(&path);
        let entry = [&digest(&*bytes).to_le_bytes(), &bytes[..]].concat();
        let written = File::create_new(&path).ok()?.write_all(&entry);
        written.inspect_err(|_| drop(fs::remove_file(path))).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_store_replaces_whatever_has_the_entrys_name() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache {
            folder: Some(folder.path().into()),
            device: 0,
        };
        let path = cache.path("binary", 1).unwrap();
        assert!(
            std::process::Command::new("mkfifo")
                .arg(&path)
                .status()
                .unwrap()
                .success()
        );
        for bytes in [b"first", b"other"] {
            cache.store("binary", 1, || Some(bytes.into())).unwrap();
            assert_eq!(cache.load("binary", 1).unwrap(), bytes);
            File::options()
                .write(true)
                .open(&path)
                .unwrap()
                .set_len(10)
                .unwrap();
            assert_eq!(cache.load("binary", 1), None);
        }
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    }
}
