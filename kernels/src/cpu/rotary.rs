//! Rotary position embeddings.

use super::threads::{ELEMENT_COST, Team, floats};
use crate::Rotary;
use crate::tensor::convert::{narrow, widen};
use crate::tensor::simd::vectorized;
use crate::tensor::span::{Input, Output};
use std::sync::Arc;

/// A model has two ropes at most, and each has a gradient. This only bounds their memory.
const MOST_TABLES: usize = 8;

/// For each rope, the sines and the cosines of the positions so far. Every layer needs the same ones.
#[derive(Default)]
pub struct Tables(Vec<(Arc<[f64]>, f32, Vec<f32>)>);

/// The sines, and then the cosines. They are found in `f64`, since an `f32` angle loses a digit each time the
/// position gains one.
fn turn(rotary: &Rotary, position: f64, y: &mut [f32]) {
    let ((sines, cosines), factor) =
        (y.split_at_mut(rotary.frequencies.len()), f64::from(rotary.factor));
    for (pair, frequency) in rotary.frequencies.iter().enumerate() {
        let (sin, cos) = (position * frequency).sin_cos();
        (sines[pair], cosines[pair]) = ((factor * sin) as f32, (factor * cos) as f32);
    }
}

impl Tables {
    fn of(&mut self, rotary: &Rotary) -> &[f32] {
        let known = self
            .0
            .iter()
            .position(|table| (&table.0, table.1) == (&rotary.frequencies, rotary.factor));
        let at = known.unwrap_or_else(|| {
            self.0.truncate(MOST_TABLES - 1);
            self.0.push((rotary.frequencies.clone(), rotary.factor, Vec::new()));
            self.0.len() - 1
        });
        let (table, len) = (&mut self.0[at].2, 2 * rotary.frequencies.len());
        for position in table.len() / len..rotary.samples.longest(0..rotary.samples.count()) {
            table.resize((position + 1) * len, 0.0);
            turn(rotary, position as f64, &mut table[position * len..]);
        }
        table
    }
}

pub fn run(
    team: &mut Team,
    tables: &mut Tables,
    rotary: &Rotary,
    inputs: &[Input],
    y: &mut Output,
) {
    let (arch, pairs, width, dtype) =
        (team.arch(), rotary.frequencies.len(), rotary.width, y.dtype);
    let positions = inputs.get(1).map(|positions| bytemuck::cast_slice::<_, i64>(positions.bytes));
    let (pitch, table) =
        (rotary.heads * width, if positions.is_none() { tables.of(rotary) } else { &[] });
    team.run_rows(
        y.bytes,
        pitch * dtype.size(),
        2 * pitch * ELEMENT_COST,
        |rows, bytes, workspace| {
            let (heads, own) = floats(&mut workspace.packed, pitch + 2 * pairs).split_at_mut(pitch);
            let y = &mut Output { dtype, bytes };
            for (at, row) in rows.enumerate() {
                let (sines, cosines) = match positions {
                    Some(all) => {
                        turn(rotary, all[row] as f64, own);
                        own.split_at(pairs)
                    }
                    None => table[rotary.samples.locate(row)[1] * 2 * pairs..].split_at(pairs),
                };
                vectorized!(arch, {
                    widen(inputs[0], row * pitch, heads);
                    for (firsts, seconds) in
                        heads.chunks_exact_mut(width).map(|head| head.split_at_mut(pairs))
                    {
                        for ((first, second), (sine, cosine)) in
                            firsts.iter_mut().zip(seconds).zip(sines.iter().zip(cosines))
                        {
                            (*first, *second) = (
                                *first * cosine - *second * sine,
                                *second * cosine + *first * sine,
                            );
                        }
                    }
                    narrow(heads, y, at * pitch);
                });
            }
        },
    );
}
