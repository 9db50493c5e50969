//! Moves rows between tables and lists of rows: lookups, their gradients, and sparse updates.

use super::cast;
use super::threads::lookahead::{ROWS_AHEAD, prefetch_row};
use super::threads::{ELEMENT_COST, Team};
use crate::tensor::simd::vectorized;
use crate::tensor::span::{Input, Output};
use crate::{DType, RowMove, Rows, Store, Stray};
use bytemuck::{cast_slice, cast_slice_mut};
use parking_lot::Mutex;
use pulp::Arch;
use std::ops::Range;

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

/// Each thread takes a range of the target's rows, so a row's terms are still added in order.
pub fn run(team: &mut Team, rows: &RowMove, inputs: &[Input], y: &mut Output) -> Result<(), Stray> {
    assert!(rows.store == Store::Set || y.dtype == DType::F32);
    let (arch, dtype, row_bytes) = (team.arch(), y.dtype, rows.width * y.dtype.size());
    let (height, mut rest) = (y.bytes.len() / row_bytes, &mut *y.bytes);
    let moved = inputs[1].bytes.len() / size_of::<i64>() * rows.width;
    let threads = team.threads_for(moved * ELEMENT_COST).min(height.max(1));
    let parts = (0..threads).map(|part| {
        let own = part * height / threads..(part + 1) * height / threads;
        let bytes = rest.split_off_mut(..own.len() * row_bytes).expect("the parts are the whole");
        (own, Output { dtype, bytes })
    });
    let strays = Mutex::new(Vec::new());
    team.run(parts, |(range, y), _| {
        if let Err(stray) = move_into(arch, rows, inputs, (range, height), y) {
            strays.lock().push(stray);
        }
    });
    let position = |&(Stray::Row { position, .. } | Stray::Label { position, .. }): &_| position;
    strays.into_inner().into_iter().min_by_key(position).map_or(Ok(()), Err)
}

/// Fills `y`, which is these rows of a target of this height.
fn move_into(
    arch: Arch,
    &RowMove { width, from, to, store }: &RowMove,
    inputs: &[Input],
    (own, height): (Range<usize>, usize),
    y: Output,
) -> Result<(), Stray> {
    let (x, ids): (_, &[i64]) = (inputs[0], cast_slice(inputs[1].bytes));
    let listed: &[i64] = inputs.get(2).map_or(&[], |listed| cast_slice(listed.bytes));
    let (source_bytes, target_bytes) = (width * x.dtype.size(), width * y.dtype.size());
    // The outer parts also take what lies beyond the target, to report it.
    let key_of = |row: usize| match to {
        Rows::InOrder => row as i64,
        Rows::Table { first } => (first + row) as i64,
        Rows::Listed => listed.get(row).copied().unwrap_or(i64::MAX),
    };
    let is_own = |&(position, &id): &(usize, &i64)| {
        let key = if to == Rows::InOrder { position as i64 } else { id };
        (own.start == 0 || key >= key_of(own.start)) && (own.end == height || key < key_of(own.end))
    };
    let mut pending = ids.iter().enumerate().filter(is_own).fuse();
    let mut widened = [0.0f32; 256];
    // Each row is found, and asked for, some turns before it is moved.
    let mut found = [None; ROWS_AHEAD];
    for turn in 0.. {
        let due = found[turn % ROWS_AHEAD].take();
        if let Some((position, &id)) = pending.next() {
            let source = locate(from, position, id, listed, x.bytes.len() / source_bytes)?;
            let target = locate(to, position, id, listed, height)? - own.start;
            let [source, target] = [source * source_bytes, target * target_bytes];
            prefetch_row(&x.bytes[source..][..source_bytes]);
            prefetch_row(&y.bytes[target..][..target_bytes]);
            found[turn % ROWS_AHEAD] = Some([source, target]);
        }
        let [source, target] = match due {
            Some(places) => places,
            None if turn < ROWS_AHEAD => continue,
            None => break,
        };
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
