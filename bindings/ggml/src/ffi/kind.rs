//! ggml's types of values, and its own conversions of them.

use heterovdiff_device::program::Element;

use super::sys::*;
use crate::{Result, require};

/// Those that ggml converts both ways with no importance matrix and no tables to set up.
const CONVERTIBLE: &[ggml_type] = &[
    GGML_TYPE_F32,
    GGML_TYPE_F16,
    GGML_TYPE_BF16,
    GGML_TYPE_Q8_0,
    GGML_TYPE_Q5_0,
    GGML_TYPE_Q5_1,
    GGML_TYPE_Q4_0,
    GGML_TYPE_Q4_1,
    GGML_TYPE_Q2_K,
    GGML_TYPE_Q3_K,
    GGML_TYPE_Q4_K,
    GGML_TYPE_Q5_K,
    GGML_TYPE_Q6_K,
    GGML_TYPE_IQ4_NL,
    GGML_TYPE_IQ4_XS,
    GGML_TYPE_MXFP4,
];

/// A `ggml_type`, which a tensor had.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Kind(pub(super) ggml_type);

impl Kind {
    /// What programs call it, if they have it.
    pub const fn element(self) -> Option<Element> {
        match self.0 {
            GGML_TYPE_F32 => Some(Element::F32),
            GGML_TYPE_F16 => Some(Element::F16),
            GGML_TYPE_BF16 => Some(Element::BF16),
            _ => None,
        }
    }

    /// Whether [`decode`](Self::decode) and [`encode`](Self::encode) take it.
    pub fn is_convertible(self) -> bool {
        CONVERTIBLE.contains(&self.0)
    }

    /// The bytes of one value, or of one block of quantised values.
    pub fn block_bytes(self) -> usize {
        self.traits().type_size
    }

    /// The bytes of so many adjacent values.
    pub fn bytes(self, values: usize) -> usize {
        values / self.block_values() * self.block_bytes()
    }

    /// Whole blocks as floats.
    pub fn decode(self, bytes: &[u8]) -> Result<Vec<f32>> {
        require(self.is_convertible())?;
        let mut values = vec![0.0; bytes.len() / self.block_bytes() * self.block_values()];
        let aligned: Vec<u32> = bytemuck::pod_collect_to_vec(bytes);
        match self.traits().to_float {
            // SAFETY: `aligned` holds the blocks of this many values.
            Some(widen) => unsafe {
                widen(
                    aligned.as_ptr().cast(),
                    values.as_mut_ptr(),
                    values.len() as i64,
                );
            },
            None => bytemuck::cast_slice_mut(&mut values).copy_from_slice(bytes),
        }
        Ok(values)
    }

    /// Floats as whole blocks.
    pub fn encode(self, values: &[f32]) -> Result<Vec<u8>> {
        require(self.is_convertible() && values.len().is_multiple_of(self.block_values()))?;
        let mut bytes = vec![0_u8; self.bytes(values.len())];
        match self.traits().from_float_ref {
            // SAFETY: `bytes` has room for the blocks of this many values, and `malloc` aligned it.
            Some(narrow) => unsafe {
                narrow(
                    values.as_ptr(),
                    bytes.as_mut_ptr().cast(),
                    values.len() as i64,
                );
            },
            None => bytes.copy_from_slice(bytemuck::cast_slice(values)),
        }
        Ok(bytes)
    }

    fn block_values(self) -> usize {
        self.traits().blck_size as usize
    }

    fn traits(self) -> &'static ggml_type_traits {
        // SAFETY: a tensor's type has an entry in ggml's static table.
        unsafe { &*ggml_get_type_traits(self.0) }
    }
}
