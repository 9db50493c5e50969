//! The part of an output that one thread writes.

use crate::cpu::threads::blocks;
use std::marker::PhantomData;
use std::ops::Range;

/// A rectangle of an output, which can be split among threads by rows or by columns.
pub struct MatrixMut<'a, T = f32> {
    pub(super) start: *mut T,
    pub(super) rows: usize,
    pub(super) columns: usize,
    pub(super) stride: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: it is an exclusive borrow of its elements, like the slice that it came from.
unsafe impl<T: Send> Send for MatrixMut<'_, T> {}

impl<'a, T> MatrixMut<'a, T> {
    pub fn new(data: &'a mut [T], rows: usize, columns: usize, stride: usize) -> Self {
        assert!(columns <= stride && rows.checked_mul(stride).is_some_and(|n| n <= data.len()));
        Self { start: data.as_mut_ptr(), rows, columns, stride, borrow: PhantomData }
    }

    /// Disjoint pieces of `size` rows, each with the numbers of its rows.
    pub fn split_rows(self, size: usize) -> impl Iterator<Item = (Range<usize>, Self)> {
        blocks(self.rows, size).map(move |rows| {
            let start = self.start.wrapping_add(rows.start * self.stride);
            (rows.clone(), Self { start, rows: rows.len(), ..self })
        })
    }

    /// Disjoint pieces of `size` columns, each with the numbers of its columns.
    pub fn split_columns(self, size: usize) -> impl Iterator<Item = (Range<usize>, Self)> {
        blocks(self.columns, size).map(move |columns| {
            let start = self.start.wrapping_add(columns.start);
            (columns.clone(), Self { start, columns: columns.len(), ..self })
        })
    }

    /// The columns before this one, and the rest.
    pub fn split_at_column(self, column: usize) -> (Self, Self) {
        assert!(column <= self.columns);
        let (start, columns) = (self.start.wrapping_add(column), self.columns - column);
        (Self { columns: column, ..self }, Self { start, columns, ..self })
    }

    pub fn part(&mut self, rows: Range<usize>, columns: Range<usize>) -> MatrixMut<'_, T> {
        assert!(rows.end <= self.rows && columns.end <= self.columns);
        let start = self.start.wrapping_add(rows.start * self.stride + columns.start);
        MatrixMut { start, rows: rows.len(), columns: columns.len(), ..*self }
    }

    pub fn reborrow(&mut self) -> MatrixMut<'_, T> {
        MatrixMut { ..*self }
    }

    #[inline(always)]
    pub fn row(&mut self, row: usize) -> &mut [T] {
        assert!(row < self.rows);
        // SAFETY: the row lies in the rectangle, which is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(row * self.stride), self.columns) }
    }
}
