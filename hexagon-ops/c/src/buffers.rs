//! The caller's memory, and the checks that turn it into Rust references.

use core::ffi::c_void;
use core::mem::MaybeUninit;
use core::ptr::{self, NonNull};
use core::slice;

use bytemuck::Pod;
use half::f16;
use heterovdiff_layout::{MatrixLayout, QuantMatrix, tile};
use hexagon_ops::{Grid, GridMut, Ledger};
use hvx_hmx_sys::Tile;
use static_assertions::{assert_eq_align, assert_eq_size};

use crate::status::Failure;

/// IEEE 754 binary16 values, aligned to 2 bytes.
pub const HVD_F16: u32 = 1;
/// `float` values, aligned to 4 bytes.
pub const HVD_F32: u32 = 2;
/// The upper halves of `float` values, aligned to 2 bytes. Only a program's tensors take them.
pub const HVD_BF16: u32 = 3;

/// Some memory. With no bytes, `data` may be null. This struct never grows.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Buffer {
    /// The first byte.
    pub data: *mut c_void,
    /// How many bytes are valid.
    pub bytes: usize,
}

/// A row-major matrix. This struct never grows.
///
/// It spans all bytes from its first value to its last, with the gaps between its rows. Matrices
/// that are only read may overlap.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Matrix {
    /// The first value.
    pub data: *mut c_void,
    /// How many bytes are valid from there.
    pub bytes: usize,
    /// The rows.
    pub rows: usize,
    /// The values of a row.
    pub columns: usize,
    /// Values from the start of one row to the next. Zero means `columns`.
    pub stride: usize,
    /// `HVD_F16` or `HVD_F32`.
    pub element: u32,
}

/// An INT8 matrix in tile order, then one `float` scale for each output, as `hvd_quantise` writes
/// them. This struct never grows.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Weights {
    /// Aligned to 4 bytes.
    pub data: *mut c_void,
    /// At least `(inputs + 4) * outputs`.
    pub bytes: usize,
    /// A multiple of 32.
    pub inputs: usize,
    /// A multiple of 32.
    pub outputs: usize,
}

/// The memory that a call needs at the least, with any alignment. This struct never grows.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Needs {
    /// Of ordinary memory.
    pub scratch_bytes: usize,
    /// Of VTCM. More makes the call faster.
    pub vtcm_bytes: usize,
}

impl Needs {
    pub(crate) fn new(scratch_bytes: usize, vtcm_bytes: usize) -> Self {
        Self {
            scratch_bytes,
            vtcm_bytes,
        }
    }
}

assert_eq_size!(Buffer, Needs, [usize; 2]);
assert_eq_size!(Weights, [usize; 4]);
assert_eq_size!(Matrix, [usize; 6]);
assert_eq_align!(Buffer, Needs, Weights, Matrix, usize);

/// A type that a [`Matrix`] can hold.
#[doc(hidden)]
pub trait Value: Pod {
    const CODE: u32;
    const RULE: &str;
}

impl Value for f16 {
    const CODE: u32 = HVD_F16;
    const RULE: &str = "must be HVD_F16";
}

impl Value for f32 {
    const CODE: u32 = HVD_F32;
    const RULE: &str = "must be HVD_F32";
}

#[doc(hidden)]
pub fn check_pointer<T>(name: &'static str, pointer: *const T) -> Result<(), Failure> {
    if pointer.is_null() {
        Err(Failure::Null(name))
    } else if pointer.is_aligned() {
        Ok(())
    } else {
        Err(Failure::Misaligned(name, align_of::<T>()))
    }
}

/// A struct that starts with its size, so that later versions can add fields. Its fields are words or
/// shorter, and each may be zero.
#[doc(hidden)]
pub trait Growing: Copy {
    /// Its size before it first grew.
    const FIRST_BYTES: usize = size_of::<Self>();
}

/// The most bytes of a struct, beyond which `size` is taken for garbage.
const LARGEST_STRUCT: usize = 4096;
/// The most buffers of a call.
const MOST_LOANS: usize = 8;

/// The buffers of one call. None that is written overlaps another.
#[doc(hidden)]
pub struct Loans(Ledger<MOST_LOANS>);

#[allow(
    clippy::not_unsafe_ptr_arg_deref,
    reason = "`Loans::new` is the unsafe step"
)]
impl Loans {
    /// # Safety
    /// Every pointer given to this keeps the crate's contract while any result lives.
    pub unsafe fn new() -> Self {
        Self(Ledger::default())
    }

    /// Copies a struct that never grows.
    pub fn fixed<T: Copy>(&self, name: &'static str, from: *const T) -> Result<T, Failure> {
        check_pointer(name, from)?;
        // SAFETY: it is aligned, and valid by the contract.
        Ok(unsafe { from.read() })
    }

    /// Copies a struct. That of a later version will do if it leaves its new fields zero, and the
    /// fields that an earlier version lacks are zero.
    pub fn growing<T: Growing>(&self, name: &'static str, from: *const T) -> Result<T, Failure> {
        let size = self.fixed(name, from.cast::<usize>())?;
        if !(T::FIRST_BYTES..=LARGEST_STRUCT).contains(&size) {
            return Err(Failure::StructSize(name));
        } else if size < size_of::<T>() {
            let (mut copy, words) = (MaybeUninit::<T>::zeroed(), size / size_of::<usize>());
            // SAFETY: the struct has `size` bytes by the contract, and its first word is aligned.
            // Each field of the copy is then the caller's or zero.
            return Ok(unsafe {
                ptr::copy_nonoverlapping(from.cast::<usize>(), copy.as_mut_ptr().cast(), words);
                copy.assume_init()
            });
        }
        // SAFETY: the struct has `size` bytes by the contract.
        let unknown =
            unsafe { slice::from_raw_parts(from.add(1).cast::<u8>(), size - size_of::<T>()) };
        if unknown.iter().any(|&byte| byte != 0) {
            return Err(Failure::StructSize(name));
        }
        self.fixed(name, from)
    }

    pub fn answer<T>(&self, name: &'static str, to: *mut T, value: T) -> Result<(), Failure> {
        check_pointer(name, to)?;
        // SAFETY: it is aligned, and valid by the contract.
        unsafe { to.write(value) };
        Ok(())
    }

    /// The first `count` elements of `buffer`.
    pub fn read<'a, T: Pod>(
        &mut self,
        name: &'static str,
        buffer: Buffer,
        count: usize,
    ) -> Result<&'a [T], Failure> {
        let slice = buffer.first(name, count)?;
        // SAFETY: it is valid by the contract, and all that the call writes is lent here.
        unsafe { self.0.read(name, slice) }.map_err(|other| Failure::Overlap(name, other))
    }

    /// The caller's array of `count` elements.
    pub fn array<'a, T>(
        &mut self,
        name: &'static str,
        first: *const T,
        count: usize,
    ) -> Result<&'a [T], Failure> {
        let buffer = Buffer {
            data: first.cast_mut().cast(),
            bytes: usize::MAX,
        };
        let slice = buffer.first(name, count)?;
        // SAFETY: it holds that many valid elements by the contract. Otherwise as in `read`.
        unsafe { self.0.read(name, slice) }.map_err(|other| Failure::Overlap(name, other))
    }

    /// As [`Loans::read`].
    pub fn write<'a, T: Pod>(
        &mut self,
        name: &'static str,
        buffer: Buffer,
        count: usize,
    ) -> Result<&'a mut [T], Failure> {
        let slice = buffer.first(name, count)?;
        // SAFETY: it is valid by the contract, and all that the call uses is lent here.
        unsafe { self.0.write(name, slice) }.map_err(|other| Failure::Overlap(name, other))
    }

    pub(crate) fn input<'a, T: Value>(
        &mut self,
        name: &'static str,
        matrix: Matrix,
    ) -> Result<Grid<'a, T>, Failure> {
        let (buffer, count, stride) = matrix.span::<T>(name)?;
        Ok(Grid::new(
            self.read(name, buffer, count)?,
            matrix.rows,
            matrix.columns,
            stride,
        )?)
    }

    pub(crate) fn output<'a, T: Value>(
        &mut self,
        name: &'static str,
        matrix: Matrix,
    ) -> Result<GridMut<'a, T>, Failure> {
        let (buffer, count, stride) = matrix.span::<T>(name)?;
        Ok(GridMut::new(
            self.write(name, buffer, count)?,
            matrix.rows,
            matrix.columns,
            stride,
        )?)
    }

    /// Room for the tiles of a matrix.
    pub(crate) fn tiles<'a>(
        &mut self,
        buffer: Buffer,
        rows: usize,
        columns: usize,
    ) -> Result<GridMut<'a, Tile>, Failure> {
        let [rows, columns] = [rows, columns].map(|len| len.div_ceil(tile::SIDE));
        let tiles = self.write("tiles", buffer, rows.saturating_mul(columns))?;
        Ok(GridMut::new(tiles, rows, columns, columns)?)
    }

    pub(crate) fn weights<'a>(
        &mut self,
        name: &'static str,
        weights: Weights,
    ) -> Result<QuantMatrix<'a>, Failure> {
        let (buffer, words, layout) = weights.span(name)?;
        Ok(layout.view(bytemuck::cast_slice(self.read::<u32>(name, buffer, words)?))?)
    }

    /// Fails unless all of `buffer` could be lent.
    pub(crate) fn check(
        &self,
        name: &'static str,
        buffer: Buffer,
        written: bool,
    ) -> Result<(), Failure> {
        let start = buffer.first::<u8>(name, buffer.bytes)?.addr().get();
        let outcome = self.0.check(0, &(start..start + buffer.bytes), written);
        outcome.map_err(|other| Failure::Overlap(name, other))
    }
}

impl Buffer {
    /// Its first `count` elements, if it has them and they are aligned.
    fn first<T>(self, name: &'static str, count: usize) -> Result<NonNull<[T]>, Failure> {
        if count == 0 {
            return Ok(NonNull::slice_from_raw_parts(NonNull::dangling(), 0));
        }
        let start = NonNull::new(self.data.cast::<T>()).ok_or(Failure::Null(name))?;
        check_pointer(name, start.as_ptr())?;
        let (needed, found) = (count.saturating_mul(size_of::<T>()), self.bytes);
        if needed > found {
            return Err(Failure::TooShort {
                name,
                needed,
                found,
            });
        }
        if needed > isize::MAX as usize || start.addr().checked_add(needed).is_none() {
            return Err(Failure::Invalid(name, "must fit the address space"));
        }
        Ok(NonNull::slice_from_raw_parts(start, count))
    }
}

impl Matrix {
    /// The buffer, the values that the matrix spans, and the stride.
    #[doc(hidden)]
    pub fn span<T: Value>(self, name: &'static str) -> Result<(Buffer, usize, usize), Failure> {
        let stride = if self.stride == 0 {
            self.columns
        } else {
            self.stride
        };
        if self.element != T::CODE {
            return Err(Failure::Invalid(name, T::RULE));
        } else if stride < self.columns {
            return Err(Failure::Invalid(name, "has a stride shorter than a row"));
        } else if self.rows > 0 && self.columns == 0 {
            return Err(Failure::Invalid(name, "has rows but no columns"));
        }
        let span = |last: usize| last.saturating_mul(stride).saturating_add(self.columns);
        let buffer = Buffer {
            data: self.data,
            bytes: self.bytes,
        };
        Ok((buffer, self.rows.checked_sub(1).map_or(0, span), stride))
    }
}

impl Weights {
    /// The buffer, the words that the weights fill, and where they lie.
    #[doc(hidden)]
    pub fn span(self, name: &'static str) -> Result<(Buffer, usize, MatrixLayout), Failure> {
        let Self {
            data,
            bytes,
            inputs,
            outputs,
        } = self;
        if [inputs, outputs]
            .iter()
            .any(|&len| len == 0 || !len.is_multiple_of(tile::SIDE))
        {
            return Err(Failure::Invalid(
                name,
                "must have positive multiples of 32 as inputs and outputs",
            ));
        }
        let words = (inputs / size_of::<u32>() + 1).saturating_mul(outputs);
        Ok((
            Buffer { data, bytes },
            words,
            MatrixLayout {
                offset: 0,
                inputs,
                outputs,
            },
        ))
    }
}
