//! Borrowed row-major matrices with a stride.
//!
//! Slices cannot split a matrix into column ranges that different threads write, so these views
//! keep a pointer. A view borrows its rows, and not the gaps between them.

#![allow(unsafe_code)]

mod raw;

use core::{marker::PhantomData, ops::Range, slice};

use bytemuck::Pod;

use self::raw::Raw;
use crate::Error;

/// A row-major matrix whose rows may lie further apart than they are long.
pub struct Grid<'a, T>(Raw<T>, PhantomData<&'a [T]>);

/// A [`Grid`] that can be written.
pub struct GridMut<'a, T>(Raw<T>, PhantomData<&'a mut [T]>);

// SAFETY: a `Grid` is a set of `&[T]`.
unsafe impl<T: Sync> Send for Grid<'_, T> {}
// SAFETY: as above.
unsafe impl<T: Sync> Sync for Grid<'_, T> {}
// SAFETY: a `GridMut` is a set of disjoint `&mut [T]`.
unsafe impl<T: Send> Send for GridMut<'_, T> {}
// SAFETY: as above.
unsafe impl<T: Sync> Sync for GridMut<'_, T> {}

impl<T> Clone for Grid<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Grid<'_, T> {}

impl<'a, T> Grid<'a, T> {
    /// Views `data` as `rows` rows of `columns` elements, each `stride` elements after the last.
    ///
    /// # Errors
    /// If the rows overlap or `data` is too short.
    pub fn new(data: &'a [T], rows: usize, columns: usize, stride: usize) -> Result<Self, Error> {
        let data = core::ptr::from_ref(data).cast_mut();
        Ok(Self(Raw::new(data, rows, columns, stride)?, PhantomData))
    }

    /// Views as many whole rows of `columns` elements as `data` holds.
    #[must_use]
    pub fn dense(data: &'a [T], columns: usize) -> Self {
        let data = core::ptr::from_ref(data).cast_mut();
        Self(Raw::dense(data, columns), PhantomData)
    }

    /// The number of rows.
    #[must_use]
    pub const fn rows(&self) -> usize {
        self.0.rows
    }

    /// The elements of a row.
    #[must_use]
    pub const fn columns(&self) -> usize {
        self.0.columns
    }

    /// One row.
    ///
    /// # Panics
    /// If there is no such row.
    #[inline]
    #[must_use]
    pub fn row(&self, row: usize) -> &'a [T] {
        // SAFETY: every row is valid for `'a`, and `Raw::row` checks the index.
        unsafe { slice::from_raw_parts(self.0.row(row), self.0.columns) }
    }

    pub(crate) const fn stride(&self) -> usize {
        self.0.stride
    }

    pub(crate) const fn as_ptr(&self) -> *const T {
        self.0.start
    }

    #[inline]
    pub(crate) fn part(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        Self(self.0.part(rows, columns), PhantomData)
    }

    pub(crate) fn row_range(self, rows: Range<usize>) -> Self {
        self.part(rows, 0..self.columns())
    }

    pub(crate) fn column_range(self, columns: Range<usize>) -> Self {
        self.part(0..self.rows(), columns)
    }

    #[inline]
    pub(crate) fn iter(self) -> impl ExactSizeIterator<Item = &'a [T]> {
        (0..self.rows()).map(move |row| self.row(row))
    }

    /// Each column of a matrix of `N` rows, with no bounds check left for a hot loop.
    #[inline(always)]
    pub(crate) fn each_column<const N: usize>(
        self,
    ) -> impl ExactSizeIterator<Item = [T; N]> + use<'a, T, N>
    where
        T: Pod,
    {
        assert!(self.rows() == N);
        (0..self.columns()).map(move |column| {
            let mut values = [T::zeroed(); N];
            for (row, value) in values.iter_mut().enumerate() {
                // SAFETY: the row exists and is valid for `'a`, and the column is inside it.
                *value = unsafe { *self.as_ptr().add(row * self.stride() + column) };
            }
            values
        })
    }

    /// The same bytes as smaller elements.
    pub(crate) fn cast<U: Pod>(self) -> Grid<'a, U>
    where
        T: Pod,
    {
        Grid(self.0.cast(), PhantomData)
    }
}

impl<'a, T> GridMut<'a, T> {
    /// As [`Grid::new`].
    ///
    /// # Errors
    /// If the rows overlap or `data` is too short.
    pub fn new(
        data: &'a mut [T],
        rows: usize,
        columns: usize,
        stride: usize,
    ) -> Result<Self, Error> {
        Ok(Self(Raw::new(data, rows, columns, stride)?, PhantomData))
    }

    /// As [`Grid::dense`].
    #[must_use]
    pub fn dense(data: &'a mut [T], columns: usize) -> Self {
        Self(Raw::dense(data, columns), PhantomData)
    }

    /// The number of rows.
    #[must_use]
    pub const fn rows(&self) -> usize {
        self.0.rows
    }

    /// The elements of a row.
    #[must_use]
    pub const fn columns(&self) -> usize {
        self.0.columns
    }

    /// One row.
    ///
    /// # Panics
    /// If there is no such row.
    #[inline]
    pub fn row(&mut self, row: usize) -> &mut [T] {
        self.reborrow().into_row(row)
    }

    /// The same matrix, for reading.
    #[must_use]
    pub fn as_grid(&self) -> Grid<'_, T> {
        Grid(self.0, PhantomData)
    }

    /// The same matrix, for a shorter time.
    #[inline]
    pub fn reborrow(&mut self) -> GridMut<'_, T> {
        GridMut(self.0, PhantomData)
    }

    pub(crate) const fn as_mut_ptr(&mut self) -> *mut T {
        self.0.start
    }

    #[inline]
    pub(crate) fn into_row(self, row: usize) -> &'a mut [T] {
        // SAFETY: every row is ours alone for `'a`, and `Raw::row` checks the index.
        unsafe { slice::from_raw_parts_mut(self.0.row(row), self.0.columns) }
    }

    #[inline]
    pub(crate) fn part(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        Self(self.0.part(rows, columns), PhantomData)
    }

    pub(crate) fn row_range(self, rows: Range<usize>) -> Self {
        let columns = self.columns();
        self.part(rows, 0..columns)
    }

    pub(crate) fn column_range(self, columns: Range<usize>) -> Self {
        let rows = self.rows();
        self.part(0..rows, columns)
    }

    pub(crate) fn split_rows(self, at: usize) -> (Self, Self) {
        let (twin, rows) = (Self(self.0, PhantomData), self.rows());
        (self.row_range(0..at), twin.row_range(at..rows))
    }

    pub(crate) fn split_columns(self, at: usize) -> (Self, Self) {
        let (twin, columns) = (Self(self.0, PhantomData), self.columns());
        (self.column_range(0..at), twin.column_range(at..columns))
    }

    #[inline]
    pub(crate) fn into_iter(self) -> impl ExactSizeIterator<Item = &'a mut [T]> {
        (0..self.rows()).map(move |row| Self(self.share(), PhantomData).into_row(row))
    }

    /// One element of each row.
    #[inline(always)]
    pub(crate) fn into_column(self, column: usize) -> impl ExactSizeIterator<Item = &'a mut T> {
        assert!(column < self.columns());
        let Raw {
            start,
            rows,
            stride,
            ..
        } = self.0;
        // Otherwise a hot loop may test each element for null, as the `None` that ends it.
        assert!(!start.is_null());
        // SAFETY: each element lies in a row that is ours alone for `'a`, and is given once.
        (0..rows).map(move |row| unsafe { &mut *start.add(row * stride + column) })
    }

    /// The even rows and the odd rows, of an even number.
    #[inline(always)]
    pub(crate) fn split_alternate_rows(self) -> [Self; 2] {
        assert!(self.rows().is_multiple_of(2));
        let Raw {
            start,
            rows,
            columns,
            stride,
        } = self.0;
        let half = |start| {
            Self(
                Raw {
                    start,
                    rows: rows / 2,
                    columns,
                    stride: stride.wrapping_mul(2),
                },
                PhantomData,
            )
        };
        [half(start), half(start.wrapping_add(stride))]
    }

    /// The first two rows.
    #[inline]
    pub(crate) fn into_pair(self) -> [&'a mut [T]; 2] {
        let (first, rest) = self.split_rows(1);
        [first.into_row(0), rest.into_row(0)]
    }

    /// Cuts the matrix into bands of at most `rows` whole rows, each with its first row.
    #[inline]
    pub(crate) fn bands(self, rows: usize) -> impl ExactSizeIterator<Item = (usize, Self)> {
        (0..self.rows()).step_by(rows).map(move |row| {
            let end = self.rows().min(row + rows);
            (row, Self(self.share(), PhantomData).row_range(row..end))
        })
    }

    /// Cuts the matrix into blocks of at most `rows` by `columns`, in row-major order, each with
    /// its first row and column.
    pub(crate) fn blocks(
        self,
        rows: usize,
        columns: usize,
    ) -> impl ExactSizeIterator<Item = (usize, usize, Self)> {
        let across = self.columns().div_ceil(columns);
        (0..self.rows().div_ceil(rows) * across).map(move |index| {
            let (row, column) = (index / across * rows, index % across * columns);
            let block = self.share().part(
                row..self.rows().min(row + rows),
                column..self.columns().min(column + columns),
            );
            (row, column, Self(block, PhantomData))
        })
    }

    /// The same bytes as smaller elements.
    pub(crate) fn cast<U: Pod>(self) -> GridMut<'a, U>
    where
        T: Pod,
    {
        GridMut(self.0.cast(), PhantomData)
    }

    /// For iterators that consume `self` and hand out each element once.
    fn share(&self) -> Raw<T> {
        self.0
    }
}

/// A slice is one row.
impl<'a, T> From<&'a [T]> for Grid<'a, T> {
    fn from(row: &'a [T]) -> Self {
        Self::dense(row, row.len())
    }
}

/// A slice is one row.
impl<'a, T> From<&'a mut [T]> for GridMut<'a, T> {
    fn from(row: &'a mut [T]) -> Self {
        let columns = row.len();
        Self::dense(row, columns)
    }
}

impl<'a, T> From<GridMut<'a, T>> for Grid<'a, T> {
    fn from(grid: GridMut<'a, T>) -> Self {
        Self(grid.0, PhantomData)
    }
}
