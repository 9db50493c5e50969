//! Moves rows between tables and lists of rows: lookups, their gradients, and sparse updates.

use super::stream::launch::{Grid, Words, packed};
use super::{Buffer, Cuda, Result, cast};
use crate::{DType, RowMove, Rows, Store};

/// The keys that one block sorts in its shared memory.
const TILE: usize = 2048;

/// The runs that one launch merges.
const WAYS: usize = 16;

/// An `Ids`.
pub fn ids(list: Buffer) -> Words {
    packed(&[&list.pointer(DType::I64, list.len), &list.len])
}

fn rows(buffer: Buffer, width: usize, rows: Rows) -> Words {
    let addressing = match rows {
        Rows::InOrder => [0, 0],
        Rows::Table { first } => [1, first],
        Rows::Listed => [2, 0],
    };
    packed(&[&buffer.floats(buffer.len), &(buffer.len / width), &addressing])
}

pub fn run(
    cuda: &mut Cuda,
    moved: &RowMove,
    [x, list]: [Buffer; 2],
    listed: Option<Buffer>,
    y: Buffer,
) -> Result {
    let [keys] = cuda.workspace([(DType::I64, key_count(moved.to, list))])?;
    move_rows(cuda, moved, x, [list, listed.unwrap_or(Buffer::NULL)], keys, y)
}

/// The sum of two lookups, each a table and its ids.
pub fn add(cuda: &mut Cuda, moved: &RowMove, lookups: [[Buffer; 2]; 2], y: Buffer) -> Result {
    let (width, count) = (moved.width, lookups[0][1].len);
    assert_eq!(lookups[1][1].len, count);
    let [first, second] = lookups.map(|[table, list]| -> Result<Words> {
        Ok(packed(&[&rows(table, width, moved.from), &ids(list), &cuda.alarm(None)?]))
    });
    let grid = cuda.thread_each(count * width.div_ceil(8));
    cuda.run(c"add_rows", grid, &[&first?, &second?, &y.floats(count * width), &width])
}

/// A 16-bit table is summed in `f32` and rounded once.
pub fn scatter(cuda: &mut Cuda, width: usize, [x, list]: [Buffer; 2], y: Buffer) -> Result {
    let (to, is_narrow) = (Rows::Table { first: 0 }, y.dtype != DType::F32);
    let wide = (DType::F32, if is_narrow { y.len } else { 0 });
    let [keys, wide] = cuda.workspace([(DType::I64, key_count(to, list)), wide])?;
    let sums = if is_narrow { wide } else { y };
    cast::zero(cuda, sums)?;
    let moved = RowMove { width, from: Rows::InOrder, to, store: Store::Add };
    move_rows(cuda, &moved, x, [list, Buffer::NULL], keys, sums)?;
    if is_narrow { cast::convert(cuda, sums, y) } else { Ok(()) }
}

/// A merge goes from one half to the other.
fn key_count(to: Rows, list: Buffer) -> usize {
    if to == Rows::InOrder { 0 } else { 2 * list.len }
}

fn move_rows(
    cuda: &mut Cuda,
    &RowMove { width, from, to, store }: &RowMove,
    x: Buffer,
    lists @ [list, _]: [Buffer; 2],
    keys: Buffer,
    y: Buffer,
) -> Result {
    if list.len == 0 {
        return Ok(());
    }
    let (from, lists, alarm) = (rows(x, width, from), lists.map(ids), cuda.alarm(None)?);
    let grid = cuda.thread_each(list.len * width.div_ceil(4));
    if to == Rows::InOrder {
        let y = y.floats(y.len).slice(0..list.len * width);
        return cuda.run(c"fetch_rows", grid, &[&from, &y, &lists, &width, &store, &alarm]);
    }
    let [mut keys, mut spare] =
        [0, 1].map(|half| keys.slice(half * list.len..(half + 1) * list.len));
    let mut run = list.len.next_power_of_two().min(TILE);
    let (to, tiles) =
        (rows(y, width, to), Grid { blocks: list.len.div_ceil(run), threads: (run / 4).max(32) });
    cuda.run(c"sort_rows", tiles, &[&to, &lists, &keys.address, &run, &alarm])?;
    while run < list.len {
        cuda.run(c"merge_runs", cuda.thread_each(list.len), &[&ids(keys), &spare.address, &run])?;
        (keys, spare, run) = (spare, keys, run * WAYS);
    }
    cuda.run(c"scatter_rows", grid, &[&from, &y, &lists, &keys.address, &width, &store, &alarm])
}
