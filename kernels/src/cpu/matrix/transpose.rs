//! Transposes a rectangle of floats.

use crate::cpu::threads::blocks;

/// Each side is its elements and its row stride. The sizes are the source's.
pub fn transpose(
    [rows, columns]: [usize; 2],
    (source, source_stride): (&[f32], usize),
    (target, target_stride): (&mut [f32], usize),
) {
    #[cfg(target_arch = "x86_64")]
    if rows.is_multiple_of(8)
        && columns.is_multiple_of(4)
        && rows * columns > 0
        && is_x86_feature_detected!("avx")
    {
        assert!(
            (rows - 1) * source_stride + columns <= source.len()
                && (columns - 1) * target_stride + rows <= target.len()
        );
        // SAFETY: the processor has AVX, and the assertion covers both sides.
        return unsafe {
            by_eights(
                [rows, columns],
                (source.as_ptr(), source_stride),
                (target.as_mut_ptr(), target_stride),
            )
        };
    }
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

/// Turns two squares of four at once, one in each half of a vector.
///
/// # Safety
/// Both sides must hold whole pieces of eight rows by four columns.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
unsafe fn by_eights(
    [rows, columns]: [usize; 2],
    (source, source_stride): (*const f32, usize),
    (target, target_stride): (*mut f32, usize),
) {
    use std::arch::x86_64::*;
    for stretch in blocks(columns, 64) {
        for row in (0..rows).step_by(8) {
            for column in stretch.clone().step_by(4) {
                // SAFETY: the piece is one of those that the caller vouches for.
                unsafe {
                    let corner = source.add(row * source_stride + column);
                    let load = |line: usize| {
                        _mm256_loadu2_m128(
                            corner.add((line + 4) * source_stride),
                            corner.add(line * source_stride),
                        )
                    };
                    let (a, b, c, d) = (load(0), load(1), load(2), load(3));
                    let (ab, cd) = (_mm256_unpacklo_ps(a, b), _mm256_unpacklo_ps(c, d));
                    let (later_ab, later_cd) = (_mm256_unpackhi_ps(a, b), _mm256_unpackhi_ps(c, d));
                    let store = |line: usize, turned| {
                        _mm256_storeu_ps(target.add((column + line) * target_stride + row), turned)
                    };
                    store(0, _mm256_shuffle_ps::<0x44>(ab, cd));
                    store(1, _mm256_shuffle_ps::<0xee>(ab, cd));
                    store(2, _mm256_shuffle_ps::<0x44>(later_ab, later_cd));
                    store(3, _mm256_shuffle_ps::<0xee>(later_ab, later_cd));
                }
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
