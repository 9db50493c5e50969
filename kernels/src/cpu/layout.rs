//! Kernels that only move elements, of any type.

use super::threads::{ELEMENT_COST, Team};
use crate::tensor::span::{Input, Output};
use crate::tensor::walk::Walk;
use bytemuck::{Pod, cast_slice, cast_slice_mut};

pub fn gather(
    team: &mut Team,
    shape: &[usize],
    strides: &[usize],
    offset: usize,
    x: Input,
    y: &mut Output,
) {
    assert_eq!(x.dtype, y.dtype);
    let walk = Walk::new(shape, [strides]);
    match x.dtype.size() {
        2 => gather_as::<u16>(team, &walk, offset, x, y),
        4 => gather_as::<u32>(team, &walk, offset, x, y),
        _ => gather_as::<u64>(team, &walk, offset, x, y),
    }
}

fn gather_as<T: Pod + Send + Sync>(
    team: &mut Team,
    walk: &Walk<1>,
    offset: usize,
    x: Input,
    y: &mut Output,
) {
    let x: &[T] = cast_slice(x.bytes);
    team.run_rows(cast_slice_mut(y.bytes), 1, ELEMENT_COST, |elements, y: &mut [T], _| {
        for (range, [at]) in walk.pieces(elements) {
            let (x, y) = (&x[offset + at..], &mut y[range]);
            match walk.run.strides {
                [0] => y.fill(x[0]),
                [1] => y.copy_from_slice(&x[..y.len()]),
                [stride] => y.iter_mut().enumerate().for_each(|(index, y)| *y = x[index * stride]),
            }
        }
    });
}

pub fn concat(widths: &[usize], parts: &[Input], y: &mut Output) {
    let size = y.dtype.size();
    let total = widths.iter().sum::<usize>() * size;
    let mut start = 0;
    for (part, width) in parts.iter().zip(widths) {
        place_rows(part.bytes, width * size, y.bytes, start, total);
        start += width * size;
    }
}

pub fn pad(widths: [usize; 3], x: Input, y: &mut Output) {
    let [before, width, after] = widths.map(|width| width * y.dtype.size());
    y.bytes.fill(0);
    place_rows(x.bytes, width, y.bytes, before, before + width + after);
}

fn place_rows(rows: &[u8], width: usize, whole: &mut [u8], start: usize, total: usize) {
    if !rows.is_empty() {
        for (row, target) in rows.chunks_exact(width).zip(whole.chunks_exact_mut(total)) {
            target[start..start + width].copy_from_slice(row);
        }
    }
}
