//! Remembers binaries and choices on disk. Any failure is a miss.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;
use std::path::PathBuf;

use super::Device;

/// Changes whenever the meaning of an entry does.
const FORMAT: u32 = 1;

/// A folder of entries, each a checksum and then its bytes.
#[derive(Clone, Debug, Default)]
pub(super) struct Cache {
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
            device: digest((FORMAT, &device.name, &device.driver)),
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
        let stored = fs::read(self.path(kind, key)?).ok()?;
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
        let mut file = tempfile::NamedTempFile::new_in(folder).ok()?;
        file.write_all(&digest(&*bytes).to_le_bytes())
            .and_then(|()| file.write_all(&bytes))
            .ok()?;
        file.persist(self.path(kind, key)?).ok().map(drop)
    }
}
