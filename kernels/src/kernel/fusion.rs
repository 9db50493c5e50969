//! Runs of launches that a device can do in one pass over memory, with the bits of doing them apart.

use super::{Binary, Kernel, Store};

/// How a run starts. Sums over rows may follow a norm's or a gate's gradient: those of its result, which
/// are the gradient of the bias before it, and those for a norm's own weight and bias.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fusion {
    /// A product and an add of its result, which may then be left unwritten. So LoRA's change joins the
    /// base product's result.
    ProductAdd,
    /// An add, as to a residual stream, and a norm of its result.
    AddNormalize,
    /// A norm's gradient and an add of that, which may then be left unwritten.
    NormalizeGradientAdd,
    /// The gradients of a gated function's two inputs.
    GateGradients,
    /// One launch, and then only sums.
    Sums,
}

/// A launch, with names for its operands.
pub struct Named<'a, T> {
    /// What it runs.
    pub kernel: &'a Kernel,
    /// In the kernel's order.
    pub inputs: &'a [T],
    /// Its first output.
    pub result: T,
    /// Whether just one launch reads the result, and nothing else.
    pub is_read_once: bool,
}

impl Fusion {
    /// The fusion of the longest run at the start of these launches, and that run's length.
    pub fn of<T: PartialEq>(launches: &[Named<T>]) -> Option<(Self, usize)> {
        let fusion = Self::of_pair(launches.first_chunk()?).unwrap_or(Self::Sums);
        let (body, rest) = launches.split_at(fusion.body());
        let mut taken = [false; 3];
        let is_new = |&kind: &usize| !std::mem::replace(&mut taken[kind], true);
        let sums = rest.iter().map_while(|next| kind_of_sum(body, next)).take_while(is_new);
        Some((fusion, body.len() + sums.count())).filter(|&(_, len)| len > 1)
    }

    /// The launches that come before any sums.
    pub(crate) fn body(self) -> usize {
        if self == Self::Sums { 1 } else { 2 }
    }

    fn of_pair<T: PartialEq>([first, second]: &[Named<T>; 2]) -> Option<Self> {
        let (before, after, result) = (first.inputs, second.inputs, &first.result);
        let ends_in_add =
            second.kernel.is_plain_add() && after.contains(result) && first.is_read_once;
        match (first.kernel, second.kernel) {
            (Kernel::Product(product), _) if ends_in_add && product.store == Store::Set => {
                Some(Self::ProductAdd)
            }
            (Kernel::NormalizeGradient(_), _) if ends_in_add => Some(Self::NormalizeGradientAdd),
            (add, Kernel::Normalize(_))
                if add.is_plain_add() && after[0] == *result && !after[1..].contains(result) =>
            {
                Some(Self::AddNormalize)
            }
            (Kernel::GateGradient(one), Kernel::Gate(other))
                if one == other && before.len() == 3 && before[..2] == *after =>
            {
                Some(Self::GateGradients)
            }
            _ => None,
        }
    }
}

/// If `body` can find this sum on its way: 0 for a norm's weight, 1 for its bias, and 2 for the result's rows.
fn kind_of_sum<T: PartialEq>(body: &[Named<T>], next: &Named<T>) -> Option<usize> {
    let (given, result) = (body[0].inputs, &body[body.len() - 1].result);
    let (first, summed) = (body[0].kernel, next.kernel.summed_columns());
    match (first, next.kernel) {
        (Kernel::NormalizeGradient(own), Kernel::NormalizeWeightGradient(sizes, Store::Add)) => {
            (own == sizes && given[..2] == *next.inputs).then_some(0)
        }
        (Kernel::NormalizeGradient(own) | Kernel::NormalizeWeightGradient(own, Store::Add), _)
            if summed == Some(own.width) && next.inputs[0] == given[1] =>
        {
            Some(1)
        }
        (Kernel::NormalizeGradient(own), _) => {
            (summed == Some(own.width) && next.inputs[0] == *result).then_some(2)
        }
        (Kernel::GateGradient(_), _) => {
            (summed.is_some() && body.len() == 1 && next.inputs[0] == *result).then_some(2)
        }
        _ => None,
    }
}

impl Kernel {
    /// With no broadcasting.
    fn is_plain_add(&self) -> bool {
        matches!(self, Self::Binary { op: Binary::Add, left, right, .. } if left == right)
    }

    /// The length of the last axis, if this adds a sum over all the others to its output.
    pub fn summed_columns(&self) -> Option<usize> {
        let Self::Sum { from, to, factor: 1.0, store: Store::Add } = self else { return None };
        from.last().copied().filter(|&width| to[..] == [width])
    }
}
