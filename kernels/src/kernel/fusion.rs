//! Pairs of launches that a device can do in one pass over memory, with the bits of doing them apart.

use super::{Binary, Kernel, Store};

/// Two kernels, the second right after the first.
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
    /// The gradients of a norm's weight and of its bias.
    NormalizeParameterGradients,
}

impl Fusion {
    /// Takes each kernel with names for its inputs, and the name of the first one's result. `is_read_once`
    /// says that nothing but the second reads that.
    pub fn of<T: PartialEq>(
        [(first, before), (second, after)]: [(&Kernel, &[T]); 2],
        result: &T,
        is_read_once: bool,
    ) -> Option<Self> {
        let ends_in_add = second.is_plain_add() && after.contains(result) && is_read_once;
        match (first, second) {
            (Kernel::Product(product), _) if ends_in_add && product.store == Store::Set => {
                Some(Self::ProductAdd)
            }
            (Kernel::NormalizeGradient(_), _) if ends_in_add => Some(Self::NormalizeGradientAdd),
            (_, Kernel::Normalize(_))
                if first.is_plain_add() && after[0] == *result && !after[1..].contains(result) =>
            {
                Some(Self::AddNormalize)
            }
            (Kernel::GateGradient(one), Kernel::Gate(other))
                if one == other && before.len() == 3 && before[..2] == *after =>
            {
                Some(Self::GateGradients)
            }
            (
                Kernel::NormalizeWeightGradient(sizes, Store::Add),
                Kernel::Sum { from, to, store: Store::Add, .. },
            ) if before[1] == after[0] && to[..] == [sizes.width] && from.last() == to.last() => {
                Some(Self::NormalizeParameterGradients)
            }
            _ => None,
        }
    }
}

impl Kernel {
    /// With no broadcasting.
    fn is_plain_add(&self) -> bool {
        matches!(self, Self::Binary { op: Binary::Add, left, right, .. } if left == right)
    }
}
