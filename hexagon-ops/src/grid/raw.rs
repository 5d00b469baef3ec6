//! The address arithmetic of a matrix, which never reads or writes it.

use core::ops::Range;

use heterovdiff_layout::LayoutError;

use crate::Error;

/// Invariant: `stride >= columns`, and every row is valid, aligned memory.
pub(super) struct Raw<T> {
    pub(super) start: *mut T,
    pub(super) rows: usize,
    pub(super) columns: usize,
    pub(super) stride: usize,
}

impl<T> Clone for Raw<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Raw<T> {}

impl<T> Raw<T> {
    pub(super) fn new(
        data: *mut [T],
        rows: usize,
        columns: usize,
        stride: usize,
    ) -> Result<Self, Error> {
        Error::unless(stride >= columns, "a stride must be at least a row")?;
        let end = match rows.checked_sub(1) {
            Some(last) => last.saturating_mul(stride).saturating_add(columns),
            None => 0,
        };
        if end > data.len() {
            return Err(Error::Layout(LayoutError::Length {
                what: "matrix",
                expected: end,
                found: data.len(),
            }));
        }
        Ok(Self {
            start: data.cast(),
            rows,
            columns,
            stride,
        })
    }

    pub(super) fn dense(data: *mut [T], columns: usize) -> Self {
        Self {
            start: data.cast(),
            rows: data.len().checked_div(columns).unwrap_or(0),
            columns,
            stride: columns,
        }
    }

    #[inline]
    pub(super) fn part(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        assert!(rows.start <= rows.end && rows.end <= self.rows);
        assert!(columns.start <= columns.end && columns.end <= self.columns);
        let offset = rows.start.wrapping_mul(self.stride);
        Self {
            start: self.start.wrapping_add(offset).wrapping_add(columns.start),
            rows: rows.len(),
            columns: columns.len(),
            stride: self.stride,
        }
    }

    #[inline]
    pub(super) fn row(self, row: usize) -> *mut T {
        assert!(row < self.rows);
        self.start.wrapping_add(row * self.stride)
    }

    pub(super) fn cast<U>(self) -> Raw<U> {
        const { assert!(size_of::<T>().is_multiple_of(size_of::<U>())) };
        const { assert!(align_of::<T>() >= align_of::<U>()) };
        let ratio = size_of::<T>() / size_of::<U>();
        Raw {
            start: self.start.cast(),
            rows: self.rows,
            columns: self.columns * ratio,
            stride: self.stride.saturating_mul(ratio),
        }
    }
}
