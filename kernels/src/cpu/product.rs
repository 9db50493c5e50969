//! Matrix products, shared out among a device's threads by rows or columns of the result.

use super::cast;
use super::elementwise::activate_in_place;
use super::math::dot;
use super::matrix::{
    Left, MatrixMut, Multiply, Narrow, Right, Start, has_pair_products, pack_columns,
};
use super::threads::{ELEMENT_COST, Team, Workspace, floats};
use crate::tensor::convert::{narrow, widen};
use crate::tensor::simd::vectorized;
use crate::tensor::span::{Input, Output};
use crate::{DType, PANEL, Product, RightLayout, Store, Tensor};
use bytemuck::{cast_slice, cast_slice_mut};
use pulp::Arch;
use std::ops::Range;

/// Whether factors of these types are multiplied as pairs of bfloat16.
pub fn is_paired(arch: Arch, left: DType, right: DType) -> bool {
    left == DType::BF16 && matches!(right, DType::BF16 | DType::I64) && has_pair_products(arch)
}

/// The left factors with each two depths as one element: themselves, or else a copy.
fn paired<'a>(
    team: &mut Team,
    product: &Product,
    left: Input<'a>,
    buffer: &'a mut Tensor,
) -> &'a [f32] {
    let (&Product { count, rows, depth, left_transposed, .. }, arch) = (product, team.arch());
    if let Ok(pairs) = bytemuck::try_cast_slice(left.bytes)
        && !left_transposed
        && depth.is_multiple_of(2)
    {
        return pairs;
    }
    let (bits, pairs): (&[u16], _) = (cast_slice(left.bytes), depth.div_ceil(2));
    let (copy, len) =
        (floats(buffer, count * rows * pairs), if left_transposed { rows } else { pairs });
    team.run_rows(copy, len, len * ELEMENT_COST, |lines, copy, _| {
        vectorized!(arch, {
            for (line, copy) in lines.zip(copy.chunks_exact_mut(len)) {
                if !left_transposed {
                    let copy: &mut [u16] = cast_slice_mut(copy);
                    copy[2 * pairs - 1] = 0;
                    copy[..depth].copy_from_slice(&bits[line * depth..][..depth]);
                    continue;
                }
                let (own, k) =
                    (&bits[line / pairs * rows * depth..][..rows * depth], line % pairs * 2);
                let (low, high) = own[k * rows..].split_at(rows);
                let copy: &mut [u32] = cast_slice_mut(copy);
                copy.iter_mut().zip(low).for_each(|(pair, &low)| *pair = low.into());
                copy.iter_mut().zip(high).for_each(|(pair, &high)| *pair |= u32::from(high) << 16);
            }
        });
    });
    copy
}

/// A launch, with its left factors and its bias as tiles read them.
struct Products<'a> {
    arch: Arch,
    sizes: &'a Product,
    left: &'a [f32],
    right: Input<'a>,
    is_paired: bool,
    bias: Option<&'a [f32]>,
    addend: Option<Input<'a>>,
}

impl Products<'_> {
    /// The product of pair `index`, from this row and column on.
    fn part(&self, index: usize, row: usize, column: usize) -> Multiply<'_> {
        let &Product { rows, depth, columns, left_transposed, right, activation, store, .. } =
            self.sizes;
        let steps = if self.is_paired { depth.div_ceil(2) } else { depth };
        let (row_stride, depth_stride) = if left_transposed { (1, rows) } else { (steps, 1) };
        let stored =
            if right == RightLayout::Packed { columns.next_multiple_of(PANEL) } else { columns };
        Multiply {
            left: Left {
                data: &self.left[index * rows * steps + row * row_stride..],
                row_stride,
                depth_stride,
            },
            right: Right::of(
                self.right,
                index * depth * stored,
                right,
                [depth, columns],
                self.is_paired,
            )
            .from(0, column),
            depth: steps,
            start: match (store, self.bias) {
                (Store::Add, _) => Start::Output,
                (Store::Set, Some(bias)) => Start::ColumnBias(&bias[column..]),
                (Store::Set, None) => Start::Zero,
            },
            activation,
        }
    }

    /// Memory sets the pace of one row times a narrow weight, so that is not packed.
    fn one_row(&self, team: &mut Team, y: &mut [f32]) {
        let (row, all, depth) = (self.left, self.right, self.sizes.depth);
        let weight = Narrow { all, first: 0, strides: [1, depth], depth, is_paired: false };
        team.run_rows(y, 1, depth * ELEMENT_COST, |columns, y, workspace| {
            vectorized!(self.arch, {
                for (y, column) in y.iter_mut().zip(columns) {
                    let own = column * depth..(column + 1) * depth;
                    *y = match all.dtype {
                        DType::BF16 => dot(row, &cast_slice(all.bytes)[own], |bits: u16| {
                            f32::from_bits(u32::from(bits) << 16)
                        }),
                        _ => {
                            let wide = floats(&mut workspace.packed, depth);
                            weight.read(own.start, wide);
                            dot(row, wide, |x| x)
                        }
                    };
                    *y += self.bias.map_or(0.0, |bias| bias[column]);
                    if let Some(activation) = self.sizes.activation {
                        activate_in_place(activation, std::slice::from_mut(y));
                    }
                    *y += self.addend.map_or(0.0, |addend| cast_slice(addend.bytes)[column]);
                }
            });
        });
    }

    /// Where a piece's first element is, among all.
    fn corner(&self, index: usize, rows: &Range<usize>, columns: &Range<usize>) -> usize {
        (index * self.sizes.rows + rows.start) * self.sizes.columns + columns.start
    }

    fn fill_wide(&self, (index, rows, columns): Piece, y: MatrixMut, workspace: &mut Workspace) {
        let (part, corner) =
            (self.part(index, rows.start, columns.start), self.corner(index, &rows, &columns));
        let Some(addend) = self.addend else {
            return part.run(self.arch, y, &mut workspace.packed);
        };
        let addend: &[f32] = &cast_slice(addend.bytes)[corner..];
        let add = &mut |row, column, sums: &mut [f32]| {
            let terms = &addend[row * self.sizes.columns + column..];
            vectorized!(self.arch, sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term));
        };
        part.run_then(self.arch, y, &mut workspace.packed, Some(add));
    }

    fn fill_narrow(
        &self,
        (index, rows, columns): Piece,
        mut y: MatrixMut<u16>,
        dtype: DType,
        workspace: &mut Workspace,
    ) {
        let (part, corner) =
            (self.part(index, rows.start, columns.start), self.corner(index, &rows, &columns));
        let (sums, terms) = floats(&mut workspace.patches, (rows.len() + 1) * columns.len())
            .split_at_mut(rows.len() * columns.len());
        let round = &mut |row, column, sums: &mut [f32]| {
            let y = &mut Output { dtype, bytes: cast_slice_mut(y.row(row)) };
            vectorized!(self.arch, {
                narrow(sums, y, column);
                if let Some(addend) = self.addend {
                    widen(Input { dtype, bytes: y.bytes }, column, sums);
                    widen(
                        addend,
                        corner + row * self.sizes.columns + column,
                        &mut terms[..sums.len()],
                    );
                    sums.iter_mut().zip(&*terms).for_each(|(sum, term)| *sum += term);
                    narrow(sums, y, column);
                }
            });
        };
        let sums = MatrixMut::new(sums, rows.len(), columns.len(), columns.len());
        part.run_then(self.arch, sums, &mut workspace.packed, Some(round));
    }
}

/// Of a result: its pair, its rows and its columns.
type Piece = (usize, Range<usize>, Range<usize>);

fn share_out<T: Send>(
    team: &mut Team,
    product: &Product,
    y: &mut [T],
    fill: impl Fn(Piece, MatrixMut<T>, &mut Workspace) + Sync,
) {
    let &Product { count, rows, depth, columns, .. } = product;
    let work = rows * depth * columns;
    if count > 1 {
        return team.run_rows(y, rows * columns, work, |indices, y, workspace| {
            for (index, y) in indices.zip(y.chunks_exact_mut(rows * columns)) {
                fill(
                    (index, 0..rows, 0..columns),
                    MatrixMut::new(y, rows, columns, columns),
                    workspace,
                );
            }
        });
    }
    let (threads, y) = (team.threads_for(work), MatrixMut::new(y, rows, columns, columns));
    // By columns where there are enough, since threads then pack different parts of the factor.
    if columns >= 4 * PANEL * threads {
        let share = columns.div_ceil(threads).next_multiple_of(PANEL);
        team.run(y.split_columns(share), |(own, y), workspace| {
            fill((0, 0..rows, own), y, workspace)
        });
    } else {
        team.run(y.split_rows(rows.div_ceil(threads)), |(own, y), workspace| {
            fill((0, own, 0..columns), y, workspace)
        });
    }
}

/// Takes the kernel's inputs, and anything to add to the rounded result.
pub fn run(
    team: &mut Team,
    sizes: &Product,
    inputs: &[Input],
    addend: Option<Input>,
    y: &mut Output,
) {
    if y.bytes.is_empty() || sizes.depth == 0 {
        // Only a gradient summed over no samples has no depth, and it has no bias or activation.
        match (addend, sizes.store) {
            (Some(addend), _) => y.bytes.copy_from_slice(addend.bytes),
            (None, Store::Set) => y.bytes.fill(0),
            (None, Store::Add) => {}
        }
        return;
    }
    let ([mut lefts, mut biases], arch, right) =
        (std::mem::take(&mut team.factors), team.arch(), inputs[1]);
    let is_paired = is_paired(arch, inputs[0].dtype, right.dtype);
    let left = match is_paired {
        true => paired(team, sizes, inputs[0], &mut lefts),
        false => cast::widened(team, inputs[0], &mut lefts),
    };
    let bias = inputs.get(2).map(|&bias| cast::widened(team, bias, &mut biases));
    let products = Products { arch, sizes, left, right, is_paired, bias, addend };
    let lone = Product {
        count: 1,
        rows: 1,
        left_transposed: false,
        right: RightLayout::Transposed,
        store: Store::Set,
        ..*sizes
    };
    match y.dtype {
        DType::F32 if *sizes == lone && !is_paired && right.dtype != DType::F32 => {
            products.one_row(team, cast_slice_mut(y.bytes))
        }
        DType::F32 => share_out(team, sizes, cast_slice_mut(y.bytes), |piece, y, workspace| {
            products.fill_wide(piece, y, workspace)
        }),
        dtype => share_out(team, sizes, cast_slice_mut(y.bytes), |piece, y, workspace| {
            products.fill_narrow(piece, y, dtype, workspace)
        }),
    }
    team.factors = [lefts, biases];
}

pub fn pack(team: &mut Team, depth: usize, columns: usize, weight: &[f32], packed: &mut [f32]) {
    team.run_rows(packed, depth * PANEL, depth * PANEL * ELEMENT_COST, |panels, packed, _| {
        let own = panels.start * PANEL..columns.min(panels.end * PANEL);
        pack_columns(&weight[own.start * depth..], depth, depth, own.len(), packed);
    });
}
