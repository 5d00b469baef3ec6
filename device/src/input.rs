//! Values that programs only read, and that often stay the same from run to run.

use crate::{Buffer, Device, Result};

/// A buffer that is filled again only when its values change.
#[derive(Default)]
pub struct Input {
    /// What `buffer` starts with. The CPU may be unable to read that.
    bytes: Vec<u8>,
    buffer: Option<Buffer>,
}

impl Input {
    /// A buffer of `device` that starts with `values`, and whether those differ from the last ones.
    ///
    /// # Errors
    /// If the device has no memory for them.
    pub fn set(&mut self, device: &Device, values: &[f32]) -> Result<(&Buffer, bool)> {
        let bytes: &[u8] = bytemuck::cast_slice(values);
        let (buffer, is_new) = match self.buffer.take() {
            Some(buffer) if self.bytes == bytes => (buffer, false),
            old => {
                bytes.clone_into(&mut self.bytes);
                (device.engine.store(bytes, old)?, true)
            }
        };
        Ok((self.buffer.insert(buffer), is_new))
    }
}
