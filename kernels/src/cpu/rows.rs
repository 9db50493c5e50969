//! Moves rows between tables and lists of rows: lookups, their gradients, and sparse updates.

use super::cast;
use super::lookahead::{ROWS_AHEAD, prefetch_row};
use super::simd::vectorized;
use crate::span::{Input, Output};
use crate::{DType, RowMove, Rows, Store, Stray};
use bytemuck::{cast_slice, cast_slice_mut};
use pulp::Arch;

/// The row of an operand of `height` rows that goes with the `position`th id.
fn locate(
    rows: Rows,
    position: usize,
    id: i64,
    listed: &[i64],
    height: usize,
) -> Result<usize, Stray> {
    let row = match rows {
        Rows::InOrder => Some(position),
        Rows::Table { first } => usize::try_from(id).ok().and_then(|id| id.checked_sub(first)),
        Rows::Listed => listed.binary_search(&id).ok(),
    };
    row.filter(|&row| row < height).ok_or(Stray::Row { position, id })
}

pub fn run(arch: Arch, rows: &RowMove, inputs: &[Input], y: &mut Output) -> Result<(), Stray> {
    let &RowMove { width, from, to, store } = rows;
    let (x, ids): (_, &[i64]) = (inputs[0], cast_slice(inputs[1].bytes));
    let listed: &[i64] = inputs.get(2).map_or(&[], |listed| cast_slice(listed.bytes));
    assert!(store == Store::Set || y.dtype == DType::F32);
    let (source_bytes, target_bytes) = (width * x.dtype.size(), width * y.dtype.size());
    let heights = [x.bytes.len() / source_bytes, y.bytes.len() / target_bytes];
    let mut widened = [0.0f32; 256];
    // Each row is found, and asked for, some turns before it is moved.
    let mut found = [[0; 2]; ROWS_AHEAD];
    for position in 0..ids.len() + ROWS_AHEAD {
        let [source, target] = found[position % ROWS_AHEAD];
        if let Some(&id) = ids.get(position) {
            let source = locate(from, position, id, listed, heights[0])? * source_bytes;
            let target = locate(to, position, id, listed, heights[1])? * target_bytes;
            prefetch_row(&x.bytes[source..][..source_bytes]);
            prefetch_row(&y.bytes[target..][..target_bytes]);
            found[position % ROWS_AHEAD] = [source, target];
        }
        if position < ROWS_AHEAD {
            continue;
        }
        let (source, target) =
            (&x.bytes[source..][..source_bytes], &mut y.bytes[target..][..target_bytes]);
        if store == Store::Set {
            cast::convert(
                arch,
                Input { bytes: source, ..x },
                &mut Output { dtype: y.dtype, bytes: target },
            );
            continue;
        }
        let sums = cast_slice_mut::<_, f32>(target).chunks_mut(widened.len());
        for (sums, bytes) in sums.zip(source.chunks(widened.len() * x.dtype.size())) {
            let terms = cast::as_f32(arch, Input { bytes, ..x }, &mut widened);
            vectorized!(arch, sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term));
        }
    }
    Ok(())
}
