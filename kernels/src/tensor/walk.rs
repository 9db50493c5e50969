//! Walks a shape in runs, tracking where each run starts in several strided operands.

use crate::Shape;
use smallvec::{SmallVec, smallvec};
use std::ops::Range;

/// The strides with which a contiguous `shape` is read when broadcast to `rank` axes.
pub fn broadcast_strides(shape: &[usize], rank: usize) -> Shape {
    let mut strides: Shape = smallvec![0; rank];
    let mut stride = 1;
    for (slot, &len) in strides.iter_mut().rev().zip(shape.iter().rev()) {
        *slot = if len == 1 { 0 } else { stride };
        stride *= len;
    }
    strides
}

#[derive(Clone, Copy)]
pub struct Axis<const N: usize> {
    pub len: usize,
    pub strides: [usize; N],
}

pub struct Walk<const N: usize> {
    /// The innermost axis, made as long as the strides allow.
    pub run: Axis<N>,
    /// The others, innermost first.
    outer: SmallVec<[Axis<N>; 4]>,
}

impl<const N: usize> Walk<N> {
    pub fn new(shape: &[usize], strides: [&[usize]; N]) -> Self {
        let mut axes = SmallVec::<[Axis<N>; 4]>::new();
        for (index, &len) in shape.iter().enumerate().rev().filter(|&(_, &len)| len != 1) {
            let strides = strides.map(|strides| strides[index]);
            match axes.last_mut() {
                Some(inner) if inner.strides.map(|s| s * inner.len) == strides => inner.len *= len,
                _ => axes.push(Axis { len, strides }),
            }
        }
        let run = if axes.is_empty() { Axis { len: 1, strides: [1; N] } } else { axes.remove(0) };
        Self { run, outer: axes }
    }

    /// The merged axes, innermost first.
    pub fn axes(&self) -> impl Iterator<Item = &Axis<N>> {
        [&self.run].into_iter().chain(&self.outer)
    }

    /// The pieces of runs that cover these elements of the shape, in row-major order: each one's
    /// range counted from `elements.start`, and its offset in each operand.
    #[inline(always)]
    pub fn pieces(
        &self,
        elements: Range<usize>,
    ) -> impl Iterator<Item = (Range<usize>, [usize; N])> {
        let mut position: Shape = smallvec![0; self.outer.len()];
        let mut offsets = [0; N];
        let mut skip = 0;
        if elements.start > 0 {
            let mut runs = elements.start / self.run.len;
            skip = elements.start % self.run.len;
            for (at, axis) in position.iter_mut().zip(&self.outer) {
                (*at, runs) = (runs % axis.len, runs / axis.len);
                offsets = std::array::from_fn(|n| offsets[n] + *at * axis.strides[n]);
            }
        }
        let mut done = 0;
        std::iter::from_fn(move || {
            if done == elements.len() {
                return None;
            }
            let range = done..elements.len().min(done + self.run.len - skip);
            let starts = std::array::from_fn(|n| offsets[n] + skip * self.run.strides[n]);
            (done, skip) = (range.end, 0);
            for (at, axis) in position.iter_mut().zip(&self.outer) {
                *at += 1;
                offsets = std::array::from_fn(|n| offsets[n] + axis.strides[n]);
                if *at < axis.len {
                    break;
                }
                *at = 0;
                offsets = std::array::from_fn(|n| offsets[n] - axis.len * axis.strides[n]);
            }
            Some((range, starts))
        })
    }
}
