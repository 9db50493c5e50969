//! A language model's last layer with its loss and both gradients. Masked rows are skipped.
//!
//! The logits lie as `[classes, rows]`. The large weight is then the left factor, which needs no
//! packing, and the softmax has a row in each vector lane.

use super::math::{exp_of_negative, tanh};
use super::matrix::MatrixMut;
use super::product;
use super::threads::{ELEMENT_COST, HeadBuffers, Team, even_blocks, floats};
use crate::tensor::simd::vectorized;
use crate::{Head, MASKED, PANEL, Product, RightLayout, Store, Stray};

const RUN: usize = Head::CPU_RUN;
/// The classes in each part of the input's gradient. In one long sum, the many unlikely classes would
/// each be rounded away.
const PART: usize = 1024;

/// Returns the sum. The seed is its gradient, if any other is wanted.
pub fn run(
    team: &mut Team,
    Head { width, classes, cap, .. }: Head,
    [x, weight]: [&[f32]; 2],
    labels: &[i64],
    seed: Option<f32>,
    [mut of_x, mut of_weight]: [Option<&mut [f32]>; 2],
) -> Result<f32, Stray> {
    let HeadBuffers { mut scored, mut rows, mut packed, mut logits } =
        std::mem::take(&mut team.head);
    scored.clear();
    for (position, &label) in labels.iter().enumerate().filter(|pair| *pair.1 != MASKED) {
        if !(0..classes as i64).contains(&label) {
            return Err(Stray::Label { position, label, classes });
        }
        scored.push(position);
    }
    of_x.iter_mut().for_each(|of_x| of_x.fill(0.0));
    let mut total = 0.0;
    for run in even_blocks(scored.len(), RUN).map(|run| &scored[run]) {
        let (count, rows) = (run.len(), floats(&mut rows, run.len() * width));
        for (row, position) in rows.chunks_exact_mut(width).zip(run) {
            row.copy_from_slice(&x[position * width..][..width]);
        }
        let packed = floats(&mut packed, width * count.next_multiple_of(PANEL));
        product::pack(team, width, count, rows, packed);
        let logits = floats(&mut logits, classes * count);
        let sizes =
            Product { right: RightLayout::Packed, ..Product::plain(1, [classes, width, count]) };
        product::run(team, &sizes, weight, packed, None, logits);

        let (mut losses, arch) = ([0.0; RUN], team.arch());
        let threads = team.threads_for(logits.len() * 4 * ELEMENT_COST);
        let share = count.div_ceil(threads).next_multiple_of(PANEL);
        let parts = MatrixMut::new(logits, classes, count, count).split_columns(share);
        team.run(parts.zip(losses.chunks_mut(share)), |((rows, logits), losses), _| {
            let labels = run[rows].iter().map(|&position| labels[position] as usize);
            vectorized!(arch, score(logits, classes, labels, seed, cap, losses));
        });
        total += losses.iter().sum::<f64>();

        if let Some(of_weight) = &mut of_weight {
            let sizes = Product { store: Store::Add, ..Product::plain(1, [classes, count, width]) };
            product::run(team, &sizes, logits, rows, None, of_weight);
        }
        if let Some(of_x) = &mut of_x {
            for part in even_blocks(classes, PART) {
                let sizes = Product {
                    left_transposed: true,
                    ..Product::plain(1, [count, part.len(), width])
                };
                let (slopes, weight) =
                    (&logits[part.start * count..], &weight[part.start * width..]);
                product::run(team, &sizes, slopes, weight, None, rows);
                for (row, position) in rows.chunks_exact(width).zip(run) {
                    of_x[position * width..]
                        .iter_mut()
                        .zip(row)
                        .for_each(|(sum, term)| *sum += term);
                }
            }
        }
    }
    team.head = HeadBuffers { scored, rows, packed, logits };
    Ok(total as f32)
}

/// Finds each column's loss and, given a seed, leaves its logits' gradient.
#[inline(always)]
fn score(
    mut logits: MatrixMut,
    classes: usize,
    labels: impl Iterator<Item = usize> + Clone,
    seed: Option<f32>,
    cap: Option<f32>,
    losses: &mut [f64],
) {
    // The cap's slope where it gives this logit, and that at each label.
    let inverse = cap.map_or(0.0, f32::recip);
    let (bend, mut bends) = (|logit: f32| 1.0 - (logit * inverse) * (logit * inverse), [1.0; RUN]);
    // An f32 sum over 50,000 classes would cost the loss its fourth decimal.
    let (mut tops, mut totals) = ([f32::NEG_INFINITY; RUN], [0.0; RUN]);
    for class in 0..classes {
        if let Some(cap) = cap {
            logits.row(class).iter_mut().for_each(|logit| *logit = cap * tanh(*logit / cap));
        }
        for (top, &logit) in tops.iter_mut().zip(&*logits.row(class)) {
            *top = if logit > *top { logit } else { *top };
        }
    }
    for (at, label) in labels.clone().enumerate() {
        losses[at] = f64::from(tops[at]) - f64::from(logits.row(label)[at]);
        bends[at] = bend(logits.row(label)[at]);
    }
    for class in 0..classes {
        for ((logit, top), total) in logits.row(class).iter_mut().zip(&tops).zip(&mut totals) {
            let power = exp_of_negative(*logit - top);
            *total += f64::from(power);
            *logit = power * bend(*logit);
        }
    }
    labels.clone().zip(losses).zip(&totals).for_each(|((_, loss), total)| *loss += total.ln());
    let Some(seed) = seed else { return };
    let factors = totals.map(|total| (f64::from(seed) / total) as f32);
    for class in 0..classes {
        logits.row(class).iter_mut().zip(&factors).for_each(|(power, factor)| *power *= factor);
    }
    for (at, label) in labels.enumerate() {
        logits.row(label)[at] -= seed * bends[at];
    }
}
