//! Moves rows between tables and lists of rows: lookups, their gradients, and sparse updates.

use super::stream::launch::{Grid, Words, packed};
use super::{Buffer, Cuda, Result, cast};
use crate::{DType, RowMove, Rows, Store};

/// The keys that one block sorts in its shared memory.
const TILE: usize = 2048;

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

fn key_count(to: Rows, list: Buffer) -> usize {
    if to == Rows::InOrder { 0 } else { list.len.next_power_of_two() }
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
    let (to, each_key) = (rows(y, width, to), cuda.thread_each(keys.len));
    cuda.run(c"row_keys", each_key, &[&to, &lists, &keys.address, &keys.len, &alarm])?;
    sort(cuda, keys)?;
    cuda.run(c"scatter_rows", grid, &[&from, &y, &lists, &keys.address, &width, &store, &alarm])
}

/// A bitonic sort of a power of two of keys.
fn sort(cuda: &mut Cuda, keys: Buffer) -> Result {
    let (tile, pairs) = (keys.len.min(TILE), keys.len / 2);
    let tiles = Grid::blocks(keys.len / tile);
    cuda.run(c"sort_tiles", tiles, &[&keys.address, &[tile, 2, tile]])?;
    for level in tile.ilog2()..keys.len.ilog2() {
        let size = 2 << level;
        for stride in (tile.ilog2()..=level).rev().map(|power| 1 << power) {
            let sizes = [pairs, size, stride];
            cuda.run(c"sort_across_tiles", cuda.thread_each(pairs), &[&keys.address, &sizes])?;
        }
        cuda.run(c"sort_tiles", tiles, &[&keys.address, &[tile, size, size]])?;
    }
    Ok(())
}
