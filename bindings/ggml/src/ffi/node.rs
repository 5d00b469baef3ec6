//! A safe view of a ggml tensor, and of the operation that makes it.

// A constant that another ggml lacks would become a pattern that matches everything.
#![deny(non_snake_case)]

use std::borrow::Cow;
use std::ffi::CStr;
use std::hash::{Hash, Hasher};
use std::ops::Range;
use std::ptr;

use heterovdiff_device::program::{Activation, NormKind};

use super::sys::*;
use super::{Kind, buffer};
use crate::storage::{Format, Storage};
use crate::{Error, Result};

/// The precisions by which ggml 1.0 says that a product's input may pass FP16's range. Earlier
/// versions leave that parameter 0.
const WIDER_THAN_F16: Range<u32> = 1..20;

/// A tensor. Two are equal if they are the very same.
#[derive(Clone, Copy)]
pub struct Node<'g>(&'g ggml_tensor);

/// What makes a tensor, with its parameters.
#[derive(Clone, Copy, PartialEq)]
pub enum Task {
    /// Nothing: it is an input or a weight.
    Leaf,
    /// Nothing: it shows another tensor's memory.
    View,
    Add,
    Multiply,
    Scale {
        factor: f32,
        bias: f32,
    },
    Clamp {
        least: f32,
        most: f32,
    },
    Copy,
    Norm {
        kind: NormKind,
        eps: f32,
    },
    Activate(Activation),
    /// With one source, the gate is the first half of each row, unless it is `swapped`.
    Gate {
        function: Activation,
        swapped: bool,
    },
    Gemm {
        needs_f32: bool,
    },
    Rope(Rotation),
    GetRows,
    SetRows,
    Attention {
        scale: f32,
    },
    Unknown,
}

/// RoPE's parameters, with YaRN's.
#[derive(Clone, Copy, PartialEq)]
pub struct Rotation {
    pub form: RopeForm,
    /// The channels at the start of each head that turn.
    pub channels: usize,
    pub base: f32,
    /// What positions are multiplied by, to stretch the context.
    pub interpolation: f32,
    /// How much of that stretch the fast pairs are spared.
    pub extrapolation: f32,
    /// The tokens that the model was trained on.
    pub context: u32,
    /// A pair is fast if it turns more often than the first of these in so many, and slow if less than the second.
    pub turns: [f32; 2],
    pub magnitude: f32,
}

#[derive(Clone, Copy, PartialEq)]
pub enum RopeForm {
    Adjacent,
    SplitHalf,
    /// Split halves, and a token has four positions. So many pairs in a row follow each.
    Sections([usize; 4]),
    /// Likewise, but the pairs take the first three positions in turn.
    Interleaved([usize; 4]),
}

impl<'g> Node<'g> {
    /// # Safety
    /// `tensor`, and all tensors and buffers that it reaches, must stay as they are for `'g`.
    pub(super) const unsafe fn new(tensor: *const ggml_tensor) -> Self {
        // SAFETY: the caller's duty.
        Self(unsafe { &*tensor })
    }

    fn follow(self, tensor: *const ggml_tensor) -> Option<Self> {
        // SAFETY: `new` was promised all that a tensor reaches.
        unsafe { tensor.as_ref() }.map(Self)
    }

    fn buffer(self) -> Option<&'g ggml_backend_buffer> {
        // SAFETY: as for `follow`.
        unsafe { self.root().0.buffer.as_ref() }
    }

    pub(super) const fn as_ptr(self) -> *const ggml_tensor {
        self.0
    }

    pub fn name(self) -> Cow<'g, str> {
        // SAFETY: ggml ends a name inside its array.
        unsafe { CStr::from_ptr(self.0.name.as_ptr()) }.to_string_lossy()
    }

    pub const fn kind(self) -> Kind {
        Kind(self.0.type_)
    }

    /// Values on each axis, the innermost first.
    pub fn sizes(self) -> [usize; 4] {
        self.0.ne.map(|size| size as usize)
    }

    /// Bytes from one value to the next on each axis.
    pub const fn steps(self) -> [usize; 4] {
        self.0.nb
    }

    pub fn count(self) -> usize {
        self.sizes().iter().product()
    }

    /// From its first byte to its last.
    pub fn bytes(self) -> usize {
        // SAFETY: it only reads the tensor.
        unsafe { ggml_nbytes(self.0) }
    }

    pub fn row_bytes(self) -> usize {
        self.kind().bytes(self.sizes()[0])
    }

    pub fn is_contiguous(self) -> bool {
        // SAFETY: it only reads the tensor.
        unsafe { ggml_is_contiguous(self.0) }
    }

    /// Whether its memory is another tensor's, as is that of a result made in place.
    pub const fn is_view(self) -> bool {
        !self.0.view_src.is_null()
    }

    /// The tensor that owns its memory.
    pub fn root(self) -> Self {
        self.follow(self.0.view_src).unwrap_or(self)
    }

    /// Bytes from the start of its root.
    pub const fn offset_in_root(self) -> usize {
        self.0.view_offs
    }

    /// Bytes from the start of its [`storage`](Self::storage).
    pub fn offset(self) -> usize {
        self.0.data.addr().wrapping_sub(buffer::BASE)
    }

    /// Whether ggml has chosen a buffer for it.
    pub fn is_placed(self) -> bool {
        self.buffer().is_some()
    }

    /// That buffer's format, if it is one of ours.
    pub fn format(self) -> Option<Format> {
        buffer::format_of(self.buffer()?)
    }

    pub fn storage(self) -> Result<&'g Storage> {
        let found = self.buffer().and_then(buffer::storage_of);
        found.ok_or_else(|| Error::of(&self.name(), "it is not in a buffer of this back end"))
    }

    /// Whether the user sets it before each run.
    pub const fn is_input(self) -> bool {
        self.0.flags as u32 & GGML_TENSOR_FLAG_INPUT != 0
    }

    /// Whether the user will read it.
    pub const fn is_output(self) -> bool {
        self.0.flags as u32 & GGML_TENSOR_FLAG_OUTPUT != 0
    }

    /// Whether a graph that lists it must compute it. Branches that were not selected are listed too.
    pub const fn is_wanted(self) -> bool {
        self.0.flags as u32 & GGML_TENSOR_FLAG_COMPUTE != 0
    }

    pub fn source(self, number: usize) -> Option<Self> {
        self.follow(self.0.src[number])
    }

    /// Its first `N` sources.
    pub fn sources<const N: usize>(self) -> Result<[Self; N]> {
        let mut sources = [self; N];
        for (number, source) in sources.iter_mut().enumerate() {
            *source = self.source(number).ok_or(Error::Unsupported)?;
        }
        Ok(sources)
    }

    pub fn all_sources(self) -> impl Iterator<Item = Self> {
        self.0
            .src
            .iter()
            .filter_map(move |&source| self.follow(source))
    }

    pub fn task(self) -> Task {
        let norm = |kind| Task::Norm {
            kind,
            eps: self.float(0),
        };
        match self.0.op {
            GGML_OP_NONE => Task::Leaf,
            GGML_OP_VIEW | GGML_OP_RESHAPE | GGML_OP_PERMUTE | GGML_OP_TRANSPOSE => Task::View,
            GGML_OP_ADD => Task::Add,
            GGML_OP_MUL => Task::Multiply,
            GGML_OP_SCALE => Task::Scale {
                factor: self.float(0),
                bias: self.float(1),
            },
            GGML_OP_CLAMP => Task::Clamp {
                least: self.float(0),
                most: self.float(1),
            },
            GGML_OP_CPY | GGML_OP_CONT | GGML_OP_DUP => Task::Copy,
            GGML_OP_NORM => norm(NormKind::Layer),
            GGML_OP_RMS_NORM => norm(NormKind::Rms),
            GGML_OP_UNARY => self.activation().map_or(Task::Unknown, Task::Activate),
            GGML_OP_GLU => self.gate().map_or(Task::Unknown, |function| Task::Gate {
                function,
                swapped: self.word(1) != 0,
            }),
            GGML_OP_MUL_MAT if WIDER_THAN_F16.contains(&self.word(3)) => Task::Unknown,
            GGML_OP_MUL_MAT => Task::Gemm {
                needs_f32: self.word(0) == GGML_PREC_F32,
            },
            GGML_OP_ROPE => self.rotation().map_or(Task::Unknown, Task::Rope),
            GGML_OP_GET_ROWS => Task::GetRows,
            GGML_OP_SET_ROWS => Task::SetRows,
            // With no ALiBi and no soft cap.
            GGML_OP_FLASH_ATTN_EXT if [self.float(1), self.float(2)] == [0.0; 2] => {
                Task::Attention {
                    scale: self.float(0),
                }
            }
            _ => Task::Unknown,
        }
    }

    fn activation(self) -> Option<Activation> {
        match self.word(0) {
            GGML_UNARY_OP_RELU => Some(Activation::Relu),
            GGML_UNARY_OP_SILU => Some(Activation::Silu),
            GGML_UNARY_OP_GELU => Some(Activation::GeluTanh),
            GGML_UNARY_OP_GELU_ERF => Some(Activation::Gelu),
            _ => None,
        }
    }

    fn gate(self) -> Option<Activation> {
        match self.word(0) {
            GGML_GLU_OP_REGLU => Some(Activation::Relu),
            GGML_GLU_OP_SWIGLU => Some(Activation::Silu),
            GGML_GLU_OP_GEGLU => Some(Activation::GeluTanh),
            GGML_GLU_OP_GEGLU_ERF => Some(Activation::Gelu),
            _ => None,
        }
    }

    fn rotation(self) -> Option<Rotation> {
        let sections = [11, 12, 13, 14].map(|at| self.word(at) as usize);
        let form = match self.word(2) {
            // Later versions put options in these two, such as where the turning channels start.
            _ if self.word(3) != 0 || self.word(15) != 0 => return None,
            GGML_ROPE_TYPE_NORMAL => RopeForm::Adjacent,
            GGML_ROPE_TYPE_NEOX => RopeForm::SplitHalf,
            _ if sections == [0; 4] => return None,
            GGML_ROPE_TYPE_MROPE => RopeForm::Sections(sections),
            GGML_ROPE_TYPE_IMROPE => RopeForm::Interleaved(sections),
            _ => return None,
        };
        let [base, interpolation, extrapolation, magnitude, fast, slow] =
            [5, 6, 7, 8, 9, 10].map(|at| self.float(at));
        Some(Rotation {
            form,
            channels: self.word(1) as usize,
            base,
            interpolation,
            extrapolation,
            context: self.word(4),
            turns: [fast, slow],
            magnitude,
        })
    }

    const fn word(self, at: usize) -> u32 {
        self.0.op_params[at].cast_unsigned()
    }

    const fn float(self, at: usize) -> f32 {
        f32::from_bits(self.word(at))
    }
}

impl PartialEq for Node<'_> {
    fn eq(&self, other: &Self) -> bool {
        ptr::eq(self.0, other.0)
    }
}

impl Eq for Node<'_> {}

impl Hash for Node<'_> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        ptr::hash(self.0, state);
    }
}
