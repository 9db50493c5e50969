//! Matrix products, shared out among a device's threads by rows or columns of the result.

use super::math::dot;
use super::matrix::{Left, MatrixMut, Multiply, Panels, Right, Start, pack_columns};
use super::threads::{ELEMENT_COST, Team};
use crate::tensor::simd::vectorized;
use crate::{PANEL, Product, RightLayout, Store};

pub fn run(
    team: &mut Team,
    product: &Product,
    left: &[f32],
    right: &[f32],
    bias: Option<&[f32]>,
    output: &mut [f32],
) {
    let &Product { count, rows, depth, columns, .. } = product;
    if output.is_empty() || depth == 0 {
        // Only a gradient summed over no samples has no depth, and it has no bias or activation.
        if product.store == Store::Set {
            output.fill(0.0);
        }
        return;
    }
    let arch = team.arch();
    // The product of pair `index`, from this row and column on.
    let part = |index: usize, row: usize, column: usize| {
        let (row_stride, depth_stride) =
            if product.left_transposed { (1, rows) } else { (depth, 1) };
        let data = &left[index * rows * depth + row * row_stride..];
        let right = &right[index * (right.len() / count)..];
        let right = match product.right {
            RightLayout::Plain => Right::Rows(right, columns),
            RightLayout::Transposed => Right::Columns(right, depth),
            RightLayout::Packed => Right::Ready(Panels::packed(right, depth)),
        };
        let start = match (product.store, bias) {
            (Store::Add, _) => Start::Output,
            (Store::Set, Some(bias)) => Start::ColumnBias(&bias[column..]),
            (Store::Set, None) => Start::Zero,
        };
        let left = Left { data, row_stride, depth_stride };
        Multiply {
            left,
            right: right.from(0, column),
            depth,
            start,
            activation: product.activation,
        }
    };
    let work = rows * depth * columns;
    if count > 1 {
        return team.run_rows(output, rows * columns, work, |indices, output, workspace| {
            for (index, output) in indices.zip(output.chunks_exact_mut(rows * columns)) {
                let output = MatrixMut::new(output, rows, columns, columns);
                part(index, 0, 0).run(arch, output, &mut workspace.packed);
            }
        });
    }
    let threads = team.threads_for(work);
    let output = MatrixMut::new(output, rows, columns, columns);
    // By columns where there are enough, since threads then pack different parts of the factor.
    if columns >= 4 * PANEL * threads {
        let share = columns.div_ceil(threads).next_multiple_of(PANEL);
        team.run(output.split_columns(share), |(columns, output), workspace| {
            part(0, 0, columns.start).run(arch, output, &mut workspace.packed);
        });
    } else {
        team.run(output.split_rows(rows.div_ceil(threads)), |(rows, output), workspace| {
            part(0, rows.start, 0).run(arch, output, &mut workspace.packed);
        });
    }
}

/// Whether [`one_row`] can do a product.
pub fn is_one_row(product: &Product) -> bool {
    *product
        == Product {
            right: RightLayout::Transposed,
            ..Product::plain(1, [1, product.depth, product.columns])
        }
}

/// A row times a weight in bfloat16. Memory sets its pace, so the weight is widened only in registers.
pub fn one_row(
    team: &mut Team,
    row: &[f32],
    weight: &[u16],
    bias: Option<&[f32]>,
    output: &mut [f32],
) {
    let (arch, depth) = (team.arch(), row.len());
    team.run_rows(output, 1, depth * ELEMENT_COST, |columns, output, _| {
        vectorized!(arch, {
            for (y, column) in output.iter_mut().zip(columns) {
                let widen = |bits| f32::from_bits(u32::from(bits) << 16);
                *y = dot(row, &weight[column * depth..][..depth], widen)
                    + bias.map_or(0.0, |bias| bias[column]);
            }
        });
    });
}

pub fn pack(team: &mut Team, depth: usize, columns: usize, weight: &[f32], packed: &mut [f32]) {
    team.run_rows(packed, depth * PANEL, depth * PANEL * ELEMENT_COST, |panels, packed, _| {
        let own = panels.start * PANEL..columns.min(panels.end * PANEL);
        pack_columns(&weight[own.start * depth..], depth, depth, own.len(), packed);
    });
}
