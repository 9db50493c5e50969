//! Transposes a rectangle of floats.

use crate::cpu::threads::blocks;

/// Each side is its elements and its row stride. The sizes are the source's.
pub fn transpose(
    [rows, columns]: [usize; 2],
    (source, source_stride): (&[f32], usize),
    (target, target_stride): (&mut [f32], usize),
) {
    // Short stretches keep the lines being written in the first-level cache.
    for stretch in blocks(columns, 64) {
        let whole = stretch.start..stretch.end - stretch.len() % 4;
        for row in (0..rows / 4).map(|group| 4 * group) {
            let lines: [_; 4] = std::array::from_fn(|line| {
                source[(row + line) * source_stride..][whole.clone()].as_chunks::<4>().0
            });
            for at in 0..whole.len() / 4 {
                let target = &mut target[(whole.start + 4 * at) * target_stride + row..];
                for (line, turned) in turn(lines.map(|line| line[at])).iter().enumerate() {
                    target[line * target_stride..][..4].copy_from_slice(turned);
                }
            }
        }
        for row in 0..rows {
            let first = if row < rows / 4 * 4 { whole.end } else { stretch.start };
            for column in first..stretch.end {
                target[column * target_stride + row] = source[row * source_stride + column];
            }
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn turn(square: [[f32; 4]; 4]) -> [[f32; 4]; 4] {
    let [mut a, mut b, mut c, mut d] = bytemuck::cast(square);
    // SAFETY: every such processor has SSE.
    unsafe { std::arch::x86_64::_MM_TRANSPOSE4_PS(&mut a, &mut b, &mut c, &mut d) };
    bytemuck::cast([a, b, c, d])
}

#[cfg(not(target_arch = "x86_64"))]
#[inline(always)]
fn turn(square: [[f32; 4]; 4]) -> [[f32; 4]; 4] {
    std::array::from_fn(|column| square.map(|row| row[column]))
}
